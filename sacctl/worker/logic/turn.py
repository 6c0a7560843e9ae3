"""A turn: one unbroken stretch as a queue's active consumer, and the jobs that run in it."""

from enum import Enum, auto
from itertools import islice, takewhile

from sacctl.base.durations import format_duration
from sacctl.base.errors import AnswerIsNo, BadUsage, SacctlError
from sacctl.base.text import counted, shorten
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.protocol import InHand
from sacctl.rabbit.queues import Queue, parked_name
from sacctl.worker.logic import failures
from sacctl.worker.logic.actions import Attempt, Interrupt, ParkMessage, TurnId, Wake, WriteRecord
from sacctl.worker.logic.context import Context
from sacctl.worker.logic.events import AttemptEnded, Outcome
from sacctl.worker.logic.hold.fairness import TimeShare, overrun
from sacctl.worker.logic.job import Job, Step
from sacctl.worker.logic.narrator import Narrator
from sacctl.worker.logic.window import Lane, Window

BUSY_KEY_POLL = 0.01
"""How soon to check again whether another partition has finished with a key."""


class Stage(Enum):
    RESETTING = auto()
    """The handlers of this subscription's last turn are being stopped."""
    WAITING = auto()
    """The predecessor may still be at work."""
    ANNOUNCED = auto()
    """We have sent `Working`, and wait for the broker to echo it back to us."""
    CLEARED = auto()
    """The turn may start its first job."""
    WORKING = auto()
    OVER = auto()


NEXT_STAGES = {
    Stage.RESETTING: {Stage.WAITING, Stage.OVER},
    Stage.WAITING: {Stage.ANNOUNCED, Stage.CLEARED, Stage.OVER},
    Stage.ANNOUNCED: {Stage.WAITING, Stage.CLEARED, Stage.WORKING, Stage.OVER},
    Stage.CLEARED: {Stage.WAITING, Stage.WORKING, Stage.OVER},
    Stage.WORKING: {Stage.OVER},
    Stage.OVER: set[Stage](),
}


