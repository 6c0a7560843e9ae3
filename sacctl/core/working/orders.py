"""What a worker decides to do. Each order that takes time ends in the event that it names."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sacctl.core.errors import SacctlError
from sacctl.core.protocol import Notice

if TYPE_CHECKING:
    from sacctl.core.working.handling import Handling
    from sacctl.core.working.turn import Turn


@dataclass(slots=True)
class Join:
    """Subscribing and Subscribed, or Lost."""

    turn: "Turn"
    failures: int = 0
    """How many tries in a row have failed."""
    after_loss: bool = False


@dataclass(slots=True)
class Prove:
    """Proved, if the queue still takes orders from our node. With no turn, a mere round trip."""

    turn: "Turn | None"
    urgent: bool = False


@dataclass(slots=True)
class Run:
    """AttemptEnded."""

    handling: "Handling"


@dataclass(slots=True)
class Write:
    """Written or WriteFailed. With no handler, a record is all the handling that a message gets."""

    handling: "Handling"


@dataclass(slots=True)
class Park:
    """Parked or ParkingFailed."""

    handling: "Handling"


@dataclass(slots=True)
class Ack:
    """Ack `count` messages, which end with `tag`."""

    turn: "Turn"
    tag: int
    count: int
    and_earlier: bool
    more_at_once: bool


@dataclass(slots=True)
class Wake:
    """Woken."""

    turn: "Turn"
    after: float


@dataclass(slots=True)
class StopHandler:
    """HandlerStopped. Idle ones are given time to end by themselves, unless `at_once`."""

    turn: "Turn"
    at_once: bool


@dataclass(slots=True)
class Leave:
    """Left. What is unacked goes back in order."""

    turn: "Turn"


@dataclass(slots=True)
class SetDeadline:
    """When the guardian is to kill all handlers."""

    at: float


@dataclass(slots=True)
class Excuse:
    """The worker stood still, and that time is not to count towards a handler's timeout."""

    seconds: float


@dataclass(slots=True)
class Send:
    notice: Notice
    topics: list[str]


@dataclass(slots=True)
class Tell:
    """A line for the user, or with no text only an event for `--events`."""

    text: str
    event: str = "note"
    details: dict[str, object] = field(default_factory=dict)


@dataclass(slots=True)
class Disconnect:
    """The lease has lapsed."""

    term: float


@dataclass(slots=True)
class ShutDown:
    failure: SacctlError | None


Order = (
    Join | Prove | Run | Write | Park | Ack | Wake | StopHandler | Leave
    | SetDeadline | Excuse | Send | Tell | Disconnect | ShutDown
)  # fmt: skip
