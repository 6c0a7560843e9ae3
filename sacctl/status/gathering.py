"""One look at some queues of a vhost: the API's facts, the workers' answers, and the counts."""

import asyncio
from contextlib import suppress

from msgspec.structs import replace

from sacctl.base.errors import BrokerError, CannotTell, Missing, OtherBroker, SacctlError, Unknown
from sacctl.broker.control_exchange import unbind
from sacctl.broker.management import NAME_THE_CLUSTER, MaybeOtherBroker
from sacctl.host.clock import monotonic, unix_time
from sacctl.rabbit.dead_letters import DeadLetters
from sacctl.rabbit.migration import Migrations
from sacctl.rabbit.protocol import Addressee, Answer, parse_identity
from sacctl.rabbit.queues import HELD_SUFFIX, HOLDS_KEYS, PARKED_SUFFIX, SAC, Queue, held_name
from sacctl.rabbit.statistics import Counts, Statistics
from sacctl.status.amqp_source import REQUEST_PATIENCE, AmqpSource
from sacctl.status.api_source import ApiSource, Unread, VhostFacts
from sacctl.status.logic.evidence import (
    NO_HELD_QUEUE,
    NOT_COUNTED,
    BrokerFacts,
    Evidence,
    HeldQueueFacts,
)
from sacctl.status.logic.line import line_of
from sacctl.status.logic.turnover import needs_closings

_Askable = dict[str, list[Addressee]]
_UNREAD_PAUSE = Unknown(CannotTell("the management API does not show whether it is paused"))


