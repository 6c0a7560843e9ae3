"""Why and where a dead letter died, by the headers that RabbitMQ gives it."""

from base64 import b64decode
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


@dataclass(frozen=True)
class RoutedDeath(Death):
    exchange: str | None
    """The exchange through which the message had come to that queue."""


def all_deaths(headers: dict[str, Any]) -> list[RoutedDeath] | None:
    """The last death, and then the others in no order. None if the record cannot be trusted.

    Every version puts the last in front. 3.10 turns the rest round at each death, and an entry's
    time is that of the first such death, so neither tells more.
    """
    listed = headers.get("x-death", [])
    if isinstance(listed, str):
        return []  # A client has republished it as text, and a later death would have replaced it.
    if not isinstance(listed, list):
        return None
    deaths = [death for death in map(_routed_death, listed) if death]
    if len(deaths) < len(listed):
        return None
    # 3.13 sorts by the millisecond, and an older broker passes this header on unchanged.
    if deaths and headers.get("x-last-death-queue", deaths[0].queue) != deaths[0].queue:
        return None
    return deaths


def _routed_death(entry: Any) -> RoutedDeath | None:
    if not isinstance(entry, dict) or not (queue := short_text(entry.get("queue"))):
        return None
    keys = entry.get("routing-keys")
    key = short_text(keys[0]) if isinstance(keys, list) and keys else None
    reason = short_text(entry.get("reason")) or "unknown"
    return RoutedDeath(queue, reason, key, short_text(entry.get("exchange")))


def short_text(value: Any) -> str | None:
    """A header's value, sent as text or as bytes, if AMQP could take it for a name or a key."""
    try:
        if isinstance(value, dict) and isinstance(value.get("base64"), str):
            value = b64decode(value["base64"], validate=True).decode()
        return value if isinstance(value, str) and len(value.encode()) <= 255 else None
    except ValueError:
        return None
