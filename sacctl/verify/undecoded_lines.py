"""Make sure that no text which could not be decoded hides a handled message."""

import re

from sacctl.base.errors import BadUsage
from sacctl.verify.collected_logs import Item
from sacctl.verify.history import UNNUMBERED, History

_Message = tuple[int, str | None]
_QUOTES = r"""(?:\\*["'])"""
_MOST = 100_000


class UndecodedLines:
    """Text that names a message's number is harmless only if a whole record has that message too,
    as after a redelivery, or if a kill cut it off and its consumer logged no more."""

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
            for lane in self._history.lanes:
                for index, seq in zip(lane.sequence, lane.seq, strict=True):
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
        if len(self._suspects) > _MOST:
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
