"""The control channel's exchange, its temporary queues, and `Asker`, which questions workers on it.

Each client binds a temporary queue. Where that is safe, the exchange is deleted with the last one.
No client may share its connection with a queue's consumer, since an alarm blocks publishers.

A vhost's policies match these queues and exchanges too. Arguments outrank policies, so each setting
that could refuse our messages, or send them to a user's queue, has an argument against it.
"""

import asyncio
import secrets
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from itertools import pairwise
from typing import Any, Final

import msgspec

from sacctl.base.errors import Conflict, Missing, Unreachable
from sacctl.broker import properties
from sacctl.broker.link import Channel, Link
from sacctl.broker.wire import RETURNED, Receiver
from sacctl.host.clock import monotonic
from sacctl.host.loop import within
from sacctl.rabbit import protocol
from sacctl.rabbit.behaviour import breaks_on_late_bindings
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.queues import TYPE

QUEUE_ARGUMENTS: Final[dict[str, Any]] = {
    TYPE: "classic",
    "x-max-length": 5000,
    "x-overflow": "drop-head",
    "x-dead-letter-exchange": f"{protocol.EXCHANGE}.nowhere",
    "x-internal-purpose": "sacctl",  # Federation skips a queue with this argument.
}
_LEFTOVER_EXPIRY = 3600
"""In seconds. It is long, as an import of definitions fails if a queue expires before binding."""
_SINK = f"{protocol.EXCHANGE}.sink"
_DEAD_END = "sacctl.keep"
"""The key of a binding that leads to no queue.

Every message has this key too, so none is ever unroutable and given to an alternate exchange. The
exchange itself can have no argument against that, as earlier releases declare it with none.
"""
_MALFORMED = msgspec.DecodeError, UnicodeDecodeError, RecursionError
_SLOWEST_ANSWER = 4.0
"""A slower answer is from a worker that was frozen, and says nothing about its latency."""
BETWEEN_CHECKS = 0.25
_MOST_REPEATS = 5
"""Asking again cannot settle the order of workers that subscribed at the same moment."""
_REPORTS = msgspec.json.Decoder(protocol.Report)


async def open_temporary_queue(
    link: Link, name: str, receive: Receiver, arguments: dict[str, Any] = QUEUE_ARGUMENTS
) -> Channel:
    """Declare and consume a queue that is deleted when the returned channel closes.

    An export of definitions lists an exclusive queue's bindings without the queue, and 4.3 refuses
    a transient queue. So this one is durable, and expires if a crash or an import leaves it behind.
    """

    async def open_with(*locators: str) -> Channel:
        channel = await link.channel()
        own = dict.fromkeys(locators, "client-local") | {"x-expires": _LEFTOVER_EXPIRY * 1000}
        # The dead-letter argument needs read permission, so a refused consumer leaves no queue.
        async with channel.pipelined():
            await channel.declare_queue(name, own | arguments, durable=True, auto_delete=True)
            await channel.consume(name, receive, auto_ack=True, exclusive=True)
        return channel

    # Classic queues accept the newer argument only once the cluster has 4.0's feature flag.
    if link.version >= (4,):
        with suppress(Conflict):
            return await open_with("x-queue-leader-locator")
    # 4.3 cannot import the older argument. Use it only from 3.11, where a queue outlives its node.
    return await (open_with("x-queue-master-locator") if link.version >= (3, 11) else open_with())


async def unbind(link: Link, queue: str, keys: Iterable[str]) -> None:
    channel = await link.channel()
    # Before 3.11, the broker refuses this for a queue on a dead node, and routes nothing to it.
    with suppress(Missing, Unreachable):
        for key in keys:
            await channel.unbind(queue, protocol.EXCHANGE, key)
    await channel.close()
    if link.failure:
        raise link.failure


class Binder:
    """Binds queues on a channel of its own, since a binding that fails closes its channel."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    @classmethod
    async def open(cls, link: Link) -> "Binder":
        return cls(await link.channel())

    async def bind(self, bindings: list[tuple[str, str]]) -> None:
        """Each binding is a queue and a routing key."""
        while True:
            try:
                return await self._bind(bindings)
            except Missing as missing:
                # The exchange can be auto-deleted just after we have declared it. Then try again.
                if not missing.cause.startswith("no exchange"):
                    raise Unreachable(missing.cause) from None
                self._channel = await self._channel.link.channel()

    async def close(self) -> None:
        await self._channel.close()

    async def _bind(self, bindings: list[tuple[str, str]]) -> None:
        channel = self._channel
        async with channel.pipelined():
            await channel.declare_exchange(protocol.EXCHANGE, "direct", auto_delete=True)
            if breaks_on_late_bindings(channel.link.version):
                # The binding to itself also keeps the exchange from being auto-deleted.
                await channel.bind_exchange(protocol.EXCHANGE, protocol.EXCHANGE, _DEAD_END)
            else:
                # Deleting the last queue auto-deletes the sink, and that the exchange.
                own_alternate = {"alternate-exchange": _SINK}
                await channel.declare_exchange(_SINK, "direct", own_alternate, auto_delete=True)
                await channel.bind(bindings[0][0], _SINK, bindings[0][0])
                await channel.bind_exchange(_SINK, protocol.EXCHANGE, _DEAD_END)
            for queue, key in bindings:
                await channel.bind(queue, protocol.EXCHANGE, key)


def publish(
    channel: Channel, topics: Iterable[str], message: object, mandatory: bool = False, **props: str
) -> None:
    """The broker returns a `mandatory` message if no queue is bound to its topic."""
    wire = properties.encode(headers={"BCC": [_DEAD_END]}, **props)
    body = msgspec.json.encode(message)
    for topic in topics:
        channel.send(channel.frames(protocol.EXCHANGE, topic, wire, body, mandatory))


def decode(decoder: "msgspec.json.Decoder[Any]", delivery: Delivery) -> Any:
    """None if a message is oversized, malformed, or federated from another broker's workers."""
    if len(delivery.body) > protocol.LARGEST_MESSAGE or "x-received-from" in delivery.headers:
        return None
    try:
        return decoder.decode(delivery.body)
    except _MALFORMED:
        return None


