"""Keys whose messages come through several partitions of a group, which keeps no order for them."""

from sacctl.base.text import shorten
from sacctl.worker.logic.job import Job

MOST_REMEMBERED = 10_000
REPORTED_FOR = 3600.0


class Spread:
    def __init__(self) -> None:
        self._at_work: set[str | None] = set()
        self._claims: dict[Job, set[str | None]] = {}
        self._places: dict[int, str] = {}
        """By the hash of a recent key, the partition on which it was last seen."""
        self._found: dict[str, tuple[str, float]] = {}

    def note(self, job: Job, queue: str, now: float) -> str | None:
        """Returns a key of the job that another partition has had, if that is news for this one."""
        if len(self._places) > MOST_REMEMBERED:
            self._places = {}
        is_news = queue not in self._found
        for key in filter(None, job.keys):
            if self._places.get(hash(key), queue) != queue:
                self._found[queue] = shorten(key, 80), now
            self._places[hash(key)] = queue
        return self._found[queue][0] if is_news and queue in self._found else None

    def split_keys(self, now: float) -> dict[str, str]:
        return {queue: key for queue, (key, at) in self._found.items() if now - at < REPORTED_FOR}

    def claim(self, job: Job) -> bool:
        """False while one of the job's keys is being handled on another partition."""
        keys = job.keys - {None}
        if is_free := self._at_work.isdisjoint(keys):
            self._at_work |= keys
            self._claims[job] = keys
        return is_free

    def release(self, job: Job) -> None:
        self._at_work -= self._claims.pop(job)
