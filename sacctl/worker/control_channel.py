"""A worker's end of the control channel, on which it hears from commands and from other workers.

It has a connection of its own, so it can never delay work. On each connection the worker declares a
mailbox: a temporary queue that is bound to its own address and to its queue's or group's name.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import NoReturn

import msgspec

from sacctl.base.durations import backoff, reconnect_pause
from sacctl.base.errors import Missing, SacctlError, Unreachable
from sacctl.base.text import Say
from sacctl.broker.control_exchange import (
    Asker,
    Binder,
    decode,
    open_temporary_queue,
    publish,
    unbind,
)
from sacctl.broker.link import Channel, Link, connect
from sacctl.broker.wire import RETURNED
from sacctl.host.clock import clock
from sacctl.host.loop import start, together, within
from sacctl.rabbit import protocol
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.statistics import LONGEST_HISTORY
from sacctl.worker.logic.events import ControlChanged, Event, Vanished
from sacctl.worker.logic.options import Options
from sacctl.worker.preflight import Queues

Reply = Callable[[protocol.Report], None]
_REQUESTS = msgspec.json.Decoder(protocol.WorkerRequest)
_NOTICES = msgspec.json.Decoder(protocol.Notice | protocol.Departures)
OPENING_PATIENCE, OPENING_ROUND_TRIPS = 1.0, 40
FAILURES_BEFORE_NOTE = 4
LONGEST_RETRY_PAUSE = 300.0
"""This is long because the broker logs each refusal, and some users never get permission."""
_connections = count(1)
"""The broker may keep a lost connection's mailbox for a while, so each needs a new name."""


