"""A whole worker as a state machine. It hands each event to the part whose business that is."""

from collections import Counter, deque
from collections.abc import Callable
from itertools import count
from typing import Any

from sacctl.base.durations import format_duration, reconnect_pause
from sacctl.base.errors import Conflict, Forbidden, Missing, SacctlError, Unreachable
from sacctl.rabbit import protocol
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.messages import Delivery
from sacctl.worker.logic import actions, events, recovery
from sacctl.worker.logic.actions import Action, Tell, Wake
from sacctl.worker.logic.context import Context, Quota
from sacctl.worker.logic.crowding import Crowding
from sacctl.worker.logic.delivery_limit import POLL, DeliveryLimit
from sacctl.worker.logic.events import Event
from sacctl.worker.logic.given_back import GivenBack
from sacctl.worker.logic.hold.elsewhere import POLL as HELD_POLL
from sacctl.worker.logic.hold.elsewhere import HeldElsewhere
from sacctl.worker.logic.job import Job, Step
from sacctl.worker.logic.options import Options
from sacctl.worker.logic.outage import LASTING
from sacctl.worker.logic.prefetch import SharedPrefetch
from sacctl.worker.logic.proofs import Proofs
from sacctl.worker.logic.subscription import COUNTED, State, Subscription
from sacctl.worker.logic.succession import Succession, Word
from sacctl.worker.logic.tally import Tally, Vitals
from sacctl.worker.logic.timeouts import Timeouts
from sacctl.worker.logic.turn import Stage, Turn

MOST_KEYS_TOLD = 500
"""The most held keys that a worker reports over all its queues, so that its answer stays small."""


