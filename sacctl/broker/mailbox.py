"""A worker's end of the control channel."""

import asyncio
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import product
from typing import NoReturn

import msgspec

from sacctl.broker.control_exchange import QUEUE_ARGUMENTS, Binder, decode, publish
from sacctl.broker.link import Channel, Link
from sacctl.broker.wire import RETURNED, Receiver
from sacctl.core.durations import backoff
from sacctl.core.errors import Conflict, Missing, SacctlError, Unreachable
from sacctl.core.messages import Delivery
from sacctl.core.protocol import (
    EXCHANGE,
    REPLY_PREFIX,
    WORKER_PREFIX,
    Hello,
    Notice,
    Report,
    Request,
    Takeover,
    durable_topic,
)
from sacctl.core.working.events import ControlChanged

Reply = Callable[[Report], None]
_REQUESTS = msgspec.json.Decoder(Request)
_NOTICES = msgspec.json.Decoder(Notice)


class DurableAddress:
    """A durable queue per connection, which survives when other nodes lose the worker's node."""

    def __init__(self, address: str, topic: str) -> None:
        self._address, self._keys = address, (address, durable_topic(topic))
        self._queues: list[str] = []

    @property
    def bindings(self) -> list[tuple[str, str]]:
        return [(self._queues[-1], key) for key in self._keys]

    async def open(self, link: Link, receive: Receiver) -> Channel:
        # Classic queues accept the newer argument only once the cluster has 4.0's feature flag.
        if link.version >= (4,):
            with suppress(Conflict):
                return await self._open(link, receive, "x-queue-leader-locator")
        return await self._open(link, receive, "x-queue-master-locator")

    async def _open(self, link: Link, receive: Receiver, locator: str) -> Channel:
        queue, channel = f"{self._address}.{secrets.token_hex(4)}", await link.channel()
        # The queue goes with its consumer, or expires soon after its node is back without one.
        arguments = QUEUE_ARGUMENTS | {locator: "client-local", "x-expires": 30_000}
        async with channel.pipelined():
            await channel.declare_queue(queue, arguments, durable=True, auto_delete=True)
            await channel.consume(queue, receive, auto_ack=True)
        self._queues.append(queue)
        return channel

    async def unbind_former(self, link: Link) -> None:
        """An earlier queue left on a dead node would make a vanished worker look reachable."""
        for former, key in product(self._queues[:-1], self._keys):
            with suppress(Missing):
                async with link.borrowed() as channel:
                    await channel.unbind(former, EXCHANGE, key)
        del self._queues[:-1]


class Mailbox:
    """`label` must be new for each connection."""

    _channel: Channel
    _binder: Binder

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

    async def prepare(self, link: Link) -> None:
        """Do the part of `open` that can run before the worker's queues are known."""
        self._channel, self._binder = await asyncio.gather(link.channel(), Binder.open(link))
        async with self._channel.pipelined():
            await self._channel.declare_queue(self._queue, QUEUE_ARGUMENTS, exclusive=True)
            await self._channel.consume(self._queue, self._receive, auto_ack=True)
        _start_again_if_lost(self._channel)

    async def open(self, others: list[str], durable: DurableAddress | None) -> ControlChanged:
        """`others` are the topics under which other workers of these queues can be reached."""
        link, own_address = self._channel.link, (self._queue, self._address)
        if durable:
            _start_again_if_lost(await durable.open(link, self._receive))
        self._bindings += durable.bindings if durable else [own_address]
        await self._binder.bind([each for each in self._bindings if each[1] == self._address])
        if durable:
            await durable.unbind_former(link)
        has_company, has_absentees = await self._is_heard_on(others), False
        if durable and not has_company:
            has_absentees = await self._is_heard_on([*map(durable_topic, others)])
        await self._binder.bind(self._bindings)
        return ControlChanged(True, has_company, has_absentees)

    async def _is_heard_on(self, topics: list[str]) -> bool:
        self._unheard_greetings = 0
        self.send(Hello(), topics)
        await self._channel.set_prefetch(0)  # The broker answers this after any returns.
        return self._unheard_greetings < len(topics)

    async def stay_reachable(self) -> NoReturn:
        """Nothing tells us when a binding is gone, so renew them until the link fails."""
        link, renewals = self._channel.link, 0
        while True:
            renewals += 1
            with suppress(TimeoutError):
                async with asyncio.timeout(backoff(renewals, 1, 30)):
                    await link.ended.wait()
            if link.failure or not link.blocked:
                await self._binder.bind(self._bindings)

    def send(self, notice: Notice, topics: Iterable[str]) -> None:
        """The broker returns a `Takeover` or a `Hello` that no worker is there to receive."""
        if not self._channel.link.blocked:
            publish(self._channel, topics, notice, isinstance(notice, Takeover | Hello))

    def _receive(self, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            reply_to = delivery.properties.get("reply_to", "")
            question = delivery.properties.get("correlation_id", "")
            if max(len(reply_to), len(question)) >= 64:
                continue
            if reply_to.startswith(REPLY_PREFIX):
                if request := decode(_REQUESTS, delivery):
                    self._on_request(request, self._reply(reply_to, question))
            elif notice := decode(_NOTICES, delivery):
                if delivery.tag != RETURNED:
                    self._on_notice(notice)
                elif isinstance(notice, Takeover):
                    self._on_returned(notice)
                else:
                    self._unheard_greetings += 1

    def _reply(self, reply_to: str, question: str) -> Reply:
        def reply(report: Report) -> None:
            if not self._channel.link.blocked:
                publish(self._channel, [reply_to], report, correlation_id=question)

        return reply


def _start_again_if_lost(channel: Channel) -> None:
    """Drop the connection if the channel is lost: reconnecting restores queue and exchange."""

    def start_again(failure: SacctlError) -> None:
        channel.link.abort(Unreachable(failure.cause) if isinstance(failure, Missing) else failure)

    channel.on_lost = start_again