class ControlChannel:
    on_request: Callable[[protocol.WorkerRequest, Reply], None]
    _channel: Channel

    def __init__(
        self, broker: Broker, options: Options, report: Callable[[Event], None], say: Say
    ) -> None:
        self.asker: Asker | None = None
        """Set exactly while the control channel is open."""
        self._broker, self._options, self._report, self._say = broker, options, report, say
        self._routing_keys = protocol.address_of(options.identity.id), options.queue
        self._link: Link | None = None
        self._bound_mailboxes: list[str] = []
        """Our mailboxes that may still be bound, oldest first."""
        self._queues: asyncio.Future[Queues] = asyncio.get_running_loop().create_future()
        self._tried = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._failures = self._returned_hellos = 0
        self._has_complained = False
        self._departed: dict[str, float] = {}

    @property
    def departures(self) -> dict[str, float]:
        """The newest of the planned stops that the broker's statistics can still show, as ages."""
        ages = sorted((clock() - at, worker) for worker, at in self._departed.items())
        return {w: age for age, w in ages[: protocol.MOST_DEPARTURES] if age < LONGEST_HISTORY}

    def say_goodbye(self) -> None:
        self.send(protocol.Departures({self._options.identity.id: 0.0}), [self._options.queue])

    async def connect(self, node: int) -> None:
        """Reconnect at `node`. Whatever ended the worker's connection may have hit this one too."""
        if self._link:
            self._link.abort(Unreachable("the worker has reconnected"))
        await self.close()
        self._tried.clear()
        self._queues, self._failures = asyncio.get_running_loop().create_future(), 0
        self._task = start(self._stay_open(node))

    async def open(self, queues: Queues, round_trip: float) -> None:
        """Start listening and answering. If that is slow, the worker goes on without waiting."""
        self._queues.set_result(queues)
        await within(OPENING_PATIENCE + OPENING_ROUND_TRIPS * round_trip, self._tried.wait())

    def send(self, notice: protocol.Notice | protocol.Departures, topics: list[str]) -> None:
        if self.asker:
            self._publish(notice, topics)

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _stay_open(self, first_node: int) -> None:
        for node in count(first_node):
            try:
                await self._serve(node)
            except SacctlError as failure:
                pause = self._note_failure(failure)
            finally:
                self.asker = None
                self._report(ControlChanged(is_open=False))
                self._tried.set()
                if self._link:
                    await self._link.close()
            await asyncio.sleep(pause)

    async def _serve(self, node: int) -> NoReturn:
        identity, options = self._options.identity, self._options
        name = f"{identity.label} control"
        self._link = link = await connect(self._broker, name, options.heartbeat, node)
        mailbox = protocol.WORKER_PREFIX + identity.tag(next(_connections))
        self._returned_hellos = 0
        self._channel, binder = await asyncio.gather(
            open_temporary_queue(link, mailbox, self._receive), Binder.open(link)
        )
        _reconnect_if_lost(self._channel)
        queues = await asyncio.shield(self._queues)
        bindings = [(mailbox, key) for key in self._routing_keys]
        opening = self._open_mailbox(mailbox, binder, bindings, queues.topics)
        has_company, self.asker = await together(opening, Asker.open(link))
        _reconnect_if_lost(self.asker.channel)
        self._failures = 0
        if self._has_complained:
            self._has_complained = False
            self._say("this worker answers status and handover again")
        self._publish(protocol.Hello(), queues.topics)
        self._report(ControlChanged(True, has_company))
        self._tried.set()
        # Nothing tells us when a binding is gone, so renew them until the link fails.
        renewals = 0
        while True:
            renewals += 1
            await within(backoff(renewals, 1, 30), link.ended.wait())
            if link.failure or not link.blocked:
                await binder.bind(bindings)

    async def _open_mailbox(
        self, mailbox: str, binder: Binder, bindings: list[tuple[str, str]], topics: list[str]
    ) -> bool:
        """Bind the mailbox, and return whether another one is bound to any of the `topics`."""
        self._bound_mailboxes.append(mailbox)
        await binder.bind(bindings[:1])  # Only our address, so that we do not get our own Hello.
        # An earlier mailbox that is left on a dead node would make a vanished worker look alive.
        while self._bound_mailboxes[0] != mailbox:
            await unbind(self._channel.link, self._bound_mailboxes[0], self._routing_keys)
            del self._bound_mailboxes[0]
        self._publish(protocol.Hello(self._options.identity.id), topics)
        await self._channel.set_prefetch(0)  # The broker answers this after any returns.
        has_company = self._returned_hellos < len(topics)
        await binder.bind(bindings)
        return has_company

    def _note_failure(self, failure: SacctlError) -> float:
        """Return the pause before the next try. Refusals are retried, as permissions can change."""
        self._failures += 1
        may_pass_soon = isinstance(failure, Unreachable | Missing)
        is_lasting = self._failures >= FAILURES_BEFORE_NOTE or not may_pass_soon
        if is_lasting and not self._has_complained:
            self._has_complained = True
            self._say(
                "note: this worker cannot answer status or handover, or hear from its "
                f"predecessor: {failure.cause}"
            )
        if may_pass_soon:
            return reconnect_pause(self._failures + 1)
        return backoff(self._failures, 1, LONGEST_RETRY_PAUSE)

    def _publish(self, notice: protocol.Notice | protocol.Departures, topics: list[str]) -> None:
        """The broker returns a `Takeover` or a `Hello` that no worker is there to receive."""
        if not self._channel.link.blocked:
            publish(
                self._channel,
                topics,
                notice,
                isinstance(notice, protocol.Takeover | protocol.Hello),
            )

    def _welcome(self, newcomer: list[str]) -> None:
        self._publish(protocol.Present(), newcomer)
        if departures := self.departures:
            self._publish(protocol.Departures(departures), newcomer)

    def _receive(self, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            reply_to = delivery.properties.get("reply_to", "")
            question = delivery.properties.get("correlation_id", "")
            if max(len(reply_to), len(question)) >= 64:
                continue
            if reply_to.startswith(protocol.REPLY_PREFIX):
                if request := decode(_REQUESTS, delivery):
                    self.on_request(request, partial(_reply, self._channel, reply_to, question))
            elif notice := decode(_NOTICES, delivery):
                if isinstance(notice, protocol.Departures):
                    ages = notice.ages | self.departures
                    self._departed = {worker: clock() - age for worker, age in ages.items()}
                elif delivery.tag != RETURNED:
                    if isinstance(notice, protocol.Hello) and notice.newcomer:
                        self._welcome([protocol.address_of(notice.newcomer)])
                    self._report(notice)
                elif isinstance(notice, protocol.Takeover):
                    self._report(Vanished(notice))
                else:
                    self._returned_hellos += 1


def _reply(channel: Channel, reply_to: str, question: str, report: protocol.Report) -> None:
    if not channel.link.blocked:
        publish(channel, [reply_to], report, correlation_id=question)


def _reconnect_if_lost(channel: Channel) -> None:
    """Drop the connection if the channel is lost: reconnecting restores queue and exchange."""

    def abort(failure: SacctlError) -> None:
        channel.link.abort(Unreachable(failure.cause) if isinstance(failure, Missing) else failure)

    channel.on_lost = abort
