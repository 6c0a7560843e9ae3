"""Carries out what a worker decides about the mark of held keys, and about writing their copies."""

import asyncio
from collections.abc import Callable

from sacctl.broker.gateway import Gateway
from sacctl.broker.link import Link
from sacctl.broker.markers import has_marker, remove_marker, set_marker
from sacctl.core.endpoints import Broker
from sacctl.core.errors import SacctlError
from sacctl.core.markers import Marker
from sacctl.core.queues import Queue
from sacctl.core.text import Say
from sacctl.core.unknown import Unknown
from sacctl.core.working import actions, events
from sacctl.core.working.events import Event
from sacctl.ops.held.writer import HeldWriter
from sacctl.worker.options import Options


class Holding:
    def __init__(
        self, broker: Broker, options: Options, report: Callable[[Event], None], say: Say
    ) -> None:
        self._options, self._report, self._say = options, report, say
        self._writer = HeldWriter(
            broker, options.identity.name, lambda why: say(f"warning: cannot hold keys yet: {why}")
        )
        self._in_order: dict[str, asyncio.Lock] = {}
        self._has_warned = False

    async def read_mark(self, link: Link, queue: Queue, action: actions.ReadHeldMark) -> None:
        if action.after:
            await asyncio.sleep(action.after)
        async with self._in_order.setdefault(queue.name, asyncio.Lock()):
            try:
                answer = events.HeldMark(action.tag, await self._is_marked(link, queue))
            except SacctlError as failure:
                answer = events.HeldMark(
                    action.tag, None, ". ".join([failure.cause, *failure.advice])
                )
            if not link.failure:
                self._report(answer)

    async def set_mark(self, link: Link, queue: Queue, action: actions.SetHeldMark) -> None:
        async with self._in_order.setdefault(queue.name, asyncio.Lock()):
            answer = events.HeldMark(action.tag, action.is_marked)
            try:
                change = set_marker if action.is_marked else remove_marker
                await change(link, Marker.HELD, queue.name)
            except SacctlError as failure:
                answer = events.HeldMark(action.tag, None, failure.cause)
            if not link.failure:
                self._report(answer)

    async def write(self, link: Link, queue: Queue, action: actions.WriteHeld) -> None:
        cause = None
        try:
            await self._writer.write(queue.name, action.contents, link.index)
        except SacctlError as failure:
            cause = failure.cause
        self._report(events.HeldWritten(action.tag, cause))

    async def close(self) -> None:
        await self._writer.close()

    async def _is_marked(self, link: Link, queue: Queue) -> bool:
        is_marked = await has_marker(Gateway.over(link), Marker.HELD, queue.name)
        if not isinstance(is_marked, Unknown):
            return is_marked
        # A worker that is set up to do without the API would otherwise wait for ever.
        if self._options.hold or not (self._options.assume_sac or queue.is_read_over_amqp):
            raise is_marked.error
        if not self._has_warned:
            self._has_warned = True
            self._say(f"warning: this worker would not notice held keys: {is_marked.cause}")
        return False
