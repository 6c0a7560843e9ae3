"""The changes of consumer on each queue, from records and from what workers told of their turns."""

from dataclasses import dataclass
from itertools import groupby, pairwise

import msgspec

MOST_LISTED = 10_000
VANISHED = "it ended without a word, as when it is killed"


class Failover(msgspec.Struct):
    from_: str = msgspec.field(name="from")
    to: str
    seq: int | None
    gap: float
    queue: str
    at: float
    cause: str | None = None
    """Known only from the events of the one that went."""


@dataclass(slots=True)
class Stretch:
    """The time for which one consumer is seen to have had a queue."""

    queue: str
    consumer: str
    turn: int
    started: float
    finished: float
    first_seq: int | None = None
    overlaps: bool = False
    """With the stretch before it, which is then no failover."""


@dataclass(slots=True)
class Told:
    """What a worker's events say of one turn."""

    stretch: Stretch | None = None
    cause: str = VANISHED


def failovers_of(recorded: list[Stretch], told: dict[int, Told]) -> list[Failover]:
    has_records = {stretch.turn for stretch in recorded}
    idle = [each.stretch for turn, each in told.items() if each.stretch and turn not in has_records]
    if len(recorded) > MOST_LISTED:  # The later records were not kept.
        idle = [each for each in idle if each.started < recorded[-1].started]
    stretches = sorted(recorded + idle, key=lambda each: (each.queue, each.started))
    found = [
        Failover(
            old.consumer,
            new.consumer,
            new.first_seq,
            round(max(0.0, new.started - old.finished), 6),
            queue,
            new.started,
            told[old.turn].cause if old.turn in told else None,
        )
        for queue, of_queue in groupby(stretches, lambda each: each.queue)
        for old, new in pairwise(of_queue)
        if not new.overlaps
    ]
    return sorted(found, key=lambda failover: failover.at)[:MOST_LISTED]
