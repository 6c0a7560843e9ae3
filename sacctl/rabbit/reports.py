"""Tells figures that a queue has reported since a given moment from older ones.

The API does not say how old its figures are, but each report has a higher revision.
"""


class Reports:
    """Follows one queue's revisions. The moment is that of the first one noted."""

    def __init__(self) -> None:
        self._revision: int | None = None
        self._rises = 0

    def note(self, revision: int | None) -> None:
        if revision is None:
            return
        if self._revision is not None and revision != self._revision:
            # A fall is no report: the API has dropped the figures of a former leader.
            self._rises = self._rises + 1 if revision > self._revision else 0
        self._revision = revision

    @property
    def has_fresh_counts(self) -> bool:
        """The first rise can be an earlier report that the API had not collected yet."""
        return self._rises >= 2

    @property
    def has_all_figures(self) -> bool:
        """The API collects the size and the counters apart, so they can be a collection behind."""
        return self._rises >= 3
