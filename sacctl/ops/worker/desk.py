"""A worker's end of the control channel. It has its own connection, and can never hold up work."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import count

from sacctl.broker.control import Asker, Reply, serve, stay_reachable
from sacctl.broker.link import Link, connect
from sacctl.core.control import Ask, Report, StepAside
from sacctl.core.durations import reconnect_pause
from sacctl.core.endpoints import Broker
from sacctl.core.errors import Missing, SacctlError, Unreachable
from sacctl.core.text import Say
from sacctl.host.loop import start
from sacctl.ops.worker.options import Options

OPENING_PATIENCE = 1.0
MOST_OPEN_REQUESTS = 200

Respond = Callable[[Ask | StepAside], Awaitable[Report | None]]


class Desk:
    def __init__(self, broker: Broker, options: Options, respond: Respond, say: Say) -> None:
        self.asker: Asker | None = None
        self._broker = broker
        self._options = options
        self._respond = respond
        self._say = say
        self._link: Link | None = None
        self._tried = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._open_requests = 0

    async def open(self, node: int) -> None:
        """Start to listen, or hurry a pending reconnect now that `node` is known to be up."""
        if self._task is None or (not self._task.done() and not self._is_open):
            await self.close()
            self._tried.clear()
            self._task = start(self._stay_open(node))
        with suppress(TimeoutError):
            await asyncio.wait_for(self._tried.wait(), OPENING_PATIENCE)

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
        if self._link:
            await self._link.close()

    @property
    def _is_open(self) -> bool:
        return self.asker is not None and self._link is not None and not self._link.failure

    async def _stay_open(self, node: int) -> None:
        identity, failures = self._options.identity, 0
        while True:
            try:
                name = f"{identity.label} control"
                self._link = link = await connect(self._broker, name, self._options.heartbeat, node)
                label = identity.tag(next(_connections))
                channel = await serve(link, label, self._options.name, self._on_request)
                channel.on_lost = partial(_start_again, link)
                self.asker, failures = await Asker.open(link), 0
                self._tried.set()
                await stay_reachable(link, label, self._options.name)
            except Unreachable:
                failures += 1
            except SacctlError as refusal:
                self._say(f"note: this worker cannot answer status or handover: {refusal.cause}")
                return
            finally:
                self.asker = None
                self._tried.set()
                if self._link:
                    await self._link.close()
            node += 1
            await asyncio.sleep(reconnect_pause(failures + 1))

    def _on_request(self, request: Ask | StepAside, reply: Reply) -> None:
        async def answer() -> None:
            try:
                if report := await self._respond(request):
                    reply(report)
            finally:
                self._open_requests -= 1

        if self._open_requests < MOST_OPEN_REQUESTS:
            self._open_requests += 1
            start(answer())


def _start_again(link: Link, failure: SacctlError) -> None:
    """A new connection mends a lost queue or exchange, but not a refusal."""
    link.abort(Unreachable(failure.cause) if isinstance(failure, Missing) else failure)


_connections = count(1)
"""The broker may keep a lost connection's exclusive queue for a while, so each needs a new name."""
