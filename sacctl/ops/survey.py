"""Gather the evidence about queues, and look again until it can be trusted."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from time import monotonic

from sacctl.broker.management import Management, Overview
from sacctl.core.endpoints import Broker
from sacctl.core.errors import Forbidden
from sacctl.core.evidence import Reading, read, withhold
from sacctl.core.findings import Limits, diagnose
from sacctl.core.hazards import group_findings
from sacctl.core.queues import missing_error, target_of
from sacctl.core.snapshot import Sighting, Statistics, Status
from sacctl.host.loop import in_thread
from sacctl.ops.witness import Witness

PATIENCE = 15.0
POLL = 0.15
FEW_QUEUES = 100
"""Up to this many are each looked at in full. A longer list is read in bulk, and is as old as
the broker's statistics."""


@dataclass
class Seen:
    sighting: Sighting
    reading: Reading
    settled: bool

    @property
    def status(self) -> Status:
        return self.reading.status


@asynccontextmanager
async def surveying(
    broker: Broker, name: str | None, limits: Limits | None = None, all_vhosts: bool = False
) -> AsyncIterator["Survey"]:
    survey = Survey(broker, name, limits or Limits(), all_vhosts)
    try:
        yield survey
    finally:
        await survey.close()


class Survey:
    """Of one queue, of a group, or with no name of every SAC queue."""

    def __init__(self, broker: Broker, name: str | None, limits: Limits, all_vhosts: bool) -> None:
        self.broker = broker
        self.management = Management(broker)
        self._name = name
        self._limits = limits
        self._vhost = None if all_vhosts else broker.vhost
        self._overview: Overview | None = None
        self._witnesses: dict[str, Witness] = {}
        self._began = monotonic()
        self._answers: dict[tuple[str, str], tuple[object, float]] = {}

    def witness(self, vhost: str | None = None) -> Witness:
        vhost = vhost or self.broker.vhost
        if vhost not in self._witnesses:
            self._witnesses[vhost] = Witness(replace(self.broker, vhost=vhost))
        return self._witnesses[vhost]

    def start_over(self) -> None:
        """Forget what was seen, after a change that makes it old."""
        self._began = monotonic()
        self._answers.clear()
        self._overview = None
        self.try_again()

    def try_again(self) -> None:
        """Give AMQP another chance, where it could not be reached."""
        for witness in self._witnesses.values():
            witness.try_again()

    async def settle(
        self,
        patience: float = PATIENCE,
        thorough: bool = True,
        on_wait: Callable[[Status], None] = lambda _: None,
    ) -> list[Seen]:
        """Look until every queue's answer can be trusted, or time is up."""
        deadline = monotonic() + patience
        while True:
            looked = monotonic()
            seen = await self.look(thorough)
            open_questions = [each.status for each in seen if not each.settled]
            if not open_questions or monotonic() >= deadline:
                return seen
            on_wait(open_questions[0])
            # Leave the broker as much time as we took from it.
            await asyncio.sleep(min(max(POLL, monotonic() - looked), deadline - monotonic()))

    async def look(self, thorough: bool = True) -> list[Seen]:
        """Look once. Unless `thorough`, do not allow for consumers that are not listed yet."""
        connecting = asyncio.ensure_future(self.witness().connect())
        try:
            self._overview = self._overview or await in_thread(self.management.overview)
            listed, alarms = await asyncio.gather(
                in_thread(self._fetch), in_thread(self.management.alarms)
            )
            await connecting
        finally:
            connecting.cancel()
        by_vhost: dict[str, list[Statistics]] = {}
        for statistics in listed:
            by_vhost.setdefault(statistics.queue.vhost, []).append(statistics)
        few = bool(self._name) or len(listed) <= FEW_QUEUES
        sightings = []
        for vhost, queues in by_vhost.items():
            sightings += await self._sight(vhost, queues, alarms, few)
        seen = [self._judge(sighting, thorough and few) for sighting in sightings]
        await self._check_groups(seen)
        return seen

    async def close(self) -> None:
        await asyncio.gather(*(witness.close() for witness in self._witnesses.values()))

    def _fetch(self) -> list[Statistics]:
        management, name, vhost = self.management, self._name, self.broker.vhost
        if name is None:
            return self._fetch_all()
        if found := self._in_full(vhost, name):
            return [found]
        if partitions := management.partitions(vhost, name):
            names = target_of(name, partitions).queues
            return self._each_in_full([(vhost, queue) for queue in names])
        management.require_vhost(vhost)
        raise missing_error(name, vhost)

    def _fetch_all(self) -> list[Statistics]:
        listed = [each for each in self.management.queues(self._vhost) if each.queue.is_sac]
        bulk = len(listed) > FEW_QUEUES and self.management.with_consumers(self._vhost, listed)
        if not bulk:
            return self._each_in_full([(each.queue.vhost, each.queue.name) for each in listed])
        # Only a queue that may be stuck or falling behind needs its history.
        suspects = [
            (each.queue.vhost, each.queue.name)
            for each in bulk
            if each.rows and ((each.unacked and not each.ack_rate) or (each.growth_rate or 0) > 0)
        ]
        full = {(each.queue.vhost, each.queue.name): each for each in self._each_in_full(suspects)}
        return [full.get((each.queue.vhost, each.queue.name), each) for each in bulk]

    def _in_full(self, vhost: str, name: str) -> Statistics | None:
        return self.management.queue(vhost, name, history=max(self._limits.stuck_after, 15))

    def _each_in_full(self, queues: list[tuple[str, str]]) -> list[Statistics]:
        with ThreadPoolExecutor(4) as pool:
            return [
                found for found in pool.map(lambda where: self._in_full(*where), queues) if found
            ]

    async def _sight(
        self, vhost: str, queues: list[Statistics], alarms: list[str], few: bool
    ) -> list[Sighting]:
        assert self._overview is not None
        witness = self.witness(vhost)
        await witness.connect()
        await witness.require_cluster(self._overview.cluster)
        topics = {topic for each in queues for topic in each.queue.topics}
        try:
            everyone = await in_thread(self.management.roll, vhost)
        except Forbidden:
            everyone = {}
        roll = {topic: workers for topic, workers in everyone.items() if topic in topics}
        watched = monotonic() - self._began
        if alarms and roll:
            answers, witness.obstacle = None, "an alarm blocks questions"
        else:
            answers = await witness.ask(roll)
        by_id = {answer.report.worker.id: answer for answer in answers or []}
        # Counting comes last, so that it vouches for the workers that answered before.
        counts = await witness.counts(
            each.queue.name for each in queues if each.has_majority and (few or not each.rows)
        )
        sightings = []
        for each in queues:
            workers = [worker for topic in each.queue.topics for worker in roll.get(topic, [])]
            theirs = None if answers is None else [by_id[w.id] for w in workers if w.id in by_id]
            live = counts.get(each.queue.name)
            sightings.append(
                Sighting(each, self._overview.version, live, workers, theirs, alarms, watched)
            )
        return sightings

    def _judge(self, sighting: Sighting, thorough: bool) -> Seen:
        reading, now = read(sighting), monotonic()
        status = reading.status
        active = status.active
        line = [(consumer.tag, consumer.priority) for consumer in status.consumers]
        answer = status.state, active and active.tag, reading.preempted_by is not None, line
        where = status.vhost, status.name
        if where not in self._answers or self._answers[where][0] != answer:
            self._answers[where] = answer, now
        too_soon = now - self._answers[where][1] < reading.hold_for
        if too_soon or (thorough and sighting.watched < reading.watch_for):
            withhold(reading)
        if sighting.roll and sighting.answers is None:
            status.not_asked = self.witness(status.vhost).obstacle
        status.findings = diagnose(sighting, reading, self._limits)
        hopeless = reading.preempted_by is not None or not sighting.statistics.has_majority
        return Seen(sighting, reading, status.state != "unconfirmed" or hopeless)

    async def _check_groups(self, seen: list[Seen]) -> None:
        firsts = {(each.status.vhost, each.status.group): each for each in reversed(seen)}
        for (vhost, group), first in firsts.items():
            if group is not None:
                bindings = await in_thread(self.management.bindings_from, vhost, group)
                bound = [destination for destination, _ in bindings]
                first.status.findings[:0] = group_findings(first.sighting.queue, bound)
