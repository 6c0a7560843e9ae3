"""How the worker reacts to its connection, to the passing of time, and to proofs of its lease."""

from sacctl.base.durations import format_duration
from sacctl.worker.logic import actions, events, line
from sacctl.worker.logic.actions import Tell, Wake
from sacctl.worker.logic.lease import Proofs
from sacctl.worker.logic.state import WorkerState
from sacctl.worker.logic.subscription import Subscription
from sacctl.worker.logic.turn import Turn


def on_connected(worker: WorkerState, event: events.Connected) -> None:
    worker.proofs = Proofs(worker.context, event.term)
    worker.last_busy, worker.context.room_for_headers = worker.context.now, event.room_for_headers
    worker.yet_to_join = {each.behaviour.queue.name for each in event.queues}
    worker.prefetch.begin(event.prefetch)
    worker.tally.connected(each.behaviour.queue.name for each in event.queues)
    for queue, tag in event.listed_active.items():
        worker.succession.note_listed(queue, tag, event.term)
    for found in event.queues if not worker.stopping else ():
        subscription = line.add_subscription(worker, found.behaviour)
        line.on_inspected(worker, subscription, events.Inspected(subscription.tag, found))


def on_disconnected(worker: WorkerState, event: events.Disconnected) -> None:
    if worker.proofs:
        worker.proofs = None
        worker.abandon_all("lost", event.cause)


def on_lapse(worker: WorkerState, event: events.DeadlineMissed) -> None:
    if worker.proofs:
        term = worker.proofs.lease.term
        worker.context.do(actions.Disconnect(term))
        on_disconnected(worker, events.Disconnected(f"its lease of {term:g} s ran out"))


def on_tick(worker: WorkerState, event: events.Tick) -> None:
    proofs, subscriptions = worker.proofs, list(worker.subscriptions.values())
    if not proofs:
        return
    stood_still = proofs.lease.tick(worker.context.now)
    if event.receiving:
        _excuse_late_proofs(worker, subscriptions, proofs)
    for subscription in subscriptions:
        if subscription.is_open and proofs.is_overdue(subscription.tag):
            worker.lose(subscription, f"no answer from the queue for {proofs.lease.term:g} s")
        elif subscription.is_open and (turn := subscription.turn):
            if stood_still:
                turn.excuse(stood_still)
            _watch(worker, subscription, turn, proofs)
        if subscription.hold and subscription.is_open:
            if subscription.turn and subscription.held_report:
                subscription.hold.review(subscription.turn)
                subscription.held_report.warn(subscription.turn)
            worker.go_on(subscription)
    proofs.ask(subscriptions, at_once=bool(stood_still))
    _stop_if_idle(worker, subscriptions)


def _excuse_late_proofs(
    worker: WorkerState, subscriptions: list[Subscription], proofs: Proofs
) -> None:
    context, lease = worker.context, proofs.lease
    if lease.is_proven_since(context.now - lease.term / 3):
        return
    patiences = [
        worker.succession.ask_for_patience(each, each.turn, proofs)
        for each in subscriptions
        if context.options.has_handler and each.turn and each.turn.running
    ]
    lease.extend_while_receiving(context.now, min(patiences, default=None))
    context.do(actions.SetDeadline(lease.expires))


def _watch(worker: WorkerState, subscription: Subscription, turn: Turn, proofs: Proofs) -> None:
    worker.limits[subscription.queue].watch(subscription)
    worker.crowding.watch(subscription)
    if turn.has_worked:
        worker.given_back.forget(subscription.queue)
    if not worker.succession.has_announced(turn):
        worker.succession.announce(subscription, proofs)
    worker.timeouts.watch(subscription, turn)
    if subscription.has_work:
        worker.context.do(Wake(subscription.tag, 0))


def _stop_if_idle(worker: WorkerState, subscriptions: list[Subscription]) -> None:
    """Apply `--idle-timeout`. Time spent unsubscribed does not count, as messages may wait."""
    timeout, now = worker.context.options.idle_timeout, worker.context.now
    if timeout is None or worker.stopping:
        return
    is_out = all(each.confirmed is None for each in subscriptions) or worker.at_limit
    if is_out or worker.kept_out or any(each.has_messages for each in subscriptions):
        worker.last_busy = now
    elif now - worker.last_busy >= timeout:
        worker.context.do(Tell(f"no message for {format_duration(timeout)}"))
        worker.stop(None, "it was idle")


def on_resumed(worker: WorkerState, event: events.Resumed) -> None:
    if worker.proofs:
        worker.proofs.lease.doubt(worker.context.now)
        worker.proofs.ask(worker.subscriptions.values(), at_once=True)


def on_pinged(worker: WorkerState, event: events.Pinged) -> None:
    if worker.proofs:
        worker.proofs.pinged(event.asked, event.round_trip)
        worker.context.do(actions.SetDeadline(worker.proofs.lease.expires))


def on_proved(worker: WorkerState, subscription: Subscription, event: events.Proved) -> None:
    if proofs := worker.proofs:
        could_start = proofs.lease.may_start(worker.context.now)
        proofs.proved(subscription.tag, event.asked, event.round_trip)
        worker.context.do(actions.SetDeadline(proofs.lease.expires))
        # Wake the queues only if this proof unblocks them, to spare an overloaded worker.
        is_freed = not could_start and proofs.lease.may_start(worker.context.now)
        # Each queue starts in its own event, which checks the lease at a fresh time.
        for each in worker.subscriptions.values() if is_freed else ():
            if each.has_work:
                worker.context.do(Wake(each.tag, 0))
