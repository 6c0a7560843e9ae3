"""A worker's end of the control channel."""

import asyncio
from collections.abc import Callable, Iterable
from typing import NoReturn

import msgspec

from sacctl.base.durations import backoff
from sacctl.base.errors import Missing, SacctlError, Unreachable
from sacctl.broker.control_exchange import Binder, decode, open_temporary_queue, publish, unbind
from sacctl.broker.link import Channel, Link
from sacctl.broker.wire import RETURNED
from sacctl.host.loop import within
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.protocol import (
    REPLY_PREFIX,
    WORKER_PREFIX,
    Hello,
    Notice,
    Present,
    Report,
    Request,
    Takeover,
    address_of,
)
from sacctl.worker.logic.events import ControlChanged

Reply = Callable[[Report], None]
_REQUESTS = msgspec.json.Decoder(Request)
_NOTICES = msgspec.json.Decoder(Notice)


class Mailbox:
    """`label` must be new for each connection."""

    _channel: Channel
    _binder: Binder

    def __init__(
        self,
        label: str,
        worker_id: str,
        topic: str,
        on_request: Callable[[Request, Reply], None],
        on_notice: Callable[[Notice], None],
        on_returned: Callable[[Takeover], None],
    ) -> None:
        self._queue, self._worker_id = WORKER_PREFIX + label, worker_id
        self._keys = address_of(worker_id), topic
        self._bindings = [(self._queue, key) for key in self._keys]
        self._unheard_greetings = 0
        self._on_request, self._on_notice, self._on_returned = on_request, on_notice, on_returned

    async def prepare(self, link: Link) -> None:
        """Do the part of `open` that can run before the worker's queues are known."""
        self._channel, self._binder = await asyncio.gather(
            open_temporary_queue(link, self._queue, self._receive), Binder.open(link)
        )
        start_again_if_lost(self._channel)

    async def open(self, others: list[str], bound: list[str]) -> ControlChanged:
        """`others` are the topics under which other workers of these queues can be reached.

        `bound` has the worker's mailboxes that may still be bound, and is kept up to date.
        """
        bound.append(self._queue)
        await self._binder.bind(self._bindings[:1])
        # One that is left on a dead node would make a vanished worker look reachable.
        while bound[0] != self._queue:
            await unbind(self._channel.link, bound[0], self._keys)
            del bound[0]
        self.send(Hello(self._worker_id), others)
        await self._channel.set_prefetch(0)  # The broker answers this after any returns.
        has_company = self._unheard_greetings < len(others)
        await self._binder.bind(self._bindings)
        return ControlChanged(True, has_company)

    async def stay_reachable(self) -> NoReturn:
        """Nothing tells us when a binding is gone, so renew them until the link fails."""
        link, renewals = self._channel.link, 0
        while True:
            renewals += 1
            await within(backoff(renewals, 1, 30), link.ended.wait())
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
                    if isinstance(notice, Hello) and notice.newcomer:
                        self.send(Present(), [address_of(notice.newcomer)])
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


def start_again_if_lost(channel: Channel) -> None:
    """Drop the connection if the channel is lost: reconnecting restores queue and exchange."""

    def start_again(failure: SacctlError) -> None:
        channel.link.abort(Unreachable(failure.cause) if isinstance(failure, Missing) else failure)

    channel.on_lost = start_again
