"""The messages of `QUEUE.held`, to and from their wire form.

A copy has the original's body. All else is inside one header, so that none of the original's
properties can expire the copy, reroute it or have it refused.
"""

import time
from hashlib import sha256

import msgspec

from sacctl.base.errors import WrongKind
from sacctl.broker import properties
from sacctl.host.clock import clock
from sacctl.rabbit.held_records import Arrival, Commit, Copy, Probe, stored_key
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.returns import counted_returns

VERSION = 1
FORMAT, NOTE = "sacctl-held-format", "sacctl-held"
_FORWARDED = "x-received-from", "x-shovelled"


class _Note(msgspec.Struct):
    """0.3.0 wrote none of the fields that have a default, and ignores them."""

    key: str | None
    series: str
    position: int
    since: float
    """When the original was delivered, in Unix time."""
    exchange: str
    routing_key: str
    redelivered: bool
    properties: bytes
    key_fields: tuple[str, ...] | None = None
    receipt: str | None = None
    home: str | None = None


_decode_note = msgspec.json.Decoder(_Note).decode
_decode_record = msgspec.json.Decoder(Commit | Probe).decode


def home_of(cluster: str, vhost: str, queue: str) -> str:
    """A short id of one `QUEUE.held`, which lets us recognise copies made on another broker.

    In a cluster with no configured name, each node reports its own name, so the id can differ.
    """
    return sha256(msgspec.json.encode([cluster, vhost, queue])).hexdigest()[:16]


def encode(content: Copy | Commit | Probe, home: str | None = None) -> tuple[bytes, bytes]:
    """Return the encoded properties and the body of the message to publish."""
    headers: dict[str, object] = {FORMAT: VERSION}
    if isinstance(content, Copy):
        message, key = content.message, stored_key(content.message.key)
        note = _Note(
            key,
            content.series,
            content.position,
            round(time.time() - (clock() - message.received), 3),
            message.exchange,
            message.routing_key,
            message.redelivered,
            message.wire_properties,
            content.key_fields if key == message.key else None,
            message.receipt,
            home,
        )
        headers[NOTE], body = msgspec.json.encode(note).decode(), message.body
    else:
        body = msgspec.json.encode(content)
    return properties.encode(headers=headers, delivery_mode=properties.PERSISTENT), body


def decode(deliveries: list[Delivery], queue: str, home: str | None = None) -> list[Arrival]:
    """Other programs' messages are left out of the result, and so are never acked."""
    try:
        return [_decode(each, home) for each in deliveries if FORMAT in each.headers]
    except (ValueError, TypeError):
        raise WrongKind(
            f"'{queue}' has a message in a form that this sacctl cannot read",
            "Nothing was changed. Use the release of sacctl that put it there, or a later one.",
        ) from None


def original_in(delivery: Delivery) -> Delivery | None:
    """The original message inside a copy. None for a commit, a probe or an unknown format."""
    try:
        content = _decode(delivery, None).content
    except (ValueError, TypeError):
        return None
    return content.message if isinstance(content, Copy) else None


def _decode(delivery: Delivery, home: str | None) -> Arrival:
    tag, headers, returns = delivery.tag, delivery.headers, counted_returns(delivery)
    if headers[FORMAT] != VERSION:
        raise ValueError("another format")
    if NOTE not in headers:
        return Arrival(tag, delivery.redelivered, _decode_record(delivery.body), returns)
    note = _decode_note(headers[NOTE])
    message = Delivery(
        tag,
        delivery.redelivered or note.redelivered,
        note.exchange,
        note.routing_key,
        *properties.decode(note.properties),
        note.properties,
        delivery.body,
        delivery.received - max(0.0, time.time() - note.since),
        note.key,
        receipt=note.receipt or f"{note.series}/{note.position}",
    )
    is_forwarded = any(name in headers for name in _FORWARDED)
    is_native = home is not None and note.home == home and not is_forwarded
    copy = Copy(note.series, note.position, message, note.key_fields)
    return Arrival(tag, delivery.redelivered, copy, returns, is_native)
