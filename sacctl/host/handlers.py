"""The user's program, run once per message or kept running as a stream."""

import asyncio
import os
import re
import select
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import IO

from sacctl.core.messages import SEQ
from sacctl.core.text import json_line, shorten
from sacctl.core.working.events import Outcome
from sacctl.core.working.handling import Handling
from sacctl.host.guardian import MARK
from sacctl.host.pipes import unread_bytes
from sacctl.host.processes import Child, ProcessGroup, describe_exit

OnEnd = Callable[[Outcome, str, bool], None]
"""Takes the outcome, its reason, and whether the handler's processes have to be killed."""

LONGEST_VARIABLE = 100_000
"""Linux cannot start a program with a variable over 128 KiB."""
LONGEST_ANSWER = 64 * 1024
_PROPERTY_VARIABLES = {
    name: b"SACCTL_" + name.upper().encode()
    for name in (
        *("content_type", "content_encoding", "correlation_id", "reply_to", "type", "app_id"),
        *("user_id", "timestamp", "expiration", "priority", "delivery_mode"),
    )
}
_NEVER_INHERITED = {
    *(b"SACCTL_SEQ", b"SACCTL_HEADERS", b"SACCTL_HEADERS_FILE", MARK.encode()),
    *_PROPERTY_VARIABLES.values(),
}
_REFUSAL = re.compile(rb"(retry|park)((?:[^\S\n][^\n]*)?)\n")
_REFUSALS = {
    b"retry": (Outcome.FAILED, "asked for a retry"),
    b"park": (Outcome.REJECTED, "asked for it to be parked"),
}


class Handler(ABC):
    """Serves one message at a time."""

    rejecting_codes: tuple[int, ...] = ()
    """The exit codes by which a command calls its message bad."""

    def __init__(
        self, group: ProcessGroup, command: Sequence[str], queue: str, consumer: str, on_end: OnEnd
    ) -> None:
        self._group = group
        self._command = command
        self._on_end = on_end
        self._child: Child | None = None
        self._environment = {
            name: value for name, value in os.environb.items() if name not in _NEVER_INHERITED
        }
        self._environment[b"SACCTL_QUEUE"] = queue.encode()
        self._environment[b"SACCTL_CONSUMER"] = consumer.encode()

    @abstractmethod
    def begin(self, handling: Handling) -> None:
        """Raises OSError if this machine cannot start it."""

    @abstractmethod
    def poll(self) -> None:
        """Take an answer that is there, without waiting for the loop."""

    @abstractmethod
    def finish(self, on_exit: Callable[[], None]) -> bool:
        """Ask an idle handler to end by itself. False if nothing is running."""

    def let_go(self) -> set[int]:
        """Hear no more of its processes, and return their pids for killing."""
        if self._child:
            self._child.on_exit = None
            self._child = None
        return self._group.let_go()


class CommandHandler(Handler):
    _headers_file: IO[bytes] | None = None

    def begin(self, handling: Handling) -> None:
        delivery = handling.delivery
        environment = self._environment | {
            b"SACCTL_QUEUE": handling.turn.queue.encode(),
            b"SACCTL_ATTEMPT": b"%d" % handling.attempt,
            b"SACCTL_REDELIVERED": b"%d" % delivery.redelivered,
            b"SACCTL_MESSAGE_ID": _variable(delivery.properties.get("message_id", "")),
            b"SACCTL_ROUTING_KEY": _variable(delivery.routing_key),
        }
        for name, value in delivery.properties.items():
            if name in _PROPERTY_VARIABLES:
                environment[_PROPERTY_VARIABLES[name]] = _variable(str(value))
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

    def poll(self) -> None:
        """Its answer is its exit code, which comes with reaping."""

    def finish(self, on_exit: Callable[[], None]) -> bool:
        return False

    def let_go(self) -> set[int]:
        self._remove_headers()
        return super().let_go()

    def _on_exit(self, status: int) -> None:
        self._remove_headers()
        if status:
            outcome = Outcome.REJECTED if status in self.rejecting_codes else Outcome.FAILED
            self._on_end(outcome, describe_exit(status), True)
        else:
            self._on_end(Outcome.DONE, "", False)

    def _remove_headers(self) -> None:
        if self._headers_file:
            self._headers_file.close()
            self._headers_file = None


class StreamHandler(Handler):
    """Starts with its turn's first message, so that it never acts on state from an earlier turn."""

    _stdin: int | None = None
    _stdout: int | None = None
    _unsent = memoryview(b"")
    _answer = b""
    _length = 0
    """Of the record that awaits its answer."""
    _has_answered = False

    def begin(self, handling: Handling) -> None:
        (record,) = handling.records(handling.started, None, None)
        record.attempt = handling.attempt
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
            self._child = self._group.spawn(self._command, self._environment, theirs)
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