class Asker:
    """Sends requests to workers, and collects their answers on a temporary queue."""

    channel: Channel

    def __init__(self) -> None:
        self._queue = protocol.REPLY_PREFIX + secrets.token_hex(8)
        self._awaiting: dict[str, Callable[[protocol.Report], None]] = {}
        self._was_returned: dict[str, bool] = {}
        self._recent: dict[str, list[float]] = {}
        """When each recent question was asked, and how long its slowest answer took."""

    @classmethod
    async def open(cls, link: Link) -> "Asker":
        asker = cls()
        asker.channel, binder = await asyncio.gather(
            open_temporary_queue(link, asker._queue, asker._receive), Binder.open(link)
        )
        await binder.bind([(asker._queue, asker._queue)])
        await binder.close()
        return asker

    @property
    def usable(self) -> bool:
        return not (self.channel.failure or self.channel.is_cancelled or self.channel.link.blocked)

    def patience(self, least: float) -> float:
        """How long to wait for all answers, given our round trip and the slowest recent answer."""
        slowest = max((delay for _, delay in self._recent.values()), default=0.0)
        return max(least + 4 * self.channel.link.round_trip, 1.5 * slowest)

    async def ask(
        self,
        topics: Iterable[str],
        request: protocol.WorkerRequest,
        expected: Collection[str] | None,
        timeout: float,
    ) -> list[protocol.Answer]:
        """Collect answers until the `expected` worker ids have all answered, or time is up."""
        question, asked = secrets.token_hex(8), monotonic()
        answers: dict[str, protocol.Answer] = {}
        awaited = set(expected or ())
        complete = asyncio.Event()

        def note(report: protocol.Report) -> None:
            answers[report.worker.id] = protocol.Answer(report, asked, monotonic())
            awaited.discard(report.worker.id)
            if expected is not None and not awaited:
                complete.set()

        self._awaiting[question] = note
        if isinstance(request, protocol.Ask):
            self._recent = {q: times for q, times in self._recent.items() if times[0] > asked - 20}
            self._recent[question] = [asked, 0.0]
        publish(self.channel, topics, request, reply_to=self._queue, correlation_id=question)
        try:
            await within(timeout, complete.wait())
        finally:
            del self._awaiting[question]
        return list(answers.values())

    async def in_line(
        self, topics: Collection[str], queue: str, answers: Iterable[protocol.Answer]
    ) -> list[protocol.Answer]:
        """The answers of the workers on this queue, in the order in which they subscribed.

        An answer dates a subscription only to within its round trip, so ask again on an overlap.
        """
        seated = {seat.tag: (each, seat) for each in answers if (seat := each.seat(queue))}
        windows = {tag: answer.joined(seat) for tag, (answer, seat) in seated.items()}
        workers = {answer.report.worker.id for answer, _ in seated.values()}
        for _ in range(_MOST_REPEATS):
            if all(one[1] < other[0] for one, other in pairwise(sorted(windows.values()))):
                break
            again = await self.ask(topics, protocol.Ask(), workers, self.patience(1))
            for answer in again:
                if (seat := answer.seat(queue)) and (known := windows.get(seat.tag)):
                    earliest, latest = answer.joined(seat)
                    windows[seat.tag] = max(known[0], earliest), min(known[1], latest)
            if not workers <= {answer.report.worker.id for answer in again}:
                break  # Each further question would wait for the silent worker as well.
        return [seated[tag][0] for tag in sorted(windows, key=windows.__getitem__)]

    async def step_aside(
        self, topics: Iterable[str], request: protocol.StepAside, timeout: float
    ) -> bool:
        """True once the worker has left those subscriptions and rejoined, or has gone for good."""
        answered = asyncio.ensure_future(self.ask(topics, request, [request.worker], timeout))
        address, check = protocol.address_of(request.worker), secrets.token_hex(8)
        self._was_returned[check] = False
        try:
            while not (await asyncio.wait([answered], timeout=BETWEEN_CHECKS))[0]:
                if self._was_returned[check]:
                    return True
                # A worker ignores this, and the broker returns it if the worker is not there.
                publish(self.channel, [address], None, mandatory=True, correlation_id=check)
            return bool(answered.result())
        finally:
            answered.cancel()
            del self._was_returned[check]

    def _receive(self, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            question = delivery.properties.get("correlation_id", "")
            if delivery.tag == RETURNED and question in self._was_returned:
                self._was_returned[question] = True
            if (times := self._recent.get(question)) and monotonic() - times[0] < _SLOWEST_ANSWER:
                times[1] = monotonic() - times[0]
            note = self._awaiting.get(question)
            if note and (report := decode(_REPORTS, delivery)):
                note(report)
