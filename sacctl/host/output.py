"""Writes records to stdout and the log. A message counts as taken once all of them have it."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue

from sacctl.host.sinks import File, Pipe, Sink
from sacctl.rabbit.records import Record

Done = Callable[[OSError | None], None]
BRIEF = 0.002
IDLE_LOOK = 0.5


class Output:
    """Anything that can wait for a reader or a disk runs in one thread, in order."""

    def __init__(self, sinks: list[Sink]) -> None:
        # Files come last, so that the log never claims what a closed pipe did not take.
        self.sinks = sorted(sinks, key=lambda sink: isinstance(sink, File))
        self.keeps_messages = any(isinstance(sink, File) for sink in sinks)
        self.has_pipe = any(isinstance(sink, Pipe) for sink in sinks)
        self._only_files = all(isinstance(sink, File) for sink in sinks)
        self._jobs: SimpleQueue[tuple[list[Record], bool, Done]] = SimpleQueue()
        self._results: SimpleQueue[tuple[Done, Exception | None]] = SimpleQueue()
        self._busy = threading.Lock()
        self._pending = 0
        self._is_awaited = False

    def open(self, on_failure: Callable[[OSError], None]) -> None:
        """Start the writer thread. `on_failure` is called for errors that occur between writes."""
        self._loop, self._on_failure = asyncio.get_running_loop(), on_failure
        threading.Thread(target=self._work, daemon=True).start()

    def write_now(self, records: list[Record]) -> bool:
        """Try to write on the loop, for when a slow disk delays nothing else. False if skipped."""
        if not self._only_files or self._pending or not self._busy.acquire(blocking=False):
            return False
        try:
            self._write(records, False)
        finally:
            self._busy.release()
        return True

    def write(self, records: list[Record], only_copy: bool, done: Done) -> bool:
        """Write in the thread. Return True if that has finished, or else call `done` later."""
        # Wait briefly for files: the page cache answers in microseconds, sooner than the loop.
        self._is_awaited = self._only_files and not only_copy and not self._pending
        self._pending += 1
        self._jobs.put((records, only_copy, done))
        if self._is_awaited:
            try:
                _, error = self._results.get(timeout=BRIEF)
            except Empty:
                self._is_awaited = False
                self._loop.call_soon(self._collect)
            else:
                self._pending -= 1
                if error:
                    raise error
                return True
        return False

    async def close(self) -> None:
        """Check one last time whether the log was rotated, unless a write is stuck."""
        if self.keeps_messages and not self._pending:
            looked: Future[OSError | None] = Future()
            self._pending, self._is_awaited = 1, False
            self._jobs.put(([], True, looked.set_result))
            if error := await asyncio.wrap_future(looked):
                self._on_failure(error)

    def _collect(self) -> None:
        while not self._results.empty():
            done, error = self._results.get()
            self._pending -= 1
            done(_expected(error) if error else None)

    def _write(self, records: list[Record], only_copy: bool) -> None:
        for sink in self.sinks:
            try:
                if records:
                    sink.write(records, only_copy)
                else:
                    sink.look_after()
            except OSError as error:
                error.filename = sink.name
                raise

    def _try(self, records: list[Record], only_copy: bool) -> Exception | None:
        try:
            with self._busy:
                self._write(records, only_copy)
        except Exception as error:
            return error
        return None

    def _work(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            while True:
                try:
                    records, only_copy, done = self._jobs.get(timeout=IDLE_LOOK)
                except Empty:
                    if error := self._try([], True):
                        self._loop.call_soon_threadsafe(self._fail, error)
                    continue
                self._results.put((done, self._try(records, only_copy)))
                if not self._is_awaited:
                    self._loop.call_soon_threadsafe(self._collect)

    def _fail(self, error: Exception) -> None:
        self._on_failure(_expected(error))


def _expected(error: Exception) -> OSError:
    """Return an OSError. Raise any other: a bug has to end the program, not just the thread."""
    if not isinstance(error, OSError):
        raise error
    return error
