"""A long-running command's messages, as text or as events. A stalled reader cannot block it."""

import os
import sys
import threading
import time
from contextlib import suppress
from queue import Full, Queue
from typing import Self

from sacctl.base.errors import SacctlError
from sacctl.base.text import WarningText, printable
from sacctl.host.output import Sink, open_log, sink_of
from sacctl.rabbit.records import VERSION

_Event = dict[str, object]


class Journal:
    def __init__(
        self,
        consumer: str | None,
        queue: str | None,
        events: str | None,
        most_waiting: int = 10_000,
    ) -> None:
        """`events` is a file, or - for stderr in place of the text.

        The exporter gives no `consumer` or `queue`, as each of its events names its own.
        """
        self._consumer, self._queue, self._as_text = consumer, queue, events != "-"
        self._sink: Sink | None = None
        if events:
            self._sink = sink_of("stderr", 2) if events == "-" else open_log(events, "--events")
        self._waiting: Queue[_Event | None] = Queue(most_waiting)
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def say(self, text: str) -> None:
        self.tell("warning" if isinstance(text, WarningText) else "note", text)

    def tell(self, event: str, text: str = "", /, **details: object) -> None:
        """Log an event. One with no text goes only to `--events`."""
        if text or self._sink:
            about = {"v": VERSION, "time": time.time(), "event": event, "queue": self._queue}
            details.setdefault("consumer", self._consumer)
            details |= {"text": text} if text else {}
            with suppress(Full):
                self._waiting.put_nowait(about | details)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: object, __: object) -> None:
        if isinstance(error, SacctlError):
            self.tell("ended", cause=error.cause)
        with suppress(Full):
            self._waiting.put_nowait(None)
        self._writer.join(1)

    def _write(self) -> None:
        while event := self._waiting.get():
            try:
                if self._sink:
                    self._sink.write([event], only_copy=False)
            except OSError as error:
                self._show(f"warning: cannot write an event: {error.strerror}")
            if self._as_text and "text" in event:
                self._show(event["text"], event["time"])

    def _show(self, text: object, moment: object = None) -> None:
        when = time.localtime(moment if isinstance(moment, float) else None)
        speaker = self._consumer or "exporter"
        line = printable(f"{time.strftime('%Y-%m-%d %H:%M:%S', when)} {speaker}: {text}")
        with suppress(OSError):
            os.write(2, f"{line}\n".encode(sys.stderr.encoding, "backslashreplace"))
