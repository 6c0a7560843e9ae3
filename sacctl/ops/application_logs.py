"""Read an application's own JSON logs into a history."""

import json
import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sacctl.core.errors import BadUsage
from sacctl.core.fields import field_of
from sacctl.core.history import Entry, History, whole_number
from sacctl.host.textfiles import each_once, read_lines

_DECODER, _MOST_BRACES = json.JSONDecoder(), 50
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
        last, rises, falls = None, 0, 0
        for number, line in read_lines(path, after_hole=True):
            document = _document(line, fields)
            if (seq := field_of(document, fields.seq)) is None:
                if document is None and _looks_like_record(line, fields):
                    raise BadUsage(f"{path}:{number} is not valid JSON", "Mend that line.")
                history.skipped_lines += 1  # A log has more to say than what it handled.
                continue
            moment, zoned = _time(field_of(document, fields.time), f"{path}:{number}", fields.time)
            if has_zone not in (None, zoned):
                cause = f"{path}:{number}: some times have a zone and some have none"
                raise BadUsage(cause, "They cannot be put in order. Log them all with a zone.")
            if last is not None:
                rises, falls = rises + (moment > last), falls + (moment < last)
            has_zone, last = zoned, moment
            history.add(path, number, _entry(document, path, moment, whole_number(seq), fields))
        if falls > 1 and not rises:
            raise BadUsage(f"{path} has its newest line first", "Turn it round with `tac`.")
    return history


def _document(line: bytes, fields: Fields) -> Any:
    """The object with the number, among whatever a collector or a cut line has put around it."""
    text, start = line.decode(errors="replace"), 0
    for _ in range(_MOST_BRACES):
        if (start := text.find("{", start)) < 0:
            break
        try:
            document, start = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError):
            start += 1
        else:
            if field_of(document, fields.seq) is not None:
                return document
    return None


def _looks_like_record(line: bytes, fields: Fields) -> bool:
    """Skipping it could hide a message. A line that a kill cut off does not end like this."""
    names = (f'"{name.rpartition(".")[2]}"'.encode() for name in (fields.seq, fields.time))
    is_whole = line.startswith(b"{") and line.rstrip(b", ").endswith(b"}")
    if not (is_whole and line.count(b"{") == line.count(b"}") and all(n in line for n in names)):
        return False
    try:
        _DECODER.raw_decode(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return True
    return False


def _text(value: Any) -> str:
    return str(value).encode(errors="backslashreplace").decode()


def _entry(document: Any, path: str, moment: float, seq: int | None, fields: Fields) -> Entry:
    consumer = field_of(document, fields.consumer) if fields.consumer else path
    key = field_of(document, fields.key) if fields.key else None
    # Such a log does not show a restart, so a step back may always be a redelivery.
    entry = Entry("", _text(consumer), moment, moment, redelivered=True)
    if seq is not None and consumer is not None and (key is not None or not fields.key):
        entry.seq, entry.sequence = seq, ("", None, None if key is None else _text(key))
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
