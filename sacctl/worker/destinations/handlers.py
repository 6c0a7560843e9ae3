"""A destination of child processes: it starts and stops them, and reports how each attempt ends."""

import asyncio
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from sacctl.base.durations import backoff, format_duration
from sacctl.base.text import Say, warning
from sacctl.host.clock import clock
from sacctl.host.output import reader_is_gone
from sacctl.host.processes import Processes, ProcessGroup
from sacctl.worker.destinations.destination import Destination, OnEvent, Work
from sacctl.worker.destinations.handler import Handler, Hooks
from sacctl.worker.destinations.stream import StreamHandler
from sacctl.worker.logic.actions import TurnId
from sacctl.worker.logic.events import (
    DeadlineMissed,
    DestinationChecked,
    DestinationStopped,
    Event,
    Outcome,
    Starting,
)
from sacctl.worker.logic.options import Options

REFILL_DELAY = 0.1
"""Starting a spare handler takes CPU that the next active worker may need during a handover."""
STAYS_UP = 1.0
"""A spare handler counts as working once it has been ready for this long."""
STEADY_AFTER = 10.0
EXIT_PATIENCE = 5.0
FIT_AGAIN_AFTER = 300.0
"""Only an attempt shows whether a handler starts, and a standby makes none. So a worker counts as
fit again once its program has changed, or after this long, and then twice as long each time."""
AnyHandler = TypeVar("AnyHandler", bound=Handler)


class Spares:
    """Keeps warm handlers for each queue. A handler serves one turn, and is then replaced."""

    def __init__(
        self,
        make: Callable[[str], StreamHandler],
        kill: Callable[[Handler], None],
        report: OnEvent,
        say: Say,
    ) -> None:
        self._make, self._kill, self._report, self._say = make, kill, report, say
        self._loop = asyncio.get_running_loop()
        self._wanted, self._lent = Counter[str](), Counter[str]()
        self._waiting: dict[StreamHandler, str] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._failures, self._last_failure = 0, 0.0

    async def fill(self, wanted: Counter[str]) -> bool:
        """Start the wanted handlers, and wait until all are ready. True if that meant waiting."""
        self._wanted, has_waited = wanted, False
        self._refill_after(0)
        while self._missing or any(each.is_starting for each in self._waiting):
            has_waited = True
            await asyncio.sleep(0.01)
        return has_waited

    def lend(self, queue: str) -> StreamHandler | None:
        """Hand out a spare, even one still starting, or None. Call `replace` later either way."""
        self._lent[queue] += 1
        ours = (each for each, its_queue in self._waiting.items() if its_queue == queue)
        if handler := min(ours, key=lambda each: each.is_starting, default=None):
            del self._waiting[handler]
        return handler

    def replace(self, queue: str) -> None:
        self._lent[queue] -= 1
        self._refill_after(REFILL_DELAY)

    def wind_down(self) -> None:
        self._wanted = Counter()

    @property
    def _missing(self) -> Counter[str]:
        return self._wanted - self._lent - Counter(self._waiting.values())

    def _refill_after(self, seconds: float) -> None:
        self._timer = self._timer or self._loop.call_later(seconds, self._refill)

    def _refill(self) -> None:
        self._timer = None
        for queue in self._missing.elements():
            handler = self._make(queue)
            handler.hooks = Hooks(
                partial(self._on_end, handler), partial(self._on_ready, handler), self._say
            )
            self._waiting[handler] = queue
            try:
                handler.start()
            except OSError as error:
                self._on_end(handler, Outcome.TROUBLE, f"cannot start it: {error.strerror}", True)
                return

    def _on_ready(self, handler: StreamHandler) -> None:
        self._loop.call_later(STAYS_UP, self._report_if_still_up, handler)

    def _report_if_still_up(self, handler: StreamHandler) -> None:
        if handler in self._waiting:
            self._report(DestinationChecked(None))

    def _on_end(self, handler: StreamHandler, outcome: Outcome, reason: str, *_: object) -> None:
        del self._waiting[handler]
        self._kill(handler)
        if self._timer is None:  # Handlers that fail together count as one failure.
            is_again = self._loop.time() - self._last_failure < STEADY_AFTER + self._pause
            self._failures, self._last_failure = self._failures * is_again + 1, self._loop.time()
            again = f"starting another in {format_duration(self._pause)}"
            self._say(warning(f"a warm handler has failed while it waited: {reason}; {again}"))
            self._refill_after(self._pause)
        if outcome in (Outcome.NOT_STARTED, Outcome.TROUBLE):
            self._report(DestinationChecked(f"its handler does not start: {reason}"))

    @property
    def _pause(self) -> float:
        return backoff(self._failures or 1, 0.1, 30)


