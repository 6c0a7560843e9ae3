"""The exporter's `--events`."""

import time
from contextlib import suppress
from queue import Full

from sacctl.core.records import VERSION
from sacctl.host.journal import Journal

MOST_WAITING = 50_000
"""The first look tells several things of every queue at once."""


class Events(Journal):
    """A worker's events are all about itself. These each name their own queue and consumer."""

    def __init__(self, events: str | None) -> None:
        super().__init__("exporter", "", events)
        self._waiting.maxsize = MOST_WAITING

    def tell(self, event: str, text: str = "", /, **details: object) -> None:
        if text or self._sink:
            about = {"v": VERSION, "time": time.time(), "event": event}
            details = {"queue": None, "consumer": None} | details | ({"text": text} if text else {})
            with suppress(Full):
                self._waiting.put_nowait(about | details)
