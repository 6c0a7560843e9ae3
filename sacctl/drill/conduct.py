"""What a drill sees a user's consumer do, on its connection and in its output."""

from typing import Any, Literal

import msgspec

Message = tuple[str, int]
"""A message's key, which is empty if it has none, and its number within that key."""
Act = Literal["ack", "auto-ack", "requeue", "reject"]


class Declared(msgspec.Struct, frozen=True):
    """How the user's consumer declares its queue."""

    arguments: dict[str, Any]
    durable: bool = True
    exclusive: bool = False
    auto_delete: bool = False


class Process(msgspec.Struct, frozen=True, gc=False):
    """One run of the consumer's command."""

    name: str
    queue: str
    start: int


class Delivered(msgspec.Struct, frozen=True, gc=False):
    process: Process
    subscription: int
    message: Message


class Settled(msgspec.Struct, frozen=True, gc=False):
    subscription: int
    message: Message
    act: Act


class Cancelled(msgspec.Struct, frozen=True, gc=False):
    subscription: int


class Printed(msgspec.Struct, frozen=True, gc=False):
    process: Process
    message: Message


class Struck(msgspec.Struct, frozen=True, gc=False):
    process: Process
    round: int
    fault: str


Sighting = Delivered | Settled | Cancelled | Printed | Struck
"""Sightings are listed in the order in which the drill saw them. A line that was printed before
an ack was sent is always listed before it, so an ack that is listed first was sent first."""
