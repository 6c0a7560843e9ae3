"""A worker's end of the control channel. It has its own connection, and can never hold up work."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from sacctl.broker.control import Asker, DurableAddress, Mailbox, Reply
from sacctl.broker.link import Link, connect
from sacctl.core.durations import reconnect_pause
from sacctl.core.endpoints import Broker
from sacctl.core.errors import Missing, SacctlError, Unreachable
from sacctl.core.protocol import Hello, Notice, Request, address_of
from sacctl.core.text import Say
from sacctl.core.working.events import ControlChanged, Event, Vanished
from sacctl.host.loop import start
from sacctl.worker.options import Options
from sacctl.worker.preflight import Queues

OPENING_PATIENCE, OPENING_ROUND_TRIPS = 1.0, 40


class ControlChannel:
    on_request: Callable[[Request, Reply], None]

    def __init__(
        self, broker: Broker, options: Options, report: Callable[[Event], None], say: Say
    ) -> None:
        self.asker: Asker | None = None
        self._broker, self._options, self._report, self._say = broker, options, report, say
        self._link: Link | None = None
        self._mailbox: Mailbox | None = None
        self._durable = DurableAddress(address_of(options.identity.id), options.name)
        self._tried = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def open(self, node: int, queues: Queues, round_trip: float) -> None:
        """Start afresh on `node`. Whatever ended the worker's connection may have hit this one."""
        if self._task is None or not self._task.done():
            if self._link:
                self._link.abort(Unreachable("the worker has reconnected"))
            await self.close()
            self._tried.clear()
            self._task = start(self._stay_open(node, queues))
        with suppress(TimeoutError):
            patience = OPENING_PATIENCE + OPENING_ROUND_TRIPS * round_trip
            async with asyncio.timeout(patience):
                await self._tried.wait()

    def send(self, notice: Notice, topics: list[str]) -> None:
        if self._mailbox:
            self._mailbox.send(notice, topics)

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _stay_open(self, node: int, queues: Queues) -> None:
        identity, topics, failures = self._options.identity, queues.topics, 0
        durable = self._durable if any(b.needs_durable_address for b in queues.behaviours) else None
        while True:
            try:
                name = f"{identity.label} control"
                self._link = link = await connect(self._broker, name, self._options.heartbeat, node)
                mailbox = Mailbox(
                    identity.tag(next(_connections)),
                    address_of(identity.id),
                    self._options.name,
                    self.on_request,
                    self._report,
                    lambda question: self._report(Vanished(question)),
                )
                opened = await mailbox.open(link, topics, durable)
                self.asker, self._mailbox, failures = await Asker.open(link), mailbox, 0
                mailbox.send(Hello(), topics)
                self._report(opened)
                self._tried.set()
                await mailbox.stay_reachable()
            except (Unreachable, Missing):
                failures += 1
            except SacctlError as refusal:
                self._say(
                    "note: this worker cannot answer status or handover, or hear from its "
                    f"predecessor: {refusal.cause}"
                )
                return
            finally:
                self.asker = self._mailbox = None
                self._report(ControlChanged(is_open=False))
                self._tried.set()
                if self._link:
                    await self._link.close()
            node += 1
            await asyncio.sleep(reconnect_pause(failures + 1))


_connections = count(1)
"""The broker may keep a lost connection's exclusive queue for a while, so each needs a new name."""
