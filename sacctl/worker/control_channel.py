"""A worker's end of the control channel. It has its own connection, and can never hold up work."""

import asyncio
from collections.abc import Callable
from itertools import count
from typing import NoReturn

from sacctl.base.durations import backoff, reconnect_pause
from sacctl.base.errors import Missing, SacctlError, Unreachable
from sacctl.base.text import Say
from sacctl.broker.asker import Asker
from sacctl.broker.link import Link, connect
from sacctl.host.loop import start, together, within
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.protocol import Hello, Notice, Request
from sacctl.worker.logic.events import ControlChanged, Event, Vanished
from sacctl.worker.logic.options import Options
from sacctl.worker.mailbox import Mailbox, Reply, start_again_if_lost
from sacctl.worker.preflight import Queues

OPENING_PATIENCE, OPENING_ROUND_TRIPS = 1.0, 40
QUIET_FAILURES = 4
LONGEST_PAUSE = 300.0
"""The longest retry pause. The broker logs each refusal, and some users never get permission."""


class ControlChannel:
    on_request: Callable[[Request, Reply], None]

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
