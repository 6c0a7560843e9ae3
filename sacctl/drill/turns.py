"""A worker's turns, from its `--events`. The request of a single message does not name its turn."""

import json
from collections import Counter
from contextlib import suppress
from pathlib import Path

LOSS = "--accept-loss"
"""A warning of missing held messages has these words, and no event of its own."""


class Turns:
    def __init__(self, events: Path) -> None:
        self.events, self._read = events, 0
        self._latest: dict[str, str] = {}
        self._over: set[str] = set()
        self._held: set[tuple[str, str]] = set()
        self._counts = Counter[str]()
        events.touch()

    def start_over(self) -> None:
        """Empty the events file, for a new worker process."""
        self._catch_up()
        self.events.write_bytes(b"")
        self._read, self._latest = 0, {}

    def latest_on(self, queue: str) -> tuple[str | None, bool]:
        """Return the worker's latest turn on the queue, and whether that is still going on."""
        self._catch_up()
        turn = self._latest.get(queue)
        return turn, turn is not None and turn not in self._over

    def holds(self, turn: str, key: str) -> bool:
        """Whether the worker says that it has moved the key aside in this turn."""
        self._catch_up()
        return (turn, key) in self._held

    def times_told(self, event: str) -> int:
        """Count this event across all of the worker's restarts."""
        self._catch_up()
        return self._counts[event]

    def _catch_up(self) -> None:
        with self.events.open("rb") as events:
            events.seek(self._read)
            *lines, _ = events.read().split(b"\n")
        for line in lines:
            self._read += len(line) + 1
            with suppress(ValueError, KeyError):
                told = json.loads(line)
                self._counts[LOSS if LOSS.encode() in line else told["event"]] += 1
                if told["event"] == "active":
                    self._latest[told["queue"]] = told["turn"]
                elif told["event"] in ("left", "lost"):
                    self._over.add(told["turn"])
                elif told["event"] == "held":
                    self._held.add((told["turn"], told["key"]))
                elif told["event"] == "resumed":
                    self._held.discard((told["turn"], told["key"]))