class Gathering:
    _facts: VhostFacts

    def __init__(self, api: ApiSource, amqp: AmqpSource, vhost: str) -> None:
        self.missing: list[Missing] = []
        self._api, self._amqp, self._vhost = api, amqp, vhost
        self._queues: dict[str, Statistics] = {}
        self._no_api: dict[str, BrokerError] = {}
        self._marks: dict[str, bool] = {}
        self._heard: dict[str, Answer] | None = None
        self._counts: dict[str, Counts | Unknown] = {}

    async def run(
        self, found: list[Statistics | Unread], began: float, looked: float
    ) -> list[Evidence]:
        """`began` is when the survey started, and `looked` how much later this look did."""
        await self._read(found)
        watched = monotonic() - began
        if self._api.needs_live_counts:
            await self._ask_and_count()
            await self._read_marks()  # Last, or a message that is being held could be missed.
        else:
            await asyncio.gather(self._ask_and_count(), self._read_marks())
        evidence = [self._evidence(each, looked, watched) for each in self._queues.values()]
        with_history = (each for each in evidence if each.statistics.trends.lengths.samples)
        if not any(needs_closings(each, line_of(each)) for each in with_history):
            return evidence
        closings = await self._api.attempt(self._api.management.closings)
        return [replace(each, closings=closings) for each in evidence]

    async def _read(self, found: list[Statistics | Unread]) -> None:
        amqp, read = self._amqp, [each for each in found if isinstance(each, Statistics)]
        await amqp.connect()
        if read:
            reading = self._api.facts(self._vhost, read)
            self._facts, _ = await asyncio.gather(reading, self._check_same_broker())
            if not isinstance(records := self._facts.records, Unknown):
                await amqp.convert(self._api.management, records.outdated)
        else:
            self._facts = VhostFacts([], BrokerFacts(amqp.link.version if amqp.link else ()))
        self._queues = {each.queue.name: each for each in self._facts.queues}
        for unread in (each for each in found if isinstance(each, Unread)):
            try:
                described = await amqp.describe(unread.name)
            except Missing as missing:
                self.missing += [missing] * (unread.name in self._api.selection.names)
                continue
            if described is None and not read:
                raise unread.error
            for each in described or [unread.blank]:
                self._queues[each.queue.name], self._no_api[each.queue.name] = each, unread.error

    async def _check_same_broker(self) -> None:
        amqp = self._amqp
        try:
            if amqp.link and not await self._api.is_of(amqp.link):
                cause = "--url and --api lead to different brokers"
                await amqp.give_up(OtherBroker(cause, NAME_THE_CLUSTER))
        except MaybeOtherBroker as doubt:
            amqp.set_aside(doubt)
        except BrokerError as error:
            amqp.set_aside(MaybeOtherBroker(error.cause))

    async def _ask_and_count(self) -> None:
        """Count last, so that the consumer count includes every worker that has answered."""
        self._heard = await self._ask()
        self._counts = await self._count()

    async def _read_marks(self) -> None:
        wanted, api = set[str](), self._api
        for name, queue in ((name, each.queue) for name, each in self._queues.items()):
            if queue.holds_for or self._held_queue(queue).exists is not False:
                wanted.add(queue.holds_for or name)
            elif api.needs_live_counts and queue.is_sac:  # `QUEUE.held` may be newer than our list.
                wanted.add(name)
        marks = await api.held_marks(self._vhost, wanted - self._no_api.keys())
        wanted |= {name.removesuffix(HELD_SUFFIX) for name in self._no_api}
        self._marks = await self._amqp.held_marks(wanted - marks.keys()) | marks
        for name in self._no_api:  # AMQP does not show the argument that marks a `QUEUE.held`.
            if name.endswith(HELD_SUFFIX) and self._marks.get(name.removesuffix(HELD_SUFFIX)):
                queue = self._queues[name].queue
                queue = replace(queue, arguments=queue.arguments | {HOLDS_KEYS: True})
                self._queues[name] = replace(self._queues[name], queue=queue)

    async def _ask(self) -> dict[str, Answer] | None:
        """The workers' answers by their ids, or None if they cannot be asked."""
        amqp, facts, askable = self._amqp, self._facts, self._facts.askable
        topics = {topic for each in self._queues.values() for topic in each.queue.topics}
        # Without the API, any name with a dot may be a partition, so ask its group too.
        topics |= {name.rpartition(".")[0] for name in self._no_api if "." in name}
        expected = None
        if askable is not None:
            facts.askable = askable = await self._without_leftovers(askable)
            topics &= askable.keys()
            if not (expected := {worker.id for topic in topics for worker in askable[topic]}):
                return {}
            if facts.broker.alarms:
                amqp.obstacle = "a broker alarm blocks all publishing"
                return None
        if (answers := await amqp.ask(topics, expected)) is None:
            return None
        heard = {answer.report.worker.id: answer for answer in answers}
        # A worker that has left since it was listed does not count as silent.
        if not (askable and expected) or expected <= heard.keys():
            return heard
        now = await self._api.attempt(self._api.management.askable_workers, self._vhost)
        if now is not None:
            there = {worker.id for workers in now.values() for worker in workers} | heard.keys()
            facts.askable = {t: [w for w in ws if w.id in there] for t, ws in askable.items()}
        return heard

    async def _without_leftovers(self, askable: _Askable) -> _Askable:
        """Drop duplicates and dead workers. One that is listed with a connection counts as alive.

        A consumer's row alone proves nothing, as it outlasts the consumer's node.
        """
        queues = self._queues.values()
        topics = {topic for each in queues for topic in each.queue.topics} & askable.keys()
        rows = (row for each in queues for row in each.rows or [] if row.connection)
        listed = {worker.id for row in rows if (worker := parse_identity(row.tag))}
        doubted = {w.mailbox: t for t in topics for w in askable[t] if w.id not in listed}
        left = await self._left_behind(doubted) if doubted else set()
        return {
            topic: [*{each.id: each for each in workers if each.mailbox not in left}.values()]
            for topic, workers in askable.items()
        }

    async def _left_behind(self, topics: dict[str, str]) -> set[str]:
        """Return the mailboxes that are surely abandoned. `topics` maps each one to its topic."""
        # Counting a queue on a dead node would block for a minute.
        listed = await self._api.attempt(self._api.management.queues, self._vhost, False)
        down = {each.queue.name for each in listed or [] if each.is_down}
        counts = await self._amqp.counts(topics.keys() - down)
        unused = {
            mailbox
            for mailbox, count in counts.items()
            if isinstance(count, Counts) and not count.consumers
        }
        if link := self._amqp.link:
            # Unbind them: no worker reuses a mailbox, and counting it again would delay its expiry.
            with suppress(TimeoutError, SacctlError):
                async with asyncio.timeout(REQUEST_PATIENCE + 4 * link.round_trip):
                    await asyncio.gather(*(unbind(link, each, [topics[each]]) for each in unused))
        return down | unused

    async def _count(self) -> dict[str, Counts | Unknown]:
        # A stream counts neither its backlog nor the consumers of the stream protocol.
        wanted = [each for each in self._queues.values() if not each.queue.is_stream]
        if self._api.is_bulk:
            wanted = [s for s in wanted if not (s.rows and all(row.connection for row in s.rows))]
        else:
            companions = self._facts.companions or {}
            for suffix in PARKED_SUFFIX, HELD_SUFFIX:
                wanted += filter(None, (companions.get(name + suffix) for name in self._queues))
            wanted += (s for each in self._facts.dead_letters.values() for s in each.queues or ())
        return await self._amqp.counts({each.queue.name for each in wanted if not each.is_down})

    def _evidence(self, statistics: Statistics, looked: float, watched: float) -> Evidence:
        facts, heard, queue = self._facts, self._heard, statistics.queue
        no_api = self._no_api.get(queue.name)
        askable = [w for topic in queue.topics for w in (facts.askable or {}).get(topic, [])]
        if facts.askable is None or no_api:
            answers = [
                answer
                for answer in (heard or {}).values()
                if answer.seat(queue.name) or queue.name in answer.report.kept_out
            ]
        else:
            answers = [heard[worker.id] for worker in askable if heard and worker.id in heard]
        kind_is_known = not no_api or queue.is_read_over_amqp
        if not kind_is_known and any(not answer.report.assumes_sac for answer in answers):
            checked = replace(queue, arguments=queue.arguments | {SAC: True})  # The worker checked.
            statistics, kind_is_known = replace(statistics, queue=checked), True
        may_have_workers = bool(askable) or facts.askable is None
        return Evidence(
            statistics,
            facts.broker,
            self._counts.get(queue.name, NOT_COUNTED),
            [*askable],
            answers=None if heard is None else answers,
            not_asked=self._amqp.obstacle if heard is None and may_have_workers else None,
            no_amqp=self._amqp.failure,
            no_api=no_api,
            kind_is_known=kind_is_known,
            bound=facts.bound.get(queue.group or ""),
            migrations=self._migrations(queue),
            parked=self._parked(queue.name + PARKED_SUFFIX),
            held_queue=self._held_queue(queue),
            connections=self._api.connections,
            pause=_UNREAD_PAUSE if facts.pauses is None or no_api else facts.pauses.get(queue.name),
            channels=facts.channels,
            dead_letters=self._dead_letters(queue),
            is_named=queue.name in self._api.named,
            looked=looked,
            watched=watched,
            time=unix_time(),
            unread=tuple(facts.unread),
        )

    def _dead_letters(self, queue: Queue) -> DeadLetters:
        def counted(each: Statistics) -> Statistics:
            live = self._counts.get(each.queue.name)
            return replace(each, ready=live.ready) if isinstance(live, Counts) else each

        found = self._facts.dead_letters.get(queue.name, DeadLetters(queues=None))
        return replace(found, queues=found.queues and tuple(map(counted, found.queues)))

    def _migrations(self, queue: Queue) -> Migrations | Unknown:
        records, topics = self._facts.records, set(queue.topics)
        if isinstance(records, Unknown):
            return records
        return Migrations(
            next((each for each in records.unfinished if {each.old, each.new} & topics), None),
            tuple(each for each in self._facts.predecessors if each.retirement.new in topics),
            next((each.new for each in records.retirements if each.old in topics), None),
        )

    def _held_queue(self, queue: Queue) -> HeldQueueFacts:
        companions, name = self._facts.companions, held_name(queue.name)
        if queue.holds_for:
            itself, counts = self._queues[queue.name], self._counts.get(queue.name, NOT_COUNTED)
            return HeldQueueFacts(True, self._marks.get(queue.holds_for), itself, counts)
        is_known = queue.name not in self._no_api
        if queue.is_stream or (is_known and not queue.is_sac):
            return NO_HELD_QUEUE
        exists = name in companions if companions is not None and is_known else None
        statistics = (companions or {}).get(name)
        counts = self._counts.get(name, NOT_COUNTED)
        return HeldQueueFacts(exists, self._marks.get(queue.name), statistics, counts)

    def _parked(self, parked: str) -> int | None:
        parked_queues, live = self._facts.companions, self._counts.get(parked)
        if parked_queues is None or parked not in parked_queues:
            return None if parked_queues is None else 0
        return live.ready if isinstance(live, Counts) else parked_queues[parked].ready
