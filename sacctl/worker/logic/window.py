"""A subscription's unacked messages, and which of them may start.

A job reserves the keys of its messages, so each key's messages go in queue order, and never in two
jobs at once. Messages with no key go alone, after all that came before them. So with no key to
read, there is one job at a time.
"""

from collections import deque
from collections.abc import Container, Iterable, Iterator, Sequence
from heapq import heapify, heappop, heappush
from itertools import count, islice

from sacctl.rabbit.messages import Delivery
from sacctl.worker.logic.job import Job
from sacctl.worker.logic.options import BATCH_BYTES

_PAST_ALL_TAGS = 2**63


class Window:
    def __init__(self) -> None:
        self.unacked: dict[int, Delivery] = {}
        """The unacked messages by delivery tag, in queue order."""
        self.watched: Container[str | None] = ()
        self.watched_waiting: set[str] = set()
        """The `watched` (held) keys that have live messages waiting to be moved."""
        self._by_key: dict[str, deque[Delivery]] = {}
        self._free_keys: list[tuple[int, str]] = []
        """A heap of the keys that no job has reserved, by the tag of their oldest message."""
        self._places_at_back = count(_PAST_ALL_TAGS)
        self._behind: deque[Delivery] = deque()
        """The first message whose key is missing or unread, and all that came after it."""
        self.is_alone = False
        """Whether a job has messages with no key, so that nothing else may start."""

    @property
    def oldest(self) -> Delivery:
        return next(iter(self.unacked.values()))

    @property
    def oldest_timestamp(self) -> int | None:
        stated = self.oldest.properties.get("timestamp") if self.unacked else None
        return stated if stated and stated < 2**63 else None

    @property
    def first_keyless(self) -> Delivery | None:
        first = self._behind[0] if self._behind else None
        return first if first and first.key is None and not first.key_is_unread else None

    @property
    def can_start(self) -> bool:
        if self._free_keys:
            return True
        is_next = self._behind and not (self._by_key or self.is_alone)
        return bool(is_next and self.first_keyless)

    @property
    def next_to_start(self) -> Delivery:
        return self._by_key[self._free_keys[0][1]][0] if self._free_keys else self._behind[0]

    @property
    def busiest_key(self) -> tuple[str, int]:
        lengths = ((key, len(deliveries)) for key, deliveries in self._by_key.items())
        return max(lengths, key=lambda pair: pair[1], default=("", 0))

    def add(self, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            self.unacked[delivery.tag] = delivery
        self._behind.extend(deliveries)
        self.admit()

    def renumber(self, again: list[Delivery]) -> None:
        """Take over the new tags of messages that were redelivered before any of them started."""
        tags = dict(zip(self.unacked, (each.tag for each in again), strict=True))
        for old, new in zip(self.unacked.values(), again, strict=True):
            old.tag, old.headers, old.wire_properties = new.tag, new.headers, new.wire_properties
        self.unacked = {each.tag: each for each in self.unacked.values()}
        self._free_keys = [(tags[tag], key) for tag, key in self._free_keys]

    def of_key(self, key: str | None) -> Sequence[Delivery]:
        return self._behind if key is None else self._by_key.get(key, ())

    def reserve(self, keys: Iterable[str]) -> None:
        """Block these keys, which no job may have, and their later messages until `release`."""
        keys = set(keys)
        if any(key in self._by_key for key in keys):
            self._free_keys = [each for each in self._free_keys if each[1] not in keys]
            heapify(self._free_keys)
        for key in keys:
            self._by_key.setdefault(key, deque())

    def take(self, most: int = 1) -> list[Delivery]:
        """Take the oldest messages that can start, and reserve their keys until `release`."""
        if self._free_keys:
            return self._take_by_keys(most)
        self.is_alone, taken, size = True, list[Delivery](), 0
        for delivery in islice(self._behind, most):
            size += len(delivery.body) + len(delivery.wire_properties)
            if taken and (size > BATCH_BYTES or delivery.key is not None or delivery.key_is_unread):
                break
            taken.append(delivery)
        return taken

    def finish(self, deliveries: list[Delivery]) -> None:
        """Remove finished messages. Each has to be the oldest of its key."""
        for delivery in deliveries:
            del self.unacked[delivery.tag]
            (self._behind if delivery.key is None else self._by_key[delivery.key]).popleft()

    def release(self, keys: Iterable[str | None], to_back: bool = False) -> None:
        """Let these keys start again. With `to_back`, they wait behind all other free keys."""
        for key in keys:
            if key is None:
                self.is_alone = False
                self.admit()
            elif of_key := self._by_key[key]:
                place = next(self._places_at_back) if to_back else of_key[0].tag
                heappush(self._free_keys, (place, key))
            else:
                del self._by_key[key]

    def _take_by_keys(self, most: int) -> list[Delivery]:
        """Take messages in queue order, from the free keys and from the keys taken so far."""
        free, further, taken, size = self._free_keys, list[tuple[int, str]](), list[Delivery](), 0
        rests: dict[str, Iterator[Delivery]] = {}
        while len(taken) < most and (free or further):
            heap = further if further and (not free or further[0] < free[0]) else free
            tag, key = heap[0]
            delivery = self._by_key[key][0] if heap is free else self.unacked[tag]
            size += len(delivery.body) + len(delivery.wire_properties)
            if taken and size > BATCH_BYTES:
                break
            heappop(heap)
            taken.append(delivery)
            if heap is free:
                rests[key] = islice(self._by_key[key], 1, None)
            if following := next(rests[key], None):
                heappush(further, (following.tag, key))
        return taken

    def admit(self) -> None:
        """Queue messages under their keys, up to the first whose key is missing or unread."""
        behind = self._behind
        while behind and (key := behind[0].key) is not None and not self.is_alone:
            delivery = behind.popleft()
            if key not in self._by_key:
                self._by_key[key] = deque()
                heappush(self._free_keys, (delivery.tag, key))
            self._by_key[key].append(delivery)
            if key in self.watched:
                self.watched_waiting.add(key)


class Lane:
    """A window, live or held, together with its jobs that are waiting for a retry."""

    def __init__(self, window: Window, is_open: bool = False) -> None:
        self.window = window
        self.is_open = is_open
        """No new job starts until we know that it would not overtake a held message."""
        self.waiting: dict[Job, int] = {}
        """The jobs that wait for another attempt, each with the number of its entry in the heap."""
        self._heap: list[tuple[float, int, int, Job]] = []
        """Ordered by due time and id. Stale entries are dropped when they reach the top."""
        self._victims: set[Job] = set()
        self._numbers = count()

    @property
    def can_take(self) -> bool:
        return self.is_open and self.window.can_start

    def is_retry_due(self, now: float) -> bool:
        heap = self._heap
        while heap and self.waiting.get(heap[0][3]) != heap[0][2]:
            heappop(heap)
        return bool(heap) and heap[0][0] <= now

    def put_off(self, job: Job) -> None:
        self.waiting[job] = number = next(self._numbers)
        heappush(self._heap, (job.due, job.id, number, job))
        if job.attempt + job.setbacks > 1 and job.may_be_victim:
            self._victims.add(job)

    def next_retry(self) -> Job:
        """Call this only after `is_retry_due` has returned True."""
        self.remove(job := heappop(self._heap)[3])
        return job

    def remove(self, job: Job) -> None:
        del self.waiting[job]
        self._victims.discard(job)

    def hurry(self, now: float) -> bool:
        """Make jobs due now if an outage may be why they failed. True if any was not yet due."""
        late = sorted((job for job in self._victims if job.due > now), key=lambda job: job.id)
        for job in late:
            job.due = now
            self.put_off(job)
        self._victims = set()
        return bool(late)
