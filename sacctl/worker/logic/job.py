"""A job: the message or batch that a destination is given, from its first attempt to its ack."""

from dataclasses import dataclass, field
from enum import Enum, auto

from sacctl.base.text import shorten
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.protocol import InHand


class Step(Enum):
    WAITING = auto()
    RUNNING = auto()
    PARKING = auto()
    RECORDING = auto()


@dataclass(eq=False, slots=True)
class Job:
    keys: set[str | None]
    """The keys that the job has reserved, including those of its `rest`."""
    deliveries: list[Delivery]
    taken: float
    rest: list[Delivery] = field(default_factory=list)
    """The messages that come after this part, if a batch has been split."""
    step: Step = Step.WAITING
    due: float = 0.0
    """When the next attempt is due."""
    attempt: int = 0
    attempted: float = 0.0
    """When the last attempt began, moved forward by any time for which the process was frozen."""
    attempted_size: int = 1
    is_starting: bool = False
    """Whether that attempt still waits for its handler to start."""
    is_interrupted: bool = False
    """Whether the attempt that is running has been told to end."""
    last_error: str | None = None
    setbacks: int = 0
    """Tries that went wrong through no fault of the message."""
    must_park: bool = False
    first_failed: float | None = None
    fails_alone: bool = False
    is_throttled: bool = False
    """Whether the destination has asked for a pause, which applies to this job's key alone."""
    is_moving: bool = False
    """Whether its messages are on their way to `QUEUE.held`."""
    is_lagging: bool = False
    """Whether its attempt counts towards the share of handlers for held keys and retries."""
    id: int = field(init=False)
    """The original delivery tag of its first message, which gives its place in the queue."""

    def __post_init__(self) -> None:
        self.id = self.deliveries[0].tag

    @property
    def may_be_victim(self) -> bool:
        """Whether an outage may explain its failures. It cannot if others succeeded meanwhile."""
        return not (self.fails_alone or self.is_throttled)

    @property
    def is_failing(self) -> bool:
        return self.first_failed is not None or self.is_throttled

    @property
    def delivery(self) -> Delivery:
        return self.deliveries[0]

    @property
    def is_held(self) -> bool:
        return self.deliveries[0].is_held

    @property
    def message_id(self) -> str | None:
        return self.delivery.properties.get("message_id")

    @property
    def size(self) -> int:
        return len(self.deliveries) + len(self.rest)

    def split(self, count: int) -> None:
        """Keep the first `count` messages, and move the others to the front of `rest`."""
        self.deliveries, self.rest = self.deliveries[:count], self.deliveries[count:] + self.rest

    def sequel(self, now: float) -> "Job":
        """The job for the batch's next part, once this part is done. It may be twice as large."""
        job = Job(self.keys, self.rest, now)
        job.split(2 * self.attempted_size)
        return job

    def describe(self, now: float, is_head: bool) -> InHand:
        return InHand(
            message=shorten(self.delivery.label),
            age=round(now - self.taken, 3),
            attempt=self.attempt or 1,
            last_error=self.last_error,
            message_id=self.message_id,
            is_head=is_head,
            identity=self.delivery.identity,
            batch=self.size if self.size > 1 else None,
            fails_alone=self.fails_alone,
            key=self.delivery.key and shorten(self.delivery.key),
        )

    def note_failure(self, reason: str, now: float, last_success_began: float) -> None:
        """Blame the job itself only if an attempt that began after its first failure succeeded."""
        self.last_error = reason
        if self.first_failed is None:
            self.first_failed = now
        self.fails_alone = last_success_began >= self.first_failed and now > self.first_failed
