"""A small process that outlives its parent, in order to end what the parent started.

It kills them when its input closes, as that does even on `kill -9`, or when the last deadline that
it read there passes, as that does when the parent is frozen. Their pids are in a shared file, which
it reads only then, so that starting a handler never has to wake it.

    guardian.py PARENT_PID FOLDER_TO_REMOVE
"""

import os
import select
import shutil
import signal
import sys
import time
from array import array
from collections.abc import Collection
from contextlib import suppress

PIDS_DESCRIPTOR = 3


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


def write_pids(file: int, pids: Collection[int]) -> None:
    os.pwrite(file, array("i", [len(pids), *pids]), 0)


def _kill_all() -> None:
    count, *pids = array("i", os.pread(PIDS_DESCRIPTOR, 1 << 20, 0))
    if count:
        kill_groups(pids[:count])


def main() -> None:
    parent, folder = int(sys.argv[1]), sys.argv[2]
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.SIG_IGN)
    deadline: float | None = None
    while True:
        patience = None if deadline is None else max(0.0, deadline - time.monotonic())
        if not select.select([0], [], [], patience)[0]:
            _kill_all()
            deadline = None
        elif data := os.read(0, 65536):
            deadline = array("d", data)[-1]
        else:
            break
    # The pipe closes just before the parent is gone. Were a group stopped in between, the kernel
    # would hang it up, and we could no longer find its descendants.
    for _ in range(100):
        if os.getppid() == parent:
            time.sleep(0.0002)
    _kill_all()
    if folder:
        time.sleep(0.5)  # What was killed may still be writing its last file.
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
