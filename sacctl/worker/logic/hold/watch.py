"""What a subscription knows of the mark of held keys, and of the settings of `QUEUE.held`.

The mark is an exchange that exists for as long as anything may be held.
"""

from math import inf

from sacctl.worker.logic import actions, events
from sacctl.worker.logic.context import Context

SHORT_POLL, LONG_POLL = 1.0, 5.0
"""How often to set the mark and read the settings, as others can change both at any time."""
SETTINGS_VALID_FOR = 3 * LONG_POLL


class Mark:
    def __init__(self, context: Context, tag: str) -> None:
        self.is_set: bool | None = None
        self.failure: str | None = None
        self._context, self._tag = context, tag
        self._unanswered, self._answered_at = 0, -inf

    @property
    def is_known(self) -> bool:
        return self.is_set is not None and not self._unanswered

    def is_surely(self, is_set: bool) -> bool:
        return self.is_set is is_set and not self._unanswered

    def read(self, forget: bool = False) -> None:
        self._unanswered += 1
        self.is_set = None if forget else self.is_set
        self._context.do(actions.ReadHeldMark(self._tag))

    def read_again(self) -> None:
        if self._may_ask:
            self.read()

    def keep_set(self) -> None:
        if not self.is_set or self._context.now >= self._answered_at + LONG_POLL:
            self.change(True)

    def change(self, is_set: bool) -> None:
        if self._may_ask:
            self._unanswered += 1
            self.is_set = True if is_set and self.is_set else None
            self._context.do(actions.SetHeldMark(self._tag, is_set))

    def hear(self, answer: events.HeldMark) -> None:
        self._unanswered, self._answered_at = self._unanswered - 1, self._context.now
        self.is_set, self.failure = answer.is_marked, answer.cause

    @property
    def _may_ask(self) -> bool:
        has_paused = not self.failure or self._context.now >= self._answered_at + SHORT_POLL
        return has_paused and not self._unanswered


class Settings:
    def __init__(self, context: Context, tag: str) -> None:
        self._context, self._tag = context, tag
        self._is_asking, self._position = False, 0
        self.forget()

    def forget(self) -> None:
        self.are_read = self.may_limit = self.may_expire = False
        self.risk: str | None = None
        self._read_at = self._known_until = -inf

    @property
    def are_safe(self) -> bool:
        return self.risk is None and self._context.now < self._known_until

    def refresh(self, position: int) -> None:
        """Reread the settings, more often while `position` shows that copies are being written."""
        pause = LONG_POLL if self.are_safe and position == self._position else SHORT_POLL
        if not self._is_asking and self._context.now >= self._read_at + pause:
            self._is_asking, self._position = True, position
            self._context.do(actions.InspectHeld(self._tag))

    def hear(self, found: events.HeldInspected) -> None:
        now, self._is_asking = self._context.now, False
        self._read_at = now
        if found.is_known:
            self._known_until = now + SETTINGS_VALID_FOR
        elif now < self._known_until:
            return  # The last successful reading is still valid.
        self.are_read, self.risk = True, found.risk
        self.may_limit, self.may_expire = found.may_limit, found.may_expire
