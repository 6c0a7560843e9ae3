"""The user's program, kept running: it reads a record or a batch, and answers with a line."""

import asyncio
import os
import re
from collections.abc import Callable
from typing import NamedTuple

from sacctl.base.durations import format_duration
from sacctl.base.text import counted, shorten, warning
from sacctl.host.output import unread_bytes
from sacctl.host.processes import Child, describe_exit
from sacctl.worker.destinations.destination import Work
from sacctl.worker.destinations.handler import Handler
from sacctl.worker.logic.events import Outcome

LONGEST_ANSWER = 64 * 1024
READY = b"ready\n", b"ready\r\n"
_REFUSAL = re.compile(rb"(retry|park)((?:[^\S\n][^\n]*)?)\n")
_REFUSALS = {
    b"retry": (Outcome.FAILED, "asked for a retry"),
    b"park": (Outcome.REJECTED, "asked for it to be parked"),
}
_SOME = re.compile(rb"ok ([0-9]{1,9})\r?\n")
_TO_STDERR = "send its logs to stderr"
START_PATIENCE = 60.0
SLOW = 5.0
"""A new handler that is silent for this long gets a warning that suggests a cause."""
START_POLL = 0.02


class HandlerAnswer(NamedTuple):
    outcome: Outcome
    reason: str = ""
    is_garbled: bool = False
    """The handler has to restart, or its next line could pass for another message's answer."""
    done: int | None = None
    """How many messages of a batch are done, if not all."""


_OK = HandlerAnswer(Outcome.DONE)


def read_answer(line: bytes, batch_size: int | None, is_early: bool) -> HandlerAnswer:
    """`is_early` means that the handler answered before it had read the whole message."""
    some = _SOME.fullmatch(line) if batch_size else None
    is_ok, refusal = line in (b"ok\n", b"ok\r\n"), _REFUSAL.fullmatch(line)
    if line.startswith(READY):
        return _garbled("the handler printed `ready`, which is only for --warm, and only once")
    if not (is_ok or some or refusal):
        # Not quoted, as a stray print may hold the body.
        return _garbled(
            f"the handler printed {counted(len(line), 'byte')} to stdout that are not an answer. "
            f"Only one line of ok, retry or park may go there; {_TO_STDERR}"
        )
    if is_early:
        return _garbled("the handler answered before it had read the message")
    if refusal:
        outcome, default = _REFUSALS[refusal[1]]
        reason = shorten(refusal[2].decode(errors="replace").strip())
        return HandlerAnswer(outcome, reason or default)
    if not some or (done := int(some[1])) == batch_size:
        return _OK
    if done > (batch_size or 0):
        return _garbled(f"the handler answered `ok {done}` to a batch of {batch_size}")
    if not done:
        return HandlerAnswer(Outcome.FAILED, "answered `ok 0`")
    return HandlerAnswer(Outcome.DONE, done=done)


def _garbled(reason: str) -> HandlerAnswer:
    return HandlerAnswer(Outcome.FAILED, reason, is_garbled=True)


