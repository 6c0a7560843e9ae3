"""The changes of consumer on each queue, from records and from what workers told of their turns."""

from dataclasses import dataclass
from itertools import groupby, pairwise
from math import inf

import msgspec

MOST_LISTED = 10_000
VANISHED = "it ended with no last event, as when it is killed"


class Failover(msgspec.Struct):
    from_: str = msgspec.field(name="from")
    to: str
    seq: int | None
    gap: float
    queue: str
    at: float
    cause: str | None = None
    """Why the old consumer went. Only that worker's events can tell."""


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
    """Whether this stretch overlaps the one before it, in which case it is no failover."""


@dataclass(slots=True)
class Told:
    """What a worker's events say of one turn."""

    stretch: Stretch | None = None
    cause: str = VANISHED
    first_failure: float = inf
    last_failure: float = -inf


def failovers_of(recorded: list[Stretch], told: dict[int, Told]) -> list[Failover]:
    has_records = {stretch.turn for stretch in recorded}
    idle = [each.stretch for turn, each in told.items() if each.stretch and turn not in has_records]
    if len(recorded) > MOST_LISTED:  # The later records were not kept.
        idle = [each for each in idle if each.started < recorded[-1].started]
    stretches = sorted(recorded + idle, key=lambda each: (each.queue, each.started))
    found = [
        _failover(old, new, told)
        for _, of_queue in groupby(stretches, lambda each: each.queue)
        for old, new in pairwise(of_queue)
        if not new.overlaps
    ]
    return sorted(found, key=lambda failover: failover.at)[:MOST_LISTED]


def _failover(old: Stretch, new: Stretch, told: dict[int, Told]) -> Failover:
    """Failed attempts leave no record, and with a held key there may be no others for days."""
    before, after = told.get(old.turn), told.get(new.turn)
    began, ended = new.started, old.finished
    # A worker that was frozen can tell of a failure after its successor has begun.
    if after and ended <= after.first_failure < began:
        began = after.first_failure
    if before and ended < before.last_failure <= began:
        ended = before.last_failure
    gap, cause = round(max(0.0, began - ended), 6), before.cause if before else None
    return Failover(old.consumer, new.consumer, new.first_seq, gap, new.queue, began, cause)
