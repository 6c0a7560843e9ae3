"""Live evidence over AMQP: the workers' own answers, and a queue's counts and settings."""

import asyncio
import re
from collections.abc import Collection, Iterable
from contextlib import suppress

from msgspec.structs import replace

from sacctl.base.errors import BrokerError, Forbidden, Missing, SacctlError, Unknown, Unreachable
from sacctl.broker.control_exchange import Asker
from sacctl.broker.gateway import Gateway, settings_by_redeclaring, type_by_subscribing
from sacctl.broker.link import Channel, Link
from sacctl.broker.locate import count_partitions
from sacctl.broker.management import Management
from sacctl.broker.migrations import convert
from sacctl.host.clock import monotonic
from sacctl.rabbit.behaviour import breaks_on_late_bindings
from sacctl.rabbit.markers import Marker
from sacctl.rabbit.protocol import EXCHANGE, Answer, Ask
from sacctl.rabbit.queues import PARTITIONS, Queue, missing_error, target_of
from sacctl.rabbit.routing import End, Route
from sacctl.rabbit.statistics import Counts, Statistics

_SILENT_AFTER = 2.5
"""How long a worker has to answer. It needs three round trips, and we do not know its latency."""
_UNEXPECTED_ANSWERS = 1.0
"""How long to collect answers when the API has not told us which workers exist."""
REQUEST_PATIENCE = 1.5
_PARALLEL_CHANNELS = 8
_MARK_KEPT = 10.0
"""How long a miss is cached: the broker logs an error for each absent or forbidden mark."""
_HOME_NODE_DOWN = re.compile(r"home node '(.+?)' of")


