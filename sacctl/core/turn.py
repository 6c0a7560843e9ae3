"""One subscription's decisions, as a state machine: events in, effects out.

A turn starts when a worker subscribes and ends when it leaves or loses the queue. Deliveries
belong to their turn, so an event that comes after the end has no effect.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto

from sacctl.core.durations import backoff
from sacctl.core.messages import Delivery

FIRST_RETRY, LONGEST_RETRY = 0.1, 30.0


@dataclass(slots=True)
class Run:
    delivery: Delivery
    attempt: int


@dataclass(slots=True)
class Write:
    """Record these messages. With no handler, that is all the handling they get."""

    deliveries: list[Delivery]
    parked_for: str | None = None


@dataclass(slots=True)
class Ack:
    """Ack `count` messages, which end with `tag`."""

    tag: int
    count: int


@dataclass(slots=True)
class Failure:
    delivery: Delivery
    attempt: int
    reason: str


@dataclass(slots=True)
class Pause:
    seconds: float
    after: Failure | None = None


@dataclass(slots=True)
class Park:
    failure: Failure


@dataclass(slots=True)
class GiveUp:
    failure: Failure


@dataclass(slots=True)
class Decline:
    """An application's message has nowhere to go."""

    delivery: Delivery


class Halt:
    """Stop the handler now."""


class Leave:
    """Close the channel without cancelling, which returns all that is unacked in order."""


Effect = Run | Write | Ack | Pause | Park | GiveUp | Decline | Halt | Leave
Effects = tuple[Effect, ...]


class Phase(Enum):
    IDLE = auto()
    RUNNING = auto()
    PAUSED = auto()
    PARKING = auto()
    WRITING = auto()
    OVER = auto()


@dataclass(frozen=True, slots=True)
class Rules:
    has_handler: bool = False
    takes_any_message: bool = True
    """If not, only test messages are taken."""
    batch: int = 1
    """How many messages one write may take when there is no handler."""
    max_attempts: int | None = None
    park: bool = False
    takeover_delay: float = 0.0


class Quota:
    """`--count`, shared by a worker's turns so that together they start no more than it allows."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self.started = 0
        self.finished = 0

    def room(self, wanted: int) -> int:
        return wanted if self.limit is None else min(wanted, self.limit - self.started)

    @property
    def met(self) -> bool:
        return self.limit is not None and self.finished >= self.limit


class Turn:
    def __init__(self, rules: Rules, quota: Quota, may_start: Callable[[], bool]) -> None:
        self._rules = rules
        self._quota = quota
        self._may_start = may_start
        self._first = True
        self.phase = Phase.IDLE
        self.stopping = False
        self.waiting: deque[Delivery] = deque()
        self.in_hand: list[Delivery] = []
        self.attempt = 0
        self.last_error: str | None = None

    def delivered(self, deliveries: Iterable[Delivery]) -> Effects:
        if self.phase is Phase.OVER:
            return ()
        self.waiting.extend(deliveries)
        if self._first:
            self._first = False
            # A broker promotes us before it tells the consumer that it has closed.
            if self._rules.takeover_delay and self.waiting[0].redelivered:
                self.phase = Phase.PAUSED
                return (Pause(self._rules.takeover_delay),)
        return self.resume()

    def resume(self) -> Effects:
        """Start what is next, if anything may start."""
        if self.phase is not Phase.IDLE or not (self.in_hand or self.waiting):
            return ()
        if not self._may_start():
            return ()
        if not self.in_hand:
            rules = self._rules
            wanted = 1 if rules.has_handler else min(rules.batch, len(self.waiting))
            room = self._quota.room(wanted)
            if not room:
                return ()
            for _ in range(room):
                if not (rules.takes_any_message or self.waiting[0].is_test):
                    break
                self.in_hand.append(self.waiting.popleft())
            if not self.in_hand:
                return self._end(Decline(self.waiting[0]), Leave())
            self._quota.started += len(self.in_hand)
            if not rules.has_handler:
                self.phase = Phase.WRITING
                return (Write(self.in_hand),)
        self.phase = Phase.RUNNING
        self.attempt += 1
        return (Run(self.in_hand[0], self.attempt),)

    def succeeded(self) -> Effects:
        if self.phase is not Phase.RUNNING:
            return ()
        self.phase = Phase.WRITING
        return (Write(self.in_hand),)

    def failed(self, reason: str) -> Effects:
        if self.phase is not Phase.RUNNING:
            return ()
        self.last_error = reason
        failure = Failure(self.in_hand[0], self.attempt, reason)
        # The signal that stops us may have hit the handler too, so it is no ground to park.
        if self.stopping:
            return self._end(Leave())
        if self._rules.max_attempts is None or self.attempt < self._rules.max_attempts:
            self.phase = Phase.PAUSED
            return (Pause(backoff(self.attempt, FIRST_RETRY, LONGEST_RETRY), failure),)
        if self._rules.park:
            self.phase = Phase.PARKING
            return (Park(failure),)
        return self._end(GiveUp(failure), Leave())

    def pause_ended(self) -> Effects:
        if self.phase is not Phase.PAUSED:
            return ()
        self.phase = Phase.IDLE
        return self.resume()

    def parked(self) -> Effects:
        if self.phase is not Phase.PARKING:
            return ()
        self.phase = Phase.WRITING
        return (Write(self.in_hand, self.last_error),)

    def written(self) -> Effects:
        if self.phase is not Phase.WRITING:
            return ()
        ack = Ack(self.in_hand[-1].tag, len(self.in_hand))
        self._quota.finished += ack.count
        self.in_hand, self.attempt, self.last_error = [], 0, None
        self.phase = Phase.IDLE
        return self._end(ack, Leave()) if self.stopping else (ack, *self.resume())

    def stop(self) -> Effects:
        """Finish what is running, then leave."""
        self.stopping = True
        return self._end(Leave()) if self.phase in (Phase.IDLE, Phase.PAUSED) else ()

    def abandon(self) -> Effects:
        """Leave now: the queue is lost, or the user will not wait."""
        return () if self.phase is Phase.OVER else self._end(Halt(), Leave())

    def _end(self, *effects: Effect) -> Effects:
        self._quota.started -= len(self.in_hand)
        self.phase = Phase.OVER
        self.in_hand = []
        self.waiting.clear()
        return effects
