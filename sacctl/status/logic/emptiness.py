"""Decides whether a queue is empty: nothing ready, unacked, delayed or held."""

from dataclasses import dataclass

from sacctl.base.errors import CannotTell, Unknown
from sacctl.rabbit.statistics import TAG_LAG, Reports
from sacctl.status.logic.observation import Observation

_REPORT_DELAY = 1.0
"""How long a queue's statistics take to reach the API, which meanwhile can show a part of them."""


@dataclass(frozen=True)
class Empty:
    pass


@dataclass(frozen=True)
class NotEmpty:
    cause: str


class Emptiness:
    """Follows one queue over successive looks, which have to come from a survey `for_drain`."""

    def __init__(self) -> None:
        self._start_over()

    def judge(self, seen: Observation) -> Empty | NotEmpty | Unknown:
        name, held = seen.status.name, seen.status.held
        verdict = _by_this_look(seen)
        if not isinstance(verdict, Empty):
            self._start_over()
        elif not self._is_fresh(seen):
            verdict = Unknown(
                CannotTell(f"'{name}' has counts that are too old to show that it is empty")
            )
        if held and not isinstance(verdict, NotEmpty):
            if held.doubt:
                return Unknown(CannotTell(f"'{name}' may have held messages: {held.doubt}"))
            return NotEmpty(f"'{name}' has held messages: {held.amount}")
        return verdict

    def _start_over(self) -> None:
        self._since: float | None = None
        self._fresh_since: float | None = None
        self._reports = Reports()

    def _is_fresh(self, seen: Observation) -> bool:
        statistics, now = seen.evidence.statistics, seen.evidence.looked
        if statistics.counts_are_live:
            return True
        self._since = now if self._since is None else self._since
        # Revisions alone can mislead: after a change of leader, two nodes send old statistics.
        is_past_old_reports = now - self._since > TAG_LAG
        if statistics.rows is None:
            # With statistics off, a quorum queue whose leader answers still counts every 5 s.
            is_counting = seen.status.type == "quorum" and seen.evidence.live is not None
            return is_counting and is_past_old_reports
        if now - self._since >= _REPORT_DELAY:
            self._reports.note(statistics.revision)
        if statistics.revision is None or not self._reports.has_fresh_counts:
            self._fresh_since = None
            return False
        self._fresh_since = now if self._fresh_since is None else self._fresh_since
        return is_past_old_reports and now - self._fresh_since >= _REPORT_DELAY


def _by_this_look(seen: Observation) -> Empty | NotEmpty | Unknown:
    """Only live counts prove that there are messages. The statistics may be of ones long gone."""
    status, statistics, live = seen.status, seen.evidence.statistics, seen.evidence.live
    # A worker knows its own unacked messages, but not those of a consumer that has cancelled.
    unacked = status.unacked or statistics.unacked
    ready = status.ready or (statistics.ready if statistics.counts_are_live else status.ready)
    counts = (ready, "ready"), (unacked, "unacked")
    what = " and ".join(f"{count:,} {kind}" for count, kind in counts if count is not None)
    if statistics.withheld:
        what = f"{statistics.withheld:,} delayed, or waiting to be dead-lettered"
    elif ready == unacked == status.ready == 0:
        return Empty()
    elif not (ready or unacked):
        what = "no count of its messages"
    if (live and live.ready) or (statistics.counts_are_live and (ready or unacked)):
        return NotEmpty(f"'{status.name}' has {what}")
    return Unknown(CannotTell(f"'{status.name}' has {what}"))