class Turn:
    def __init__(
        self,
        context: Context,
        origin: TurnId,
        queue: Queue,
        window: Window,
        stage: Stage,
        prefetch: int,
        held: Window | None,
    ) -> None:
        self.origin, self.stage, self.began = origin, stage, context.now
        self.jobs: dict[int, Job] = {}
        """By id, in the order in which they were taken."""
        self.running: dict[int, Job] = {}
        self.failure: SacctlError | None = None
        """Why the worker cannot go on."""
        self.has_worked = False
        self.found_no_mark: float | None = None
        """When live messages were let through only because the mark of held keys was absent."""
        self.claimed: float | None = None
        """When the wait for the predecessor ended. From then on, a successor has to wait for us."""
        self._context, self._queue, self._window = context, queue, window
        self._narrator, self._paused_until = Narrator(context, origin), 0.0
        self._prefetch, self._batch_wake_at = prefetch, 0.0
        self.live, self.held = Lane(window), Lane(held, is_open=True) if held else None
        self._lanes = [self.live, *filter(None, [self.held])]
        self._shares_keys = bool(origin.group and context.options.key)
        self._lagging_share, self._retries_share = TimeShare(), TimeShare()
        """One balances lagging jobs against new ones. The other does so for held retries."""

    @property
    def live_jobs(self) -> list[Job]:
        if self.held:  # Avoid scanning all jobs, as thousands may be held.
            return [job for tag in self._window.unacked if (job := self.jobs.get(tag))]
        return list(self.jobs.values())

    @property
    def is_busy(self) -> bool:
        """Whether a job is under way, rather than waiting for its next attempt."""
        return len(self.jobs) > sum(len(lane.waiting) for lane in self._lanes)

    @property
    def is_failing(self) -> bool:
        jobs = self.live_jobs
        return any(job.setbacks or (job.last_error and not job.must_park) for job in jobs)

    @property
    def has_work(self) -> bool:
        context = self._context
        is_paused = context.now < self._paused_until or context.now < context.outage.paused_until
        if is_paused or self.stage is Stage.RESETTING:
            return False
        if context.options.key and context.quota.parallel is None and self.is_busy:
            return False  # Without --parallel, only one job runs even if other keys are free.
        return self._has_new_work or self._lagging_lane is not None

    @property
    def is_jammed(self) -> bool:
        """Whether a handler is idle because reserved keys fill the whole prefetch."""
        window, quota = self._window, self._context.quota
        if not 0 < self._prefetch <= len(window.unacked) or window.can_start or window.of_key(None):
            return False
        return not (self.is_busy if quota.parallel is None else quota.is_full)

    @property
    def _has_new_work(self) -> bool:
        context = self._context
        has_room = context.quota.room(1) > 0
        return has_room and self.live.can_take and self._batch_due_at <= context.now

    @property
    def _lagging_lane(self) -> Lane | None:
        """The lane that has a retry or a held message to start."""
        now, quota, held = self._context.now, self._context.quota, self.held
        if held and not quota.may_lag:
            return None
        if self.live.is_retry_due(now):
            return self.live
        is_due = held and quota.room(1) > 0 and (held.can_take or held.is_retry_due(now))
        return held if is_due else None

    def _lane_of(self, job: Job) -> Lane:
        return self.held if self.held and job.is_held else self.live

    @property
    def _batch_due_at(self) -> float:
        """When the next batch has waited long enough for more messages."""
        options, unacked = self._context.options, len(self._window.unacked)
        if not options.batch_wait or unacked == self._prefetch:
            return 0.0
        waiting = unacked - sum(job.size for job in self.live_jobs)
        is_full = waiting >= self._context.quota.room(options.largest_job)
        return 0.0 if is_full else self._window.next_to_start.received + options.batch_wait

    def job_at(self, step: Step, job_id: int) -> Job | None:
        """The job, if it is still at this step. None means that an event has come too late."""
        job = self.jobs.get(job_id)
        return job if job and job.step is step else None

    def in_hand(self, now: float) -> InHand | None:
        if not (jobs := self.live_jobs):
            return None
        oldest, head = min(jobs, key=lambda job: job.taken), self._window.oldest
        in_hand = oldest.describe(now, oldest.delivery is head)
        in_hand.count = sum(job.size for job in jobs)
        in_hand.failures = sum(bool(job.last_error) for job in jobs)
        in_hand.expires = any("expiration" in d.properties for d in self._window.unacked.values())
        first = min((job for job in jobs if job.last_error), key=lambda j: j.id, default=oldest)
        in_hand.failing = None if first is oldest else first.describe(now, first.delivery is head)
        return in_hand

    # Taking over

    def wait_for_predecessor(self) -> None:
        if self.stage is not Stage.WAITING:
            self._move(Stage.WAITING)
        self.claimed, self._paused_until = None, 0.0

    def claim(self, patience_for_echo: float | None) -> None:
        self.claimed = self._context.now
        self._move(Stage.CLEARED if patience_for_echo is None else Stage.ANNOUNCED)
        if patience_for_echo is not None:
            self.pause(patience_for_echo)

    def open(self, by_mark: bool) -> None:
        """Let live messages start, now that none of them can overtake a held message."""
        self.live.is_open, self.found_no_mark = True, self._context.now if by_mark else None

    def close_if_outdated(self) -> bool:
        """Stop live messages again if a predecessor may have held a key since we read the mark."""
        is_outdated = self.found_no_mark is not None and self.found_no_mark < (self.claimed or 0)
        if is_outdated:
            self.live.is_open, self.found_no_mark = False, None
        return is_outdated

    def hear_echo(self) -> None:
        self._move(Stage.CLEARED)
        self._paused_until = 0.0

    def pause(self, seconds: float) -> None:
        self._paused_until = self._context.now + seconds
        self._context.do(Wake(self.origin.tag, seconds))

    # Working

    def wait_for_batch(self) -> None:
        """If the next batch is only waiting to fill, wake up when `--batch-wait` is over."""
        now = self._context.now
        due = self._batch_due_at if self._window.can_start else 0.0
        if due > now and due != self._batch_wake_at:
            self._batch_wake_at = due
            self._context.do(Wake(self.origin.tag, due - now))

    def start(self) -> None:
        """Retry a job, or take a new one. Call this only if the turn `has_work`."""
        if self.stage is not Stage.WORKING:
            self._move(Stage.WORKING)
            self.has_worked = True
        context, lagging = self._context, self._lagging_lane
        if lagging and self.held and self._lagging_share.yields(self._has_new_work):
            lagging = None
        lane = lagging or self.live
        is_retry = lagging is not None and lane.is_retry_due(context.now)
        if is_retry and lane is self.held:
            is_retry = not self._retries_share.yields(lane.can_take)
        job = lane.next_retry() if is_retry else self._take(lane.window)
        if job is None:
            return
        if is_retry and job.is_held:
            context.quota.started += job.size
        if self._shares_keys and not self._claim_keys(job):
            self._put_off(job, BUSY_KEY_POLL)
            return
        job.is_lagging = self.held is not None and lagging is not None
        context.quota.at_work += 1
        context.quota.lagging += job.is_lagging
        if job.must_park:
            job.step, reason = Step.PARKING, job.last_error or ""
            context.do(
                ParkMessage(self.origin.tag, job.id, self._queue, job.delivery, reason, job.attempt)
            )
        else:
            job.step, job.attempted, job.is_interrupted = Step.RUNNING, context.now, False
            job.attempt, job.attempted_size = job.attempt + 1, len(job.deliveries)
            self.running[job.id] = job
            context.do(Attempt(self.origin, job.id, job.deliveries, job.attempt))

    def _claim_keys(self, job: Job) -> bool:
        context, queue = self._context, self.origin.queue
        if key := context.spread.note(job, queue, context.now):
            self._narrator.warn(
                f"warning: the key '{key}' is on '{queue}' and on another partition, so its "
                "messages keep no order. Partition by the same field as --key."
            )
        return context.spread.claim(job)

    def _take(self, window: Window) -> Job | None:
        context, count = self._context, 1
        if context.options.largest_job > 1:
            count = context.quota.room(min(context.options.largest_job, len(window.unacked)))
        if not context.options.takes_any_message:
            upcoming = islice(window.of_key(None), count)
            count = len(list(takewhile(lambda delivery: delivery.is_test, upcoming)))
            if not count:
                self.failure = _nowhere_to_go(self.origin.queue, window.oldest)
                return None
        attempts, given_up = 0, context.outage.given_up.get(self.origin.queue)
        if given_up and (first := window.next_to_start).redelivered:
            attempts, size = given_up.pop(first.identity, (0, count))
            count = min(count, size)
        taken = window.take(count)
        job = Job({each.key for each in taken}, taken, context.now, attempt=attempts)
        self.jobs[job.id] = job
        context.quota.started += len(taken)
        return job

    def interrupt(self, job: Job, reason: str) -> None:
        job.is_interrupted = True
        self._context.do(Interrupt(self.origin.tag, job.id, reason))

    def excuse(self, seconds: float) -> None:
        """The process was frozen for this long, which does not count as an attempt's time."""
        for job in self.running.values():
            job.attempted = min(job.attempted + seconds, self._context.now)

    def attempt_ended(self, job: Job, ended: AttemptEnded, is_leaving: bool) -> bool:
        """True if the job can be acked now."""
        context, outcome, reason = self._context, ended.outcome, ended.reason
        self._free_handler(job)
        job.is_starting, job.is_throttled = False, outcome is Outcome.BUSY and None not in job.keys
        if self.held:
            self._lagging_share.note(context.now - job.attempted, job.is_lagging)
        if job.is_held:
            self._retries_share.note(context.now - job.attempted, outcome is not Outcome.DONE)
        if outcome is Outcome.DONE:
            context.quota.parked_in_a_row = 0
            if ended.done is not None:
                job.split(ended.done)
            return self._record(job)
        if is_leaving:
            # The signal that stops us may have hit the handler too, so do not blame the message.
            job.last_error = reason
            self._narrator.tell(job, "interrupted", "", reason)
            self._put_off(job, 0)
        elif outcome is Outcome.UNREAD:
            job.attempt -= 1
            self._put_off(job, 0)
        elif job.is_throttled:
            self._throttle(job, reason, ended.pause)
        elif outcome is Outcome.BUSY:
            self._pause_all(job, reason, ended.pause)
        elif not failures.counts(outcome, context.options):
            job.attempt, job.last_error = job.attempt - 1, reason
            problem = f"no attempt is counted for {self._narrator.subject(job)}: {reason}"
            self._set_back(job, problem)
        elif len(job.deliveries) > 1:
            self._halve(job, reason)
        else:
            self._let_rest_go(job)
            job.note_failure(reason, context.now, context.outage.last_success_began)
            self._apply_policy(job, outcome is Outcome.REJECTED)
        return False

    def _free_handler(self, job: Job) -> None:
        self.running.pop(job.id, None)
        if self._shares_keys:
            self._context.spread.release(job)
        self._context.quota.at_work -= 1
        self._context.quota.lagging -= job.is_lagging

    def _halve(self, job: Job, reason: str) -> None:
        """Split a failed batch. This uses no attempt, as we do not know which message failed."""
        text = ""
        if not job.rest:
            text = f"{self._narrator.subject(job)} failed: {reason}; trying it in parts"
        self._narrator.tell(job, "failed", self._narrator.line_for(job, text), reason)
        job.attempt, job.last_error = 0, None
        job.split(len(job.deliveries) // 2)
        self._put_off(job, 0)

    def _let_rest_go(self, job: Job) -> None:
        """The failing message has been found, so release the batch's other keys."""
        self._context.quota.started -= len(job.rest)
        self._lane_of(job).window.release(job.keys - {job.delivery.key})
        job.keys, job.rest = {job.delivery.key}, []

    def _throttle(self, job: Job, reason: str, seconds: float) -> None:
        if any(each.key != job.delivery.key for each in job.deliveries):
            job.is_throttled = False  # Split the batch to find out which key is throttled.
            self._halve(job, reason)
            return
        self._let_rest_go(job)
        seconds, is_news = max(seconds, failures.FIRST_RETRY), job.last_error != reason
        self._wait_as_asked(job, reason, seconds)
        if is_news:
            wait = f"{self._narrator.subject(job)} waits for {format_duration(seconds)}, as it asks"
            self._narrator.warn(self._narrator.line_for(job, f"{reason}; {wait}"))

    def _pause_all(self, job: Job, reason: str, seconds: float) -> None:
        context, seconds = self._context, max(seconds, failures.FIRST_RETRY)
        if context.outage.paused_until <= context.now:
            text = f"{reason}; all messages wait for {format_duration(seconds)}, as it asks"
            self._narrator.warn(text)
        context.outage.paused_until = max(context.outage.paused_until, context.now + seconds)
        self._wait_as_asked(job, reason, seconds)

    def _wait_as_asked(self, job: Job, reason: str, seconds: float) -> None:
        if job.last_error and len(job.deliveries) > 1:  # One message may be the cause.
            job.split(len(job.deliveries) // 2)
        job.attempt, job.last_error = job.attempt - 1, reason
        self._put_off(job, seconds)

    def _apply_policy(self, job: Job, is_rejected: bool) -> None:
        options, quota = self._context.options, self._context.quota
        pause, text = 0.0, ""
        match failures.after_failure(job, self._narrator.problem(job), is_rejected, options, quota):
            case failures.Retry() as retry:
                pause, text = retry.after, retry.text
            case failures.ParkIt():
                quota.parked_in_a_row += 1
                job.must_park = True
            case AnswerIsNo() as failure:
                self.failure = self.failure or failure
        self._narrator.tell(job, "failed", self._narrator.line_for(job, text), job.last_error)
        self._put_off(job, pause)

    def parked(self, job: Job) -> bool:
        """True if the job can be acked now."""
        self._free_handler(job)
        text = f"{self._narrator.problem(job)}; parked in '{parked_name(self.origin.queue)}'"
        self._narrator.tell(job, "parked", text, job.last_error)
        return self._record(job)

    def parking_failed(self, job: Job, cause: str) -> None:
        self._free_handler(job)
        self._set_back(job, f"cannot park {self._narrator.subject(job)}: {cause}")

    def finish(self, job: Job) -> None:
        context, window = self._context, self._lane_of(job).window
        del self.jobs[job.id]
        window.finish(job.deliveries)
        context.quota.finished += len(job.deliveries)
        context.outage.forget(job)
        if job.rest:
            sequel = job.sequel(context.now)
            self.jobs[sequel.id] = sequel
            self._put_off(sequel, 0)
        else:
            window.release(job.keys, to_back=job.is_held and overrun(job, context.now) > 0)

    def suspend(self, job: Job) -> None:
        """Freeze a job while its messages move to `QUEUE.held`. Its keys stay reserved."""
        job.is_moving = True
        if job.step is Step.WAITING:
            del self.jobs[job.id]
            self.live.remove(job)
            self._context.quota.started -= job.size

    def resume(self, job: Job, copies: dict[int, Delivery]) -> None:
        """Continue a suspended job. If the move succeeded, `copies` replace its messages."""
        job.is_moving, quota = False, self._context.quota
        if copies:
            job.deliveries = [copies[each.tag] for each in job.deliveries]
            job.rest = [copies[each.tag] for each in job.rest]
            keys = {each.key for each in job.deliveries + job.rest}
            self._window.release(job.keys - keys)
            job.keys = keys
        if self.stage is Stage.OVER:
            return
        if job.step is Step.WAITING:
            self.jobs[job.id] = job
            quota.started += job.size
            self._put_off(job, max(0.0, job.due - self._context.now))
        elif copies and not job.is_lagging:
            job.is_lagging, quota.lagging = True, quota.lagging + 1

    def hurry(self) -> bool:
        """An outage is over, so retry its victims now. True if any was waiting."""
        return sum(lane.hurry(self._context.now) for lane in self._lanes) > 0

    def end(self, cause: str) -> None:
        """End the turn and forget its jobs, whose messages go back to the queue."""
        self._move(Stage.OVER)
        quota, outage = self._context.quota, self._context.outage
        outage.given_up[self.origin.queue] = {
            job.delivery.identity: (job.attempt - (job.step is Step.RUNNING), len(job.deliveries))
            for job in self.jobs.values()
            if outage.trouble and (job.rest or job.first_failed is not None)
        }
        for job in self.jobs.values():
            quota.started -= 0 if job.is_held and job.step is Step.WAITING else job.size
            outage.forget(job)
            if job.step in (Step.RUNNING, Step.PARKING):
                self._free_handler(job)
            if job.step is Step.RUNNING and self._context.options.has_handler:
                self._narrator.tell(job, "interrupted", "", cause)
        self.jobs = {}
        for lane in self._lanes:
            lane.waiting.clear()

    def _move(self, stage: Stage) -> None:
        assert stage in NEXT_STAGES[self.stage], (self.stage, stage)
        self.stage = stage

    def _record(self, job: Job) -> bool:
        if not self._context.options.logs_attempts:
            return True
        job.step = Step.RECORDING
        parked_for = job.last_error if job.must_park else None
        self._context.do(WriteRecord(self.origin.tag, job.id, len(job.deliveries), parked_for))
        return False

    def _put_off(self, job: Job, seconds: float) -> None:
        job.step, job.due = Step.WAITING, self._context.now + seconds
        if job.is_held:  # It may never succeed, so it must not use up `--count` while it waits.
            self._context.quota.started -= job.size
        self._lane_of(job).put_off(job)
        if seconds:
            self._context.do(Wake(self.origin.tag, seconds))

    def _set_back(self, job: Job, problem: str) -> None:
        job.setbacks += 1
        retry = failures.retry(job.setbacks, problem, self._context.options)
        self._narrator.warn(self._narrator.line_for(job, retry.text))
        self._put_off(job, retry.after)


def _nowhere_to_go(queue: str, delivery: Delivery) -> BadUsage:
    size = counted(len(delivery.body), "byte")
    return BadUsage(
        f"the next message on '{queue}' is a real one, "
        "and this worker has no handler or file for it, so it stays queued",
        f"{size}: {shorten(delivery.body[:2000].decode(errors='backslashreplace'), 500)}",
        "To take it, give a handler (-- COMMAND), a file (--log FILE, or > FILE), or --drain.",
    )
