"""Whether `sacctl pause` has marked a queue, so that the worker may start nothing on it.

The marker is read at the start of each turn, and whenever a command says that it has changed.
A paused worker keeps its subscription and its messages, so that a long pause returns none.
"""

from sacctl.worker.logic.actions import LookForPause, Tell
from sacctl.worker.logic.context import Context
from sacctl.worker.logic.events import PauseSeen

PAUSE_POLL = 2.0


class PauseWatch:
    def __init__(self, context: Context, tag: str, queue: str) -> None:
        self.is_paused = False
        self._context, self._tag, self._queue = context, tag, queue
        self._asked = self._answered = 0
        self._has_warned = self._has_told = False

    @property
    def allows_work(self) -> bool:
        return not self.is_paused and self._answered == self._asked

    def look(self, after: float = 0.0) -> None:
        """Nothing starts until the answer has come."""
        self._asked += 1
        self._context.do(LookForPause(self._tag, self._asked, after))

    def hear(self, seen: PauseSeen, has_turn: bool) -> None:
        if seen.number != self._asked:
            return
        if seen.is_paused is None:
            if not self._has_warned:
                text = f"warning: cannot tell whether '{self._queue}' is paused, so it waits"
                self._context.do(Tell(f"{text}: {seen.about}", "warning", {"queue": self._queue}))
        else:
            if has_turn and seen.is_paused != self._has_told:
                self._has_told = seen.is_paused
                state = f"is paused{seen.about}" if seen.is_paused else "is no longer paused"
                self._context.do(Tell(f"'{self._queue}' {state}", "note", {"queue": self._queue}))
            self.is_paused, self._answered = seen.is_paused, seen.number
        self._has_warned = seen.is_paused is None
        if has_turn and seen.is_paused is not False:
            self.look(PAUSE_POLL)
