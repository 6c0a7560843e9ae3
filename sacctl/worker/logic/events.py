"""What can happen to a worker. A subscription is named by its consumer tag."""

from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf

from sacctl.base.errors import SacctlError
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.held_records import Arrival
from sacctl.rabbit.markers import LimitMark
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.protocol import Notice, Takeover


class Outcome(Enum):
    DONE = auto()
    FAILED = auto()
    REJECTED = auto()
    """The handler calls the message itself bad, and wants it parked."""
    TROUBLE = auto()
    """The fault is the worker's own, so it does not count against the message."""
    UNREAD = auto()
    """The destination went away between two messages, so neither counts as failed."""
    NOT_STARTED = auto()
    """A stream handler failed before it had read any message."""
    BUSY = auto()
    """The destination asks for a pause: for the message's key, or with none for all messages."""


@dataclass(frozen=True, slots=True)
class Inspection:
    """What the broker says of a queue now."""

    behaviour: Behaviour
    mark: LimitMark | None = None
    has_no_returns: bool = False
    """Whether the queue seems to have no message that has been delivered before."""
    policy_is_old: bool = False
    """Whether the policies could not be read this time, and come from an earlier inspection."""


@dataclass(slots=True)
class Connected:
    queues: list[Inspection]
    prefetch: int
    term: float
    listed_active: dict[str, str] = field(default_factory=dict)
    """Each queue's active consumer tag, by the statistics."""
    room_for_headers: float = inf


@dataclass(slots=True)
class Disconnected:
    cause: str = "the connection was lost"


@dataclass(slots=True)
class Tick:
    receiving: bool = False
    """Whether more of an unfinished message has arrived since the last tick."""


class Resumed:
    """The process was stopped, for a time that may be too short for the ticks to show."""


class DeadlineMissed:
    """A renewal may have reached the guardian after it struck."""


@dataclass(slots=True)
class Pinged:
    asked: float
    round_trip: float


@dataclass(slots=True)
class ControlChanged:
    is_open: bool
    has_company: bool = False
    """Whether other workers of these queues had a mailbox before this one."""


@dataclass(slots=True)
class Vanished:
    """A `Takeover` came back undelivered, as the predecessor's control channel has gone."""

    question: Takeover


@dataclass(slots=True)
class DestinationChecked:
    """The destination has found out, outside any attempt, whether it can take messages."""

    trouble: str | None
    """Why the destination cannot take messages, or None if it can."""


@dataclass(slots=True)
class Unanswered:
    """The destination takes messages and answers none. Unlike trouble, that moves no role."""

    cause: str | None
    """None once that is over."""


@dataclass(slots=True)
class LimitMarked:
    queue: str


@dataclass(slots=True)
class AskedAside:
    tags: frozenset[str]


@dataclass(slots=True)
class StopRequested:
    at_once: bool = False


@dataclass(slots=True)
class OfSubscription:
    """An event about one subscription. The worker ignores it once that subscription is gone."""

    tag: str


@dataclass(slots=True)
class Inspected(OfSubscription):
    found: Inspection | SacctlError


@dataclass(slots=True)
class Subscribing(OfSubscription):
    """The request is on its way to the broker."""


@dataclass(slots=True)
class Subscribed(OfSubscription):
    pass


@dataclass(slots=True)
class Proved(OfSubscription):
    asked: float
    round_trip: float


@dataclass(slots=True)
class Delivered(OfSubscription):
    deliveries: list[Delivery]


@dataclass(slots=True)
class AttemptEnded(OfSubscription):
    job: int
    outcome: Outcome
    reason: str = ""
    done: int | None = None
    """How many messages of a batch are DONE, if not all."""
    pause: float = 0.0
    """How many seconds of pause a BUSY destination asks for."""


@dataclass(slots=True)
class Starting(OfSubscription):
    """An attempt is waiting for its handler to start. With `is_over`, that wait has ended."""

    job: int
    is_over: bool = False


@dataclass(slots=True)
class Parked(OfSubscription):
    job: int


@dataclass(slots=True)
class ParkingFailed(OfSubscription):
    job: int
    cause: str


@dataclass(slots=True)
class Recorded(OfSubscription):
    job: int


@dataclass(slots=True)
class OutputFailed(OfSubscription):
    failure: SacctlError | None
    """None if the program that reads the output has merely stopped reading."""


@dataclass(slots=True)
class Woken(OfSubscription):
    pass


@dataclass(slots=True)
class Lost(OfSubscription):
    failure: SacctlError


@dataclass(slots=True)
class DestinationStopped(OfSubscription):
    pass


@dataclass(slots=True)
class Settled(OfSubscription):
    """The queue has our acks, and we have the messages that they made room for."""

    more_may_wait: bool


@dataclass(slots=True)
class MoreWereReturned(OfSubscription):
    """Going round the queue's returned messages has shown more than this worker prefetches."""

    count: int


@dataclass(slots=True)
class Counted(OfSubscription):
    more_may_wait: bool


@dataclass(slots=True)
class WentRound(OfSubscription):
    deliveries: list[Delivery] | None
    """The same messages, with the tags that they have now. None if the channel has had to close."""


@dataclass(slots=True)
class Left(OfSubscription):
    pass


@dataclass(slots=True)
class KeysRead(OfSubscription):
    """More of the delivered messages have their keys now."""


@dataclass(slots=True)
class HeldKeysSeen(OfSubscription):
    asked: float
    is_held: bool | None
    key: str | None = None
    """The `--key` of the worker that has them, if one says so."""
    cause: str | None = None
    """Why `is_held` is not known."""


@dataclass(slots=True)
class LossAccepted(OfSubscription):
    pass


@dataclass(slots=True)
class OfHeldQueue(OfSubscription):
    pass


@dataclass(slots=True)
class HeldArrived(OfHeldQueue):
    arrivals: list[Arrival]


@dataclass(slots=True)
class HeldWritten(OfHeldQueue):
    failure: str | None = None


@dataclass(slots=True)
class HeldSettled(OfHeldQueue):
    pass


@dataclass(slots=True)
class HeldCancelled(OfHeldQueue):
    """The broker has ended the subscription to `QUEUE.held`, as when that is deleted."""


@dataclass(slots=True)
class HeldRejoined(OfHeldQueue):
    pass


@dataclass(slots=True)
class HeldInspected(OfHeldQueue):
    risk: str | None = None
    """How `QUEUE.held` could lose a message, or why that is not known."""
    may_limit: bool = False
    """Whether it may have a delivery limit."""
    may_expire: bool = False
    """Whether it has a TTL."""
    is_known: bool = True


@dataclass(slots=True)
class HeldMark(OfHeldQueue):
    is_marked: bool | None
    cause: str | None = None
    """Why `is_marked` is not known."""


Event = (
    Connected | Disconnected | Tick | Resumed | DeadlineMissed | Pinged
    | ControlChanged | Notice | Vanished | AskedAside | StopRequested | OfSubscription
    | DestinationChecked | Unanswered | LimitMarked
)  # fmt: skip
