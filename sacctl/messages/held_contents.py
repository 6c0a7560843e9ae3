"""What an operator's command keeps of `QUEUE.held` while it reads it."""

from dataclasses import dataclass, replace

from sacctl.base.text import printable, shorten
from sacctl.rabbit.held_records import Arrival, Copy, Sorted, sort_out, stored_key
from sacctl.rabbit.messages import Delivery

_BLANK = Delivery(0, False, "", "", {}, {}, b"", b"", 0.0)


@dataclass(frozen=True)
class First:
    """A key's first held message."""

    tag: int
    copy: Copy
    count: int
    """How many of that key's messages are held."""

    @property
    def message(self) -> Delivery:
        return self.copy.message

    def is_same(self, other: "First") -> bool:
        """Unlike an identity, this tells equal messages apart."""
        ours, theirs = self.copy, other.copy
        return (ours.series, ours.position) == (theirs.series, theirs.position)


def spellings(key: str) -> set[str]:
    """The forms in which a user may have seen a key: shortened, or with escaped characters."""
    return {key, printable(key), shorten(key), printable(shorten(key))}


class Contents:
    """Keeps few bodies, although which copies count is known only at the end. A series counts
    from its start, so only each series' first copy of the wanted key has to be kept whole.
    """

    def __init__(self, wanted: str) -> None:
        self._wanted = stored_key(wanted) or wanted
        self._arrivals: list[Arrival] = []
        self._blanks: dict[str | None, Delivery] = {}
        self._whole: dict[tuple[str, str], Copy] = {}

    def add(self, arrival: Arrival) -> None:
        if isinstance(copy := arrival.content, Copy):
            key = copy.message.key
            if key is not None and self._wanted in spellings(key):
                kept = self._whole.get((key, copy.series), copy)
                self._whole[key, copy.series] = min(kept, copy, key=lambda each: each.position)
            if key not in self._blanks:
                self._blanks[key] = replace(_BLANK, key=key)
            arrival = replace(arrival, content=replace(copy, message=self._blanks[key]))
        self._arrivals.append(arrival)

    def sorted(self) -> Sorted:
        return sort_out(self._arrivals, is_marked=True)

    def by_key(self) -> dict[str | None, list[tuple[int, Copy]]]:
        """The tags and places of the copies that count. The key that was held first comes first."""
        keys: dict[str | None, list[tuple[int, Copy]]] = {}
        for tag, copy in self.sorted().counted:
            keys.setdefault(copy.message.key, []).append((tag, copy))
        return keys

    def first(self) -> First | None:
        keys = self.by_key()
        named = {key for key, _ in self._whole if key in keys}
        named = {self._wanted} if self._wanted in named else named
        if len(named) != 1:
            return None
        (key,) = named
        tag, place = keys[key][0]
        copy = self._whole[key, place.series]
        copy.message.is_held = True
        return First(tag, copy, len(keys[key]))

    def remove(self, tag: int) -> None:
        self._arrivals = [each for each in self._arrivals if each.tag != tag]
