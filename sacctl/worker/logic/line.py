"""How the worker joins and leaves a queue's line of consumers, and reacts to the other workers."""

from functools import partial

from sacctl.base.durations import reconnect_pause
from sacctl.base.errors import SacctlError
from sacctl.rabbit import protocol
from sacctl.rabbit.behaviour import Behaviour
from sacctl.worker.logic import events
from sacctl.worker.logic.actions import Tell
from sacctl.worker.logic.delivery_limit import LIMIT_POLL, DeliveryLimit
from sacctl.worker.logic.hold.elsewhere import HELD_POLL
from sacctl.worker.logic.state import WorkerState
from sacctl.worker.logic.subscription import State, Subscription
from sacctl.worker.logic.succession import RoleNotice
from sacctl.worker.logic.turn import Stage


def add_subscription(worker: WorkerState, behaviour: Behaviour) -> Subscription:
    new = Subscription(
        worker.context, next(worker.numbers), behaviour, partial(_before_return, worker)
    )
    worker.subscriptions[new.queue] = worker.by_tag[new.tag] = new
    worker.limits.setdefault(new.queue, DeliveryLimit(worker.context))
    return new


def on_inspected(worker: WorkerState, subscription: Subscription, event: events.Inspected) -> None:
    found, is_joining = event.found, subscription.state is State.CHECKING
    if isinstance(found, SacctlError):
        subscription.inspected(None)
        if is_joining:
            worker.lost(subscription, found)
        worker.go_on(subscription)
        return
    subscription.inspected(found)
    if is_joining or (subscription.is_open and subscription.turn):
        worker.limits[subscription.queue].inspected(subscription, found)
    if is_joining:
        _subscribe(worker, subscription)
    else:
        worker.go_on(subscription)


def _subscribe(worker: WorkerState, subscription: Subscription) -> None:
    prefetch = worker.prefetch.current
    assert prefetch is not None
    if subscription.queue in worker.held_elsewhere.queues:
        worker.held_elsewhere.look(subscription, HELD_POLL)
    elif worker.limits[subscription.queue].reached is None:
        subscription.subscribe(prefetch, worker.timeouts.lifts(subscription.behaviour, prefetch))
    else:
        subscription.inspect(LIMIT_POLL)


def on_subscribing(
    worker: WorkerState, subscription: Subscription, event: events.Subscribing
) -> None:
    subscription.requested = worker.context.now
    if worker.proofs:
        worker.proofs.expect(subscription.tag)


def on_subscribed(
    worker: WorkerState, subscription: Subscription, event: events.Subscribed
) -> None:
    subscription.subscribed()
    if subscription.hold or subscription.turn is None:  # Otherwise the turn has checked.
        worker.held_elsewhere.look(subscription)
    worker.has_been_in_line = True
    worker.failed_joins.pop(subscription.queue, None)
    is_last = worker.yet_to_join == {subscription.queue}
    worker.yet_to_join.discard(subscription.queue)
    if is_last and not any(each.turn for each in worker.subscriptions.values()):
        name, prefetch = worker.options.queue, subscription.prefetch or "unlimited"
        worker.context.do(Tell(f"waiting on '{name}' (prefetch {prefetch})"))


def on_lost(worker: WorkerState, subscription: Subscription, event: events.Lost) -> None:
    worker.lost(subscription, event.failure)


def on_destination_stopped(
    worker: WorkerState, subscription: Subscription, event: events.DestinationStopped
) -> None:
    turn = subscription.turn
    if subscription.state is State.STOPPING:
        subscription.say_farewell()
        worker.succession.say_stopped(subscription)
        subscription.settle(has_connection=worker.proofs is not None)
    elif turn and turn.stage is Stage.RESETTING:
        turn.wait_for_predecessor()
        worker.go_on(subscription)


def on_settled(worker: WorkerState, subscription: Subscription, event: events.Settled) -> None:
    subscription.settled(event.more_may_wait)


def _before_return(worker: WorkerState, subscription: Subscription) -> None:
    worker.limits[subscription.queue].note_return(subscription)
    worker.prefetch.note_returned(subscription, len(subscription.window.unacked))


def on_limit_marked(worker: WorkerState, event: events.LimitMarked) -> None:
    worker.limits[event.queue].marks_under_way -= 1
    if subscription := worker.subscriptions.get(event.queue):
        worker.go_on(subscription)


