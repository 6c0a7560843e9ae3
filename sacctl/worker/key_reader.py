"""Reads the keys of delivered messages, in slices, so that no backlog can outlast a lease."""

import asyncio
from collections import deque
from collections.abc import Callable

from sacctl.host.clock import clock
from sacctl.rabbit.fields import key_of
from sacctl.rabbit.messages import Delivery

SLICE = 0.02
SHARE = 0.8
"""Reading gets at most this share of the time. Proofs need several turns of the loop each."""


class KeyReader:
    """One for all of a worker's queues."""

    def __init__(self, fields: tuple[str, ...]) -> None:
        self._fields = fields
        self._waiting: deque[tuple[deque[Delivery], Callable[[], None]]] = deque()
        self._spare, self._counted_at = SLICE, clock()

    def read(self, deliveries: list[Delivery], on_late: Callable[[], None]) -> None:
        """Those that have to wait get `key_is_unread`, and `on_late` is called as they are read."""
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
        self._spare = min(SLICE, self._spare + SHARE * (began - self._counted_at))
        while rest and now - began < self._spare:
            each = rest.popleft()
            each.key, each.key_is_unread = key_of(each, *self._fields), False
            now = clock()
        self._spare, self._counted_at = self._spare - (now - began), began

    def _go_on_later(self) -> None:
        pause = max(0.0, self._counted_at - self._spare / SHARE - clock())
        asyncio.get_running_loop().call_later(pause, self._go_on)

    def _go_on(self) -> None:
        rest, on_late = self._waiting[0]
        self._read_some(rest)
        if not rest:
            self._waiting.popleft()
        if self._waiting:
            self._go_on_later()
        on_late()
