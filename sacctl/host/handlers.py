"""The user's program, run once per message or kept running as a stream."""

import asyncio
import os
import select
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO

from sacctl.core.durations import format_duration
from sacctl.core.messages import SEQ, Delivery
from sacctl.core.records import Recorder
from sacctl.core.text import json_line, shorten
from sacctl.host.pipes import unread_bytes
from sacctl.host.processes import Child, Processes, ProcessGroup, describe_exit

Done = Callable[[str | None], None]
"""Takes None for success, or the reason for a failure."""

LONGEST_VARIABLE = 100_000
"""Linux cannot start a program with a variable over 128 KiB."""
LONGEST_ANSWER = 64 * 1024
EXIT_PATIENCE = 5.0


class Handler(ABC):
    """Serves one turn, one message at a time."""

    def __init__(
        self,
        processes: Processes,
        command: Sequence[str],
        recorder: Recorder,
        timeout: float | None,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._group = ProcessGroup(processes)
        self._command = command
        self._recorder = recorder
        self._timeout = timeout
        self._timer: asyncio.TimerHandle | None = None
        self._done: Done | None = None
        self._child: Child | None = None
        self._environment = {
            name: value
            for name, value in os.environb.items()
            if name not in (b"SACCTL_SEQ", b"SACCTL_HEADERS", b"SACCTL_HEADERS_FILE")
        }
        self._environment[b"SACCTL_QUEUE"] = recorder.queue.encode()
        self._environment[b"SACCTL_CONSUMER"] = recorder.consumer.encode()

    def run(self, delivery: Delivery, attempt: int, started: float, done: Done) -> None:
        self._done = done
        if self._timeout is not None:
            reason = f"timed out after {format_duration(self._timeout)}"
            self._timer = self._loop.call_later(self._timeout, self._fail, reason)
        self._try(self._begin, delivery, attempt, started)

    def _try(self, begin: Callable[..., None], *args: object) -> None:
        try:
            begin(*args)
        except OSError as error:
            self._fail(f"cannot be started: {error.strerror}")

    def halt(self) -> None:
        """Kill the handler and its children. The message in hand gets no outcome."""
        self._forget()
        self._kill()

    def _kill(self) -> None:
        if self._child:
            self._child.on_exit = None
            self._child = None
        self._group.kill()

    @abstractmethod
    async def finish(self) -> None:
        """Let an idle handler end by itself, at the end of the turn."""

    @abstractmethod
    def _begin(self, delivery: Delivery, attempt: int, started: float) -> None: ...

    def _forget(self) -> Done | None:
        done, self._done = self._done, None
        if self._timer:
            self._timer.cancel()
            self._timer = None
        return done

    def _report(self, failure: str | None) -> None:
        if done := self._forget():
            done(failure)

    def _fail(self, reason: str) -> None:
        """What a failed attempt started must not run beside the next attempt."""
        done = self._forget()
        self.halt()
        if done:
            done(reason)


class CommandHandler(Handler):
    _headers_file: IO[bytes] | None = None

    def _begin(self, delivery: Delivery, attempt: int, started: float) -> None:
        environment = self._environment | {
            b"SACCTL_ATTEMPT": b"%d" % attempt,
            b"SACCTL_REDELIVERED": b"%d" % delivery.redelivered,
            b"SACCTL_MESSAGE_ID": _variable(delivery.properties.get("message_id", "")),
            b"SACCTL_ROUTING_KEY": _variable(delivery.routing_key),
        }
        if delivery.is_test:
            environment[b"SACCTL_SEQ"] = b"%d" % delivery.headers[SEQ]
        headers = json_line(delivery.headers)[:-1]
        if len(headers) <= LONGEST_VARIABLE:
            environment[b"SACCTL_HEADERS"] = headers
        else:
            self._headers_file = _filled(tempfile.NamedTemporaryFile(), headers)  # noqa: SIM115
            environment[b"SACCTL_HEADERS_FILE"] = os.fsencode(self._headers_file.name)
        stdin = _whole_input(delivery.body)
        try:
            self._child = self._group.spawn(self._command, environment, {0: stdin})
        finally:
            os.close(stdin)
        self._child.on_exit = self._on_exit

    def _on_exit(self, status: int) -> None:
        if status:
            self._fail(describe_exit(status))
        else:
            self._report(None)

    def _forget(self) -> Done | None:
        if self._headers_file:
            self._headers_file.close()
            self._headers_file = None
        return super()._forget()

    async def finish(self) -> None:
        """Nothing runs between messages."""


class StreamHandler(Handler):
    """Starts with its turn's first message, so that it never acts on state from an earlier turn."""

    _stdin: int | None = None
    _stdout: int | None = None
    _unsent = memoryview(b"")
    _answer = b""
    _line = b""
    _has_answered = False

    def _begin(self, delivery: Delivery, attempt: int, started: float) -> None:
        record = self._recorder.record(delivery, started, None, None)
        record.attempt = attempt
        self._line = json_line(record)
        self._offer()

    def _offer(self) -> None:
        if self._child is None:
            self._start()
        self._unsent = memoryview(self._line)
        self._send()
        if self._unsent and self._stdin is not None:
            self._loop.add_writer(self._stdin, self._send_rest)

    def _start(self) -> None:
        (stdin, self._stdin), (self._stdout, stdout) = os.pipe(), os.pipe()
        try:
            self._child = self._group.spawn(self._command, self._environment, {0: stdin, 1: stdout})
        finally:
            os.close(stdin)
            os.close(stdout)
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
        if b"\n" not in answer and len(answer) < LONGEST_ANSWER and self._done:
            self._answer = answer
            return
        self._answer, self._has_answered = b"", True
        if self._unsent or unread_bytes(self._stdin):
            self._fail("answered before it had read the message")
        elif answer in (b"ok\n", b"ok\r\n") and self._done:
            self._report(None)
        elif answer.split(None, 1)[:1] == [b"retry"] and answer.find(b"\n") == len(answer) - 1:
            self._report(
                shorten(answer[5:].decode(errors="replace").strip()) or "asked for a retry"
            )
        else:
            said = shorten(answer.decode(errors="replace").strip(), 60)
            self._fail(f"answered '{said}', which is not one line of ok or retry")

    def _on_silence(self, child: Child | None) -> None:
        if child is self._child and self._stdin is not None:
            self._on_gone("closed its output")

    def _on_exit(self, status: int) -> None:
        assert self._stdout is not None
        child, waiting = self._child, self._done
        if waiting and unread_bytes(self._stdout):
            self._read()  # It may have answered first.
        if child is self._child:
            self._on_gone(f"ended before it answered ({describe_exit(status)})")

    def _on_gone(self, reason: str) -> None:
        """One that went between two messages has not failed the second."""
        assert self._stdin is not None
        untouched = unread_bytes(self._stdin) + len(self._unsent) == len(self._line)
        if not (self._done and self._has_answered and untouched):
            self._fail(reason)
            return
        self._kill()
        self._try(self._offer)

    def _kill(self) -> None:
        super()._kill()
        self._has_answered = False
        for pipe in self._stdin, self._stdout:
            if pipe is not None:
                self._loop.remove_reader(pipe)
                self._loop.remove_writer(pipe)
                os.close(pipe)
        self._stdin = self._stdout = None
        self._unsent, self._answer = memoryview(b""), b""

    async def finish(self) -> None:
        if self._child and self._stdin is not None and self._stdout is not None:
            self._child.on_exit = None
            self._loop.remove_reader(self._stdout)
            os.close(self._stdin)
            self._stdin = None
            with suppress(TimeoutError):
                await asyncio.wait_for(self._child.wait(), EXIT_PATIENCE)


def _variable(text: str) -> bytes:
    return text.replace("\0", "\\x00").encode()


def _filled(file: IO[bytes], content: bytes) -> IO[bytes]:
    file.write(content)
    file.seek(0)
    return file


def _whole_input(body: bytes) -> int:
    """The body, complete before the handler starts: it cannot block us, or see half of it."""
    if len(body) > select.PIPE_BUF:
        with _filled(tempfile.TemporaryFile(), body) as file:
            return os.dup(file.fileno())
    reader, writer = os.pipe()
    os.write(writer, body)
    os.close(writer)
    return reader
