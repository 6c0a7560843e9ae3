"""The stream handler of a drill's workers, which gives its own account of every attempt.

    handler.py SECONDS_OF_WORK TRACE_FILE HOLD_FILE FAIL_FILE FIRST_KEYS_SLOWNESS

It notes the start, a sign of life every few milliseconds, and the end. So an attempt that is
killed, or that outlives its worker, is on record too. It stays on its message for as long as
HOLD_FILE exists. The first handler to find FAIL_FILE renames it after its message, on which
every handler then fails until that file is gone.
"""

import json
import os
import signal
import sys
import time
from typing import Any

PULSE = 0.01


def must_fail(record: dict[str, Any], fail: str) -> bool:
    mark = f"{fail}.{record.get('key')}.{record.get('seq')}"
    try:
        os.rename(fail, mark)
    except FileNotFoundError:
        return os.access(mark, os.F_OK)
    return True


def handle(record: dict[str, Any], work: float, trace: int, hold: str, fails: bool) -> None:
    started = time.time()
    about = [record.get(field) for field in ("queue", "turn", "key", "seq", "redelivered")]
    returns = record["headers"].get("x-delivery-count", 0)

    def note(done: bool) -> None:
        line = json.dumps([*about, started, time.time(), done, fails, returns])
        os.write(trace, line.encode() + b"\n")

    note(False)
    while (left := started + work - time.time()) > 0 or os.access(hold, os.F_OK):
        time.sleep(left if 0 < left < PULSE else PULSE)
        if not 0 < left < PULSE:
            note(False)
    note(True)


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    work, trace_file, hold_file, fail_file, first_keys_slowness = sys.argv[1:]
    trace = os.open(trace_file, os.O_WRONLY | os.O_APPEND)
    for line in sys.stdin.buffer:
        record = json.loads(line)
        slowness = int(first_keys_slowness) if record.get("key", "").endswith("-1") else 1
        fails = must_fail(record, fail_file)
        handle(record, float(work) * slowness, trace, hold_file, fails)
        os.write(1, b"retry the drill makes it fail\n" if fails else b"ok\n")
