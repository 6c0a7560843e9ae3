"""A vhost's exchanges and bindings, and where they take a message."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Final

from msgspec import Struct

DLX, DLK = "dead-letter-exchange", "dead-letter-routing-key"
NOT_FEDERATED: Final[dict[str, Any]] = {"x-bound-from": [{"hops": 1}]}
"""The arguments of each binding from an exchange of ours.

A policy may federate that exchange, and would repeat the binding upstream, where an exchange of the
same name is another sacctl's. Federation skips a binding that has used up its hops.
"""


@dataclass(frozen=True)
class Exchange:
    type: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Route:
    """A binding, without its destination."""

    source: str
    key: str
    arguments: dict[str, Any] = field(default_factory=dict)
    handle: str = field(default="", compare=False)
    """The API's name for this binding, among those between the same source and destination."""

    @property
    def is_exact(self) -> bool:
        """Whether the API's JSON shows the arguments faithfully. It garbles some value types."""
        lists = (each if isinstance(each, list) else [each] for each in self.arguments.values())
        return all(_survives_json(value) for values in lists for value in values)

    def __str__(self) -> str:
        return f"'{self.source}', key '{self.key}'" + f", {self.arguments}" * bool(self.arguments)


class End(Struct, frozen=True):
    """A binding's destination. For a group, that is the group's exchange."""

    name: str
    is_exchange: bool


class Reach(Struct):
    possible: set[str] = set()
    certain: set[str] = set()
    """This leaves out the queues behind an exchange that routes by headers or by a hash."""


class Topology(Struct, frozen=True, dict=True):
    exchanges: dict[str, Exchange]
    bindings: list[tuple[Route, End]]

    @cached_property
    def _by_source(self) -> dict[str, list[tuple[Route, End]]]:
        found: dict[str, list[tuple[Route, End]]] = {}
        for binding in self.bindings:
            found.setdefault(binding[0].source, []).append(binding)
        return found

    @cached_property
    def _by_end(self) -> dict[End, list[Route]]:
        found: dict[End, list[Route]] = {}
        for route, end in self.bindings:
            found.setdefault(end, []).append(route)
        return found

    def routes_to(self, end: End) -> list[Route]:
        return self._by_end.get(end, [])

    def reach(self, exchange: str, key: str) -> Reach:
        """The queues that a message with this key goes to."""
        reach, visits = Reach(), [(End(exchange, True) if exchange else End(key, False), True)]
        for end, is_certain in visits:
            if end.is_exchange:
                onward = [(each, is_certain and sure) for each, sure in self._onward(end.name, key)]
                visits += [each for each in dict.fromkeys(onward) if each not in visits]
            else:
                reach.possible.add(end.name)
                reach.certain.update([end.name] * is_certain)
        return reach

    def keys_into(self, exchange: str) -> set[str]:
        """One matching routing key for each binding of this exchange, and of those it leads to."""
        keys, names = {""}, [exchange]
        for name in names:
            for route, end in self._by_source.get(name, []):
                keys.add(route.key)
                names += [end.name] * (end.is_exchange and end.name not in names)
        return keys

    def _onward(self, name: str, key: str) -> list[tuple[End, bool]]:
        if (exchange := self.exchanges.get(name)) is None:
            return []
        bindings, fits = self._by_source.get(name, []), _FITS.get(exchange.type)
        ends = [(end, bool(fits)) for route, end in bindings if not fits or fits(route.key, key)]
        alternate = exchange.arguments.get("alternate-exchange")
        if isinstance(alternate, str) and not any(is_certain for _, is_certain in ends):
            ends.append((End(alternate, True), not ends))
        return ends


def _survives_json(value: object) -> bool:
    if isinstance(value, str):
        return value != "undefined" and not value.startswith("Not UTF-8")
    return isinstance(value, int)


def _fits_topic(pattern: str, key: str) -> bool:
    """Track how many words may be used up, since backtracking over many `#` would take ages."""
    words = key.split(".") if key else []
    used = {0}
    for part in pattern.split(".") if pattern else []:
        if part == "#":
            used = set(range(min(used), len(words) + 1))
        else:
            used = {n + 1 for n in used if n < len(words) and part in ("*", words[n])}
        if not used:
            return False
    return len(words) in used


_FITS: dict[str, Callable[[str, str], bool]] = {
    "fanout": lambda *_: True,
    "direct": str.__eq__,
    "topic": _fits_topic,
}
