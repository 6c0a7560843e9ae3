"""What `peek` and `park` print: a message, and the commands that the user may want next."""

import json
import time
from collections.abc import Iterator
from typing import Any

import msgspec

from sacctl.base.text import counted, shorten
from sacctl.messages.park import doubt_about
from sacctl.messages.safety import knows_returns
from sacctl.messages.visit import Visit
from sacctl.rabbit.fields import Unreadable, unpacked
from sacctl.rabbit.findings import command
from sacctl.rabbit.messages import Delivery, first_death
from sacctl.rabbit.origins import FAILED, origin_of
from sacctl.rabbit.queues import HELD_SUFFIX, PARKED_SUFFIX
from sacctl.rabbit.records import Recorder
from sacctl.rabbit.returns import times_returned
from sacctl.status.logic.observation import Observation
from sacctl.status.logic.progress import ADD_HOLD, could_hold

_MOST_LINES, _MOST_BYTES = 200, 512
_REASONS = {
    FAILED: "its consumer's framework gave up on it",
    "rejected": "a consumer rejected it",
    "expired": "it expired",
    "maxlen": "the queue was over its length limit",
    "delivery_limit": "it was returned more often than the delivery limit allows",
}


def record_of(seen: Observation, message: Delivery, verb: str) -> dict[str, Any]:
    """A worker's record, with the message's identity, and its first death if it has had one."""
    recorder = Recorder(seen.status.name, seen.status.group, f"sacctl {verb}", None)
    record = msgspec.to_builtins(recorder.record(message, time.time(), None, None))
    if death := first_death(message.headers):
        record["death"] = {key: getattr(death, key) for key in ("queue", "reason", "routing_key")}
    return {**record, "identity": message.identity}


def message_lines(message: Delivery, held: int | None = None) -> Iterator[str]:
    """For a key's first held message, `held` is the number of that key's held messages."""
    if held is not None:
        key = shorten(message.key or "")
        yield f"The key '{key}' has {counted(held, 'held message')}. This is the first:"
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
        for start in range(0, min(len(body), _MOST_BYTES), 16):
            part = body[start : start + 16]
            shown = "".join(chr(byte) if 32 <= byte < 127 else "." for byte in part)
            yield f"{start:08x}  {part.hex(' '):47}  {shown}"
        if len(body) > _MOST_BYTES:
            yield "... --json has all of it"
        return
    lines = _pretty(text).split("\n")
    yield from (line[:2000] for line in lines[:_MOST_LINES])
    if len(lines) > _MOST_LINES or any(len(line) > 2000 for line in lines):
        yield "... --json has all of it"


def _pretty(text: str) -> str:
    """Indent JSON without parsing it, so that numbers and repeated keys stay as they were sent."""
    try:
        return msgspec.json.format(text)
    except (ValueError, RecursionError):
        return text


def next_steps(visit: Visit, messages: list[Delivery]) -> Iterator[str]:
    queue = visit.observation.evidence.queue
    if queue.is_for_parked and queue.is_sac:
        yield "To send the parked messages back:"
        yield f"  {command('replay', queue, name=queue.name.removesuffix(PARKED_SUFFIX))}"
        return
    if visit.is_plain or not visit.has_consumers:
        yield from _replaying(visit, messages)
    if queue.is_sac:
        yield from _parking(visit, messages[0])


def _replaying(visit: Visit, messages: list[Delivery]) -> Iterator[str]:
    queue = visit.observation.evidence.queue
    origins = [_likely_queue(each) for each in messages]
    for origin in dict.fromkeys(filter(None, origins)):
        if origin != queue.name:
            yield f"To send back those that died on '{origin}':"
            yield f"  {command('replay', queue, '--from', queue.name, name=origin)}"
    if visit.is_plain and not any(origins):
        yield "No header names the queue that they came from. To see which would go to a queue:"
        yield f"  {command('replay', queue, '--from', queue.name, '--dry-run', name='QUEUE')}"


def _likely_queue(message: Delivery) -> str | None:
    """Guess where the message came from, for a suggested command. `replay` checks for itself."""
    if (origin := origin_of(message)) is None or origin.is_wrapped:
        return None
    queue = origin.rejected_before.queue if origin.rejected_before else origin.queue
    return queue and queue.removesuffix(HELD_SUFFIX).removesuffix(PARKED_SUFFIX)


def _parking(visit: Visit, head: Delivery) -> Iterator[str]:
    evidence, words = visit.observation.evidence, [f"--id={head.identity}"]
    if visit.force:
        words.append("--force")
    is_counted = knows_returns(visit.observation) or evidence.statistics.returned is not None
    if visit.prefetch and not is_counted:  # `park` may find no consumer to copy it from.
        words += "--prefetch", str(visit.prefetch)
    active = visit.observation.status.active
    if active and could_hold(evidence, active):
        yield "Parking lets the key's later messages pass this one."
        yield f"If they depend on it, {ADD_HOLD}."
    if doubt := doubt_about(visit):
        yield f"Make sure that the head is at fault, as {doubt}."
    elif not visit.has_consumers:
        yield "Nobody consumes now, so check in a consumer's log that the head is at fault."
    yield f"To park the head, {head.label}, and no other:"
    yield f"  {command('park', evidence.queue, *words)}"
