"""The user's program, run once for each message or batch."""

import os
import select
from collections.abc import Callable

from sacctl.base.text import json_line
from sacctl.host.processes import describe_exit, memory_file
from sacctl.rabbit.messages import Delivery
from sacctl.worker.destinations.destination import VARIABLES, Work
from sacctl.worker.destinations.handler import Handler
from sacctl.worker.logic.events import Outcome

LONGEST_VARIABLE = 100_000
"""Linux cannot start a program with a variable over 128 KiB."""


class CommandHandler(Handler):
    shared_output = 1, 2
    _headers_file: int | None = None

    def begin(self, work: Work) -> None:
        attempt = work.attempt
        environment = self._environment | {
            b"SACCTL_QUEUE": attempt.origin.queue.encode(),
            b"SACCTL_ATTEMPT": b"%d" % attempt.number,
        }
        if self._options.batch:
            stdin = _whole_input(work.as_json(is_batch=True))
        else:
            environment |= self._variables(attempt.deliveries[0])
            stdin = _whole_input(attempt.deliveries[0].body)
        try:
            self._child = self._group.spawn(self._options.command, environment, {0: stdin})
        finally:
            os.close(stdin)
        self._child.on_exit = self._on_exit

    def poll(self) -> None:
        """There is nothing to poll: a command answers with its exit code, when it is reaped."""

    def finish(self, on_exit: Callable[[], None]) -> bool:
        return False

    def let_go(self) -> set[int]:
        self._remove_headers()
        return super().let_go()

    def _variables(self, delivery: Delivery) -> dict[bytes, bytes]:
        values = ((name, read(delivery)) for name, read in VARIABLES.items())
        variables = {name: _variable(str(value)) for name, value in values if value is not None}
        headers = json_line(delivery.headers)[:-1]
        if len(headers) <= LONGEST_VARIABLE:
            return variables | {b"SACCTL_HEADERS": headers}
        self._headers_file = memory_file(headers)
        path = b"/proc/%d/fd/%d" % (os.getpid(), self._headers_file)
        return variables | {b"SACCTL_HEADERS_FILE": path}

    def _on_exit(self, status: int) -> None:
        self._remove_headers()
        if status:
            outcome = Outcome.REJECTED if status in self._options.park_on_exit else Outcome.FAILED
            self.hooks.ended(outcome, describe_exit(status), True)
        else:
            self.hooks.ended(Outcome.DONE, "", False)

    def _remove_headers(self) -> None:
        if self._headers_file is not None:
            os.close(self._headers_file)
            self._headers_file = None


def _variable(text: str) -> bytes:
    return text.replace("\0", "\\x00").encode()


def _whole_input(body: bytes) -> int:
    """Return a stdin that already contains the whole body, so we never block or send half."""
    if len(body) > select.PIPE_BUF:
        return memory_file(body)
    reader, writer = os.pipe()
    os.write(writer, body)
    os.close(writer)
    return reader
