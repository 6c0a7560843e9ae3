"""The stream handler of a drill's workers. It spends the given seconds on each message."""

import signal
import sys
import time

if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    work = float(sys.argv[1])
    for _ in sys.stdin.buffer:
        if work:
            time.sleep(work)
        sys.stdout.buffer.write(b"ok\n")
        sys.stdout.buffer.flush()
