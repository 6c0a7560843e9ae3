"""Read an application's own JSON logs into a history."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec

from sacctl.core.errors import BadUsage
from sacctl.core.history import Entry, History, whole_number
from sacctl.core.messages import field_of
from sacctl.host.textfiles import each_once, read_lines

_LATEST = 1e11
"""In seconds, the year 5138. A larger number is in a smaller unit."""


@dataclass(frozen=True)
class Fields:
    seq: str
    time: str
    key: str | None = None
    consumer: str | None = None
    """Without it, each file is one consumer."""


def read_application_history(paths: list[str], fields: Fields) -> History:
    history, has_zone = History(), None
    for path in each_once(paths):
        for number, line in read_lines(path, after_hole=True):
            document = _document(line)
            if (seq := field_of(document, fields.seq)) is None:
                history.skipped_lines += 1  # A log has more to say than what it handled.
                continue
            moment, zoned = _time(field_of(document, fields.time), f"{path}:{number}", fields.time)
            if has_zone not in (None, zoned):
                cause = f"{path}:{number}: some times have a zone and some have none"
                raise BadUsage(cause, "They cannot be put in order. Log them all with a zone.")
            has_zone = zoned
            history.add(path, number, _entry(document, path, moment, whole_number(seq), fields))
    return history


def _document(line: bytes) -> Any:
    """After whatever a log collector has put in front."""
    try:
        return msgspec.json.decode(line[line.index(b"{") :].decode(errors="replace"))
    except (ValueError, RecursionError):
        return None


def _entry(document: Any, path: str, moment: float, seq: int | None, fields: Fields) -> Entry:
    consumer = field_of(document, fields.consumer) if fields.consumer else path
    key = field_of(document, fields.key) if fields.key else None
    # Such a log does not show a restart, so a step back may always be a redelivery.
    entry = Entry("", str(consumer), moment, moment, redelivered=True)
    if seq is not None and consumer is not None and (key is not None or not fields.key):
        entry.seq, entry.sequence = seq, ("", None, None if key is None else str(key))
    return entry


def _time(value: Any, where: str, name: str) -> tuple[float, bool]:
    """Unix seconds, and whether they do not rest on this machine's zone."""
    if isinstance(value, str) and re.fullmatch(r"[0-9]{9,19}(\.[0-9]+)?", value):
        value = float(value)
    if type(value) in (int, float) and 0 <= value < _LATEST * 1e9:
        while value >= _LATEST:
            value /= 1000
        return float(value), True
    try:
        parsed = datetime.fromisoformat(value)
        return parsed.timestamp(), parsed.tzinfo is not None
    except (TypeError, ValueError, OverflowError):
        problem = "is missing" if value is None else "is not a time"
        raise BadUsage(
            f"{where}: the field '{name}' {problem}",
            "Give --time a field with Unix seconds, milliseconds or ISO 8601.",
        ) from None
