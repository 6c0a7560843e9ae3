"""Keeps a confirmed backlog in front of the workers, so that a fault finds them busy."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import islice

from sacctl.base.errors import SacctlError
from sacctl.broker.gateway import Gateway
from sacctl.broker.link import Link
from sacctl.broker.outbox import Outbox
from sacctl.drill.crew import Crew
from sacctl.drill.member import Testbed
from sacctl.drill.plan import Setup
from sacctl.host.clock import monotonic
from sacctl.rabbit.messages import numbered

KEYS_PER_PARTITION, KEYS_PER_HANDLER = 8, 2
SMALLEST_BACKLOG, LARGEST_BACKLOG = 300, 10_000
STANDSTILL = 1.0


def _keys_for_handlers(setup: Setup) -> int:
    """Enough keys that no batch takes them all, but few enough that some batch repeats a key."""
    parallel = setup.parallel or 0
    return max(KEYS_PER_HANDLER * parallel, (parallel - 1) * (setup.batch or 0) + 1)


class Feeder:
    def __init__(self, testbed: Testbed, crew: Crew) -> None:
        self._testbed, self._crew = testbed, crew
        setup, target = testbed.setup, testbed.target
        self.confirmed = 0
        self.failure: SacctlError | None = None
        self.lock = asyncio.Lock()
        """Taken while publishing."""
        for_partitions = KEYS_PER_PARTITION * len(target.queues) * (target.is_group or setup.hold)
        keys = max(for_partitions, _keys_for_handlers(setup))
        self.keys = keys or 1
        """Messages without a key count as one key."""
        self._messages = numbered(testbed.run, sys.maxsize, keys or None, open_ended=True)
        self._least = max(SMALLEST_BACKLOG, 3 * setup.window * len(target.queues))
        self._gateway = Gateway(testbed.broker)
        self._link: Link | None = None

    async def keep_ahead(self) -> None:
        """Keep publishing, so that about half a second of work stays queued."""
        backlog, measured, handled = self._least, monotonic(), 0
        moved = measured
        while not self.failure:
            if (elapsed := monotonic() - measured) >= 0.25:
                pace = (self._crew.handled - handled) / elapsed
                backlog = max(self._least, min(LARGEST_BACKLOG, int(pace / 2)))
                moved = monotonic() if pace else moved
                measured, handled = monotonic(), self._crew.handled
            if monotonic() - moved > STANDSTILL:
                moved = monotonic()
                # A consumer that acks early can lose the whole backlog. Only new messages show it.
                if await self._has_run_dry():
                    await self.publish(self._least)
            taken = self._crew.handled_or_held if self._testbed.setup.hold else self._crew.handled
            await self.publish(taken + backlog - self.confirmed)
            await asyncio.sleep(0.02)

    async def publish(self, count: int) -> None:
        async with self.lock:
            try:
                if self._link is None or self._link.failure:
                    self._link = await self._gateway.connect("sacctl drill")
                    self._outbox = Outbox(self._testbed.target, self._testbed.run, patience=30)
                    await self._outbox.open(self._link)
                for start in range(0, count, 1000):
                    size = min(1000, count - start)
                    self._outbox.send(islice(self._messages, size))
                    await self._outbox.wait_for_room(0)
                    self.confirmed += size
            except SacctlError as failure:
                self.failure = failure

    async def _has_run_dry(self) -> bool:
        queues = self._testbed.target.queues
        async with self.lock:
            with suppress(SacctlError):
                counts = [await self._gateway.sure_counts(queue, patience=0) for queue in queues]
                return not any(each.ready for each in counts)
        return False

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Stop publishing during a fault of the broker, which would leave a publish in doubt."""
        async with self.lock:
            await self.close()
            yield

    async def close(self) -> None:
        if self._link:
            await self._link.close()
