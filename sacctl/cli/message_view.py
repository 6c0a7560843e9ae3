"""One message, drawn for people. Nothing in it can act on the terminal."""

import json
from collections.abc import Iterator

from sacctl.base.text import counted
from sacctl.rabbit.fields import Unreadable, unpacked
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.origins import FAILED, origin_of
from sacctl.rabbit.returns import times_returned

MOST_LINES, MOST_BYTES = 200, 512
_REASONS = {
    FAILED: "its consumer's framework gave up on it",
    "rejected": "a consumer rejected it",
    "expired": "it expired",
    "maxlen": "the queue was over its length limit",
    "delivery_limit": "it was returned more often than the delivery limit allows",
}


def message_lines(message: Delivery) -> Iterator[str]:
    times = times_returned(message)
    returned = "returned before" if message.redelivered else "never returned"
    returned = returned if times is None else f"returned {counted(times, 'time')}"
    yield f"{message.label}: {counted(len(message.body), 'byte')}, {returned}"
    if (origin := origin_of(message)) and origin.queue:
        yield f"  died on '{origin.queue}': {_REASONS.get(origin.reason or '', origin.reason)}"
    yield f"  exchange: {message.exchange or '(default)'}"
    yield f"  routing key: {message.routing_key}"
    for name, value in message.properties.items():
        yield f"  {name}: {value}"
    for name, value in message.headers.items():
        yield f"  header {name}: {json.dumps(value, ensure_ascii=False)}"
    body, encoding = message.body, message.properties.get("content_encoding")
    try:
        body = unpacked(body, encoding if isinstance(encoding, str) else None)
    except Unreadable as problem:
        yield f"  The body {problem}, so it is shown as it is."
    if body != message.body:
        yield f"  The body is compressed, and is shown unpacked: {counted(len(body), 'byte')}."
    yield ""
    yield from _body_lines(body)


def _body_lines(body: bytes) -> Iterator[str]:
    try:
        text = body.decode()
    except UnicodeDecodeError:
        for start in range(0, min(len(body), MOST_BYTES), 16):
            part = body[start : start + 16]
            shown = "".join(chr(byte) if 32 <= byte < 127 else "." for byte in part)
            yield f"{start:08x}  {part.hex(' '):47}  {shown}"
        if len(body) > MOST_BYTES:
            yield "... --json has all of it"
        return
    lines = _pretty(text).split("\n")
    yield from (line[:2000] for line in lines[:MOST_LINES])
    if len(lines) > MOST_LINES or any(len(line) > 2000 for line in lines):
        yield "... --json has all of it"


def _pretty(text: str) -> str:
    """Indent JSON without parsing it, so that numbers and repeated keys stay as they were sent."""
    import msgspec

    try:
        return msgspec.json.format(text)
    except (ValueError, RecursionError):
        return text
