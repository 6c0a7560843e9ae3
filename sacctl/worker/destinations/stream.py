"""The user's program, kept running: it reads a record, and answers with a line."""

import asyncio
import os
import re
from collections.abc import Callable

from sacctl.core.text import json_line, shorten
from sacctl.core.working.events import Outcome
from sacctl.host.pipes import unread_bytes
from sacctl.host.processes import Child, describe_exit
from sacctl.worker.destinations.destination import Work
from sacctl.worker.destinations.handler import Handler

LONGEST_ANSWER = 64 * 1024
_REFUSAL = re.compile(rb"(retry|park)((?:[^\S\n][^\n]*)?)\n")
_REFUSALS = {
    b"retry": (Outcome.FAILED, "asked for a retry"),
    b"park": (Outcome.REJECTED, "asked for it to be parked"),
}


class StreamHandler(Handler):
    """Starts with its turn's first message, so that it never acts on state from an earlier turn."""

    shared_output = (2,)
    _stdin: int | None = None
    _stdout: int | None = None
    _unsent = memoryview(b"")
    _answer = b""
    _length = 0
    """Of the record that awaits its answer."""
    _has_answered = False

    def begin(self, work: Work) -> None:
        (record,) = work.records(None, None)
        record.attempt = work.attempt.number
        if self._child is None:
            self._start()
        self._unsent = memoryview(json_line(record))
        self._length = len(self._unsent)
        self._send()
        if self._unsent and self._stdin is not None:
            self._loop.add_writer(self._stdin, self._send_rest)

    def poll(self) -> None:
        if self._length and self._stdout is not None and unread_bytes(self._stdout):
            self._read()

    def finish(self, on_exit: Callable[[], None]) -> bool:
        if not self._child or self._child.status is not None:
            return False
        assert self._stdin is not None and self._stdout is not None
        self._child.on_exit = lambda _: on_exit()
        self._loop.remove_reader(self._stdout)
        os.close(self._stdin)
        self._stdin = None
        return True

    def let_go(self) -> set[int]:
        for pipe in self._stdin, self._stdout:
            if pipe is not None:
                self._loop.remove_reader(pipe)
                self._loop.remove_writer(pipe)
                os.close(pipe)
        self._stdin = self._stdout = None
        self._unsent, self._answer, self._length = memoryview(b""), b"", 0
        self._has_answered = False
        return super().let_go()

    def _start(self) -> None:
        self._loop = asyncio.get_running_loop()
        theirs = {}
        try:
            theirs[0], self._stdin = os.pipe()
            self._stdout, theirs[1] = os.pipe()
            self._child = self._group.spawn(self._options.command, self._environment, theirs)
        finally:
            for pipe in theirs.values():
                os.close(pipe)
        self._child.on_exit = self._on_exit
        os.set_blocking(self._stdin, False)
        os.set_blocking(self._stdout, False)
        self._loop.add_reader(self._stdout, self._read)

    def _send(self) -> None:
        assert self._stdin is not None
        try:
            self._unsent = self._unsent[os.write(self._stdin, self._unsent) :]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self._on_gone("closed its input")

    def _send_rest(self) -> None:
        self._send()
        if not self._unsent and self._stdin is not None:
            self._loop.remove_writer(self._stdin)

    def _read(self) -> None:
        assert self._stdout is not None and self._stdin is not None
        try:
            data = os.read(self._stdout, LONGEST_ANSWER)
        except BlockingIOError:
            return
        if not data:
            # Its exit code is the better reason, if it comes at once.
            self._loop.remove_reader(self._stdout)
            self._loop.call_later(0.2, self._on_silence, self._child)
            return
        answer = self._answer + data
        if b"\n" not in answer and len(answer) < LONGEST_ANSWER and self._length:
            self._answer = answer
            return
        was_asked, self._length = self._length, 0
        self._answer, self._has_answered = b"", True
        if self._unsent or unread_bytes(self._stdin):
            self._on_end(Outcome.FAILED, "answered before it had read the message", True)
        elif answer in (b"ok\n", b"ok\r\n") and was_asked:
            self._on_end(Outcome.DONE, "", False)
        elif found := _REFUSAL.fullmatch(answer):
            outcome, default = _REFUSALS[found[1]]
            self._on_end(
                outcome, shorten(found[2].decode(errors="replace").strip()) or default, False
            )
        else:
            # Not quoted, as a stray print may hold the body.
            reason = f"answered {len(answer)} bytes, which are not one line of ok, retry or park"
            self._on_end(Outcome.FAILED, reason, True)

    def _on_silence(self, child: Child | None) -> None:
        if child is self._child and self._stdin is not None:
            self._on_gone("closed its output")

    def _on_exit(self, status: int) -> None:
        child = self._child
        self.poll()  # It may have answered first.
        if child is self._child and self._stdin is not None:
            self._on_gone(f"ended before it answered ({describe_exit(status)})")

    def _on_gone(self, reason: str) -> None:
        assert self._stdin is not None
        untouched = unread_bytes(self._stdin) + len(self._unsent) == self._length
        self._on_end(
            Outcome.UNREAD if self._has_answered and untouched else Outcome.FAILED, reason, True
        )