@dataclass(eq=False, slots=True)
class _Slot:
    tag: str
    """The subscription that the slot served last. The handler stops when that one does."""
    queue: str
    """The queue or group that the handler was started for."""
    handler: Handler
    work: Work | None = None
    exit_timer: asyncio.TimerHandle | None = None


class Handlers(Destination):
    """Each subscription has a handler of its own. With `--parallel`, they share them."""

    def __init__(self, kind: type[Handler], options: Options, report: OnEvent, say: Say) -> None:
        self._kind, self._options, self._report, self._say = kind, options, report, say
        self._loop = asyncio.get_running_loop()
        self._processes = Processes(say=say)
        self._slots: dict[str, set[_Slot]] = {}
        self._idle: dict[str | None, dict[_Slot, None]] = {}
        """The idle slots of each `_pool`, as an ordered set."""
        self._doomed: set[int] = set()
        self._after_kill: list[Event | None] = []
        self._deadline, self._at_work = 0.0, 0
        self._spares = Spares(partial(self._make, StreamHandler), self._kill, report, say)
        self._recheck: asyncio.TimerHandle | None = None
        self._fit_again_after = FIT_AGAIN_AFTER

    async def warm_up(self, queues: tuple[str, ...]) -> bool:
        options = self._options
        wanted = Counter({options.queue: options.parallel} if options.parallel else queues)
        return options.warm and await self._spares.fill(wanted)

    def take(self, work: Work) -> Event | None:
        slot = self._slot_for(work.attempt.origin)
        slot.work = work
        self._at_work += 1
        if not self._processes.is_guarded:
            self._on_end(slot, Outcome.TROUBLE, "the guardian is not running", True)
            return None
        try:
            slot.handler.begin(work)
        except OSError as error:
            self._on_end(slot, Outcome.TROUBLE, f"cannot start the handler: {error.strerror}", True)
        is_waiting = slot.work is work and slot.handler.is_starting
        return Starting(slot.tag, work.attempt.job) if is_waiting else None

    def interrupt(self, tag: str, job: int, reason: str) -> None:
        for slot in self._slots.get(tag, ()):
            if slot.work and slot.work.attempt.job == job:
                self._loop.call_soon(self._cut_off, slot, slot.work, reason)

    def stop(self, tag: str, at_once: bool) -> None:
        slots = self._slots.setdefault(tag, set())
        for slot in list(slots):
            self._idle[self._pool(tag)].pop(slot, None)
            retire = partial(self._retire, slot)
            if at_once or not (slot.exit_timer or slot.handler.finish(retire)):
                retire()
            elif not slot.exit_timer:
                slot.exit_timer = self._loop.call_later(EXIT_PATIENCE, retire)
        self._report_if_stopped(tag)

    @property
    def is_at_work(self) -> bool:
        return self._at_work > 0

    def set_deadline(self, deadline: float) -> Event | None:
        before, self._deadline = self._deadline, deadline
        self._processes.kill_at(deadline)
        return DeadlineMissed() if self._slots and clock() >= before else None

    def wind_down(self) -> None:
        self._spares.wind_down()

    async def close(self) -> None:
        self.wind_down()
        await self._processes.close()

    def _pool(self, tag: str) -> str | None:
        return None if self._options.parallel else tag

    def _slot_for(self, origin: TurnId) -> _Slot:
        """Reuse the idle slot that worked last, so that no more processes run than needed."""
        tag = origin.tag
        if idle := self._idle.setdefault(self._pool(tag), {}):
            slot, _ = idle.popitem()
            if slot.tag == tag:
                return slot
            self._slots[slot.tag].remove(slot)
            slot.tag = tag
        else:
            queue = self._options.queue if self._options.parallel else origin.queue
            slot = _Slot(tag, queue, self._spares.lend(queue) or self._make(self._kind, queue))
            ended, started = partial(self._on_end, slot), partial(self._on_started, slot)
            slot.handler.hooks = Hooks(ended, started, self._say)
        self._slots.setdefault(tag, set()).add(slot)
        return slot

    def _make(self, kind: type[AnyHandler], queue: str) -> AnyHandler:
        return kind(ProcessGroup(self._processes), self._options, queue)

    def _on_started(self, slot: _Slot) -> None:
        if slot.work:
            self._report(Starting(slot.tag, slot.work.attempt.job, is_over=True))

    def _on_end(
        self, slot: _Slot, outcome: Outcome, reason: str, kill: bool, done: int | None = None
    ) -> None:
        has_failed = outcome in (Outcome.FAILED, Outcome.REJECTED, Outcome.NOT_STARTED)
        if has_failed and any(map(reader_is_gone, slot.handler.shared_output)):
            outcome, reason = Outcome.TROUBLE, f"nobody reads this worker's output ({reason})"
        if outcome in (Outcome.TROUBLE, Outcome.NOT_STARTED):
            self._watch_program(self._program_version(), clock() + self._fit_again_after)
        work = self._clear_work(slot)
        self._idle[self._pool(slot.tag)][slot] = None
        if kill:
            # What a failed attempt started must not run beside the next one.
            self._kill(slot.handler)
        if work:
            event = work.ended(outcome, reason, done)
            self._report_after_kill(event) if kill else self._report(event)

    def _watch_program(self, version: object, until: float) -> None:
        """Report the destination as fit again once the program changes, or at `until`."""
        if self._recheck:
            self._recheck.cancel()
        if version == self._program_version() and clock() < until:
            self._recheck = self._loop.call_later(1, self._watch_program, version, until)
        else:
            self._fit_again_after = (
                2 * self._fit_again_after if clock() >= until else FIT_AGAIN_AFTER
            )
            self._loop.call_soon(self._report, DestinationChecked(None))

    def _program_version(self) -> object:
        """Return a value that changes when the program's file is replaced, edited or chmodded."""
        try:
            return os.stat(self._options.command[0]).st_ctime_ns
        except OSError:
            return None

    def _clear_work(self, slot: _Slot) -> Work | None:
        """Clear the slot's work, and return it if there was any."""
        work, slot.work = slot.work, None
        self._at_work -= work is not None
        return work

    def _cut_off(self, slot: _Slot, work: Work, reason: str) -> None:
        # The attempt may have ended in time, without the loop having noticed yet.
        self._processes.reap()
        slot.handler.poll()
        if slot.work is work:
            self._on_end(slot, Outcome.FAILED, reason, True)

    def _retire(self, slot: _Slot) -> None:
        if slot.exit_timer:
            slot.exit_timer.cancel()
        self._clear_work(slot)
        self._kill(slot.handler)
        self._slots[slot.tag].remove(slot)
        self._spares.replace(slot.queue)
        self._report_if_stopped(slot.tag)

    def _report_if_stopped(self, tag: str) -> None:
        if self._slots.get(tag) == set():
            del self._slots[tag]
            self._idle.pop(tag, None)
            self._report_after_kill(DestinationStopped(tag))

    def _kill(self, handler: Handler) -> None:
        """Suspend the handler now and kill it next, so one scan for descendants serves many."""
        self._doomed |= handler.let_go()
        self._report_after_kill(None)

    def _report_after_kill(self, event: Event | None) -> None:
        if not self._after_kill:
            self._loop.call_soon(self._kill_doomed)
        self._after_kill.append(event)

    def _kill_doomed(self) -> None:
        self._processes.kill(self._doomed)
        waiting, self._doomed, self._after_kill = self._after_kill, set(), []
        for event in filter(None, waiting):
            self._report(event)
