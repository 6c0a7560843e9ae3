"""Collects deliveries, so that a caller can wait for a number of them."""

import asyncio
from contextlib import suppress

from sacctl.broker.link import Link
from sacctl.rabbit.messages import Delivery


class Arrivals:
    def __init__(self, link: Link) -> None:
        self.deliveries: list[Delivery] = []
        self._link = link
        self._grown = asyncio.Event()

    def add(self, deliveries: list[Delivery]) -> None:
        self.deliveries += deliveries
        self._grown.set()

    async def reaches(self, size: int, patience: float) -> bool:
        """Wait for `size` deliveries. False once nothing has arrived for `patience` seconds."""
        while len(self.deliveries) < size:
            before = len(self.deliveries), self._link.wire.partial_reads
            self._grown.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await self._grown.wait()
            if before == (len(self.deliveries), self._link.wire.partial_reads):
                return False
        return True
