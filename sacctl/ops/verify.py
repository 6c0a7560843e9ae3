"""Read consumers' logs into a history."""

from typing import Annotated, Any

import msgspec

from sacctl.core.errors import BadUsage
from sacctl.core.fields import key_of, look_up
from sacctl.core.history import Entry, History, whole_number
from sacctl.core.messages import COUNT
from sacctl.core.queues import PARKED_SUFFIX
from sacctl.core.records import VERSION
from sacctl.host.textfiles import each_once, read_lines

_RECORD_START = b'{"v":'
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
    rewritten: bool = False


class _Event(msgspec.Struct):
    v: int
    time: _UnixTime
    event: str
    queue: str
    consumer: str
    turn: str | None = None
    cause: str | None = None


_DECODER, _EVENTS = msgspec.json.Decoder(_Logged), msgspec.json.Decoder(_Event)


def read_history(paths: list[str], seq_field: str | None, key_field: str | None) -> History:
    history = History()
    for path in each_once(paths):
        for number, line in read_lines(path, after_hole=True):
            if record := _parse(line, history, path, number):
                history.add(path, number, _entry(record, seq_field, key_field))
    return history


def _parse(line: bytes, history: History, path: str, number: int) -> _Logged | None:
    try:
        record = _DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        line = line.strip(b"\0 \t")
        if _take_event(line, history):
            return None
        # A kill may have cut the line off, and a restarted worker may have appended to it.
        appended = line[max(0, line.rfind(_RECORD_START + b'%d,"queue"' % VERSION)) :]
        is_continued = appended != line and _is_json(appended)
        is_cut = is_continued or "truncated" in str(error) or not line.endswith(b"}")
        if not (is_cut and _RECORD_START.startswith(line[: len(_RECORD_START)])):
            raise BadUsage(
                f"{path}:{number} is not a sacctl record: {error}",
                "Give the files that `sacctl consume` wrote, as it wrote them.",
                "For an application's own JSON logs, name their fields with --seq and --time.",
            ) from None
        history.cut_lines += 1
        return _parse(appended, history, path, number) if is_continued else None
    if record.v != VERSION:
        cause = f"{path}:{number} is in record format {record.v}, and this sacctl reads {VERSION}"
        raise BadUsage(cause, "Upgrade sacctl.")
    return record


def _take_event(line: bytes, history: History) -> bool:
    try:
        told = _EVENTS.decode(line)
    except (ValueError, RecursionError):
        return False
    if told.turn is not None:
        history.note_event(told.event, told.queue, told.consumer, told.turn, told.time, told.cause)
    return True


def _is_json(line: bytes) -> bool:
    try:
        msgspec.json.decode(line)
    except (ValueError, RecursionError):
        return False
    return True


def _entry(record: _Logged, seq_field: str | None, key_field: str | None) -> Entry:
    entry = Entry(record.queue, record.consumer, record.started, record.finished)
    entry.turn, entry.redelivered = record.turn, record.redelivered
    entry.parked, entry.interrupted = record.outcome == "parked", record.outcome == "interrupted"
    entry.rewritten = record.rewritten
    if record.queue.endswith(PARKED_SUFFIX):
        entry.set_aside = True
        return entry
    seq = whole_number(look_up(record, seq_field) if seq_field else record.seq)
    key = key_of(record, key_field) if key_field else record.key
    if seq is None or (key_field and key is None):
        return entry
    entry.seq = seq
    entry.sequence = record.group or record.queue, record.run, None if key is None else str(key)
    if record.run is not None and seq == record.seq and key == record.key:
        entry.total, entry.run_count = (
            whole_number(record.total),
            whole_number(record.headers.get(COUNT)),
        )
    return entry
