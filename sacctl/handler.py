"""Make a stream handler of a Python function.

    from sacctl.handler import run

    def handle(message):
        print(message.json())

    run(handle)

Start it with `sacctl consume QUEUE --stream -- python FILE`. This file needs only the standard
library, so a copy of it works where sacctl is not installed.
"""

import base64
import inspect
import json
import os
import re
import sys
import traceback
import zlib
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import cache
from typing import Any

__all__ = ["Message", "Park", "run", "run_batches"]

_LARGEST_UNPACKED = 128 * 1024 * 1024
_LONGEST_REASON = 200
_GZIP_START = b"\x1f\x8b"
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_PIECE = 4096
"""zlib copies whatever it is given beyond a part's end, so it gets a body in pieces."""
_NO_PADDING = re.compile(b"[^\0]")
_PIPES_TAKEN = "SACCTL_PIPES_TAKEN"
"""Tells a handler's children, if they import this module too, that their stdout is their own."""


class Park(Exception):
    """Raise it for a message that no retry can help. Its text is logged as the reason."""


@dataclass(slots=True)
class Message:
    """One message. A test can make its own: `Message(b'{"id": 7}', attempt=2)`."""

    body: bytes
    """Exactly as it was published."""
    _: KW_ONLY
    headers: dict[str, Any] = field(default_factory=dict)
    properties: dict[str, Any] = field(default_factory=dict)
    """The AMQP properties that are set, such as `message_id`."""
    routing_key: str = ""
    exchange: str = ""
    queue: str = ""
    attempt: int = 1
    redelivered: bool = False

    def json(self) -> Any:
        """Parse the body as JSON, unpacking gzip or deflate. Raises ValueError if that fails."""
        try:
            return _parsed(self.body)
        except ValueError:
            encoding = str(self.properties.get("content_encoding")).lower()
            if not (self.body.startswith(_GZIP_START) or "deflate" in encoding):
                raise
        return _parsed(_unpacked(self.body))


def run(function: Callable[[Message], Awaitable[None] | None]) -> None:
    """Call `function` with each message, in order, until the worker leaves.

    The message is acked if it returns None, parked if it raises Park, and otherwise retried.
    """
    with _Caller(function) as caller:

        def answer(messages: list[Message]) -> str:
            for done, message in enumerate(messages):
                if refusal := caller.refusal_of(message):
                    return f"ok {done}" if done else refusal
            return "ok"

        _serve(answer)


def run_batches(function: Callable[[list[Message]], Awaitable[None] | None]) -> None:
    """Call `function` with each batch, which has one message unless the worker has --batch.

    All of it is acked if it returns None. If it raises, all of it comes again, in smaller batches.
    """
    with _Caller(function) as caller:
        _serve(lambda messages: caller.refusal_of(messages) or "ok")


class _Caller(ExitStack):
    """Calls the user's function, and says what came of it."""

    def __init__(self, function: Callable[[Any], object]) -> None:
        super().__init__()
        if not callable(function):
            sys.exit("sacctl.handler: give it the function itself, as in run(handle).")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            sys.exit("sacctl.handler: a call does not run a generator. Take out its `yield`.")
        self._function, self._last_traceback = function, ""
        self._runner: Any = None

    def refusal_of(self, argument: object) -> str | None:
        """Call the function. Return the `park` or `retry` answer, or None if it succeeded."""
        try:
            result = self._function(argument)
            if result is not None and inspect.isawaitable(result):
                result = self._wait_for(result)
        except Park as park:
            return f"park {park}"
        except Exception as error:
            return f"retry {self._report(error)}"
        if result is not None:  # It may be a count, a list of failures, or work yet to be done.
            return f"retry the function returned {type(result).__name__}; return None, or raise"
        self._last_traceback = ""
        return None

    def _wait_for(self, awaitable: Awaitable[object]) -> object:
        async def result() -> object:
            return await awaitable

        if self._runner is None:  # One loop serves all calls, as connections belong to a loop.
            import asyncio

            self._runner = self.enter_context(asyncio.Runner())
        return self._runner.run(result())

    def _report(self, error: Exception) -> str:
        """Print the traceback. Return a reason without the error's text, which may quote a body."""
        text = "".join(traceback.format_exception(error))
        if text != self._last_traceback:  # An outage would otherwise fill the log.
            print(text, end="", file=sys.stderr, flush=True)
        self._last_traceback = text
        return f"the function raised {type(error).__name__}"


