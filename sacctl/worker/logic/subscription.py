"""A subscription: one consumer on one queue, from the inspection before it joins to its close.

Deliveries belong to their subscription, so nothing starts after its end.

A quorum queue keeps returned messages in a list, and puts each new return at its back. Returning
only the front of that list would reorder it. So a consumer that may have only the front "goes
round": it returns and retakes messages until the oldest is in front again (see `rabbit.returns`).
"""

from bisect import bisect_left
from collections.abc import Callable
from enum import Enum, auto
from math import inf

from sacctl.base.errors import SacctlError
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.protocol import PauseStage, Seat
from sacctl.rabbit.returns import (
    FEW_RETURNS,
    Circuit,
    counted_returns,
    is_near_limit,
    plan_circuit,
    returns_left,
    times_returned,
)
from sacctl.worker.logic import actions
from sacctl.worker.logic.actions import Tell, TurnId
from sacctl.worker.logic.context import Context
from sacctl.worker.logic.events import Inspection, OfHeldQueue
from sacctl.worker.logic.hold.keys import Hold
from sacctl.worker.logic.hold.queue import HeldQueue
from sacctl.worker.logic.hold.report import HeldReport
from sacctl.worker.logic.job import Job
from sacctl.worker.logic.pause import PauseWatch
from sacctl.worker.logic.turn import Stage, Turn
from sacctl.worker.logic.window import Window

QUICK_JOB = 0.001
"""After a job that took less than this, the ack may wait to be sent with the next one."""
GAP_IN_RETURNS = 0.5
"""A returned message that comes later than this after our ack suggests a consumer in between."""
TIME_TO_TIDY = 3.0
"""How long a leaving worker waits for writes to `QUEUE.held`, which an alarm may block."""
COUNT_REACHED = "it had handled its --count"


class State(Enum):
    CHECKING = auto()
    """The queue is being inspected, or is too close to its delivery limit to be joined."""
    IN_LINE = auto()
    """Active or standby: only a delivery shows which."""
    CLEARING = auto()
    """Before leaving, it handles the messages that are too near the delivery limit to return."""
    FINISHING = auto()
    """Nothing more starts, and what is under way may finish."""
    STOPPING = auto()
    """The subscription's handlers are being stopped."""
    SETTLING = auto()
    """The subscription's last acks are on their way to the queue."""
    REREADING = auto()
    """It may have to go round the returned messages, so it first rereads the delivery limit."""
    CLOSING = auto()


NEXT_STATES = {
    State.CHECKING: {State.IN_LINE, State.STOPPING},
    State.IN_LINE: {State.CLEARING, State.FINISHING, State.STOPPING},
    State.CLEARING: {State.FINISHING, State.STOPPING},
    State.FINISHING: {State.STOPPING},
    State.STOPPING: {State.SETTLING, State.CLOSING},
    State.SETTLING: {State.REREADING, State.CLOSING},
    State.REREADING: {State.CLOSING},
    State.CLOSING: set[State](),
}
_STARTING = State.IN_LINE, State.CLEARING
_OPEN = State.CHECKING, *_STARTING, State.FINISHING


