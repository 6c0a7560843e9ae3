"""Notice a log that has several kinds of line for one message, such as "received" and "failed"."""

import re
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable
from typing import Any

from sacctl.core.text import shorten

REMEMBERED = 10_000
"""How many messages to remember. One message's lines are at most a prefetch apart."""
_VARYING = re.compile(r"\S*\d\S*")
"""Ids, times and durations, which differ between two lines of one kind."""
_OF_A_REPEAT = re.compile(r"redeliver|attempt|duplicate|deliver[a-z]*[-_]?count", re.IGNORECASE)
_CODES = ("level", "severity", "status", "code")
_LEVELS = ("level", "severity", "levelname", "log.level")
_ERRORS = ("error", "fatal", "critical", "50", "60")
"""The numbers are pino's and Bunyan's."""
_USUAL = ("msg", "message", "event", "outcome", "status", "result")


class LineKinds:
    def __init__(self, ignored: Collection[str], are_chosen: bool) -> None:
        self._ignored, self._are_chosen = ignored, are_chosen
        self._recent: OrderedDict[Hashable, tuple[int, dict[str, str]]] = OrderedDict()

    def difference(
        self, message: Hashable, line: int, layers: Iterable[dict[str, Any]]
    ) -> str | None:
        """How this line differs in kind from the last about the same message, or None."""
        labels: dict[str, str] = {}
        for layer in layers:
            labels = _labels(layer) | labels
        earlier_line, earlier = self._recent.pop(message, (line, labels))
        self._recent[message] = line, labels
        if len(self._recent) > REMEMBERED:
            self._recent.popitem(last=False)
        if earlier == labels:
            return None
        names = earlier.keys() & labels.keys() if self._are_chosen else earlier.keys() | labels
        for name in sorted(names, key=lambda name: (name not in _USUAL, name)):
            if name in self._ignored or _OF_A_REPEAT.search(name):
                continue
            values = earlier.get(name), labels.get(name)
            if _kind(name, values[0]) != _kind(name, values[1]):
                one, other = (f"'{shorten(v, 40)}'" if v is not None else "missing" for v in values)
                return f"'{name}' is {one} on line {earlier_line} and {other} on line {line}"
        return None


def usual_labels(layer: dict[str, Any]) -> dict[str, Any]:
    """The fields that are likely the application's, in an object that may be a collector's."""
    return {name: layer[name] for name in (*_USUAL, *_LEVELS) if name in layer}


def is_error(record: dict[str, Any]) -> bool:
    return any(str(record[name]).lower() in _ERRORS for name in _LEVELS if name in record)


def _labels(document: dict[str, Any], path: str = "") -> dict[str, str]:
    labels: dict[str, str] = {}
    for name, value in document.items():
        if isinstance(value, dict):
            if path.count(".") < 2:
                labels |= _labels(value, f"{path}{name}.")
        elif isinstance(value, str):
            labels[path + name] = value[:200].partition("{")[0]
        elif not isinstance(value, list):
            labels[path + name] = str(value).lower()
    return labels


def _kind(name: str, value: str | None) -> str | None:
    return value if value is None or name.endswith(_CODES) else _VARYING.sub("0", value)
