"""What an attempt's end shows of the whole worker: whether it is fit, and if an outage is over."""

from collections.abc import Iterable

from sacctl.worker.logic.actions import Tell, Wake
from sacctl.worker.logic.context import Context
from sacctl.worker.logic.events import AttemptEnded, Outcome
from sacctl.worker.logic.job import Job
from sacctl.worker.logic.outage import TOLD_IN_FULL
from sacctl.worker.logic.subscription import Subscription


def note_outcome(
    context: Context, job: Job, ended: AttemptEnded, subscriptions: Iterable[Subscription]
) -> None:
    outage = context.outage
    if ended.outcome in (Outcome.TROUBLE, Outcome.NOT_STARTED):
        outage.note_trouble(ended.reason, context.now)
    elif outage.trouble and ended.outcome is not Outcome.UNREAD:
        outage.note_trouble(None, context.now)
    if ended.outcome is Outcome.DONE and (failed := outage.note_success(job.attempted)):
        if failed > TOLD_IN_FULL:
            context.do(Tell(f"a message has succeeded, after {failed:,} had failed"))
        _hurry(context, subscriptions)


def note_check(
    context: Context, trouble: str | None, subscriptions: Iterable[Subscription]
) -> None:
    has_recovered = context.outage.trouble is not None and trouble is None
    context.outage.note_trouble(trouble, context.now)
    if has_recovered:
        _hurry(context, subscriptions)


def _hurry(context: Context, subscriptions: Iterable[Subscription]) -> None:
    for each in subscriptions:
        if each.turn and each.turn.hurry():
            context.do(Wake(each.tag, 0))