class AmqpSource:
    """Serves one vhost. Where it cannot help it returns nothing, and `obstacle` says why."""

    def __init__(self, gateway: Gateway) -> None:
        self.gateway = gateway
        self.link: Link | None = None
        self.asker: Asker | None = None
        self.obstacle: str | None = None
        self.failure: BrokerError | None = None
        """Why there is no link."""
        self._doubted: Link | None = None
        """A link that is not used for now, as it may lead to another broker than the API does."""
        self._may_connect = self._may_ask = True
        self._is_clogged = False
        """Whether a request has timed out on the link, which then has to be replaced."""
        self._has_converted = False
        self._left_alone: dict[str | None, float] = {}
        """When each queue may be counted again. Under None, when workers may be asked again."""
        self._answered: dict[str, bool] = {}
        self._described: dict[str, list[Statistics]] = {}
        self._marks: dict[str, tuple[bool | None, float]] = {}
        """For each queue, whether it has the held mark, and until when that is cached."""

    async def connect(self) -> None:
        if self._doubted:
            self.link, self._doubted, self.failure = self._doubted, None, None
        if self._is_clogged:
            await self.close()
        if self._may_connect and (self.link is None or self.link.failure):
            self.link = self.asker = self.failure = None
            try:
                self.link = await self.gateway.connect("sacctl status")
            except BrokerError as error:
                await self.give_up(error)

    def try_again(self) -> None:
        self._may_connect = True

    async def give_up(self, failure: BrokerError) -> None:
        await self.close()
        self.link = self.asker = None
        self._may_connect, self.failure, self.obstacle = False, failure, failure.cause

    def set_aside(self, doubt: BrokerError) -> None:
        """Use no link until the next `connect`. It stays open, so that the API can list it."""
        self._doubted, self.link, self.asker = self.link, None, None
        self.failure, self.obstacle = doubt, doubt.cause

    def keep_only(self, names: Collection[str]) -> None:
        """Forget all other queues and groups."""
        now = monotonic()
        self._described = {name: what for name, what in self._described.items() if name in names}
        self._left_alone = {name: until for name, until in self._left_alone.items() if until > now}

    async def close(self) -> None:
        self.link, self._doubted = self.link or self._doubted, None
        if self.link and self._is_clogged:
            self.link.abort(Unreachable("a request is not answered"))
        self._is_clogged = False
        if self.link:
            await self.link.close()

    async def ask(self, topics: Iterable[str], expected: set[str] | None) -> list[Answer] | None:
        """Return the workers' answers, or None if they cannot be asked."""
        link = self.link
        if not link or not self._may_ask or monotonic() < self._left_alone.get(None, 0):
            return None
        try:
            if not self.asker or not self.asker.usable:
                async with asyncio.timeout(2 * REQUEST_PATIENCE + 12 * link.round_trip):
                    # On these versions the exchange stays for good, so let only workers declare it.
                    stays = breaks_on_late_bindings(link.version)
                    if stays and not await self.gateway.has_exchange(EXCHANGE):
                        return []
                    self.asker = await Asker.open(link)
            timeout = self._answer_timeout(self.asker, expected)
            answers = await self.asker.ask(topics, Ask(), expected, timeout)
        except TimeoutError:
            self.obstacle = "the broker does not create the queue for their answers"
            self._leave_alone(None)
            return None
        except SacctlError as error:
            self.obstacle, self.asker = error.cause, None
            self._may_ask = not isinstance(error, Forbidden)
            return None
        if not self.asker.usable:
            self.obstacle = "the broker does not deliver requests to them"
            return None
        heard = {answer.report.worker.id for answer in answers}
        self._answered = {worker: worker in heard for worker in expected or ()}
        return answers

    async def counts(self, queues: Collection[str]) -> dict[str, Counts | Unknown]:
        counts: dict[str, Counts | Unknown] = {}
        if (link := self.link) is None:
            return counts
        remaining = (queue for queue in queues if monotonic() >= self._left_alone.get(queue, 0))

        async def count_some() -> None:
            channel: Channel | None = None
            for queue in remaining:
                try:
                    async with asyncio.timeout(REQUEST_PATIENCE + 4 * link.round_trip):
                        if channel is None or channel.failure:
                            channel = await link.channel()
                        counts[queue] = await channel.counts(queue)
                except TimeoutError:
                    return self._leave_alone(queue)
                except Forbidden:
                    self._left_alone[queue] = monotonic() + 60
                except SacctlError:
                    continue
            return await channel.close() if channel else None

        await asyncio.gather(*(count_some() for _ in range(_PARALLEL_CHANNELS)))
        return counts

    async def held_marks(self, queues: Collection[str]) -> dict[str, bool]:
        """Whether each queue has the mark of held keys. Queues in doubt are left out."""
        if (link := self.link) is None:
            return {}
        now = monotonic()
        marks = self._marks = {q: kept for q, kept in self._marks.items() if kept[1] > now}
        remaining = iter([queue for queue in queues if queue not in marks])

        async def look_at_some() -> None:
            for queue in remaining:
                marks[queue] = None, now + _MARK_KEPT
                try:
                    async with asyncio.timeout(REQUEST_PATIENCE + 6 * link.round_trip):
                        is_marked = await self.gateway.has_exchange(Marker.HELD.name_for(queue))
                except TimeoutError:
                    self._is_clogged = True
                    return
                except SacctlError:
                    continue
                marks[queue] = is_marked, now + _MARK_KEPT * (not is_marked)

        await asyncio.gather(*(look_at_some() for _ in range(_PARALLEL_CHANNELS)))
        return {q: is_marked for q, (is_marked, _) in marks.items() if is_marked is not None}

    async def convert(self, api: Management, outdated: list[tuple[Route, End]]) -> None:
        """Convert outdated migration records. Try only once, as the broker logs each refusal."""
        if self.link and outdated and not self._has_converted:
            self._has_converted = True
            await convert(self.gateway, api, outdated)

    async def describe(self, name: str) -> list[Statistics] | None:
        """Describe a queue or a group's partitions without the API. None if AMQP fails too."""
        if self.link and name not in self._described:
            try:
                found = await self._describe(self.link, name)
            except TimeoutError:
                self._is_clogged = True
                return None
            except BrokerError:
                return None
            if any(each.is_down for each in found):
                return found
            self._described[name] = found
        return self._described.get(name) if self.link else None

    async def _describe(self, link: Link, name: str) -> list[Statistics]:
        slots = asyncio.Semaphore(_PARALLEL_CHANNELS)

        async def one(queue_name: str, marks: dict[str, int]) -> Statistics:
            unknown = Queue(queue_name, link.vhost, None, marks, policy_is_known=False)
            async with slots, asyncio.timeout(None) as patience:
                async with link.borrowed():  # Measures the round trip.
                    now = asyncio.get_running_loop().time()
                    patience.reschedule(now + 2 * REQUEST_PATIENCE + 40 * link.round_trip)
                try:
                    await self.gateway.counts(queue_name)
                except Unreachable as failure:
                    if not (node := _HOME_NODE_DOWN.search(failure.cause)):
                        raise
                    return Statistics(replace(unknown, type="classic"), down_nodes=(node[1],))
                if queue := await settings_by_redeclaring(link, queue_name):
                    return Statistics(replace(queue, arguments=queue.arguments | marks))
                with suppress(Forbidden):
                    unknown = replace(unknown, type=await type_by_subscribing(link, queue_name))
                return Statistics(unknown)

        with suppress(Missing):
            return [await one(name, {})]
        if not (count := await count_partitions(self.gateway, name, may_use_api=False)):
            raise missing_error(name, link.vhost)
        names = target_of(name, count).queues
        return await asyncio.gather(*(one(queue, {PARTITIONS: count}) for queue in names))

    def _answer_timeout(self, asker: Asker, expected: set[str] | None) -> float:
        if expected is None:
            return asker.patience(_UNEXPECTED_ANSWERS)
        # A worker that was silent last time need not hold up every further look.
        known = expected <= self._answered.keys() and not all(map(self._answered.get, expected))
        return asker.patience(0.6 if known else _SILENT_AFTER) + len(expected) / 1000

    def _leave_alone(self, queue: str | None) -> None:
        self._left_alone[queue], self._is_clogged = monotonic() + 10, True
