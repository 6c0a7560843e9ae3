"""A quorum queue's list of returned messages.

It is served first, and a return goes to its back. So a consumer that leaves with only the front of
the list in hand rotates it. Taking and returning the rest rotates it back.
"""

from collections.abc import Iterable

from sacctl.core.behaviour import UNKNOWN, Unknown
from sacctl.core.messages import Delivery

LARGEST_PREFETCH, UNLIMITED = 65535, 0
FURTHER_RETURNS = 3
"""The most that leaving and rotating add to a message's count."""


def times_returned(delivery: Delivery) -> int | None:
    """None unless it comes from that list."""
    headers = delivery.headers
    count = headers.get("x-acquired-count", headers.get("x-delivery-count"))
    return count if delivery.redelivered and type(count) is int else None


def may_rotate(held: Iterable[Delivery], delivery_limit: int | Unknown | None) -> bool:
    """Losing a message would be worse than its being out of order."""
    if delivery_limit is UNKNOWN:
        return False
    most = max(times_returned(delivery) or 0 for delivery in held)
    return delivery_limit is None or most + FURTHER_RETURNS <= delivery_limit


class Rotation:
    """Learns the list's length by going round it, as no broker tells it in time."""

    def __init__(self, held: list[Delivery]) -> None:
        self.wanted = 0
        """How many to take and return next. 0 when there is no more to do."""
        self._positions: dict[tuple[int, int], int] = {}
        self._passed = 0
        self._is_closing = False
        self.take(held)

    def take(self, batch: list[Delivery]) -> None:
        start, self.wanted = self._passed, 0
        self._passed += len(batch)
        if self._is_closing:
            return
        for position, delivery in enumerate(batch, start):
            count = times_returned(delivery)
            if count is None:
                return  # All before it have expired.
            # The first to come round is the front, also if some before it have expired. No later
            # message can pass for it, as none has been returned more often.
            content = delivery.fingerprint
            if (before := self._positions.get((content, count - 1))) is not None:
                self.wanted = (position - self._passed) % (position - before)
                self._is_closing = True
                return
            self._positions.setdefault((content, count), position)
        # The list is at least this long, so this many add nothing to it.
        self.wanted = min(self._passed, LARGEST_PREFETCH)
