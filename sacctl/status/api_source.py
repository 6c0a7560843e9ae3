"""Evidence from the management API. If one request fails, the other answers are still used."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from sacctl.base.errors import BrokerError, CannotTell, Missing, Refused, Unknown
from sacctl.broker.gateway import Gateway
from sacctl.broker.link import Link
from sacctl.broker.management import PATIENCE, Management, MaybeOtherBroker, Overview
from sacctl.broker.migrations import Records, read_records
from sacctl.broker.statistics import Positions
from sacctl.host.clock import monotonic
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.markers import Marker
from sacctl.rabbit.migration import Predecessor, Retirement, is_ours
from sacctl.rabbit.policies import with_policies
from sacctl.rabbit.protocol import Addressee, parse_identity
from sacctl.rabbit.queues import (
    PARKED_SUFFIX,
    Queue,
    Selection,
    held_name,
    missing_error,
    target_of,
)
from sacctl.rabbit.routing import End
from sacctl.rabbit.statistics import Connection, Statistics
from sacctl.status.logic.evidence import BrokerFacts
from sacctl.status.logic.groups import total

T = TypeVar("T")
FEW_QUEUES = 100
"""Up to this many queues are read one by one. A longer list is read in bulk, and is as old as
the broker's statistics."""
FEW_NAMES = 8
"""Asking about more than this many names takes longer than reading the whole list."""
_LIST_PATIENCE = 20.0
"""Only the API can list queues, so there is nothing better to do than wait."""
_UNREAD_RECORDS = Unknown(
    CannotTell("the management API does not show which queues are migrated", "Check --api.")
)


@dataclass(frozen=True)
class Unread:
    """A name about which the API said nothing."""

    vhost: str
    name: str
    error: BrokerError

    @property
    def blank(self) -> Statistics:
        return Statistics(Queue(self.name, self.vhost, policy_is_known=False))


@dataclass
class VhostFacts:
    queues: list[Statistics]
    broker: BrokerFacts
    askable: dict[str, list[Addressee]] | None = None
    bound: dict[str, list[str] | None] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)
    records: Records | Unknown = _UNREAD_RECORDS
    companions: dict[str, Statistics] | None = None
    """The `.parked` and `.held` queues that exist, by name."""
    predecessors: list[Predecessor] = field(default_factory=list)


