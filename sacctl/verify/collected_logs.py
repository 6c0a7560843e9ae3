"""Find JSON records in a log, whatever a collector has put around them, and settle their order.

First the collector's envelope, which names the source, is stripped from each line. Each source's
text is then searched for objects, and an object that is not a record is searched recursively. Text
that cannot be decoded is returned too, so that no record is silently skipped.
"""

import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import msgspec

from sacctl.base.errors import BadUsage
from sacctl.base.text import shorten
from sacctl.verify.history import History, OtherOrder, Track
from sacctl.verify.line_kinds import SUCCESS, words_of

LARGEST = 64 * 2**20
"""The most bytes in one line or one object. Decoded, it takes several times as much memory."""
Layers = tuple[dict[str, Any], ...]

_DECODER = json.JSONDecoder()
_START = re.compile(r'\{\s*(?:"|\Z)|"\{\\"')
_ARRAY = re.compile(r'\s*\[\s*(?:\{\s*(?:"|$)|"\{|$)')
_COLOUR = r"(?:\x1b\[[0-9;]*m)?"
_ENVELOPE = re.compile(
    r"(?:\[pod/(?P<pod>[^\] ]+)\] "  # kubectl logs --prefix
    # docker compose logs. A plain word there may as well be the application's level or event.
    rf"|{_COLOUR}(?P<service>[A-Za-z]+[-_\d][\w.-]*) +\|{_COLOUR} {_COLOUR})?"
    r"(?:(?P<time>\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:\d\d)) "  # --timestamps
    r"(?:(?P<stream>stdout|stderr) (?P<tag>[PF])(?: |$))?)?"  # CRI, where P is a part of a line
)
_DOCKER_PART = 16_000
"""Docker splits a line after 16 KiB. Shorter text only lacks its line ending."""
_MOST_WORK = 2e9
"""A cap on failures times text length, since each failed decode costs the text's length."""
_PUNCTUATION = " \t\r\n,[]"
_COST_OR_NAME = re.compile(
    r"(took|elapsed|score|scanned|request.?id|\.name|_shards\.(total|successful|skipped))$", re.I
)
_TOTAL = re.compile(r"total|count|matched", re.IGNORECASE)


@dataclass(slots=True)
class Item:
    """A record, or a piece of the log that is not one."""

    record: dict[str, Any] | None = None
    undecoded: str = ""
    around: Layers = ()
    """The objects that enclose this item, innermost first, and last the envelope's fields."""
    before: str = ""
    """The text before it on its line."""
    is_skipped: bool = False
    """Whether this is a whole line or object that holds no record."""
    line: int = 0
    source: str | None = None
    """The pod and container, or the service."""
    doubt: str | None = None
    """Why the export that this came in may be only a part of the log."""


class _Line(NamedTuple):
    number: int
    text: str
    envelope: dict[str, Any]


@dataclass(slots=True)
class _Unsearched:
    lines: list[_Line] = field(default_factory=list)
    size: int = 0
    enough: int = 0
    """The size at which to search these lines again."""


