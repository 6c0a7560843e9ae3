"""State that all of a worker's queues share: its quota, outages, and keys across partitions."""

from dataclasses import dataclass, field
from math import inf

from sacctl.base.text import shorten
from sacctl.rabbit.protocol import Identity
from sacctl.worker.logic.actions import Action
from sacctl.worker.logic.job import Job
from sacctl.worker.logic.options import Options

MOST_KEYS_REMEMBERED = 10_000
REPORTED_FOR = 3600.0
TOLD_IN_FULL = 3
"""Once more messages than this fail with no success in between, only some failures are printed."""
BETWEEN_LINES = 10.0
LASTING_TROUBLE = 2.0
"""How long trouble has to last before it is worth a failover."""


class Spread:
    """Finds keys that arrive on several partitions, and keeps them from running on two at once."""

    def __init__(self) -> None:
        self._at_work: set[str | None] = set()
        self._claims: dict[Job, set[str | None]] = {}
        self._places: dict[int, str] = {}
        """By the hash of a recent key, the partition on which it was last seen."""
        self._found: dict[str, tuple[str, float]] = {}

    def note(self, job: Job, queue: str, now: float) -> str | None:
        """The first time that this partition shares a key with another, returns that key."""
        if len(self._places) > MOST_KEYS_REMEMBERED:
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


class Outage:
    """Tracks failures that may be the destination's fault rather than a message's."""

    def __init__(self) -> None:
        self.last_success_began = -inf
        self.paused_until = 0.0
        """The time before which the destination has asked to be sent nothing."""
        self.trouble: str | None = None
        """Why this worker's own destination cannot take messages, though another's may."""
        self.trouble_since = inf
        self.given_up: dict[str, dict[str, tuple[int, int]]] = {}
        """By queue and first message, the failed attempts and size of each job that we left during
        trouble. The message may have crashed the service, so its attempts must not restart at 0."""
        self._failing: set[Job] = set()
        """The jobs that have failed since the last success."""
        self._quiet_until = 0.0

    def note_trouble(self, trouble: str | None, now: float) -> None:
        self.trouble = trouble
        self.trouble_since = inf if trouble is None else min(self.trouble_since, now)

    def line_for(self, job: Job, text: str, now: float) -> str:
        """The line to print for this failure. In an outage, it is empty for most failures."""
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
        """Returns how many jobs have failed since the last success, perhaps due to an outage."""
        self.last_success_began = max(self.last_success_began, began)
        count = sum(job.may_be_victim for job in self._failing) if self._failing else 0
        self._failing.clear()
        return count


class Quota:
    """Counts work across all queues, for `--count`, `--parallel` and `--max-parked`."""

    def __init__(self, limit: int | None = None, parallel: int | None = None) -> None:
        self.limit, self.parallel = limit, parallel
        self.started = self.finished = self.parked_in_a_row = 0
        self.at_work = 0
        """Jobs that are being handled or parked."""
        self.lagging = 0
        """With `--hold`, how many of those jobs are held or are retries."""

    def room(self, wanted: int) -> int:
        return wanted if self.limit is None else min(wanted, self.limit - self.started)

    @property
    def is_full(self) -> bool:
        return self.parallel is not None and self.at_work >= self.parallel

    @property
    def may_lag(self) -> bool:
        """Lagging jobs never get the last handler, and at most half while other jobs run."""
        if self.parallel is None or not self.lagging:
            return True
        others_work = self.at_work > self.lagging
        return self.lagging < (self.parallel // 2 if others_work else self.parallel - 1)

    @property
    def met(self) -> bool:
        return self.limit is not None and self.finished >= self.limit


@dataclass(slots=True)
class Context:
    identity: Identity
    options: Options
    quota: Quota
    outage: Outage = field(default_factory=Outage)
    spread: Spread = field(default_factory=Spread)
    room_for_headers: float = inf
    """How large a message's properties can be on this connection."""
    now: float = 0.0
    """The time of the event that is being handled."""
    actions: list[Action] = field(default_factory=list)
    """The actions that this event has caused so far."""

    def do(self, action: Action) -> None:
        self.actions.append(action)
