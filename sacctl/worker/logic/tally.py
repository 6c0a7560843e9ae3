"""What a worker reports: its counts and health, and for `park`, the messages that it gave back."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from itertools import islice
from typing import Literal

import msgspec

from sacctl.rabbit.held_records import most_telling
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.protocol import HeldKey, NoteParked, digest_of
from sacctl.worker.logic.events import Outcome
from sacctl.worker.logic.job import Job
from sacctl.worker.logic.subscription import Subscription
from sacctl.worker.logic.window import Window

BUCKETS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800
"""Upper bounds of a handler's time, in seconds."""
PRIORITIES_KEPT = 3600.0
"""How long a priority is reported, so that its finding ends once the publishers are fixed."""
MOST_KEYS_COMPARED = 500
WorkerRole = Literal["active", "waiting", "out"]


class QueueVitals(msgspec.Struct):
    done: int = 0
    parked: int = 0
    failed_attempts: int = 0
    takeovers: int = 0
    role: WorkerRole = "out"
    in_hand: int = 0
    oldest: float = 0.0
    is_at_limit: bool = False
    held_keys: int = 0
    held: int = 0
    oldest_held: list[HeldKey] = []


class Vitals(msgspec.Struct):
    is_ready: bool
    has_control_channel: bool
    reconnects: int
    queues: dict[str, QueueVitals]
    attempts: list[int]
    """How many attempts ended in each of the `BUCKETS`, and beyond the last."""
    handler_seconds: float
    is_unfit: bool = False


class Tally:
    def __init__(self, name: str) -> None:
        self.queues = {name: QueueVitals()}
        """By queue. A group's entry is replaced by its partitions' once they are known."""
        self.heads: Counter[str] = Counter()
        self._priorities: defaultdict[str, dict[int | None, float]] = defaultdict(dict)
        """By queue, when each priority was last seen."""
        self._connections, self._seconds = 0, 0.0
        self._attempts = [0] * (len(BUCKETS) + 1)

    def connected(self, queues: Iterable[str]) -> None:
        self._connections += 1
        self.queues = {queue: self.queues.get(queue) or QueueVitals() for queue in queues}

    def delivered(self, queue: str, deliveries: list[Delivery], now: float) -> None:
        seen = self._priorities[queue]
        for delivery in deliveries:
            seen[delivery.properties.get("priority")] = now

    def priorities(self, now: float) -> dict[str, list[int | None]]:
        return {
            queue: [priority for priority, at in seen.items() if now - at < PRIORITIES_KEPT]
            for queue, seen in self._priorities.items()
        }

    def attempted(self, queue: str, outcome: Outcome, seconds: float) -> None:
        if outcome in (Outcome.DONE, Outcome.FAILED, Outcome.REJECTED):
            self._attempts[bisect_left(BUCKETS, seconds)] += 1
            self._seconds += seconds
            self.queues[queue].failed_attempts += outcome is not Outcome.DONE

    def finished(self, queue: str, job: Job, is_head: bool) -> None:
        counts = self.queues[queue]
        self.heads[queue] += is_head
        if job.must_park:
            counts.parked += 1
        else:
            counts.done += len(job.deliveries)

    def vitals(
        self,
        subscriptions: Iterable[Subscription],
        at_limit: Collection[str],
        may_be_ready: bool,
        has_control_channel: bool,
        now: float,
    ) -> Vitals:
        queues = {
            queue: msgspec.structs.replace(counts, is_at_limit=queue in at_limit)
            for queue, counts in self.queues.items()
        }
        for each in subscriptions:
            if each.confirmed is not None and each.is_open:
                vitals, jobs = queues[each.queue], each.turn.live_jobs if each.turn else []
                vitals.role = "active" if each.turn else "waiting"
                vitals.in_hand = sum(job.size for job in jobs)
                vitals.oldest = round(now - min((job.taken for job in jobs), default=now), 3)
                may_be_ready &= each.may_take_over and (not each.hold or each.hold.can_work)
                if each.hold and each.held_report:
                    vitals.held_keys = len(each.hold.keys)
                    vitals.held = len(each.hold.window.unacked)
                    oldest_held = each.held_report.oldest(now, MOST_KEYS_COMPARED)
                    vitals.oldest_held = most_telling(oldest_held)
        is_in_line = all(each.role != "out" for each in queues.values())
        return Vitals(
            is_ready=may_be_ready and is_in_line and not at_limit,
            has_control_channel=has_control_channel,
            reconnects=max(0, self._connections - 1),
            queues=queues,
            attempts=self._attempts,
            handler_seconds=self._seconds,
        )


class GivenBack:
    """Remembers each queue's head and held messages after we leave, in case `park` takes one."""

    def __init__(self) -> None:
        self._heads: dict[str, tuple[str, Delivery]] = {}
        self._held: dict[str, tuple[str, Window]] = {}

    def keep(self, subscription: Subscription) -> None:
        if subscription.turn is None:
            return
        queue, turn, hold = subscription.queue, subscription.turn.origin.turn, subscription.hold
        if subscription.window.unacked:
            self._heads[queue] = turn, subscription.window.oldest
        if hold and hold.window.unacked:
            self._held[queue] = turn, hold.window

    def forget(self, queue: str) -> None:
        self._heads.pop(queue, None)
        self._held.pop(queue, None)

    def find(self, note: NoteParked) -> tuple[str, Delivery] | None:
        queue = note.record.queue
        candidates = [self._heads[queue]] if queue in self._heads else []
        if queue in self._held:
            turn, window = self._held[queue]
            candidates += [(turn, first) for first in islice(window.of_key(note.held_key), 1)]
        same = (each for each in candidates if digest_of(each[1].body) == note.body_digest)
        return next(same, None)
