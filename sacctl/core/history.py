"""What consumers did, stored compactly enough to judge millions of messages."""

import heapq
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

Sequence = tuple[str, str | None, str | None]
"""What is numbered on its own: the queue or group, the test run, and the key."""

REDELIVERED, PARKED = 1, 2
UNNUMBERED = -1


@dataclass(slots=True)
class Lane:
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


@dataclass(slots=True)
class Entry:
    """One handled message."""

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


class History:
    def __init__(self) -> None:
        self.sequences: dict[Sequence, int] = {}
        self.totals: dict[int, int] = {}
        self.run_counts: dict[tuple[str, str | None], int] = {}
        self.cut_lines = 0
        self._lanes: dict[tuple[str, str, str], Lane] = {}
        self._turns: dict[str | None, int] = {None: 0}

    @property
    def lanes(self) -> list[Lane]:
        return [self._lanes[where] for where in sorted(self._lanes)]

    def add(self, file: str, line: int, entry: Entry) -> None:
        where = file, entry.consumer, entry.queue
        lane = self._lanes.get(where) or self._lanes.setdefault(where, Lane(*where))
        index = UNNUMBERED
        if entry.sequence is not None:
            index = self.sequences.setdefault(entry.sequence, len(self.sequences))
            if entry.total is not None:
                self.totals[index] = entry.total
            if entry.run_count is not None:
                self.run_counts[entry.sequence[:2]] = entry.run_count
        lane.started.append(entry.started)
        lane.finished.append(entry.finished)
        lane.line.append(line)
        lane.sequence.append(index)
        lane.seq.append(entry.seq)
        lane.turn.append(self._turns.setdefault(entry.turn, len(self._turns)))
        lane.flags.append(REDELIVERED * entry.redelivered | PARKED * entry.parked)

    def in_order(self) -> Iterator[tuple[Lane, int]]:
        """Every record by its start. Ties go to the lower number, never to the order of files."""
        lanes = self.lanes

        def keyed(rank: int, lane: Lane) -> Iterator[tuple[float, int, int, int]]:
            for row, started in enumerate(lane.started):
                yield started, lane.seq[row], rank, row

        merged = heapq.merge(*(keyed(rank, lane) for rank, lane in enumerate(lanes)))
        return ((lanes[rank], row) for _, _, rank, row in merged)
