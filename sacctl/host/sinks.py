"""One place that records go to: a pipe, a device, or a file that may be rotated."""

import errno
import fcntl
import os
import select
import stat
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from sacctl.base.errors import BadUsage
from sacctl.base.text import json_line
from sacctl.host.pipes import reader_is_gone, unread_bytes
from sacctl.rabbit.records import Record

Format = Callable[[Record], bytes]

TRUNCATION_WINDOW, MOST_REMEMBERED = 5.0, 32 * 2**20
"""The seconds and bytes of records that a `copytruncate` may have dropped after its copy."""
QUICKEST_ROTATION = 0.001
"""No log rotator starts to compress a file sooner than this after renaming it."""
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_CREAT


class Sink:
    """A terminal, socket or device."""

    def __init__(self, name: str, descriptor: int, format: Format = json_line) -> None:
        self.name, self.descriptor, self._format = name, descriptor, format

    def write(self, records: Sequence[Any], only_copy: bool) -> None:
        self._send(b"".join(map(self._format, records)))

    def look_after(self) -> None:
        """Called now and then, between writes."""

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
        # A shell's > keeps its offset after a truncation, which a hole would then hide. So append.
        fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | os.O_APPEND)
        self._note_file()
        # Find the real path, even behind /dev/stdout or a link. An inherited file's may be hidden.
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