class CollectedLog:
    def __init__(
        self,
        path: str,
        number_of: Callable[[dict[str, Any]], Any],
        stands_alone: Callable[[dict[str, Any]], bool],
    ) -> None:
        """An object is a record if `number_of` returns anything but None for it.

        A field of another object may be a mere detail, so it must also satisfy `stands_alone`.
        """
        self.is_array = False
        self._path, self._number_of, self._stands_alone = path, number_of, stands_alone
        self._line = 0
        self._lists: set[int] = set()
        """The ids of the lists that hold records, in the object that is being searched."""

    def items(self, lines: Iterable[tuple[int, bytes]]) -> Iterator[Item]:
        """Each source's items come in the file's order."""
        waiting: dict[str | None, _Unsearched] = defaultdict(_Unsearched)
        try:
            for source, line in self._unwrapped(self._whole_array(lines)):
                pending = waiting[source]
                pending.lines.append(line)
                pending.size += len(line.text) + 1
                if pending.size >= pending.enough:
                    yield from self._search_lines(source, pending, may_go_on=True)
            for source, pending in waiting.items():
                yield from self._search_lines(source, pending, may_go_on=False)
        except RecursionError:
            raise self._refusal("nests too deeply", "Mend that line.") from None

    def _refusal(self, problem: str, advice: str) -> BadUsage:
        return BadUsage(f"{self._path}:{self._line} {problem}", advice)

    def _check_size(self, size: int) -> None:
        if size > LARGEST:
            raise self._refusal(
                f"is part of a line or an object of over {LARGEST >> 20} MiB",
                "Put each record on a line of its own, as with `jq -c '.[]'`.",
            )

    def _whole_array(self, lines: Iterable[tuple[int, bytes]]) -> Iterator[tuple[int, str]]:
        is_closed, text = False, ""
        for index, (number, line) in enumerate(lines):
            self._line = number
            self._check_size(len(line))
            text = line.decode(errors="replace").rstrip("\r")
            if index == 0:
                self.is_array = bool(_ARRAY.match(text))
            if self.is_array and not text[:1].isspace():
                is_closed |= text.rstrip().endswith("]")
            yield number, text
        if self.is_array and not (is_closed or text.rstrip().endswith("]")):
            raise BadUsage(f"{self._path} ends before its JSON array does", "Download it again.")

    def _unwrapped(self, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[str | None, _Line]]:
        """Strip the envelopes, and rejoin the lines that the collector has split."""
        begun: dict[tuple[str | None, str], _Unsearched] = {}

        def joined(parts: _Unsearched) -> _Line:
            return parts.lines[0]._replace(text="".join(part.text for part in parts.lines))

        for number, wrapped in lines:
            source, text, envelope, is_part = self._open_envelope(wrapped)
            line, stream = _Line(number, text, envelope), (source, str(envelope.get("stream")))
            if is_part or stream in begun:
                parts = begun.setdefault(stream, _Unsearched())
                parts.lines.append(line)
                parts.size += len(text)
                self._check_size(parts.size)
                if is_part:
                    continue
                line = joined(begun.pop(stream))
            yield source, line
        for (source, _), parts in begun.items():
            yield source, joined(parts)

    def _open_envelope(self, line: str) -> tuple[str | None, str, dict[str, Any], bool]:
        """The source, the text, the envelope's fields, and whether the line goes on."""
        if line.startswith('{"log":'):
            with suppress(ValueError):
                entry = json.loads(line)
                is_docker = isinstance(entry["log"], str) and {"stream", "time"} <= entry.keys()
                if is_docker and self._number_of(entry) is None:
                    text = entry.pop("log")
                    is_long = len(text.encode(errors="replace")) >= _DOCKER_PART
                    return None, text.rstrip("\r\n"), entry, is_long and text[-1] != "\n"
        found = None if line.startswith("{") else _ENVELOPE.match(line)
        if not (found and found.end()):
            return None, line, {}, False
        envelope = {name: found[name] for name in ("time", "stream") if found[name]}
        return found["pod"] or found["service"], line[found.end() :], envelope, found["tag"] == "P"

    def _search_lines(
        self, source: str | None, pending: _Unsearched, may_go_on: bool
    ) -> Iterator[Item]:
        if not (lines := pending.lines):
            return
        text, starts = lines[0].text, [0]
        if len(lines) > 1:
            text = "\n".join([line.text for line in lines])
            starts += accumulate([len(line.text) + 1 for line in lines[:-1]])
        pending.lines, pending.size, pending.enough = [], 0, 0
        for offset, item in self._search_text(text, (), may_go_on):
            index = bisect_right(starts, offset) - 1
            line = lines[index]
            if item is None:
                rest = line._replace(text=line.text[offset - starts[index] :])
                pending.lines, pending.size = [rest, *lines[index + 1 :]], len(text) - offset
                self._check_size(pending.size)
                # Trying again at every line would take quadratic time.
                pending.enough = min(2 * pending.size, LARGEST + 1)
            else:
                item.line, item.source = line.number, source
                item.doubt = item.doubt and f"{self._path}:{line.number} {item.doubt}"
                item.around += (line.envelope,)
                yield item

    def _search_text(
        self, text: str, around: Layers, may_go_on: bool = False
    ) -> Iterator[tuple[int, Item | None]]:
        """Items with their offsets. None marks where an object begins that needs more lines."""
        position = done = broken_until = salvaged = failures = 0
        while found := _START.search(text, position):
            start = found.start()
            try:
                value, end = _decode(text, start)
            except (ValueError, RecursionError) as error:
                failed_at = getattr(error, "pos", start)
                if may_go_on and failed_at >= len(text):
                    start = max(done, text.rfind("\n", done, start) + 1)
                    yield from _undecoded(text, done, start, around)
                    yield start, None
                    return
                if (failures := failures + 1) * len(text) > _MOST_WORK:
                    raise self._refusal("is not valid JSON", "Mend that line.") from None
                if start >= broken_until:
                    salvaged = 0
                position, broken_until = start + 1, max(broken_until, failed_at)
                continue
            position, is_in_broken = end, start < broken_until
            items = self._search_value(value, around, is_in_broken and text[start - 1] != "\n")
            has_record = any(item.record for item in items)
            if is_in_broken and not has_record:
                continue
            # One record may have been appended to a line that a kill cut off. Two are a list.
            if is_in_broken and (salvaged := salvaged + 1) > 1:
                raise self._refusal("is in a list that is cut off or damaged", "Download it again.")
            doubt = self._doubt_of_export(value) if has_record and not around else None
            before = ""
            if start > done:
                yield from _undecoded(text, done, start, around)
                before = text[done:start].rpartition("\n")[2].strip(_PUNCTUATION)
            for item in items:
                item.before, item.doubt = item.before or before, item.doubt or doubt
                yield start, item
            if not (has_record or around):
                yield start, Item(is_skipped=True)
            done = end
        if done < len(text):
            yield from _undecoded(text, done, len(text), around)

    def _search_value(self, value: Any, around: Layers, is_field: bool = False) -> list[Item]:
        if isinstance(value, str):
            if "{" not in value and '":' not in value:
                return []
            return [item for _, item in self._search_text(value, around) if item]
        if isinstance(value, list):
            items = [item for each in value for item in self._search_value(each, around)]
            # Some collectors put the text of every field into a list of one.
            is_one_text = len(value) == 1 and isinstance(value[0], str)
            if not is_one_text and any(item.record for item in items):
                self._lists.add(id(value))
            return items
        if not isinstance(value, dict):
            return []
        if self._number_of(value) is not None and (not is_field or self._stands_alone(value)):
            return [Item(value, around=around)]
        if "__REALTIME_TIMESTAMP" in value:
            self._fix_journal_entry(value)
        items, numbers, around = [], set(), (value, *around)
        for child in sorted(value.values(), key=lambda child: not isinstance(child, str)):
            found = self._search_value(child, around, is_field=True)
            # Collectors often keep a line twice: as it was written, and parsed into fields.
            if len(found) == 1 and found[0].record and not isinstance(child, list):
                number = str(self._number_of(found[0].record)).removesuffix(".0")
                if number in numbers:
                    continue
                numbers.add(number)
            items += found
        return items

    def _doubt_of_export(self, export: Any) -> str | None:
        """Why an export may be incomplete. An unknown field beside its lines may mean paging."""
        lists, self._lists = self._lists, set()
        if not lists:
            # Splunk streams its rows one by one, with no list around them.
            if isinstance(export, dict) and export.get("preview") is True:
                return "is a 'preview' of a search. Export it again when the search has finished"
            return None
        fields = list(_fields(export, lists))
        length = sum(len(value) for _, value in fields if id(value) in lists)
        for name, value in fields:
            if id(value) not in lists and not _is_harmless(name, value, length):
                return (
                    f"may be only a part of the log, as '{name[1:]}' is "
                    f"{shorten(json.dumps(value), 40)}. Fetch all of it, and then take the lines "
                    f"out of every page with `jq -c '{_path_to_lines(export, lists) or '.'}'`"
                )
        return None

    def _fix_journal_entry(self, entry: dict[str, Any]) -> None:
        """journalctl writes null for a long message, and numbers for one with colours."""
        message = entry.get("MESSAGE", "")
        if message is None:
            raise self._refusal("lacks its long MESSAGE", "Run journalctl with --all.")
        if isinstance(message, list):
            with suppress(ValueError, TypeError):
                entry["MESSAGE"] = bytes(message).decode(errors="replace")


