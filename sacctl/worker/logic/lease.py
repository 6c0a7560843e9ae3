"""How long a worker can be sure that the broker has not replaced it."""

from sacctl.rabbit.behaviour import SPLIT_HORIZON

STALL = 0.6
"""A longer gap between two ticks means that the process stood still."""
PROOFS_PER_TERM = 6
SHORTEST_TERM = 0.375


class Lease:
    """Each proof extends the lease, counted from when it was asked for. A lapse is final."""

    def __init__(self, term: float, now: float) -> None:
        self.term = term
        self.expires = now + term
        self._proven = self._renewed = self._last_tick = self._excused_until = now
        self._doubted_at: float | None = now

    def tick(self, now: float) -> float:
        """Returns for how long the process has stood still."""
        gap, self._last_tick = now - self._last_tick, now
        if gap <= STALL:
            return 0.0
        self.doubt(now)
        return gap

    def doubt(self, now: float) -> None:
        """After standing still, only a proof asked for from now on shows that we hold the queue."""
        self._doubted_at = now

    def renew(self, asked: float, now: float) -> None:
        if now < self.expires:
            self._proven = max(self._proven, asked)
            self._extend(asked)
            if self._doubted_at is not None and asked >= self._doubted_at:
                self._doubted_at = None

    def keep_alive(self, asked: float, now: float) -> None:
        """A mere round trip keeps an idle worker's connection, but gives no right to work."""
        if now < self.expires:
            self._extend(asked)

    def excuse(self, now: float, successors_patience: float | None) -> None:
        """Extend the lease while a large message is arriving, and proofs wait behind it.

        That shows a live connection, but not the role. So work that is under way may go on only for
        as long as a successor would wait for it. With no such work, `successors_patience` is None.
        """
        if now < self.expires:
            until = now + self.term / 2
            if successors_patience is not None:
                until = min(until, self._proven + min(successors_patience, SPLIT_HORIZON))
            self._excused_until = until
            self.expires = max(self.expires, until)

    def may_start(self, now: float) -> bool:
        # A ping or an excuse can have moved the expiry beyond the time that a successor waits for.
        return (
            now < self.expires <= self._proven + self.term
            and self._doubted_at is None
            and now - self._last_tick <= STALL
        )

    def is_proven_since(self, moment: float) -> bool:
        return self._proven >= moment

    def is_overdue(self, asked: float, now: float) -> bool:
        """Whether one queue has owed a proof for too long, whatever the others say."""
        return now >= max(asked + self.term, self._excused_until)

    def is_running_out(self, asked: float, now: float) -> bool:
        return now - min(asked, self._renewed) > self.term * 2 / 3

    def _extend(self, asked: float) -> None:
        self._renewed = max(self._renewed, asked)
        self.expires = max(self.expires, asked + self.term)
