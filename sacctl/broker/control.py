"""The control channel: both ends of a question to workers, over AMQP itself.

Each end has an exclusive queue on one auto-delete exchange, so all of it goes with the last
connection, where that is safe. Neither end may share a connection with a consumer: an alarm blocks
publishers.
"""

import asyncio
import secrets
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from itertools import product
from time import monotonic
from typing import Any, NoReturn

import msgspec

from sacctl.broker import properties
from sacctl.broker.link import Channel, Link
from sacctl.broker.wire import RETURNED, Receiver
from sacctl.core.behaviour import breaks_on_late_bindings
from sacctl.core.durations import backoff
from sacctl.core.errors import Missing, SacctlError, Unreachable
from sacctl.core.messages import Delivery
from sacctl.core.protocol import (
    EXCHANGE,
    LARGEST_MESSAGE,
    REPLY_PREFIX,
    WORKER_PREFIX,
    Answer,
    Ask,
    Hello,
    Notice,
    Report,
    Request,
    StepAside,
    Takeover,
    durable_topic,
)
from sacctl.core.queues import TYPE
from sacctl.core.working.events import ControlChanged

SLOWEST_ANSWER = 4.0
"""A later one is from a worker that was frozen, and tells nothing of its distance."""

_KEEPS_IT = "sacctl.keep"
"""The key of a binding that never goes. Workers of 0.1.0 insist on the auto-delete flag."""
_ARGUMENTS = {TYPE: "classic", "x-max-length": 5000}
_DURABLE_ADDRESS = _ARGUMENTS | {"x-queue-leader-locator": "client-local", "x-expires": 30_000}
"""It goes with its consumer, or soon after its node has come back without one."""

Reply = Callable[[Report], None]
_REQUESTS = msgspec.json.Decoder(Request)
_NOTICES = msgspec.json.Decoder(Notice)
_REPORTS = msgspec.json.Decoder(Report)
_MALFORMED = msgspec.DecodeError, UnicodeDecodeError, RecursionError


async def _bind(link: Link, queue: str, key: str) -> None:
    while True:
        try:
            async with link.borrowed() as channel:
                await channel.declare_exchange(EXCHANGE, "direct", auto_delete=True)
                if breaks_on_late_bindings(link.version):
                    await channel.bind_exchange(EXCHANGE, EXCHANGE, _KEEPS_IT)
                return await channel.bind(queue, EXCHANGE, key)
        except Missing as missing:
            # The exchange may go with its last user, just after we have declared it.
            if not missing.cause.startswith("no exchange"):
                raise Unreachable(missing.cause) from None


class DurableAddress:
    """A queue for each connection, which is kept when the other nodes lose the worker's."""

    def __init__(self, address: str, topic: str) -> None:
        self._address, self._keys = address, (address, durable_topic(topic))
        self._queues: list[str] = []

    @property
    def bindings(self) -> list[tuple[str, str]]:
        return [(self._queues[-1], key) for key in self._keys]

    async def open(self, channel: Channel, receive: Receiver) -> None:
        queue = f"{self._address}.{secrets.token_hex(4)}"
        await channel.declare_queue(queue, _DURABLE_ADDRESS, durable=True, auto_delete=True)
        self._queues.append(queue)
        await channel.consume(queue, receive, auto_ack=True)
        await _bind(channel.link, queue, self._address)
        # One that is left on a dead node would hide it when this worker vanishes.
        for former, key in product(self._queues[:-1], self._keys):
            with suppress(Missing):
                async with channel.link.borrowed() as borrowed:
                    await borrowed.unbind(former, EXCHANGE, key)
        del self._queues[:-1]


