"""The stream handler of a drill's workers. It spends the given seconds on each message."""

import sys
import time

if __name__ == "__main__":
    work = float(sys.argv[1])
    for _ in sys.stdin.buffer:
        if work:
            time.sleep(work)
        sys.stdout.buffer.write(b"ok\n")
        sys.stdout.buffer.flush()
