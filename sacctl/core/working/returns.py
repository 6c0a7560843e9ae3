"""A quorum queue's list of returned messages.

It is served first, and a return goes to its back. So a consumer that leaves with only the front of
the list in hand rotates it. Taking and returning the rest rotates it back.
"""

from sacctl.core.messages import Delivery

FURTHER_RETURNS = 3
"""The most that leaving and rotating add to a message's count."""


def times_returned(delivery: Delivery) -> int | None:
    """None unless it comes from that list."""
    headers = delivery.headers
    count = headers.get("x-acquired-count", headers.get("x-delivery-count"))
    return count if delivery.redelivered and type(count) is int else None


class Rotation:
    """Learns the list's length by going round it, as no broker tells it in time."""

    def __init__(self, held: list[Delivery]) -> None:
        self.wanted = len(held)
        """How many to take and return next. 0 when there is no more to do."""
        self._head = held[0]
        self._passed = len(held)
        self._length: int | None = None

    def fits_under(self, delivery_limit: int | None) -> bool:
        # The head has been returned at least as often as any other.
        count = times_returned(self._head) or 0
        return delivery_limit is None or count + FURTHER_RETURNS <= delivery_limit

    def take(self, batch: list[Delivery]) -> None:
        for position, delivery in enumerate(batch, self._passed):
            if self._length is None and self._is_head_again(delivery):
                self._length = position
        self._passed += len(batch)
        if self._length:
            self.wanted = -self._passed % self._length
        elif any(times_returned(delivery) is None for delivery in batch):
            self.wanted = 0  # The head has expired, and the list is behind us.

    def _is_head_again(self, other: Delivery) -> bool:
        head = self._head
        same = (other.body, other.properties) == (head.body, head.properties)
        return same and times_returned(other) == (times_returned(head) or 0) + 1
