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


class Action(Struct):
    pass


class ForSubscription(Action):
    tag: str


class Inspect(ForSubscription):
    """Ends in `Inspected`. It replaces an earlier inspection that has not ended."""

    behaviour: Behaviour
    after: float = 0.0


class Subscribe(ForSubscription):
    """Ends in `Subscribing` and then `Subscribed`, or in `Lost`."""

    behaviour: Behaviour
    prefetch: int
    lifts_timeout: bool


class Prove(ForSubscription):
    """Check that our node can still reach the queue. Ends in `Proved` if it can."""

    urgent: bool = False


class Ping(Action):
    """Ends in `Pinged`, which shows that the connection is alive but proves nothing of a queue."""


class Attempt(Action):
    """Ends in `AttemptEnded` or `OutputFailed`."""

    origin: TurnId
    job: int
    deliveries: list[Delivery]
    number: int


class Interrupt(ForSubscription):
    """Ends in `AttemptEnded`, which is a failure unless the attempt had ended already."""

    job: int
    reason: str


class ParkMessage(ForSubscription):
    """Ends in `Parked` or `ParkingFailed`."""

    job: int
    queue: Queue
    delivery: Delivery
    reason: str
    attempts: int


class WriteRecord(ForSubscription):
    """Put the job's last attempt into the log. Ends in `Recorded` or `OutputFailed`."""

    job: int
    count: int
    """How many of the job's messages are finished."""
    parked_for: str | None


class Ack(ForSubscription):
    """Ack `count` messages: `delivery_tag`, perhaps with all before it, and the `others`."""

    delivery_tag: int
    count: int
    and_earlier: bool
    more_at_once: bool
    others: Sequence[int] = ()


class PauseTimeout(ForSubscription):
    """Hide the unacked messages from the broker's consumer timeout, or stop doing so."""

    is_paused: bool


class Wake(ForSubscription):
    """Ends in `Woken`."""

    after: float


class StopDestination(ForSubscription):
    """Ends in `DestinationStopped`. Unless `at_once`, an idle handler gets time to exit."""

    at_once: bool


class Settle(ForSubscription):
    """Ends in `Settled` or `Lost`. With `by_commit`, a majority must have applied our acks."""

    by_commit: bool


class Leave(ForSubscription):
    """Close the channel without a cancel, so that unacked messages keep order. Ends in `Left`."""

    last_ack: int | None = None
    """If set, cancel first and then ack this tag, so that no message has to be returned."""
    circuit: Circuit | None = None
    """How to go round the queue's returned messages before closing, if that is needed."""
    after_standbys: bool = False
    """Whether to let standbys leave first, as each could otherwise cost the messages a return."""


class Count(ForSubscription):
    """Ends in `Counted`, which says whether the queue has more than it has delivered."""


class GoRound(ForSubscription):
    """Before any returned message starts, check that we have them all. Ends in `WentRound`."""

    circuit: Circuit


class MarkLimit(Action):
    """Tell later workers that this queue is close to its delivery limit. None removes the mark.

    Ends in `LimitMarked`, whether or not that worked.
    """

    queue: str
    mark: LimitMark | None


class LookForPause(ForSubscription):
    """Ends in `PauseSeen`, which repeats `number`."""

    number: int
    after: float = 0.0


class LookForHeldKeys(ForSubscription):
    """Ends in `HeldKeysSeen`, which repeats `asked`."""

    asked: float
    after: float = 0.0


class InspectHeld(ForSubscription):
    """Ends in `HeldInspected`."""


class RejoinHeld(ForSubscription):
    """Declare `QUEUE.held` again, and subscribe to it. Ends in `HeldRejoined` or `Lost`."""


class ReadHeldMark(ForSubscription):
    """Ends in `HeldMark`. Reads and sets of the mark are answered in the order of the requests."""


class SetHeldMark(ForSubscription):
    """Ends in `HeldMark`."""

    is_marked: bool


class WriteHeld(ForSubscription):
    """Ends in `HeldWritten`, once `QUEUE.held` has confirmed all the contents."""

    contents: Sequence[Copy | Commit | Probe]
    is_active: bool
    """Whether we are the active consumer of `QUEUE.held`. If so, and the contents are not delivered
    back to us, `HeldCancelled` follows. If not, the write waits for any alarm to end."""


class AckHeld(ForSubscription):
    delivery_tags: list[int]


class SettleHeld(ForSubscription):
    """Ends in `HeldSettled`, once `QUEUE.held` has applied all acks so far."""


class SetDeadline(Action):
    """When the guardian is to kill all handlers."""

    at: float


class Send(Action):
    notice: Notice
    topics: list[str]


class Tell(Action):
    """A line for the user, or with no text only an event for `--events`."""

    text: str
    event: str = "note"
    details: dict[str, object] = {}


class Disconnect(Action):
    """Drop the connection, because the lease has lapsed."""

    term: float


class ShutDown(Action):
    failure: SacctlError | None
