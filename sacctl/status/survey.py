"""Look at queues, and look again until the evidence can be trusted."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from math import inf
from typing import Any, TypeVar, cast

from msgspec import structs

from sacctl.base.errors import Missing, SacctlError, known
from sacctl.broker.gateway import Gateway
from sacctl.broker.management import Management
from sacctl.host.clock import monotonic
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.markers import note_prefix
from sacctl.rabbit.queues import Selection, missing_error, stream_error
from sacctl.rabbit.statistics import ROW_LAG, Statistics
from sacctl.status.amqp_source import AmqpSource
from sacctl.status.api_source import ApiSource, Unread, where
from sacctl.status.gathering import Gathering
from sacctl.status.logic.evidence import BrokerFacts, Evidence
from sacctl.status.logic.limits import Limits
from sacctl.status.logic.observation import Observation, Observer
from sacctl.status.logic.role import StreamGroups

PATIENCE = 15.0
"""How long `settle` waits by default for an answer that can be trusted."""
POLL = 0.15
_LONGEST_REST = 2.0

T = TypeVar("T")
OnLook = Callable[[list[Observation]], None]


@asynccontextmanager
async def surveying(
    broker: Broker,
    what: Selection | str,
    limits: Limits | None = None,
    for_drain: bool = False,
    groups: StreamGroups | None = None,
) -> AsyncIterator["Survey"]:
    """Pass a Selection to report on queues, or a name to act on one. A name refuses streams."""
    selection = Selection((what,)) if isinstance(what, str) else what
    gateway = Gateway(broker)
    api = ApiSource(gateway, selection, for_drain)
    streams = (groups or StreamGroups()) if selection is what else None
    survey = Survey(gateway, api, limits or Limits(), streams)
    try:
        yield survey
    finally:
        await survey.close()


class Survey:
    def __init__(
        self, gateway: Gateway, api: ApiSource, limits: Limits, streams: StreamGroups | None
    ) -> None:
        self.broker = gateway.broker
        self.management: Management = api.management
        self.on_statistics: OnLook | None = None
        """Called with what the API alone suggests, before the workers are asked."""
        self.missing: list[Missing] = []
        """The given names that the last look did not find. The others are still reported."""
        self._api, self._limits = api, limits
        self._sources = {gateway.vhost: AmqpSource(gateway)}
        self._streams = streams
        """None if streams are refused. `start_over` keeps it, to report groups a restart lost."""
        self.needs_proof = streams is None
        """Whether to allow for a newcomer of which there is no sign, as one that acts must."""
        api.wants_dead_letters = streams is not None
        self._answers: dict[object, asyncio.Future[Any]] = {}
        self.start_over()

    def amqp(self, vhost: str | None = None) -> AmqpSource:
        vhost = vhost or self.broker.vhost
        if vhost not in self._sources:
            self._sources[vhost] = AmqpSource(Gateway(replace(self.broker, vhost=vhost)))
        return self._sources[vhost]

    def start_over(self) -> None:
        """Forget what was seen, after a change that makes it stale."""
        self._began, self._api.overview = monotonic(), None
        self._observer = Observer(self._limits, self._streams)
        self.try_again()

    def try_again(self) -> None:
        """Give AMQP another chance, where it could not be reached."""
        for source in self._sources.values():
            source.try_again()

    async def looks(
        self, patience: float = inf, thorough: bool = True, pause: float = POLL
    ) -> AsyncIterator[list[Observation]]:
        """Look at once, and again until time is up. Code after the loop is for a timeout.

        The time that the caller spends on a look counts towards the pause before the next.
        """
        deadline = monotonic() + patience
        while True:
            began = monotonic()
            observations = await self.look(thorough)
            # Pause for as long as the look took, to limit the load on the broker.
            took = monotonic() - began
            due = monotonic() + max(pause, min(took, _LONGEST_REST))
            # If the answers can be trusted soon, look right then. An earlier look would delay it.
            answers_due = self._began + max((each.due or 0 for each in observations), default=0)
            if began < answers_due < due + 2 * took:
                due = answers_due + 0.01
            yield observations
            if monotonic() >= deadline:
                return
            await asyncio.sleep(min(due, deadline) - monotonic())

    async def watch(
        self, patience: float = inf, pause: float = POLL
    ) -> AsyncIterator[list[Observation] | SacctlError]:
        """Like `looks`, but once a look has worked, yield each failure and start over."""
        deadline, has_seen = monotonic() + patience, False
        while not has_seen or monotonic() < deadline:
            try:
                async for observations in self.looks(deadline - monotonic(), pause=pause):
                    has_seen = True
                    yield observations
                    self.try_again()
            except SacctlError as failure:
                if not has_seen:
                    raise
                self.start_over()
                yield failure
                await asyncio.sleep(pause)

    async def settle(
        self,
        patience: float = PATIENCE,
        thorough: bool = True,
        on_wait: OnLook = lambda _: None,
        for_health: bool = False,
    ) -> list[Observation]:
        """Look until every queue's answer can be trusted, or time is up.

        With `for_health`, also until it is clear whether new consumers stay.
        """
        deadline = monotonic() + patience
        async for observations in self.looks(patience, thorough):
            is_open = (not each.settled or (for_health and each.may_flap) for each in observations)
            if not any(is_open) or monotonic() >= deadline:
                break
            on_wait(observations)
        return observations

    async def after_next_report(self, queue: str, with_size: bool = False) -> Observation:
        """Observe the one queue, once its statistics are newer than this call."""
        known(await self.amqp().gateway.next_report(queue, with_size))
        (observation,) = await self.look(thorough=False)
        return observation

    async def once_listed(self) -> Observation:
        """Observe the one queue, once the API has had time to list consumers and connections."""
        async for (observation,) in self.looks(ROW_LAG + 1, thorough=False):
            status = observation.status
            if not status.unlisted and all(each.connection for each in status.consumers):
                break
        return observation

    async def once_per_look(self, request: Callable[[str], Awaitable[T]], argument: str) -> T:
        """Share one request among the plans of many queues."""
        if (key := (request, argument)) not in self._answers:
            self._answers[key] = asyncio.ensure_future(request(argument))
        return cast(T, await self._answers[key])

    def count_freshly(self) -> None:
        """Fetch fresh counts from now on. It costs requests, but can prove a queue empty."""
        self._api.needs_live_counts = True

    def take_turns(self) -> None:
        """For a long watch, spread the reading of many stalled queues over several looks."""
        self._api.takes_turns = True

    def select(self, *names: str) -> None:
        self._api.selection = Selection(names)

    async def look(self, thorough: bool = True) -> list[Observation]:
        """Look once. Only a `thorough` look allows for consumers that the API has yet to list."""
        looked, self._answers = monotonic() - self._began, {}
        connecting = asyncio.ensure_future(self.amqp().connect())
        try:
            found, self.missing = await self._api.find()
            if self.on_statistics and (overview := self._api.overview):
                facts = BrokerFacts(overview.version)
                read = (each for each in found if isinstance(each, Statistics))
                early = [Evidence(s, facts, is_named=s.queue.name in self._api.named) for s in read]
                self.on_statistics(Observer(self._limits).observe(early, thorough))
            await connecting
        finally:
            connecting.cancel()
        by_vhost: dict[str, list[Statistics | Unread]] = {}
        for each in found:
            by_vhost.setdefault(where(each)[0], []).append(each)
        await self._keep_only(by_vhost)
        evidence = []
        for vhost, queues in by_vhost.items():
            gathering = Gathering(self._api, self.amqp(vhost), vhost)
            evidence += await gathering.run(queues, self._began, looked)
            self.missing += gathering.missing
        if not evidence and (names := self._api.selection.names):
            raise self.missing[0] if self.missing else missing_error(names[0], self.broker.vhost)
        stream = next((each.queue for each in evidence if each.queue.is_stream), None)
        if stream and self._streams is None:
            name = self._api.selection.names[0]
            raise stream_error(name, "stream" if name == stream.name else "super stream")
        if self.needs_proof:
            evidence = [structs.replace(each, needs_proof=True) for each in evidence]
        thorough = thorough and not self._api.is_bulk
        observations = self._observer.observe(evidence, thorough)
        if vhosts := {each.status.vhost for each in observations if each.may_be_our_doing}:
            notes = {vhost: await self._api.notes(vhost) for vhost in vhosts}
            explained = [_with_notes(each, notes.get(each.queue.vhost, {})) for each in evidence]
            observations = self._observer.observe(explained, thorough)
        return observations

    async def _keep_only(self, by_vhost: dict[str, list[Statistics | Unread]]) -> None:
        """Forget the queues, connections and vhosts that have gone, as a survey can last days."""
        found = [each for queues in by_vhost.values() for each in queues]
        self._api.keep_only([each for each in found if isinstance(each, Statistics)])
        for vhost in self._sources.keys() - by_vhost.keys() - {self.broker.vhost}:
            await self._sources.pop(vhost).close()
        for vhost, source in self._sources.items():
            source.keep_only({where(each)[1] for each in by_vhost.get(vhost, [])})

    async def close(self) -> None:
        await asyncio.gather(*(source.close() for source in self._sources.values()))


def _with_notes(evidence: Evidence, notes: dict[str, list[int]]) -> Evidence:
    times = notes.get(note_prefix(evidence.queue.name), [])
    return structs.replace(evidence, own_acts=tuple((evidence.time or 0) - each for each in times))
