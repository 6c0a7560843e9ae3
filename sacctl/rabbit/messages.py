"""Incoming and outgoing messages, their dead-letter history, and the numbered test sequence."""

import hashlib
import secrets
from base64 import b64decode
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from sacctl.base.text import printable

RUN, SEQ, TOTAL, KEY = "sacctl-run", "sacctl-seq", "sacctl-total", "sacctl-key"
COUNT = "sacctl-count"
"""The header with the total over all keys, so that the loss of a whole key shows."""
LARGEST_BODY = 512 * 1024 * 1024
"""No RabbitMQ can be configured to accept more."""
_CHANGING_PROPERTIES = "expiration", "user_id", "delivery_mode"
_CHANGING_HEADERS = "CC", "x-delivery-count", "x-acquired-count", "x-death"
_CHANGING_PREFIXES = "x-first-death-", "x-last-death-", "sacctl-parked-"
"""A return, a dead-lettering or parking adds or removes all of these."""


class Death(Struct, frozen=True):
    queue: str
    reason: str
    routing_key: str | None
    """The routing key with which the message had come to that queue."""
    exchange: str | None = None
    """The exchange through which it had come."""


def first_death(headers: dict[str, Any]) -> Death | None:
    """A repeated death moves to the front of `x-death`, so its order does not show the first."""
    listed = headers.get("x-death")
    deaths = list(filter(None, map(_death, listed if isinstance(listed, list) else [])))
    first = headers.get("x-first-death-queue"), headers.get("x-first-death-reason")
    named = (each for each in deaths if (each.queue, each.reason) == first)
    return next(named, deaths[-1]) if deaths else None


def all_deaths(headers: dict[str, Any]) -> list[Death] | None:
    """The last death, and then the others in no order. None if the record cannot be trusted.

    Every version puts the last death first. The rest cannot be ordered: 3.10 reverses them at each
    death, and an entry's time is that of the first death of its kind.
    """
    listed = headers.get("x-death", [])
    if isinstance(listed, str):
        return []  # A client has republished it as text, and a later death would have replaced it.
    if not isinstance(listed, list):
        return None
    deaths = [death for death in map(_death, listed) if death]
    if len(deaths) < len(listed):
        return None
    # They can disagree: 3.13 sorts by the millisecond, and older brokers leave this header stale.
    if deaths and headers.get("x-last-death-queue", deaths[0].queue) != deaths[0].queue:
        return None
    return deaths


def _death(entry: Any) -> Death | None:
    if not isinstance(entry, dict) or not (queue := short_text(entry.get("queue"))):
        return None
    keys = entry.get("routing-keys")
    key = short_text(keys[0]) if isinstance(keys, list) and keys else None
    reason = short_text(entry.get("reason")) or "unknown"
    return Death(queue, reason, key, short_text(entry.get("exchange")))


def short_text(value: Any) -> str | None:
    """A header's text or bytes as a string. None unless it fits an AMQP name or routing key."""
    try:
        if isinstance(value, dict) and isinstance(value.get("base64"), str):
            value = b64decode(value["base64"], validate=True).decode()
        return value if isinstance(value, str) and len(value.encode()) <= 255 else None
    except ValueError:
        return None


@dataclass(slots=True)
class Delivery:
    tag: int
    redelivered: bool
    exchange: str
    routing_key: str
    headers: dict[str, Any]
    """The header values are converted to JSON values."""
    properties: dict[str, Any]
    """The other AMQP properties that are set."""
    wire_properties: bytes
    """Headers and properties exactly as they arrived, for an exact copy."""
    body: bytes
    received: float
    key: str | None = field(default=None, compare=False)
    """The message's key under the worker's `--key`."""
    key_is_unread: bool = field(default=False, compare=False)
    is_held: bool = field(default=False, compare=False)
    """Whether the message has come from `QUEUE.held`."""
    receipt: str | None = field(default=None, compare=False)
    """For a held message, a globally unique id of the delivery of its original."""
    _digest: str | None = field(default=None, init=False, repr=False, compare=False)

    @property
    def is_test(self) -> bool:
        return type(self.headers.get(SEQ)) is int and type(self.headers.get(RUN)) is str

    @property
    def fingerprint(self) -> int:
        """A hash that leaves out the headers, in which a quorum queue counts returns."""
        return hash((self.body, repr(self.properties)))

    @property
    def identity(self) -> str:
        """What `--id` takes: the `message_id`, or else a digest of what the publisher sent."""
        if message_id := self.properties.get("message_id"):
            return str(message_id)
        self._digest = self._digest or self._digest_as_published()
        return self._digest

    def is_called(self, identity: str) -> bool:
        """An id with control characters also matches in the escaped form that sacctl prints."""
        return identity in (self.identity, printable(self.identity))

    def _digest_as_published(self) -> str:
        properties = {k: v for k, v in self.properties.items() if k not in _CHANGING_PROPERTIES}
        headers = {
            name: value
            for name, value in self.headers.items()
            if name not in _CHANGING_HEADERS and not name.startswith(_CHANGING_PREFIXES)
        }
        # Dead-lettering and parking can replace the routing key, and each notes the one before.
        key = self.headers.get("sacctl-parked-routing-key", self.routing_key)
        if (death := first_death(self.headers)) and death.routing_key is not None:
            key = death.routing_key
        digest = hashlib.sha256(msgspec.json.encode([key, properties, headers], order="sorted"))
        digest.update(self.body)
        return f"sha256:{digest.hexdigest()[:16]}"

    @property
    def label(self) -> str:
        if self.is_test:
            key = self.headers.get(KEY)
            return f"message {self.headers[SEQ]}" + (f" of {key}" if key else "")
        return f"message '{self.identity}'"


@dataclass(slots=True)
class Outgoing:
    position: int
    """Where to resume from: the number in the sequence, or the line in the file."""
    body: bytes
    key: str | None = None
    headers: dict[str, Any] | None = None


def new_run() -> str:
    return secrets.token_hex(4)


def numbered(
    run: str, count: int, keys: int | None = None, size: int = 0, open_ended: bool = False
) -> Iterator[Outgoing]:
    """The test sequence, dealt to the keys in turn. An open-ended one states no total."""
    spread = keys or 1
    for index in range(count):
        done, lane = divmod(index, spread)
        body: dict[str, Any] = {"run": run, "seq": done + 1}
        headers: dict[str, Any] = {RUN: run, SEQ: done + 1}
        key = None
        if not open_ended:
            body["total"] = headers[TOTAL] = count // spread + (lane < count % spread)
        if keys:
            key = body["key"] = headers[KEY] = f"sacctl-key-{lane + 1}"
            if not open_ended:
                headers[COUNT] = count
        yield Outgoing(index + 1, msgspec.json.encode(body).ljust(size), key, headers)
