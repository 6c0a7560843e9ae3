"""Detect log lines that may not mean "handled": they report trouble, or differ from the rest."""

import re
from collections import OrderedDict
from collections.abc import Collection, Hashable, Sequence
from functools import lru_cache
from typing import Any, Literal
from unicodedata import normalize

import msgspec

from sacctl.base.text import shorten

Labels = dict[str, str]
"""A line's fields as text, by their dotted names."""
_Role = Literal["level", "message", "outcome", "status", "fault", "success", "trouble", "other"]

REMEMBERED = 10_000
"""How many messages to remember. One message's lines are at most a prefetch apart."""
SUCCESS = re.compile(r"ok|done|succe(ss(ful)?|eded)|completed?|handled|processed|acked", re.I)
_FAULT = re.compile(r"err(ors?)?|exc(eption)?|fail(s|ed|ing|ures?)?|traceback", re.I)
_TROUBLE = re.compile(
    rf"{_FAULT.pattern}|fatal|critical|warn(ing)?|invalid|timeout|timed|unable|cannot|poison"
    r"|(discard|dropp?|reject|skipp?|ignor|nack|requeu|retr[yi]|abort|refus)(e|ed|ing)?"
    r"|(dead.?)?lettered|dlq",
    re.I,
)
_NEGATION = re.compile(r"not|never|\w+n't", re.I)
_CALM_LEVEL = re.compile(r"(inf|deb|dbg|trace|verb|notice|default).*|[id5-79]|[123]0|[12]0+", re.I)
"""The numbers are those of syslog, OpenTelemetry, Python, pino, Monolog and Logback."""
_ROLES: dict[_Role, str] = {
    "level": r"(log.?|fields\.|[@_])?(l|lvl|level|severity)(.?(name|text))?",
    "message": r"(log\.|fields\.|@|short_|rendered)?(m|mt|msg|message(template)?)|text",
    "outcome": r"outcome|result",
    "status": r"(http.?|exit.?)?(status|event|action)|.*(status|exit).?code",
}
_VARYING = re.compile(r"\S*\d\S*")
"""Ids, times and durations, which differ between two lines of one kind."""
_DIGIT = re.compile(r"\d")
_PUNCTUATION = "'\"()[]<>.,:;!"
_ID = re.compile(r"[a-f-]{4,}|.*[@/].*")
_PLAIN_WORD = re.compile(r"[^\W_]+")
_WORD_IN_NAME = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_QUOTED_OBJECT = re.compile(r"""\{\s*["'\\].*""", re.DOTALL)
_OF_A_REPEAT = re.compile(r"redeliver|attempt|duplicate|deliver[a-z]*[-_]?count", re.IGNORECASE)
_CODES = ("level", "severity", "status", "code")
_FAILED, _SUCCEEDED = "<failed>", "<succeeded>"


class _Line(msgspec.Struct, gc=False):
    place: str
    labels: Labels
    before: str


class LineKinds:
    def __init__(self, ignored: Collection[str], are_chosen: bool) -> None:
        self._ignored, self._are_chosen = frozenset(ignored), are_chosen
        self._recent: OrderedDict[Hashable, _Line] = OrderedDict()
        self._first: tuple[_Line, Labels] | None = None

    def doubt(
        self, message: Hashable, place: str, layers: Sequence[dict[str, Any]], before: str
    ) -> str | None:
        """Why this line may not mean that its message was handled, and what to do. Or None."""
        line = _Line(place, {}, before[:500])
        if before:
            _flatten({"text": before}, "", line.labels)
        for layer in reversed(layers):
            _flatten(layer, "", line.labels)
        return self._doubt_of_repeat(message, line) or self._doubt_of_outcome(line)

    def _doubt_of_repeat(self, message: Hashable, line: _Line) -> str | None:
        """Two lines about one message have the same data, so a difference means another kind."""
        earlier = self._recent.pop(message, line)
        self._recent[message] = line
        if len(self._recent) > REMEMBERED:
            self._recent.popitem(last=False)
        if earlier is line:
            return None
        one, other = earlier.labels, line.labels
        names = one.keys() & other.keys() if self._are_chosen else one.keys() | other.keys()
        differing = [
            name
            for name in names
            if _masked(name, one.get(name)) != _masked(name, other.get(name))
            and not (name in self._ignored or _OF_A_REPEAT.search(name))
        ]
        return _difference(differing, earlier, line) if differing else None

    def _doubt_of_outcome(self, line: _Line) -> str | None:
        """Lines about different messages must agree in the fields that tell how it went."""
        outcome = _outcome(line, self._ignored)
        if _FAILED in outcome.values():
            name = next(name for name in outcome if outcome[name] == _FAILED)
            cause = f"{line.place} may report a failure, as '{name}' is {_shown(line, name)}"
            return f"{cause}. {_advice(name)}"
        first, usual = self._first = self._first or (line, outcome)
        if outcome == usual:
            return None
        return _difference([name for name, _ in outcome.items() ^ usual.items()], first, line)


def usual_labels(layer: dict[str, Any]) -> dict[str, Any]:
    """The fields that are likely the application's, in an object that may be a collector's."""
    return {name: value for name, value in layer.items() if _role(name) != "other"}


