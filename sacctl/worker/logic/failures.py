"""The policy for a failed attempt: retry it in place, park the message, or give up.

It applies only to a message that has failed alone. A batch that fails is halved.
"""

from dataclasses import dataclass

from sacctl.base.durations import backoff, format_duration
from sacctl.base.errors import AnswerIsNo
from sacctl.worker.logic.context import Quota
from sacctl.worker.logic.events import Outcome
from sacctl.worker.logic.job import Job, Step
from sacctl.worker.logic.options import Options

FIRST_RETRY = 0.1


@dataclass(frozen=True, slots=True)
class Retry:
    after: float
    text: str


class ParkIt:
    pass


def counts(outcome: Outcome, options: Options) -> bool:
    """Whether this outcome counts as a failed attempt at the message.

    A handler that fails to start can stop the worker, but never gets a message parked.
    """
    if outcome is Outcome.NOT_STARTED:
        return options.max_attempts is not None and not options.park
    return outcome is not Outcome.TROUBLE


def after_failure(
    job: Job, problem: str, is_rejected: bool, options: Options, quota: Quota
) -> Retry | ParkIt | AnswerIsNo:
    is_last = options.max_attempts is not None and job.attempt >= options.max_attempts
    if is_rejected or (is_last and options.park):
        if options.max_parked is None or quota.parked_in_a_row < options.max_parked:
            return ParkIt()
        problem += f"; not parked, after {quota.parked_in_a_row} in a row"
    elif is_last:
        advice = "It is still at the head of the queue. Mend the handler, or `sacctl park` it."
        if job.delivery.key is not None:  # `park` takes the head, which may be a good message.
            advice = "It is still queued. Mend the handler, or give --on-failure park."
        return AnswerIsNo(f"gave up: {problem}", advice)
    return retry(job.attempt, problem, options)


def retry(tries: int, problem: str, options: Options) -> Retry:
    seconds = backoff(tries, FIRST_RETRY, options.retry_max)
    return Retry(seconds, f"{problem}; again in {format_duration(seconds)}")


def will_be_decided(job: Job, options: Options) -> bool:
    """Whether further attempts will lead to the job being halved, parked or given up."""
    if job.size > 1 and not job.setbacks:
        return True
    failed = job.attempt - (job.step is Step.RUNNING)
    has_attempts_left = options.max_attempts is not None and failed < options.max_attempts
    return not job.setbacks and (job.must_park or has_attempts_left)
