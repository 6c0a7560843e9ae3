"""Whether more reaches a queue than its bindings bring.

A *tap* is a temporary queue with the same bindings. What the queue gets beyond the tap's
share was sent to it by name. AMQP 1.0 publishers and dead letters count in no publish rate, so the
queue's depth, and what its consumers finish, are compared with the tap too.
"""

from dataclasses import dataclass

from sacctl.status.logic.role import TAG_LAG

READINGS_THAT_AGREE = 3
"""One reading is not enough, as the API can answer in the middle of an update."""


@dataclass(frozen=True)
class Reading:
    at: float
    """Seconds since the tap was bound."""
    tapped: int
    """How many messages the tap has got, counted live and after the other figures."""
    tap_revision: int | None
    depth: int
    """The larger of the live ready count and the statistics' ready plus unacked."""
    finished: int
    published_beyond_tap: int
    """A channel reports its publishes to both queues at once, so this is exact."""


class Inflow:
    def __init__(self) -> None:
        self.baseline: Reading | None = None
        """The first reading whose statistics hold all that came before the tap."""
        self._revisions: set[int | None] = set()
        self._deepest = 0
        self._surpluses: list[int] = []

    @property
    def by_name(self) -> int:
        """How many messages have surely been sent to the queue by name since the baseline."""
        latest = self._surpluses[-READINGS_THAT_AGREE:]
        return max(0, min(latest)) if len(latest) == READINGS_THAT_AGREE else 0

    def add(self, reading: Reading) -> None:
        if (base := self.baseline) is None:
            self._deepest = max(self._deepest, reading.depth)
            self._revisions.add(reading.tap_revision)
            # The tap's second report shows that an interval has passed, however long that is.
            if reading.at > TAG_LAG and len(self._revisions - {None}) > 1:
                self.baseline = reading
            return
        arrived = max(reading.depth, reading.finished - base.finished) - self._deepest
        published = reading.published_beyond_tap - base.published_beyond_tap
        self._surpluses.append(max(arrived - reading.tapped, published))
