"""The control channel: both ends of a question to workers, over AMQP itself.

Each end has an exclusive queue on one auto-delete exchange, so all of it goes with the last
connection. Neither end may share a connection with a consumer: an alarm blocks publishers.
"""

import asyncio
import secrets
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from time import monotonic
from typing import NoReturn

import msgspec

from sacctl.broker import properties
from sacctl.broker.link import Channel, Link
from sacctl.core.control import (
    EXCHANGE,
    LARGEST_MESSAGE,
    REPLY_PREFIX,
    WORKER_PREFIX,
    Answer,
    Ask,
    Report,
    StepAside,
)
from sacctl.core.durations import backoff
from sacctl.core.errors import Missing, Unreachable
from sacctl.core.messages import Delivery
from sacctl.core.queues import TYPE

Reply = Callable[[Report], None]
_REQUESTS = msgspec.json.Decoder(Ask | StepAside)
_REPORTS = msgspec.json.Decoder(Report)
_MALFORMED = msgspec.DecodeError, UnicodeDecodeError, RecursionError


async def _open_mailbox(link: Link, queue: str, key: str) -> Channel:
    channel = await link.channel()
    await channel.declare_queue(queue, {TYPE: "classic", "x-max-length": 5000}, exclusive=True)
    await _bind(link, queue, key)
    return channel


async def _bind(link: Link, queue: str, key: str) -> None:
    while True:
        try:
            async with link.borrowed() as channel:
                await channel.declare_exchange(EXCHANGE, "direct", auto_delete=True)
                return await channel.bind(queue, EXCHANGE, key)
        except Missing as missing:
            # The exchange may go with its last user, just after we have declared it.
            if not missing.cause.startswith("no exchange"):
                raise Unreachable(missing.cause) from None


async def stay_reachable(link: Link, label: str, topic: str) -> NoReturn:
    """Nothing tells a listener that its binding is gone, so renew it until the link fails."""
    renewals = 0
    while True:
        renewals += 1
        with suppress(TimeoutError):
            await asyncio.wait_for(link.ended.wait(), backoff(renewals, 1, 30))
        if link.failure or not link.blocked:
            await _bind(link, WORKER_PREFIX + label, topic)


async def serve(
    link: Link, label: str, topic: str, on_request: Callable[[Ask | StepAside, Reply], None]
) -> Channel:
    """Listen as a worker. `label` must be new for each connection."""

    def receive(deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            reply_to = delivery.properties.get("reply_to", "")
            question = delivery.properties.get("correlation_id", "")
            addressed = reply_to.startswith(REPLY_PREFIX) and max(len(reply_to), len(question)) < 64
            if addressed and len(delivery.body) <= LARGEST_MESSAGE:
                with suppress(*_MALFORMED):
                    on_request(_REQUESTS.decode(delivery.body), replier(reply_to, question))

    def replier(reply_to: str, question: str) -> Reply:
        def reply(report: Report) -> None:
            if not link.blocked:
                props = properties.encode(correlation_id=question)
                body = msgspec.json.encode(report)
                channel.send(channel.frames(EXCHANGE, reply_to, props, body, False))

        return reply

    channel = await _open_mailbox(link, WORKER_PREFIX + label, topic)
    await channel.consume(WORKER_PREFIX + label, receive, auto_ack=True)
    return channel


class Asker:
    _channel: Channel

    def __init__(self) -> None:
        self._queue = REPLY_PREFIX + secrets.token_hex(8)
        self._open: dict[str, Callable[[Report], None]] = {}

    @classmethod
    async def open(cls, link: Link) -> "Asker":
        asker = cls()
        asker._channel = await _open_mailbox(link, asker._queue, asker._queue)
        await asker._channel.consume(asker._queue, asker._receive, auto_ack=True)
        return asker

    @property
    def usable(self) -> bool:
        return not self._channel.failure and not self._channel.link.blocked

    async def ask(
        self,
        topics: Iterable[str],
        request: Ask | StepAside,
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
        props = properties.encode(reply_to=self._queue, correlation_id=question)
        body = msgspec.json.encode(request)
        for topic in topics:
            self._channel.send(self._channel.frames(EXCHANGE, topic, props, body, False))
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(complete.wait(), timeout)
        finally:
            del self._open[question]
        return list(answers.values())

    async def order(self, topics: Iterable[str], order: StepAside, timeout: float) -> bool:
        """True once the worker has left those subscriptions and rejoined."""
        return bool(await self.ask(topics, order, [order.worker], timeout))

    def _receive(self, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            note = self._open.get(delivery.properties.get("correlation_id", ""))
            if note and len(delivery.body) <= LARGEST_MESSAGE:
                with suppress(*_MALFORMED):
                    note(_REPORTS.decode(delivery.body))
