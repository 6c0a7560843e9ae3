"""Read consumers' logs into a history."""

import json
import re
from base64 import b64decode
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Annotated, Any, NamedTuple

import msgspec

from sacctl.base.errors import BadUsage
from sacctl.host.textfiles import each_once, read_lines
from sacctl.rabbit.fields import HasFields, key_of, look_up
from sacctl.rabbit.messages import COUNT
from sacctl.rabbit.queues import PARKED_SUFFIX
from sacctl.rabbit.records import VERSION
from sacctl.verify.collected_logs import CollectedLog, settle_order
from sacctl.verify.history import Entry, History, whole_number

_RECORD_START = b'{"v":'
_NEXT_RECORD = re.compile(rb'(?=\{"v": ?\d+, ?"(?:queue|time)")')
_OF_A_RECORD = re.compile(r"""started\\*["']+ ?: ?\d{9}""")
_UnixTime = Annotated[float, msgspec.Meta(ge=0, le=2**37)]


class _Logged(msgspec.Struct, gc=False):
    """The part of a record that is judged."""

    v: int
    queue: str
    consumer: str
    started: _UnixTime
    finished: _UnixTime
    outcome: str = "done"
    redelivered: bool = False
    routing_key: str = ""
    headers: dict[str, Any] = {}
    properties: dict[str, Any] = {}
    turn: str | None = None
    group: str | None = None
    run: str | None = None
    seq: int | None = None
    total: int | None = None
    key: str | int | None = None
    body: str | None = None
    body_base64: str | None = None
    held: bool = False
    rewritten: bool = False


class _BinaryMessage(NamedTuple):
    headers: dict[str, Any]
    body: bytes
    routing_key: str
    properties: dict[str, Any]


class _Event(msgspec.Struct):
    v: int
    time: _UnixTime
    event: str
    queue: str
    consumer: str
    turn: str | None = None
    cause: str | None = None


_DECODER, _EVENTS = msgspec.json.Decoder(_Logged), msgspec.json.Decoder(_Event)


def read_history(paths: list[str], seq_field: str | None, key_fields: Sequence[str]) -> History:
    """The values of the `key_fields` together are a message's key."""
    history = History()
    has_fields = bool(seq_field or key_fields)
    for path in each_once(paths):
        lines = read_lines(path, after_hole=True)
        first = list(islice(lines, 1))
        is_as_written = all(_starts_like_record(line) and line != b"{" for _, line in first)
        read = _read_as_written if is_as_written else _read_collected
        for number, record in read(chain(first, lines), history, path):
            history.add(path, number, entry := _entry(record, seq_field, key_fields))
            if (
                has_fields
                and entry.parked
                and not (entry.sequence or record.body or record.body_base64)
            ):
                why = "is of a parked message, has no body to number it, and may be what is missing"
                history.doubt_of_loss = f"{path}:{number} {why}"
        if not is_as_written:
            settle_order(history, path, is_array=first[0][1][:1] == b"[", names_consumers=True)
    return history


def _starts_like_record(line: bytes) -> bool:
    return _RECORD_START.startswith(line[: len(_RECORD_START)])


def _read_as_written(
    lines: Iterable[tuple[int, bytes]], history: History, path: str
) -> Iterator[tuple[int, _Logged]]:
    for number, line in lines:
        told = _decode(line, path, number)
        parts = [(line, told)]
        if isinstance(told, Exception):
            # A kill may have cut the line off, and a restarted worker may have appended to it.
            pieces = filter(None, _NEXT_RECORD.split(line.strip(b"\0 \t")))
            parts = [(each, _decode(each.rstrip(b", "), path, number)) for each in pieces]
        for index, (part, told) in enumerate(parts, 1):
            if isinstance(told, _Logged):
                yield number, told
            elif isinstance(told, _Event):
                _note(told, history)
            elif _starts_like_record(part) and (
                "truncated" in str(told)
                or (not _is_json(part) if index < len(parts) else not part.endswith(b"}"))
            ):
                history.cut_lines += 1
            else:
                raise _no_record(path, number, told)


