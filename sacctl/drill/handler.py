"""The stream handler of a drill's workers, which writes its own trace of every attempt.

    handler.py SCRIPT_AS_JSON [ready]

It notes the start, a sign of life every few milliseconds, and the end. So an attempt that is
killed, or that outlives its worker, is on record too. A batch is one transaction: its messages
begin together, end together, and share each line of the trace.
"""

import json
import os
import random
import signal
import sys
import time
from typing import Any, NamedTuple

PULSE = 0.01
FAILED_BATCHES = PARTIAL_BATCHES = 0.2
"""The shares of batches that fail as a whole, and that are answered with `ok K`."""
SLOWER = 0.4
"""How much longer each message of a slow key takes, so that it falls well behind the others."""

Batch = list[dict[str, Any]]


class Script(NamedTuple):
    seed: int
    work: float
    """Seconds for a message or a batch."""
    first_keys_slowness: int
    """The factor by which the first key takes longer."""
    trace_file: str
    long_file: str
    """An attempt goes on for as long as this file exists."""
    fail_file: str
    """A handler that finds this file renames it for its message, which fails while that exists."""
    bad_folder: str | None = None
    """A file in it that is named after a key is a `fail_file` for that key alone.

    While `KEY.throttled` exists, that failure is an HTTP 429. `KEY.slow` makes the key slow.
    """


class Handling:
    """One attempt. Its trace has only the messages that it will handle, or the one that fails."""

    def __init__(self, script: Script, trace: int, records: Batch, may_do_part: bool) -> None:
        self.started, self._script, self._trace = time.time(), script, trace
        is_slow = any((each.get("key") or "").endswith("-1") for each in records)
        self._due = self.started + script.work * (script.first_keys_slowness if is_slow else 1)
        bad = next((each for each in records if _is_bad(each, script.bad_folder)), None)
        culprit = bad or next(
            (each for each in records if _must_fail(each, script.fail_file)), None
        )
        self.trouble = None
        if bad:
            self.trouble = "throttled" if _is(bad, "throttled", script.bad_folder) else "failing"
        elif _is(records[0], "slow", script.bad_folder):
            self.trouble, self._due = "slow", self._due + SLOWER
        self.records, self._fails_by_chance = [culprit] if culprit else records, False
        if len(self.records) > 1:
            first = records[0]
            chance = random.Random(
                f"{script.seed} {first.get('key')} {first['seq']} {len(records)}"
            )
            if (luck := chance.random()) < FAILED_BATCHES:
                self.records, self._fails_by_chance = [first], True
            elif may_do_part and luck < FAILED_BATCHES + PARTIAL_BATCHES:
                self.records = records[: chance.randrange(1, len(records))]
        self.fails = bool(culprit) or self._fails_by_chance
        self.is_partial = not self.fails and len(self.records) < len(records)

    def next_pause(self) -> float | None:
        """How long to sleep before the next sign of life, or None once the work is over."""
        if (left := self._due - time.time()) > 0:
            return min(left, PULSE)
        return PULSE if os.access(self._script.long_file, os.F_OK) else None

    def note(self, now: float, done: bool) -> None:
        rows = [
            [
                *(each.get(field) for field in ("queue", "turn", "key", "seq", "redelivered")),
                *(self.started, now, done, self.fails),
                each["headers"].get("x-delivery-count", 0),
                *(self._fails_by_chance, self.is_partial, self.trouble, each.get("held", False)),
            ]
            for each in self.records
        ]
        os.write(self._trace, json.dumps(rows).encode() + b"\n")


def _must_fail(record: dict[str, Any], fail: str) -> bool:
    return _is_marked(fail, f"{fail}.{record.get('key')}.{record.get('seq')}")


def _is_bad(record: dict[str, Any], folder: str | None) -> bool:
    request = f"{folder}/{record.get('key')}"
    return folder is not None and _is_marked(request, f"{request}.{record.get('seq')}")


def _is(record: dict[str, Any], trouble: str, folder: str | None) -> bool:
    return folder is not None and os.access(f"{folder}/{record.get('key')}.{trouble}", os.F_OK)


def _is_marked(request: str, mark: str) -> bool:
    """Claim a pending request to fail, or find an earlier claim. The rename is atomic."""
    try:
        os.rename(request, mark)
    except FileNotFoundError:
        return os.access(mark, os.F_OK)
    return True


def answer(script: Script, trace: int, line: bytes) -> bytes:
    given = json.loads(line)
    handling = Handling(script, trace, given if isinstance(given, list) else [given], True)
    while (pause := handling.next_pause()) is not None:
        handling.note(time.time(), False)
        time.sleep(pause)
    handling.note(time.time(), True)
    if handling.fails:
        return b"retry the drill makes it fail\n"
    return b"ok %d\n" % len(handling.records) if handling.is_partial else b"ok\n"


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    script = Script(*json.loads(sys.argv[1]))
    trace = os.open(script.trace_file, os.O_WRONLY | os.O_APPEND)
    if "ready" in sys.argv[2:]:
        os.write(1, b"ready\n")
    for line in sys.stdin.buffer:
        os.write(1, answer(script, trace, line))