class ApiSource:
    def __init__(self, gateway: Gateway, selection: Selection, needs_live_counts: bool) -> None:
        self.management = gateway.management(_LIST_PATIENCE if selection.needs_list else PATIENCE)
        self.overview: Overview | None = None
        self.connections: dict[str, Connection] = {}
        self.named = set(selection.names)
        """The queues that the selection's names stand for."""
        self.is_bulk = False
        self.takes_turns = False
        """Whether a look at a long list reads only some of the trends, and remembers the rest."""
        self._trends: dict[tuple[str, str], Statistics] = {}
        """Each queue's last full reading, oldest first."""
        self._everything: list[Statistics] | None = None
        self._vhost, self.selection = gateway.vhost, selection
        self.needs_live_counts = needs_live_counts
        self._failures: dict[object, tuple[BrokerError, float]] = {}
        """Each failed request's error, and when the request may be made again."""
        self._slots = asyncio.Semaphore(6)

    async def find(self) -> tuple[list[Statistics | Unread], list[Missing]]:
        selection, vhost = self.selection, self._vhost
        try:
            self.overview = self.overview or await self._ask(self.management.overview)
        except BrokerError as error:
            if selection.needs_list:
                raise
            return [Unread(vhost, name, error) for name in selection.names], []
        named = await asyncio.gather(*map(self._find_named, selection.names))
        found = [each for queues in named if isinstance(queues, list) for each in queues]
        self.named = {*selection.names, *(where(each)[1] for each in found)}
        found += await self._find_listed() if selection.needs_list else []
        missing = [each for each in named if isinstance(each, Missing)]
        return list({where(each): each for each in found}.values()), missing

    async def is_of(self, link: Link) -> bool:
        """Whether that connection is to the API's cluster. Raises if the API does not say."""
        overview = self.overview
        if overview is None or overview.cluster == link.cluster:
            return True
        return await self._ask(
            self.management.serves, overview, link.cluster, link.vhost, link.mark
        )

    def keep_only(self, queues: list[Statistics]) -> None:
        """Forget the connections that no longer consume from any of these queues."""
        there = {row.connection for each in queues for row in each.rows or []}
        self.connections = {name: each for name, each in self.connections.items() if name in there}

    async def facts(self, vhost: str, queues: list[Statistics]) -> VhostFacts:
        assert self.overview is not None
        api, version, unread = self.management, self.overview.version, list[str]()

        async def optional(
            what: str, function: Callable[..., Awaitable[T]], *args: Any
        ) -> T | None:
            try:
                return await self._ask(function, *args)
            except BrokerError as error:
                unread.append(f"{what}: {error.cause}")
                return None

        groups = sorted({each.queue.group for each in queues if each.queue.group})
        at_risk = groups and Behaviour(queues[0].queue, version).khepri_moves_keys
        reading = asyncio.ensure_future(optional("migrations", read_records, api, vhost))
        beside = asyncio.ensure_future(self._companions(vhost, queues))
        alarms, policies, askable, khepri, queues, bindings = await asyncio.gather(
            optional("alarms", api.alarms),
            optional("policies", api.policies, vhost),
            self.attempt(api.askable_workers, vhost),
            optional("the metadata store", api.uses_khepri) if at_risk else asyncio.sleep(0),
            self._with_details(vhost, queues),
            asyncio.gather(*(optional("bindings", api.bound_to, vhost, g) for g in groups)),
        )
        companions = await beside
        if policies:
            unread += ["operator policies: the API does not list them"] * (policies[1] is None)

            def governed(each: Statistics) -> Statistics:
                queue = with_policies(each.queue, version, policies, each.policy_names)
                return replace(each, queue=queue)

            queues = list(map(governed, queues))
            if companions:
                companions |= {n: governed(s) for n, s in companions.items() if s.queue.holds_for}
        bound = dict(zip(groups, bindings, strict=True))
        broker = BrokerFacts(version, alarms, self.overview.keeps_rates, khepri)
        facts = VhostFacts(queues, broker, askable, bound, companions=companions)
        if records := await reading:
            topics = {topic for each in queues for topic in each.queue.topics}
            ours = tuple(each for each in records.retirements if each.new in topics)
            old = await optional("old queues", read_predecessors, api, vhost, ours) if ours else []
            if old is not None:
                facts.records, facts.predecessors = records, old
        facts.unread = sorted(set(unread))
        return facts

    async def held_marks(self, vhost: str, queues: Collection[str]) -> dict[str, bool]:
        """Whether each queue has the mark of held keys. Queues in doubt are left out."""
        api, marks = self.management, {queue: Marker.HELD.name_for(queue) for queue in queues}
        if len(marks) > FEW_NAMES:
            listed = await self.attempt(api.exchanges, vhost)
            return {} if listed is None else {q: mark in listed for q, mark in marks.items()}
        asking = (self.attempt(api.has_exchange, vhost, mark) for mark in marks.values())
        found = zip(marks, await asyncio.gather(*asking), strict=True)
        return {queue: is_marked for queue, is_marked in found if is_marked is not None}

    async def _find_named(self, name: str) -> list[Statistics | Unread] | Missing:
        api, vhost = self.management, self._vhost
        try:
            names: tuple[str, ...] = (name,)
            queues: list[Statistics | Unread]
            if found := await self._ask(api.queue, vhost, name, True):
                queues = [found]
            else:
                names = target_of(name, await self._ask(api.partitions, vhost, name)).queues
                names = names or await self._ask(api.super_stream, vhost, name)
                queues = await self._each_in_full([(vhost, queue) for queue in names])
            uncounted = any(isinstance(each, Statistics) and each.ready is None for each in queues)
            if names and len(queues) == len(names) and not uncounted:
                return queues
            # Only the list shows that a classic queue's node is down.
            listed = await self._ask(api.queues, vhost, False)
        except BrokerError as error:
            return [Unread(vhost, name, error)]
        queues += [each for each in listed if each.is_down and name in each.queue.topics]
        if not queues:
            known = {topic for each in listed for topic in each.queue.topics}
            return [_not_shown(vhost, name)] if name in known else missing_error(name, vhost, known)
        return queues

    async def _find_listed(self) -> list[Statistics | Unread]:
        api, vhost = self.management, None if self.selection.all_vhosts else self._vhost
        everything = self._everything = await self._ask(api.queues, vhost)
        selected = [each for each in everything if self.selection.has_name_of(each.queue)]
        # Held messages show on the queue that they came from.
        listed = [each for each in selected if each.queue.is_sac and not each.queue.holds_for]
        # Only a stream's consumers show whether it has a SAC group.
        streams = [each for each in selected if each.queue.is_stream]
        self.is_bulk = len(listed) > FEW_QUEUES
        found = await self._read_listed(vhost, listed, self.is_bulk)
        found += await self._read_listed(vhost, streams, in_bulk=True) if streams else []
        return found

    async def _read_listed(
        self, vhost: str | None, listed: list[Statistics], in_bulk: bool
    ) -> list[Statistics | Unread]:
        api = self.management
        if not (in_bulk and await api.sees_everyone()):
            full = await self._each_in_full([where(each) for each in listed if not each.is_down])
            shown = set(map(where, full))
            rest = [each for each in listed if where(each) not in shown]
            return [*full, *(each if each.is_down else _not_shown(*where(each)) for each in rest)]
        listed = await api.with_consumers(vhost, listed)
        # Only a queue that may be stuck or falling behind needs its trends.
        suspects = {
            where(each): each
            for each in listed
            if each.rows and not each.queue.is_stream and _may_lag(each)
        }
        if self.takes_turns and not any(each.queue.is_stream for each in listed):
            return [*listed, *await self._in_turn(suspects)]
        return [*listed, *await self._each_in_full(list(suspects))]

    async def _in_turn(
        self, suspects: dict[tuple[str, str], Statistics]
    ) -> list[Statistics | Unread]:
        """Read only some suspects per look, so that it stays short if all queues stall at once."""
        kept = {key: each for key, each in self._trends.items() if key in suspects}
        due = [*(key for key in suspects if key not in kept), *kept][:FEW_QUEUES]
        read = await self._each_in_full(due)
        kept = {key: each for key, each in kept.items() if key not in due}
        self._trends = kept | {where(each): each for each in read if isinstance(each, Statistics)}
        remembered = (
            replace(suspects[key], trends=old.trends, is_idle=old.is_idle)
            for key, old in kept.items()
        )
        return [*remembered, *read]

    async def _each_in_full(self, queues: list[tuple[str, str]]) -> list[Statistics | Unread]:
        async def in_full(vhost: str, name: str) -> Statistics | Unread | None:
            try:
                return await self._ask(self.management.queue, vhost, name, True)
            except BrokerError as error:
                return Unread(vhost, name, error)

        return list(filter(None, await asyncio.gather(*(in_full(*each) for each in queues))))

    async def _companions(
        self, vhost: str, queues: list[Statistics]
    ) -> dict[str, Statistics] | None:
        api, names = self.management, [each.queue.name + PARKED_SUFFIX for each in queues]
        names += [held_name(each.queue.name) for each in queues if each.queue.is_sac]
        listed: Iterable[Statistics | None] | None = self._everything
        try:
            if listed is None and len(queues) <= FEW_NAMES:
                listed = await asyncio.gather(*(self._ask(api.queue, vhost, n) for n in names))
            elif listed is None:
                listed = await self._ask(api.queues, vhost)
        except BrokerError:
            return None
        ours = (each for each in listed if each and each.queue.vhost == vhost)
        return {s.queue.name: s for s in ours if s.queue.is_for_parked or s.queue.holds_for}

    async def _with_details(self, vhost: str, queues: list[Statistics]) -> list[Statistics]:
        """Note the names of the consumers' connections, and fill in fresher counts."""
        rows = (row for each in queues for row in each.rows or [] if not parse_identity(row.tag))
        if new := {row.connection for row in rows if row.connection} - self.connections.keys():
            found = await self.attempt(self.management.connections, vhost, frozenset(new))
            self.connections |= found or {}
        if any(each.queue.is_stream and each.rows for each in queues):
            positions = await self.attempt(self.management.stream_positions, vhost) or {}
            queues = [_with_positions(s, positions) if s.queue.is_stream else s for s in queues]
        own = {} if self.is_bulk else await self._own_counts(vhost, queues)
        own |= await self._last_reports(vhost, queues) if self.needs_live_counts else {}
        return [
            replace(
                each,
                ready=counted.ready,
                unacked=counted.unacked,
                withheld=counted.withheld,
                revision=counted.revision,
                counts_are_live=each.queue.type == "classic",
            )
            if (counted := own.get(each.queue.name)) and counted.unacked is not None
            else each
            for each in queues
        ]

    async def _own_counts(self, vhost: str, queues: list[Statistics]) -> dict[str, Statistics]:
        """Fetch fresher counts: unlike a quorum queue's, a classic one's stats can be any age."""
        assert self.overview is not None
        api, up = self.management, [each for each in queues if not each.is_down]
        names = {
            each.queue.name for each in up if each.queue.type == "classic" or each.rows is None
        }
        if self.overview.version >= (4,) and all(each.rows is not None for each in up):
            found = await asyncio.gather(*(self.attempt(api.own_counts, vhost, n) for n in names))
        elif names and (self.needs_live_counts or any(each.rows is None for each in up)):
            found = [*(await self.attempt(api.own_counts_of_all, vhost) or [])]
        else:
            found = []
        return {each.queue.name: each for each in found if each and each.queue.name in names}

    async def _last_reports(self, vhost: str, queues: list[Statistics]) -> dict[str, Statistics]:
        """Read quorum queues without their trends, as only then do counts come with a revision."""
        quorum = (each for each in queues if each.queue.type == "quorum" and each.rows is not None)
        asking = (self.attempt(self.management.queue, vhost, each.queue.name) for each in quorum)
        return {each.queue.name: each for each in await asyncio.gather(*asking) if each}

    async def attempt(self, function: Callable[..., Awaitable[T]], *args: Any) -> T | None:
        try:
            return await self._ask(function, *args)
        except BrokerError:
            return None

    async def _ask(self, function: Callable[..., Awaitable[T]], *args: Any) -> T:
        """A request that was slow to fail is not repeated for a while, to spare later looks."""
        async with self._slots:
            began, question = monotonic(), (function, args)
            self._failures = {k: v for k, v in self._failures.items() if v[1] > began}
            for key in question, "everything":
                if key in self._failures:
                    raise self._failures[key][0]
            try:
                return await function(*args)
            except MaybeOtherBroker:
                raise  # The API has answered, and asking again is quick.
            except BrokerError as failure:
                now = monotonic()
                self._failures = {k: v for k, v in self._failures.items() if v[1] > now}
                self._failures[question] = failure, now + 3 * (now - began)
                if len(self._failures) > 5:
                    self._failures["everything"] = self._failures[question]
                raise


