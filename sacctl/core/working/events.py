"""What can happen to a worker."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING

from sacctl.core.behaviour import Behaviour
from sacctl.core.errors import SacctlError
from sacctl.core.messages import Delivery
from sacctl.core.protocol import Notice, Takeover

if TYPE_CHECKING:
    from sacctl.core.working.handling import Handling
    from sacctl.core.working.turn import Turn


class Outcome(Enum):
    DONE = auto()
    FAILED = auto()
    REJECTED = auto()
    """The handler calls the message itself bad, and wants it parked."""
    TROUBLE = auto()
    """The worker's own, so it does not count against the message."""
    UNREAD = auto()
    """A stream handler went between two messages, and has failed neither."""


@dataclass(slots=True)
class Connected:
    queues: list[Behaviour]
    prefetch: int
    term: float
    listed_active: dict[str, str] = field(default_factory=dict)
    """Each queue's active consumer tag, by the statistics."""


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
class Proved:
    turn: "Turn | None"
    asked: float
    round_trip: float


@dataclass(slots=True)
class Subscribing:
    turn: "Turn"


@dataclass(slots=True)
class Subscribed:
    turn: "Turn"


@dataclass(slots=True)
class Delivered:
    turn: "Turn"
    deliveries: list[Delivery]


@dataclass(slots=True)
class AttemptEnded:
    handling: "Handling"
    outcome: Outcome
    reason: str = ""


@dataclass(slots=True)
class Parked:
    handling: "Handling"


@dataclass(slots=True)
class ParkingFailed:
    handling: "Handling"
    cause: str


@dataclass(slots=True)
class Written:
    handling: "Handling"


@dataclass(slots=True)
class WriteFailed:
    handling: "Handling"
    failure: SacctlError | None
    """None if the reader has merely had enough."""


@dataclass(slots=True)
class Woken:
    turn: "Turn"


@dataclass(slots=True)
class Lost:
    turn: "Turn"
    failure: SacctlError


@dataclass(slots=True)
class HandlerStopped:
    turn: "Turn"


@dataclass(slots=True)
class Left:
    turn: "Turn"


@dataclass(slots=True)
class ControlChanged:
    is_open: bool
    has_company: bool = False
    """Whether other workers of these queues were listening before."""
    has_absentees: bool = False
    """Whether there are some, but all on nodes that ours has lost."""


@dataclass(slots=True)
class Vanished:
    """This question came back, as its worker no longer listens."""

    question: Takeover


@dataclass(slots=True)
class AskedAside:
    tags: frozenset[str]


@dataclass(slots=True)
class StopRequested:
    at_once: bool = False


Event = (
    Connected | Disconnected | Tick | Resumed | DeadlineMissed | Proved
    | Subscribing | Subscribed | Delivered | Lost | Left | Woken
    | AttemptEnded | HandlerStopped | Parked | ParkingFailed | Written | WriteFailed
    | ControlChanged | Notice | Vanished | AskedAside | StopRequested
)  # fmt: skip
