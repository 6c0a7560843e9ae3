"""What `QUEUE.held` contains, in format 1, and which of its copies count.

A worker moves messages aside in three steps. It publishes their copies, then a commit that counts
them, and only when it has been delivered both does it ack the originals. So a copy that no commit
counts still has its original, and is void. So is anything that a replaced worker sends late.
"""

from collections.abc import Collection
from dataclasses import dataclass

import msgspec

from sacctl.core.behaviour import Behaviour
from sacctl.core.messages import Delivery
from sacctl.core.observing.hazards import hazards
from sacctl.core.observing.status import Finding

MOST_HELD = 60_000
"""A worker has to keep every held message unacked at once, and a prefetch ends at 65,535."""
MOST_HELD_BYTES = 256 * 1024 * 1024
_LOSING = "delivery-limit", "delayed-retry", "message-ttl", "queue-expires", "length-limit"


@dataclass(slots=True)
class Copy:
    series: str
    """Names one worker's unbroken run of copies. A failed write begins a new series."""
    position: int
    """Positions keep rising from one series to the next, and order a key's messages."""
    message: Delivery
    """Its `key` is set, and `received` is when the original came from the main queue."""


class Commit(msgspec.Struct, tag="commit"):
    author: str
    serial: int
    upto: dict[str, int]
    """For each series, the last position that counts."""
    on_trial: list[str] = []
    """The keys that were moved before any other had been seen to succeed."""


class Probe(msgspec.Struct, tag="probe"):
    """A reader that gets its own probe, not redelivered, has the role and all earlier messages."""

    author: str
    serial: int
    has_messages: bool = False
    """Whether the author has live messages. An idle reader of `QUEUE.held` then gives way."""


@dataclass(slots=True)
class Arrival:
    tag: int
    redelivered: bool
    content: Copy | Commit | Probe


def losing_setting(held: Behaviour) -> Finding | None:
    """A setting by which `QUEUE.held` could drop a message, or keep it from a reader."""
    return next((each for each in hazards(held) if each.code in _LOSING), None)


def size_of(message: Delivery) -> int:
    return len(message.body) + len(message.wire_properties)


def sort_out(
    arrivals: Collection[Arrival], may_be_marked: bool
) -> tuple[list[tuple[int, Copy]], list[int]]:
    """Split all of `QUEUE.held` into the copies that count, tagged and in order, and void tags."""
    upto: dict[str, int] = {}
    commits = [each.content for each in arrivals if isinstance(each.content, Commit)]
    for commit in commits:
        upto |= {series: max(last, upto.get(series, 0)) for series, last in commit.upto.items()}
    # A marked queue always has a commit, unless somebody removed it. Then every copy is kept.
    keeps_all = may_be_marked and not commits
    counted, void = [], []
    for each in arrivals:
        if isinstance(copy := each.content, Copy):
            if keeps_all or copy.position <= upto.get(copy.series, 0):
                counted.append((each.tag, copy))
            else:
                void.append(each.tag)
    return sorted(counted, key=lambda pair: pair[1].position), void
