"""What every destination does: it takes messages, reports an outcome, and can be stopped."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from sacctl.base.text import json_line
from sacctl.rabbit.messages import SEQ, Delivery
from sacctl.rabbit.records import Record, Recorder
from sacctl.worker.logic.actions import Attempt
from sacctl.worker.logic.events import AttemptEnded, Event, Outcome

OnEvent = Callable[[Event], None]


class MessageField(NamedTuple):
    """A detail of a message that a handler gets with the body, if it gets no whole record."""

    name: str
    read: Callable[[Delivery], object]
    """Returns None to leave the field out."""
    is_variable: bool = True
    """Whether a command gets it, as `SACCTL_NAME`."""
    is_header: bool = False
    """Whether a service gets it, as `Sacctl-Name`."""


def _property(name: str, default: str | None = None) -> MessageField:
    return MessageField(name, lambda message: message.properties.get(name, default))


FIELDS = (
    MessageField("routing_key", lambda message: message.routing_key, is_header=True),
    MessageField("redelivered", lambda message: int(message.redelivered), is_header=True),
    MessageField(
        "held", lambda message: int(message.is_held) or None, is_variable=False, is_header=True
    ),
    MessageField("seq", lambda message: message.headers[SEQ] if message.is_test else None),
    _property("message_id", ""),
    *map(_property, ("content_type", "content_encoding", "correlation_id", "reply_to", "type")),
    *map(_property, ("app_id", "user_id", "timestamp", "expiration", "priority", "delivery_mode")),
)
VARIABLES = {b"SACCTL_" + f.name.upper().encode(): f.read for f in FIELDS if f.is_variable}
HEADERS = {
    b"Sacctl-" + f.name.title().replace("_", "-").encode(): f.read for f in FIELDS if f.is_header
}


@dataclass(eq=False, slots=True)
class Work:
    """One attempt, with what its records need."""

    attempt: Attempt
    consumer: str
    started: float
    """In Unix time."""
    _records: list[Record] | None = None

    def records(self, finished: float | None, outcome: str | None) -> list[Record]:
        """Return the records. They are built once, and serve both the handler and the log."""
        if self._records is None:
            origin = self.attempt.origin
            make = Recorder(origin.queue, origin.group, self.consumer, origin.turn).record
            deliveries = self.attempt.deliveries
            self._records = [make(each, self.started, finished, outcome) for each in deliveries]
        else:
            for record in self._records:
                record.finished, record.outcome = finished, outcome
        return self._records

    def as_json(self, is_batch: bool) -> bytes:
        """Return a handler's input: one line, with a record or an array of records."""
        records = self.records(None, None)
        for record in records:
            record.attempt = self.attempt.number
        return json_line(records if is_batch else records[0])

    def ended(
        self, outcome: Outcome, reason: str = "", done: int | None = None, pause: float = 0.0
    ) -> AttemptEnded:
        return AttemptEnded(self.attempt.origin.tag, self.attempt.job, outcome, reason, done, pause)


class Destination(ABC):
    """No method calls `report` before returning. If it finishes at once, it returns the event.

    Subscriptions are named by their consumer tags.
    """

    async def warm_up(self, queues: tuple[str, ...]) -> bool:
        """Get ready before the worker joins these queues. Return True if that took time."""
        return False

    service: str | None = None
    """The name of the HTTP service, if that is where messages go."""

    async def try_out(self) -> str | None:
        """Why it could not take a message, where finding that out costs too much to keep doing."""
        return None

    @abstractmethod
    def take(self, work: Work) -> Event | None:
        """Start an attempt, which ends in AttemptEnded or OutputFailed unless it is stopped."""

    @abstractmethod
    def interrupt(self, tag: str, job: int, reason: str) -> Event | None:
        """End an attempt that has taken too long."""

    @abstractmethod
    def stop(self, tag: str, at_once: bool) -> Event | None:
        """Stop a subscription's work. DestinationStopped follows once none of it can go on."""

    def forget(self, tag: str, job: int) -> None:
        """Drop what is kept for retrying a job, as its message is being parked."""
        return

    @property
    def is_at_work(self) -> bool:
        """Whether an attempt is under way that a blocked event loop would delay."""
        return False

    def set_deadline(self, deadline: float) -> Event | None:
        """Work has to end at this `clock` time, also if the worker is frozen by then."""
        return None

    def wind_down(self) -> None:
        """The worker is about to end, so nothing need be prepared for another turn."""
        return

    async def close(self) -> None:
        """Free whatever the destination keeps between attempts."""
        return
