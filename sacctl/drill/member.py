"""One worker process under drill, and what it is seen to handle."""

import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from sacctl.core.records import VERSION, Record
from sacctl.core.text import json_line
from sacctl.drill.relay import Relay
from sacctl.host.processes import Child, Group, Processes


class Handled(msgspec.Struct, gc=False):
    """The part of a record that the drill steers by."""

    queue: str
    consumer: str
    turn: str
    started: float
    finished: float
    seq: int
    key: str | None = None


class _Body(msgspec.Struct):
    run: str
    seq: int


class Member:
    """A sacctl worker, which keeps its own log."""

    def __init__(self, name: str, processes: Processes, folder: Path, relays: list[Relay]) -> None:
        self.name = name
        self.relays = relays
        self.log = folder / f"{name}.jsonl"
        self.stderr = folder / f"{name}.stderr"
        self.group = Group(processes)
        self.child: Child | None = None
        self.may_end = True
        """Whether it is in order for the process to be gone."""
        self._null = processes.null
        self._unread = b""
        self.log.touch()
        self._source, self._stdout = self._open_source()

    @property
    def running(self) -> bool:
        return self.child is not None and self.child.status is None

    def start(self, command: list[str], environment: dict[str, str]) -> None:
        self.group.kill()
        self.may_end = isinstance(self, Guest)
        with self.stderr.open("ab") as stderr:
            stdio = {0: self._null, 1: self._stdout, 2: stderr.fileno()}
            self.child = self.group.spawn(command, environment, stdio)

    def last_words(self) -> str:
        lines = self.stderr.read_text(errors="replace").strip().splitlines()
        causes = [line for line in lines if line.startswith("sacctl:")]
        return (causes or lines or ["it printed no error"])[-1]

    def read_lines(self) -> list[bytes]:
        chunks = [self._unread]
        with suppress(BlockingIOError):
            while chunk := os.read(self._source, 1 << 20):
                chunks.append(chunk)
        *lines, self._unread = b"".join(chunks).split(b"\n")
        return lines

    def observe(self, lines: list[bytes], is_current: bool) -> list[Handled]:
        seen = []
        for line in lines:
            with suppress(msgspec.DecodeError):  # A line that a kill cut off.
                seen.append(msgspec.json.decode(line, type=Handled))
        return seen

    def close(self) -> None:
        os.close(self._source)

    def _open_source(self) -> tuple[int, int]:
        return os.open(self.log, os.O_RDONLY), self._null


class Guest(Member):
    """The user's consumer. It only prints bodies, so the drill writes its log."""

    queue: str
    run: str
    was_hit = False
    _turn = 0
    _last: Handled | None = None

    def _open_source(self) -> tuple[int, int]:
        source, stdout = os.pipe()
        os.set_blocking(source, False)
        return source, stdout

    def new_turn(self) -> None:
        self._turn += 1
        self.was_hit = False

    def block_output(self) -> None:
        """Fill the pipe, so that the worker is caught between taking a message and printing it."""
        filler = os.open(f"/proc/self/fd/{self._stdout}", os.O_WRONLY | os.O_NONBLOCK)
        for size in 4096, 1:
            with suppress(BlockingIOError):
                while True:
                    os.write(filler, b"\n" * size)
        os.close(filler)

    def observe(self, lines: list[bytes], is_current: bool) -> list[Handled]:
        seen, records = [], []
        for line in filter(None, lines):
            try:
                body = msgspec.json.decode(
                    line[line.index(b"{") : line.rindex(b"}") + 1], type=_Body
                )
            except ValueError:
                continue
            if body.run != self.run:
                continue
            now, last, late = time.time(), self._last, False
            if self.was_hit and not is_current:
                # The one message that it had in hand may finish after the failover.
                late = last is not None and body.seq == last.seq + 1
                if last and late:
                    now = last.finished
                else:
                    self.new_turn()
            handled = Handled(
                self.queue, self.name, f"{self.name}.{self._turn}", now, now, body.seq
            )
            self._last = None if late else handled
            records.append(self._record(handled))
            if not late:
                seen.append(handled)
        if records:
            with self.log.open("ab") as log:
                log.write(b"".join(map(json_line, records)))
        return seen

    def close(self) -> None:
        super().close()
        os.close(self._stdout)

    def _record(self, handled: Handled) -> Record:
        return Record(
            v=VERSION,
            outcome="done",
            redelivered=False,
            routing_key=self.queue,
            headers={},
            run=self.run,
            **msgspec.structs.asdict(handled),
        )
