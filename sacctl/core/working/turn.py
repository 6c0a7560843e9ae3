"""One subscription's messages, from their delivery to their ack.

A turn starts when a worker subscribes and ends when it leaves or loses the queue. Deliveries
belong to their turn, so nothing starts after its end.
"""

from collections import deque
from dataclasses import dataclass
from enum import Enum, auto

from sacctl.core.behaviour import Behaviour
from sacctl.core.control import InHand, Seat
from sacctl.core.durations import backoff, format_duration
from sacctl.core.errors import AnswerIsNo, BadUsage, SacctlError
from sacctl.core.identity import Identity
from sacctl.core.messages import Delivery
from sacctl.core.queues import parked_name
from sacctl.core.records import Recorder
from sacctl.core.text import counted, shorten
from sacctl.core.working.events import Outcome
from sacctl.core.working.orders import Ack, Order, Park, Run, StopHandler, Tell, Wake, Write
from sacctl.core.working.returns import times_returned

FIRST_RETRY, LONGEST_RETRY = 0.1, 30.0
QUICK = 0.001
"""After a message that took less, the next ack will follow at once."""
Orders = tuple[Order, ...]


class Phase(Enum):
    IDLE = auto()
    RUNNING = auto()
    PARKING = auto()
    WRITING = auto()
    ENDING = auto()
    """Nothing more starts, and the handler is being stopped."""
    LEAVING = auto()


@dataclass(frozen=True, slots=True)
class Rules:
    name: str = ""
    """The queue or group."""
    has_handler: bool = False
    takes_any_message: bool = True
    """If not, only test messages are taken."""
    batch: int = 1
    """How many messages one write may take when there is no handler."""
    max_attempts: int | None = None
    park: bool = False
    max_parked: int | None = None
    takeover_delay: float = 0.0
    idle_timeout: float | None = None


