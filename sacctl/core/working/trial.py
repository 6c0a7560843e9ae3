"""Which failing keys may be moved aside. An outage must not empty the queue into `QUEUE.held`."""

from sacctl.core.working.context import Context
from sacctl.core.working.job import Job, Step
from sacctl.core.working.window import Window

FAILING_FOR = 1.0
"""A key that recovers sooner, and takes little room meanwhile, is not worth moving."""
SPARE_KEYS = 20
"""This many keys can be held in a row. Each further one needs a success, to rule out an outage."""
MOST_ON_TRIAL = 3
TRIAL_MESSAGES, TRIAL_PERIOD = 500, 30.0
"""Until another key is seen to succeed, at most this many messages are moved in each period."""
WIDER_AFTER = 10.0
MOST_TRIED_KEYS, MOST_TRIED_MESSAGES = 10, 1000
"""After `WIDER_AFTER` with nothing else to try, a trial takes in more keys, up to these totals."""


class Trial:
    """Moves part of a failing key that fills the window, to find out whether other keys succeed."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._keys: set[str] = set()
        self._began = self._renewed = 0.0
        self._left = 0
        self._spare, self._successes = SPARE_KEYS, context.outage.successes
        self._others_fail = self._is_spent = self._has_stalled = False

    @property
    def keys(self) -> set[str]:
        if self._keys and self._context.outage.last_success_began >= self._began:
            self._keys = set()
        return self._keys

    @property
    def has_given_up(self) -> bool:
        """Whether the trial moves no more messages until something succeeds."""
        return self._has_stalled or (self._is_spent and bool(self.keys))

    def begin(self, keys: set[str]) -> None:
        self._keys, self._left, self._is_spent = keys, TRIAL_MESSAGES, False
        self._began = self._renewed = self._context.now

    def choose(self, jobs: list[Job], window: Window, prefetch: int) -> list[Job]:
        """The window's jobs whose keys are to be held now."""
        now = self._context.now
        failing = {key: job for job in jobs if (key := _failing_key(job)) is not None}
        suspects = {key for key, job in failing.items() if not job.fails_alone} - self.keys
        all_keep_failing = len(failing) == len(jobs) and all(job.attempt > 1 for job in jobs)
        is_stuck = all_keep_failing and not window.can_start
        stuck_for = now - max((job.taken for job in jobs), default=now) if is_stuck else 0
        is_full = 0 < prefetch <= len(window.held)
        may_begin = is_stuck and is_full and not self.keys and len(suspects) <= MOST_ON_TRIAL
        may_widen = stuck_for >= WIDER_AFTER and len(suspects | self.keys) <= MOST_TRIED_KEYS
        if suspects and (may_begin or may_widen):
            self.begin(suspects | self.keys)
        self._others_fail = bool(suspects - self.keys)
        room = self._room()
        self._has_stalled = stuck_for >= TRIAL_PERIOD and (self._others_fail or not room)

        waiting = [job for job in failing.values() if job.step is Step.WAITING]
        is_crowded = 2 * sum(len(window.of_key(key)) for key in failing) >= (prefetch or 10**9)
        alone = [
            job
            for job in waiting
            if job.fails_alone
            and job.delivery.key not in self.keys
            and (is_crowded or now - job.taken >= FAILING_FOR)
        ]
        return [job for job in waiting if job.delivery.key in self.keys] + alone[:room]

    def _room(self) -> int:
        earned = self._context.outage.successes - self._successes
        self._successes += earned
        self._spare = min(SPARE_KEYS, self._spare + earned)
        return max(0, self._spare)

    def note_held(self) -> None:
        self._spare -= 1

    def allow(self, key: str, wanted: int, on_trial: int) -> int:
        """How many more of this key's messages may be moved, with `on_trial` moved already."""
        if key not in self.keys:
            return wanted
        if self._context.now >= self._renewed + TRIAL_PERIOD:
            self._renewed, self._left = self._context.now, TRIAL_MESSAGES
        if len(self.keys) > MOST_ON_TRIAL:
            wanted = min(wanted, max(0, MOST_TRIED_MESSAGES - on_trial))
            self._is_spent = on_trial >= MOST_TRIED_MESSAGES
        allowed = 0 if self._others_fail else min(wanted, self._left)
        self._left -= allowed
        return allowed


def _failing_key(job: Job) -> str | None:
    return job.delivery.key if job.first_failed is not None and not job.must_park else None
