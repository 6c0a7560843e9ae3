"""What `QUEUE.held` contains, in format 1: which of its copies count, and whether some are missing.

A worker moves messages there in three steps. It publishes their copies, then publishes a commit
that covers them, and acks the originals only once it has consumed both back. A copy that no commit
covers is void, since its original still exists. So is anything that a replaced worker sends late.

A handled copy is acked and leaves no trace, so a missing copy does not prove a loss. To detect one,
we keep two records: an anchor that is older than all copies, and a commit that is newer. A purge or
a length limit removes the oldest messages first, which includes the anchor. A TTL removes those
published after it was set, which includes the commit.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import reduce
from operator import and_

import msgspec

from sacctl.base.text import shorten
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.findings import Finding
from sacctl.rabbit.hazards import hazards
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.protocol import HeldKey, Loss

MOST_HELD = 60_000
"""A worker has to keep every held message unacked at once, and a prefetch ends at 65,535."""
MOST_HELD_BYTES = 256 * 1024 * 1024
_LONGEST_STORED_KEY = 1000
MOST_KEYS_SHOWN = 10
"""In a table, and in each queue's metrics, since there can be as many keys as customers."""
_REST_OF_HEADER = 600
_LOSING = "delivery-limit", "delayed-retry", "message-ttl", "queue-expires", "length-limit"


@dataclass(slots=True)
class Copy:
    series: str
    """Identifies one worker's unbroken run of copies. A failed write begins a new series."""
    position: int
    """Positions keep rising from one series to the next, and order a key's messages."""
    message: Delivery
    """Its `key` is set, and `received` is when the original came from the main queue."""
    key_fields: tuple[str, ...] | None = None
    """The `--key` that it was held under. None if the key has to be read from the message again."""

    @property
    def author(self) -> str:
        return self.series.rpartition("-")[0]


class Commit(msgspec.Struct, tag="commit"):
    """A commit of 0.3.0 has only the first three fields."""

    author: str
    serial: int
    upto: dict[str, int]
    """For each series, the last position that counts."""
    anchors_after: int | None = None
    """Set only on an anchor, which covers no copies: the last position written before it."""
    anchor: str | None = None
    messages: int = 0
    keys: dict[str, tuple[int, int]] | None = None
    """Each key's first position, and its share of `messages`. None if they are too many to list."""
    lost: dict[str, int] = {}
    """By key, the messages that were found missing, and whose loss nobody has accepted."""
    allowance: float | None = None
    """How many more messages may be moved before another key has to succeed."""

    @property
    def name(self) -> str:
        return f"{self.author}/{self.serial}"

    def counts(self, copy: Copy) -> bool:
        return copy.position <= self.upto.get(copy.series, 0)


class Probe(msgspec.Struct, tag="probe"):
    """A reader that gets its own probe, not redelivered, is active and has all earlier messages."""

    author: str
    serial: int
    has_messages: bool = False
    """Whether the author has work waiting. An idle consumer of `QUEUE.held` then gives way."""


@dataclass(slots=True)
class Arrival:
    tag: int
    redelivered: bool
    content: Copy | Commit | Probe
    returns: int = 0
    """The returns that count towards a delivery limit."""
    is_native: bool = False
    """Whether it is a copy that was surely made for this queue, and not for another broker's."""


class Sorted(msgspec.Struct):
    """All of `QUEUE.held`, with the delivery tags."""

    anchors: list[tuple[int, Commit]] = []
    commits: list[tuple[int, Commit]] = []
    counted: list[tuple[int, Copy]] = []
    """The copies that count, ordered by position."""
    uncounted: list[Arrival] = []
    loss: Loss | None = None


def sort_out(arrivals: Collection[Arrival], is_marked: bool) -> Sorted:
    found = Sorted()
    for each in arrivals:
        if isinstance(commit := each.content, Commit):
            kind = found.commits if commit.anchors_after is None else found.anchors
            kind.append((each.tag, commit))
    # A marked queue always has a commit. If that is gone, any copy may be the only one.
    keeps_all = is_marked and not found.commits
    for each in arrivals:
        if isinstance(copy := each.content, Copy):
            if keeps_all or any(commit.counts(copy) for _, commit in found.commits):
                found.counted.append((each.tag, copy))
            else:
                found.uncounted.append(each)
    found.counted.sort(key=lambda pair: pair[1].position)
    if keeps_all:
        found.loss = Loss(None, None)
    elif is_marked or found.counted:
        found.loss = _loss(found)
    return found


def _loss(found: Sorted) -> Loss | None:
    commits, copies = [each for _, each in found.commits], [each for _, each in found.counted]
    known = Counter({key: count for commit in commits for key, count in commit.lost.items()})
    anchors = {None, *(anchor.name for _, anchor in found.anchors)}
    if any(commit.anchor in anchors for commit in commits):
        # A copy is lost only if every commit misses it: a late commit can list void copies, and a
        # commit of 0.3.0 lists none.
        known += reduce(and_, (_missing(each, copies, is_anchored=True) for each in commits))
    elif commits[-1].keys is None and commits[-1].messages > len(copies):
        return Loss(None, commits[-1].messages - len(copies) + known.total())
    else:
        known += _missing(commits[-1], copies, is_anchored=False)
    return Loss(dict(known), known.total()) if known else None


def _missing(commit: Commit, copies: list[Copy], is_anchored: bool) -> Counter[str]:
    """How many of each key's copies are missing, of those that the commit lists.

    Keys are handled in order. So while the anchor is there, a key whose first copy is gone may just
    have made progress, and is left out.
    """
    present = Counter(copy.message.key for copy in copies)
    places = {(copy.message.key, copy.position) for copy in copies if commit.counts(copy)}
    listed = (commit.keys or {}).items()
    return +Counter(
        {
            key: count - present[key]
            for key, (first, count) in listed
            if (key, first) in places or not is_anchored
        }
    )


def losing_settings(held: Behaviour, main: Behaviour) -> list[Finding]:
    """The settings by which `QUEUE.held` could drop a message, or keep it from a reader."""
    found = [each for each in hazards(held) if each.code in _LOSING]
    expiry = main.setting("expires")
    if expiry is not None and expiry <= (held.setting("expires") or 0):
        # Workers consume both queues, so the originals would have gone no later.
        return [each for each in found if each.code != "queue-expires"]
    return found


def most_telling(keys: list[HeldKey]) -> list[HeldKey]:
    """The keys to show, oldest first: the largest for each cause, filled up with the oldest."""
    largest = {each.cause: each for each in sorted(keys, key=lambda k: (k.messages, k.age))}
    ranked = sorted(keys, key=lambda each: (largest[each.cause] is not each, -each.age))
    return sorted(ranked[:MOST_KEYS_SHOWN], key=lambda each: -each.age)


def size_of(message: Delivery) -> int:
    return len(message.body) + len(message.wire_properties)


def stored_key(key: str | None) -> str | None:
    return key and shorten(key, _LONGEST_STORED_KEY)


def header_size(message: Delivery, key_fields: tuple[str, ...]) -> int:
    """An upper bound for the header of the message's copy, which has to fit into one frame."""
    names = stored_key(message.key), message.exchange, message.routing_key, key_fields
    as_base64 = len(message.wire_properties) * 4 // 3
    return _REST_OF_HEADER + as_base64 + len(msgspec.json.encode(names))
