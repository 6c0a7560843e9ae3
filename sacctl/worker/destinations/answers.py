"""What a stream handler's line means."""

import re
from typing import NamedTuple

from sacctl.base.text import counted, shorten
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


class Answer(NamedTuple):
    outcome: Outcome
    reason: str = ""
    is_garbled: bool = False
    """The handler has to restart, or its next line could pass for another message's answer."""
    done: int | None = None
    """How many messages of a batch are done, if not all."""


_OK = Answer(Outcome.DONE)


def read_answer(line: bytes, batch_size: int | None, is_early: bool) -> Answer:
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
        return Answer(outcome, shorten(refusal[2].decode(errors="replace").strip()) or default)
    if not some or (done := int(some[1])) == batch_size:
        return _OK
    if done > (batch_size or 0):
        return _garbled(f"the handler answered `ok {done}` to a batch of {batch_size}")
    return Answer(Outcome.DONE, done=done) if done else Answer(Outcome.FAILED, "answered `ok 0`")


def not_ready(line: bytes) -> str:
    size = counted(len(line), "byte")
    return f"with --warm, the handler has to print only `ready` first, and not {size}; {_TO_STDERR}"


def _garbled(reason: str) -> Answer:
    return Answer(Outcome.FAILED, reason, is_garbled=True)
