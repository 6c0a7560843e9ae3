"""Deliveries that are taken one by one, in bounded memory however many the broker sends."""

import asyncio
from collections import deque
from contextlib import suppress

from sacctl.broker.link import Channel
from sacctl.core.messages import Delivery

MOST_BYTES = 4 * 2**20
OVERHEAD = 2000
"""Roughly what a message's decoded properties take, so that tiny ones count too."""


class Intake:
    """It stops reading its connection while enough waits, so that connection must be its own."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._wire = channel, channel.link.wire
        self._waiting: deque[Delivery] = deque()
        self._bytes = 0
        self._grown = asyncio.Event()

    @property
    def has_next(self) -> bool:
        return bool(self._waiting)

    def add(self, deliveries: list[Delivery]) -> None:
        self._waiting += deliveries
        self._bytes += sum(map(_weight, deliveries))
        self._grown.set()
        if self._bytes > MOST_BYTES:
            self._wire.transport.pause_reading()

    async def next(self, patience: float) -> Delivery | None:
        """None once nothing at all has arrived for that long."""
        while not self._waiting:
            before = self._wire.partial_reads
            self._grown.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await self._grown.wait()
            if not self._waiting and before == self._wire.partial_reads:
                break
        # The queue has taken back what we hold, so a copy of it would be a second one.
        if self._channel.failure:
            raise self._channel.failure
        if not self._waiting:
            return None
        delivery = self._waiting.popleft()
        self._bytes -= _weight(delivery)
        if self._bytes <= MOST_BYTES:
            self._wire.transport.resume_reading()
        return delivery

    def discard_rest(self) -> None:
        self._channel.receive(lambda _: None)
        self._waiting.clear()
        self._wire.transport.resume_reading()


def _weight(delivery: Delivery) -> int:
    return len(delivery.body) + 2 * len(delivery.wire_properties) + OVERHEAD
