"""The headers with which a message is posted, and what the service's answer means."""

import json
import re
from collections.abc import Collection
from datetime import UTC
from email.utils import parsedate_to_datetime
from hashlib import sha256
from string import punctuation
from typing import Any
from urllib.parse import quote

from sacctl.rabbit.fields import GZIP_START, looks_like_json
from sacctl.rabbit.messages import KEY, RUN, SEQ, Delivery
from sacctl.worker.destinations.destination import HEADERS
from sacctl.worker.destinations.service import Headers
from sacctl.worker.logic.actions import Attempt
from sacctl.worker.logic.events import Outcome

HEADER_BYTES, MOST_HEADERS = 4096, 50
"""The limits on a message's own headers. Common servers refuse over 8 KiB or 100 in all."""
LONGEST_KEY = 512
SHORTEST_PAUSE, LONGEST_PAUSE = 1.0, 300.0

_SAFE = punctuation.replace("%", "")
_is_plain = re.compile(r"[!-$&-~]*").fullmatch
_is_plain_name = re.compile(r"[\w.~-]*", re.ASCII).fullmatch
_is_line = re.compile(r"[!-~]([ -~]*[!-~])?").fullmatch
_is_media_type = re.compile(r"[\w!#$&^.+-]+/[\w!#$&^.+-]+( *;[ -~]*)?", re.ASCII).fullmatch
_is_traceparent = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(-[!-~]{1,200})?"
).fullmatch
_CODINGS = {"gzip", "x-gzip", "deflate", "br", "zstd", "compress"}


def headers_for(attempt: Attempt, batch: bytes | None, has_type: bool = False) -> Headers:
    """`batch` is the body of a batch. With `has_type`, the user gives the `Content-Type`."""
    first = attempt.deliveries[0]
    headers = [
        (b"Sacctl-Attempt", b"%d" % attempt.number),
        (b"Sacctl-Queue", _encoded(attempt.origin.queue)),
    ]
    if batch is not None:  # Its records carry each message's details.
        headers.append((b"Idempotency-Key", _digest(receipts_of(attempt).encode() + batch)))
        headers.append((b"Content-Type", b"application/json"))
        return headers
    headers.append((b"Idempotency-Key", _idempotency_key(attempt)))
    values = ((name, read(first)) for name, read in HEADERS.items())
    headers += [(name, _encoded(str(value))) for name, value in values if value is not None]
    if first.key is not None:
        headers.append((b"Sacctl-Key", _bounded(first.key)))
    return headers + _content_headers(first, has_type) + _own_headers(first.headers)


def receipts_of(attempt: Attempt) -> str:
    """What tells these messages from all others, and stays the same when they are held."""
    turn = attempt.origin.turn
    return " ".join(each.receipt or f"{turn}/{each.tag}" for each in attempt.deliveries)


def _idempotency_key(attempt: Attempt) -> bytes:
    """The key is never a content hash: a service would drop the second of two equal messages."""
    delivery = attempt.deliveries[0]
    if message_id := delivery.properties.get("message_id"):
        return _bounded(str(message_id))
    if delivery.is_test:
        headers = delivery.headers
        return _bounded(f"{headers[RUN]}/{headers.get(KEY, '')}/{headers[SEQ]}")
    return _bounded(receipts_of(attempt))


def _content_headers(delivery: Delivery, has_type: bool) -> Headers:
    kind = str(delivery.properties.get("content_type", "")).strip()
    codings = []
    if encoding := str(delivery.properties.get("content_encoding", "")):
        # Spring adds the charset. It puts the last coding first, and HTTP puts it last.
        listed = ",".join(reversed(encoding.lower().split(":"))).split(",")
        codings = [name for each in listed if (name := each.strip()) in _CODINGS]
    if not _is_media_type(kind):
        # Many services ignore a body that is not called JSON, and still answer 2xx.
        is_json = not has_type and looks_like_json(delivery.body, encoding)
        kind = "application/json" if is_json else "application/octet-stream"
        if is_json and not codings and delivery.body.startswith(GZIP_START):
            codings = ["gzip"]
    headers = [(b"Content-Type", kind.encode())]
    if codings:
        headers.append((b"Content-Encoding", ", ".join(codings).encode()))
    return headers


def _own_headers(own: dict[str, Any]) -> Headers:
    trace = _trace_context(own)
    wanted = [(name.encode(), own[name].encode()) for name in trace]
    for name, value in own.items():
        if name not in trace:
            token = name if _is_plain_name(name) else quote(name, "", errors="backslashreplace")
            wanted.append((b"Sacctl-Header-" + token.encode(), _encoded(_as_text(value))))
    headers: Headers = []
    room = HEADER_BYTES
    for header in wanted:
        size = len(header[0]) + len(header[1]) + len(": \r\n")
        if size <= room and len(headers) < MOST_HEADERS:
            headers.append(header)
            room -= size
    if omitted := len(wanted) - len(headers):
        headers.append((b"Sacctl-Headers-Omitted", b"%d" % omitted))
    return headers


def _trace_context(own: dict[str, Any]) -> list[str]:
    """The tracing headers, which are posted without the `Sacctl-Header-` prefix."""
    names = ["baggage"]
    if isinstance(parent := own.get("traceparent"), str) and _is_traceparent(parent):
        names = ["traceparent", "tracestate", "baggage"]
    return [name for name in names if isinstance(own.get(name), str) and _is_line(own[name])]


def _as_text(value: Any) -> str:
    if isinstance(value, str) or type(value) is int:
        return str(value)
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _encoded(text: str) -> bytes:
    return (text if _is_plain(text) else quote(text, _SAFE, errors="backslashreplace")).encode()


def _bounded(key: str) -> bytes:
    encoded = _encoded(key)
    return encoded if len(encoded) <= LONGEST_KEY else _digest(encoded)


def _digest(data: bytes) -> bytes:
    return b"sha256:" + sha256(data).hexdigest().encode()


def meaning_of(
    status: int, headers: Headers, park_on: Collection[int], now: float
) -> tuple[Outcome, float]:
    """The outcome, and the pause asked for. Header names are lower case; `now` is Unix time."""
    if 200 <= status < 300:
        return Outcome.DONE, 0.0
    if status in park_on:
        return Outcome.REJECTED, 0.0
    named = dict(headers)
    asked = named.get(b"retry-after", b"")
    if asked.isdigit():
        pause = float(asked)
    elif (until := _moment(asked)) is not None:
        pause = until - (_moment(named.get(b"date", b"")) or now)  # Clocks may differ.
    else:
        return Outcome.FAILED, 0.0
    return Outcome.BUSY, min(max(pause, SHORTEST_PAUSE), LONGEST_PAUSE)


def _moment(date: bytes) -> float | None:
    try:
        moment = parsedate_to_datetime(date.decode())
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None
