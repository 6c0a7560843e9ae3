"""How the worker reacts to deliveries, and to the end of each step in handling them."""

from sacctl.worker.logic import events
from sacctl.worker.logic.actions import Tell, Wake
from sacctl.worker.logic.context import TOLD_IN_FULL
from sacctl.worker.logic.job import Job, Step
from sacctl.worker.logic.state import WorkerState
from sacctl.worker.logic.subscription import COUNT_REACHED, State, Subscription
from sacctl.worker.logic.turn import Turn


def on_delivered(worker: WorkerState, subscription: Subscription, event: events.Delivered) -> None:
    before, round_trip = subscription.turn, worker.proofs.round_trip if worker.proofs else 0.0
    worker.last_busy, is_first = worker.context.now, not subscription.has_had_messages
    worker.tally.delivered(subscription.queue, event.deliveries, worker.last_busy)
    if not subscription.delivered(event.deliveries, round_trip):
        worker.lose(subscription, "the queue has taken its messages back")
    elif event.deliveries[0].redelivered and subscription.is_open:
        worker.limits[subscription.queue].note_redelivery(subscription)
        if is_first and not worker.succession.knows_predecessor(subscription.queue):
            subscription.doubt_returns()
    _after_arrival(worker, subscription, before)


def on_keys_read(worker: WorkerState, subscription: Subscription, event: events.KeysRead) -> None:
    subscription.window.admit()
    worker.go_on(subscription)


def on_held_queue_event(
    worker: WorkerState, subscription: Subscription, event: events.OfHeldQueue
) -> None:
    if not (subscription.is_open and (hold := subscription.hold)):
        return
    before = subscription.turn
    if not subscription.hear_of_held(hold, event):
        cause = "its .held queue has been deleted, or has had another consumer or source"
        worker.lose(subscription, cause)
    _after_arrival(worker, subscription, before)
    if hold.queue.other_key is not None and subscription.queue not in worker.kept_out:
        worker.held_elsewhere.keep_out(subscription, hold.queue.other_key)
    ends, hold.postponed = hold.postponed, []
    for each in ends:
        on_attempt_ended(worker, subscription, each)


def on_held_keys_seen(
    worker: WorkerState, subscription: Subscription, event: events.HeldKeysSeen
) -> None:
    if subscription.is_open:
        worker.held_elsewhere.hear(subscription, event)
        worker.go_on(subscription)


def on_loss_accepted(
    worker: WorkerState, subscription: Subscription, event: events.LossAccepted
) -> None:
    if subscription.hold and subscription.is_open:
        subscription.hold.accept_loss()
        worker.go_on(subscription)


def _after_arrival(worker: WorkerState, subscription: Subscription, before: Turn | None) -> None:
    if subscription.turn is not before:
        worker.tally.queues[subscription.queue].takeovers += 1
        worker.prefetch.announce(subscription)
    if worker.proofs:
        worker.proofs.note_work(worker.subscriptions.values())
    worker.go_on(subscription)


def on_woken(worker: WorkerState, subscription: Subscription, event: events.Woken) -> None:
    worker.go_on(subscription)


def on_attempt_ended(
    worker: WorkerState, subscription: Subscription, event: events.AttemptEnded
) -> None:
    context, turn = worker.context, subscription.turn
    if turn and (job := turn.job_at(Step.RUNNING, event.job)):
        if subscription.hold and subscription.hold.postpones(job, event):
            return
        if context.options.has_handler:
            worker.tally.attempted(subscription.queue, event.outcome, context.now - job.attempted)
        _note_outcome(worker, job, event)
        is_done = turn.attempt_ended(job, event, subscription.is_leaving)
        if subscription.hold and job.last_error and event.outcome is not events.Outcome.DONE:
            subscription.hold.note_failure(job)
        _after_step(worker, subscription, turn, job if is_done else None)


def on_destination_checked(worker: WorkerState, event: events.DestinationChecked) -> None:
    outage = worker.context.outage
    has_recovered = outage.trouble is not None and event.trouble is None
    outage.note_trouble(event.trouble, worker.context.now)
    if has_recovered:
        _hurry(worker)


def on_unanswered(worker: WorkerState, event: events.Unanswered) -> None:
    worker.unanswered = event.cause


def on_starting(worker: WorkerState, subscription: Subscription, event: events.Starting) -> None:
    if (turn := subscription.turn) and (job := turn.job_at(Step.RUNNING, event.job)):
        job.is_starting, job.attempted = not event.is_over, worker.context.now


def on_parked(worker: WorkerState, subscription: Subscription, event: events.Parked) -> None:
    if (turn := subscription.turn) and (job := turn.job_at(Step.PARKING, event.job)):
        _after_step(worker, subscription, turn, job if turn.parked(job) else None)


def on_parking_failed(
    worker: WorkerState, subscription: Subscription, event: events.ParkingFailed
) -> None:
    if (turn := subscription.turn) and (job := turn.job_at(Step.PARKING, event.job)):
        turn.parking_failed(job, event.cause)
        _after_step(worker, subscription, turn, None)


def on_recorded(worker: WorkerState, subscription: Subscription, event: events.Recorded) -> None:
    if (turn := subscription.turn) and (job := turn.job_at(Step.RECORDING, event.job)):
        _after_step(worker, subscription, turn, job)


def on_output_failed(
    worker: WorkerState, subscription: Subscription, event: events.OutputFailed
) -> None:
    cause = event.failure.cause if event.failure else "the program that read its output had ended"
    subscription.abandon("left", cause)
    worker.stop(event.failure, cause)


def _after_step(
    worker: WorkerState, subscription: Subscription, turn: Turn, finished: Job | None
) -> None:
    if finished:
        worker.last_busy = worker.context.now
        is_head = not finished.is_held and finished.delivery is subscription.window.oldest
        worker.tally.finished(subscription.queue, finished, is_head)
        subscription.finish(turn, finished)
    if turn.failure:
        worker.stop(turn.failure)
    elif worker.context.quota.met:
        worker.stop(None, COUNT_REACHED)
    elif subscription.state is not State.IN_LINE:
        subscription.go_on_leaving()
    worker.go_on(subscription)


def _note_outcome(worker: WorkerState, job: Job, ended: events.AttemptEnded) -> None:
    """Learn from an attempt whether the destination works, and whether an outage is over."""
    context, outage = worker.context, worker.context.outage
    if ended.outcome in (events.Outcome.TROUBLE, events.Outcome.NOT_STARTED):
        outage.note_trouble(ended.reason, context.now)
    elif outage.trouble and ended.outcome is not events.Outcome.UNREAD:
        outage.note_trouble(None, context.now)
    if ended.outcome is events.Outcome.DONE and (failed := outage.note_success(job.attempted)):
        if failed > TOLD_IN_FULL:
            context.do(Tell(f"a message has succeeded, after {failed:,} had failed"))
        _hurry(worker)


def _hurry(worker: WorkerState) -> None:
    for each in worker.subscriptions.values():
        if each.turn and each.turn.hurry():
            worker.context.do(Wake(each.tag, 0))