def on_counted(worker: WorkerState, subscription: Subscription, event: events.Counted) -> None:
    subscription.counted(event.more_may_wait)
    worker.go_on(subscription)


def on_went_round(worker: WorkerState, subscription: Subscription, event: events.WentRound) -> None:
    subscription.went_round(event.deliveries)
    if event.deliveries is None:
        worker.succession.note_gone_round(subscription.queue)
    worker.go_on(subscription)


def on_more_returned(
    worker: WorkerState, subscription: Subscription, event: events.MoreWereReturned
) -> None:
    worker.prefetch.note_returned(subscription, event.count)


def on_left(worker: WorkerState, old: Subscription, event: events.Left) -> None:
    del worker.subscriptions[old.queue], worker.by_tag[old.tag]
    worker.given_back.keep(old)
    if old in worker.awaiting_handler:
        worker.awaiting_handler.remove(old)
    if worker.proofs:
        worker.proofs.forget(old.tag)
    if worker.proofs and not worker.stopping:
        new, pause = add_subscription(worker, old.behaviour), worker.prefetch.time_until_rejoin
        if failures := worker.failed_joins[old.queue]:
            pause = reconnect_pause(failures)
        # After a loss the queue may have been deleted, or declared again as another kind.
        new.inspect(pause) if old.loss or pause else _subscribe(worker, new)


def on_asked_aside(worker: WorkerState, event: events.AskedAside) -> None:
    for subscription in worker.subscriptions.values():
        if subscription.tag in event.tags and not subscription.is_leaving:
            if subscription.turn:
                worker.context.do(Tell(f"stepping aside on '{subscription.queue}'"))
            subscription.stop("it was asked to step aside")


def on_pause_changed(worker: WorkerState, event: events.PauseChanged) -> None:
    for subscription in worker.subscriptions.values():
        if subscription.is_open:
            subscription.pause.look()


def on_pause_seen(worker: WorkerState, subscription: Subscription, event: events.PauseSeen) -> None:
    if subscription.is_open:
        subscription.pause.hear(event, has_turn=subscription.turn is not None)
        if subscription.is_leaving:
            subscription.go_on_leaving()
        worker.go_on(subscription)


def on_stop_requested(worker: WorkerState, event: events.StopRequested) -> None:
    worker.stop(None, "it was told to stop")
    if event.at_once:
        worker.abandon_all("left", "it was told to stop at once")


def on_hello(worker: WorkerState, event: protocol.Hello) -> None:
    for subscription in worker.subscriptions.values():
        worker.succession.announce(subscription, worker.proofs)
        if subscription.turn and subscription.is_open:
            worker.prefetch.announce(subscription)


def on_present(worker: WorkerState, event: protocol.Present) -> None:
    worker.succession.note_answer()


def on_control_changed(worker: WorkerState, event: events.ControlChanged) -> None:
    worker.succession.control_changed(event)
    if event.is_open:
        on_hello(worker, protocol.Hello())
        for subscription in worker.subscriptions.values():
            if subscription.turn and subscription.is_open:  # It may have missed a request.
                subscription.pause.look()


def on_role_notice(worker: WorkerState, event: RoleNotice) -> None:
    queue = event.question.queue if isinstance(event, events.Vanished) else event.queue
    subscription = worker.subscriptions.get(queue)
    is_replaced = worker.succession.hear(event, subscription, worker.proofs)
    if subscription and is_replaced:
        worker.lose(subscription, "another worker has been given its messages")
    elif subscription and subscription.turn:
        worker.go_on(subscription)
    elif worker.proofs and isinstance(event, protocol.Stopped):
        worker.proofs.note_work(worker.subscriptions.values())  # We may be promoted next.


def on_prefetch_in_use(worker: WorkerState, event: protocol.PrefetchInUse) -> None:
    if subscription := worker.subscriptions.get(event.queue):
        worker.prefetch.follow(subscription, event.prefetch)


def on_lower(worker: WorkerState, event: protocol.Lower) -> None:
    worker.prefetch.lower(worker.subscriptions.values(), event)


def on_at_limit(worker: WorkerState, event: protocol.AtLimit) -> None:
    subscription = worker.subscriptions.get(event.queue)
    if subscription and event.worker != worker.context.identity.id:
        worker.limits[event.queue].hear(subscription, event.limit)
        if subscription.state is State.IN_LINE and not subscription.window.unacked:
            subscription.stop("a message was near the delivery limit")
