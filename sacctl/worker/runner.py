"""Owns all of a worker's handlers: it starts and stops them, and reports how each attempt ends."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from sacctl.core.clock import clock
from sacctl.core.durations import format_duration
from sacctl.core.text import Say
from sacctl.core.working.events import AttemptEnded, DeadlineMissed, Event, HandlerStopped, Outcome
from sacctl.core.working.orders import Run
from sacctl.core.working.turn import Turn
from sacctl.host.handlers import CommandHandler, Handler, StreamHandler
from sacctl.host.pipes import reader_is_gone
from sacctl.host.processes import Processes, ProcessGroup
from sacctl.worker.options import Options

EXIT_PATIENCE = 5.0


@dataclass(slots=True)
class _Slot:
    handler: Handler
    timer: asyncio.TimerHandle | None = None


class Runner:
    def __init__(self, options: Options, report: Callable[[Event], None], say: Say) -> None:
        self.at_work: set[Turn] = set()
        self._options, self._report = options, report
        self._loop = asyncio.get_running_loop()
        self._processes = Processes(say=say)
        self._slots: dict[Turn, _Slot] = {}
        self._doomed: set[int] = set()
        self._after_kill: list[Event | None] = []
        self._deadline = self._excused = 0.0

    def start(self, order: Run, started: float) -> None:
        turn, timeout = order.turn, self._options.timeout
        slot = self._slots.get(turn) or self._add_slot(turn)
        self.at_work.add(turn)
        if not self._processes.is_guarded:
            self._on_end(turn, Outcome.TROUBLE, "the guardian is not running", True)
            return
        try:
            slot.handler.begin(order.delivery, order.attempt, started)
        except OSError as error:
            self._on_end(turn, Outcome.TROUBLE, f"cannot start the handler: {error.strerror}", True)
        if timeout is not None and turn in self.at_work:
            slot.timer = self._loop.call_later(timeout, self._on_timeout, turn, self._excused)

    def stop(self, turn: Turn, at_once: bool) -> None:
        slot = self._slots.get(turn)
        if slot and not at_once and slot.handler.finish(partial(self.stop, turn, True)):
            slot.timer = self._loop.call_later(EXIT_PATIENCE, self.stop, turn, True)
            return
        if slot:
            self._settle(turn, self._slots.pop(turn))
        self._kill(slot, HandlerStopped(turn))

    def set_deadline(self, deadline: float) -> Event | None:
        before, self._deadline = self._deadline, deadline
        self._processes.kill_at(deadline)
        return DeadlineMissed() if self._slots and clock() >= before else None

    def excuse(self, seconds: float) -> None:
        self._excused += seconds

    async def close(self) -> None:
        await self._processes.close()

    def _add_slot(self, turn: Turn) -> _Slot:
        options, on_end = self._options, partial(self._on_end, turn)
        setup = ProcessGroup(self._processes), options.command, turn.recorder, on_end
        handler = StreamHandler(*setup) if options.stream else CommandHandler(*setup)
        handler.rejecting_codes = options.park_on_exit
        self._slots[turn] = _Slot(handler)
        return self._slots[turn]

    def _on_end(self, turn: Turn, outcome: Outcome, reason: str, kill: bool) -> None:
        slot = self._slots[turn]
        # A handler shares our stderr, and a command our stdout too.
        has_failed = outcome in (Outcome.FAILED, Outcome.REJECTED)
        if has_failed and any(map(reader_is_gone, (1, 2)[self._options.stream :])):
            outcome, reason = Outcome.TROUBLE, f"nobody reads this worker's output ({reason})"
        event = AttemptEnded(turn, outcome, reason) if self._settle(turn, slot) else None
        if kill:
            # What a failed attempt started must not run beside the next one.
            self._kill(slot, event)
        elif event:
            self._report(event)

    def _settle(self, turn: Turn, slot: _Slot) -> bool:
        """Returns whether an attempt was under way."""
        if slot.timer:
            slot.timer.cancel()
            slot.timer = None
        was_at_work = turn in self.at_work
        self.at_work.discard(turn)
        return was_at_work

    def _on_timeout(self, turn: Turn, excused_at_start: float) -> None:
        slot = self._slots[turn]
        timer = slot.timer
        # It may have ended in time, while we were not looking.
        self._processes.reap()
        slot.handler.poll()
        if slot.timer is not timer:
            return
        if more := self._excused - excused_at_start:
            slot.timer = self._loop.call_later(more, self._on_timeout, turn, self._excused)
        else:
            reason = f"timed out after {format_duration(self._options.timeout or 0)}"
            self._on_end(turn, Outcome.FAILED, reason, True)

    def _kill(self, slot: _Slot | None, then: Event | None) -> None:
        """Suspend it now. One search for descendants serves all that go together."""
        if slot:
            self._doomed |= slot.handler.let_go()
        if not self._after_kill:
            self._loop.call_soon(self._kill_doomed)
        self._after_kill.append(then)

    def _kill_doomed(self) -> None:
        self._processes.kill(self._doomed)
        events, self._doomed, self._after_kill = self._after_kill, set(), []
        for event in filter(None, events):
            self._report(event)
