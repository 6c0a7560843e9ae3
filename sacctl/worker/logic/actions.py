"""What a worker decides to do. An action that takes time ends in an event that reports back."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct

from sacctl.base.errors import SacctlError
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.held_records import Commit, Copy, Probe
from sacctl.rabbit.markers import LimitMark
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.protocol import Notice
from sacctl.rabbit.queues import Queue
from sacctl.rabbit.returns import Circuit


@dataclass(frozen=True, slots=True)
class TurnId:
    """Identifies the subscription and turn in which a message was delivered."""

    tag: str
    queue: str
    group: str | None
    turn: str


class Inspect(Struct):
    """Ends in `Inspected`. It replaces an earlier inspection that has not ended."""

    tag: str
    behaviour: Behaviour
    after: float = 0.0


class Subscribe(Struct):
    """Ends in `Subscribing` and then `Subscribed`, or in `Lost`."""

    tag: str
    behaviour: Behaviour
    prefetch: int
    lifts_timeout: bool


class Prove(Struct):
    """Check that our node can still reach the queue. Ends in `Proved` if it can."""

    tag: str
    urgent: bool = False


class Ping(Struct):
    """Ends in `Pinged`, which shows that the connection is alive but proves nothing of a queue."""


class Attempt(Struct):
    """Ends in `AttemptEnded` or `OutputFailed`."""

    origin: TurnId
    job: int
    deliveries: list[Delivery]
    number: int


class Interrupt(Struct):
    """Ends in `AttemptEnded`, which is a failure unless the attempt had ended already."""

    tag: str
    job: int
    reason: str


class ParkMessage(Struct):
    """Ends in `Parked` or `ParkingFailed`."""

    tag: str
    job: int
    queue: Queue
    delivery: Delivery
    reason: str
    attempts: int


class WriteRecord(Struct):
    """Put the job's last attempt into the log. Ends in `Recorded` or `OutputFailed`."""

    tag: str
    job: int
    count: int
    """How many of the job's messages are finished."""
    parked_for: str | None


class Ack(Struct):
    """Ack `count` messages: `delivery_tag`, perhaps with all before it, and the `others`."""

    tag: str
    delivery_tag: int
    count: int
    and_earlier: bool
    more_at_once: bool
    others: Sequence[int] = ()


class PauseTimeout(Struct):
    """Hide the unacked messages from the broker's consumer timeout, or stop doing so."""

    tag: str
    is_paused: bool


class Wake(Struct):
    """Ends in `Woken`."""

    tag: str
    after: float


class StopDestination(Struct):
    """Ends in `DestinationStopped`. Unless `at_once`, an idle handler gets time to exit."""

    tag: str
    at_once: bool


class Settle(Struct):
    """Ends in `Settled` or `Lost`. With `by_commit`, a majority must have applied our acks."""

    tag: str
    by_commit: bool


class Leave(Struct):
    """Close the channel without a cancel, so that unacked messages keep order. Ends in `Left`."""

    tag: str
    last_ack: int | None = None
    """If set, cancel first and then ack this tag, so that no message has to be returned."""
    circuit: Circuit | None = None
    """How to go round the queue's returned messages before closing, if that is needed."""
    after_standbys: bool = False
    """Whether to let standbys leave first, as each could otherwise cost the messages a return."""


class Count(Struct):
    """Ends in `Counted`, which says whether the queue has more than it has delivered."""

    tag: str


class GoRound(Struct):
    """Cycle through the returned messages to check that we have them all. Ends in `WentRound`."""

    tag: str
    circuit: Circuit


class MarkLimit(Struct):
    """Tell later workers that this queue is close to its delivery limit. None removes the mark.

    Ends in `LimitMarked`, whether or not that worked.
    """

    queue: str
    mark: LimitMark | None


class LookForHeldKeys(Struct):
    """Ends in `HeldKeysSeen`, which repeats `asked`."""

    tag: str
    asked: float
    after: float = 0.0


class InspectHeld(Struct):
    """Ends in `HeldInspected`."""

    tag: str


class RejoinHeld(Struct):
    """Declare `QUEUE.held` again, and subscribe to it. Ends in `HeldRejoined` or `Lost`."""

    tag: str


class ReadHeldMark(Struct):
    """Ends in `HeldMark`. Reads and sets of the mark are answered in the order of the requests."""

    tag: str


class SetHeldMark(Struct):
    """Ends in `HeldMark`."""

    tag: str
    is_marked: bool


class WriteHeld(Struct):
    """Ends in `HeldWritten`, once `QUEUE.held` has confirmed all the contents."""

    tag: str
    contents: Sequence[Copy | Commit | Probe]
    is_active: bool
    """Whether we are the active consumer of `QUEUE.held`. If so, and the contents are not delivered
    back to us, `HeldCancelled` follows. If not, the write waits for any alarm to end."""


class AckHeld(Struct):
    tag: str
    delivery_tags: list[int]


class SettleHeld(Struct):
    """Ends in `HeldSettled`, once `QUEUE.held` has applied all acks so far."""

    tag: str


class SetDeadline(Struct):
    """When the guardian is to kill all handlers."""

    at: float


class Send(Struct):
    notice: Notice
    topics: list[str]


class Tell(Struct):
    """A line for the user, or with no text only an event for `--events`."""

    text: str
    event: str = "note"
    details: dict[str, object] = {}


class Disconnect(Struct):
    """Drop the connection, because the lease has lapsed."""

    term: float


class ShutDown(Struct):
    failure: SacctlError | None


Action = (
    Inspect | Subscribe | Prove | Ping | Attempt | Interrupt | ParkMessage | WriteRecord | Ack
    | PauseTimeout | Wake | StopDestination | Settle | Leave | MarkLimit | SetDeadline | Send | Tell
    | Disconnect | ShutDown | ReadHeldMark | SetHeldMark | WriteHeld | AckHeld | SettleHeld
    | LookForHeldKeys | InspectHeld | RejoinHeld | Count | GoRound
)  # fmt: skip
