"""What consumers did, stored compactly enough for millions of messages, and their failovers."""

import copy
import heapq
import re
from array import array
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from math import inf
from typing import Any

import msgspec

MOST_LISTED = 10_000
VANISHED = "it ended with no last event, as when it is killed"
Sequence = tuple[str, str | None, str | None]
"""What is numbered on its own: the queue or group, the test run, and the key."""

REDELIVERED, PARKED, INTERRUPTED, REWRITTEN, SET_ASIDE, HELD = 1, 2, 4, 8, 16, 32
UNNUMBERED = -1
_LARGEST_NUMBER = 2**62


class Failover(msgspec.Struct):
    from_: str = msgspec.field(name="from")
    to: str
    seq: int | None
    gap: float
    queue: str
    at: float
    cause: str | None = None
    """Why the old consumer lost the role. Only that worker's events can tell."""


@dataclass(slots=True)
class Stretch:
    """A period in which one consumer is seen to have been active on a queue."""

    queue: str
    consumer: str
    turn: int
    started: float
    finished: float
    first_seq: int | None = None
    overlaps: bool = False
    """Whether this stretch overlaps the one before it, in which case it is no failover."""


@dataclass(slots=True)
class Told:
    """What a worker's events say of one turn."""

    stretch: Stretch | None = None
    cause: str = VANISHED
    first_failure: float = inf
    last_failure: float = -inf


def failovers_of(recorded: list[Stretch], told: dict[int, Told]) -> list[Failover]:
    has_records = {stretch.turn for stretch in recorded}
    idle = [each.stretch for turn, each in told.items() if each.stretch and turn not in has_records]
    if len(recorded) > MOST_LISTED:  # The later records were not kept.
        idle = [each for each in idle if each.started < recorded[-1].started]
    stretches = sorted(recorded + idle, key=lambda each: (each.queue, each.started))
    found = [
        _failover(old, new, told)
        for _, of_queue in groupby(stretches, lambda each: each.queue)
        for old, new in pairwise(of_queue)
        if not new.overlaps
    ]
    return sorted(found, key=lambda failover: failover.at)[:MOST_LISTED]


def _failover(old: Stretch, new: Stretch, told: dict[int, Told]) -> Failover:
    """Count failed attempts as work. They leave no record, and a held key can fail for days."""
    before, after = told.get(old.turn), told.get(new.turn)
    began, ended = new.started, old.finished
    # A worker that was frozen can log a failure after its successor has begun.
    if after and ended <= after.first_failure < began:
        began = after.first_failure
    if before and ended < before.last_failure <= began:
        ended = before.last_failure
    gap, cause = round(max(0.0, began - ended), 6), before.cause if before else None
    return Failover(old.consumer, new.consumer, new.first_seq, gap, new.queue, began, cause)


@dataclass(slots=True)
class Track:
    """One consumer's records for one queue in one file. The file's order is their order."""

    file: str
    consumer: str
    queue: str
    started: "array[float]" = field(default_factory=lambda: array("d"))
    finished: "array[float]" = field(default_factory=lambda: array("d"))
    line: "array[int]" = field(default_factory=lambda: array("I"))
    sequence: "array[int]" = field(default_factory=lambda: array("i"))
    seq: "array[int]" = field(default_factory=lambda: array("q"))
    turn: "array[int]" = field(default_factory=lambda: array("I"))
    """0 where the record names no turn."""
    flags: "array[int]" = field(default_factory=lambda: array("B"))

    def batch_of(self, row: int) -> tuple[str, str, int, float, float]:
        """What the records of one batch have in common."""
        return self.consumer, self.queue, self.turn[row], self.started[row], self.finished[row]

    def with_rows(self, rows: Collection[int]) -> "Track":
        track = Track(self.file, self.consumer, self.queue)
        for name in "started", "finished", "line", "sequence", "seq", "turn", "flags":
            getattr(track, name).extend(map(getattr(self, name).__getitem__, rows))
        return track


@dataclass(slots=True)
class OtherOrder:
    """An order that a track's records may really have had."""

    track: Track
    cause: str
    is_one_consumer: bool = False
    """If true, an ok verdict in the file's own order stands, as only the clock was wrong."""


Place = tuple[Track, int]


@dataclass(slots=True)
class Entry:
    """One attempt at a message."""

    queue: str
    consumer: str
    started: float
    finished: float
    sequence: Sequence | None = None
    seq: int = 0
    total: int | None = None
    run_count: int | None = None
    turn: str | None = None
    redelivered: bool = False
    parked: bool = False
    interrupted: bool = False
    """Whether the attempt never ended. Then `finished` is its last sign of life."""
    held: bool = False
    rewritten: bool = False
    """Whether the record was written again, as a log rotation may have lost the first."""
    set_aside: bool = False
    """Whether the message is from a `.parked` queue, whose numbers form no unbroken sequence."""


