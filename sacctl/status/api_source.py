"""Evidence from the management API. If one request fails, the other answers are still used."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable
from itertools import compress
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from sacctl.base.errors import BrokerError, CannotTell, Forbidden, Missing, Refused, Unknown
from sacctl.base.text import listed_briefly
from sacctl.broker.gateway import Gateway
from sacctl.broker.link import Link
from sacctl.broker.management import PATIENCE, Management, MaybeOtherBroker, Overview
from sacctl.broker.migrations import Records, read_records
from sacctl.broker.statistics import Positions
from sacctl.host.clock import monotonic
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.dead_letters import ERROR_SUFFIXES, DeadLetters
from sacctl.rabbit.hazards import is_meant_as_sac
from sacctl.rabbit.markers import Marker, Pause
from sacctl.rabbit.migration import Predecessor, Retirement, is_ours
from sacctl.rabbit.policies import with_policies
from sacctl.rabbit.protocol import Addressee, parse_identity
from sacctl.rabbit.queues import (
    HELD_SUFFIX,
    PARKED_SUFFIX,
    Queue,
    Selection,
    Version,
    held_name,
    missing_error,
    target_of,
)
from sacctl.rabbit.routing import End, Exchange
from sacctl.rabbit.statistics import ChannelLoad, Connection, Statistics
from sacctl.status.dead_letter_source import DeadLetterSource, may_be_store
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


class Unread(Struct, frozen=True):
    """A name about which the API said nothing."""

    vhost: str
    name: str
    error: BrokerError

    @property
    def blank(self) -> Statistics:
        return Statistics(Queue(self.name, self.vhost, policy_is_known=False))


class VhostFacts(Struct):
    queues: list[Statistics]
    broker: BrokerFacts
    askable: dict[str, list[Addressee]] | None = None
    bound: dict[str, list[str] | None] = {}
    unread: list[str] = []
    records: Records | Unknown = _UNREAD_RECORDS
    companions: dict[str, Statistics] | None = None
    """By name, the other queues that were read. It has each `.parked` and `.held` that exists."""
    predecessors: list[Predecessor] = []
    pauses: dict[str, Pause] | None = None
    channels: dict[str, ChannelLoad] = {}
    dead_letters: dict[str, DeadLetters] = {}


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
        self._dead_letters = DeadLetterSource(self.management)
        self.wants_dead_letters = True
        self._closed_vhosts: list[str] = []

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
        sac = tuple(each.queue.name for each in queues if each.queue.is_sac)
        pausing = asyncio.ensure_future(
            optional("pauses", self._markers, vhost, Marker.PAUSED, sac)
        )
        loads = asyncio.ensure_future(self._channels(vhost, queues, version))
        alarms, policies, askable, khepri, queues, bindings = await asyncio.gather(
            optional("alarms", api.alarms),
            optional("policies", api.policies, vhost),
            self.attempt(api.askable_workers, vhost),
            optional("the metadata store", api.uses_khepri) if at_risk else asyncio.sleep(0),
            self._with_details(vhost, queues),
            asyncio.gather(*(optional("bindings", api.bound_to, vhost, g) for g in groups)),
        )
        companions = await beside
        dead_letters = None
        if policies:
            unread += ["operator policies: the API does not list them"] * (policies[1] is None)

            def governed(each: Statistics) -> Statistics:
                queue = with_policies(each.queue, version, policies, each.policy_names)
                return replace(each, queue=queue)

            queues = list(map(governed, queues))
            if companions is not None:
                may_feed = self.wants_dead_letters and any(map(may_be_store, queues))
                companions |= {
                    n: governed(s) for n, s in companions.items() if may_feed or s.queue.holds_for
                }
                if self.wants_dead_letters:
                    others = (
                        s for n, s in companions.items() if may_feed or n.endswith(ERROR_SUFFIXES)
                    )
                    known = {
                        s.queue.name: (s, Behaviour(s.queue, version)) for s in (*others, *queues)
                    }
                    dead_letters = await self._find_dead_letters(vhost, queues, known, unread)
        if self._closed_vhosts:
            unread.append(
                f"the queues in {listed_briefly(self._closed_vhosts)}: this user has no access"
            )
        bound = dict(zip(groups, bindings, strict=True))
        broker = BrokerFacts(version, alarms, self.overview.keeps_rates, khepri)
        facts = VhostFacts(queues, broker, askable, bound, companions=companions)
        facts.channels, facts.dead_letters = await loads, dead_letters or {}
        if (markers := await pausing) is not None:
            facts.pauses = {
                queue: Pause.of_marker(each.arguments) for queue, each in markers.items()
            }
        if records := await reading:
            topics = {topic for each in queues for topic in each.queue.topics}
            ours = tuple(each for each in records.retirements if each.new in topics)
            old = await optional("old queues", read_predecessors, api, vhost, ours) if ours else []
            if old is not None:
                facts.records, facts.predecessors = records, old
        facts.unread = sorted(set(unread))
        return facts

    async def _find_dead_letters(
        self,
        vhost: str,
        queues: list[Statistics],
        known: dict[str, tuple[Statistics, Behaviour]],
        unread: list[str],
    ) -> dict[str, DeadLetters]:
        try:
            return await self._dead_letters.find(vhost, queues, known)
        except BrokerError as error:
            unread.append(f"dead letters: {error.cause}")
            return {}

    async def _channels(
        self, vhost: str, queues: list[Statistics], version: Version
    ) -> dict[str, ChannelLoad]:
        """Read those that show whether an active consumer is stuck, or a standby has timed out."""
        names = frozenset(
            row.channel
            for each in queues
            for row in each.rows or []
            if row.channel and not parse_identity(row.tag)
            if (
                each.unacked and not each.ack_rate
                if row.flagged
                else Behaviour(each.queue, version).queue_keeps_timeout
            )
        )
        return (await self.attempt(self.management.channels, vhost, names) or {}) if names else {}

    async def notes(self, vhost: str) -> dict[str, list[int]]:
        """The Unix times at which commands have left a note, by the note's prefix."""
        times = defaultdict[str, list[int]](list)
        for each in await self.attempt(self.management.queues, vhost, False) or []:
            if note := re.fullmatch(r"(.*\.)([0-9]{1,12})", each.queue.name):
                times[note[1]].append(int(note[2]))
        return times

    async def held_marks(self, vhost: str, queues: Collection[str]) -> dict[str, bool]:
        """Whether each queue has the mark of held keys. Empty if the API does not say."""
        found = await self.attempt(self._markers, vhost, Marker.HELD, tuple(sorted(queues)))
        return {} if found is None else {queue: queue in found for queue in queues}

    async def _markers(
        self, vhost: str, marker: Marker, queues: tuple[str, ...]
    ) -> dict[str, Exchange]:
        api, names = self.management, [marker.name_for(queue) for queue in queues]
        if len(names) > FEW_NAMES:
            found = list(map((await api.exchanges(vhost)).get, names))
        else:
            found = await asyncio.gather(*(api.exchange(vhost, name) for name in names))
        return {queue: each for queue, each in zip(queues, found, strict=True) if each}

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
        if vhost is None:
            self._closed_vhosts = await self._without_access({s.queue.vhost for s in everything})
        selected = [each for each in everything if self.selection.has_name_of(each.queue)]
        # Held messages show on the queue that they came from.
        listed = [
            s for s in selected if is_meant_as_sac(s.queue.arguments) and not s.queue.holds_for
        ]
        listed = [each for each in listed if not each.queue.is_stream]
        # Only a stream's consumers show whether it has a SAC group.
        streams = [each for each in selected if each.queue.is_stream]
        self.is_bulk = len(listed) > FEW_QUEUES
        found = await self._read_listed(vhost, listed, self.is_bulk)
        found += await self._read_listed(vhost, streams, in_bulk=True) if streams else []
        return found

    async def _without_access(self, seen: set[str]) -> list[str]:
        """The list of all queues leaves out such vhosts in silence. Raises if there is no other."""
        api = self.management
        if await api.has_tag("administrator"):
            return []

        async def is_closed(vhost: str) -> bool:
            try:
                await self._ask(api.queues, vhost, False)
            except Forbidden:
                return True
            return False

        others = sorted({*await self._ask(api.vhosts)} - seen)
        answers = await asyncio.gather(*map(is_closed, others))
        if not seen and all(answers):
            cause = "this user has no access to any vhost, so it cannot see any queue"
            raise Forbidden(cause, "Grant it a permission there. See: sacctl docs permissions")
        return list(compress(others, answers))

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
        needs_all = len(queues) > FEW_NAMES
        if self.wants_dead_letters:
            names += [each.queue.name + suffix for each in queues for suffix in ERROR_SUFFIXES]
            needs_all |= any(map(may_be_store, queues))
        listed: Iterable[Statistics | None] | None = self._everything
        try:
            if listed is None and not needs_all:
                listed = await asyncio.gather(*(self._ask(api.queue, vhost, n) for n in names))
            elif listed is None:
                listed = await self._ask(api.queues, vhost)
        except BrokerError:
            return None
        # A `.held` name alone does not make a queue ours.
        ours = (
            s for s in listed if s and (s.queue.holds_for or not s.queue.name.endswith(HELD_SUFFIX))
        )
        return {each.queue.name: each for each in ours if each.queue.vhost == vhost}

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
