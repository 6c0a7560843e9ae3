"""The rows about batches, `--post` and `--warm`."""

import json
import random
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from rig import (
    PEER,
    background,
    free_port,
    new_file,
    output_rate,
    peak_megabytes,
    queue,
    run,
    until,
)

RECEIVER = sys.executable, Path(__file__).with_name("receivers.py")
SLOW_START = "--stream", "--", *RECEIVER, "sleep", 3


@contextmanager
def account_events(kind, count):
    """Of 500 accounts, one of which has a fifth of them."""
    chance, path = random.Random(1), new_file()
    accounts = (0 if chance.random() < 0.2 else chance.randint(1, 499) for _ in range(count))
    events = ({"account": account, "amount": chance.randint(-99, 99)} for account in accounts)
    path.write_text("".join(json.dumps(event) + "\n" for event in events))
    with queue(kind) as name:
        run("sacctl", "publish", name, "--lines", path)
        yield name


def stated_rate(text):
    return float(re.search(rb"^rate (.+)$", text, re.MULTILINE)[1])


def committing_rate(kind, ours, count=100_000):
    with account_events(kind, count) as name:
        handler = "--batch", 200, "--stream", "--", *RECEIVER, "store", count
        command = "sacctl", "consume", name, "--count", count, *handler
        command = command if ours else (*PEER, "commit_pika", name, count, 200)
        return stated_rate(subprocess.run([*map(str, command)], capture_output=True).stderr)


def hot_key_rate(kind, count, *batch):
    with account_events(kind, count) as name:
        options = "--count", count, "--parallel", 8, "--key", "account", "--log", "/dev/stdout"
        handler = "--stream", "--", *RECEIVER, "sleep"
        return output_rate(count, "sacctl", "consume", name, *options, *batch, *handler)


def batched_cat_rate(kind, count=60_000):
    with queue(kind, count) as name:
        options = "--count", count, "--batch", 100
        return output_rate(count, "sacctl", "consume", name, *options, "--", "cat")


def posting(kind, count, seconds, parallel, run_it=run, ours=True):
    """The rate that the service saw, and what `run_it` returned."""
    port = free_port()
    merged = "sh", "-c", 'exec "$@" 2>&1', "-"
    service = background(*merged, *RECEIVER, "serve", count, seconds, port, subscribed=False)
    with queue(kind, count, keys=1000) as name, service as (_, said):
        until(said.read_bytes)
        by_key = ["--parallel", parallel, "--key", "key"] if parallel else []
        options = "--count", count, *by_key, "--post", f"http://127.0.0.1:{port}/"
        peer = *PEER, "post_aiohttp", name, count, parallel, port
        result = run_it(*(("sacctl", "consume", name, *options) if ours else peer))
        return stated_rate(until(lambda: b"rate" in (text := said.read_bytes()) and text)), result


def posting_rate(*args, **options):
    return posting(*args, **options)[0]


def posting_memory():
    _, megabytes = posting("quorum", 30_000, 0, 32, peak_megabytes)
    print(f"\n`--post --parallel 32` takes {megabytes:.0f} MB, against a target of 100 MB.")
