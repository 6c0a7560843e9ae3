"""`--warm`: stream handlers that have started, and wait for a turn."""

import asyncio
from collections import Counter
from collections.abc import Callable
from functools import partial

from sacctl.base.durations import backoff, format_duration
from sacctl.base.text import Say
from sacctl.worker.destinations.destination import Report
from sacctl.worker.destinations.handler import Handler, Hooks
from sacctl.worker.destinations.stream import StreamHandler
from sacctl.worker.logic.events import DestinationChecked, Outcome

AFTER_HANDOVER = 0.1
"""The delay before a refill. Starting a handler takes CPU that the successor may need just then."""
STAYS_UP, STEADY_AFTER = 1.0, 10.0


class Spares:
    """Keeps warm handlers for each queue. A handler serves one turn, and is then replaced."""

    def __init__(
        self,
        make: Callable[[str], StreamHandler],
        kill: Callable[[Handler], None],
        report: Report,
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
        self._refill_after(AFTER_HANDOVER)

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
        self._loop.call_later(STAYS_UP, self._vouch_for, handler)

    def _vouch_for(self, handler: StreamHandler) -> None:
        if handler in self._waiting:
            self._report(DestinationChecked(None))

    def _on_end(self, handler: StreamHandler, outcome: Outcome, reason: str, *_: object) -> None:
        del self._waiting[handler]
        self._kill(handler)
        if self._timer is None:  # Handlers that fail together count as one failure.
            is_again = self._loop.time() - self._last_failure < STEADY_AFTER + self._pause
            self._failures, self._last_failure = self._failures * is_again + 1, self._loop.time()
            again = f"starting another in {format_duration(self._pause)}"
            self._say(f"warning: a warm handler has failed while it waited: {reason}; {again}")
            self._refill_after(self._pause)
        if outcome in (Outcome.NOT_STARTED, Outcome.TROUBLE):
            self._report(DestinationChecked(f"its handler does not start: {reason}"))

    @property
    def _pause(self) -> float:
        return backoff(self._failures or 1, 0.1, 30)
