"""What a worker that goes by keys does about messages that wait in its window."""

import re

from sacctl.core.durations import format_duration
from sacctl.core.errors import SacctlError
from sacctl.core.text import shorten
from sacctl.core.working.rules import Quota, Rules
from sacctl.core.working.turn import Orders, Turn

SHARE_OF_TIMEOUT = 0.75
"""The rest is for what is running to finish."""
CROWDED_FOR, QUIET_FOR = 1.0, 300.0


class Crowding:
    def __init__(self, rules: Rules, quota: Quota) -> None:
        self._rules, self._quota = rules, quota
        self._brokers_timeout: float | None = None
        self._quiet_until: dict[str, float] = {}

    def note_loss(self, failure: SacctlError) -> None:
        """A timeout in the broker's configuration shows only when it strikes."""
        if found := re.search(r"Timeout value used: (\d+) ms", failure.cause):
            self._brokers_timeout = int(found[1]) / 1000

    def note_keyless(self, turn: Turn, now: float) -> Orders:
        text = f"a message on '{turn.queue}' has no '{self._rules.key}', so it runs alone"
        return self._warn(turn, "keyless", text, now)

    def watch(self, turn: Turn, age: float, now: float) -> Orders:
        """`age` is that of the oldest message in its window."""
        if self._rules.key is None or turn.stopping or not age:
            return ()
        limit = min(
            filter(None, [turn.behaviour.consumer_timeout, self._brokers_timeout]), default=0
        )
        if 0 < limit * SHARE_OF_TIMEOUT < age:
            cause = f"a message is near the consumer timeout of {format_duration(limit)}"
            return turn.tell("note", f"rejoining '{turn.queue}': {cause}"), *turn.stop(cause)
        if age > CROWDED_FOR and not self._quota.is_full and turn.prefetch:
            key, count = turn.window.busiest_key
            if count >= max(2, 0.9 * turn.prefetch):
                text = (
                    f"the key '{shorten(key, 80)}' fills the window on '{turn.queue}', with "
                    f"{count:,} of its {turn.prefetch:,} messages, so other keys wait"
                )
                return self._warn(turn, "crowded", text, now)
        return ()

    def _warn(self, turn: Turn, topic: str, text: str, now: float) -> Orders:
        if now < self._quiet_until.get(topic, 0):
            return ()
        self._quiet_until[topic] = now + QUIET_FOR
        return (turn.tell("warning", f"warning: {text}"),)