def _decode(text: str, start: int) -> tuple[Any, int]:
    """The value at `start`, and its end. Most texts are one object, which msgspec reads faster."""
    if start == 0 and text.endswith("}"):
        try:
            return msgspec.json.decode(text), len(text)
        except ValueError:
            pass
    return _DECODER.raw_decode(text, start)


def _fields(value: Any, lists: set[int], path: str = "") -> Iterator[tuple[str, Any]]:
    """Each plain value and each of `lists`, with its path."""
    if isinstance(value, dict):
        for name, child in value.items():
            yield from _fields(child, lists, f"{path}.{name}")
    elif isinstance(value, list) and id(value) not in lists:
        for child in value:
            yield from _fields(child, lists, path)
    else:
        yield path, value


def _is_harmless(name: str, value: Any, length: int) -> bool:
    if isinstance(value, bool):
        return value == any(map(SUCCESS.fullmatch, words_of(name)))
    if not value or _COST_OR_NAME.search(name):
        return True
    if isinstance(value, str):
        return value == "eq" or bool(SUCCESS.fullmatch(value))
    return bool(_TOTAL.search(name)) and value == length


def _path_to_lines(export: Any, lists: set[int]) -> str:
    for path, value in _fields(export, lists):
        if path and id(value) in lists:
            return f"{path}[]{_path_to_lines(value[0], lists)}"
    return ""


