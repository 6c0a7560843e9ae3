"""Tells an empty queue from statistics that only say so."""

from sacctl.core.observing.observation import Observation
from sacctl.core.observing.role import TAG_LAG

REPORT_TRAVELS = 1.0
"""A report can be on its way for a moment, and the API can answer with only a part of it."""
_TOO_OLD = "counts that are too old to show that it is empty"


class Reports:
    """Follows a quorum queue's revisions, until one is of a report made after the first look."""

    def __init__(self) -> None:
        self._revision: int | None = None
        self._rises = 0

    def is_fresh(self, revision: int | None) -> bool:
        """The first rise can be an earlier report that the API had not collected yet."""
        if revision is None:
            return False
        if self._revision is not None and revision != self._revision:
            # A fall is no report: the API has dropped the figures of a former leader.
            self._rises = self._rises + 1 if revision > self._revision else 0
        self._revision = revision
        return self._rises >= 2


class Drain:
    """Follows one queue over successive looks, until it is surely empty."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._reports = Reports()
        self._fresh_since: float | None = None

    def unmet(self, observation: Observation) -> str | None:
        """What the queue still has. None once fresh evidence shows nothing ready or unacked."""
        evidence, status = observation.evidence, observation.status
        statistics = evidence.statistics
        # A worker knows what it holds, but not what a consumer that has cancelled still does.
        unacked = status.unacked or statistics.unacked
        ready = status.ready or (statistics.ready if statistics.counts_are_live else status.ready)
        if ready != 0 or unacked != 0 or status.ready is None or statistics.withheld:
            self._since = self._fresh_since = None
            self._reports = Reports()
            if statistics.withheld:
                return f"{statistics.withheld:,} delayed, or waiting to be dead-lettered"
            counts = ((ready, "ready"), (unacked, "unacked"))
            known = [f"{count:,} {what}" for count, what in counts if count is not None]
            return " and ".join(known) if ready or unacked else "no count of its messages"
        if statistics.counts_are_live:
            return None
        if self._since is None:
            self._since = evidence.looked
        if statistics.rows is None:
            # With statistics off, a quorum queue whose leader answers still counts every 5 s.
            is_counting = status.type == "quorum" and evidence.live is not None
        else:
            is_counting = self._is_fresh(statistics.revision, evidence.looked)
        # Revisions alone can mislead: after a change of leader, two nodes hand in old reports.
        return None if is_counting and evidence.looked - self._since > TAG_LAG else _TOO_OLD

    def _is_fresh(self, revision: int | None, now: float) -> bool:
        assert self._since is not None
        if now - self._since < REPORT_TRAVELS or not self._reports.is_fresh(revision):
            self._fresh_since = None
        elif self._fresh_since is None:
            self._fresh_since = now
        return self._fresh_since is not None and now - self._fresh_since >= REPORT_TRAVELS
