"""The messages of `QUEUE.held`, to and from their wire form.

A copy has the original's body. All else is inside one header, so that none of the original's
properties can expire the copy, reroute it or have it refused.
"""

import time

import msgspec

from sacctl.broker import properties
from sacctl.core.errors import WrongKind
from sacctl.core.holding import Arrival, Commit, Copy, Probe
from sacctl.core.messages import Delivery
from sacctl.host.clock import clock

VERSION = 1
FORMAT, NOTE = "sacctl-held-format", "sacctl-held"


class _Note(msgspec.Struct):
    key: str | None
    series: str
    position: int
    since: float
    """When the original was delivered, in Unix time."""
    exchange: str
    routing_key: str
    redelivered: bool
    properties: bytes


_decode_note = msgspec.json.Decoder(_Note).decode
_decode_word = msgspec.json.Decoder(Commit | Probe).decode


def encode(content: Copy | Commit | Probe) -> tuple[bytes, bytes]:
    """Return the encoded properties and the body of the message to publish."""
    headers: dict[str, object] = {FORMAT: VERSION}
    if isinstance(content, Copy):
        message = content.message
        note = _Note(
            message.key,
            content.series,
            content.position,
            round(time.time() - (clock() - message.received), 3),
            message.exchange,
            message.routing_key,
            message.redelivered,
            message.wire_properties,
        )
        headers[NOTE], body = msgspec.json.encode(note).decode(), message.body
    else:
        body = msgspec.json.encode(content)
    return properties.encode(headers=headers, delivery_mode=properties.PERSISTENT), body


def decode(deliveries: list[Delivery], queue: str) -> list[Arrival]:
    """Other programs' messages are left out of the result, and so are never acked."""
    try:
        return [_decode(each) for each in deliveries if FORMAT in each.headers]
    except (ValueError, TypeError):
        raise WrongKind(
            f"'{queue}' has a message in a form that this sacctl cannot read",
            "Nothing was changed. Use the release of sacctl that put it there, or a later one.",
        ) from None


def original_in(delivery: Delivery) -> Delivery | None:
    """The message that a copy holds. None for a worker's own record, or another format."""
    try:
        content = _decode(delivery).content
    except (ValueError, TypeError):
        return None
    return content.message if isinstance(content, Copy) else None


def _decode(delivery: Delivery) -> Arrival:
    if delivery.headers[FORMAT] != VERSION:
        raise ValueError("another format")
    if NOTE not in delivery.headers:
        return Arrival(delivery.tag, delivery.redelivered, _decode_word(delivery.body))
    note = _decode_note(delivery.headers[NOTE])
    message = Delivery(
        delivery.tag,
        delivery.redelivered or note.redelivered,
        note.exchange,
        note.routing_key,
        *properties.decode(note.properties),
        note.properties,
        delivery.body,
        delivery.received - max(0.0, time.time() - note.since),
        note.key,
    )
    return Arrival(delivery.tag, delivery.redelivered, Copy(note.series, note.position, message))
