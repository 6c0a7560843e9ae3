"""When `--hold` moves a key, so that one that fails, is throttled or is slow delays only itself.

Such a key is moved aside once it fills the prefetch while a handler is idle, and a failing or
throttled one also after `BEHIND` seconds. At most `IN_A_ROW` messages are moved until another key
succeeds, and then `TRICKLE` a second, so that an outage does not empty the queue into `QUEUE.held`.
"""

from collections.abc import Callable

from sacctl.worker.logic.context import Context
from sacctl.worker.logic.job import Job, Step

PACE = 0.1
"""How long a message may take before its key starts to fall behind."""
SLOW = 0.5
"""A key that is this far behind is slow. A brief hiccup in a busy key stays below it."""
BEHIND = 1.0
"""A key that has failed for so long is moved even from a quiet queue."""
IN_A_ROW, TRICKLE = 6000, 5.0


def overrun(job: Job, now: float) -> float:
    """By how much the job's last attempt has taken longer than the `PACE` allows."""
    return now - job.attempted - PACE * len(job.deliveries)


class Delays:
    """How far each key has fallen behind the `PACE`. Waiting for a handler does not count."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._by_key: dict[str | None, float] = {}

    def is_behind(self, job: Job) -> bool:
        now = self._context.now
        if job.is_failing:
            return max(now, job.due) - job.taken >= BEHIND
        is_running = job.step is Step.RUNNING and not job.is_starting
        running = overrun(job, now) if is_running else 0.0
        return self._by_key.get(job.delivery.key, 0.0) + max(running, 0.0) >= SLOW

    def is_slow(self, key: str | None) -> bool:
        return self._by_key.get(key, 0.0) >= SLOW

    def note_finished(self, job: Job, has_more: Callable[[str | None], bool]) -> None:
        over = overrun(job, self._context.now)
        if over > 0 or self._by_key:
            for key in job.keys:
                delay = self._by_key.pop(key, 0.0) + over
                if delay > 0 and has_more(key):
                    self._by_key[key] = min(delay, 2 * SLOW)  # Capped, so that a key recovers fast.


class TimeShare:
    """Gives one kind of job no more of the handlers' time than the rest, while both have work."""

    def __init__(self) -> None:
        self._ahead = 0.0

    def note(self, seconds: float, is_of_that_kind: bool) -> None:
        seconds = max(seconds, 1e-6)  # So that both kinds alternate even on a coarse clock.
        self._ahead = max(0.0, self._ahead + (seconds if is_of_that_kind else -seconds))

    def yields(self, has_rival: bool) -> bool:
        """Whether a job of that kind has to let another go first."""
        self._ahead *= has_rival
        return self._ahead > 0


class Allowance:
    """How many more messages of keys that fail, are throttled or are slow may be moved."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.renew()

    @property
    def left(self) -> float:
        return min(IN_A_ROW, self._left + TRICKLE * (self._context.now - self._since))

    def renew(self, left: float = IN_A_ROW) -> None:
        self._left, self._since, self.has_run_out = left, self._context.now, left < 1

    def spend(self, count: int) -> None:
        self._left, self._since = self.left - count, self._context.now
        self.has_run_out |= self._left < 1
