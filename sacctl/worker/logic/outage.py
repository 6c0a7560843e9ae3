"""What a worker's failures have in common, when the cause is not in any one message."""

from math import inf

from sacctl.worker.logic.job import Job

TOLD_IN_FULL = 3
"""While more messages than this fail and none succeeds, only some failures get a line."""
BETWEEN_LINES = 10.0
LASTING = 2.0
"""How long trouble has to last, as a service that is back sooner is not worth a failover."""


class Outage:
    def __init__(self) -> None:
        self.last_success_began = -inf
        self.paused_until = 0.0
        """The time before which the destination has asked to be sent nothing."""
        self.trouble: str | None = None
        """Why this worker's own destination cannot take messages, though another's may."""
        self.trouble_since = inf
        self.given_up: dict[str, dict[str, tuple[int, int]]] = {}
        """The failed attempts and size of each job that the worker left while unfit, by queue and
        first message. The message may have brought the service down, and so must not start anew."""
        self._failing: set[Job] = set()
        """The jobs that have failed since the last success."""
        self._quiet_until = 0.0

    def note_trouble(self, trouble: str | None, now: float) -> None:
        self.trouble = trouble
        self.trouble_since = inf if trouble is None else min(self.trouble_since, now)

    def line_for(self, job: Job, text: str, now: float) -> str:
        """What to tell people of this failure, if anything."""
        self._failing.add(job)
        if len(self._failing) <= TOLD_IN_FULL or not text:
            return text
        if now < self._quiet_until:
            return ""
        self._quiet_until = now + BETWEEN_LINES
        count = len(self._failing)
        return (
            f"{text}. {count:,} messages fail and none succeeds, so most failures are not printed"
        )

    def forget(self, job: Job) -> None:
        self._failing.discard(job)

    def note_success(self, began: float) -> int:
        """Returns how many jobs had failed since the previous success, and might be victims."""
        self.last_success_began = max(self.last_success_began, began)
        count = sum(job.may_be_victim for job in self._failing) if self._failing else 0
        self._failing.clear()
        return count
