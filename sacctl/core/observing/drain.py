"""Tells an empty queue from statistics that only say so."""

from sacctl.core.observing.observation import Observation
from sacctl.core.observing.role import TAG_LAG

FRESH_REVISION = 3
"""How many revisions to wait for. The second can still be a report from before the first look."""
REPORT_TRAVELS = 1.0
"""A report can be on its way for a moment, and the API can answer with only a part of it."""
_TOO_OLD = "counts that are too old to show that it is empty"


class Drain:
    """Follows one queue over successive looks, until it is surely empty."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._revisions: set[int] = set()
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
            self._revisions.clear()
            if statistics.withheld:
                return f"{statistics.withheld:,} delayed, or waiting to be dead-lettered"
            counts = ((ready, "ready"), (unacked, "unacked"))
            known = [f"{count:,} {what}" for count, what in counts if count is not None]
            return " and ".join(known) if ready or unacked else "no count of its messages"
        if statistics.counts_are_live:
            return None
        if self._since is None:
            self._since = evidence.looked
        if statistics.revision is not None:
            return None if self._is_fresh(statistics.revision, evidence.looked) else _TOO_OLD
        # With statistics off, a quorum queue whose leader answers still counts every 5 s.
        is_counting = status.type == "quorum" and evidence.live is not None
        return None if is_counting and evidence.looked - self._since > TAG_LAG else _TOO_OLD

    def _is_fresh(self, revision: int, now: float) -> bool:
        assert self._since is not None
        if self._fresh_since is None and now - self._since >= REPORT_TRAVELS:
            self._revisions.add(revision)
            self._fresh_since = now if len(self._revisions) >= FRESH_REVISION else None
        return self._fresh_since is not None and now - self._fresh_since >= REPORT_TRAVELS
