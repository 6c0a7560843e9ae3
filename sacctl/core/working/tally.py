"""What a worker has done so far, and how it is doing now."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Literal

import msgspec

from sacctl.core.working.events import Outcome

if TYPE_CHECKING:
    from sacctl.core.working.handling import Handling
    from sacctl.core.working.turn import Turn

BUCKETS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800
"""Upper bounds of a handler's time, in seconds."""
Role = Literal["active", "waiting", "out"]


class QueueVitals(msgspec.Struct):
    done: int = 0
    parked: int = 0
    failed_attempts: int = 0
    takeovers: int = 0
    role: Role = "out"
    in_hand: int = 0
    oldest: float = 0.0


class Vitals(msgspec.Struct):
    is_ready: bool
    reconnects: int
    queues: dict[str, QueueVitals]
    attempts: list[int]
    """How many ended in each of the `BUCKETS`, and beyond."""
    handler_seconds: float


class Tally:
    def __init__(self, name: str) -> None:
        self.queues = {name: QueueVitals()}
        """A group's partitions take its place once they are known."""
        self.heads: Counter[str] = Counter()
        self._connections, self._seconds = 0, 0.0
        self._attempts = [0] * (len(BUCKETS) + 1)

    def connected(self, queues: Iterable[str]) -> None:
        self._connections += 1
        self.queues = {queue: self.queues.get(queue) or QueueVitals() for queue in queues}

    def attempted(self, queue: str, outcome: Outcome, seconds: float) -> None:
        if outcome not in (Outcome.TROUBLE, Outcome.UNREAD):
            self._attempts[bisect_left(BUCKETS, seconds)] += 1
            self._seconds += seconds
            self.queues[queue].failed_attempts += outcome is not Outcome.DONE

    def finished(self, handling: "Handling") -> None:
        counts = self.queues[handling.turn.queue]
        self.heads[handling.turn.queue] += handling.is_head
        if handling.must_park:
            counts.parked += 1
        else:
            counts.done += len(handling.deliveries)

    def vitals(self, turns: Mapping[str, "Turn"], may_be_ready: bool, now: float) -> Vitals:
        queues = {queue: msgspec.structs.replace(each) for queue, each in self.queues.items()}
        for queue, turn in turns.items():
            if seat := turn.seat(now):
                queues[queue].role = "waiting" if turn.promoted is None else "active"
                if seat.in_hand:
                    queues[queue].in_hand, queues[queue].oldest = (
                        seat.in_hand.count,
                        seat.in_hand.age,
                    )
        is_ready = may_be_ready and all(each.role != "out" for each in queues.values())
        return Vitals(
            is_ready, max(0, self._connections - 1), queues, self._attempts, self._seconds
        )
