"""Where a turn gets its jobs from: a window, and its jobs that wait for another attempt."""

from dataclasses import dataclass, field

from sacctl.core.working.window import Window


@dataclass(eq=False, slots=True)
class Lane:
    window: Window
    is_open: bool = False
    """Nothing starts until the worker knows that it would pass no held message."""
    retries: list[tuple[float, int]] = field(default_factory=list)
    """A heap of the ids of the jobs that are waiting, by when they are due."""

    def is_retry_due(self, now: float) -> bool:
        return bool(self.retries) and self.retries[0][0] <= now