class Mailbox:
    """A worker's end. `label` must be new for each connection."""

    channel: Channel

    def __init__(
        self,
        label: str,
        address: str,
        topic: str,
        on_request: Callable[[Request, Reply], None],
        on_notice: Callable[[Notice], None],
        on_returned: Callable[[Takeover], None],
    ) -> None:
        self._queue, self._address = WORKER_PREFIX + label, address
        self._bindings = [(self._queue, topic)]
        self._unheard_greetings = 0
        self._on_request, self._on_notice, self._on_returned = on_request, on_notice, on_returned

    async def open(
        self, link: Link, others: list[str], durable: DurableAddress | None
    ) -> ControlChanged:
        self.channel = await self._open_channel(link)
        await self.channel.declare_queue(self._queue, _ARGUMENTS, exclusive=True)
        await self.channel.consume(self._queue, self._receive, auto_ack=True)
        if durable:
            await durable.open(await self._open_channel(link), self._receive)
        else:
            await _bind(link, self._queue, self._address)
        has_company, has_absentees = await self._is_heard_on(others), False
        if durable and not has_company:
            has_absentees = await self._is_heard_on([*map(durable_topic, others)])
        self._bindings += durable.bindings if durable else [(self._queue, self._address)]
        for queue, key in self._bindings:
            if key != self._address:
                await _bind(link, queue, key)
        return ControlChanged(True, has_company, has_absentees)

    async def _is_heard_on(self, topics: list[str]) -> bool:
        self._unheard_greetings = 0
        self.send(Hello(), topics)
        await self.channel.set_prefetch(0)  # Answered after what comes back.
        return self._unheard_greetings < len(topics)

    async def stay_reachable(self) -> NoReturn:
        """Nothing tells a listener that its binding is gone, so renew it until the link fails."""
        link, renewals = self.channel.link, 0
        while True:
            renewals += 1
            with suppress(TimeoutError):
                async with asyncio.timeout(backoff(renewals, 1, 30)):
                    await link.ended.wait()
            for queue, key in self._bindings:
                if link.failure or not link.blocked:
                    await _bind(link, queue, key)

    def send(self, notice: Notice, topics: Iterable[str]) -> None:
        """A question that nobody listens to comes back."""
        for topic in topics:
            self._publish(topic, notice, properties.encode(), isinstance(notice, Takeover | Hello))

    @staticmethod
    async def _open_channel(link: Link) -> Channel:
        def start_again(failure: SacctlError) -> None:
            """A new connection mends a lost queue or exchange, but not a refusal."""
            link.abort(Unreachable(failure.cause) if isinstance(failure, Missing) else failure)

        channel = await link.channel()
        channel.on_lost = start_again
        return channel

    def _publish(self, topic: str, message: object, props: bytes, mandatory: bool) -> None:
        channel = self.channel
        if not channel.link.blocked:
            body = msgspec.json.encode(message)
            channel.send(channel.frames(EXCHANGE, topic, props, body, mandatory))

    def _receive(self, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            reply_to = delivery.properties.get("reply_to", "")
            question = delivery.properties.get("correlation_id", "")
            if len(delivery.body) > LARGEST_MESSAGE or max(len(reply_to), len(question)) >= 64:
                continue
            if reply_to.startswith(REPLY_PREFIX):
                if request := _decode(_REQUESTS, delivery):
                    props = properties.encode(correlation_id=question)
                    reply = partial(self._publish, reply_to, props=props, mandatory=False)
                    self._on_request(request, reply)
            elif notice := _decode(_NOTICES, delivery):
                if delivery.tag != RETURNED:
                    self._on_notice(notice)
                elif isinstance(notice, Takeover):
                    self._on_returned(notice)
                else:
                    self._unheard_greetings += 1


def _decode(decoder: "msgspec.json.Decoder[Any]", delivery: Delivery) -> Any:
    try:
        return decoder.decode(delivery.body)
    except _MALFORMED:
        return None


class Asker:
    _channel: Channel

    def __init__(self) -> None:
        self._queue = REPLY_PREFIX + secrets.token_hex(8)
        self._open: dict[str, Callable[[Report], None]] = {}
        self._recent: dict[str, list[float]] = {}
        """When each recent question was asked, and how long its slowest answer took."""

    @classmethod
    async def open(cls, link: Link) -> "Asker":
        asker = cls()
        asker._channel = await link.channel()
        await asker._channel.declare_queue(asker._queue, _ARGUMENTS, exclusive=True)
        await _bind(link, asker._queue, asker._queue)
        await asker._channel.consume(asker._queue, asker._receive, auto_ack=True)
        return asker

    @property
    def usable(self) -> bool:
        return not self._channel.failure and not self._channel.link.blocked

    def patience(self, least: float) -> float:
        """Time for every worker to answer, by our distance and by their recent answers."""
        slowest = max((delay for _, delay in self._recent.values()), default=0.0)
        return max(least + 4 * self._channel.link.round_trip, 1.5 * slowest)

    async def ask(
        self,
        topics: Iterable[str],
        request: Request,
        expected: Collection[str] | None,
        timeout: float,
    ) -> list[Answer]:
        """Collect answers until the `expected` worker ids have all answered, or time is up."""
        question, asked = secrets.token_hex(8), monotonic()
        answers: dict[str, Answer] = {}
        awaited = set(expected or ())
        complete = asyncio.Event()

        def note(report: Report) -> None:
            answers[report.worker.id] = Answer(report, asked, monotonic())
            awaited.discard(report.worker.id)
            if expected is not None and not awaited:
                complete.set()

        self._open[question] = note
        if isinstance(request, Ask):
            self._recent = {q: times for q, times in self._recent.items() if times[0] > asked - 20}
            self._recent[question] = [asked, 0.0]
        props = properties.encode(reply_to=self._queue, correlation_id=question)
        body = msgspec.json.encode(request)
        for topic in topics:
            self._channel.send(self._channel.frames(EXCHANGE, topic, props, body, False))
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await complete.wait()
        finally:
            del self._open[question]
        return list(answers.values())

    async def order(self, topics: Iterable[str], order: StepAside, timeout: float) -> bool:
        """True once the worker has left those subscriptions and rejoined."""
        return bool(await self.ask(topics, order, [order.worker], timeout))

    def _receive(self, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            question = delivery.properties.get("correlation_id", "")
            if (times := self._recent.get(question)) and monotonic() - times[0] < SLOWEST_ANSWER:
                times[1] = monotonic() - times[0]
            note = self._open.get(question)
            fits = len(delivery.body) <= LARGEST_MESSAGE
            if note and fits and (report := _decode(_REPORTS, delivery)):
                note(report)
