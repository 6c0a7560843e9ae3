"""Judges a history: was every message handled, in order, by one consumer at a time?

A sequence may step back only at a failover, and must then go on one by one. Anything else is
reordered: a late first arrival, a step back with no failover, or a jump out of a replay, which
is the mark of a replaced consumer that kept working.

With `--hold`, a worker copies messages to `QUEUE.held` and then acks the originals. If it dies in
between, they are in both queues. A later turn inherits the copies, handles them, and then steps
back to the originals with no failover in between.

The records of one batch share their turn and both times, and count in the order of their lines.
"""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from sacctl.base.text import counted
from sacctl.verify.history import (
    HELD,
    INTERRUPTED,
    MOST_LISTED,
    PARKED,
    REDELIVERED,
    SET_ASIDE,
    UNNUMBERED,
    Failover,
    History,
    Place,
    Sequence,
    Stretch,
    Track,
    failovers_of,
)

Verdict = Literal["ok", "broken", "unknown"]
Kind = Literal["lost", "reordered", "repeated", "overlap", "slow", "paused"]

_PERHAPS_QUEUED = "missing from these logs, and perhaps still queued"
_BEFORE_THE_LOGS = "It is a repeat if it was handled before these logs begin, so add older ones"
_ONLY_IF_HELD = "That is in order only if its key was held, which the workers' own logs would show"
_LATE: Place = (Track("", "", ""), 0)
"""Stands in for a record that was counted as reordered, so that the next is not counted too."""


class Violation(msgspec.Struct):
    kind: Kind
    message: str
    file: str | None = None
    line: int | None = None
    at: float | None = None


class Judgement(msgspec.Struct):
    verdict: Verdict = "unknown"
    messages: int = 0
    lost: int = 0
    reordered: int = 0
    repeated: int = 0
    overlaps: int = 0
    failovers: list[Failover] = []
    parked: int = 0
    sequences: int = 0
    unnumbered: int = 0
    cut_lines: int = 0
    skipped_lines: int = 0
    first_violation: Violation | None = None
    reason: str | None = None
    """Why the verdict is unknown."""


def judge(history: History, strict: bool = False, all_numbered: bool = False) -> Judgement:
    """With `all_numbered`, a record without a number keeps the verdict from being ok."""
    result = _Checker(history, strict).run(all_numbered)
    doubt = history.doubt or (history.doubt_of_loss if result.lost else None)
    orders = [o for o in history.other_orders if not (o.is_one_consumer and result.verdict == "ok")]
    if orders and not doubt:
        other = _Checker(history.in_other_order(), strict).run(all_numbered)
        doubt = orders[0].cause if other.verdict != result.verdict else None
    if doubt:
        result.verdict, result.reason, result.first_violation = "unknown", doubt, None
    return result


@dataclass(slots=True)
class _Progress:
    """How far one sequence has got. `last` and `place` describe its latest record."""

    low: int
    high: int
    last: int
    place: Place
    distinct: int = 0
    batch_from: int = 0
    """The first number in the batch that `last` belongs to."""
    gaps: list[tuple[int, int, Place]] | None = None
    """Numbers not seen so far, each range with the record that jumped over it."""
    unflagged_replay: Place | None = None
    """A step back that is not flagged as redelivered. It is reordered unless it catches up."""
    is_inherited: bool = True
    """Whether all of this turn's records so far may be copies that an earlier turn has made."""
    left_copies_at: int | None = None
    """The highest number from which this turn has stepped back while `is_inherited` was true."""
    jump: tuple[int, Place] | None = None
    """Where a successor jumped ahead to inherited copies. It is reordered unless it steps back."""

    def skip(self, low: int, high: int, place: Place, front: bool = False) -> None:
        if low <= high:
            self.gaps = self.gaps or []
            self.gaps.insert(0 if front else len(self.gaps), (low, high, place))

    def fill(self, seq: int, place: Place) -> bool:
        """Note a number below the highest. True if the number has not been seen before."""
        if seq < self.low:
            self.skip(seq + 1, self.low - 1, place, front=True)
            self.low = seq
            return True
        gaps = self.gaps or []
        index = bisect_right(gaps, seq, key=lambda gap: gap[0]) - 1
        if index < 0 or seq > gaps[index][1]:
            return False
        low, high, jumper = gaps[index]
        parts = (low, seq - 1, jumper), (seq + 1, high, jumper)
        gaps[index : index + 1] = [part for part in parts if part[0] <= part[1]]
        return True


