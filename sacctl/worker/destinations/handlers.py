"""A destination of child processes: it starts and stops them, and reports how each attempt ends."""

import asyncio
import os
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from sacctl.base.text import Say
from sacctl.host.clock import clock
from sacctl.host.pipes import reader_is_gone
from sacctl.host.processes import Processes, ProcessGroup
from sacctl.worker.destinations.destination import Destination, Report, Work
from sacctl.worker.destinations.handler import Handler, Hooks
from sacctl.worker.destinations.spares import Spares
from sacctl.worker.destinations.stream import StreamHandler
from sacctl.worker.logic.actions import Origin
from sacctl.worker.logic.events import (
    DeadlineMissed,
    DestinationChecked,
    DestinationStopped,
    Event,
    Outcome,
    Starting,
)
from sacctl.worker.options import Options

AnyHandler = TypeVar("AnyHandler", bound=Handler)
EXIT_PATIENCE = 5.0
ANOTHER_TRY = 300.0
"""Only an attempt shows whether a handler starts, and a standby makes none. So a worker counts as
fit again once its program has changed, or after this long, and then twice as long each time."""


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

    def __init__(self, kind: type[Handler], options: Options, report: Report, say: Say) -> None:
        self._kind, self._options, self._report, self._say = kind, options, report, say
        self._loop = asyncio.get_running_loop()
        self._processes = Processes(say=say)
        self._slots: dict[str, set[_Slot]] = {}
        self._idle: dict[str | None, dict[_Slot, None]] = {}
        self._doomed: set[int] = set()
        self._after_kill: list[Event | None] = []
        self._deadline, self._at_work = 0.0, 0
        self._spares = Spares(partial(self._make, StreamHandler), self._kill, report, say)
        self._recheck: asyncio.TimerHandle | None = None
        self._another_try = ANOTHER_TRY

    async def warm_up(self, queues: tuple[str, ...]) -> bool:
        options = self._options
        wanted = Counter({options.name: options.parallel} if options.parallel else queues)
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

    def _slot_for(self, origin: Origin) -> _Slot:
        """Reuse the idle slot that worked last, so that no more processes run than needed."""
        tag = origin.tag
        if idle := self._idle.setdefault(self._pool(tag), {}):
            slot, _ = idle.popitem()
            if slot.tag == tag:
                return slot
            self._slots[slot.tag].remove(slot)
            slot.tag = tag
        else:
            queue = self._options.name if self._options.parallel else origin.queue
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
            self._watch_program(self._program_version(), clock() + self._another_try)
        work = self._settle(slot)
        self._idle[self._pool(slot.tag)][slot] = None
        if kill:
            # What a failed attempt started must not run beside the next one.
            self._kill(slot.handler)
        if work:
            event = work.ended(outcome, reason, done)
            self._report_after_kill(event) if kill else self._report(event)

    def _watch_program(self, version: object, until: float) -> None:
        if self._recheck:
            self._recheck.cancel()
        if version == self._program_version() and clock() < until:
            self._recheck = self._loop.call_later(1, self._watch_program, version, until)
        else:
            self._another_try = 2 * self._another_try if clock() >= until else ANOTHER_TRY
            self._loop.call_soon(self._report, DestinationChecked(None))

    def _program_version(self) -> object:
        """Return a value that changes when the program's file is replaced, edited or chmodded."""
        try:
            return os.stat(self._options.command[0]).st_ctime_ns
        except OSError:
            return None

    def _settle(self, slot: _Slot) -> Work | None:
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
        self._settle(slot)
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
        events, self._doomed, self._after_kill = self._after_kill, set(), []
        for event in filter(None, events):
            self._report(event)
