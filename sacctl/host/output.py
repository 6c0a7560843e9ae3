"""Where records go: stdout and the log file. A message counts as taken once all of them have it."""

import asyncio
import errno
import os
import select
import stat
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue

from sacctl.core.errors import BadUsage
from sacctl.core.records import Record
from sacctl.core.text import json_line
from sacctl.host.pipes import unread_bytes

Written = Callable[[OSError | None], None]
Format = Callable[[Record], bytes]


@dataclass(frozen=True)
class Sink:
    name: str
    descriptor: int
    format: Format
    is_file: bool
    is_pipe: bool

    @classmethod
    def of(cls, name: str, descriptor: int, format: Format = json_line) -> "Sink":
        mode = os.fstat(descriptor).st_mode
        return cls(name, descriptor, format, stat.S_ISREG(mode), stat.S_ISFIFO(mode))

    def write(self, records: list[Record]) -> None:
        data = memoryview(b"".join(map(self.format, records)))
        try:
            while data:
                try:
                    data = data[os.write(self.descriptor, data) :]
                except BlockingIOError:
                    select.select([], [self.descriptor], [])
            if self.is_pipe:
                self._wait_until_read()
        except OSError as error:
            error.filename = self.name
            raise

    def _wait_until_read(self) -> None:
        """What lies in a pipe is lost when its reader exits, so it is not yet taken."""
        reader_gone = select.poll()
        reader_gone.register(self.descriptor, 0)
        pause = 0.00002
        while unread_bytes(self.descriptor):
            if reader_gone.poll(0) and unread_bytes(self.descriptor):
                raise BrokenPipeError(errno.EPIPE, "its reader is gone")
            time.sleep(pause)
            pause = min(pause * 1.5, 0.02)


def open_log(path: str) -> Sink:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        sink = Sink.of(path, descriptor)
        if sink.is_file:
            _end_cut_line(path, descriptor)
            _sync_folder(path)
    except OSError as error:
        cause = f"cannot write to the log {path}: {error.strerror}"
        raise BadUsage(cause, "Give --log a file in a folder that you can write to.") from None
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
    """Anything that can wait for a reader or a disk runs in one thread, in order."""

    def __init__(self, sinks: list[Sink]) -> None:
        # Files come last, so that the log never claims what a closed pipe did not take.
        self.sinks = sorted(sinks, key=lambda sink: sink.is_file)
        self.keeps_messages = any(sink.is_file for sink in sinks)
        self.has_pipe = any(sink.is_pipe for sink in sinks)
        self._only_files = all(sink.is_file for sink in sinks)
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def write(self, records: list[Record], to_disk: bool, written: Written) -> None:
        if self._only_files and not to_disk:
            written(self._write(records, False))
            return
        loop = asyncio.get_running_loop()

        def job() -> None:
            error = self._write(records, to_disk)
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(written, error)

        self._jobs.put(job)

    def _write(self, records: list[Record], to_disk: bool) -> OSError | None:
        try:
            for sink in self.sinks:
                sink.write(records)
                if to_disk and sink.is_file:
                    os.fsync(sink.descriptor)
        except OSError as error:
            return error
        return None

    def _work(self) -> None:
        while True:
            self._jobs.get()()