class Worker:
    def __init__(self, options: Options) -> None:
        self.quota = Quota(options.count, options.parallel)
        self._context = context = Context(options.identity, options, self.quota)
        self.subscriptions: dict[str, Subscription] = {}
        """By queue. While the worker is connected and not stopping, every queue has one."""
        self.options, self.stopping = options, False
        self.tally = Tally(options.queue)
        self.prefetch = SharedPrefetch(context)
        self._by_tag: dict[str, Subscription] = {}
        self._succession, self._timeouts = Succession(context), Timeouts(context)
        self._crowding, self._held_elsewhere = Crowding(context), HeldElsewhere(context)
        self._given_back = GivenBack()
        self._limits: dict[str, DeliveryLimit] = {}
        self._proofs: Proofs | None = None
        """None while the worker is not connected."""
        self._awaiting_handler: deque[Subscription] = deque()
        self._numbers = count(1)
        self._failed_joins: Counter[str] = Counter()
        self._last_busy = 0.0
        self._unanswered: str | None = None
        self._yet_to_join: set[str] = set()
        self.has_been_in_line = False

    def handle(self, event: Event, now: float) -> list[Action]:
        context = self._context
        context.now, context.actions = now, []
        # Check the lease first, so that nothing is renewed, started or failed after a lapse.
        if self._proofs and now >= self._proofs.lease.expires:
            self._lapse(event)
        if not isinstance(event, events.OfSubscription):
            _REACTIONS[type(event)](self, event)
        elif subscription := self._by_tag.get(event.tag):
            _REACTIONS[type(event)](self, subscription, event)
        return context.actions

    @property
    def at_limit(self) -> list[str]:
        """The queues that the worker keeps out of, because their delivery limit is near."""
        return [queue for queue, limit in self._limits.items() if limit.reached is not None]

    @property
    def kept_out(self) -> list[str]:
        """The queues that the worker keeps out of, since it cannot resume their held keys."""
        return sorted(self._held_elsewhere.queues)

    @property
    def trouble(self) -> str | None:
        """Why the worker's own destination cannot take messages."""
        return self._context.outage.trouble or self._unanswered

    def subscription(self, tag: str) -> Subscription:
        return self._by_tag[tag]

    def split_keys(self, now: float) -> dict[str, str]:
        return self._context.spread.split_keys(now)

    def lasting_trouble(self, now: float) -> str | None:
        return self.trouble if now - self._context.outage.trouble_since >= LASTING else None

    def seats(self, now: float) -> list[protocol.Seat]:
        most_keys = max(1, MOST_KEYS_TOLD // (len(self.subscriptions) or 1))
        return [seat for each in self.subscriptions.values() if (seat := each.seat(now, most_keys))]

    def vitals(self, now: float) -> Vitals:
        is_leased = self._proofs is not None and now < self._proofs.lease.expires
        may_be_ready = is_leased and not self.stopping and self.trouble is None
        subscriptions, can_speak = self.subscriptions.values(), self._succession.can_speak
        vitals = self.tally.vitals(subscriptions, self.at_limit, may_be_ready, can_speak, now)
        vitals.is_unfit = self.trouble is not None
        return vitals

    def has_rejoined(self, queues: list[str], old_tags: frozenset[str]) -> bool:
        """Whether the worker is back in line on these queues, or has left them for good."""
        left_out = self.at_limit + self.kept_out
        return all(
            each.tag not in old_tags and (each.confirmed is not None or each.queue in left_out)
            for each in filter(None, map(self.subscriptions.get, queues))
        )

    def own_copy(self, note: protocol.NoteParked) -> tuple[str, Delivery] | None:
        """The turn in which the worker had a message that `park` has taken, and that message."""
        if subscription := self.subscriptions.get(note.record.queue):
            self._given_back.keep(subscription)  # After a forced close, it may not have left yet.
        return self._given_back.find(note)

    # The connection and its lease

    def _connected(self, event: events.Connected) -> None:
        self._proofs = Proofs(self._context, event.term)
        self._last_busy, self._context.room_for_headers = self._context.now, event.room_for_headers
        self._yet_to_join = {each.behaviour.queue.name for each in event.queues}
        self.prefetch.begin(event.prefetch)
        self.tally.connected(each.behaviour.queue.name for each in event.queues)
        for queue, tag in event.listed_active.items():
            self._succession.note_listed(queue, tag, event.term)
        for found in event.queues if not self.stopping else ():
            subscription = self._add_subscription(found.behaviour)
            self._inspected(subscription, events.Inspected(subscription.tag, found))

    def _disconnected(self, event: events.Disconnected) -> None:
        if self._proofs:
            self._proofs = None
            self._abandon_all("lost", event.cause)

    def _lapse(self, _: object) -> None:
        if self._proofs:
            term = self._proofs.lease.term
            self._context.do(actions.Disconnect(term))
            self._disconnected(events.Disconnected(f"its lease of {term:g} s ran out"))

    def _tick(self, event: events.Tick) -> None:
        proofs, subscriptions = self._proofs, list(self.subscriptions.values())
        if not proofs:
            return
        stood_still = proofs.lease.tick(self._context.now)
        if event.receiving:
            self._excuse_late_proofs(subscriptions, proofs)
        for subscription in subscriptions:
            if subscription.is_open and proofs.is_overdue(subscription.tag):
                self._lose(subscription, f"no answer from the queue for {proofs.lease.term:g} s")
            elif subscription.is_open and (turn := subscription.turn):
                if stood_still:
                    turn.excuse(stood_still)
                self._watch(subscription, turn, proofs)
            if subscription.hold:
                self._review_hold(subscription)
        proofs.ask(subscriptions, at_once=bool(stood_still))
        self._stop_if_idle(subscriptions)

    def _excuse_late_proofs(self, subscriptions: list[Subscription], proofs: Proofs) -> None:
        context, lease = self._context, proofs.lease
        if lease.is_proven_since(context.now - lease.term / 3):
            return
        patiences = [
            self._succession.ask_for_patience(each, each.turn, proofs)
            for each in subscriptions
            if context.options.has_handler and each.turn and each.turn.is_running
        ]
        lease.excuse(context.now, min(patiences, default=None))
        context.do(actions.SetDeadline(lease.expires))

    def _watch(self, subscription: Subscription, turn: Turn, proofs: Proofs) -> None:
        self._limits[subscription.queue].watch(subscription)
        self._crowding.watch(subscription)
        if turn.has_worked:
            self._given_back.forget(subscription.queue)
        if not self._succession.has_announced(turn):
            self._succession.announce(subscription, proofs)
        self._timeouts.watch(subscription, turn)
        if subscription.has_work:
            self._context.do(Wake(subscription.tag, 0))

    def _stop_if_idle(self, subscriptions: list[Subscription]) -> None:
        """Time out of line is not idleness: messages may be waiting."""
        timeout, now = self._context.options.idle_timeout, self._context.now
        if timeout is None or self.stopping:
            return
        is_out = all(each.confirmed is None for each in subscriptions) or self.at_limit
        if is_out or self.kept_out or any(each.has_messages for each in subscriptions):
            self._last_busy = now
        elif now - self._last_busy >= timeout:
            self._context.do(Tell(f"no message for {format_duration(timeout)}"))
            self._stop(None, "it was idle")

    def _resumed(self, _: object) -> None:
        if self._proofs:
            self._proofs.lease.doubt(self._context.now)
            self._proofs.ask(self.subscriptions.values(), at_once=True)

    def _pinged(self, event: events.Pinged) -> None:
        if self._proofs:
            self._proofs.pinged(event.asked, event.round_trip)
            self._context.do(actions.SetDeadline(self._proofs.lease.expires))

    def _proved(self, subscription: Subscription, event: events.Proved) -> None:
        if proofs := self._proofs:
            could_start = proofs.lease.may_start(self._context.now)
            proofs.proved(subscription.tag, event.asked, event.round_trip)
            self._context.do(actions.SetDeadline(proofs.lease.expires))
            # Waking every queue for a proof that frees none would keep a starved worker starved.
            is_freed = not could_start and proofs.lease.may_start(self._context.now)
            # Each starts in an event of its own, so that each checks the lease at a fresh time.
            for each in self.subscriptions.values() if is_freed else ():
                if each.has_work:
                    self._context.do(Wake(each.tag, 0))

    # Joining

    def _add_subscription(self, behaviour: Behaviour) -> Subscription:
        new = Subscription(self._context, next(self._numbers), behaviour, self._before_return)
        self.subscriptions[new.queue] = self._by_tag[new.tag] = new
        self._limits.setdefault(new.queue, DeliveryLimit(self._context))
        return new

    def _inspected(self, subscription: Subscription, event: events.Inspected) -> None:
        found, is_joining = event.found, subscription.state is State.CHECKING
        if isinstance(found, SacctlError):
            subscription.inspected(None)
            if is_joining:
                self._lost(subscription, events.Lost(subscription.tag, found))
            self._go_on(subscription)
            return
        subscription.inspected(found)
        if is_joining or (subscription.is_open and subscription.turn):
            self._limits[subscription.queue].inspected(subscription, found)
        if is_joining:
            self._subscribe(subscription)
        else:
            self._go_on(subscription)

    def _subscribe(self, subscription: Subscription) -> None:
        prefetch = self.prefetch.current
        assert prefetch is not None
        if subscription.queue in self._held_elsewhere.queues:
            self._held_elsewhere.look(subscription, HELD_POLL)
        elif self._limits[subscription.queue].reached is None:
            subscription.subscribe(prefetch, self._timeouts.lifts(subscription.behaviour, prefetch))
        else:
            subscription.inspect(POLL)

    def _subscribing(self, subscription: Subscription, _: object) -> None:
        subscription.subscribing()
        if self._proofs:
            self._proofs.expect(subscription.tag)

    def _subscribed(self, subscription: Subscription, _: object) -> None:
        subscription.subscribed()
        if subscription.hold or subscription.turn is None:  # A turn has looked already.
            self._held_elsewhere.look(subscription)
        self.has_been_in_line = True
        self._failed_joins.pop(subscription.queue, None)
        is_last = self._yet_to_join == {subscription.queue}
        self._yet_to_join.discard(subscription.queue)
        if is_last and not any(each.turn for each in self.subscriptions.values()):
            name, prefetch = self.options.queue, subscription.prefetch or "unlimited"
            self._context.do(Tell(f"waiting on '{name}' (prefetch {prefetch})"))

    # Leaving

    def _lost(self, subscription: Subscription, event: events.Lost) -> None:
        failure, queue = event.failure, subscription.queue
        if subscription.loss or not self._proofs:
            return
        self._timeouts.note_loss(subscription, failure)
        subscription.abandon("lost", failure.cause, failure)
        self._go_on(subscription)
        may_pass = isinstance(failure, Unreachable) or (
            isinstance(failure, Forbidden) and self.has_been_in_line
        )
        if isinstance(failure, Missing):
            cause = f"the queue '{queue}' was deleted"
            self._stop(Missing(cause, "Make it again with `sacctl declare`."))
        elif subscription.confirmed is None and may_pass:
            self._failed_joins[queue] += 1
            self._context.do(Tell(f"cannot subscribe yet: {failure.cause}"))
        # A consumer timeout is a 406 before 4.3, and a cancel since.
        elif subscription.confirmed is not None and (may_pass or isinstance(failure, Conflict)):
            self._context.do(Tell(f"lost '{queue}', and will rejoin: {failure.cause}"))
        else:
            self._stop(failure)

    def _lose(self, subscription: Subscription, cause: str) -> None:
        if not subscription.has_stopped:
            self._lost(subscription, events.Lost(subscription.tag, Unreachable(cause)))

    def _destination_stopped(self, subscription: Subscription, _: object) -> None:
        turn = subscription.turn
        if subscription.state is State.STOPPING:
            subscription.say_farewell()
            self._succession.say_stopped(subscription)
            subscription.settle(has_connection=self._proofs is not None)
        elif turn and turn.stage is Stage.RESETTING:
            turn.wait_for_predecessor()
            self._go_on(subscription)

    def _settled(self, subscription: Subscription, event: events.Settled) -> None:
        subscription.settled(event.more_may_wait)

    def _before_return(self, subscription: Subscription) -> None:
        self._limits[subscription.queue].note_return(subscription)
        self.prefetch.note_returned(subscription, len(subscription.window.held))

    def _limit_marked(self, event: events.LimitMarked) -> None:
        self._limits[event.queue].marks_under_way -= 1
        if subscription := self.subscriptions.get(event.queue):
            self._go_on(subscription)

    def _counted(self, subscription: Subscription, event: events.Counted) -> None:
        subscription.counted(event.more_may_wait)
        self._go_on(subscription)

    def _went_round(self, subscription: Subscription, event: events.WentRound) -> None:
        subscription.went_round(event.deliveries)
        if event.deliveries is None:
            self._succession.note_gone_round(subscription.queue)
        self._go_on(subscription)

    def _more_returned(self, subscription: Subscription, event: events.MoreWereReturned) -> None:
        self.prefetch.note_returned(subscription, event.count)

    def _left(self, old: Subscription, _: object) -> None:
        del self.subscriptions[old.queue], self._by_tag[old.tag]
        self._given_back.keep(old)
        if old in self._awaiting_handler:
            self._awaiting_handler.remove(old)
        if self._proofs:
            self._proofs.forget(old.tag)
        if self._proofs and not self.stopping:
            new, pause = self._add_subscription(old.behaviour), self.prefetch.time_until_rejoin
            if failures := self._failed_joins[old.queue]:
                pause = reconnect_pause(failures)
            # After a loss the queue may have been deleted, or declared again as another kind.
            new.inspect(pause) if old.loss or pause else self._subscribe(new)

    def _asked_aside(self, event: events.AskedAside) -> None:
        for subscription in self.subscriptions.values():
            if subscription.tag in event.tags and not subscription.is_leaving:
                if subscription.turn:
                    self._context.do(Tell(f"stepping aside on '{subscription.queue}'"))
                subscription.stop("it was asked to step aside")

    def _stop_requested(self, event: events.StopRequested) -> None:
        self._stop(None, "it was told to stop")
        if event.at_once:
            self._abandon_all("left", "it was told to stop at once")

    def _stop(self, failure: SacctlError | None, cause: str = "") -> None:
        if failure or not self.stopping:
            self._context.do(actions.ShutDown(failure))
        self.stopping = True
        for subscription in self.subscriptions.values():
            subscription.stop(failure.cause if failure else cause)

    def _abandon_all(self, how: str, cause: str) -> None:
        for subscription in self.subscriptions.values():
            subscription.abandon(how, cause)

    # Messages

    def _delivered(self, subscription: Subscription, event: events.Delivered) -> None:
        before, round_trip = subscription.turn, self._proofs.round_trip if self._proofs else 0.0
        self._last_busy, is_first = self._context.now, not subscription.has_had_messages
        self.tally.delivered(subscription.queue, event.deliveries, self._last_busy)
        if not subscription.delivered(event.deliveries, round_trip):
            self._lose(subscription, "the queue has taken its messages back")
        elif event.deliveries[0].redelivered and subscription.is_open:
            self._limits[subscription.queue].note_redelivery(subscription)
            if is_first and not self._succession.knows_predecessor(subscription.queue):
                subscription.doubt_returns()
        self._after_arrival(subscription, before)

    def _keys_read(self, subscription: Subscription, _: object) -> None:
        subscription.window.admit()
        self._go_on(subscription)

    def _heard_of_held(self, subscription: Subscription, event: events.OfHeldQueue) -> None:
        if not (subscription.is_open and (hold := subscription.hold)):
            return
        before = subscription.turn
        if not subscription.hear_of_held(hold, event):
            self._lose(
                subscription,
                "its .held queue has been deleted, or has had another consumer or source",
            )
        self._after_arrival(subscription, before)
        if hold.queue.other_key is not None and subscription.queue not in self.kept_out:
            self._held_elsewhere.keep_out(subscription, hold.queue.other_key)
        ends, hold.postponed = hold.postponed, []
        for each in ends:
            self._attempt_ended(subscription, each)

    def _held_keys_seen(self, subscription: Subscription, event: events.HeldKeysSeen) -> None:
        if subscription.is_open:
            self._held_elsewhere.hear(subscription, event)
            self._go_on(subscription)

    def _loss_accepted(self, subscription: Subscription, _: object) -> None:
        if subscription.hold and subscription.is_open:
            subscription.hold.accept_loss()
            self._go_on(subscription)

    def _after_arrival(self, subscription: Subscription, before: Turn | None) -> None:
        if subscription.turn is not before:
            self.tally.queues[subscription.queue].takeovers += 1
            self.prefetch.announce(subscription)
        if self._proofs:
            self._proofs.note_work(self.subscriptions.values())
        self._go_on(subscription)

    def _review_hold(self, subscription: Subscription) -> None:
        if (hold := subscription.hold) and subscription.is_open:
            if subscription.turn and subscription.held_report:
                hold.review(subscription.turn)
                subscription.held_report.warn(subscription.turn)
            self._go_on(subscription)

    def _woken(self, subscription: Subscription, _: object) -> None:
        self._go_on(subscription)

    def _attempt_ended(self, subscription: Subscription, event: events.AttemptEnded) -> None:
        context, turn = self._context, subscription.turn
        if turn and (job := turn.job_at(Step.RUNNING, event.job)):
            if subscription.hold and subscription.hold.postpones(job, event):
                return
            if context.options.has_handler:
                self.tally.attempted(subscription.queue, event.outcome, context.now - job.attempted)
            recovery.note_outcome(context, job, event, self.subscriptions.values())
            is_done = turn.attempt_ended(job, event, subscription.is_leaving)
            if subscription.hold and job.last_error and event.outcome is not events.Outcome.DONE:
                subscription.hold.note_failure(job)
            self._after_step(subscription, turn, job if is_done else None)

    def _destination_checked(self, event: events.DestinationChecked) -> None:
        recovery.note_check(self._context, event.trouble, self.subscriptions.values())

    def _left_unanswered(self, event: events.Unanswered) -> None:
        self._unanswered = event.cause

    def _starting(self, subscription: Subscription, event: events.Starting) -> None:
        if (turn := subscription.turn) and (job := turn.job_at(Step.RUNNING, event.job)):
            job.is_starting, job.attempted = not event.is_over, self._context.now

    def _parked(self, subscription: Subscription, event: events.Parked) -> None:
        if (turn := subscription.turn) and (job := turn.job_at(Step.PARKING, event.job)):
            self._after_step(subscription, turn, job if turn.parked(job) else None)

    def _parking_failed(self, subscription: Subscription, event: events.ParkingFailed) -> None:
        if (turn := subscription.turn) and (job := turn.job_at(Step.PARKING, event.job)):
            turn.parking_failed(job, event.cause)
            self._after_step(subscription, turn, None)

    def _recorded(self, subscription: Subscription, event: events.Recorded) -> None:
        if (turn := subscription.turn) and (job := turn.job_at(Step.RECORDING, event.job)):
            self._after_step(subscription, turn, job)

    def _output_failed(self, subscription: Subscription, event: events.OutputFailed) -> None:
        cause = (
            event.failure.cause if event.failure else "the program that read its output had ended"
        )
        subscription.abandon("left", cause)
        self._stop(event.failure, cause)

    def _after_step(self, subscription: Subscription, turn: Turn, finished: Job | None) -> None:
        if finished:
            self._last_busy = self._context.now
            is_head = not finished.is_held and finished.delivery is subscription.window.oldest
            self.tally.finished(subscription.queue, finished, is_head)
            subscription.finish(turn, finished)
        if turn.failure:
            self._stop(turn.failure)
        elif self._context.quota.met:
            self._stop(None, COUNTED)
        elif subscription.state is not State.IN_LINE:
            subscription.go_on_leaving()
        self._go_on(subscription)

    def _go_on(self, subscription: Subscription) -> None:
        """Queues share the handlers, and get them in the order in which they asked."""
        waiting, quota = self._awaiting_handler, self._context.quota
        if subscription.hold:
            subscription.go_on_holding(subscription.hold)
        if quota.parallel is None:
            self._start(subscription)
            return
        if subscription not in waiting:
            waiting.append(subscription)
        while waiting and not quota.is_full:
            if self._start(subscription := waiting.popleft()):
                waiting.append(subscription)
                if not quota.is_full and any(each.has_work for each in waiting):
                    # Start the next job in a new event, which checks the lease at a fresh time.
                    self._context.do(Wake(subscription.tag, 0))
                return

    def _start(self, subscription: Subscription) -> bool:
        """Start one job if lease and succession allow it. Every attempt passes through here."""
        proofs, turn = self._proofs, subscription.turn
        if not (proofs and turn and subscription.has_work):
            if turn and self._context.options.batch_wait:
                turn.wait_for_batch()
            return False
        if not proofs.lease.may_start(self._context.now) or proofs.is_overdue(subscription.tag):
            return False
        if self._limits[subscription.queue].marks_under_way:
            return False
        is_ours = turn.stage is Stage.WORKING
        if not (is_ours or self._succession.take_over(subscription, turn, proofs)):
            return False
        if not is_ours and turn.close_if_outdated():
            subscription.look_for_held_keys()
            return False
        turn.start()
        if turn.failure:
            self._stop(turn.failure)
        elif self._context.options.key and subscription.window.is_alone:
            self._crowding.note_keyless(subscription)
        return True

    # The other workers

    def _greeted(self, _: object) -> None:
        for subscription in self.subscriptions.values():
            self._succession.announce(subscription, self._proofs)
            if subscription.turn and subscription.is_open:
                self.prefetch.announce(subscription)

    def _answered(self, _: object) -> None:
        self._succession.note_answer()

    def _control_changed(self, event: events.ControlChanged) -> None:
        self._succession.control_changed(event)
        if event.is_open:
            self._greeted(event)

    def _heard_of_role(self, word: Word) -> None:
        queue = word.question.queue if isinstance(word, events.Vanished) else word.queue
        subscription = self.subscriptions.get(queue)
        is_replaced = self._succession.hear(word, subscription, self._proofs)
        if subscription and is_replaced:
            self._lose(subscription, "another worker has been given its messages")
        elif subscription and subscription.turn:
            self._go_on(subscription)
        elif self._proofs and isinstance(word, protocol.Stopped):
            self._proofs.note_work(self.subscriptions.values())  # It may be our turn next.

    def _heard_holding(self, notice: protocol.Holding) -> None:
        if subscription := self.subscriptions.get(notice.queue):
            self.prefetch.follow(subscription, notice.prefetch)

    def _heard_lower(self, notice: protocol.Lower) -> None:
        self.prefetch.lower(self.subscriptions.values(), notice)

    def _heard_at_limit(self, notice: protocol.AtLimit) -> None:
        subscription = self.subscriptions.get(notice.queue)
        if subscription and notice.worker != self._context.identity.id:
            self._limits[notice.queue].hear(subscription, notice.limit)
            if subscription.state is State.IN_LINE and not subscription.window.held:
                subscription.stop("a message was near the delivery limit")


_REACTIONS: dict[type, Callable[..., Any]] = {
    events.Connected: Worker._connected,
    events.Disconnected: Worker._disconnected,
    events.Tick: Worker._tick,
    events.Resumed: Worker._resumed,
    events.DeadlineMissed: Worker._lapse,
    events.Pinged: Worker._pinged,
    events.Proved: Worker._proved,
    events.Inspected: Worker._inspected,
    events.Subscribing: Worker._subscribing,
    events.Subscribed: Worker._subscribed,
    events.Delivered: Worker._delivered,
    events.HeldArrived: Worker._heard_of_held,
    events.HeldWritten: Worker._heard_of_held,
    events.HeldSettled: Worker._heard_of_held,
    events.HeldMark: Worker._heard_of_held,
    events.HeldInspected: Worker._heard_of_held,
    events.HeldCancelled: Worker._heard_of_held,
    events.HeldRejoined: Worker._heard_of_held,
    events.HeldKeysSeen: Worker._held_keys_seen,
    events.LossAccepted: Worker._loss_accepted,
    events.KeysRead: Worker._keys_read,
    events.Woken: Worker._woken,
    events.AttemptEnded: Worker._attempt_ended,
    events.Starting: Worker._starting,
    events.DestinationChecked: Worker._destination_checked,
    events.Unanswered: Worker._left_unanswered,
    events.Parked: Worker._parked,
    events.ParkingFailed: Worker._parking_failed,
    events.Recorded: Worker._recorded,
    events.OutputFailed: Worker._output_failed,
    events.Lost: Worker._lost,
    events.DestinationStopped: Worker._destination_stopped,
    events.Settled: Worker._settled,
    events.MoreWereReturned: Worker._more_returned,
    events.Counted: Worker._counted,
    events.WentRound: Worker._went_round,
    events.LimitMarked: Worker._limit_marked,
    events.Left: Worker._left,
    events.AskedAside: Worker._asked_aside,
    events.StopRequested: Worker._stop_requested,
    events.ControlChanged: Worker._control_changed,
    events.Vanished: Worker._heard_of_role,
    protocol.Hello: Worker._greeted,
    protocol.Present: Worker._answered,
    protocol.Working: Worker._heard_of_role,
    protocol.Stopped: Worker._heard_of_role,
    protocol.Takeover: Worker._heard_of_role,
    protocol.Promoted: Worker._heard_of_role,
    protocol.Holding: Worker._heard_holding,
    protocol.Lower: Worker._heard_lower,
    protocol.AtLimit: Worker._heard_at_limit,
}
