"""A message's AMQP properties, to and from their wire form.

pika refuses headers that nest over 32 deep, and would reject such a message without requeue.
So the header table is split here, and each header is decoded, or copied, on its own.
"""

import base64
import math
import struct
from collections.abc import Collection, Iterator
from datetime import datetime
from decimal import Decimal
from functools import cache
from typing import Any

from pika import data, exceptions
from pika.spec import BasicProperties

_LENGTH = struct.Struct(">I")
_SIGNED = struct.Struct(">i")
_FLAGS = struct.Struct(">H")
_TEXT, _INTEGER = ord("S"), ord("I")
_SIZED = b"SxAF"
_FIXED_SIZES = {
    ord(kind): size
    for kinds, size in [("V", 0), ("tbB", 1), ("sUu", 2), ("Iif", 4), ("D", 5), ("lLdT", 8)]
    for kind in kinds
}
# In wire order, each with its size. None is a short string.
_FIELDS = (
    ("content_type", None),
    ("content_encoding", None),
    ("headers", 0),
    ("delivery_mode", 1),
    ("priority", 1),
    ("correlation_id", None),
    ("reply_to", None),
    ("expiration", None),
    ("message_id", None),
    ("timestamp", 8),
    ("type", None),
    ("user_id", None),
    ("app_id", None),
    ("cluster_id", None),
)
_BITS = {name: 1 << 15 - index for index, (name, _) in enumerate(_FIELDS)}
PERSISTENT = 2
NOTE = "sacctl-parked-"
_NOTES = "routing-key", "from", "exchange", "reason", "attempts", "by", "at", "cc", "delivery-mode"
_RETURN_COUNTS = b"x-delivery-count", b"x-acquired-count"
"""The broker adds these headers to a delivery, even if they then no longer fit in a frame."""
_DEATH_HEADERS = (
    "x-death",
    *("x-first-death-queue", "x-first-death-reason", "x-first-death-exchange"),
    *("x-last-death-queue", "x-last-death-reason", "x-last-death-exchange"),
)