@dataclass(slots=True)
class _Role:
    """Who has had the active role on one queue."""

    track: Track
    stretch: Stretch
    past_turns: set[int] = field(default_factory=set)
    came_back: bool = False
    before: tuple[Track, float] | None = None
    """The track and the end time of the previous stretch."""


class _Checker:
    def __init__(self, history: History, strict: bool) -> None:
        self._history = history
        self._strict = strict
        self._names = list(history.sequences)
        self._progress: list[_Progress | None] = [None] * len(self._names)
        self._roles: dict[str, _Role] = {}
        self._unfinished: dict[tuple[int, int], Place] = {}
        self._parked: set[tuple[int, int]] = set()
        self._stretches: list[Stretch] = []
        self._doubt: str | None = None
        self._result = Judgement(
            sequences=len(self._names),
            cut_lines=history.cut_lines,
            skipped_lines=history.skipped_lines,
        )

    def run(self, all_numbered: bool) -> Judgement:
        result = self._result
        for place in self._history.in_order():
            track, row = place
            self._follow_role(track, row)
            if track.sequence[row] != UNNUMBERED:
                self._follow_sequence(place)
            elif not track.flags[row] & SET_ASIDE:
                result.unnumbered += 1
            if track.flags[row] & PARKED:
                result.parked += 1
        self._count_missing()
        result.failovers = failovers_of(self._stretches, self._history.told)
        if result.first_violation:
            result.verdict = "broken"
        elif not result.messages:
            result.reason = "these logs hold no numbered message"
        elif all_numbered and result.unnumbered:
            result.reason = f"{counted(result.unnumbered, 'record')} could not be numbered"
        elif self._doubt:
            result.reason = self._doubt
        else:
            result.verdict = "ok"
        return result

    def _follow_role(self, track: Track, row: int) -> None:
        turn, started, finished = track.turn[row], track.started[row], track.finished[row]
        role = self._roles.get(track.queue)
        if role is None:
            self._roles[track.queue] = _Role(track, self._begin_stretch(track, row))
            return
        before = role.stretch
        if turn != before.turn or track.consumer != before.consumer:
            # One turn may come back after a pre-emption. Two that alternate are competing.
            came_back = bool(turn) and turn in role.past_turns
            role.stretch = self._begin_stretch(track, row)
            if started < before.finished or (came_back and role.came_back):
                self._overlap(role.track, (track, row))
                role.stretch.overlaps = True
            role.before = role.track, before.finished
            role.past_turns.add(before.turn)
            role.came_back = came_back
        elif track is not role.track and not turn and started < before.finished:
            self._overlap(role.track, (track, row))
        elif turn and started < before.started <= finished:
            # In parallel, the first to end is logged first, and need not be the first to start.
            before.started = started
            if role.before and started < role.before[1] and not before.overlaps:
                self._overlap(role.before[0], (track, row))
                before.overlaps = True
        role.track, role.stretch.finished = track, max(role.stretch.finished, finished)

    def _begin_stretch(self, track: Track, row: int) -> Stretch:
        seq = None if track.sequence[row] == UNNUMBERED else track.seq[row]
        times = track.started[row], track.finished[row]
        stretch = Stretch(track.queue, track.consumer, track.turn[row], *times, seq)
        if len(self._stretches) < MOST_LISTED + len(self._roles) + 1:
            self._stretches.append(stretch)
        return stretch

    def _overlap(self, other: Track, place: Place) -> None:
        self._result.overlaps += 1
        both = f"{other.consumer} and {place[0].consumer}"
        self._flag("overlap", f"{both} were at work on '{other.queue}' at once", place)

    def _follow_sequence(self, place: Place) -> None:
        track, row = place
        index, seq = track.sequence[row], track.seq[row]
        progress = self._progress[index]
        if progress is None:
            # A test run starts at 1. An application's numbers start wherever its logs do.
            low = 1 if self._names[index][1] is not None else seq
            progress = self._progress[index] = _Progress(low, low - 1, low - 1, place)
        in_replay, known = progress.last < progress.high, progress.distinct
        goes_on = progress.place is not place and _in_one_batch(progress.place, place)
        if not goes_on:
            self._follow_key(progress.place, place)

        if seq > progress.high:
            progress.skip(progress.high + 1, seq - 1, place)
            progress.high = seq
            progress.distinct += 1
            progress.unflagged_replay = None
            self._refuse_jump(progress)
            if in_replay and progress.place is not _LATE:
                self._reordered(place, f"came straight after a repeat of {progress.last}")
        elif seq < progress.low and self._may_predate_logs(progress, place):
            progress.distinct, progress.low = progress.distinct + progress.low - seq, seq
            self._repeat(progress, place)
            self._note_doubt(place, "follows later ones that were held", _BEFORE_THE_LOGS)
        elif progress.fill(seq, place):
            progress.distinct += 1
            self._reordered(place, f"was first handled after {progress.high}")
            place = _LATE
        elif (index, seq) in self._parked and not track.flags[row] & REDELIVERED:
            self._parked.remove((index, seq))
            if seq < progress.high:
                self._reordered(place, f"was parked, and then handled after {progress.high}")
                place = _LATE
        else:
            self._repeat(progress, place)
        if track.flags[row] & PARKED:
            self._parked.add((index, seq))
        self._follow_copies(progress, (track, row))
        if not track.flags[row] & INTERRUPTED:
            self._unfinished.pop((index, seq), None)
        elif progress.distinct > known:
            self._unfinished[index, seq] = track, row
        progress.last, progress.place = seq, place
        if not goes_on:
            progress.batch_from = seq

    def _follow_key(self, before: Place, place: Place) -> None:
        """One key can overlap on two partitions, or within one turn that works in parallel."""
        (other, other_row), (track, row) = before, place
        if before is _LATE or before is place or track.started[row] >= other.finished[other_row]:
            return
        if other.queue != track.queue:
            where = f"on '{track.queue}' while '{other.queue}' was at work on the one before"
        # An attempt that ends before the previous one began only shows a clock that was set back.
        elif (
            track.turn[row]
            and _in_one_turn(before, place)
            and track.finished[row] >= other.started[other_row]
        ):
            where = f"while {track.consumer} was at work on {other.seq[other_row]}"
        else:
            return
        self._result.overlaps += 1
        self._flag("overlap", f"{self._describe(place)} began {where}", place)

    def _repeat(self, progress: _Progress, place: Place) -> None:
        track, row = place
        seq = track.seq[row]
        self._result.repeated += 1
        if self._strict:
            self._flag("repeated", f"{self._describe(place)} was handled again", place)
        if progress.place is _LATE:
            return
        if seq > progress.last + 1 and not _only_gaps(progress, progress.last + 1, seq - 1):
            self._jump(progress, place)
        elif seq <= progress.last:
            if progress.jump and seq <= progress.jump[0]:
                progress.jump = None
            before, before_row = progress.place
            is_retry = (
                seq >= progress.batch_from
                and before.flags[before_row] & INTERRUPTED
                and not _in_one_batch(progress.place, place)
            )
            if _follows_copies(progress, place):
                progress.left_copies_at = max(progress.last, progress.left_copies_at or seq)
            elif _in_one_turn(progress.place, place) and not is_retry:
                self._reordered(place, f"came again after {progress.last}, with no failover")
            elif seq < progress.last and not track.flags[row] & REDELIVERED:
                progress.unflagged_replay = place

    def _may_be_inherited(self, place: Place) -> bool:
        """A worker reads each copy back before relying on it, so successors get it redelivered."""
        flags = place[0].flags[place[1]]
        return not self._history.shows_holding or bool(flags & HELD and flags & REDELIVERED)

    def _follow_copies(self, progress: _Progress, place: Place) -> None:
        """A turn handles the copies that it has inherited before anything else of their key."""
        if not self._may_be_inherited(place):
            progress.is_inherited, progress.left_copies_at = False, None
        elif not _may_share_turn(progress.place, place):
            progress.is_inherited, progress.left_copies_at = True, None

    def _may_predate_logs(self, progress: _Progress, place: Place) -> bool:
        """Whether this may repeat a message from before the logs, as keys can be held for long."""
        starts_anywhere = self._names[place[0].sequence[place[1]]][1] is None
        return starts_anywhere and self._history.shows_holding and _follows_copies(progress, place)

    def _returns_to_copies(self, progress: _Progress, place: Place) -> bool:
        """Whether a new turn repeats copies that the last turn handled, as their acks were lost."""
        track, row = place
        return (
            progress.left_copies_at is not None
            and track.seq[row] <= progress.left_copies_at
            and self._may_be_inherited(place)
            and not _in_one_turn(progress.place, place)
        )

    def _jump(self, progress: _Progress, place: Place) -> None:
        how = f"came straight after a repeat of {progress.last}"
        if not self._returns_to_copies(progress, place):
            self._reordered(place, how)
            return
        progress.jump = progress.jump or (progress.last, place)
        if not self._history.shows_holding:
            self._note_doubt(place, how, _ONLY_IF_HELD)

    def _refuse_jump(self, progress: _Progress) -> None:
        if progress.jump:
            (last, place), progress.jump = progress.jump, None
            self._reordered(place, f"came straight after a repeat of {last}")

    def _note_doubt(self, place: Place, how: str, why: str) -> None:
        track, row = place
        where = f"{track.file}:{track.line[row]}"
        self._doubt = self._doubt or f"at {where}, {self._describe(place)} {how}. {why}"

    def _reordered(self, place: Place, how: str) -> None:
        self._result.reordered += 1
        self._flag("reordered", f"{self._describe(place)} {how}", place)

    def _count_missing(self) -> None:
        result = self._result
        accounted: Counter[tuple[str, str | None]] = Counter()
        highest = []
        for index, progress in enumerate(self._progress):
            assert progress is not None
            highest.append(progress.high)
            name = self._names[index]
            if progress.unflagged_replay and progress.last < progress.high:
                self._reordered(progress.unflagged_replay, f"came again after {progress.high}")
            total = max(self._history.totals.get(index, progress.high), progress.high)
            result.messages += progress.distinct
            result.lost += total - progress.low + 1 - progress.distinct
            if self._history.run_counts:
                accounted[name[:2]] += total
            if progress.gaps:
                low, high, place = progress.gaps[0]
                self._flag("lost", f"{_span(low, high, name)} never handled", place)
            if total > progress.high:
                self._flag("lost", f"{_span(progress.high + 1, total, name)} {_PERHAPS_QUEUED}")
        for (index, seq), place in self._unfinished.items():
            result.messages -= 1
            # An unfinished last message of an open-ended sequence is simply where the logs end.
            if index in self._history.totals or seq < highest[index]:
                result.lost += 1
                self._flag("lost", f"{self._describe(place)} was begun, and never finished", place)
        for run, count in self._history.run_counts.items():
            if (absent := count - accounted[run]) > 0:
                result.lost += absent
                self._flag("lost", f"whole keys of run {run[1]} are {_PERHAPS_QUEUED}")

    def _describe(self, place: Place) -> str:
        track, row = place
        return f"message {track.seq[row]}{_of(self._names[track.sequence[row]])}"

    def _flag(self, kind: Kind, message: str, place: Place | None = None) -> None:
        first = self._result.first_violation
        if place is None:
            self._result.first_violation = first or Violation(kind, message)
            return
        track, row = place
        at = track.started[row]
        # With --strict, a record can be both repeated and reordered. Report the worse of the two.
        same_record = first and kind == "reordered" and first.kind == "repeated" and first.at == at
        if first is None or first.at is None or at < first.at or same_record:
            self._result.first_violation = Violation(kind, message, track.file, track.line[row], at)


