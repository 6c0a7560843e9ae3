"""A whole worker as a state machine: its turns, its lease, and its place in the succession."""

from collections import Counter, deque
from collections.abc import Callable
from itertools import count
from typing import Any

from sacctl.core.behaviour import Behaviour
from sacctl.core.durations import format_duration
from sacctl.core.errors import Conflict, Missing, SacctlError, Unreachable
from sacctl.core.identity import Identity
from sacctl.core.protocol import Hello, Promoted, Seat, Stopped, Takeover, Working
from sacctl.core.working import events, orders
from sacctl.core.working.crowding import Crowding
from sacctl.core.working.events import Event
from sacctl.core.working.fence import Fence
from sacctl.core.working.handling import Step
from sacctl.core.working.orders import Order, Send, Tell, Wake
from sacctl.core.working.rules import Quota, Rules
from sacctl.core.working.succession import Succession
from sacctl.core.working.tally import Tally, Vitals
from sacctl.core.working.turn import Orders, Phase, Turn

_COUNTED = "it had handled its --count"
_REPLACED = "another worker has been given its messages"


class Worker:
    def __init__(self, identity: Identity, rules: Rules, quota: Quota) -> None:
        self.turns: dict[str, Turn] = {}
        self.stopping = False
        self.tally = Tally(rules.name)
        self._identity, self._rules, self._quota = identity, rules, quota
        self._succession = Succession(identity.id, rules)
        self._crowding = Crowding(rules, quota)
        self._fence: Fence | None = None
        self._awaiting_handler: deque[Turn] = deque()
        self._numbers = count(1)
        self._failed_joins: Counter[str] = Counter()
        self._now = self._last_busy = 0.0
        self._prefetch = self._yet_to_join = 0
        self._orders: list[Order] = []

    def handle(self, event: Event, now: float) -> list[Order]:
        self._now, self._orders = now, []
        # First, so that nothing is renewed, started or counted as a failure after a lapse.
        if self._fence and now >= self._fence.lease.expires:
            self._lapse(event)
        _REACTIONS[type(event)](self, event)
        return self._orders

    def seats(self, now: float) -> list[Seat]:
        return [seat for turn in self.turns.values() if (seat := turn.seat(now))]

    def vitals(self, now: float) -> Vitals:
        is_leased = self._fence is not None and now < self._fence.lease.expires
        return self.tally.vitals(self.turns, is_leased and not self.stopping, now)

    def has_rejoined(self, queues: list[str], old_tags: frozenset[str]) -> bool:
        """Also true where it no longer will."""
        turns = filter(None, map(self.turns.get, queues))
        return all(turn.tag not in old_tags and turn.confirmed is not None for turn in turns)

    # The connection and its lease

    def _connected(self, event: events.Connected) -> None:
        self._fence = Fence(event.term, self._now)
        self._prefetch, self._yet_to_join = event.prefetch, len(event.queues)
        self._last_busy = self._now
        self.tally.connected(behaviour.queue.name for behaviour in event.queues)
        for queue, tag in event.listed_active.items():
            self._succession.note_listed(queue, tag, event.term)
        for behaviour in event.queues:
            self._join(behaviour)

    def _disconnected(self, event: events.Disconnected) -> None:
        if self._fence:
            self._fence = None
            self._abandon_all("lost", event.cause)

    def _lapse(self, _: object) -> None:
        if self._fence:
            term = self._fence.lease.term
            self._orders.append(orders.Disconnect(term))
            self._disconnected(events.Disconnected(f"its lease of {term:g} s ran out"))

    def _tick(self, event: events.Tick) -> None:
        fence, now, turns = self._fence, self._now, list(self.turns.values())
        if not fence:
            return
        if stood_still := fence.lease.tick(now):
            self._orders.append(orders.Excuse(stood_still))
        if event.receiving:
            fence.lease.excuse(now, at_work=any(turn.is_running for turn in turns))
            self._orders.append(orders.SetDeadline(fence.lease.expires))
        for turn in turns:
            if not turn.is_over:
                self._watch(turn, fence)
        self._orders += fence.ask(turns, now, at_once=bool(stood_still))
        self._stop_if_idle(turns)

    def _watch(self, turn: Turn, fence: Fence) -> None:
        limit = turn.behaviour.own_timeout(turn.prefetch)
        age = self._now - turn.window.oldest.received if turn.window.held else 0
        if fence.is_overdue(turn, self._now):
            self._lose(turn, f"no word from the queue for {fence.lease.term:g} s")
        elif limit is not None and age > limit:
            self._lose(turn, f"a message passed the consumer timeout of {format_duration(limit)}")
        else:
            self._orders += self._crowding.watch(turn, age, self._now)
            if not turn.is_announced:
                self._announce(turn)
            if turn.has_work(self._now):
                self._orders.append(Wake(turn, 0))

    def _stop_if_idle(self, turns: list[Turn]) -> None:
        """Time out of line is not idleness: messages may be waiting."""
        timeout = self._rules.idle_timeout
        if timeout is None or self.stopping:
            return
        if any(t.window.held for t in turns) or all(t.confirmed is None for t in turns):
            self._last_busy = self._now
        elif self._now - self._last_busy >= timeout:
            self._orders.append(Tell(f"no message for {format_duration(timeout)}"))
            self._stop(None, "it was idle")

    def _resumed(self, _: object) -> None:
        if self._fence:
            self._fence.lease.doubt(self._now)
            self._orders += self._fence.ask(self.turns.values(), self._now, at_once=True)

    def _proved(self, event: events.Proved) -> None:
        if fence := self._fence:
            was_in_doubt = fence.lease.in_doubt
            fence.proved(event.turn, event.asked, event.round_trip, self._now)
            self._orders.append(orders.SetDeadline(fence.lease.expires))
            if was_in_doubt:
                # Each in an event of its own, so that each start has its own look at the clock.
                self._orders += [Wake(t, 0) for t in self.turns.values() if t.has_work(self._now)]

    # Joining and leaving

    def _join(self, behaviour: Behaviour, after_loss: bool = False) -> None:
        if not self.stopping:
            number = next(self._numbers)
            turn = Turn(self._identity, number, behaviour, self._prefetch, self._rules, self._quota)
            self.turns[turn.queue] = turn
            self._orders.append(orders.Join(turn, self._failed_joins[turn.queue], after_loss))

    def _subscribing(self, event: events.Subscribing) -> None:
        event.turn.requested = event.turn.owes_proof_since = self._now

    def _subscribed(self, event: events.Subscribed) -> None:
        event.turn.confirmed = self._now
        self._failed_joins.pop(event.turn.queue, None)
        self._yet_to_join -= 1
        self._orders.append(event.turn.tell("joined", prefetch=self._prefetch))
        if not self._yet_to_join and all(turn.promoted is None for turn in self.turns.values()):
            self._orders.append(
                Tell(f"waiting on '{self._rules.name}' (prefetch {self._prefetch})")
            )

    def _lost(self, event: events.Lost) -> None:
        turn, failure = event.turn, event.failure
        if turn.lost_to or not self._fence:
            return
        turn.lost_to = failure
        self._crowding.note_loss(failure)
        self._obey(turn, turn.abandon("lost", failure.cause))
        if isinstance(failure, Missing):
            cause = f"the queue '{turn.queue}' was deleted"
            self._stop(Missing(cause, "Make it again with `sacctl declare`."))
        elif turn.confirmed is None and isinstance(failure, Unreachable):
            self._failed_joins[turn.queue] += 1
            self._orders.append(Tell(f"cannot subscribe yet: {failure.cause}"))
        # A consumer timeout is a 406 before 4.3, and a cancel since.
        elif turn.confirmed is not None and isinstance(failure, Unreachable | Conflict):
            self._orders.append(Tell(f"lost '{turn.queue}', and will rejoin: {failure.cause}"))
        else:
            self._stop(failure)

    def _lose(self, turn: Turn, cause: str) -> None:
        if turn.phase is not Phase.LEAVING:
            self._lost(events.Lost(turn, Unreachable(cause)))

    def _handler_stopped(self, event: events.HandlerStopped) -> None:
        turn = event.turn
        if turn.phase is Phase.ENDING:
            turn.phase = Phase.LEAVING
            if turn.confirmed is not None:
                how, cause = turn.farewell or ("left", _COUNTED)
                self._orders.append(
                    turn.tell(how, cause=turn.failure.cause if turn.failure else cause)
                )
            if turn.is_cleared:
                word = Stopped(turn.queue, turn.tag)
                self._succession.note_stopped(word, self._now)
                self._orders.append(Send(word, turn.topics))
            self._orders.append(orders.Leave(turn))

    def _left(self, event: events.Left) -> None:
        turn = self.turns.pop(event.turn.queue)
        if turn in self._awaiting_handler:
            self._awaiting_handler.remove(turn)
        if self._fence:
            self._join(turn.behaviour, after_loss=turn.lost_to is not None)

    def _asked_aside(self, event: events.AskedAside) -> None:
        for turn in list(self.turns.values()):
            if turn.tag in event.tags and not turn.stopping:
                if turn.promoted is not None:
                    self._orders.append(Tell(f"stepping aside on '{turn.queue}'"))
                self._obey(turn, turn.stop("it was asked to step aside"))

    def _stop_requested(self, event: events.StopRequested) -> None:
        self._stop(None, "it was told to stop")
        if event.at_once:
            self._abandon_all("left", "it was told to stop at once")

    def _stop(self, failure: SacctlError | None, cause: str = "") -> None:
        if failure or not self.stopping:
            self._orders.append(orders.ShutDown(failure))
        if not self.stopping:
            self.stopping = True
            for turn in self.turns.values():
                self._orders += turn.stop(failure.cause if failure else cause)

    def _abandon_all(self, how: str, cause: str) -> None:
        for turn in self.turns.values():
            self._orders += turn.abandon(how, cause)

    # Messages

    def _delivered(self, event: events.Delivered) -> None:
        turn = event.turn
        self._last_busy = self._now
        if not turn.delivered(event.deliveries, self._now):
            self._lose(turn, "the queue has taken its messages back")
        elif turn.promoted is None and not turn.is_over:
            turn.promoted = self._now
            self.tally.queues[turn.queue].takeovers += 1
            self._orders.append(turn.tell("active", f"active on '{turn.queue}'"))
        self._go_on(turn)

    def _woken(self, event: events.Woken) -> None:
        self._go_on(event.turn)

    def _attempt_ended(self, event: events.AttemptEnded) -> None:
        handling, turn = event.handling, event.handling.turn
        if handling.step is Step.RUNNING:
            self.tally.attempted(turn.queue, event.outcome, self._now - handling.attempted)
            self._obey(turn, turn.attempt_ended(handling, event.outcome, event.reason, self._now))

    def _parked(self, event: events.Parked) -> None:
        handling, turn = event.handling, event.handling.turn
        if handling.step is Step.PARKING:
            self._obey(turn, turn.parked(handling))

    def _parking_failed(self, event: events.ParkingFailed) -> None:
        handling, turn = event.handling, event.handling.turn
        if handling.step is Step.PARKING:
            self._obey(turn, turn.parking_failed(handling, event.cause, self._now))

    def _written(self, event: events.Written) -> None:
        handling, turn = event.handling, event.handling.turn
        if handling.step is Step.WRITING:
            self._last_busy = self._now
            self.tally.finished(handling)
            self._obey(turn, turn.written(handling, self._now))
            if self._quota.met:
                self._stop(None, _COUNTED)

    def _write_failed(self, event: events.WriteFailed) -> None:
        cause = event.failure.cause if event.failure else "its reader had had enough"
        self._orders += event.handling.turn.abandon("left", cause)
        self._stop(event.failure, cause)

    def _obey(self, turn: Turn, wanted: Orders) -> None:
        self._orders += wanted
        if turn.failure:
            self._stop(turn.failure)
        else:
            self._go_on(turn)

    def _go_on(self, turn: Turn) -> None:
        """Turns share the handlers, and get them in the order in which they asked."""
        waiting, quota = self._awaiting_handler, self._quota
        if quota.parallel is None:
            self._start(turn)
            return
        if turn not in waiting:
            waiting.append(turn)
        while waiting and not quota.is_full:
            if self._start(turn := waiting.popleft()):
                waiting.append(turn)
                if not quota.is_full and any(each.has_work(self._now) for each in waiting):
                    self._orders.append(Wake(turn, 0))  # Each start has its own look at the clock.
                return

    def _start(self, turn: Turn) -> bool:
        """Every start passes here."""
        fence, now = self._fence, self._now
        if not (fence and turn.has_work(now) and fence.lease.may_start(now)):
            return False
        if not turn.is_cleared:
            self._orders += self._succession.take_over(turn, fence, now)
        if now < turn.paused_until or fence.is_overdue(turn, now):
            return False
        # With no echo we may be cut off, and then a successor cannot know of us.
        if turn.unheard_since is not None and not fence.lease.is_proven_since(turn.unheard_since):
            return False
        self._orders += turn.start(now)
        if self._rules.key and turn.window.is_alone:
            self._orders += self._crowding.note_keyless(turn, now)
        if turn.failure:
            self._stop(turn.failure)
        return True

    # The succession

    def _announce_again(self, _: object) -> None:
        for turn in self.turns.values():
            self._announce(turn)

    def _announce(self, turn: Turn) -> None:
        if self._fence and turn.is_cleared and turn.phase is not Phase.LEAVING:
            self._orders += self._succession.announce(turn, self._fence)

    def _control_changed(self, event: events.ControlChanged) -> None:
        self._succession.can_speak = event.is_open
        if event.is_open:
            self._succession.begin_listening(event, self._now)
            self._announce_again(event)

    def _heard_working(self, notice: Working) -> None:
        turn = self.turns.get(notice.queue)
        if notice.worker != self._identity.id:
            self._succession.note_working(notice)
            if turn and turn.is_cleared and not turn.has_started:
                turn.is_cleared = turn.is_announced = False  # It spoke before our echo came.
                self._reconsider(turn)
        elif turn and turn.tag == notice.tag and turn.is_cleared and not turn.has_started:
            turn.paused_until, turn.unheard_since = 0.0, None
            self._go_on(turn)

    def _heard_stopped(self, notice: Stopped) -> None:
        if not notice.tag.startswith(self._identity.label):
            self._succession.note_stopped(notice, self._now)
            turn = self.turns.get(notice.queue)
            if turn and turn.has_started:
                self._announce(turn)  # Such late word has told the others that nobody works.
            self._reconsider(turn)

    def _heard_takeover(self, notice: Takeover) -> None:
        turn = self.turns.get(notice.queue)
        if turn and turn.tag == notice.tag and turn.phase is not Phase.LEAVING:
            self._lose(turn, _REPLACED)
        else:
            topics = turn.topics if turn else sorted({notice.queue, self._rules.name})
            self._orders.append(Send(Stopped(notice.queue, notice.tag), topics))

    def _heard_promoted(self, notice: Promoted) -> None:
        turn = self.turns.get(notice.queue)
        if turn and turn.is_cleared and turn.tag != notice.successor:
            self._lose(turn, _REPLACED)

    def _vanished(self, event: events.Vanished) -> None:
        self._succession.note_vanished(event.question, self._now)
        self._reconsider(self.turns.get(event.question.queue))

    def _reconsider(self, turn: Turn | None) -> None:
        if turn and not turn.is_cleared:
            turn.paused_until = 0.0
            self._go_on(turn)


_REACTIONS: dict[type, Callable[[Worker, Any], None]] = {
    events.Connected: Worker._connected,
    events.Disconnected: Worker._disconnected,
    events.Tick: Worker._tick,
    events.Resumed: Worker._resumed,
    events.DeadlineMissed: Worker._lapse,
    events.Proved: Worker._proved,
    events.Subscribing: Worker._subscribing,
    events.Subscribed: Worker._subscribed,
    events.Delivered: Worker._delivered,
    events.Lost: Worker._lost,
    events.Left: Worker._left,
    events.Woken: Worker._woken,
    events.AttemptEnded: Worker._attempt_ended,
    events.HandlerStopped: Worker._handler_stopped,
    events.Parked: Worker._parked,
    events.ParkingFailed: Worker._parking_failed,
    events.Written: Worker._written,
    events.WriteFailed: Worker._write_failed,
    events.ControlChanged: Worker._control_changed,
    Hello: Worker._announce_again,
    Working: Worker._heard_working,
    Stopped: Worker._heard_stopped,
    Takeover: Worker._heard_takeover,
    Promoted: Worker._heard_promoted,
    events.Vanished: Worker._vanished,
    events.AskedAside: Worker._asked_aside,
    events.StopRequested: Worker._stop_requested,
}
