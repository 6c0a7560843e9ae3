"""Which failing keys may be moved aside. An outage must not empty the queue into `QUEUE.held`."""

from sacctl.core.working.context import Context
from sacctl.core.working.job import Job, Step
from sacctl.core.working.window import Window

FAILING_FOR = 1.0
"""A key that recovers sooner, and takes little room meanwhile, is not worth moving."""
MOST_ON_TRIAL = 3
TRIAL_MESSAGES, TRIAL_PERIOD = 500, 30.0
"""While nothing shows that other keys would succeed, so many are moved in so long."""


class Trial:
    """A key that has filled the window leaves nothing else to try, until some of it is moved."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._keys: set[str] = set()
        self._began = self._renewed = 0.0
        self._left = 0
        self._others_fail = False

    @property
    def keys(self) -> set[str]:
        if self._keys and self._context.outage.last_success_began >= self._began:
            self._keys = set()
        return self._keys

    def begin(self, keys: set[str]) -> None:
        self._keys, self._left = keys, TRIAL_MESSAGES
        self._began = self._renewed = self._context.now

    def choose(self, jobs: list[Job], window: Window, prefetch: int) -> list[Job]:
        """Those of the window's jobs whose keys are to be held now."""
        now = self._context.now
        failing = {key: job for job in jobs if (key := _failing_key(job)) is not None}
        waiting = [job for job in failing.values() if job.step is Step.WAITING]
        is_crowded = 2 * sum(len(window.of_key(key)) for key in failing) >= (prefetch or 10**9)
        suspects = {key for key, job in failing.items() if not job.fails_alone}
        self._others_fail = bool(suspects - self.keys)
        is_stuck = 0 < prefetch <= len(window.held) and not window.can_start
        all_keep_failing = len(failing) == len(jobs) and all(job.attempt > 1 for job in jobs)
        if is_stuck and all_keep_failing and not self.keys and 0 < len(suspects) <= MOST_ON_TRIAL:
            self.begin(suspects)
            self._others_fail = False
        return [
            job
            for job in waiting
            if job.delivery.key in self.keys
            or (job.fails_alone and (is_crowded or now - job.taken >= FAILING_FOR))
        ]

    def allow(self, key: str, wanted: int) -> int:
        """How many more of this key's messages may be moved."""
        if key not in self.keys:
            return wanted
        if self._context.now >= self._renewed + TRIAL_PERIOD:
            self._renewed, self._left = self._context.now, TRIAL_MESSAGES
        allowed = 0 if self._others_fail else min(wanted, self._left)
        self._left -= allowed
        return allowed


def _failing_key(job: Job) -> str | None:
    return job.delivery.key if job.first_failed is not None and not job.must_park else None
