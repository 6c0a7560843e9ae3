"""Where a turn gets its jobs from: a window, and its jobs that wait for another attempt."""

from heapq import heapify, heappop, heappush

from sacctl.core.working.job import Job
from sacctl.core.working.window import Window


class Lane:
    def __init__(self, window: Window, is_open: bool = False) -> None:
        self.window = window
        self.is_open = is_open
        """Nothing starts until the worker knows that it would pass no held message."""
        self.retries: list[tuple[float, int, Job]] = []
        """A heap of the jobs that are waiting, by when they are due and then by id."""

    def is_retry_due(self, now: float) -> bool:
        return bool(self.retries) and self.retries[0][0] <= now

    def put_off(self, job: Job) -> None:
        heappush(self.retries, (job.due, job.id, job))

    def next_retry(self) -> Job:
        return heappop(self.retries)[2]

    def remove(self, job: Job) -> None:
        self.retries.remove((job.due, job.id, job))
        heapify(self.retries)

    def hurry(self, now: float) -> bool:
        """Make jobs due now if an outage may be why they failed. True if any was not yet due."""
        late = [job for due, _, job in self.retries if due > now and _may_be_victim(job)]
        for job in late:
            job.due = now
        if late:
            self.retries = sorted((job.due, job.id, job) for _, _, job in self.retries)
        return bool(late)


def _may_be_victim(job: Job) -> bool:
    """A job that has failed while others succeeded is no victim of an outage."""
    return job.attempt + job.setbacks > 1 and not job.fails_alone
