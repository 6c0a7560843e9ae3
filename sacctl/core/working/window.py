"""A subscription's unacked messages, and which of them may start.

A job reserves the keys of its messages, so each key's messages go in queue order, and never in two
jobs at once. Messages with no key go alone, after all that came before them. So with no key to
read, there is one job at a time.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from heapq import heapify, heappop, heappush
from itertools import islice

from sacctl.core.fields import key_of
from sacctl.core.messages import Delivery
from sacctl.core.working.rules import BATCH_BYTES


class Window:
    def __init__(self, key_fields: tuple[str, ...]) -> None:
        self.held: dict[int, Delivery] = {}
        """The unacked messages by delivery tag, in queue order."""
        self._fields = key_fields
        self._by_key: dict[str, deque[Delivery]] = {}
        self._free_keys: list[tuple[int, str]] = []
        """A heap of the keys that no job has reserved, by their oldest message."""
        self._behind: deque[Delivery] = deque()
        """The first message with no key, and all that came after it."""
        self.is_alone = False
        """Whether messages with no key are in hand."""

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
    def next_to_start(self) -> Delivery:
        return self.held[self._free_keys[0][0]] if self._free_keys else self._behind[0]

    @property
    def busiest_key(self) -> tuple[str, int]:
        lengths = ((key, len(deliveries)) for key, deliveries in self._by_key.items())
        return max(lengths, key=lambda pair: pair[1], default=("", 0))

    def add(self, deliveries: list[Delivery]) -> None:
        fields = self._fields
        for delivery in deliveries:
            self.held[delivery.tag] = delivery
            if fields:
                delivery.key = key_of(delivery, *fields)
        self._behind.extend(deliveries)
        self._admit()

    def of_key(self, key: str | None) -> Sequence[Delivery]:
        return self._behind if key is None else self._by_key.get(key, ())

    def reserve(self, key: str) -> None:
        """Keep a key that no job has from starting until `release`, new messages included."""
        if key in self._by_key:
            self._free_keys = [each for each in self._free_keys if each[1] != key]
            heapify(self._free_keys)
        else:
            self._by_key[key] = deque()

    def upcoming(self) -> Iterator[Delivery]:
        """The messages that `take` will give, for a worker without `--key`."""
        return iter(self._behind)

    def take(self, most: int = 1) -> list[Delivery]:
        """Take the oldest messages that can start, and reserve their keys until `release`."""
        if self._free_keys:
            return self._take_by_keys(most)
        self.is_alone, taken, size = True, list[Delivery](), 0
        for delivery in islice(self._behind, most):
            size += len(delivery.body)
            if taken and (size > BATCH_BYTES or delivery.key is not None):
                break
            taken.append(delivery)
        return taken

    def finish(self, deliveries: list[Delivery]) -> None:
        """Remove finished messages. Each has to be the oldest of its key."""
        for delivery in deliveries:
            del self.held[delivery.tag]
            (self._behind if delivery.key is None else self._by_key[delivery.key]).popleft()

    def release(self, keys: Iterable[str | None]) -> None:
        """Let the remaining messages of these keys start again."""
        for key in keys:
            if key is None:
                self.is_alone = False
                self._admit()
            elif of_key := self._by_key[key]:
                heappush(self._free_keys, (of_key[0].tag, key))
            else:
                del self._by_key[key]

    def _take_by_keys(self, most: int) -> list[Delivery]:
        """Take messages in queue order, from the free keys and from the keys taken so far."""
        free, further, taken, size = self._free_keys, list[tuple[int, str]](), list[Delivery](), 0
        rests: dict[str, Iterator[Delivery]] = {}
        while len(taken) < most and (free or further):
            heap = further if further and (not free or further[0] < free[0]) else free
            tag, key = heap[0]
            size += len(self.held[tag].body)
            if taken and size > BATCH_BYTES:
                break
            heappop(heap)
            taken.append(self.held[tag])
            if heap is free:
                rests[key] = islice(self._by_key[key], 1, None)
            if following := next(rests[key], None):
                heappush(further, (following.tag, key))
        return taken

    def _admit(self) -> None:
        behind = self._behind
        while behind and (key := behind[0].key) is not None and not self.is_alone:
            delivery = behind.popleft()
            if key not in self._by_key:
                self._by_key[key] = deque()
                heappush(self._free_keys, (delivery.tag, key))
            self._by_key[key].append(delivery)