def _undecoded(text: str, start: int, end: int, around: Layers) -> Iterator[tuple[int, Item]]:
    for piece in text[start:end].split("\n"):
        stop = start + len(piece)
        if piece.strip(_PUNCTUATION):
            is_line = text[start - 1 : start] in ("", "\n") and text[stop : stop + 1] in ("", "\n")
            yield start, Item(None, piece, around, is_skipped=is_line and not around)
        start = stop + 1


def settle_order(history: History, path: str, is_array: bool, names_consumers: bool) -> None:
    """Reverse a file that is newest first, and note any other order that it may have."""
    tracks = [track for track in history.tracks if track.file == path]
    rises = sum(a < b for track in tracks for a, b in pairwise(track.finished))
    falls = sum(a > b for track in tracks for a, b in pairwise(track.finished))
    # A single step back may be a clock adjustment, but JSON arrays are often newest first.
    if falls > rises and (falls > 1 or is_array):
        for track in tracks:
            history.replace(_backwards(track))
    elif is_array and not rises:
        cause = f"the times in {path} are all equal, so it may be newest first"
        cause += ". Give --time a finer field"
        history.other_orders += [OtherOrder(_backwards(track), cause) for track in tracks]
    for track in [track for track in history.tracks if track.file == path]:
        steps = enumerate(pairwise(track.finished), 1)
        if row := next((row for row, (a, b) in steps if a > b), None):
            advice = (
                "Sort the file, or mend the clock"
                if names_consumers
                else "If it holds several consumers, use --consumer or `kubectl logs --prefix`"
            )
            cause = (
                f"the time steps back at {path}:{track.line[row]}, and the verdict depends on it"
            )
            by_time = track.with_rows(
                sorted(range(len(track.line)), key=track.finished.__getitem__)
            )
            history.other_orders.append(OtherOrder(by_time, f"{cause}. {advice}", names_consumers))


def _backwards(track: Track) -> Track:
    return track.with_rows(range(len(track.line))[::-1])
