"""A small process that outlives its parent, in order to end what the parent started.

It kills those processes when its stdin closes, which happens even on `kill -9`, or when the last
deadline sent on stdin passes, which happens when the parent is frozen. Their pids are in a shared
file that it reads only at that point, so starting a handler never has to wake it.

    guardian.py PARENT_PID SECRET FOLDER_TO_REMOVE
"""

import os
import select
import signal
import sys
import time
from array import array
from collections.abc import Collection, Iterator
from contextlib import suppress

PIDS_DESCRIPTOR = 3
MARK = "SACCTL_GUARDED"
"""This variable names a process's group, and still does after a daemon has left the group."""


def suspend_groups(groups: Collection[int]) -> None:
    for group in groups:
        with suppress(OSError):
            os.killpg(group, signal.SIGSTOP)


def kill_groups(groups: Collection[int], secret: str) -> None:
    """Kill these processes and the groups that they lead, with all that they started."""
    suspend_groups(groups)
    processes = list(_processes())
    doomed = {pid for pid, _, group, _ in processes if pid in groups or group in groups}
    oldest = min((born for pid, _, _, born in processes if pid in groups), default=0)
    marks = {f"{MARK}={secret}:{group}".encode() for group in groups}
    children: dict[int, list[int]] = {}
    for pid, parent, _, born in processes:
        children.setdefault(parent, []).append(pid)
        if born >= oldest and pid not in doomed and not marks.isdisjoint(_environment(pid)):
            doomed.add(pid)
    family = list(doomed)
    for pid in family:
        family += children.pop(pid, [])
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)
    for group in groups:
        with suppress(OSError):
            os.killpg(group, signal.SIGKILL)


def _processes() -> Iterator[tuple[int, int, int, int]]:
    """Yield (pid, parent, group, start). psutil is ten times slower, and would delay handovers."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb", buffering=0) as stat:
            fields = stat.read(1024).rpartition(b")")[2].split(None, 20)
            yield int(pid), int(fields[1]), int(fields[2]), int(fields[19])


def _environment(pid: int) -> list[bytes]:
    with suppress(OSError), open(f"/proc/{pid}/environ", "rb", buffering=0) as environment:
        return environment.readall().split(b"\0")
    return []


def write_pids(file: int, pids: Collection[int]) -> None:
    os.pwrite(file, array("i", [len(pids), *pids]), 0)


def _kill_all(secret: str) -> None:
    count, *pids = array("i", os.pread(PIDS_DESCRIPTOR, 1 << 20, 0))
    if count:
        kill_groups(set(pids[:count]), secret)


def main() -> None:
    parent, secret, folder = int(sys.argv[1]), sys.argv[2], sys.argv[3]
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.SIG_IGN)
    deadline: float | None = None
    while True:
        now = time.clock_gettime(time.CLOCK_BOOTTIME)
        patience = None if deadline is None else max(0.0, deadline - now)
        if not select.select([0], [], [], patience)[0]:
            _kill_all(secret)
            deadline = None
        elif data := os.read(0, 65536):
            deadline = array("d", data)[-1]
        else:
            break
    # The pipe closes just before the parent is gone. If we stopped a group in between, the kernel
    # would send it SIGHUP, and we could no longer find its descendants.
    for _ in range(100):
        if os.getppid() == parent:
            time.sleep(0.0002)
    _kill_all(secret)
    if folder:
        import shutil

        time.sleep(0.5)  # What was killed may still be writing its last file.
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
