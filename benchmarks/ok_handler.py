"""A stream handler that spends the given seconds on each message, and does nothing else."""

import sys
import time

work = float(sys.argv[1])
for _ in sys.stdin.buffer:
    if work:
        time.sleep(work)
    sys.stdout.buffer.write(b"ok\n")
    sys.stdout.buffer.flush()
