"""Read an application's own JSON logs into a history."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from fnmatch import fnmatchcase
from itertools import chain, islice
from typing import Any

from sacctl.base.errors import BadUsage
from sacctl.host.textfiles import each_once, read_lines
from sacctl.rabbit.fields import field_of
from sacctl.verify.collected_logs import LARGEST, CollectedLog, Item, Layers, settle_order
from sacctl.verify.history import UNNUMBERED, Entry, History, whole_number
from sacctl.verify.line_kinds import LineKinds, usual_labels

_Message = tuple[int, str | None]
_QUOTES = r"""(?:\\*["'])"""
_MOST_SUSPECTS = 100_000
_LATEST_TIME = 1e11
"""In seconds, the year 5138. A larger number is in a smaller unit."""
_SAMPLE = 200
"""How many items are read ahead to learn how deeply a file's records are nested."""


@dataclass(frozen=True)
class Fields:
    seq: str
    time: str
    key: Sequence[str] = ()
    """One field, or several whose values together are the key."""
    consumer: str | None = None
    """If None, the consumer is the pod or service in a line's prefix, or else the file."""
    where: dict[str, list[str]] = field(default_factory=dict)
    """A line counts if each of these fields matches one of its patterns."""


def read_application_history(paths: list[str], fields: Fields) -> History:
    reader = _Reader(fields)
    for path in each_once(paths):
        reader.read(path)
    return reader.finish()


class _Reader:
    def __init__(self, fields: Fields) -> None:
        self._fields, self._history = fields, History()
        self._history.shows_holding = False
        self._has_zone: bool | None = None
        self._has_number = False
        self._names: dict[tuple[str, str], str] = {}
        # Broken lines are searched only for the first key field. Where there are several, that
        # matches no record, so a broken line is never excused by a record of another key.
        first_key = next(iter(fields.key), None)
        self._undecoded = _UndecodedLines(self._history, fields.seq, first_key, fields.time)
        named = {fields.seq, fields.time, fields.consumer or "", *fields.key, *fields.where}
        self._kinds = LineKinds(named, bool(fields.where))

    def read(self, path: str) -> None:
        fields, where = self._fields, self._fields.where.items()
        log = CollectedLog(path, lambda each: field_of(each, fields.seq), self._stands_alone)
        names_consumers = True
        lines = read_lines(path, after_hole=True, longest=LARGEST)
        for item in self._without_quotations(log.items(lines)):
            if item.record is None:
                self._history.skipped_lines += item.is_skipped
                self._undecoded.note(path, item)
                continue
            self._has_number = True
            self._history.doubt = self._history.doubt or item.doubt
            self._undecoded.note_record(path, item)
            layers = (item.record, *item.around, {"text": item.before})
            if not where or all(_matches(_look_up(layers, n), wanted) for n, wanted in where):
                self._add(path, item, layers)
                names_consumers &= bool(fields.consumer or item.source)
            else:
                self._history.skipped_lines += 1
        settle_order(self._history, path, log.is_array, names_consumers)

    def finish(self) -> History:
        self._undecoded.check()
        if not self._has_number:
            self._history.doubt = f"no JSON object in these logs has the field '{self._fields.seq}'"
        elif not self._history.tracks:
            self._history.doubt = "--where leaves no line"
        return self._history

    def _stands_alone(self, record: dict[str, Any]) -> bool:
        is_numbered = whole_number(field_of(record, self._fields.seq)) is not None
        return is_numbered and field_of(record, self._fields.time) is not None

    def _without_quotations(self, items: Iterator[Item]) -> Iterator[Item]:
        """Skip what is nested deeper than the application's own lines, as it is a quoted body."""
        sample = list(islice(items, _SAMPLE))
        depth = min((len(item.around) for item in sample if item.record), default=None)
        for item in chain(sample, items):
            if item.record and (depth is None or len(item.around) < depth):
                depth = len(item.around)
            is_deeper = depth is not None and len(item.around) > depth
            if not is_deeper or (item.record and self._stands_alone(item.record)):
                yield item
            elif item.record:
                yield Item(is_skipped=True)

    def _identity(self, record: dict[str, Any]) -> tuple[int | None, str | None]:
        seq = whole_number(field_of(record, self._fields.seq))
        values = [field_of(record, name) for name in self._fields.key]
        if not values or None in values:
            return seq, None
        if len(values) == 1:
            return seq, _text(values[0])
        parts = [_text(value) for value in values]
        return seq, json.dumps(parts, ensure_ascii=False, separators=(",", ":"))

    def _add(self, path: str, item: Item, layers: Layers) -> None:
        fields, history, where = self._fields, self._history, f"{path}:{item.line}"
        moment, zoned = _time(_look_up(layers, fields.time), where, fields.time)
        if self._has_zone not in (None, zoned):
            cause = f"{where}: some times have a zone and some have none"
            raise BadUsage(cause, "They cannot be put in order. Log them all with a zone.")
        self._has_zone = zoned
        consumer = _look_up(layers, fields.consumer) if fields.consumer else self._name(path, item)
        seq, key = self._identity(layers[0])
        # Such a log does not show a restart, so a step back may always be a redelivery.
        entry = Entry("", _text(consumer), moment, moment, redelivered=True)
        if seq is not None and consumer is not None and (key is not None or not fields.key):
            entry.seq, entry.sequence = seq, ("", None, key)
            own = layers[:-1]  # A record with no time may be only a part of the application's line.
            if field_of(layers[0], fields.time) is not None:
                own = (layers[0], *map(usual_labels, filter(None, item.around)))
            message = path, entry.consumer, key, seq
            history.doubt = history.doubt or self._kinds.doubt(message, where, own, item.before)
        history.add(path, item.line, entry)

    def _name(self, path: str, item: Item) -> str:
        """The shortest name that no other consumer has."""
        if (source := item.source) is None:
            return path
        if (path, source) not in self._names:
            names = source.partition("/")[0], source, f"{source} in {path}"
            self._names[path, source] = next(n for n in names if n not in self._names.values())
        return self._names[path, source]


class _UndecodedLines:
    """Refuses a log in which text that could not be decoded may be a message's only record.

    Such text is accepted if an intact record has the same message, as after a redelivery. It is
    also accepted if it is cut off and is its consumer's last line, as after a kill.
    """

    def __init__(self, history: History, seq: str, key: str | None, time: str) -> None:
        self._history, self._field = history, seq
        self._seq = _value_of(seq, r"-?\d{1,19}(?![\d.])")
        self._key = _value_of(key, r"""[^"'\\,}]+(?=["'\\,}])""") if key else None
        self._logfmt = re.compile(rf"(?=.*{_pair(time)})(?=.*{_pair(seq)}(-?\d{{1,19}})(?!\S))")
        """logfmt must have the time too: a number alone may be the application's own version."""
        self._suspects: dict[_Message, str] = {}
        self._last_cut: dict[tuple[str, str | None], tuple[_Message, str]] = {}

    def note(self, path: str, item: Item) -> None:
        text, where = item.undecoded.strip(), f"{path}:{item.line}"
        has_json = '{"' in text
        is_cut = has_json and (text.count("{") > text.count("}") or text.count('"') % 2 == 1)
        if not (seq := self._seq.search(text) or self._logfmt.match(text)):
            if is_cut and text.startswith('{"'):
                self._doubt_loss(where)
            return
        if text.startswith('{"') and not is_cut:
            raise BadUsage(f"{where} is not valid JSON", "Mend that line.")
        key = self._key.search(text) if self._key else None
        message = int(seq[1]), key[1].strip() if key else None
        self.note_record(path, item)
        if is_cut:
            self._history.cut_lines += 1
            self._last_cut[path, item.source] = message, where
        else:
            self._suspect(message, where)

    def note_record(self, path: str, item: Item) -> None:
        if cut := self._last_cut.pop((path, item.source), None):
            self._suspect(*cut)

    def check(self) -> None:
        names, last_cuts = list(self._history.sequences), dict(self._last_cut.values())
        for unmatched in filter(None, (self._suspects, last_cuts)):
            for track in self._history.tracks:
                for index, seq in zip(track.sequence, track.seq, strict=True):
                    if index != UNNUMBERED:
                        unmatched.pop((seq, names[index][2]), None)
                        unmatched.pop((seq, None), None)
        if self._suspects:
            raise self._refusal()
        for where in last_cuts.values():
            self._doubt_loss(where)

    def _doubt_loss(self, where: str) -> None:
        self._history.doubt_of_loss = f"{where} is cut off, and may be what is missing"

    def _suspect(self, message: _Message, where: str) -> None:
        self._suspects.setdefault(message, where)
        if len(self._suspects) > _MOST_SUSPECTS:
            raise self._refusal()

    def _refusal(self) -> BadUsage:
        where = next(iter(self._suspects.values()))
        return BadUsage(
            f"{where} has the field '{self._field}', but is cut off, split up or not JSON",
            "Export the log as JSON, with whole lines. If that line is no record, take it out.",
        )


def _pair(field: str) -> str:
    return rf"(?<!\S){re.escape(field)}="


def _value_of(field: str, value: str) -> re.Pattern[str]:
    """Finds a field in JSON that may be broken or quoted, also as CSV or Python would."""
    name = re.escape(field.rpartition(".")[2])
    return re.compile(rf"""["'.]{name}{_QUOTES}{{1,2}} ?: ?{_QUOTES}{{0,2}}({value})""")


def _look_up(layers: Layers, name: str) -> Any:
    for layer in layers:
        if (value := field_of(layer, name)) is not None:
            return value
    return None


def _matches(value: Any, patterns: list[str]) -> bool:
    text = value if isinstance(value, str) else json.dumps(value)
    return text in patterns or (value is not None and any(fnmatchcase(text, p) for p in patterns))


def _text(value: Any) -> str:
    text = str(value)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _time(value: Any, where: str, name: str) -> tuple[float, bool]:
    """Unix seconds, and whether the value is absolute, rather than read in the local zone."""
    if isinstance(value, str) and re.fullmatch(r"[0-9]{9,19}(\.[0-9]+)?", value):
        value = float(value)
    if type(value) in (int, float) and 0 <= value < _LATEST_TIME * 1e9:
        while value >= _LATEST_TIME:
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
