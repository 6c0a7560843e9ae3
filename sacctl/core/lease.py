"""How long a worker can be sure that the broker has not replaced it."""

STALL = 0.6
"""A longer gap between two ticks means that the process stood still."""


def lease_term(heartbeat: int, disconnected_timeout: float | None) -> float:
    """RabbitMQ drops a silent client after two to three heartbeats, so stop short of two.

    A quorum queue also replaces a consumer whose node it has lost, after its own timeout.
    """
    term = 1.5 * heartbeat
    if disconnected_timeout is not None:
        term = min(term, max(1.0, 0.75 * disconnected_timeout))
    return term


class Lease:
    """Runs from the moment a ping was sent, once the broker has answered it."""

    def __init__(self, term: float, now: float) -> None:
        self.term = term
        self.expires = now
        self._last_tick = now
        self._doubted_at: float | None = None

    @property
    def in_doubt(self) -> bool:
        return self._doubted_at is not None

    def tick(self, now: float) -> None:
        if now - self._last_tick > STALL:
            self.doubt(now)
        self._last_tick = now

    def doubt(self, now: float) -> None:
        """After standing still, only a ping sent from now on shows that we hold the queue."""
        self._doubted_at = now

    def renew(self, ping_sent: float) -> None:
        self.expires = max(self.expires, ping_sent + self.term)
        if self._doubted_at is not None and ping_sent >= self._doubted_at:
            self._doubted_at = None

    def may_start(self, now: float) -> bool:
        return now < self.expires and self._doubted_at is None and now - self._last_tick <= STALL