def _read_collected(
    lines: Iterable[tuple[int, bytes]], history: History, path: str
) -> Iterator[tuple[int, _Logged]]:
    """A collector mixes the records with whatever else the worker and its handler print."""
    events, has_record, first_other = [], False, None
    for item in CollectedLog(path, _time_of_ours, lambda _: True).items(lines):
        if item.record:
            told = _decode(json.dumps(item.record).encode(), path, item.line)
            if isinstance(told, Exception):
                raise _no_record(path, item.line, told)
            if isinstance(told, _Event):
                events.append(told)
            else:
                yield item.line, told
            has_record, history.doubt = True, history.doubt or item.doubt
        elif (text := item.undecoded.strip()).startswith('{"v":') and not text.endswith("}"):
            history.cut_lines += 1
            history.doubt_of_loss = f"{path}:{item.line} is cut off, and may be what is missing"
        elif _OF_A_RECORD.search(text):
            raise _no_record(path, item.line, "it is split, damaged or not JSON")
        else:
            history.skipped_lines += item.is_skipped
            first_other = first_other or item.line
    if first_other and not has_record:
        raise _no_record(path, first_other, "nor is any other line of that file")
    for event in sorted(events, key=lambda event: event.time):
        _note(event, history)


def _time_of_ours(document: dict[str, Any]) -> Any:
    is_ours = {"v", "queue", "consumer"} <= document.keys()
    return document.get("started", document.get("time", "")) if is_ours else None


def _decode(line: bytes, path: str, number: int) -> _Logged | _Event | Exception:
    try:
        record = _DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        try:
            return _EVENTS.decode(line)
        except (ValueError, RecursionError):
            return error
    if record.v != VERSION:
        cause = f"{path}:{number} is in record format {record.v}, and this sacctl reads {VERSION}"
        raise BadUsage(cause, "Upgrade sacctl.")
    return record


def _no_record(path: str, number: int, why: object) -> BadUsage:
    return BadUsage(
        f"{path}:{number} is not a sacctl record: {why}",
        "Give the files that `sacctl consume` wrote, as it wrote them.",
        "For an application's own JSON logs, name their fields with --seq and --time.",
    )


def _note(told: _Event, history: History) -> None:
    if told.turn is not None:
        history.note_event(told.event, told.queue, told.consumer, told.turn, told.time, told.cause)


def _is_json(line: bytes) -> bool:
    try:
        msgspec.json.decode(line)
    except (ValueError, RecursionError):
        return False
    return True


def _message_in(record: _Logged) -> HasFields:
    """The message as the worker saw it, with a base64 body decoded."""
    if record.body_base64 is not None:
        with suppress(ValueError):  # A damaged body has no fields, so the verdict is unknown.
            body = b64decode(record.body_base64, validate=True)
            return _BinaryMessage(record.headers, body, record.routing_key, record.properties)
    return record


def _entry(record: _Logged, seq_field: str | None, key_fields: Sequence[str]) -> Entry:
    entry = Entry(record.queue, record.consumer, record.started, record.finished)
    entry.turn, entry.redelivered = record.turn, record.redelivered
    entry.parked, entry.interrupted = record.outcome == "parked", record.outcome == "interrupted"
    entry.held, entry.rewritten = record.held, record.rewritten
    if record.queue.endswith(PARKED_SUFFIX):
        entry.set_aside = True
        return entry
    message = _message_in(record) if seq_field or key_fields else record
    seq = whole_number(look_up(message, seq_field) if seq_field else record.seq)
    key = key_of(message, *key_fields) if key_fields else record.key
    if seq is None or (key_fields and key is None):
        return entry
    entry.seq = seq
    entry.sequence = record.group or record.queue, record.run, None if key is None else str(key)
    if record.run is not None and seq == record.seq and key == record.key:
        entry.total = whole_number(record.total)
        entry.run_count = whole_number(record.headers.get(COUNT))
    return entry
