"""The rows about `--hold`."""

import json
import os
import random
import statistics
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from rig import api, background, free_port, new_file, queue, run, until

RECEIVER = sys.executable, Path(__file__).with_name("receivers.py")
HOLD = "--key", "account", "--hold"
POSTED, MOST_SECONDS = 40_000, 50
"""A healthy run takes about ten seconds, so that a stall of one second shows."""


@contextmanager
def events_of(kind, accounts, padding=0):
    """The account 0 is the one whose handler fails."""
    path = new_file()
    with path.open("w") as file:
        for account in accounts:
            print(json.dumps({"account": account, "padding": "x" * padding}), file=file)
    with queue(kind) as name:
        run("sacctl", "publish", name, "--lines", path)
        path.unlink()
        try:
            yield name
        finally:
            api("DELETE", f"queues/%2F/{name}.held")


@contextmanager
def worker(name, others, is_broken, *options):
    """Yields its process, and the file in which its handlers count the other accounts' events."""
    tally = new_file()
    tally.touch()
    handler = "--stream", "--", *RECEIVER, "tally", tally, int(is_broken)
    with background("sacctl", "consume", name, *HOLD, *options, *handler) as (process, _):
        until(lambda: tally.stat().st_size >= others)
        yield process, tally


def others_rate(kind, is_broken, count, *options):
    """Of 499 accounts, while the one with a fifth of the events fails or does not."""
    chance = random.Random(1)
    accounts = [0 if chance.random() < 0.2 else chance.randint(1, 499) for _ in range(count)]
    others = sum(map(bool, accounts))
    with events_of(kind, accounts) as name, worker(name, 1, is_broken, *options) as (_, tally):
        began, before = time.monotonic(), tally.stat().st_size
        until(lambda: tally.stat().st_size >= others)
        return (others - before) / (time.monotonic() - began)


def posted_rate(kind, trouble, troubled, count, is_troubled):
    """Of the other accounts, from the worker's first request to their last event.

    Of 500 accounts, the first `troubled` have `count` events, which are spread among the rest.
    In a row, they would slow the healthy run too. A run that stalls is cut off.
    """
    chance, port, handled = random.Random(1), free_port(), new_file()
    others = POSTED - count
    accounts = [chance.randrange(troubled) for _ in range(count)]
    accounts += [chance.randrange(troubled, 500) for _ in range(others)]
    chance.shuffle(accounts)
    handled.touch()
    service = "customers", handled, port, trouble if is_troubled else "healthy"
    options = *HOLD, "--parallel", 8, "--post", f"http://127.0.0.1:{port}/"
    with (
        events_of(kind, accounts) as name,
        background(*RECEIVER, *service, troubled),
        background("sacctl", "consume", name, *options),
    ):
        first = until(handled.read_bytes).splitlines(keepends=True)[0]
        began, whole = float(first), len(first) * (1 + others)
        until(lambda: handled.stat().st_size >= whole or time.time() > began + MOST_SECONDS)
        _, *times = map(float, handled.read_bytes().split())
    return len(times) / (times[-1] - began if len(times) >= others else MOST_SECONDS)


def takeover_seconds(kind, held=20_000):
    """From the kill to the successor's first event of a healthy account."""
    with events_of(kind, [0, 1] * held) as name, worker(name, held, True) as (first, _):
        until(lambda: (api("GET", f"queues/%2F/{name}.held").get("messages") or 0) >= held)
        with worker(name, 0, True) as (_, tally):
            time.sleep(2)
            began = time.monotonic()
            first.kill()
            run("sacctl", "publish", name, "--lines", "-", input=b'{"account": 1}')
            until(lambda: tally.stat().st_size)
            return time.monotonic() - began


def megabytes_on_disk(megabytes=200):
    """Of a quorum queue and its held one, after so much traffic has passed one failing key."""

    def size():
        segments = Path(os.environ["SACCTL_SANDBOX"]).glob("node-1/data/*/quorum/*/*/*.segment")
        return sum(each.stat().st_size for each in segments) / 1e6

    def write_out_the_log():
        run("rabbitmqctl", "eval", "ra_log_wal:force_roll_over(ra_log_wal).")
        time.sleep(5)

    write_out_the_log()
    before, count = size(), megabytes * 100
    with events_of("quorum", [0] + [1] * count, 10_000) as name, worker(name, count, True):
        write_out_the_log()
        return size() - before


def holding(repeats):
    classic, quorum = (
        statistics.median(takeover_seconds(kind) for _ in range(repeats))
        for kind in ("classic", "quorum")
    )
    print(f"\nWith 20,000 messages held, a successor is at work after {classic:.1f} s", end=" ")
    print(f"(classic) and {quorum:.1f} s (quorum), against a target of 3 s.")
    print(f"200 MB of traffic past a held key leave {megabytes_on_disk():.0f} MB on disk,", end=" ")
    print("against a target of 50 MB.")