class StreamHandler(Handler):
    """A stream handler serves one turn, so that it never acts on state from an earlier one."""

    shared_output = (2,)
    _stdin: int | None = None
    _stdout: int | None = None
    _timer: asyncio.TimerHandle | None = None
    _unsent = memoryview(b"")
    _answer = b""
    _length = 0
    """The length of the input line that awaits its answer, or 0 if there is none."""
    _batch_size: int | None = None
    _has_answered = _has_hinted = False

    def start(self) -> None:
        """Start the program. Raises OSError if that is not possible."""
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
        self.is_starting = True
        self._after(START_POLL, self._watch_start, self._loop.time(), False)

    def begin(self, work: Work) -> None:
        is_batch = self._options.batch is not None
        if self._child is None:
            self.start()
        self._unsent = memoryview(work.as_json(is_batch))
        self._length = len(self._unsent)
        self._batch_size = len(work.attempt.deliveries) if is_batch else None
        if not (self.is_starting or self._has_answered):  # A warm handler's first message.
            self._after(SLOW, self._hint_at_flushing)
        if not self._awaits_ready:
            self._send_line()

    def poll(self) -> None:
        if self._length and self._stdout is not None and unread_bytes(self._stdout):
            self._read()

    def finish(self, on_exit: Callable[[], None]) -> bool:
        if not self._child or self._child.status is not None:
            return False
        assert self._stdin is not None and self._stdout is not None
        self._cancel_timer()
        self._child.on_exit = lambda _: on_exit()
        self._loop.remove_reader(self._stdout)
        os.close(self._stdin)
        self._stdin = None
        return True

    def let_go(self) -> set[int]:
        self._cancel_timer()
        for pipe in self._stdin, self._stdout:
            if pipe is not None:
                self._loop.remove_reader(pipe)
                self._loop.remove_writer(pipe)
                os.close(pipe)
        self._stdin = self._stdout = None
        self._unsent, self._answer, self._length = memoryview(b""), b"", 0
        self._has_answered = self.is_starting = False
        return super().let_go()

    # Startup, which ends when the handler prints `ready` (with --warm) or begins to read

    @property
    def _awaits_ready(self) -> bool:
        return self.is_starting and self._options.warm

    @property
    def _is_untouched(self) -> bool:
        """Whether the handler has read none of the current input line."""
        assert self._stdin is not None
        return unread_bytes(self._stdin) + len(self._unsent) == self._length

    def _watch_start(self, began: float, has_warned: bool) -> None:
        seconds, is_warm = self._loop.time() - began, self._options.warm
        if not (is_warm or self._is_untouched):
            self._note_started()
            return
        lack = "printed and flushed the line `ready`" if is_warm else "read its first message"
        problem = f"the handler has not {lack}, {format_duration(seconds)} after its start"
        if seconds > max(START_PATIENCE, self._options.timeout or 0):
            self.hooks.ended(Outcome.NOT_STARTED, problem, True)
            return
        if seconds > SLOW and not has_warned:
            self.hooks.say(warning(problem))
        self._after(START_POLL, self._watch_start, began, seconds > SLOW)

    def _note_started(self) -> None:
        self.is_starting = False
        self._after(SLOW, self._hint_at_flushing)
        self.hooks.started()

    def _hint_at_flushing(self) -> None:
        if self._length and not (self._has_answered or self._has_hinted):
            self._has_hinted = True
            hint = (
                f"the handler has not answered its first message after {SLOW:g} s. If it "
                "is done, its answer is stuck in its own buffer: flush stdout after each "
                "answer, and end the answer with a line break."
            )
            self.hooks.say(warning(hint))

    def _after(self, seconds: float, callback: Callable[..., None], *args: object) -> None:
        self._cancel_timer()
        self._timer = self._loop.call_later(seconds, callback, *args)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    # The handler's pipes

    def _send_line(self) -> None:
        self._send()
        if self._unsent and self._stdin is not None:
            self._loop.add_writer(self._stdin, self._send_rest)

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
            # The handler's exit code makes the better reason, so wait a moment for it.
            self._loop.remove_reader(self._stdout)
            self._loop.call_later(0.2, self._on_silence, self._child)
            return
        line = self._answer + data
        if b"\n" not in line and len(line) < LONGEST_ANSWER and (self._length or self.is_starting):
            self._answer = line
            return
        self._answer = b""
        self._on_first_line(line) if self._awaits_ready else self._on_answer(line)

    def _on_first_line(self, line: bytes) -> None:
        if line not in READY:
            size = counted(len(line), "byte")
            problem = f"with --warm, the handler has to print only `ready` first, and not {size}"
            self.hooks.ended(Outcome.NOT_STARTED, f"{problem}; {_TO_STDERR}", True)
            return
        self._note_started()
        if self._length:
            self._send_line()

    def _on_answer(self, line: bytes) -> None:
        assert self._stdin is not None
        is_early = not self._length or bool(self._unsent or unread_bytes(self._stdin))
        never_read = not self._has_answered and self._is_untouched
        answer = read_answer(line, self._batch_size, is_early)
        self._length, self._has_answered, self.is_starting = 0, True, False
        self._cancel_timer()
        outcome = Outcome.NOT_STARTED if never_read else answer.outcome
        self.hooks.ended(outcome, answer.reason, answer.is_garbled, answer.done)

    def _on_silence(self, child: Child | None) -> None:
        if child is self._child and self._stdin is not None:
            self._on_gone("closed its output")

    def _on_exit(self, status: int) -> None:
        child = self._child
        self.poll()  # The handler may have answered before it exited.
        if child is self._child and self._stdin is not None:
            when = "before it answered" if self._length else "with no message in hand"
            self._on_gone(f"ended {when} ({describe_exit(status)})")

    def _on_gone(self, reason: str) -> None:
        outcome = Outcome.FAILED
        if self._is_untouched:
            outcome = Outcome.UNREAD if self._has_answered else Outcome.NOT_STARTED
        self.hooks.ended(outcome, reason, True)
