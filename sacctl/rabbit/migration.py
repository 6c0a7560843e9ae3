"""What a migration keeps in the broker, and what that shows of its progress.

OLD's bindings first move to a fanout `switch` that leads to OLD. Its alternate exchange leads to
NEW, so the one unbind of OLD from it moves all traffic. Then NEW gets the bindings itself.
"""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.hazards import meant_by
from sacctl.rabbit.queues import (
    PARTITIONS,
    QUORUM_ARGUMENTS,
    REPLAY_PREFIX,
    SAC,
    TYPE,
    Queue,
    Version,
    short_digest,
    target_of,
)
from sacctl.rabbit.routing import Route

REGISTRY = "sacctl.migrations"
"""An exchange that is bound to itself for each unfinished migration, so that those can be listed.

An entry counts only while NEW has its marker. An entry of 0.3.0 is a binding to that marker.
"""
MARK = "x-sacctl-migration"
"""The argument of `Marker.CLOSED`, with all that is needed to resume the migration."""
ABORTING, COPIES = "aborting", "copies"
"""Flags, kept as further bindings from the registry. COPIES: some messages went to both ends."""
MIGRATED = "sacctl.migrated"
"""An exchange that is bound to each OLD whose migration is done, with NEW as the key.

Deleting OLD deletes its binding. The exchange is never deleted: see `breaks_on_late_bindings`.
"""
RETIRED = "sacctl.retired"
"""0.3.0's form of `MIGRATED`. Its bindings break an export, which omits internal exchanges."""
_HELPER_PREFIX = "sacctl.migrate."
SWITCHABLE = "direct", "fanout", "topic", "headers"
"""Other exchange types choose among their bindings, so one more would change the routing."""

_ONLY_QUORUM = (
    *("x-dead-letter-strategy", "x-quorum-initial-group-size", "x-quorum-target-group-size"),
    *("x-max-in-memory-length", "x-max-in-memory-bytes"),
)


class Unfinished(Struct, frozen=True):
    old: str
    new: str
    is_running: bool
    flags: frozenset[str] = frozenset()


class Retirement(Struct, frozen=True):
    """A migration that is done, and whose OLD is still there."""

    old: str
    new: str
    partitions: int | None
    published: int
    finished: int
    """OLD's counters, up to its last message that came by a binding."""


class Predecessor(Struct, frozen=True):
    """The present state of an OLD whose migration is done. None is "not known"."""

    retirement: Retirement
    routes: list[Route]
    remaining: int | None
    received: int | None
    """How many messages OLD has received since then."""
    parked: int | None

    @property
    def queues(self) -> tuple[str, ...]:
        return target_of(self.retirement.old, self.retirement.partitions).queues


class Migrations(Struct, frozen=True):
    """One queue's part in migrations."""

    unfinished: Unfinished | None = None
    predecessors: tuple[Predecessor, ...] = ()
    successor: str | None = None
    """What a finished migration has put in this queue's place."""


class Routes(Struct, frozen=True):
    """The bindings that lead to OLD, the switch and NEW, leaving out sacctl's own."""

    old: list[Route]
    switch: list[Route]
    new: list[Route]
    switch_leads_to_old: bool

    @property
    def have_switched(self) -> bool:
        """Whether traffic has moved to NEW.

        The switch gets bindings only once it leads to OLD, and NEW only once it no longer does.
        """
        return not self.switch_leads_to_old and bool(self.new or self.switch)

    @property
    def lead_to_both(self) -> bool:
        """Whether some messages are routed to both OLD and NEW."""
        return bool(self.old) if self.have_switched else bool(self.new)

    @property
    def moving(self) -> list[Route]:
        found: list[Route] = []
        for route in *self.old, *self.switch, *self.new:
            if route not in found:
                found.append(route)
        return found


def is_ours(route: Route) -> bool:
    """Whether sacctl made this binding, which then carries no application traffic."""
    source = route.source
    return source in (MIGRATED, RETIRED) or source.startswith((_HELPER_PREFIX, REPLAY_PREFIX))


def helper_name(name: str, role: str) -> str:
    return f"{_HELPER_PREFIX}{short_digest(name)}.{role}"


REGISTRY_LOCK = helper_name(REGISTRY, "lock")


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
