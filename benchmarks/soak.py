"""Long drills on each broker, queue type and cluster size: python soak.py [FOLDER]...

Each folder holds a rabbitmq-server. With none, the one that `sacctl sandbox` finds is used.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from sacctl.drill.plan import ISOLATING_FAULTS, NODE_FAULTS, PEEK, PROCESS_FAULTS
from sacctl.drill.sandbox.nodes import find_rabbitmq
from sacctl.rabbit.queues import parse_version

FAULTS = int(os.environ.get("FAULTS", 3000))
AT_ONCE = 8
SHAPES = [
    "--prefetch 1 --latency 50ms",
    "--partitions 2 --post --batch 10",
    "--prefetch 100",
    "--hold",
    "--hold --partitions 2 --post --parallel 4",
    "--partitions 3 --prefetch 20",
    "--batch 20 --warm",
    "--hold --batch 10 --parallel 4",
    "--partitions 2 --parallel 4 --latency 20ms",
    "--batch 10 --parallel 4",
    "--post --parallel 4",
    "--hold --prefetch 20 --latency 20ms",
    "--parallel 4",
]
"""A soak of one broker gets only as far as the eighth."""
CONSUMER_TIMEOUT = 2
"""In seconds."""
# rabbitmq.conf cannot say how often a broker before 4.3 looks for timeouts.
CHECK_OFTEN = "rpc:multicall(application, set_env, [rabbit, channel_tick_interval, 500])."

Setting = namedtuple("Setting", "seed shape is_applications folder kind nodes")


def version_in(folder):
    program = Path(folder or find_rabbitmq(), "rabbitmqctl")
    with tempfile.TemporaryDirectory() as home:  # Erlang writes a cookie there.
        said = subprocess.check_output([program, "version"], env=os.environ | {"HOME": home})
    return said.split()[-1].decode()


def as_an_application_has_it(version, kind, shape):
    """Options and broker config for a queue's defaults, and a failure that outlasts its timeout."""
    options = f" --fail-for {CONSUMER_TIMEOUT + 1}s"
    if "--partitions" not in shape:
        options += " --app-defaults"
    if version < (3, 12):
        return options, f"consumer_timeout = {1000 * CONSUMER_TIMEOUT}\n"
    if kind == "quorum" or version < (4, 3):
        options += f" --consumer-timeout {CONSUMER_TIMEOUT}s"
    return options, ""


def share_of_faults(setting):
    """A drill with slower rounds gets fewer, so that all take about as long."""
    # Without batches, most of a round with held keys goes on working off what was held.
    resumes_slowly = "--hold" in setting.shape and "--batch" not in setting.shape
    slowness = (2 if setting.is_applications else 1) * (1.5 if setting.nodes > 1 else 1)
    return 1 / (slowness * (3 if resumes_slowly else 1))


def soak(setting, rounds):
    seed, shape, is_applications, folder, kind, nodes = setting
    version = version_in(folder)
    # With --fail-for, every fault meets a blocked queue. Without it, faults meet flowing messages.
    conditions, config = "", ""
    if is_applications:
        conditions, config = as_an_application_has_it(parse_version(version), kind, shape)
    shape += conditions
    options = {"type": kind, "seed": seed, "rounds": rounds, "heartbeat": 2, "work": 0.01}
    drill = ["sacctl", "drill", "--json", *(f"--{key}={value}" for key, value in options.items())]
    drill += shape.split()
    # A node takes long to come back, so its faults come less often.
    faults = [*(*PROCESS_FAULTS, PEEK) * 5, *NODE_FAULTS[: 2 if nodes > 1 else 1]]
    faults += ISOLATING_FAULTS if nodes > 1 and kind == "quorum" else ()
    drill += [f"--fault={fault}" for fault in faults]
    path = os.pathsep.join(filter(None, [folder, os.environ["PATH"]]))
    drill = ["sh", "-c", 'rabbitmqctl eval "$0" >&2 && exec "$@"', CHECK_OFTEN, *drill]
    done = subprocess.run(
        ["sacctl", "sandbox", "--nodes", str(nodes), "--broker-config", "/dev/stdin", "--", *drill],
        input=f"net_ticktime = 8\n{config}",
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        print(done.stderr[-1000:], file=sys.stderr)
    if not done.stdout:
        return None
    report = json.loads(done.stdout)
    if done.returncode:
        print(report["first_violation"] or report["reason"], file=sys.stderr)
    figures = [sum(each["hit"] for each in report["rounds"]), report["peeks_run"]]
    figures += [report[key] for key in ("messages", "lost", "reordered", "overlaps", "repeated")]
    print_row([version, kind, nodes, f"`{shape}`"], figures, report["verdict"])
    return figures, report["verdict"]


def print_row(labels, figures, verdict):
    cells = [*map(str, labels), *(f"{figure:,}" for figure in figures), verdict]
    print(f"| {' | '.join(cells)} |", flush=True)


def main(folders):
    grid = product((True, False), folders, ("classic", "quorum"), (3, 1))
    settings = [Setting(seed, SHAPES[seed % len(SHAPES)], *each) for seed, each in enumerate(grid)]
    shares = list(map(share_of_faults, settings))
    rounds = [math.ceil(FAULTS * share / sum(shares)) for share in shares]
    headings = (
        "RabbitMQ,Type,Nodes,Options,Faults,Peeks,Messages,Lost,Reordered,Overlaps,Repeated,Verdict"
    )
    print(f"| {headings.replace(',', ' | ')} |\n{'|---' * 12}|", flush=True)
    with ThreadPoolExecutor(AT_ONCE) as pool:
        results = list(pool.map(soak, settings, rounds))
    passed = all(result and result[1] == "ok" for result in results)
    totals = map(sum, zip(*(result[0] for result in results if result), strict=True))
    print_row(["**All**", "", "", ""], totals, "ok" if passed else "failed")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or [""]))
