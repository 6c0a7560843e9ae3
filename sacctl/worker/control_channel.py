"""A worker's end of the control channel. It has its own connection, and can never hold up work."""

import asyncio
from collections.abc import Callable, Iterable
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
from sacctl.host.loop import start, together, within
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.protocol import (
    REPLY_PREFIX,
    WORKER_PREFIX,
    Hello,
    Notice,
    Present,
    Report,
    Takeover,
    WorkerRequest,
    address_of,
)
from sacctl.worker.logic.events import ControlChanged, Event, Vanished
from sacctl.worker.logic.options import Options
from sacctl.worker.preflight import Queues

Reply = Callable[[Report], None]
_REQUESTS = msgspec.json.Decoder(WorkerRequest)
_NOTICES = msgspec.json.Decoder(Notice)
OPENING_PATIENCE, OPENING_ROUND_TRIPS = 1.0, 40
QUIET_FAILURES = 4
LONGEST_PAUSE = 300.0
"""The longest retry pause. The broker logs each refusal, and some users never get permission."""


class Mailbox:
    """`label` must be new for each connection."""

    _channel: Channel
    _binder: Binder

    def __init__(
        self,
        label: str,
        worker_id: str,
        topic: str,
        on_request: Callable[[WorkerRequest, Reply], None],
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


class ControlChannel:
    on_request: Callable[[WorkerRequest, Reply], None]

    def __init__(
        self, broker: Broker, options: Options, report: Callable[[Event], None], say: Say
    ) -> None:
        self.asker: Asker | None = None
        self._broker, self._options, self._report, self._say = broker, options, report, say
        self._link: Link | None = None
        self._mailbox: Mailbox | None = None
        self._bound_mailboxes: list[str] = []
        self._queues: asyncio.Future[Queues] = asyncio.get_running_loop().create_future()
        self._tried = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._failures = 0
        self._has_complained = False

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

    def send(self, notice: Notice, topics: list[str]) -> None:
        if self._mailbox:
            self._mailbox.send(notice, topics)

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
                self.asker = self._mailbox = None
                self._report(ControlChanged(is_open=False))
                self._tried.set()
                if self._link:
                    await self._link.close()
            await asyncio.sleep(pause)

    async def _serve(self, node: int) -> NoReturn:
        identity, options = self._options.identity, self._options
        name = f"{identity.label} control"
        self._link = link = await connect(self._broker, name, options.heartbeat, node)
        mailbox = Mailbox(
            identity.tag(next(_connections)),
            identity.id,
            options.queue,
            self.on_request,
            self._report,
            lambda question: self._report(Vanished(question)),
        )
        await mailbox.prepare(link)
        queues = await asyncio.shield(self._queues)
        opening = mailbox.open(queues.topics, self._bound_mailboxes)
        opened, self.asker = await together(opening, Asker.open(link))
        start_again_if_lost(self.asker.channel)
        self._mailbox, self._failures = mailbox, 0
        if self._has_complained:
            self._has_complained = False
            self._say("this worker answers status and handover again")
        mailbox.send(Hello(), queues.topics)
        self._report(opened)
        self._tried.set()
        await mailbox.stay_reachable()

    def _note_failure(self, failure: SacctlError) -> float:
        """Return the pause before the next try. Refusals are retried, as permissions can change."""
        self._failures += 1
        may_pass_soon = isinstance(failure, Unreachable | Missing)
        is_lasting = self._failures >= QUIET_FAILURES or not may_pass_soon
        if is_lasting and not self._has_complained:
            self._has_complained = True
            self._say(
                "note: this worker cannot answer status or handover, or hear from its "
                f"predecessor: {failure.cause}"
            )
        if may_pass_soon:
            return reconnect_pause(self._failures + 1)
        return backoff(self._failures, 1, LONGEST_PAUSE)


_connections = count(1)
"""The broker may keep a lost connection's mailbox for a while, so each needs a new name."""
