"""What can happen to a worker. A subscription is named by its consumer tag."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from inspect import isfunction
from math import inf
from typing import Any, get_args

from msgspec import Struct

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
    """The worker or its destination is at fault, so this does not count against the message."""
    UNREAD = auto()
    """The destination went away between two messages, so neither counts as failed."""
    NOT_STARTED = auto()
    """A stream handler failed before it had read any message."""
    BUSY = auto()
    """The destination asks to pause the message's key, or all messages if it has no key."""


@dataclass(frozen=True, slots=True)
class Inspection:
    """What the broker says of a queue now."""

    behaviour: Behaviour
    mark: LimitMark | None = None
    has_no_returns: bool = False
    """Whether the queue seems to have no message that has been delivered before."""
    policy_is_old: bool = False
    """Whether the policies come from an earlier inspection, as they could not be read this time."""


class Connected(Struct):
    queues: list[Inspection]
    prefetch: int
    term: float
    listed_active: dict[str, str] = {}
    """Each queue's active consumer tag, by the statistics."""
    room_for_headers: float = inf


class Disconnected(Struct):
    cause: str = "the connection was lost"


class Tick(Struct):
    receiving: bool = False
    """Whether more of an unfinished message has arrived since the last tick."""


class Resumed(Struct):
    """The process was suspended and has resumed, perhaps too quickly to show as a gap in ticks."""


class DeadlineMissed(Struct):
    """The guardian may have killed the handlers before it heard that the lease was renewed."""


class Pinged(Struct):
    asked: float
    round_trip: float


class ControlChanged(Struct):
    is_open: bool
    has_company: bool = False
    """Whether other workers of these queues had a mailbox before this one."""


class Vanished(Struct):
    """A `Takeover` came back undelivered, as the predecessor's control channel has gone."""

    question: Takeover


class DestinationChecked(Struct):
    """The destination has found out, outside any attempt, whether it can take messages."""

    trouble: str | None
    """Why the destination cannot take messages, or None if it can."""


class Unanswered(Struct):
    """The destination accepts messages but answers none. Unlike trouble, it causes no failover."""

    cause: str | None
    """None once that is over."""


class LimitMarked(Struct):
    queue: str


class AskedAside(Struct):
    tags: frozenset[str]


class PauseChanged(Struct):
    """A pause may have begun or ended."""


class StopRequested(Struct):
    at_once: bool = False


class OfSubscription(Struct):
    """An event about one subscription. The worker ignores it once that subscription is gone."""

    tag: str


class Inspected(OfSubscription):
    found: Inspection | SacctlError


class Subscribing(OfSubscription):
    """The request is on its way to the broker."""


class Subscribed(OfSubscription):
    pass


class Proved(OfSubscription):
    asked: float
    round_trip: float


class Delivered(OfSubscription):
    deliveries: list[Delivery]


class AttemptEnded(OfSubscription):
    job: int
    outcome: Outcome
    reason: str = ""
    done: int | None = None
    """How many messages of a batch are DONE, if not all."""
    pause: float = 0.0
    """How many seconds of pause a BUSY destination asks for."""


class Starting(OfSubscription):
    """An attempt is waiting for its handler to start. With `is_over`, that wait has ended."""

    job: int
    is_over: bool = False


class Parked(OfSubscription):
    job: int


class ParkingFailed(OfSubscription):
    job: int
    cause: str


class Recorded(OfSubscription):
    job: int


class OutputFailed(OfSubscription):
    failure: SacctlError | None
    """None if the program that reads the output has merely stopped reading."""


class Woken(OfSubscription):
    pass


class Lost(OfSubscription):
    failure: SacctlError


class DestinationStopped(OfSubscription):
    pass


class Settled(OfSubscription):
    """The queue has applied our acks, and the deliveries that they made room for have arrived."""

    more_may_wait: bool


class MoreWereReturned(OfSubscription):
    """The queue has turned out to have more returned messages than this worker's prefetch."""

    count: int


class Counted(OfSubscription):
    more_may_wait: bool


class WentRound(OfSubscription):
    deliveries: list[Delivery] | None
    """The same messages with their new delivery tags, or None if the channel had to close."""


class Left(OfSubscription):
    pass


class KeysRead(OfSubscription):
    """More of the delivered messages have their keys now."""


class HeldKeysSeen(OfSubscription):
    asked: float
    is_held: bool | None
    key: str | None = None
    """The `--key` of the worker that has the held keys, if that worker has reported it."""
    cause: str | None = None
    """Why `is_held` is not known."""


class LossAccepted(OfSubscription):
    pass


class PauseSeen(OfSubscription):
    number: int
    is_paused: bool | None
    """None if the marker could not be read."""
    about: str = ""
    """Who has paused the queue and why, or else what has failed."""


class OfHeldQueue(OfSubscription):
    pass


class HeldArrived(OfHeldQueue):
    arrivals: list[Arrival]


class HeldWritten(OfHeldQueue):
    failure: str | None = None


class HeldSettled(OfHeldQueue):
    pass


class HeldCancelled(OfHeldQueue):
    """The broker has cancelled our consumer on `QUEUE.held`, usually because it was deleted."""


class HeldRejoined(OfHeldQueue):
    pass


class HeldInspected(OfHeldQueue):
    risk: str | None = None
    """How `QUEUE.held` could lose a message, or why that is not known."""
    may_limit: bool = False
    """Whether it may have a delivery limit."""
    may_expire: bool = False
    """Whether it has a TTL."""
    is_known: bool = True


class HeldMark(OfHeldQueue):
    is_marked: bool | None
    cause: str | None = None
    """Why `is_marked` is not known."""


Event = (
    Connected | Disconnected | Tick | Resumed | DeadlineMissed | Pinged
    | ControlChanged | Notice | Vanished | AskedAside | StopRequested | OfSubscription
    | DestinationChecked | Unanswered | LimitMarked | PauseChanged
)  # fmt: skip


def reactions(parameter: str, *namespaces: object) -> dict[type, Callable[..., Any]]:
    """For each type of event or action, the function whose `parameter` is annotated with it."""
    table: dict[type, Callable[..., Any]] = {}
    for function in (each for space in namespaces for each in vars(space).values()):
        if isfunction(function) and (kind := function.__annotations__.get(parameter)):
            for each in get_args(kind) or kind.__subclasses__() or [kind]:
                assert table.get(each, function) is function, f"two functions react to {each}"
                table[each] = function
    return table
