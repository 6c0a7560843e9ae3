"""What a drill sees a user's consumer do, on its connection and in its output."""

from typing import Any, Literal

import msgspec

MessageName = tuple[str, int]
"""A message's key, which is empty if it has none, and its number within that key."""
Act = Literal["ack", "auto-ack", "requeue", "reject"]


class TheirDeclaration(msgspec.Struct, frozen=True):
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


class SawDelivery(msgspec.Struct, frozen=True, gc=False):
    process: Process
    subscription: int
    message: MessageName


class SawSettle(msgspec.Struct, frozen=True, gc=False):
    subscription: int
    message: MessageName
    act: Act


class SawCancel(msgspec.Struct, frozen=True, gc=False):
    subscription: int


class Printed(msgspec.Struct, frozen=True, gc=False):
    process: Process
    message: MessageName


class Struck(msgspec.Struct, frozen=True, gc=False):
    """The drill is about to inject a fault into this process."""

    process: Process
    round: int
    fault: str


Sighting = SawDelivery | SawSettle | SawCancel | Printed | Struck
"""Sightings are listed in the order in which the drill saw them. It reads the consumer's output
before it lists an ack, so an ack that is listed before a line was really sent before it."""
