"""A message in hand, from its first attempt to its ack."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

from sacctl.core.durations import backoff, format_duration
from sacctl.core.messages import Delivery
from sacctl.core.protocol import InHand
from sacctl.core.records import Record
from sacctl.core.text import shorten
from sacctl.core.working.orders import Tell

if TYPE_CHECKING:
    from sacctl.core.working.turn import Turn

FIRST_RETRY, LONGEST_RETRY = 0.1, 30.0


class Step(Enum):
    WAITING = auto()
    RUNNING = auto()
    PARKING = auto()
    WRITING = auto()
    OVER = auto()


@dataclass(eq=False, slots=True)
class Handling:
    turn: "Turn"
    key: str | None
    deliveries: list[Delivery]
    """Several only with no handler, when one write takes them all."""
    taken: float
    step: Step = Step.WAITING
    attempt: int = 0
    attempted: float = 0.0
    """When the last attempt began."""
    started: float = 0.0
    """The same in Unix time, for its record."""
    last_error: str | None = None
    setbacks: int = 0
    must_park: bool = False
    _records: list[Record] | None = None

    @property
    def delivery(self) -> Delivery:
        return self.deliveries[0]

    @property
    def is_head(self) -> bool:
        return self.delivery is self.turn.window.oldest

    @property
    def message_id(self) -> str | None:
        return self.delivery.properties.get("message_id")

    @property
    def subject(self) -> str:
        return self.delivery.label + (f" on '{self.turn.queue}'" if self.turn.group else "")

    @property
    def failure(self) -> str:
        return f"attempt {self.attempt} of {self.subject} failed: {self.last_error}"

    def records(self, started: float, finished: float | None, outcome: str | None) -> list[Record]:
        """A stream handler's input becomes the log's record, so an attempt makes it once."""
        if finished is None or self._records is None:
            make = self.turn.recorder.record
            self._records = [make(each, started, finished, outcome) for each in self.deliveries]
        else:
            for record in self._records:
                record.started, record.finished, record.outcome = started, finished, outcome
        return self._records

    def describe(self, now: float) -> InHand:
        return InHand(
            message=shorten(self.delivery.label),
            age=round(now - self.taken, 3),
            attempt=self.attempt or 1,
            last_error=self.last_error,
            message_id=self.message_id,
            is_head=self.is_head,
        )

    def tell(self, event: str, text: str, cause: str | None) -> Tell:
        about = {"message": self.delivery.label, "message_id": self.message_id}
        return self.turn.tell(event, text, attempt=self.attempt, cause=cause, **about)


def retry_after(tries: int, problem: str) -> tuple[float, str]:
    """The pause, and the line that tells of it."""
    seconds = backoff(tries, FIRST_RETRY, LONGEST_RETRY)
    return seconds, f"{problem}; again in {format_duration(seconds)}"
