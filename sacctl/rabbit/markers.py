"""Every marker that sacctl sets on a queue.

A marker is an internal exchange with no bindings. It outlasts workers and nodes, no policy expires
it, and an export of definitions leaves it out. Checking for one needs no publish.
"""

from datetime import datetime
from enum import Enum
from typing import Any

import msgspec

from sacctl.rabbit.queues import short_digest

_PAUSE = "x-sacctl-pause"


class Marker(Enum):
    HELD = "sacctl.held.{}"
    """The queue may have held messages."""
    NEAR_LIMIT = "sacctl.limit.{}"
    """A message is close to the delivery limit, so workers keep off the queue."""
    RETURNED = "sacctl.replay.{}.returned"
    """A replay has given messages back to this queue, which has a delivery limit."""
    PAUSED = "sacctl.paused.{}"
    """Workers start nothing on the queue. The arguments are a `Pause`."""
    CLOSED = ""
    """A migration is filling the queue, and workers have to wait."""

    def name_for(self, queue: str) -> str:
        if self is Marker.CLOSED:
            return queue  # The only name that a worker with the least permissions may ask about.
        return str(self.value).format(short_digest(queue))


class LimitMark(msgspec.Struct, frozen=True):
    """Left on the broker by a worker whose messages had come close to the delivery limit."""

    limit: int | None
    """The delivery limit at that time. Only the management API can show either field."""
    returns_left: int | None = None
    """How many more returns the message survives, once that worker has returned it."""


def note_prefix(queue: str) -> str:
    """An empty queue with this name and a Unix time shows that a command has caused redeliveries.

    Unlike a marker it expires, once the statistics have forgotten them too.
    """
    return f"sacctl.recent.{short_digest(queue)}."


class Pause(msgspec.Struct, frozen=True):
    """Times are Unix times. Without the management API, no field is known."""

    by: str | None = None
    reason: str | None = None
    since: float | None = None
    until: float | None = None
    holds_role: bool = False
    """Whether `pause` itself is the active consumer, so that the pause ends with that process."""

    @classmethod
    def of_marker(cls, arguments: dict[str, Any]) -> "Pause":
        try:
            return msgspec.json.decode(str(arguments.get(_PAUSE)), type=cls)
        except msgspec.DecodeError:
            return cls()

    @property
    def as_arguments(self) -> dict[str, Any]:
        return {_PAUSE: msgspec.json.encode(self).decode()}

    def is_over(self, now: float) -> bool:
        return self.until is not None and now >= self.until

    @property
    def description(self) -> str:
        """Follows the word "paused"."""

        def at(moment: float) -> str:
            return f"{datetime.fromtimestamp(moment):%Y-%m-%d %H:%M:%S}"

        if self.since is None:
            return "by someone whom only the management API could show"
        end = f"until {at(self.until)}" if self.until else "until it is resumed"
        return f"by {self.by} at {at(self.since)}, {end}" + f": {self.reason}" * bool(self.reason)


def keeper_name(queue: str) -> str:
    """A running `pause` consumes this temporary queue, and ends when `resume` deletes it."""
    return f"sacctl.pause.{short_digest(queue)}"
