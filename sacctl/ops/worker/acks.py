"""Acks: gathered while messages fly by, and seen home before leaving."""

import asyncio
from contextlib import suppress
from time import monotonic

from sacctl.broker.link import Channel
from sacctl.core.errors import SacctlError
from sacctl.core.queues import Queue

LONGEST_DELAY = 0.002
QUORUM_SETTLING = 0.25
QUORUM_PIPELINE = 16
"""A channel holds back its acks to a quorum queue beyond 32 in flight, and drops them on close."""


class Acks:
    def __init__(self, channel: Channel, queue: Queue, prefetch: int) -> None:
        self._channel = channel
        self._queue = queue
        self._may_pile_up = queue.type != "classic" and not 0 < prefetch <= QUORUM_PIPELINE
        self._most_owed = prefetch // 4 if prefetch else 100
        self._tag = self._owed = 0
        self._timer: asyncio.TimerHandle | None = None
        self._last_sent: float | None = None

    def add(self, tag: int, count: int, more_at_once: bool) -> None:
        self._tag = tag
        self._owed += count
        if not more_at_once or self._owed >= self._most_owed:
            self._send()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(LONGEST_DELAY, self._send)

    async def settle(self) -> None:
        """Wait until the queue has our acks, so that leaving repeats nothing."""
        self._send()
        if self._last_sent is None or self._channel.failure:
            return
        with suppress(SacctlError):
            await self._channel.counts(self._queue.name)
            if self._may_pile_up and (left := self._last_sent + QUORUM_SETTLING - monotonic()) > 0:
                await asyncio.sleep(left)
                await self._channel.counts(self._queue.name)

    def _send(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._owed:
            self._channel.ack_through(self._tag)
            self._owed, self._last_sent = 0, monotonic()
