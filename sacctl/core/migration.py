"""What a migration keeps in the broker, and what that shows of its progress.

OLD's bindings first move to a fanout `switch` that leads to OLD. Its alternate exchange leads to
NEW, so the one unbind of OLD from it moves all traffic. Then NEW gets the bindings itself.
"""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any

from sacctl.core.behaviour import Behaviour
from sacctl.core.observing.hazards import meant_by
from sacctl.core.queues import (
    PARTITIONS,
    QUORUM_ARGUMENTS,
    REPLAY_PREFIX,
    SAC,
    TYPE,
    Queue,
    Version,
    target_of,
)

REGISTRY = "sacctl.migrations"
"""An exchange that is bound to each unfinished migration's first mark, for `status`."""
MARK = "x-sacctl-migration"
"""The argument of a mark: an exchange with the name of one of NEW's queues, while it is closed.

That name is the only one that a worker with the least permissions may ask about.
"""
ABORTING, COPIES = "aborting", "copies"
"""Flags, kept as further bindings from the registry. COPIES: some messages went to both ends."""
RETIRED = "sacctl.retired"
"""An exchange that is bound to each OLD whose migration is done, with NEW as the key.

That binding goes with OLD. The exchange stays: see `breaks_on_late_bindings`.
"""
HELPER_PREFIX = "sacctl.migrate."
SWITCHABLE = "direct", "fanout", "topic", "headers"
"""Other exchange types choose among their bindings, so one more would change the routing."""

_ONLY_QUORUM = (
    *("x-dead-letter-strategy", "x-quorum-initial-group-size", "x-quorum-target-group-size"),
    *("x-max-in-memory-length", "x-max-in-memory-bytes"),
)


@dataclass(frozen=True)
class Route:
    """A binding, without its destination."""

    source: str
    key: str
    arguments: dict[str, Any] = field(default_factory=dict)
    handle: str = field(default="", compare=False)
    """The API's name for this binding, among those between the same source and destination."""

    @property
    def is_exact(self) -> bool:
        """Whether the API's JSON shows the arguments faithfully. It garbles some value types."""
        values = [
            v
            for each in self.arguments.values()
            for v in (each if isinstance(each, list) else [each])
        ]
        return all(
            isinstance(value, int)
            or (
                isinstance(value, str)
                and value != "undefined"
                and not value.startswith("Not UTF-8")
            )
            for value in values
        )

    @property
    def is_ours(self) -> bool:
        """Whether sacctl made this binding, which then carries no application traffic."""
        return self.source == RETIRED or self.source.startswith((HELPER_PREFIX, REPLAY_PREFIX))

    def __str__(self) -> str:
        return f"'{self.source}', key '{self.key}'" + f", {self.arguments}" * bool(self.arguments)


@dataclass(frozen=True)
class End:
    """A binding's destination. For a group, that is the group's exchange."""

    name: str
    is_exchange: bool


@dataclass(frozen=True)
class Unfinished:
    old: str
    new: str
    is_running: bool
    flags: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Retirement:
    """A migration that is done, and whose OLD is still there."""

    old: str
    new: str
    partitions: int | None
    published: int
    finished: int
    """OLD's counters, as they were when NEW opened."""


@dataclass(frozen=True)
class Predecessor:
    """The present state of an OLD whose migration is done. None is "not known"."""

    retirement: Retirement
    routes: list[Route]
    holds: int | None
    received: int | None
    """How many messages OLD has received since NEW opened."""
    parked: int | None

    @property
    def queues(self) -> tuple[str, ...]:
        return target_of(self.retirement.old, self.retirement.partitions).queues


@dataclass(frozen=True)
class Routes:
    """The bindings that lead to OLD, the switch and NEW, leaving out sacctl's own."""

    old: list[Route]
    switch: list[Route]
    new: list[Route]
    switch_leads_to_old: bool

    @property
    def have_switched(self) -> bool:
        """The switch is bound only after it leads to OLD, and NEW only after that has ended."""
        return not self.switch_leads_to_old and bool(self.new or self.switch)

    @property
    def lead_to_both(self) -> bool:
        """Whether some messages are routed to both OLD and NEW."""
        return bool(self.old) if self.have_switched else bool(self.new)

    @property
    def moving(self) -> list[Route]:
        found: list[Route] = []
        for route in *self.old, *self.switch, *self.new:
            found += [route] * (route not in found)
        return found


def helper_name(name: str, role: str) -> str:
    return f"{HELPER_PREFIX}{hashlib.sha256(name.encode()).hexdigest()[:16]}.{role}"


def carried_over(old: Queue, kind: str, version: Version) -> tuple[dict[str, Any], dict[str, str]]:
    """OLD's arguments that NEW gets, and why it does not get each of the others."""
    kept, left, new = {}, {}, Behaviour(replace(old, type=kind), version)
    for key, value in old.arguments.items():
        if key in (SAC, TYPE, PARTITIONS) or value == QUORUM_ARGUMENTS.get(key):
            continue
        if key == "x-max-priority" or key.startswith("x-delayed-retry-"):
            left[key] = "it reorders"
        elif key in ("x-expires", "x-delivery-limit"):
            left[key] = "it can lose messages"
        elif meant_by(key):
            left[key] = "it is misspelt"
        elif new.refuses(key) or (kind != "quorum" and key in (*_ONLY_QUORUM, *QUORUM_ARGUMENTS)):
            left[key] = f"it is not for a {kind} queue on this version of RabbitMQ"
        elif kind == "quorum" and value == "reject-publish-dlx":
            kept[key] = "reject-publish"  # A quorum queue would drop its head instead.
        else:
            kept[key] = value
    return kept, left
