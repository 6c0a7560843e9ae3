"""Every marker that sacctl sets on a queue.

A marker is an internal exchange with no bindings. It outlasts workers and nodes, no policy expires
it, and an export of definitions leaves it out. Checking for one needs no publish.
"""

from dataclasses import dataclass
from enum import Enum

from sacctl.rabbit.queues import short_digest


class Marker(Enum):
    HELD = "sacctl.held.{}"
    """The queue may have held messages."""
    NEAR_LIMIT = "sacctl.limit.{}"
    """A message is close to the delivery limit, so workers keep off the queue."""
    RETURNED = "sacctl.replay.{}.returned"
    """A replay has given messages back to this queue, which has a delivery limit."""
    CLOSED = ""
    """A migration is filling the queue, and workers have to wait."""

    def name_for(self, queue: str) -> str:
        if self is Marker.CLOSED:
            return queue  # The only name that a worker with the least permissions may ask about.
        return str(self.value).format(short_digest(queue))


@dataclass(frozen=True, slots=True)
class LimitMark:
    """Left on the broker by a worker whose messages had come close to the delivery limit."""

    limit: int | None
    """The delivery limit at that time. Only the management API can show either field."""
    returns_left: int | None = None
    """How many more returns the message survives, once that worker has returned it."""
