"""Applies `--timeout` and the consumer timeout so that they measure work, never waiting.

RabbitMQ counts from a message's delivery, and takes back all unacked messages when one is overdue.
That would cut off healthy attempts and use up the delivery limit. So the worker disables or pauses
the broker's timeout, and applies it itself:

- an attempt fails when it has run for `--timeout`, or else for the consumer timeout;
- a message that has been failing for the consumer timeout is left to a standby.

No client can read a timeout in the broker's configuration. Where that one applies, we let the
broker time any attempt that started without waiting, and learn the value when it expires.
"""

import re

from sacctl.base.durations import format_duration
from sacctl.base.errors import Cancelled, SacctlError
from sacctl.rabbit.behaviour import DEFAULT_CONSUMER_TIMEOUT, Behaviour
from sacctl.worker.logic.context import Context
from sacctl.worker.logic.failures import will_be_decided
from sacctl.worker.logic.job import Job, Step
from sacctl.worker.logic.subscription import Subscription
from sacctl.worker.logic.turn import Turn

SHORT_WAIT = 1.0
"""A message that has waited less than this is not worth hiding from the broker's timeout."""


class Timeouts:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._learnt: float | None = None

    def lifts(self, behaviour: Behaviour, prefetch: int) -> bool:
        """Whether to subscribe with the broker's timeout turned off, on queues that allow it."""
        is_timed_by_us = prefetch != 1 or self._context.options.timeout or self._known(behaviour)
        return behaviour.queue_keeps_timeout and bool(is_timed_by_us)

    def note_loss(self, subscription: Subscription, failure: SacctlError) -> None:
        window = subscription.window
        if found := re.search(r"Timeout value used: (\d+) ms", failure.cause):
            self._learnt = int(found[1]) / 1000
        elif subscription.behaviour.queue_keeps_timeout and window.unacked and not self._learnt:
            # The cancel gives no reason and may not be a timeout, so err on the long side.
            age = self._context.now - window.oldest.received
            if not subscription.lifts_timeout and isinstance(failure, Cancelled):
                self._learnt = max(age, DEFAULT_CONSUMER_TIMEOUT)

    def watch(self, subscription: Subscription, turn: Turn) -> None:
        behaviour, options, now = subscription.behaviour, self._context.options, self._context.now
        known = self._known(behaviour)
        period = known or DEFAULT_CONSUMER_TIMEOUT
        longest = options.timeout or known or (period if subscription.lifts_timeout else None)
        for job in turn.running.values():
            if job.is_starting:
                job.attempted = now
            # The broker never times a held message, so we have to.
            limit = longest or (period if job.is_held and behaviour.consumer_timeout else None)
            if limit and now - job.attempted >= limit and not job.is_interrupted:
                what = "timed out after" if options.timeout else "passed the consumer timeout of"
                turn.interrupt(job, f"{what} {format_duration(limit)}")
        if behaviour.consumer_timeout is None:
            return
        if not behaviour.queue_keeps_timeout:
            subscription.pause_timeout(self._must_pause(subscription, turn, known))
        # While our destination is down, we leave only for a standby whose destination works.
        is_unfit = self._context.outage.trouble is not None
        is_free_to_go = not (subscription.is_leaving or subscription.is_near_limit or is_unfit)
        is_free_to_go &= not subscription.pause.is_paused
        if is_free_to_go and any(self._is_stuck(job, period) for job in turn.live_jobs):
            cause = (
                f"a message is unfinished after the consumer timeout of {format_duration(period)}"
            )
            subscription.tell("note", f"rejoining '{subscription.queue}': {cause}")
            is_cut_off = not options.timeout and any(j.is_interrupted for j in turn.jobs.values())
            subscription.stop(cause, "lost" if is_cut_off else "left")

    def _known(self, behaviour: Behaviour) -> float | None:
        if behaviour.consumer_timeout is None:
            return None
        return behaviour.consumer_timeout if behaviour.sets_consumer_timeout else self._learnt

    def _is_stuck(self, job: Job, period: float) -> bool:
        has_failed = job.last_error is not None or job.is_interrupted
        is_old = self._context.now - job.taken >= period
        return has_failed and is_old and not will_be_decided(job, self._context.options)

    def _must_pause(self, subscription: Subscription, turn: Turn, known: float | None) -> bool:
        window, now = subscription.window, self._context.now
        if not window.unacked or now - window.oldest.received < min(SHORT_WAIT, (known or 2) / 2):
            return False
        job = turn.jobs.get(window.oldest.tag)
        if known or self._context.options.timeout or subscription.is_near_limit:
            return True
        if job is None or job.step is not Step.RUNNING:
            return True
        has_waited = job.attempted - window.oldest.received >= SHORT_WAIT
        return has_waited and now - job.attempted < DEFAULT_CONSUMER_TIMEOUT
