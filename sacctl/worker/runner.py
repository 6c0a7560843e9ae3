"""Owns all of a worker's handlers: it starts and stops them, and reports how each attempt ends."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from sacctl.core.clock import clock
from sacctl.core.durations import format_duration
from sacctl.core.text import Say
from sacctl.core.working.events import AttemptEnded, DeadlineMissed, Event, HandlerStopped, Outcome
from sacctl.core.working.handling import Handling
from sacctl.core.working.turn import Turn
from sacctl.host.handlers import CommandHandler, Handler, StreamHandler
from sacctl.host.pipes import reader_is_gone
from sacctl.host.processes import Processes, ProcessGroup
from sacctl.worker.options import Options

EXIT_PATIENCE = 5.0


@dataclass(eq=False, slots=True)
class _Slot:
    turn: Turn
    """The last that it has served, and with which it ends."""
    handler: Handler = field(init=False)
    handling: Handling | None = None
    timer: asyncio.TimerHandle | None = None


class Runner:
    """Each turn has a handler of its own. With `--parallel`, the turns share them."""

    def __init__(self, options: Options, report: Callable[[Event], None], say: Say) -> None:
        self.at_work = 0
        self._options, self._report = options, report
        self._loop = asyncio.get_running_loop()
        self._processes = Processes(say=say)
        self._slots: dict[Turn, set[_Slot]] = {}
        self._idle: dict[Turn | None, dict[_Slot, None]] = {}
        self._doomed: set[int] = set()
        self._after_kill: list[Event | None] = []
        self._deadline = self._excused = 0.0

    def start(self, handling: Handling) -> None:
        slot, timeout = self._slot_for(handling.turn), self._options.timeout
        slot.handling = handling
        self.at_work += 1
        if not self._processes.is_guarded:
            self._on_end(slot, Outcome.TROUBLE, "the guardian is not running", True)
            return
        try:
            slot.handler.begin(handling)
        except OSError as error:
            self._on_end(slot, Outcome.TROUBLE, f"cannot start the handler: {error.strerror}", True)
        if timeout is not None and slot.handling:
            slot.timer = self._loop.call_later(timeout, self._on_timeout, slot, self._excused)

    def stop(self, turn: Turn, at_once: bool) -> None:
        slots = self._slots.setdefault(turn, set())
        for slot in list(slots):
            self._idle[self._pool(turn)].pop(slot, None)
            retire = partial(self._retire, slot)
            if not at_once and slot.handler.finish(retire):
                slot.timer = self._loop.call_later(EXIT_PATIENCE, retire)
            else:
                retire()
        self._report_if_stopped(turn)

    def set_deadline(self, deadline: float) -> Event | None:
        before, self._deadline = self._deadline, deadline
        self._processes.kill_at(deadline)
        return DeadlineMissed() if self._slots and clock() >= before else None

    def excuse(self, seconds: float) -> None:
        self._excused += seconds

    async def close(self) -> None:
        await self._processes.close()

    def _pool(self, turn: Turn) -> Turn | None:
        return None if self._options.parallel else turn

    def _slot_for(self, turn: Turn) -> _Slot:
        """The one that was last at work, so that no more processes run than the load needs."""
        if idle := self._idle.setdefault(self._pool(turn), {}):
            slot, _ = idle.popitem()
            if slot.turn is turn:
                return slot
            self._slots[slot.turn].remove(slot)
            slot.turn = turn
        else:
            slot, options = _Slot(turn), self._options
            kind = StreamHandler if options.stream else CommandHandler
            slot.handler = kind(
                ProcessGroup(self._processes),
                options.command,
                options.name if options.parallel else turn.queue,
                options.identity.name,
                partial(self._on_end, slot),
            )
            slot.handler.rejecting_codes = options.park_on_exit
        self._slots.setdefault(turn, set()).add(slot)
        return slot

    def _on_end(self, slot: _Slot, outcome: Outcome, reason: str, kill: bool) -> None:
        # A handler shares our stderr, and a command our stdout too.
        has_failed = outcome in (Outcome.FAILED, Outcome.REJECTED)
        if has_failed and any(map(reader_is_gone, (1, 2)[self._options.stream :])):
            outcome, reason = Outcome.TROUBLE, f"nobody reads this worker's output ({reason})"
        handling = self._settle(slot)
        self._idle[self._pool(slot.turn)][slot] = None
        if kill:
            # What a failed attempt started must not run beside the next one.
            self._kill(slot)
        if handling:
            event = AttemptEnded(handling, outcome, reason)
            self._report_after_kill(event) if kill else self._report(event)

    def _settle(self, slot: _Slot) -> Handling | None:
        """Returns what was under way."""
        if slot.timer:
            slot.timer.cancel()
        handling, slot.handling, slot.timer = slot.handling, None, None
        self.at_work -= handling is not None
        return handling

    def _on_timeout(self, slot: _Slot, excused_at_start: float) -> None:
        timer = slot.timer
        # It may have ended in time, while we were not looking.
        self._processes.reap()
        slot.handler.poll()
        if slot.timer is not timer:
            return
        if more := self._excused - excused_at_start:
            slot.timer = self._loop.call_later(more, self._on_timeout, slot, self._excused)
        else:
            reason = f"timed out after {format_duration(self._options.timeout or 0)}"
            self._on_end(slot, Outcome.FAILED, reason, True)

    def _retire(self, slot: _Slot) -> None:
        self._settle(slot)
        self._kill(slot)
        self._slots[slot.turn].remove(slot)
        self._report_if_stopped(slot.turn)

    def _report_if_stopped(self, turn: Turn) -> None:
        if self._slots.get(turn) == set():
            del self._slots[turn]
            self._idle.pop(turn, None)
            self._report_after_kill(HandlerStopped(turn))

    def _kill(self, slot: _Slot) -> None:
        """Suspend it now. One search for descendants serves all that go together."""
        self._doomed |= slot.handler.let_go()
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
