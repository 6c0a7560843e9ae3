"""Where a turn gets its jobs from: a window, and its jobs that wait for another attempt."""

from heapq import heappop, heappush
from itertools import count

from sacctl.worker.logic.job import Job
from sacctl.worker.logic.window import Window


class Lane:
    def __init__(self, window: Window, is_open: bool = False) -> None:
        self.window = window
        self.is_open = is_open
        """Nothing starts until the worker knows that it would pass no held message."""
        self.waiting: dict[Job, int] = {}
        """The jobs that wait for another attempt, each with the number of its entry in the heap."""
        self._heap: list[tuple[float, int, int, Job]] = []
        """By when they are due and then by id. An outdated entry stays until its turn."""
        self._victims: set[Job] = set()
        self._numbers = count()

    @property
    def can_take(self) -> bool:
        return self.is_open and self.window.can_start

    def is_retry_due(self, now: float) -> bool:
        heap = self._heap
        while heap and self.waiting.get(heap[0][3]) != heap[0][2]:
            heappop(heap)
        return bool(heap) and heap[0][0] <= now

    def put_off(self, job: Job) -> None:
        self.waiting[job] = number = next(self._numbers)
        heappush(self._heap, (job.due, job.id, number, job))
        if job.attempt + job.setbacks > 1 and job.may_be_victim:
            self._victims.add(job)

    def next_retry(self) -> Job:
        """Only after `is_retry_due`."""
        self.remove(job := heappop(self._heap)[3])
        return job

    def remove(self, job: Job) -> None:
        del self.waiting[job]
        self._victims.discard(job)

    def hurry(self, now: float) -> bool:
        """Make jobs due now if an outage may be why they failed. True if any was not yet due."""
        late = sorted((job for job in self._victims if job.due > now), key=lambda job: job.id)
        for job in late:
            job.due = now
            self.put_off(job)
        self._victims = set()
        return bool(late)
