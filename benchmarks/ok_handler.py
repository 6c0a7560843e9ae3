"""A stream handler that spends the given seconds on each message, and does nothing else.

ok_handler.py SECONDS [ANSWER]
"""

import sys
import time

work = float(sys.argv[1])
answer = (sys.argv[2] if sys.argv[2:] else "ok").encode() + b"\n"
for _ in sys.stdin.buffer:
    if work:
        time.sleep(work)
    sys.stdout.buffer.write(answer)
    sys.stdout.buffer.flush()
