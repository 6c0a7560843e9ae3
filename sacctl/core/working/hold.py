"""One subscription's held keys, from their move aside until their live messages may flow again.

A held key is reserved in the main window, so none of its live messages starts. Its copies are in a
window of their own, from which the turn takes jobs as it does from the main one.
"""

from dataclasses import dataclass
from heapq import nsmallest
from itertools import islice
from math import inf

from sacctl.core.fields import why_no_key
from sacctl.core.holding import MOST_HELD, MOST_HELD_BYTES, Copy, size_of
from sacctl.core.messages import Delivery
from sacctl.core.protocol import HeldKey, HeldKeys
from sacctl.core.queues import held_name
from sacctl.core.text import counted, shorten
from sacctl.core.working import actions, events
from sacctl.core.working.context import Context
from sacctl.core.working.held_queue import HeldQueue, News
from sacctl.core.working.job import Job, Step
from sacctl.core.working.trial import MOST_ON_TRIAL, Trial
from sacctl.core.working.turn import Turn
from sacctl.core.working.window import Window

FIRST_ID = 2**62
"""Copies are numbered from here, so that a held job never has the id of a live one."""
MOVED_PER_FINISHED = 0.5
"""Live messages moved per finished copy. Below 1, so that even a hot key catches up."""
FAILS_AGAIN = 3
"""After this many attempts at one message, a key that was resuming counts as failing."""
SLOW_TO_READ = 5.0
_AT_LIMIT = f"it has reached its limit of {MOST_HELD:,} messages or {MOST_HELD_BYTES >> 20} MiB"
_IN_OUTAGE = "so many keys fail that it looks like an outage, which holding would not help"


@dataclass(slots=True)
class _Key:
    copies: int = 0
    credit: float = inf
    """How many more of the key's live messages may be moved."""
    last_error: str | None = None