def _serve(answer: Callable[[list[Message]], str]) -> None:
    if _is_a_command():  # Without --stream, exit code 0 would ack even a failed message.
        sys.exit("sacctl.handler: this is a stream handler. Give `sacctl consume` --stream.")
    source, sink = _take_pipes()
    with open(source, "rb", closefd=False) as lines:
        if os.environ.get("SACCTL_WARM") == "1":
            _say(sink, "ready")
        for line in lines:
            _say(sink, answer(_messages_in(line)))


def _say(sink: int, answer: str) -> None:
    line = " ".join(answer.split())[:_LONGEST_REASON] + "\n"
    try:
        os.write(sink, line.encode(errors="backslashreplace"))
    except BrokenPipeError:
        sys.exit("sacctl.handler: the worker has gone.")


def _messages_in(line: bytes) -> list[Message]:
    try:
        given = json.loads(line)
        return [_message(record) for record in (given if isinstance(given, list) else [given])]
    except (ValueError, LookupError, TypeError, AttributeError):
        sys.exit(
            "sacctl.handler: a line of stdin is not a whole record with a body. "
            "Start this program with `sacctl consume QUEUE --stream -- COMMAND`."
        )


def _message(record: dict[str, Any]) -> Message:
    text = record.get("body")
    return Message(
        base64.b64decode(record["body_base64"]) if text is None else text.encode(),
        headers=record.get("headers") or {},
        properties=record.get("properties") or {},
        routing_key=record.get("routing_key", ""),
        exchange=record.get("exchange", ""),
        queue=record.get("queue", ""),
        attempt=record.get("attempt", 1),
        redelivered=record.get("redelivered", False),
    )


def _parsed(body: bytes) -> Any:
    try:
        return json.loads(body)
    except RecursionError:
        raise ValueError("the body's JSON is nested too deeply") from None


def _unpacked(body: bytes) -> bytes:
    # Publishers differ in whether "deflate" has zlib's header, and gzip may have several parts.
    for window in _GZIP_OR_ZLIB, -zlib.MAX_WBITS:
        plain, position, unpacker = bytearray(), 0, zlib.decompressobj(window)
        with suppress(zlib.error):
            while piece := body[position : position + _PIECE]:
                plain += unpacker.decompress(piece, _LARGEST_UNPACKED + 1 - len(plain))
                if len(plain) > _LARGEST_UNPACKED:
                    raise ValueError(f"the body unpacks to more than {_LARGEST_UNPACKED >> 20} MB")
                position += len(piece) - len(unpacker.unused_data)
                if unpacker.eof:
                    if not (following := _NO_PADDING.search(body, position)):
                        return bytes(plain)
                    position, unpacker = following.start(), zlib.decompressobj(window)
    raise ValueError("the body is compressed, and cannot be unpacked")


def _is_a_command() -> bool:
    """Whether the worker runs us once per attempt. Only then does it set this variable."""
    return "SACCTL_ATTEMPT" in os.environ


@cache
def _take_pipes() -> tuple[int, int]:
    """Move stdin and stdout to descriptors that C code does not know and children do not get."""
    pipes = os.dup(0), os.dup(1)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    os.environ[_PIPES_TAKEN] = "1"
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(line_buffering=True)  # This also flushes earlier prints, now to stderr.
    return pipes


# Under a worker, take the pipes now and not in `run`, as later imports may print to stdout.
if "SACCTL_QUEUE" in os.environ and not _is_a_command() and _PIPES_TAKEN not in os.environ:
    _take_pipes()
