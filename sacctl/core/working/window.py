"""A subscription's unacked messages, and which of them may start.

Those of one key go one by one, in queue order. A message with no key goes alone, after all that
came before it. So with no key to read, all go one by one.
"""

from collections import deque
from collections.abc import Iterator
from heapq import heappop, heappush

from sacctl.core.fields import key_of
from sacctl.core.messages import Delivery


class Window:
    def __init__(self, key_field: str | None) -> None:
        self.held: dict[int, Delivery] = {}
        """By tag, in queue order."""
        self._field = key_field
        self._by_key: dict[str, deque[Delivery]] = {}
        """The first of each is in hand, unless its key is free."""
        self._free_keys: list[tuple[int, str]] = []
        self._behind: deque[tuple[Delivery, str | None]] = deque()
        """From the first message with no key on."""
        self.is_alone = False
        """Whether a message with no key is in hand."""

    @property
    def oldest(self) -> Delivery:
        return next(iter(self.held.values()))

    @property
    def oldest_timestamp(self) -> int | None:
        stated = self.oldest.properties.get("timestamp") if self.held else None
        return stated if stated and stated < 2**63 else None

    @property
    def can_start(self) -> bool:
        return bool(self._free_keys or (self._behind and not self._by_key and not self.is_alone))

    @property
    def busiest_key(self) -> tuple[str, int]:
        lengths = ((key, len(deliveries)) for key, deliveries in self._by_key.items())
        return max(lengths, key=lambda pair: pair[1], default=("", 0))

    def add(self, deliveries: list[Delivery]) -> None:
        field = self._field
        for delivery in deliveries:
            self.held[delivery.tag] = delivery
            self._behind.append((delivery, None if field is None else key_of(delivery, field)))
        self._admit()

    def upcoming(self) -> Iterator[Delivery]:
        """With no keys: what `take` will give."""
        return (delivery for delivery, _ in self._behind)

    def take(self, most: int = 1) -> tuple[str | None, list[Delivery]]:
        """The oldest that `can_start`. Several only where there are no keys."""
        if self._free_keys:
            _, key = heappop(self._free_keys)
            return key, [self._by_key[key][0]]
        self.is_alone = True
        return None, [self._behind.popleft()[0] for _ in range(most)]

    def finish(self, key: str | None, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            del self.held[delivery.tag]
        if key is None:
            self.is_alone = False
            self._admit()
            return
        of_key = self._by_key[key]
        of_key.popleft()
        if of_key:
            heappush(self._free_keys, (of_key[0].tag, key))
        else:
            del self._by_key[key]

    def _admit(self) -> None:
        behind = self._behind
        while behind and (key := behind[0][1]) is not None and not self.is_alone:
            delivery, _ = behind.popleft()
            of_key = self._by_key.setdefault(key, deque())
            if not of_key:
                heappush(self._free_keys, (delivery.tag, key))
            of_key.append(delivery)