class Quota:
    """What a worker's turns count together, for `--count` and `--max-parked`."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self.started = 0
        self.finished = 0
        self.parked_in_a_row = 0

    def room(self, wanted: int) -> int:
        return wanted if self.limit is None else min(wanted, self.limit - self.started)

    @property
    def met(self) -> bool:
        return self.limit is not None and self.finished >= self.limit


class Turn:
    def __init__(
        self,
        worker: Identity,
        number: int,
        behaviour: Behaviour,
        prefetch: int,
        rules: Rules,
        quota: Quota,
    ) -> None:
        self.tag, self.behaviour, self.prefetch = worker.tag(number), behaviour, prefetch
        self.queue = queue = behaviour.queue.name
        self.group = rules.name if rules.name != queue else behaviour.queue.group
        self._name, self._comebacks = f"{worker.id}.{number}", 0
        self.recorder = Recorder(queue, self.group, worker.name, self._name)
        self.phase = Phase.IDLE
        self.has_started = self.is_over = self.stopping = False
        self.waiting: deque[Delivery] = deque()
        self.in_hand: list[Delivery] = []
        self.attempt = 0
        self.last_error: str | None = None
        self.last_ack: int | None = None
        """A tag that is to be acked on the way out, after a cancel."""
        self.failure: SacctlError | None = None
        """Why the worker cannot go on."""
        self.lost_to: SacctlError | None = None
        self.farewell: tuple[str, str] | None = None
        """Whether it has `left` or `lost` the queue, and why."""
        self.requested: float | None = None
        self.confirmed: float | None = None
        self.promoted: float | None = None
        self.last_delivery: float | None = None
        self.owes_proof_since: float | None = None
        self.is_cleared = self.is_announced = False
        """Whether its predecessor has stopped, and whether its successor has been told of it."""
        self.paused_until = 0.0
        self.among_returns = True
        """Whether all its messages so far have come from a quorum queue's list of returns."""
        self._rules, self._quota = rules, quota
        self._taken = 0.0
        self._setbacks = 0
        self._must_park = False

    @property
    def topics(self) -> list[str]:
        """A partition's workers listen under its own name or under the group's."""
        return [self.queue, self.group] if self.group else [self.queue]

    @property
    def held(self) -> list[Delivery]:
        return [*self.in_hand, *self.waiting]

    @property
    def may_hold_part_of_returns(self) -> bool:
        return self.among_returns and 0 < self.prefetch <= len(self.in_hand) + len(self.waiting)

    def has_work(self, now: float) -> bool:
        return (
            bool(self.waiting or self.in_hand)
            and self.phase is Phase.IDLE
            and now >= self.paused_until
        )

    def seat(self, now: float) -> Seat | None:
        if self.requested is None or self.confirmed is None or self.is_over:
            return None
        in_hand = None
        if self.in_hand:
            label, age = shorten(self.in_hand[0].label), round(now - self._taken, 3)
            expires = "expiration" in self.in_hand[0].properties
            in_hand = InHand(
                label, age, self.attempt or 1, self.last_error, self._id_in_hand, expires
            )
        return Seat(
            queue=self.queue,
            tag=self.tag,
            requested_ago=now - self.requested,
            confirmed_ago=now - self.confirmed,
            delivered_ago=None if self.last_delivery is None else now - self.last_delivery,
            held=len(self.in_hand) + len(self.waiting),
            leaving=self.stopping,
            in_hand=in_hand,
        )

    def delivered(self, deliveries: list[Delivery], now: float) -> bool:
        """False if they show that the queue has taken back messages that we hold."""
        unbroken = True
        for delivery in deliveries:
            if not delivery.redelivered or times_returned(delivery) is None:
                self.among_returns = False
            elif not self.among_returns and self.behaviour.may_be_quorum:
                unbroken = unbroken and not (self.in_hand or self.waiting)
                if unbroken:
                    self._come_back()
            self.waiting.append(delivery)
        self.last_delivery = now
        return unbroken and not 0 < self.prefetch < len(self.in_hand) + len(self.waiting)

    def _come_back(self) -> None:
        """Another consumer has had the queue in between, as after a pre-emption."""
        self._comebacks += 1
        self.among_returns = True
        self.recorder.turn, self.promoted = f"{self._name}.{self._comebacks}", None
        self.is_cleared = self.is_announced = self.has_started = False

    def start(self, now: float) -> Orders:
        """Go on with what is in hand, or take the next. For a turn that `has_work`."""
        rules, self.has_started = self._rules, True
        if not self.in_hand:
            room = self._quota.room(1 if rules.has_handler else min(rules.batch, len(self.waiting)))
            if not room:
                return ()
            for _ in range(room):
                if not (rules.takes_any_message or self.waiting[0].is_test):
                    break
                self.in_hand.append(self.waiting.popleft())
            if not self.in_hand:
                self.failure = _nowhere_to_go(self.queue, self.waiting[0])
                return self._end()
            self._quota.started += len(self.in_hand)
            self._taken = now
            if not rules.has_handler:
                self.phase = Phase.WRITING
                return (Write(self, self.in_hand),)
        if self._must_park:
            self.phase = Phase.PARKING
            return (Park(self, self.in_hand[0], self.attempt, self.last_error or ""),)
        self.phase = Phase.RUNNING
        self.attempt += 1
        return (Run(self, self.in_hand[0], self.attempt),)

    def attempt_ended(self, outcome: Outcome, reason: str, now: float) -> Orders:
        if self.phase is not Phase.RUNNING:
            return ()
        if outcome is Outcome.DONE:
            self._quota.parked_in_a_row = 0
            self.phase = Phase.WRITING
            return (Write(self, self.in_hand),)
        # The signal that stops us may have hit the handler too, so it is no ground to park.
        if self.stopping:
            return self._of_attempt("interrupted", "", reason), *self._end()
        self.phase = Phase.IDLE
        if outcome is Outcome.UNREAD:
            self.attempt -= 1
            return ()
        self.last_error = reason
        if outcome is Outcome.TROUBLE:
            self.attempt -= 1
            return self._set_back(f"no attempt is counted for {self._subject}: {reason}", now)
        return self._after_failure(outcome is Outcome.REJECTED, now)

    def _after_failure(self, is_rejected: bool, now: float) -> Orders:
        rules, quota, failed = self._rules, self._quota, self._failed
        is_last = rules.max_attempts is not None and self.attempt >= rules.max_attempts
        if is_rejected or (is_last and rules.park):
            if rules.max_parked is None or quota.parked_in_a_row < rules.max_parked:
                quota.parked_in_a_row += 1
                self._must_park = True
                return (self._of_attempt("failed", "", self.last_error),)
            failed += f"; not parked, after {quota.parked_in_a_row} in a row"
        elif is_last:
            advice = "It is still at the head of the queue. Mend the handler, or `sacctl park` it."
            self.failure = AnswerIsNo(f"gave up: {failed}", advice)
            return self._of_attempt("failed", "", self.last_error), *self._end()
        seconds = backoff(self.attempt, FIRST_RETRY, LONGEST_RETRY)
        text = f"{failed}; again in {format_duration(seconds)}"
        return self._of_attempt("failed", text, self.last_error), self.pause(seconds, now)

    def parked(self) -> Orders:
        if self.phase is not Phase.PARKING:
            return ()
        self.phase = Phase.WRITING
        text = f"{self._failed}; parked in '{parked_name(self.queue)}'"
        return self._of_attempt("parked", text, self.last_error), Write(
            self, self.in_hand, self.last_error
        )

    def parking_failed(self, cause: str, now: float) -> Orders:
        if self.phase is not Phase.PARKING:
            return ()
        self.phase, problem = Phase.IDLE, f"cannot park {self._subject}: {cause}"
        return (
            (self.tell("warning", problem), *self._end())
            if self.stopping
            else self._set_back(problem, now)
        )

    def written(self, now: float) -> Orders:
        if self.phase is not Phase.WRITING:
            return ()
        tag, count = self.in_hand[-1].tag, len(self.in_hand)
        self._quota.finished += count
        self.in_hand, self.attempt, self.last_error = [], 0, None
        self.phase, self._setbacks, self._must_park = Phase.IDLE, 0, False
        if not (self.stopping or self._quota.met):
            return (Ack(self, tag, count, bool(self.waiting) and now - self._taken < QUICK),)
        if self.among_returns and self.prefetch == 1 and self.behaviour.may_be_quorum:
            # An ack now would bring the next returned message, which would then go to the back.
            self.last_ack = tag
            return self._end()
        return Ack(self, tag, count, False), *self._end()

    def pause(self, seconds: float, now: float) -> Wake:
        self.paused_until = now + seconds
        return Wake(self, seconds)

    def tell(self, event: str, text: str = "", **details: object) -> Tell:
        return Tell(text, event, {"queue": self.queue, "turn": self.recorder.turn} | details)

    def stop(self, cause: str) -> Orders:
        """Finish what is running, then leave."""
        self.farewell = self.farewell or ("left", cause)
        self.stopping = True
        return self._end() if self.phase is Phase.IDLE else ()

    def abandon(self, event: str, cause: str) -> Orders:
        """Leave now: the queue is lost, or the user will not wait."""
        if self.is_over:
            return (StopHandler(self, True),) if self.phase is Phase.ENDING else ()
        self.farewell = event, cause
        cut = [self._of_attempt("interrupted", "", cause)] if self.phase is Phase.RUNNING else []
        return *cut, *self._end(at_once=True)

    def _end(self, at_once: bool = False) -> Orders:
        self._quota.started -= len(self.in_hand)
        self.phase, self.is_over = Phase.ENDING, True
        return (StopHandler(self, at_once),)

    def _set_back(self, problem: str, now: float) -> Orders:
        self._setbacks += 1
        seconds = backoff(self._setbacks, FIRST_RETRY, LONGEST_RETRY)
        text = f"{problem}; again in {format_duration(seconds)}"
        return self.tell("warning", text), self.pause(seconds, now)

    def _of_attempt(self, event: str, text: str, cause: str | None) -> Tell:
        about = {"message": self.in_hand[0].label, "message_id": self._id_in_hand}
        return self.tell(event, text, attempt=self.attempt, cause=cause, **about)

    @property
    def _id_in_hand(self) -> str | None:
        return self.in_hand[0].properties.get("message_id")

    @property
    def _subject(self) -> str:
        return self.in_hand[0].label + (f" on '{self.queue}'" if self.group else "")

    @property
    def _failed(self) -> str:
        return f"attempt {self.attempt} of {self._subject} failed: {self.last_error}"


def _nowhere_to_go(queue: str, delivery: Delivery) -> BadUsage:
    size = counted(len(delivery.body), "byte")
    return BadUsage(
        f"the next message on '{queue}' is an application's, with nowhere to go; it stays queued",
        f"{size}: {shorten(delivery.body[:2000].decode(errors='backslashreplace'), 500)}",
        "To take it, give a handler (-- COMMAND), a file (--log FILE, or > FILE), or --drain.",
    )
