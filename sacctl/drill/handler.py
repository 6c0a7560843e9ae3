"""The stream handler of a drill's workers, which gives its own account of every attempt.

    handler.py SECONDS_OF_WORK TRACE_FILE HOLD_FILE FIRST_KEYS_SLOWNESS

It notes the start, a sign of life every few milliseconds, and the end. So an attempt that is
killed, or that outlives its worker, is on record too. It stays on its message for as long as
HOLD_FILE exists.
"""

import json
import os
import signal
import sys
import time

PULSE = 0.01


def handle(record: dict[str, object], work: float, trace: int, hold: str) -> None:
    started = time.time()
    about = [record.get(field) for field in ("queue", "turn", "key", "seq", "redelivered")]

    def note(done: bool) -> None:
        os.write(trace, json.dumps([*about, started, time.time(), done]).encode() + b"\n")

    note(False)
    while (left := started + work - time.time()) > 0 or os.access(hold, os.F_OK):
        time.sleep(left if 0 < left < PULSE else PULSE)
        if not 0 < left < PULSE:
            note(False)
    note(True)


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    trace_file = os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND)
    for line in sys.stdin.buffer:
        record = json.loads(line)
        slowness = int(sys.argv[4]) if record.get("key", "").endswith("-1") else 1
        handle(record, float(sys.argv[1]) * slowness, trace_file, sys.argv[3])
        os.write(1, b"ok\n")