class Subscription:
    def __init__(
        self,
        context: Context,
        number: int,
        behaviour: Behaviour,
        before_return: Callable[["Subscription"], None],
    ) -> None:
        """`before_return` is called when the unacked messages are about to go back."""
        options, queue = context.options, behaviour.queue
        self.tag, self.queue, self.behaviour = context.identity.tag(number), queue.name, behaviour
        self.group = options.queue if options.queue != queue.name else queue.group
        self.state = State.CHECKING
        self.prefetch = 0
        self.window = Window()
        self.turn: Turn | None = None
        self.pause = PauseWatch(context, self.tag, self.queue)
        self.requested: float | None = None
        self.confirmed: float | None = None
        self.loss: SacctlError | None = None
        """The error that cost this subscription its queue, if any."""
        self.lifts_timeout = False
        self._circuit: Circuit | None = None
        self._inspection_due = inf
        self._context, self._before_return = context, before_return
        self._name, self._turns = f"{context.identity.id}.{number}", 0
        self._farewell = "left", COUNT_REACHED
        self._last_delivery: float | None = None
        self.last_finish = context.now
        self._among_returns = True
        """Whether all of this turn's messages have come from a quorum queue's list of returns."""
        self._doubts_returns = self._plans_round = False
        """Whether work waits for a check that we have that whole list, as a crash would otherwise
        reorder it, and whether that check waits for an inspection."""
        self._has_acked = self._is_timeout_paused = False
        self._last_ack: int | None = None
        self._tidy_by: float | None = None
        self.may_take_over = False
        """Whether this worker is known to have the options that any held keys need."""
        self.hold: Hold | None = None
        self.held_report: HeldReport | None = None
        if options.hold:
            held = HeldQueue(context, self.tag, self._name, behaviour.queue.type == "quorum")
            self.hold = Hold(context, self.tag, self.queue, held, self.window)
            self.held_report = HeldReport(context, self.queue, self.hold)

    @property
    def topics(self) -> list[str]:
        """The control topics of this queue's workers, who may listen under the group's name."""
        return [self.queue, self.group] if self.group else [self.queue]

    @property
    def is_open(self) -> bool:
        """Whether the subscription may still have work under way."""
        return self.state in _OPEN

    @property
    def is_leaving(self) -> bool:
        return self.state not in (State.CHECKING, State.IN_LINE)

    @property
    def has_stopped(self) -> bool:
        return not (self.is_open or self.state is State.STOPPING)

    @property
    def takes_proofs(self) -> bool:
        """A proof can be a consumer too, and must not be promoted when this one leaves."""
        return self.confirmed is not None and not self.has_stopped

    @property
    def has_work(self) -> bool:
        return self._may_start and self.turn is not None and self.turn.has_work

    @property
    def _may_start(self) -> bool:
        return self.state in _STARTING and not (self._doubts_returns and self._among_returns)

    @property
    def has_had_messages(self) -> bool:
        return self._last_delivery is not None

    @property
    def has_messages(self) -> bool:
        return bool(self.window.unacked or (self.hold and self.hold.keys))

    @property
    def has_inherited(self) -> bool:
        """Whether a predecessor may have been at work on this subscription's messages."""
        return bool(self.hold and self.hold.keys) or self.window.oldest.redelivered

    @property
    def waits_for_held_queue(self) -> bool:
        turn, hold = self.turn, self.hold
        return bool(hold and turn and self.window.unacked and not (turn.live.is_open or hold.keys))

    @property
    def returns_left(self) -> int | None:
        """How many more returns the oldest message could survive after we have left."""
        if not self.window.unacked:
            return None
        circuit = self._circuit
        if self.state is not State.CLOSING and self._may_have_only_some_returns:
            circuit = self._plan_circuit()
        cost = 2 if circuit and circuit.is_counted else 1
        return returns_left(self.window.oldest, self.behaviour, cost)

    @property
    def is_near_limit(self) -> bool:
        limit = self.behaviour.visible_delivery_limit
        return limit is not None and is_near_limit(self.returns_left, limit)

    def seat(self, now: float, most_keys: int) -> Seat | None:
        if self.requested is None or self.confirmed is None or not self.is_open:
            return None
        held = self.held_report
        return Seat(
            queue=self.queue,
            tag=self.tag,
            requested_ago=now - self.requested,
            confirmed_ago=now - self.confirmed,
            delivered_ago=None if self._last_delivery is None else now - self._last_delivery,
            unacked=len(self.window.unacked),
            leaving=self.is_leaving,
            in_hand=self.turn.in_hand(now) if self.turn else None,
            oldest_timestamp=self.window.oldest_timestamp,
            held_keys=held.for_status(self.turn, now, most_keys) if held else None,
            pause=self._pause_stage,
        )

    @property
    def _pause_stage(self) -> PauseStage:
        if not self.pause.is_paused:
            return "none"
        turn = self.turn
        # Until the turn has been claimed, its predecessor may still be at work.
        is_at_work = turn is not None and (turn.is_busy or (turn.claimed is None and self.has_work))
        return "finishing" if is_at_work else "paused"

    def tell(self, event: str, text: str = "", **details: object) -> None:
        turn = self.turn.origin.turn if self.turn else self._name
        self._context.do(Tell(text, event, {"queue": self.queue, "turn": turn} | details))

    # Joining

    def inspect(self, after: float = 0.0) -> None:
        """Ask for an inspection in `after` seconds, unless one is due by then already."""
        if (due := self._context.now + after) < self._inspection_due:
            self._inspection_due = due
            self._context.do(actions.Inspect(self.tag, self.behaviour, after))

    def inspected(self, found: Inspection | None) -> None:
        self._inspection_due = inf
        self.behaviour = found.behaviour if found else self.behaviour
        is_fresh = found is not None and not found.policy_is_old
        if self.state is State.REREADING:
            self._close_with_circuit(is_fresh)
        elif self._plans_round:
            self._go_round(is_fresh)

    def subscribe(self, prefetch: int, lifts_timeout: bool) -> None:
        self._move(State.IN_LINE)
        self.prefetch, self.lifts_timeout = prefetch, lifts_timeout
        self._context.do(actions.Subscribe(self.tag, self.behaviour, prefetch, lifts_timeout))

    def subscribed(self) -> None:
        self.confirmed = self._context.now
        self.tell("joined", prefetch=self.prefetch)

    # Messages

    def delivered(self, deliveries: list[Delivery], round_trip: float) -> bool:
        """Add deliveries. False if they show that the queue has taken back our unacked messages."""
        unacked, unbroken, is_new_turn = self.window.unacked, True, self.turn is None
        for delivery in deliveries:
            if not delivery.redelivered or times_returned(delivery) is None:
                self._among_returns = False
            elif self.behaviour.may_be_quorum and not self._continues_returns(round_trip):
                # Another consumer was active in between, such as one with a higher priority.
                unbroken = unbroken and not unacked and delivery is deliveries[0]
                self._among_returns = is_new_turn = unbroken
                self.last_finish = self._context.now
        self.window.add(deliveries)
        if self.hold and self.turn:
            if self._last_delivery is None:  # Held keys began the turn, and keep other workers out.
                is_new_turn = not self.hold.keys
            unbroken = unbroken and not (is_new_turn and self.hold.keys)
        self._last_delivery = self._context.now
        unbroken = unbroken and not 0 < self.prefetch < len(unacked)
        if unbroken and is_new_turn and self.state is State.IN_LINE:
            self._begin_turn()
        return unbroken

    def doubt_returns(self) -> None:
        """Start nothing until we know that we have been delivered all the returned messages."""
        if self._among_returns and self.behaviour.may_be_quorum and self.prefetch:
            self._doubts_returns = True
            self._context.do(actions.Count(self.tag))

    def counted(self, more_may_wait: bool) -> None:
        if not (more_may_wait and self._among_returns and self.state in _STARTING):
            self._doubts_returns = False
        elif len(self.window.unacked) < self.prefetch:  # More are on their way to us.
            self._context.do(actions.Count(self.tag))
        else:
            self._plans_round, self._inspection_due = True, inf
            self.inspect()

    def _plan_circuit(self) -> Circuit | None:
        return plan_circuit(list(self.window.unacked.values()), self.behaviour)

    def _go_round(self, is_fresh: bool) -> None:
        # Going round can end in leaving, and near the limit the worker would not get back in.
        may_go = is_fresh and self.state in _STARTING and not self.is_near_limit
        circuit = self._plan_circuit() if may_go else None
        self._plans_round, self._doubts_returns = False, circuit is not None
        if circuit:
            self._context.do(actions.GoRound(self.tag, circuit))

    def went_round(self, deliveries: list[Delivery] | None) -> None:
        self._doubts_returns = False
        if deliveries is not None:
            self.window.renumber(deliveries)
            return
        self._among_returns = False
        if self.is_open:
            self.abandon("left", "it had to go round the returned messages")

    def _continues_returns(self, round_trip: float) -> bool:
        if self.turn is None or self.window.unacked:
            return self._among_returns
        gap = self._context.now - self.last_finish
        return self._among_returns and gap < GAP_IN_RETURNS + 2 * round_trip

    def _begin_turn(self) -> None:
        name, stage = self._name, Stage.WAITING
        if self.turn:  # Restart the handlers, as any state that they keep is out of date.
            self.turn.end("another consumer has had the queue")
            self._context.do(actions.StopDestination(self.tag, at_once=False))
            name, stage = f"{name}.{self._turns}", Stage.RESETTING
        self._turns += 1
        origin = TurnId(self.tag, self.queue, self.group, name)
        queue, held = self.behaviour.queue, self.hold.window if self.hold else None
        self.turn = Turn(self._context, origin, queue, self.window, stage, self.prefetch, held)
        self.tell("active", f"active on '{self.queue}'")
        self.pause.look()
        self.look_for_held_keys()

    def look_for_held_keys(self) -> None:
        if self.hold:
            self.hold.find_keys()
        else:
            self._context.do(actions.LookForHeldKeys(self.tag, self._context.now))

    def hear_of_held(self, hold: Hold, event: OfHeldQueue) -> bool:
        """False if the event shows that our view of `QUEUE.held` is out of date."""
        before = len(self.window.unacked)
        news = hold.hear(event, self.turn)
        if len(self.window.unacked) < before:
            self._has_acked, self.last_finish = True, self._context.now
        if news.is_wanted_elsewhere and not (self.window.unacked or hold.has_only_copies):
            self.stop("another worker has the queue, and needs its held keys too")
        elif hold.keys and self.turn is None and self.state is State.IN_LINE:
            self._begin_turn()  # The main queue may be empty, so do not wait for a delivery.
        return not news.is_outdated

    def go_on_holding(self, hold: Hold) -> None:
        if self.is_open:
            hold.go_on(self.turn, may_move=self._may_start and self.pause.allows_work)
            self.go_on_leaving()

    def finish(self, turn: Turn, job: Job) -> None:
        """Ack a job that is done or parked."""
        context, last = self._context, job.deliveries[-1].tag
        turn.finish(job)
        if self.hold:
            self.hold.finish(job)
        if job.is_held:
            return
        self.last_finish = context.now
        is_last = context.quota.met or (self.is_leaving and not self._must_clear)
        if is_last and self._cancels_before_last_ack and not self.has_messages:
            self._last_ack = last
            self._end(at_once=False)
            return
        was_quick = context.now - job.taken < QUICK_JOB
        more_at_once = bool(self.window.unacked) and was_quick and not is_last
        self._has_acked = True
        if job.delivery.key is None or len(job.deliveries) == 1:
            and_earlier = job.delivery.key is None
            context.do(actions.Ack(self.tag, last, len(job.deliveries), and_earlier, more_at_once))
            return
        # A multiple ack must not cover the oldest unfinished message, which has another key.
        tags = [each.tag for each in job.deliveries]
        covered = bisect_left(tags, self.window.oldest.tag) if self.window.unacked else len(tags)
        first, *others = tags[max(0, covered - 1) :]
        context.do(actions.Ack(self.tag, first, len(tags), covered > 0, False, others))

    @property
    def _cancels_before_last_ack(self) -> bool:
        """Whether to cancel first, as the ack would fetch a message that we would only return."""
        behaviour = self.behaviour
        return_matters = self._among_returns or behaviour.visible_delivery_limit is not None
        return self.prefetch == 1 and behaviour.may_be_quorum and return_matters

    def pause_timeout(self, is_paused: bool) -> None:
        if is_paused != self._is_timeout_paused:
            self._is_timeout_paused = is_paused
            self._context.do(actions.PauseTimeout(self.tag, is_paused))

    # Leaving

    def stop(self, cause: str, how: str = "left") -> None:
        """Finish what is running, then leave."""
        if not self.is_leaving:
            self._farewell = how, cause
            if self.state is State.CHECKING:
                self._end(at_once=False)
            elif self._must_clear:
                self._move(State.CLEARING)
                text = (
                    f"first handling the messages on '{self.queue}' that are close to the "
                    "delivery limit"
                )
                self.tell("note", text)
            else:
                self._move(State.FINISHING)
        self.go_on_leaving()

    def go_on_leaving(self) -> None:
        if self.state is State.CLEARING and not self._must_clear:
            self._move(State.FINISHING)
        if self.state is State.FINISHING and not (self.turn and self.turn.is_busy):
            self._tidy_by = self._tidy_by or self._context.now + TIME_TO_TIDY
            hold, is_late = self.hold, self._context.now >= self._tidy_by
            if not (hold and hold.is_busy) or (is_late and not hold.has_only_copies):
                self._end(at_once=False)

    @property
    def _must_clear(self) -> bool:
        turn = self.turn
        if self.pause.is_paused or not (turn and self.state in _STARTING and self.is_near_limit):
            return False
        is_healthy = not (turn.failure or turn.is_failing)
        has_room = self._context.quota.limit is None
        return is_healthy and has_room and counted_returns(self.window.oldest) > 0

    def abandon(self, how: str, cause: str, loss: SacctlError | None = None) -> None:
        """Leave now: the queue is lost, or the user will not wait."""
        self.loss = self.loss or loss
        if self.is_open:
            self._farewell = how, cause
            self._end(at_once=True)
        elif self.state is State.STOPPING:
            self._context.do(actions.StopDestination(self.tag, at_once=True))
        elif self.state is not State.CLOSING:
            self._close()

    def _end(self, at_once: bool) -> None:
        self._move(State.STOPPING)
        if self.turn:
            self.turn.end(self._farewell[1])
        self._context.do(actions.StopDestination(self.tag, at_once))

    def say_farewell(self) -> None:
        if self.confirmed is not None:
            (how, cause), failure = self._farewell, self.turn and self.turn.failure
            self.tell(how, cause=failure.cause if failure else cause)

    def settle(self, has_connection: bool) -> None:
        """Before closing, make sure that our acks are applied and that returns will keep order."""
        behaviour = self.behaviour
        is_needed = self._has_acked or self._may_have_only_some_returns
        has_channel = has_connection and self.confirmed is not None and self.loss is None
        if not (has_channel and is_needed) or self._last_ack is not None:
            self._close()
            return
        self._move(State.SETTLING)
        may_lose_acks = behaviour.may_drop_acks(self.prefetch)
        by_commit = behaviour.may_be_quorum and (self._among_returns or may_lose_acks)
        self._context.do(actions.Settle(self.tag, by_commit))

    def settled(self, more_may_wait: bool) -> None:
        if self.state is not State.SETTLING:
            return
        if more_may_wait and self._may_have_only_some_returns:
            self._move(State.REREADING)
            self._inspection_due = inf  # An inspection under way may have begun too long ago.
            self.inspect()
        else:
            self._close()

    @property
    def _may_have_only_some_returns(self) -> bool:
        is_full = 0 < self.prefetch <= len(self.window.unacked)
        return self.behaviour.may_be_quorum and self._among_returns and is_full

    def _close_with_circuit(self, is_fresh: bool) -> None:
        circuit = self._plan_circuit() if is_fresh else None
        if circuit is None:
            self.tell(
                "warning",
                f"warning: this worker cannot check whether '{self.queue}' has more returned "
                f"messages than the {self.prefetch} that it held. If so, those now come first. The "
                "delivery limit is near, or cannot be read, so checking could have dropped some.",
            )
        self._close(circuit)

    def _close(self, circuit: Circuit | None = None) -> None:
        self._move(State.CLOSING)
        self._circuit = circuit
        self._before_return(self)
        left = self.returns_left
        after_standbys = left is not None and left <= FEW_RETURNS
        after_standbys |= bool(self.hold and self.hold.keys and self.hold.queue.settings.may_limit)
        self._context.do(actions.Leave(self.tag, self._last_ack, circuit, after_standbys))

    def _move(self, state: State) -> None:
        assert state in NEXT_STATES[self.state], (self.state, state)
        self.state = state
