"""Gather the evidence about queues, and look again until it can be trusted."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from time import monotonic

from sacctl.core.control import Answer
from sacctl.core.endpoints import Broker
from sacctl.core.errors import BrokerError, CannotTell, Missing, OtherBroker
from sacctl.core.identity import Identity
from sacctl.core.observing.drain import FRESH_REVISION
from sacctl.core.observing.evidence import BrokerFacts, Evidence
from sacctl.core.observing.findings import Limits
from sacctl.core.observing.line import ROW_LAG
from sacctl.core.observing.observation import Observation, Observer
from sacctl.core.observing.statistics import Counts, Statistics
from sacctl.core.queues import PARKED_SUFFIX, SAC, Selection
from sacctl.ops.amqp_source import AmqpSource
from sacctl.ops.api_source import ApiSource, Unread, VhostFacts, where

PATIENCE = 15.0
POLL = 0.15
_CHECK = "Check both. If they are one cluster, name it: rabbitmqctl set_cluster_name"

OnLook = Callable[[list[Observation]], None]


@asynccontextmanager
async def surveying(
    broker: Broker, what: Selection | str, limits: Limits | None = None, for_drain: bool = False
) -> AsyncIterator["Survey"]:
    selection = Selection((what,)) if isinstance(what, str) else what
    survey = Survey(broker, ApiSource(broker, selection, for_drain), limits or Limits())
    try:
        yield survey
    finally:
        await survey.close()


class Survey:
    def __init__(self, broker: Broker, api: ApiSource, limits: Limits) -> None:
        self.broker, self.management = broker, api.management
        self.on_statistics: OnLook | None = None
        """Is given what the API alone suggests, before the workers are asked."""
        self.missing: list[Missing] = []
        """Of the names that were given, as of the last look. They hide no other."""
        self._api, self._limits = api, limits
        self._sources: dict[str, AmqpSource] = {}
        self.start_over()

    def amqp(self, vhost: str | None = None) -> AmqpSource:
        vhost = vhost or self.broker.vhost
        if vhost not in self._sources:
            self._sources[vhost] = AmqpSource(replace(self.broker, vhost=vhost))
        return self._sources[vhost]

    def start_over(self) -> None:
        """Forget what was seen, after a change that makes it old."""
        self._began, self._observer, self._api.overview = monotonic(), Observer(self._limits), None
        self.try_again()

    def try_again(self) -> None:
        """Give AMQP another chance, where it could not be reached."""
        for source in self._sources.values():
            source.try_again()

    async def settle(
        self, patience: float = PATIENCE, thorough: bool = True, on_wait: OnLook = lambda _: None
    ) -> list[Observation]:
        """Look until every queue's answer can be trusted, or time is up."""
        deadline = monotonic() + patience
        while True:
            looked = monotonic()
            observations = await self.look(thorough)
            if all(each.settled for each in observations) or monotonic() >= deadline:
                return observations
            on_wait(observations)
            # Leave the broker as much time as we took from it.
            await asyncio.sleep(min(max(POLL, monotonic() - looked), 2, deadline - monotonic()))

    async def next_report(self) -> Observation:
        """Of one quorum queue, once its statistics are from after this call."""
        deadline, revisions = monotonic() + 2 * PATIENCE, set[int | None]()
        while monotonic() < deadline:
            (observation,) = await self.look(thorough=False)
            revisions |= {observation.evidence.statistics.revision} - {None}
            if len(revisions) >= FRESH_REVISION:
                return observation
            await asyncio.sleep(2 * POLL)
        raise CannotTell("the queue does not report its counts", "See `sacctl status`.")

    async def once_listed(self) -> Observation:
        """Of one queue, once the API has had time to list its consumers and their connections."""
        deadline = monotonic() + ROW_LAG + 1
        while True:
            (observation,) = await self.look(thorough=False)
            status = observation.status
            is_whole = not status.unlisted and all(each.connection for each in status.consumers)
            if is_whole or monotonic() > deadline:
                return observation
            await asyncio.sleep(POLL)

    def narrow_to(self, queue: str) -> None:
        self._api.selection = Selection((queue,))

    async def look(self, thorough: bool = True) -> list[Observation]:
        """Look once. Unless `thorough`, do not allow for consumers that are not listed yet."""
        looked = monotonic() - self._began
        connecting = asyncio.ensure_future(self.amqp().connect())
        try:
            found, self.missing = await self._api.find()
            if self.on_statistics and (overview := self._api.overview):
                facts = BrokerFacts(overview.version)
                early = [Evidence(each, facts) for each in found if isinstance(each, Statistics)]
                self.on_statistics(Observer(self._limits).observe(early, thorough))
            await connecting
        finally:
            connecting.cancel()
        by_vhost: dict[str, list[Statistics | Unread]] = {}
        for each in found:
            by_vhost.setdefault(where(each)[0], []).append(each)
        evidence = []
        for vhost, queues in by_vhost.items():
            evidence += await self._gather(vhost, queues, looked)
        if self.missing and not evidence:
            raise self.missing[0]
        return self._observer.observe(evidence, thorough and not self._api.is_bulk)

    async def close(self) -> None:
        await asyncio.gather(*(source.close() for source in self._sources.values()))

    async def _gather(
        self, vhost: str, found: list[Statistics | Unread], looked: float
    ) -> list[Evidence]:
        amqp = self.amqp(vhost)
        await amqp.connect()
        read = [each for each in found if isinstance(each, Statistics)]
        if read:
            facts, _ = await asyncio.gather(self._api.facts(vhost, read), self._match(amqp))
        else:
            facts = VhostFacts([], BrokerFacts(amqp.link.version if amqp.link else ()))
        queues, no_api = {each.queue.name: each for each in facts.queues}, {}
        for unread in (each for each in found if isinstance(each, Unread)):
            try:
                described = await amqp.describe(unread.name)
            except Missing as missing:
                self.missing += [missing] * (unread.name in self._api.selection.names)
                continue
            if described is None and not read:
                raise unread.error
            for each in described or [unread.blank]:
                queues[each.queue.name], no_api[each.queue.name] = each, unread.error
        watched = monotonic() - self._began
        topics = {topic for each in queues.values() for topic in each.queue.topics}
        if no_api:  # Only the API shows that a queue is a partition.
            topics |= {name.rpartition(".")[0] for name in no_api if "." in name}
        listeners, answers = await self._ask(vhost, topics, facts)
        # Counting comes last, so that it vouches for the workers that answered before.
        counted = [s for s in queues.values() if not (s.is_down or (self._api.is_bulk and s.rows))]
        lots = [lot for name in queues if (lot := (facts.lots or {}).get(name + PARKED_SUFFIX))]
        counted += [] if self._api.is_bulk else [lot for lot in lots if not lot.is_down]
        counts = await amqp.counts({each.queue.name for each in counted})
        by_id = {answer.report.worker.id: answer for answer in answers or []}
        evidence = []
        for name, each in queues.items():
            workers = [w for topic in each.queue.topics for w in (listeners or {}).get(topic, [])]
            theirs = [by_id[w.id] for w in workers if w.id in by_id]
            if listeners is None or name in no_api:
                theirs = [answer for answer in by_id.values() if answer.seat(name)]
            kind_is_known = name not in no_api or each.queue.is_probed
            if not kind_is_known and any(not answer.report.assumes_sac for answer in theirs):
                arguments = each.queue.arguments | {SAC: True}  # The worker has checked.
                each = replace(each, queue=replace(each.queue, arguments=arguments))
                kind_is_known = True
            may_have_workers = bool(workers) or listeners is None
            evidence.append(
                Evidence(
                    each,
                    facts.broker,
                    counts.get(name),
                    workers,
                    answers=None if answers is None else theirs,
                    not_asked=amqp.obstacle if answers is None and may_have_workers else None,
                    no_amqp=amqp.failure,
                    no_api=no_api.get(name),
                    kind_is_known=kind_is_known,
                    bound=facts.bound.get(each.queue.group or ""),
                    migration=next(
                        (m for m in facts.migrations if {m.old, m.new} & {*each.queue.topics}), None
                    ),
                    parked=_parked(name, facts, counts),
                    connection_names=self._api.connection_names,
                    unread=tuple(facts.unread),
                    looked=looked,
                    watched=watched,
                )
            )
        return evidence

    async def _match(self, amqp: AmqpSource) -> None:
        try:
            if amqp.link and not await self._api.is_of(amqp.link):
                await amqp.give_up(OtherBroker("--url and --api lead to different brokers", _CHECK))
        except BrokerError as error:
            cause = f"--url and --api may lead to different brokers: {error.cause}"
            await amqp.give_up(OtherBroker(cause, _CHECK))

    async def _ask(
        self, vhost: str, topics: set[str], facts: VhostFacts
    ) -> tuple[dict[str, list[Identity]] | None, list[Answer] | None]:
        amqp, listeners = self.amqp(vhost), facts.listeners
        if listeners is None:
            return None, await amqp.ask(topics, None)
        expected = {worker.id for topic in topics for worker in listeners.get(topic, [])}
        if not expected:
            return listeners, []
        if facts.broker.alarms:
            amqp.obstacle = "an alarm blocks questions"
            return listeners, None
        answers = await amqp.ask(topics & listeners.keys(), expected)
        heard = {answer.report.worker.id for answer in answers or []}
        if answers is None or expected <= heard:
            return listeners, answers
        # One that has left since it was listed is not silent.
        if (now := await self._api.listeners(vhost)) is not None:
            there = heard | {worker.id for workers in now.values() for worker in workers}
            listeners = {t: [w for w in ws if w.id in there] for t, ws in listeners.items()}
        return listeners, answers


def _parked(queue: str, facts: VhostFacts, counts: dict[str, Counts]) -> int | None:
    name = queue + PARKED_SUFFIX
    if facts.lots is None or name not in facts.lots:
        return None if facts.lots is None else 0
    live = counts.get(name)
    return live.ready if live and not (live.is_blank and live.came_late) else facts.lots[name].ready