def _in_one_turn(earlier: Place, later: Place) -> bool:
    (before, _), (track, row) = earlier, later
    if not _may_share_turn(earlier, later):
        return False
    # Where records name no turn, a new file or a redelivery is the only sign of a restart.
    return bool(track.turn[row]) or (before is track and not track.flags[row] & REDELIVERED)


def _may_share_turn(earlier: Place, later: Place) -> bool:
    (before, before_row), (track, row) = earlier, later
    return (
        earlier is not _LATE
        and before.consumer == track.consumer
        and before.turn[before_row] == track.turn[row]
    )


def _follows_copies(progress: _Progress, place: Place) -> bool:
    """Whether this record can be the first original that an earlier turn has left unacked."""
    track, row = place
    is_returned = bool(track.flags[row] & REDELIVERED)
    return progress.is_inherited and is_returned and _may_share_turn(progress.place, place)


def _in_one_batch(earlier: Place, later: Place) -> bool:
    """Two batches can start at the same time, so their end times are compared too."""
    (before, before_row), (track, row) = earlier, later
    return (
        earlier is not _LATE
        and bool(track.turn[row])
        and before.batch_of(before_row) == track.batch_of(row)
    )


def _only_gaps(progress: _Progress, low: int, high: int) -> bool:
    gaps = progress.gaps or []
    index = bisect_right(gaps, low, key=lambda gap: gap[0]) - 1
    return index >= 0 and gaps[index][1] >= high


def _of(name: Sequence) -> str:
    return f" of key '{name[2]}'" if name[2] is not None else ""


def _span(low: int, high: int, name: Sequence) -> str:
    if low == high:
        return f"message {low}{_of(name)} is"
    return f"messages {low}-{high}{_of(name)} are"