class Hold:
    def __init__(
        self, context: Context, tag: str, name: str, queue: HeldQueue, live: Window
    ) -> None:
        self.window = Window(context.rules.key)
        self.keys: dict[str | None, _Key] = {}
        """The held keys. None stands for copies made under another `--key`, which lack ours."""
        self._context, self._tag, self._name, self._queue = context, tag, name, queue
        self._live, self._trial = live, Trial(context)
        self._tags: dict[int, int] = {}
        """Each copy's delivery tag, by its id."""
        self._size = self._moving_size = 0
        self._is_full = False
        self._chosen: list[Job] = []
        self._suspended: dict[str | None, Job] = {}
        """The failing jobs whose messages are being moved."""
        self._moving: list[Delivery] = []
        self._with_live: set[str] = set()
        """The held keys that may have messages in the main window."""
        self._emptied: set[str | None] = set()
        self._settling: set[str | None] = set()
        self._told: str | None = None
        self._told_keyless = 0

    @property
    def is_busy(self) -> bool:
        """Whether leaving now would repeat messages, or leave the mark with nothing held."""
        is_releasing = self._emptied or self._settling
        return bool(self._moving or is_releasing or not (self.keys or self._queue.is_tidy))

    def find_keys(self) -> None:
        if not self.keys:
            self._queue.read()

    def note_live(self, deliveries: list[Delivery]) -> None:
        if self.keys:
            self._with_live.update(
                d.key for d in deliveries if d.key is not None and d.key in self.keys
            )

    def note_failure(self, job: Job, turn: Turn, prefetch: int) -> None:
        if not job.is_held:
            if job.fails_alone or len(turn.live.retries) <= MOST_ON_TRIAL:
                self.choose(turn, prefetch)
        elif job.first_failed is not None:
            key = self.keys[job.delivery.key]
            key.last_error = job.last_error
            key.credit = inf if job.attempt >= FAILS_AGAIN else key.credit

    def finish(self, job: Job) -> None:
        """Ack the copies of a job that is done or parked."""
        self._queue.ack([self._tags.pop(each.tag) for each in job.deliveries])
        for each in job.deliveries:
            self._size -= size_of(each)
            key = self.keys[each.key]
            key.credit = MOVED_PER_FINISHED + (0 if key.credit == inf else key.credit)
            key.copies, key.last_error = key.copies - 1, None
            if not key.copies:
                self._emptied.add(each.key)

    def hear(self, event: events.OfHeldQueue, turn: Turn | None) -> News:
        news = self._queue.hear(event)
        if news.found and turn and turn.live.is_open:
            news.is_lost = True  # The mark was missing, so live messages may have started.
        elif news.found and not news.is_lost:
            self._inherit(news.found)
        elif news.stored or news.has_failed:
            self._end_move(news.stored, turn)
        return news

    def choose(self, turn: Turn, prefetch: int) -> None:
        """Look for keys to hold. This is too slow to run for every message."""
        self._chosen = self._trial.choose(turn.live_jobs, self._live, prefetch)

    def go_on(self, turn: Turn | None, may_move: bool) -> None:
        queue = self._queue
        self._chosen = [job for job in self._chosen if turn and may_move and job.id in turn.jobs]
        if turn and may_move and (self._chosen or self._with_live) and queue.can_store:
            self._move(turn)
        queue.go_on(bool(self.keys or self._chosen), bool(self._live.held))
        if self._settling and not queue.is_settling:
            self._release(turn)
            queue.go_on(bool(self.keys or self._chosen), bool(self._live.held))
        if self._emptied and not self._settling:
            self._settling = self._emptied.difference(each.key for each in self._moving)
            self._emptied -= self._settling
            if self._settling:
                queue.settle()
        if turn:
            may_open = not turn.live.is_open and None not in self.keys
            if may_open and (queue.is_read or queue.is_surely_empty):
                turn.open(by_mark=not queue.is_read)
            self._tell_of_obstacle(turn)

    def report(self, turn: Turn | None, now: float, most: int) -> HeldKeys:
        heads = (copies[0] for key in self.keys if (copies := self.window.of_key(key)))
        oldest = [
            HeldKey(
                key=shorten(head.key or ""),
                messages=self.keys[head.key].copies,
                age=round(now - head.received, 3),
                last_error=(error := self.keys[head.key].last_error) and shorten(error),
                identity=shorten(head.identity),
            )
            for head in nsmallest(most, heads, key=lambda head: head.received)
        ]
        is_known = self._queue.is_read or self._queue.is_surely_empty
        obstacle = self._obstacle(turn, now) if turn else None
        counts = len(self.keys), len(self._tags), self._size
        keyless = shorten(self._keyless.identity) if self._keyless else None
        jobs = turn.jobs.values() if turn else ()
        starts = (job.attempted for job in jobs if job.is_held and job.step is Step.RUNNING)
        running_for = round(now - min(starts, default=now), 3)
        return HeldKeys(is_known, *counts, oldest, obstacle, keyless, running_for)

    # Moving aside

    def _inherit(self, found: list[tuple[int, Copy]]) -> None:
        self._add(found)
        self._with_live = {key for key in self.keys if key is not None}
        for key in self._with_live:
            self._live.reserve(key)
        self._trial.begin(set(self._queue.on_trial) & self._with_live)
        keys, messages = counted(len(self.keys), "key"), counted(len(found), "message")
        self._tell("note", f"'{held_name(self._name)}' has {messages} of {keys}; trying them again")

    def _add(self, copies: list[tuple[int, Copy]]) -> list[Delivery]:
        for tag, copy in copies:
            copy.message.tag, copy.message.is_held = FIRST_ID + copy.position, True
            self._tags[copy.message.tag] = tag
            self._size += size_of(copy.message)
        self.window.add(messages := [copy.message for _, copy in copies])
        for each in messages:
            self.keys.setdefault(each.key, _Key()).copies += 1
        return messages

    def _move(self, turn: Turn) -> None:
        self._moving_size, self._is_full = 0, False
        for job in filter(turn.is_waiting, self._chosen):
            key = job.delivery.key
            if key is not None and self._take(key, inf):
                turn.suspend(job)
                self._trial.note_held()
                self.keys[key], self._suspended[key] = _Key(last_error=job.last_error), job
                self._with_live.add(key)
        self._chosen = []
        for key in self._with_live.difference(self._suspended, self._emptied, self._settling):
            if self._live.of_key(key):
                self.keys[key].credit -= self._take(key, self.keys[key].credit)
            else:
                self._with_live.remove(key)
        if self._moving:
            self._queue.on_trial = sorted(self._trial.keys)
            self._queue.store(self._moving)

    def _take(self, key: str, most: float) -> int:
        """Adds the key's first live messages to the move, and returns how many."""
        waiting, before = self._live.of_key(key), len(self._moving)
        on_trial = before + sum(len(self.window.of_key(each)) for each in self._trial.keys)
        for each in islice(waiting, self._trial.allow(key, int(min(most, len(waiting))), on_trial)):
            size = self._moving_size + size_of(each)
            if (
                len(self._tags) + len(self._moving) >= MOST_HELD
                or self._size + size > MOST_HELD_BYTES
            ):
                self._is_full = True
                break
            self._moving_size = size
            self._moving.append(each)
        return len(self._moving) - before

    def _end_move(self, stored: list[tuple[int, Copy]], turn: Turn | None) -> None:
        moved, suspended = self._moving if stored else [], self._suspended
        self._moving, self._suspended = [], {}
        if moved:
            self._live.finish(moved)
            first, *others = (each.tag for each in moved)
            self._context.do(actions.Ack(self._tag, first, len(moved), False, False, others))
            self._emptied.difference_update(each.key for each in self._add(stored))
        for key, job in suspended.items():
            assert turn and key is not None
            if moved:
                self.window.reserve(key)
                job.deliveries = [self.window.of_key(key)[0]]
                text = f"holding the key '{shorten(key, 80)}' in '{held_name(self._name)}'"
                self._tell("held", f"{text}, so that the others go on", turn, key=key)
            else:
                del self.keys[key]
                self._with_live.discard(key)
            turn.resume(job)

    # Resuming

    def _release(self, turn: Turn | None) -> None:
        for key in self._settling:
            del self.keys[key]
            if key is not None:
                self._with_live.discard(key)
                self._live.release([key])
                self._tell("resumed", f"the key '{shorten(key, 80)}' flows again", turn, key=key)
        self._settling, self._is_full = set(), False

    # Telling

    @property
    def _keyless(self) -> Delivery | None:
        return next(iter(self._live.of_key(None)), None) if self.keys else None

    def _obstacle(self, turn: Turn, now: float) -> str | None:
        queue = self._queue
        if (
            not (queue.obstacle or turn.live.is_open or self.keys)
            and now > turn.began + SLOW_TO_READ
        ):
            return "it has not been read yet: an alarm may block that, or another consumer has it"
        if queue.obstacle or self._is_full:
            return queue.obstacle or _AT_LIMIT
        return _IN_OUTAGE if self._trial.has_given_up else None

    def _tell_of_obstacle(self, turn: Turn) -> None:
        if (keyless := self._keyless) and keyless.tag != self._told_keyless:
            self._told_keyless, why = keyless.tag, why_no_key(keyless, *self._context.rules.key)
            text = f"{keyless.label} on '{self._name}' {why}, so it waits for all held keys"
            self._tell("warning", f"warning: {text}, and all later messages wait behind it", turn)
        if (obstacle := self._obstacle(turn, self._context.now)) and obstacle != self._told:
            self._told = obstacle
            waiting = (
                "failing keys can block the others" if turn.live.is_open else "all messages wait"
            )
            text = f"warning: cannot use '{held_name(self._name)}', so {waiting}: {obstacle}"
            self._tell("warning", text, turn)

    def _tell(self, event: str, text: str, turn: Turn | None = None, **details: object) -> None:
        about: dict[str, object] = {"turn": turn.origin.turn} if turn else {}
        self._context.do(actions.Tell(text, event, {"queue": self._name} | about | details))
