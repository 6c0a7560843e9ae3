"""Writes records to stdout and the log. A message is finished once all of them have it."""

import asyncio
import errno
import fcntl
import os
import select
import stat
import sys
import termios
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from sacctl.base.errors import BadUsage
from sacctl.base.text import json_line
from sacctl.rabbit.records import Record

Format = Callable[[Record], bytes]
Done = Callable[[OSError | None], None]

TRUNCATION_WINDOW, MOST_REMEMBERED = 5.0, 32 * 2**20
"""The seconds and bytes of records that a `copytruncate` may have dropped after its copy."""
QUICKEST_ROTATION = 0.001
"""No log rotator starts to compress a file sooner than this after renaming it."""
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_CREAT
QUICK_WRITE_WAIT = 0.002
IDLE_CHECK_INTERVAL = 0.5


def unread_bytes(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


def reader_is_gone(descriptor: int) -> bool:
    errors = select.poll()
    errors.register(descriptor, 0)
    return bool(errors.poll(0))


class Sink:
    """A terminal, socket or device."""

    def __init__(self, name: str, descriptor: int, format: Format = json_line) -> None:
        self.name, self.descriptor, self._format = name, descriptor, format

    def write(self, records: Sequence[Any], only_copy: bool) -> None:
        self._send(b"".join(map(self._format, records)))

    def look_after(self) -> None:
        """Check for a log rotation. This is called now and then, between writes."""

    def _send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self.descriptor, rest) :]
            except BlockingIOError:
                select.select([], [self.descriptor], [])


class Pipe(Sink):
    def write(self, records: Sequence[Any], only_copy: bool) -> None:
        """Write, and wait until it is read: data left in a pipe is lost if the reader exits."""
        super().write(records, only_copy)
        pause = 0.00002
        while unread_bytes(self.descriptor):
            if reader_is_gone(self.descriptor) and unread_bytes(self.descriptor):
                raise BrokenPipeError(errno.EPIPE, "its reader is gone")
            time.sleep(pause)
            pause = min(pause * 1.5, 0.02)


class File(Sink):
    """A log file. After a rotation it reopens its path, and rewrites what may have been lost."""

    _size: int

    def __init__(self, name: str, descriptor: int) -> None:
        super().__init__(name, descriptor)
        # Append. A file opened by a shell's > keeps its offset, so a hole would hide a truncation.
        fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | os.O_APPEND)
        self._note_file()
        # Find the real path, even behind /dev/stdout. We may have no access to an inherited file's.
        link = f"/proc/self/fd/{descriptor}"
        path = os.readlink(link)
        self._path = path if os.path.exists(path) and os.path.samefile(path, link) else None
        self._recent: deque[tuple[float, bytes]] = deque()
        self._remembered, self._looked = 0, 0.0

    def write(self, records: Sequence[Any], only_copy: bool) -> None:
        data = b"".join(map(json_line, records))
        if only_copy or time.monotonic() - self._looked > QUICKEST_ROTATION:
            self.look_after()
        self._send(data)
        self._size += len(data)
        if only_copy:
            os.fsync(self.descriptor)
            self._recent.append((time.monotonic(), data))
            self._remembered += len(data)
            self._follow(data)

    def look_after(self) -> None:
        self._looked = time.monotonic()
        self._follow(b"")
        old = self._looked - TRUNCATION_WINDOW
        while self._recent and (self._recent[0][0] < old or self._remembered > MOST_REMEMBERED):
            self._remembered -= len(self._recent.popleft()[1])

    def _follow(self, just_written: bytes) -> None:
        """If the file was rotated or truncated, reopen it and repeat what may have been lost."""
        if not self._path and self._file.st_nlink and not os.fstat(self.descriptor).st_nlink:
            raise FileNotFoundError(
                errno.ENOENT, "it was deleted, and this user may not write to its folder"
            )
        while self._path:
            try:
                now = os.stat(self._path)
            except FileNotFoundError:
                time.sleep(0.05)  # The rotator is about to create the file, and must be first.
                at_risk = just_written
            else:
                if not os.path.samestat(now, self._file):
                    at_risk = just_written  # The old file may have been compressed already.
                elif now.st_size < self._size:
                    at_risk = b"".join(data for _, data in self._recent)
                else:
                    self._size = now.st_size
                    return
            self._reopen(self._path)
            just_written = at_risk
            if at_risk:
                self._send(at_risk.replace(b"}\n", b',"rewritten":true}\n'))
                self._size += len(at_risk)
                os.fsync(self.descriptor)

    def _reopen(self, path: str) -> None:
        fresh = os.open(path, _APPEND, 0o666)
        os.dup2(fresh, self.descriptor, inheritable=os.get_inheritable(self.descriptor))
        os.close(fresh)
        _sync_folder(path)
        self._note_file()

    def _note_file(self) -> None:
        self._file = os.fstat(self.descriptor)
        self._size = self._file.st_size


def sink_of(name: str, descriptor: int, for_people: Format = json_line) -> Sink:
    mode = os.fstat(descriptor).st_mode
    if stat.S_ISREG(mode):
        return File(name, descriptor)
    if stat.S_ISFIFO(mode):
        return Pipe(name, descriptor)
    return Sink(name, descriptor, for_people if os.isatty(descriptor) else json_line)


def open_log(path: str, option: str = "--log") -> Sink:
    try:
        descriptor = os.open(path, _APPEND, 0o666)
        sink = sink_of(path, descriptor)
        if isinstance(sink, File):
            _end_cut_line(path, descriptor)
            _sync_folder(path)
    except OSError as error:
        cause = f"cannot write to the log {path}: {error.strerror}"
        raise BadUsage(cause, f"Give {option} a file in a folder that you can write to.") from None
    return sink


def _end_cut_line(path: str, descriptor: int) -> None:
    if size := os.fstat(descriptor).st_size:
        with open(path, "rb") as file:
            if os.pread(file.fileno(), 1, size - 1) != b"\n":
                os.write(descriptor, b"\n")


def _sync_folder(path: str) -> None:
    folder = os.open(os.path.dirname(os.path.abspath(path)), os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


class Output:
    """Writes to all sinks. What may wait for a reader or a disk runs in order in a thread."""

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
                _, error = self._results.get(timeout=QUICK_WRITE_WAIT)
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
                    records, only_copy, done = self._jobs.get(timeout=IDLE_CHECK_INTERVAL)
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
