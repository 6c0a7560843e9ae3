"""What `--post` sends: its service, the headers of a message, and what an answer means."""

import json
import re
from base64 import b64encode
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import UTC
from email.utils import parsedate_to_datetime
from hashlib import sha256
from string import punctuation
from typing import Any
from urllib.parse import SplitResult, quote, unquote_to_bytes, urlsplit

from sacctl.base.errors import BadUsage
from sacctl.rabbit.fields import GZIP_START, looks_like_json
from sacctl.rabbit.messages import KEY, RUN, SEQ, Delivery
from sacctl.worker.destinations.destination import HEADERS
from sacctl.worker.logic.actions import Attempt
from sacctl.worker.logic.events import Outcome

Headers = list[tuple[bytes, bytes]]

_PORTS = {"http": 80, "https": 443}
_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+):([^\x00-\x08\x0a-\x1f\x7f]*)", re.ASCII)
_RESERVED = re.compile(
    "host|content-length|transfer-encoding|connection|proxy-connection|keep-alive|upgrade|expect"
    "|te|trailer|idempotency-key|sacctl-.*"
)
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


@dataclass(frozen=True)
class Service:
    """The HTTP service of `--post`, as the options describe it.

    No error here quotes the URL or a header's value, as any part of them may be a secret.
    """

    host: str
    port: int
    is_tls: bool
    name: str
    """The scheme, host and port: the only parts of the URL that may be shown."""
    target: bytes = field(repr=False)
    headers: Headers = field(repr=False)
    """The headers sent with every request. They replace a message's own of the same name."""


def service_at(url: str, header_lines: Sequence[str] = ()) -> Service:
    parts, host = _split(url)
    port = parts.port or _PORTS[parts.scheme]
    bracketed = f"[{host}]" if ":" in host else host
    authority = f"{bracketed}:{port}" if parts.port else bracketed
    headers = [(b"Host", authority.encode()), *map(_header, header_lines)]
    names = {name.lower() for name, _ in headers}
    if parts.username or parts.password:
        if b"authorization" in names:
            cause = "--post has a login, and --post-header has an Authorization too"
            raise BadUsage(cause, "Leave one of them out.")
        login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        headers.append((b"Authorization", b"Basic " + b64encode(login)))
    if b"user-agent" not in names:
        headers.append((b"User-Agent", b"sacctl"))
    target = quote((parts.path or "/") + (f"?{parts.query}" if parts.query else ""), punctuation)
    name = f"{parts.scheme}://{bracketed}:{port}"
    return Service(host, port, parts.scheme == "https", name, target.encode(), headers)


def _split(url: str) -> tuple[SplitResult, str]:
    """Validate the URL, and return its parts and its host in ASCII."""
    example = "Write it like http://localhost:8080/events"
    if not url.lower().startswith(("http://", "https://")):
        raise BadUsage("--post must start with http:// or https://", example)
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna").decode()
        is_valid = re.fullmatch(r"[\w.:-]+", host) and parts.port != 0
    except ValueError:
        is_valid = False
    # An @ after the host shows a password with a / or ? in it, whose start would pass for the host.
    if not is_valid or re.search(r"[\x00-\x20\x7f#]", url) or "@" in parts.path + parts.query:
        advice = "Percent-encode a space, # or @ in its path, and also / ? [ ] % in a password."
        raise BadUsage("--post is not a valid URL", example, advice)
    return parts, host


def _header(line: str) -> tuple[bytes, bytes]:
    found = _HEADER.fullmatch(line)
    if not found:
        cause = "a --post-header is not one line with a name, a colon and a value"
        raise BadUsage(cause, "Write it like --post-header 'Authorization: Bearer TOKEN'")
    name, value = found[1], found[2].strip(" \t")
    if _RESERVED.fullmatch(name.lower()):
        raise BadUsage(f"--post-header cannot set {name}, which is up to sacctl", "Leave it out.")
    if not value:
        cause = f"the --post-header {name} has no value"
        raise BadUsage(cause, "If the value is in a shell variable, check that it is set.")
    return name.encode(), value.encode()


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
    """Return an id for these messages that stays the same if they move to `QUEUE.held`."""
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