def words_of(name: str) -> list[str]:
    return _WORD_IN_NAME.findall(name)


def _flatten(document: dict[str, Any], path: str, labels: Labels) -> None:
    for name, value in document.items():
        if type(value) is str:
            text = _QUOTED_OBJECT.sub("", value[:500]) if "{" in value else value[:500]
        elif type(value) is int:
            text = str(value)
        elif type(value) is float:  # A fraction's digits tell nothing, and are slow to print.
            text = str(int(value)) if value.is_integer() else "0.x"
        elif type(value) is dict:
            if path.count(".") < 2:
                _flatten(value, f"{path}{name}.", labels)
            continue
        elif type(value) is list:
            text = "[...]" if value else ""
        else:
            text = str(value).lower()
        labels[path + name] = text


def _outcome(line: _Line, ignored: frozenset[str]) -> Labels:
    """What each field says about success or failure. The message's own data is left out."""
    outcome, labels = {}, line.labels
    for name, role in _roles(tuple(labels), ignored):
        if not (value := labels[name]):
            continue
        if role == "other" and not value.isalpha():
            if " " in value and "." not in name and _is_trouble(value):
                outcome[name] = _FAILED
            continue
        told = None if role == "message" else _reading(role, value)
        if not told and role in ("message", "outcome") and value != "none":
            told = _wording(_fixed_words(value, labels), is_prefix=line.before.startswith(value))
        if told:
            outcome[name] = told
    return outcome


@lru_cache(256)
def _roles(names: tuple[str, ...], ignored: frozenset[str]) -> list[tuple[str, _Role]]:
    """Classify the fields. A status counts as the outcome only if there is no message field."""
    roles = {name: _role(name) for name in names}
    if "message" not in roles.values():
        roles |= {name: "outcome" for name in names if roles[name] == "status"}
    return [(name, role) for name, role in roles.items() if name not in ignored]


@lru_cache(4096)
def _role(name: str) -> _Role:
    for role, names in _ROLES.items():
        if re.fullmatch(names, name, re.IGNORECASE):
            return role
    words = words_of(name)
    if any(map(_FAULT.fullmatch, words)):
        return "fault"
    if any(map(_TROUBLE.fullmatch, words)):
        return "trouble"
    return "success" if any(map(SUCCESS.fullmatch, words)) else "other"


@lru_cache(4096)
def _reading(role: _Role, value: str) -> str | None:
    if value == "none":
        return None
    if role == "level":
        return value.lower() if _CALM_LEVEL.fullmatch(value) else _FAILED
    if role == "fault":
        return None if value in ("false", "0") else _FAILED
    if role in ("status", "outcome") and value.isdecimal():
        return _SUCCEEDED if re.fullmatch(r"0|2\d\d", value) else _FAILED
    if (role, value) in (("success", "false"), ("trouble", "true")) or _TROUBLE.fullmatch(value):
        return _FAILED
    return _SUCCEEDED if (role, value) == ("success", "true") or SUCCESS.fullmatch(value) else None


def _fixed_words(text: str, labels: Labels) -> tuple[str, ...]:
    """The words that are neither numbered ids nor quoted from the line's other fields."""
    if text.isalpha():
        return (text,)
    if not text.isascii():  # Not every language puts spaces round an id.
        text = re.sub(r"[!-~]*\d[!-~]*", " ", text)
    words, quoted = [], labels.values()
    for word in text.split():
        if not word.isalpha():
            if _DIGIT.search(word):
                continue
            word = word.strip(_PUNCTUATION)
        if word not in quoted or word == text:
            words.append(word)
    return tuple(words)


@lru_cache(4096)
def _wording(words: tuple[str, ...], is_prefix: bool) -> str:
    """Normalise the wording. Drop details after a word of success, and host names in a prefix."""
    if any(map(_is_trouble, words)) or any(map(_NEGATION.fullmatch, words)):
        return _FAILED
    kept = []
    for word in words[-1:] if is_prefix else words:
        if not _ID.fullmatch(word):
            kept.append(word)
        if SUCCESS.fullmatch(word):
            break
    return normalize("NFKC", " ".join(kept)).casefold()


def _is_trouble(text: str) -> bool:
    return any(map(_TROUBLE.fullmatch, _PLAIN_WORD.findall(text)))


def _masked(name: str, value: str | None) -> str | None:
    return value if value is None or name.endswith(_CODES) else _VARYING.sub("0", value)


def _difference(names: list[str], one: _Line, other: _Line) -> str:
    name = min(names, key=lambda name: (_role(name) not in ("message", "status"), name))
    how = f"{_shown(one, name)} at {one.place} and {_shown(other, name)} at {other.place}"
    return f"there are different kinds of line: '{name}' is {how}. {_advice(name)}"


def _shown(line: _Line, name: str) -> str:
    return f"'{shorten(line.labels[name], 40)}'" if name in line.labels else "missing"


def _advice(name: str) -> str:
    return (
        f"Choose the lines that mean handled with --where '{name}=VALUE', once for each value. "
        "* is any text, and null is a missing field"
    )