class History:
    def __init__(self) -> None:
        self.sequences: dict[Sequence, int] = {}
        self.totals: dict[int, int] = {}
        self.run_counts: dict[tuple[str, str | None], int] = {}
        self.cut_lines = self.skipped_lines = 0
        self.other_orders: list[OtherOrder] = []
        self.doubt: str | None = None
        """Why these records allow no verdict."""
        self.doubt_of_loss: str | None = None
        """Why a message that is missing from the records may still have been handled."""
        self.shows_holding = True
        """Whether the records mark messages from `QUEUE.held`. An application's logs do not."""
        self.told: dict[int, Told] = {}
        self._has_rewritten = False
        self._tracks: dict[tuple[str, str, str], Track] = {}
        self._turns: dict[str | None, int] = {None: 0}

    @property
    def tracks(self) -> list[Track]:
        return [self._tracks[where] for where in sorted(self._tracks)]

    def replace(self, track: Track) -> None:
        self._tracks[track.file, track.consumer, track.queue] = track

    def in_other_order(self) -> "History":
        other = copy.copy(self)
        other._tracks = dict(self._tracks)
        for each in self.other_orders:
            other.replace(each.track)
        return other

    def add(self, file: str, line: int, entry: Entry) -> None:
        where = file, entry.consumer, entry.queue
        track = self._tracks.get(where) or self._tracks.setdefault(where, Track(*where))
        index = UNNUMBERED
        if entry.sequence is not None:
            index = self.sequences.setdefault(entry.sequence, len(self.sequences))
            if entry.total is not None:
                self.totals[index] = entry.total
            if entry.run_count is not None:
                self.run_counts[entry.sequence[:2]] = entry.run_count
        track.started.append(entry.started)
        track.finished.append(entry.finished)
        track.line.append(line)
        track.sequence.append(index)
        track.seq.append(entry.seq)
        track.turn.append(self._turns.setdefault(entry.turn, len(self._turns)))
        track.flags.append(
            REDELIVERED * entry.redelivered
            | PARKED * entry.parked
            | INTERRUPTED * entry.interrupted
            | REWRITTEN * entry.rewritten
            | HELD * entry.held
            | SET_ASIDE * entry.set_aside
        )
        self._has_rewritten |= entry.rewritten

    def note_event(
        self, event: str, queue: str, consumer: str, turn: str, time: float, cause: str | None
    ) -> None:
        number = self._turns.setdefault(turn, len(self._turns))
        told = self.told.setdefault(number, Told())
        if event == "active":
            told.stretch = Stretch(queue, consumer, number, time, time)
        elif event in ("left", "lost"):
            told.cause = cause or event
        elif told.stretch:
            told.stretch.finished = max(told.stretch.finished, time)
        if event == "failed":
            told.first_failure = min(told.first_failure, time)
            told.last_failure = max(told.last_failure, time)

    def in_order(self) -> Iterator[Place]:
        """Every record by its start. Ties go to the lower number, never to the order of files."""
        tracks = self.tracks
        endings = Counter(track.batch_of(-1) for track in tracks if track.turn[-1])

        def keyed(rank: int, track: Track) -> Iterator[tuple[float, int, int, int]]:
            # Where rotation has cut a batch in two, the file that ends with it goes first.
            first = track.batch_of(0)
            is_sequel = endings[first] > (first == track.batch_of(-1))
            yield track.started[0], track.seq[0] + is_sequel * 2 * _LARGEST_NUMBER, rank, 0
            for row in range(1, len(track.started)):
                yield track.started[row], track.seq[row], rank, row

        merged = heapq.merge(*(keyed(rank, track) for rank, track in enumerate(tracks)))
        places = ((tracks[rank], row) for _, _, rank, row in merged)
        return self._once_each(places) if self._has_rewritten else places

    def _once_each(self, places: Iterator[Place]) -> Iterator[Place]:
        """Count an attempt once, even if its record was written again after a log rotation."""

        def attempt(track: Track, row: int) -> tuple[float, int, int, int]:
            return track.started[row], track.turn[row], track.sequence[row], track.seq[row]

        rewritten = {
            attempt(track, row)
            for track in self.tracks
            for row, flags in enumerate(track.flags)
            if flags & REWRITTEN
        }
        counted = set()
        for place in places:
            if (key := attempt(*place)) not in counted:
                yield place
            if key in rewritten:
                counted.add(key)


def whole_number(value: Any) -> int | None:
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,19}", value):
        value = int(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if type(value) is int and abs(value) < _LARGEST_NUMBER else None
