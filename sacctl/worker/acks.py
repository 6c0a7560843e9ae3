"""Collects acks while messages finish quickly, and sends them together."""

import asyncio

from sacctl.broker.link import Channel
from sacctl.worker.logic.actions import Ack

LONGEST_DELAY = 0.002
DELAY_PER_UNACKED = 0.00002
"""While the consumer timeout is paused, an ack costs the broker time for each unacked message."""


class Acks:
    def __init__(self, channel: Channel, prefetch: int) -> None:
        self._channel = channel
        self._most_unsent = prefetch // 4 if prefetch else 100
        self.note_unacked(prefetch)
        self._unsent: list[tuple[int, bool]] = []
        """Delivery tags, each with whether it covers the earlier ones."""
        self._count = 0
        self._is_paused = False
        self._timer: asyncio.TimerHandle | None = None

    def note_unacked(self, count: int) -> None:
        self._delay_when_paused = max(LONGEST_DELAY, min(0.25, count * DELAY_PER_UNACKED))

    def add(self, ack: Ack) -> None:
        if ack.and_earlier:
            self._unsent = [each for each in self._unsent if each[0] > ack.delivery_tag]
        self._unsent.append((ack.delivery_tag, ack.and_earlier))
        if ack.others:
            self._unsent += [(tag, False) for tag in ack.others]
        self._count += ack.count
        may_wait = ack.more_at_once if ack.and_earlier else self._is_paused
        if not may_wait or self._count >= self._most_unsent:
            self.flush()
        elif self._timer is None:
            delay = self._delay_when_paused if self._is_paused else LONGEST_DELAY
            self._timer = asyncio.get_running_loop().call_later(delay, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._unsent:
            self._channel.ack_many(self._unsent)
            self._unsent, self._count = [], 0

    def pause_timeout(self, is_paused: bool) -> None:
        self._is_paused = is_paused
        self._channel.pause_timeout() if is_paused else self._channel.resume_timeout()

    def note_deliveries(self) -> None:
        if self._is_paused:
            self._channel.pause_timeout()
