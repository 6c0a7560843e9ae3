"""A small process that outlives its parent, in order to end what the parent started.

It reads one JSON line for each change: the process groups to watch, a folder to remove, and a
deadline. It kills the groups when its input closes, as it does even on `kill -9`, or when the
deadline passes, as it does when the parent is frozen.
"""

import json
import os
import select
import shutil
import signal
import sys
import time
from collections.abc import Collection
from contextlib import suppress


def kill_groups(groups: Collection[int]) -> None:
    """Kill these processes and the groups that they lead, with all their descendants."""
    for group in groups:
        with suppress(OSError):
            os.killpg(group, signal.SIGSTOP)
    import psutil  # Only now: the stop must not wait for it.

    children: dict[int, list[int]] = {}
    doomed = []
    for process in psutil.process_iter(["ppid"]):
        children.setdefault(process.info["ppid"], []).append(process.pid)
        with suppress(OSError):
            if process.pid in groups or os.getpgid(process.pid) in groups:
                doomed.append(process.pid)
    for pid in doomed:
        doomed += children.pop(pid, [])
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)
    for group in groups:
        with suppress(OSError):
            os.killpg(group, signal.SIGKILL)


def main() -> None:
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.SIG_IGN)
    groups: list[int] = []
    deadline: float | None = None
    folder, unread = None, b""
    while True:
        patience = None if deadline is None else max(0.0, deadline - time.monotonic())
        if not select.select([0], [], [], patience)[0]:
            kill_groups(groups)
            groups, deadline = [], None
        elif data := os.read(0, 65536):
            *lines, unread = (unread + data).split(b"\n")
            if lines:
                groups, folder, deadline = json.loads(lines[-1])
        else:
            break
    # The pipe closes just before the parent is gone. Were a group stopped in between, the kernel
    # would hang it up, and we could no longer find its descendants.
    for _ in range(100):
        if os.getppid() == int(sys.argv[1]):
            time.sleep(0.0002)
    if groups:
        kill_groups(groups)
    if folder:
        time.sleep(0.5)  # What was killed may still be writing its last file.
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
