"""One subscription's held keys, from their move to `QUEUE.held` until they resume.

A held key is reserved in the window of live messages (those of the main queue), so none of them
starts. Its copies have their own window, from which the turn takes jobs in the same way.
"""

from collections import Counter
from dataclasses import dataclass
from itertools import islice

from sacctl.base.text import counted, shorten
from sacctl.rabbit.held_records import MOST_HELD, MOST_HELD_BYTES, header_size, size_of
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.protocol import HoldCause
from sacctl.rabbit.queues import held_name
from sacctl.worker.logic import actions, events
from sacctl.worker.logic.context import Context
from sacctl.worker.logic.hold.fairness import Delays
from sacctl.worker.logic.hold.queue import HeldQueue, News
from sacctl.worker.logic.job import Job, Step
from sacctl.worker.logic.turn import Turn
from sacctl.worker.logic.window import Window

MOVED_PER_FINISHED = 0.5
"""Live messages moved per finished copy of a resuming key. Below 1, so a hot key catches up."""
MOST_NAMED = 20
"""With more held keys than this, only `--events` names each one that is held or resumes."""


@dataclass(slots=True)
class Key:
    cause: HoldCause
    last_error: str | None = None
    credit: float = 0.0
    """How many more live messages may be moved while it resumes."""


class Hold:
    def __init__(
        self, context: Context, tag: str, name: str, queue: HeldQueue, live: Window
    ) -> None:
        self.window, self.live, self.queue = Window(), live, queue
        self.keys: dict[str | None, Key] = {}
        """The held keys. None stands for lost messages of unknown keys, and blocks every key."""
        self.size = 0
        self.is_full = False
        self.uncopyable: Delivery | None = None
        self.postponed: list[events.AttemptEnded] = []
        """Results of attempts whose messages were being moved. They are applied after the move."""
        live.watched = self.keys
        self._context, self._tag, self._name = context, tag, name
        self._delays = Delays(context)
        self._failing: dict[int, Job] = {}
        """The live jobs that have failed or been throttled."""
        self._chosen: dict[int, Job] = {}
        self._moving: list[Delivery] = []
        self._moving_jobs: list[Job] = []
        self._moving_size = 0
        self._emptied: set[str | None] = set()
        self._settling: set[str | None] = set()

    @property
    def is_busy(self) -> bool:
        """Whether leaving now would repeat or endanger messages."""
        return bool(self._moving or self._emptied or self._settling or self.queue.is_busy)

    @property
    def is_wanted(self) -> bool:
        """Whether there are messages to move."""
        return bool(self._chosen or self.live.watched_waiting)

    @property
    def has_only_copies(self) -> bool:
        """Whether held messages are nowhere but in this worker's memory."""
        return self.queue.is_gone and bool(self.window.unacked)

    @property
    def can_work(self) -> bool:
        return not (self.queue.is_reading_copies or self.queue.is_stopped)

    def find_keys(self) -> None:
        if not (self.keys or self.queue.is_gone):
            self.queue.read()

    def postpones(self, job: Job, ended: events.AttemptEnded) -> bool:
        if job.is_moving:
            job.is_interrupted = True  # The attempt has ended, so no timeout may interrupt it.
            self.postponed.append(ended)
        return job.is_moving

    def note_failure(self, job: Job) -> None:
        if not job.is_failing:
            return
        if job.is_held:
            key = self.keys[job.delivery.key]
            key.last_error = job.last_error
            if key.cause != "resuming" or self._delays.is_behind(job):
                key.cause, key.credit = _cause(job), 0.0
        elif job.delivery.key is not None:
            self._failing[job.id] = job
            if self._delays.is_behind(job):
                self._chosen[job.id] = job

    def finish(self, job: Job) -> None:
        """Note a job that is done or parked, and ack its copies if it is a held one."""
        self._delays.note_finished(job, self._has_messages)
        if not job.is_held:
            self._failing.pop(job.id, None)
            if not job.must_park:
                self.queue.allowance.renew()
            return
        self.queue.remove(job.deliveries)
        for each in job.deliveries:
            self.size -= size_of(each)
            key, is_slow = self.keys[each.key], self._delays.is_slow(each.key)
            key.cause, key.last_error = "slow" if is_slow else "resuming", None
            key.credit = 0.0 if is_slow else key.credit + MOVED_PER_FINISHED
            if not self.window.of_key(each.key):
                self._emptied.add(each.key)

    def hear(self, event: events.OfHeldQueue, turn: Turn | None) -> News:
        had_only_copies, place = self.has_only_copies, held_name(self._name)
        news = self.queue.hear(event)
        if self.has_only_copies and not had_only_copies:
            self.tell("warning", f"warning: '{place}' has gone; writing it again from memory", turn)
        elif had_only_copies and not self.has_only_copies:
            self.tell("note", f"'{place}' has its messages again", turn)
        if news.found is not None and turn and turn.live.is_open:
            news.is_outdated = True  # The mark was absent, so live messages may have overtaken.
        elif news.found is not None and not news.is_outdated:
            self._inherit(news.found)
        elif self._moving and (news.stored or news.has_failed):
            assert turn
            self._end_move(news.stored, turn)
        return news

    def review(self, turn: Turn) -> None:
        """Look for keys that have fallen behind. This is too slow to run for every message."""
        is_behind, is_jammed = self._delays.is_behind, turn.is_jammed
        self._failing = {n: job for n, job in self._failing.items() if _is_live(job, turn)}
        self._chosen = {n: j for n, j in self._failing.items() if is_jammed or is_behind(j)}
        for job in filter(is_behind, turn.running.values()):
            if not job.is_held and is_jammed:
                self._chosen[job.id] = job
            for key in map(self.keys.__getitem__, job.keys if job.is_held else ()):
                key.cause, key.credit = _cause(job), 0.0

    def go_on(self, turn: Turn | None, may_move: bool) -> None:
        queue = self.queue
        if not (turn and may_move):
            self._chosen = {}
        elif self._failing and not self._chosen and turn.is_jammed:
            self._chosen = dict(self._failing)
        if turn and may_move and self.is_wanted and queue.can_store:
            self._move(turn)
        if self._settling and not queue.is_settling:
            self._release(turn)
        if self._emptied and not self._settling:
            self._settling = self._emptied.difference(each.key for each in self._moving)
            self._emptied -= self._settling
            if self._settling:
                queue.settle()
        queue.go_on(
            self.window.unacked.values(), bool(self.keys or self._chosen), bool(self.live.unacked)
        )
        if turn and turn.held:
            turn.held.is_open = not queue.is_stopped
            may_open = not turn.live.is_open and None not in self.keys
            if may_open and (queue.is_read or queue.is_surely_empty):
                turn.open(by_mark=not queue.is_read)

    def accept_loss(self) -> None:
        if (loss := self.queue.loss) is None:
            return
        self.queue.accept_loss()
        self.tell("note", f"going on with '{self._name}', as the loss has been accepted")
        self.window.release(loss.keys or ())
        for name in loss.keys or [None]:
            self.keys[name] = Key("untried")
            if not self.window.of_key(name):
                self._emptied.add(name)

    def tell(self, event: str, text: str, turn: Turn | None = None, **details: object) -> None:
        about: dict[str, object] = {"turn": turn.origin.turn} if turn else {}
        self._context.do(actions.Tell(text, event, {"queue": self._name} | about | details))

    # Moving aside

    def _inherit(self, found: list[Delivery]) -> None:
        loss = self.queue.loss
        self.keys.update((each.key, Key("untried")) for each in found)
        if found:
            keys, messages = counted(len(self.keys), "key"), counted(len(found), "message")
            text = f"'{held_name(self._name)}' has {messages} of {keys}"
            self.tell("note", text + "; trying them again" * (loss is None))
        if loss:
            self.keys.update((key, Key("missing")) for key in loss.keys or [None])
            self.window.reserve(loss.keys or ())
        self._add(found)
        self.live.reserve(key for key in self.keys if key is not None)
        self.live.watched_waiting.update(key for key in self.keys if key is not None)

    def _add(self, messages: list[Delivery]) -> None:
        self.size += sum(map(size_of, messages))
        self.window.add(messages)

    def _has_messages(self, key: str | None) -> bool:
        return bool(self.live.of_key(key) or self.window.of_key(key))

    def _move(self, turn: Turn) -> None:
        allowance, waiting = self.queue.allowance, self.live.watched_waiting
        taken = Counter[str]()
        self._moving_size, self.is_full = 0, False
        for job in self._chosen.values():
            if not _is_live(job, turn):
                self._failing.pop(job.id, None)
            elif allowance.left >= 1 and self._take_job(job):
                allowance.spend(job.size)
                turn.suspend(job)
                for each in job.deliveries + job.rest:
                    assert each.key is not None
                    self.keys[each.key] = Key(_cause(job), job.last_error)
                    taken[each.key] += 1
        self._chosen = {}
        waiting.update(taken)
        for name in waiting.difference(self._emptied, self._settling):
            key, first, messages = self.keys[name], taken[name], self.live.of_key(name)
            most = key.credit if key.cause == "resuming" else allowance.left
            count = self._take(list(islice(messages, first, first + max(0, int(most)))))
            if key.cause == "resuming":
                key.credit -= count
            elif count:
                allowance.spend(count)
            if first + count == len(messages):
                waiting.remove(name)
        if self._moving:
            for each in self._moving:
                each.receipt = f"{turn.origin.turn}/{each.tag}"
            self.queue.store(self._moving)

    def _take_job(self, job: Job) -> bool:
        """A job's messages are moved together or not at all."""
        before, size = len(self._moving), self._moving_size
        if job.must_park or job.step not in (Step.WAITING, Step.RUNNING) or None in job.keys:
            return False
        if self._take(job.deliveries + job.rest) < job.size:
            self._moving, self._moving_size = self._moving[:before], size
            return False
        self._moving_jobs.append(job)
        return True

    def _take(self, messages: list[Delivery]) -> int:
        """Add as many of these messages to the move as fit, in order, and return how many."""
        context = self._context
        for count, each in enumerate(messages):
            size, held = self._moving_size + size_of(each), len(self.window.unacked)
            if held + len(self._moving) >= MOST_HELD or self.size + size > MOST_HELD_BYTES:
                self.is_full = True
                return count
            if header_size(each, context.options.key) > context.room_for_headers:
                self.uncopyable = each
                return count
            self._moving_size = size
            self._moving.append(each)
        return len(messages)

    def _end_move(self, stored: list[Delivery], turn: Turn) -> None:
        moved, jobs, self._moving, self._moving_jobs = self._moving, self._moving_jobs, [], []
        new = [key for job in jobs for key in _keys_of(job)]
        if stored:
            self.live.finish(moved)
            first, *others = (each.tag for each in moved)
            self._context.do(actions.Ack(self._tag, first, len(moved), False, False, others))
            self.window.reserve(new)
            self._add(stored)
            self._emptied.difference_update(each.key for each in stored)
        else:
            self.live.watched_waiting.update(each.key for each in moved if each.key is not None)
            self._forget(new)
        copies = {original.tag: copy for original, copy in zip(moved, stored, strict=False)}
        for job in jobs:
            turn.resume(job, copies)
            if stored:
                self._failing.pop(job.id, None)
        for key in new if stored else ():
            cause, place = self.keys[key].cause, held_name(self._name)
            text = f"holding the key '{shorten(key, 80)}' in '{place}', so that the others go on"
            text += f"; it is {cause}" * (cause != "failing")
            self._tell_of_key("held", text, turn, key, cause=cause)

    def _forget(self, keys: list[str]) -> None:
        self.live.watched_waiting.difference_update(keys)
        for key in keys:
            del self.keys[key]

    # Resuming

    def _release(self, turn: Turn | None) -> None:
        if None in self._settling:
            del self.keys[None]
        keys = [key for key in self._settling if key is not None]
        for key in keys:
            self._tell_of_key("resumed", f"the key '{shorten(key, 80)}' flows again", turn, key)
        self._forget(keys)
        self.live.release(keys)
        self._settling, self.is_full = set(), False

    def _tell_of_key(
        self, event: str, text: str, turn: Turn | None, key: str, **details: object
    ) -> None:
        self.tell(event, text if len(self.keys) <= MOST_NAMED else "", turn, key=key, **details)


def _is_live(job: Job, turn: Turn) -> bool:
    return not job.is_held and (job.is_moving or turn.jobs.get(job.id) is job)


def _keys_of(job: Job) -> set[str]:
    return {each.key for each in job.deliveries + job.rest if each.key is not None}


def _cause(job: Job) -> HoldCause:
    return "throttled" if job.is_throttled else "failing" if job.is_failing else "slow"