def as_text(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")


def encode(**properties: Any) -> bytes:
    return b"".join(BasicProperties(**properties).encode())


def decode(wire: bytes) -> tuple[dict[str, Any], dict[str, Any]]:
    """The headers and the other properties, as JSON values."""
    headers: dict[str, Any] = {}
    others: dict[str, Any] = {}
    for name, size, start, end in _fields(wire):
        if size is None:
            others[name] = as_text(wire[start + 1 : end])
        elif size:
            others[name] = int.from_bytes(wire[start:end])
        else:
            headers = _headers(wire, start + 4, end)
    return headers, others


def for_parking(wire: bytes, notes: dict[str, Any], room: int) -> bytes:
    """The properties of a parked copy, which is persistent and has the `notes` as headers.

    `expiration`, `user_id` and `CC` become notes too, as they could expire the copy, have it
    refused or misroute it. Notes that do not fit in `room` bytes are left out, later ones first.
    """
    fields, headers = _split(wire)
    added = {_note("cc"): headers.pop(b"CC")} if b"CC" in headers else {}
    for name in "expiration", "user_id":
        if name in fields:
            added[_note(name)] = _sized(b"S", fields.pop(name)[1:])
    added |= {_note(name): _encoded(note) for name, note in notes.items()}
    if (mode := fields.get("delivery_mode", b"\0")[0]) != PERSISTENT:
        added[_note("delivery_mode")] = _encoded(mode)
    fields["headers"], fields["delivery_mode"] = bytes(4), bytes([PERSISTENT])
    # Drop an earlier parking's notes, or a replay would restore them as if they were this one's.
    stale = {*added, *map(_note, ("expiration", "cc", "delivery_mode"))}
    headers = {key: value for key, value in headers.items() if key not in stale}
    room -= _FLAGS.size + sum(map(len, fields.values()))
    room -= sum(1 + len(key) + len(value) for key, value in headers.items())
    for key in _RETURN_COUNTS if room < 0 else ():
        room += 1 + len(key) + len(headers.pop(key)) if key in headers else 0
    for key, value in added.items():
        if (size := 1 + len(key) + len(value)) <= room:
            headers[key], room = value, room - size
    return _joined(fields, headers)


def as_before_parking(wire: bytes, user: str | None) -> bytes:
    """Undoes `for_parking`. Another user's id, which the broker would refuse, stays a note."""
    fields, headers = _split(wire)
    for name in "expiration", "user_id":
        note = headers.get(_note(name), b"")
        text = note[5:]
        is_taken = text.isdigit() if name == "expiration" else text == (user or "").encode()
        if note[:1] == b"S" and 0 < len(text) < 256 and is_taken:
            fields[name] = bytes([len(text)]) + headers.pop(_note(name))[5:]
    if (cc := headers.get(_note("cc"), b""))[:1] == b"A":
        headers[b"CC"] = cc
    if note := headers.get(_note("delivery_mode"), b""):
        fields.pop("delivery_mode", None)
        fields |= {"delivery_mode": b"\1"} if _value(note) == 1 else {}
    ours = {*map(_note, _NOTES), *_RETURN_COUNTS}
    return _joined(fields, {key: value for key, value in headers.items() if key not in ours})


def for_resending(wire: bytes, user: str | None, without: Collection[str] = ()) -> bytes:
    """The properties without the return counts and the headers that `without` names.

    Another user's id, which the broker would refuse, moves to a header.
    """
    fields, headers = _split(wire)
    if fields.get("user_id", b"")[1:] not in (b"", (user or "").encode()):
        headers[_note("user_id")] = _sized(b"S", fields.pop("user_id")[1:])
    unwanted = {*_RETURN_COUNTS, *map(str.encode, without)}
    return _joined(fields, {key: value for key, value in headers.items() if key not in unwanted})


def as_before_dying(wire: bytes, user: str | None, notes: Collection[str] = ()) -> bytes:
    """Strip the death headers, or RabbitMQ could take the next death for a cycle, and drop it.

    `notes` are a framework's failure headers. They go too, or they would mask the next failure.
    """
    return for_resending(wire, user, (*_DEATH_HEADERS, *notes))


def expires(wire: bytes) -> bool:
    return bool(_FLAGS.unpack_from(wire)[0] & _BITS["expiration"])


def _note(name: str) -> bytes:
    return (NOTE + name.replace("_", "-")).encode()


def _sized(kind: bytes, content: bytes) -> bytes:
    return kind + _LENGTH.pack(len(content)) + content


def _split(wire: bytes) -> tuple[dict[str, bytes], dict[bytes, bytes]]:
    fields = {name: wire[start:end] for name, _, start, end in _fields(wire)}
    table = fields.pop("headers", bytes(4))
    return fields, dict(_entries(table, 4, len(table)))


def _joined(fields: dict[str, bytes], headers: dict[bytes, bytes]) -> bytes:
    if table := b"".join(bytes([len(key)]) + key + value for key, value in headers.items()):
        fields = fields | {"headers": _sized(b"", table)}
    flags = sum(_BITS[name] for name in fields)
    return _FLAGS.pack(flags) + b"".join(fields.get(name, b"") for name, _ in _FIELDS)


def _encoded(value: Any) -> bytes:
    pieces: list[bytes] = []
    data.encode_value(pieces, value)
    return b"".join(pieces)


@cache
def _layout(flag_bytes: bytes) -> list[tuple[str, int | None]]:
    flags = _FLAGS.unpack(flag_bytes)[0]
    return [field for field in _FIELDS if flags & _BITS[field[0]]]


def _fields(wire: bytes) -> Iterator[tuple[str, int | None, int, int]]:
    start = 2
    for name, size in _layout(wire[:2]):
        if size is None:
            end = start + 1 + wire[start]
        else:
            end = start + (size or 4 + _LENGTH.unpack_from(wire, start)[0])
        yield name, size, start, end
        start = end


def _entries(wire: bytes, start: int, stop: int) -> Iterator[tuple[bytes, bytes]]:
    while start < stop:
        at = start + 1 + wire[start]
        end = _value_end(wire, at, stop)
        yield wire[start + 1 : at], wire[at:end]
        start = end


def _headers(wire: bytes, start: int, stop: int) -> dict[str, Any]:
    """Integers and plain text, the usual values, are read in place: this runs for every message."""
    headers: dict[str, Any] = {}
    while start < stop:
        at = start + 1 + wire[start]
        name, kind = wire[start + 1 : at].decode(errors="backslashreplace"), wire[at]
        if kind == _INTEGER:
            headers[name], start = _SIGNED.unpack_from(wire, at + 1)[0], at + 5
            continue
        start = _value_end(wire, at, stop)
        if kind == _TEXT and (text := wire[at + 5 : start]).isascii():
            headers[name] = text.decode()
        else:
            headers[name] = _value(wire[at:start])
    return headers


def _value_end(wire: bytes, at: int, stop: int) -> int:
    if wire[at] in _SIZED:
        return at + 5 + int(_LENGTH.unpack_from(wire, at + 1)[0])
    return at + 1 + _FIXED_SIZES.get(wire[at], stop)


def _value(raw: bytes) -> Any:
    try:
        return _plain(data.decode_value(raw, 0)[0])
    except (exceptions.AMQPError, struct.error, IndexError):
        return {"amqp_base64": base64.b64encode(raw).decode()}


def _plain(value: Any) -> Any:
    match value:
        case bool() | str() | None:
            return value
        case int():
            return int(value)
        case float():
            return value if math.isfinite(value) else str(value)
        case bytes():
            return {"base64": base64.b64encode(value).decode()}
        case datetime():
            return value.isoformat()
        case Decimal():
            return str(value)
        case list():
            return [_plain(item) for item in value]
    return {as_text(k) if isinstance(k, bytes) else k: _plain(v) for k, v in value.items()}
