"""Why and where a dead letter died, by the headers that RabbitMQ gives it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Death:
    queue: str
    reason: str
    routing_key: str | None
    """The routing key with which the message had come to that queue."""


def first_death(headers: dict[str, Any]) -> Death | None:
    """A repeated death moves to the front of `x-death`, so its order does not show the first."""
    listed = headers.get("x-death")
    entries = [
        each
        for each in (listed if isinstance(listed, list) else [])
        if isinstance(each, dict) and isinstance(each.get("queue"), str)
    ]
    if not entries:
        return None
    first = headers.get("x-first-death-queue"), headers.get("x-first-death-reason")
    entry = next((e for e in entries if (e["queue"], e.get("reason")) == first), entries[-1])
    keys = entry.get("routing-keys")
    key = keys[0] if isinstance(keys, list) and keys and isinstance(keys[0], str) else None
    return Death(entry["queue"], str(entry.get("reason") or "unknown"), key)
