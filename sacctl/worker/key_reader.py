"""Reads the keys of delivered messages, in time slices, so that the lease is renewed meanwhile."""

import asyncio
from collections import deque
from collections.abc import Callable

from sacctl.host.clock import clock
from sacctl.rabbit.fields import key_of
from sacctl.rabbit.messages import Delivery

SLICE = 0.02
SHARE = 0.8
"""Reading gets at most this share of the time. Renewing a lease takes several loop passes."""


class KeyReader:
    """A worker has one reader, so that all its queues share the time limit."""

    def __init__(self, fields: tuple[str, ...]) -> None:
        self._fields = fields
        self._waiting: deque[tuple[deque[Delivery], Callable[[], None]]] = deque()
        self._budget, self._counted_at = SLICE, clock()

    def read(self, deliveries: list[Delivery], on_late: Callable[[], None]) -> None:
        """Set each `key`. If time is short, set `key_is_unread` and call `on_late` when read."""
        rest = deque(deliveries)
        if not self._waiting:
            self._read_some(rest)
            if rest:
                self._go_on_later()
        if rest:
            for each in rest:
                each.key_is_unread = True
            self._waiting.append((rest, on_late))

    def _read_some(self, rest: deque[Delivery]) -> None:
        now = began = clock()
        self._budget = min(SLICE, self._budget + SHARE * (began - self._counted_at))
        while rest and now - began < self._budget:
            each = rest.popleft()
            each.key, each.key_is_unread = key_of(each, *self._fields), False
            now = clock()
        self._budget, self._counted_at = self._budget - (now - began), began

    def _go_on_later(self) -> None:
        pause = max(0.0, self._counted_at - self._budget / SHARE - clock())
        asyncio.get_running_loop().call_later(pause, self._go_on)

    def _go_on(self) -> None:
        rest, on_late = self._waiting[0]
        self._read_some(rest)
        if not rest:
            self._waiting.popleft()
        if self._waiting:
            self._go_on_later()
        on_late()