async def read_predecessors(
    api: Management, vhost: str, retirements: Iterable[Retirement]
) -> list[Predecessor]:
    found, traffic = [], await api.traffic(vhost)
    for each in retirements:
        old = target_of(each.old, each.partitions)
        routes = await api.routes_to(vhost, End(old.name, old.is_group))
        queues = [traffic[name] for name in old.queues if name in traffic]
        parked_queues = filter(None, (traffic.get(name + PARKED_SUFFIX) for name in old.queues))
        # The API omits a counter that is still zero.
        published = _growth(each.published, sum(queue.published or 0 for queue in queues))
        finished = _growth(each.finished, sum(queue.finished or 0 for queue in queues))
        remaining = total([count for queue in queues for count in (queue.ready, queue.unacked)])
        found.append(
            Predecessor(
                each,
                [route for route in routes if not is_ours(route)],
                remaining,
                None if remaining is None else max(published, finished),
                total([parked.ready for parked in parked_queues]),
            )
        )
    return found


def _growth(before: int, now: int) -> int:
    """How much a counter has grown. It is reset when its node restarts."""
    return now - before if now >= before else now


def _may_lag(statistics: Statistics) -> bool:
    is_not_acking = bool(statistics.unacked) and not statistics.ack_rate
    is_uncounted = bool(statistics.ready) and statistics.has_consumer_without_counters
    return is_not_acking or is_uncounted or (statistics.growth_rate or 0) > 0


def _with_positions(stream: Statistics, positions: Positions) -> Statistics:
    rows = stream.rows and [
        replace(row, position=positions.get((stream.queue.name, row.connection or "", row.tag)))
        for row in stream.rows
    ]
    return replace(stream, rows=rows)


def _not_shown(vhost: str, name: str) -> Unread:
    """For a queue that the API lists but then cannot find. AMQP will show if it was deleted."""
    cause = "the management API lists a queue, and then has no page for it"
    return Unread(vhost, name, Refused(cause, "Check what a proxy in front of it does to paths."))


def where(found: Statistics | Unread) -> tuple[str, str]:
    named = found if isinstance(found, Unread) else found.queue
    return named.vhost, named.name
