"""What idle consumers cost the broker: its CPU time, and what quorum queues add to their logs."""

import ctypes
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from rig import background, queue, run, until

QUEUES, CONSUMERS_OF_A_QUEUE = 20, 2
WINDOW = 5
"""In seconds: one whole cycle of the broker's statistics."""
DAY = 24 * 3600


@dataclass
class Cost:
    percent_of_a_core: list[float]
    """In each window."""
    entries_a_day: float | None
    megabytes_a_day: float | None
    """Both for one queue."""


def idle_cost(kind, command_for, windows):
    with ExitStack() as stack:
        names = [stack.enter_context(queue(kind)) for _ in range(QUEUES)]
        for name in names * CONSUMERS_OF_A_QUEUE:
            stack.enter_context(background(*command_for(name)))
        clock, folder = broker_clock(), Path(_evaluate("ra_env:data_dir()"))
        before = _log_index(names[0]) if kind == "quorum" else None
        time.sleep(WINDOW)  # Until the broker has reported the new connections.
        written, shares = _log_bytes(folder), [_share_of_a_core(clock) for _ in range(windows)]
        written = _log_bytes(folder) - written
        if before is None:
            return Cost(shares, None, None)
        after = _log_index(names[0])
        entries = (after[0] - before[0]) / (after[1] - before[1])
        # The broker starts a new file when one is full, and deletes the old one.
        megabytes = written / 1e6 / QUEUES / (windows * WINDOW) * DAY if written >= 0 else None
        return Cost(shares, entries * DAY, megabytes)


def _share_of_a_core(clock):
    began, used = time.monotonic(), time.clock_gettime(clock)
    time.sleep(WINDOW)
    return 100 * (time.clock_gettime(clock) - used) / (time.monotonic() - began)


def broker_clock():
    """Of its CPU time. The times in /proc count in steps of 10 ms, which is too coarse."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(
        int(_evaluate("os:getpid()")), ctypes.byref(clock)
    ):
        raise OSError(error, "cannot read the broker's CPU time")
    return clock.value


def _log_bytes(folder):
    """All quorum queues of a node share one write-ahead log."""
    return sum(path.stat().st_size for path in until(lambda: list(folder.rglob("*.wal"))))


def _log_index(name):
    """The number of the queue's last Raft entry, and the time at which the broker read it."""
    index, milliseconds = (
        _evaluate(
            f'{{ok, Q}} = rabbit_amqqueue:lookup(rabbit_misc:r(<<"/">>, queue, <<"{name}">>)),'
            "{ok, {{Index, _}, _}, _} = ra:local_query(amqqueue:get_pid(Q), fun(_) -> ok end),"
            "[Index, erlang:system_time(millisecond)]"
        )
        .strip("[]")
        .split(",")
    )
    return int(index), int(milliseconds) / 1000


def _evaluate(erlang):
    return run("rabbitmqctl", "eval", f"{erlang}.").decode().strip().strip('"')
