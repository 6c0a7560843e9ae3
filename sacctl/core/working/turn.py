"""One subscription's messages, from their delivery to their ack.

A turn starts when a worker subscribes and ends when it leaves or loses the queue. Deliveries
belong to their turn, so nothing starts after its end.
"""

from enum import Enum, auto
from heapq import heappop, heappush
from itertools import islice, takewhile

from sacctl.core.behaviour import Behaviour
from sacctl.core.errors import AnswerIsNo, BadUsage, SacctlError
from sacctl.core.identity import Identity
from sacctl.core.messages import Delivery
from sacctl.core.protocol import Seat
from sacctl.core.queues import parked_name
from sacctl.core.records import Recorder
from sacctl.core.text import counted, shorten
from sacctl.core.working.events import Outcome
from sacctl.core.working.handling import Handling, Step, retry_after
from sacctl.core.working.orders import Ack, Order, Park, Run, StopHandler, Tell, Wake, Write
from sacctl.core.working.returns import times_returned
from sacctl.core.working.rules import Quota, Rules
from sacctl.core.working.window import Window

QUICK = 0.001
"""After a message that took less, the next ack will follow at once."""
Orders = tuple[Order, ...]
_AT_WORK = Step.RUNNING, Step.PARKING


class Phase(Enum):
    OPEN = auto()
    ENDING = auto()
    """Nothing more starts, and its handlers are being stopped."""
    LEAVING = auto()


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
        self.phase = Phase.OPEN
        self.has_started = self.stopping = False
        self.window = Window(rules.key)
        self.in_hand: dict[Handling, None] = {}
        """In the order in which they were taken."""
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
        self.unheard_since: float | None = None
        """When it announced itself, until the echo has come."""
        self.paused_until = 0.0
        self.among_returns = True
        """Whether all its messages so far have come from a quorum queue's list of returns."""
        self._rules, self._quota = rules, quota
        self._retries: list[tuple[float, int, Handling]] = []
        """A heap of those in hand that are waiting, by when they are due."""

    @property
    def topics(self) -> list[str]:
        """A partition's workers listen under its own name or under the group's."""
        return [self.queue, self.group] if self.group else [self.queue]

    @property
    def may_hold_part_of_returns(self) -> bool:
        return self.among_returns and 0 < self.prefetch <= len(self.window.held)

    @property
    def is_over(self) -> bool:
        return self.phase is not Phase.OPEN

    @property
    def is_running(self) -> bool:
        return any(handling.step is Step.RUNNING for handling in self.in_hand)

    def has_work(self, now: float) -> bool:
        if self.stopping or self.is_over or now < self.paused_until:
            return False
        return (self.window.can_start and self._quota.room(1) > 0) or self._is_retry_due(now)

    def seat(self, now: float) -> Seat | None:
        if self.requested is None or self.confirmed is None or self.is_over:
            return None
        in_hand = None
        if oldest := next(iter(self.in_hand), None):
            in_hand, held = oldest.describe(now), self.window.held.values()
            in_hand.count = len(self.in_hand)
            in_hand.expires = any("expiration" in each.properties for each in held)
            failing = (each for each in self.in_hand if each.last_error)
            first = min(failing, key=lambda each: each.delivery.tag, default=oldest)
            in_hand.failing = None if first is oldest else first.describe(now)
        return Seat(
            queue=self.queue,
            tag=self.tag,
            requested_ago=now - self.requested,
            confirmed_ago=now - self.confirmed,
            delivered_ago=None if self.last_delivery is None else now - self.last_delivery,
            held=len(self.window.held),
            leaving=self.stopping,
            in_hand=in_hand,
        )

    def delivered(self, deliveries: list[Delivery], now: float) -> bool:
        """False if they show that the queue has taken back messages that we hold."""
        unbroken, held = True, self.window.held
        for delivery in deliveries:
            if not delivery.redelivered or times_returned(delivery) is None:
                self.among_returns = False
            elif not self.among_returns and self.behaviour.may_be_quorum:
                unbroken = unbroken and not held and delivery is deliveries[0]
                if unbroken:
                    self._come_back()
        self.window.add(deliveries)
        self.last_delivery = now
        return unbroken and not 0 < self.prefetch < len(held)

    def _come_back(self) -> None:
        """Another consumer has had the queue in between, as after a pre-emption."""
        self._comebacks += 1
        self.among_returns = True
        self.recorder.turn, self.promoted = f"{self._name}.{self._comebacks}", None
        self.is_cleared = self.is_announced = self.has_started = False

    def start(self, now: float) -> Orders:
        """Try one that is in hand again, or take the next. For a turn that `has_work`."""
        self.has_started = True
        if not self._rules.has_handler:
            return self._write_next(now)
        handling = heappop(self._retries)[2] if self._is_retry_due(now) else self._take(1, now)
        self._quota.at_work += 1
        if handling.must_park:
            handling.step = Step.PARKING
            return (Park(handling),)
        handling.step, handling.attempted = Step.RUNNING, now
        handling.attempt += 1
        return (Run(handling),)

    def _write_next(self, now: float) -> Orders:
        count = self._quota.room(min(self._rules.batch, len(self.window.held)))
        if not self._rules.takes_any_message:
            upcoming = islice(self.window.upcoming(), count)
            count = len(list(takewhile(lambda delivery: delivery.is_test, upcoming)))
        if not count:
            return self._fail(_nowhere_to_go(self.queue, self.window.oldest))
        handling = self._take(count, now)
        handling.step = Step.WRITING
        return (Write(handling),)

    def _take(self, count: int, now: float) -> Handling:
        handling = Handling(self, *self.window.take(count), now)
        self.in_hand[handling] = None
        self._quota.started += count
        return handling

    def attempt_ended(
        self, handling: Handling, outcome: Outcome, reason: str, now: float
    ) -> Orders:
        """For one that is running."""
        self._quota.at_work -= 1
        if outcome is Outcome.DONE:
            self._quota.parked_in_a_row = 0
            handling.step = Step.WRITING
            return (Write(handling),)
        # The signal that stops us may have hit the handler too, so it is no ground to park.
        if self.stopping:
            return handling.tell("interrupted", "", reason), *self._put_off(handling, 0, now)
        if outcome is Outcome.UNREAD:
            handling.attempt -= 1
            return self._put_off(handling, 0, now)
        handling.last_error = reason
        if outcome is Outcome.TROUBLE:
            handling.attempt -= 1
            problem = f"no attempt is counted for {handling.subject}: {reason}"
            return self._set_back(handling, problem, now)
        return self._after_failure(handling, outcome is Outcome.REJECTED, now)

    def _after_failure(self, handling: Handling, is_rejected: bool, now: float) -> Orders:
        rules, quota, failed = self._rules, self._quota, handling.failure
        quietly = handling.tell("failed", "", handling.last_error)
        is_last = rules.max_attempts is not None and handling.attempt >= rules.max_attempts
        if is_rejected or (is_last and rules.park):
            if rules.max_parked is None or quota.parked_in_a_row < rules.max_parked:
                quota.parked_in_a_row += 1
                handling.must_park = True
                return quietly, *self._put_off(handling, 0, now)
            failed += f"; not parked, after {quota.parked_in_a_row} in a row"
        elif is_last:
            self._put_off(handling, 0, now)
            advice = "It is still at the head of the queue. Mend the handler, or `sacctl park` it."
            if handling.key is not None:  # `park` takes the head, which may be a good message.
                advice = "It is still queued. Mend the handler, or give --on-failure park."
            return quietly, *self._fail(AnswerIsNo(f"gave up: {failed}", advice))
        seconds, text = retry_after(handling.attempt, failed)
        told = handling.tell("failed", text, handling.last_error)
        return told, *self._put_off(handling, seconds, now)

    def parked(self, handling: Handling) -> Orders:
        self._quota.at_work -= 1
        handling.step = Step.WRITING
        text = f"{handling.failure}; parked in '{parked_name(self.queue)}'"
        return handling.tell("parked", text, handling.last_error), Write(handling)

    def parking_failed(self, handling: Handling, cause: str, now: float) -> Orders:
        self._quota.at_work -= 1
        problem = f"cannot park {handling.subject}: {cause}"
        if self.stopping:
            return self.tell("warning", problem), *self._put_off(handling, 0, now)
        return self._set_back(handling, problem, now)

    def written(self, handling: Handling, now: float) -> Orders:
        tag, count = handling.deliveries[-1].tag, len(handling.deliveries)
        handling.step = Step.OVER
        del self.in_hand[handling]
        self.window.finish(handling.key, handling.deliveries)
        self._quota.finished += count
        # Messages of other keys may be unfinished, and they come in between.
        and_earlier = handling.key is None
        if not (self.stopping or self._quota.met):
            more_at_once = bool(self.window.held) and now - handling.taken < QUICK
            return (Ack(self, tag, count, and_earlier, more_at_once),)
        if self.among_returns and self.prefetch == 1 and self.behaviour.may_be_quorum:
            # An ack now would bring the next returned message, which would then go to the back.
            self.last_ack = tag
            return self._end()
        return Ack(self, tag, count, and_earlier, False), *self._end_if_idle()

    def pause(self, seconds: float, now: float) -> Wake:
        self.paused_until = now + seconds
        return Wake(self, seconds)

    def tell(self, event: str, text: str = "", **details: object) -> Tell:
        return Tell(text, event, {"queue": self.queue, "turn": self.recorder.turn} | details)

    def stop(self, cause: str) -> Orders:
        """Finish what is running, then leave."""
        self.farewell = self.farewell or ("left", cause)
        self.stopping = True
        return self._end_if_idle()

    def abandon(self, event: str, cause: str) -> Orders:
        """Leave now: the queue is lost, or the user will not wait."""
        if self.is_over:
            return (StopHandler(self, True),) if self.phase is Phase.ENDING else ()
        self.farewell = event, cause
        cut = [h.tell("interrupted", "", cause) for h in self.in_hand if h.step is Step.RUNNING]
        return *cut, *self._end(at_once=True)

    def _fail(self, failure: SacctlError) -> Orders:
        self.failure = self.failure or failure
        return self.stop(failure.cause)

    def _end_if_idle(self) -> Orders:
        return () if self.is_over or len(self.in_hand) > len(self._retries) else self._end()

    def _end(self, at_once: bool = False) -> Orders:
        for handling in self.in_hand:
            self._quota.started -= len(handling.deliveries)
            self._quota.at_work -= handling.step in _AT_WORK
            handling.step = Step.OVER
        self.phase = Phase.ENDING
        return (StopHandler(self, at_once),)

    def _is_retry_due(self, now: float) -> bool:
        return bool(self._retries) and self._retries[0][0] <= now

    def _put_off(self, handling: Handling, seconds: float, now: float) -> Orders:
        handling.step = Step.WAITING
        heappush(self._retries, (now + seconds, handling.delivery.tag, handling))
        if self.stopping:
            return self._end_if_idle()
        return (Wake(self, seconds),) if seconds else ()

    def _set_back(self, handling: Handling, problem: str, now: float) -> Orders:
        handling.setbacks += 1
        seconds, text = retry_after(handling.setbacks, problem)
        return self.tell("warning", text), *self._put_off(handling, seconds, now)


def _nowhere_to_go(queue: str, delivery: Delivery) -> BadUsage:
    size = counted(len(delivery.body), "byte")
    return BadUsage(
        f"the next message on '{queue}' is an application's, with nowhere to go; it stays queued",
        f"{size}: {shorten(delivery.body[:2000].decode(errors='backslashreplace'), 500)}",
        "To take it, give a handler (-- COMMAND), a file (--log FILE, or > FILE), or --drain.",
    )
