"""Acks, gathered while messages fly by."""

import asyncio

from sacctl.broker.link import Channel
from sacctl.core.working.orders import Ack

LONGEST_DELAY = 0.002


class Acks:
    def __init__(self, channel: Channel, prefetch: int) -> None:
        self.any_sent = False
        self._channel = channel
        self._most_owed = prefetch // 4 if prefetch else 100
        self._tag = self._owed = 0
        self._timer: asyncio.TimerHandle | None = None

    def add(self, order: Ack) -> None:
        if not order.and_earlier:
            self.flush()
            self._channel.ack(order.tag)
            self.any_sent = True
            return
        self._tag = order.tag
        self._owed += order.count
        if not order.more_at_once or self._owed >= self._most_owed:
            self.flush()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(LONGEST_DELAY, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._owed:
            self._channel.ack(self._tag, and_earlier=True)
            self._owed, self.any_sent = 0, True
