"""Long drills on each broker, queue type and cluster size: python soak.py [FOLDER]...

Each folder holds a rabbitmq-server. With none, the one that `sacctl sandbox` finds is used.
"""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from sacctl.drill.plan import ISOLATING_FAULTS, NODE_FAULTS, PROCESS_FAULTS

FAULTS = int(os.environ.get("FAULTS", 2000))
AT_ONCE = 4
SHAPES = [
    "--prefetch 100",
    "--parallel 4",
    "--prefetch 1 --latency 50ms",
    "--partitions 3 --prefetch 20",
    "--partitions 2 --parallel 4 --latency 20ms",
]
DRILLS_OF_A_SETTING = 2


def soak(seed, setting, share):
    folder, kind, nodes = setting
    shape = SHAPES[seed % len(SHAPES)]
    rounds = -(-FAULTS // share)
    options = {"type": kind, "seed": seed, "rounds": rounds, "heartbeat": 2, "work": 0.01}
    drill = ["sacctl", "drill", "--json", *(f"--{key}={value}" for key, value in options.items())]
    drill += shape.split()
    # A node takes long to come back, so its faults come less often.
    faults = [*PROCESS_FAULTS * 5, *NODE_FAULTS[: 2 if nodes > 1 else 1]]
    faults += ISOLATING_FAULTS if nodes > 1 and kind == "quorum" else ()
    drill += [f"--fault={fault}" for fault in faults]
    path = os.pathsep.join(filter(None, [folder, os.environ["PATH"]]))
    done = subprocess.run(
        ["sacctl", "sandbox", "--nodes", str(nodes), "--broker-config", "/dev/stdin", "--", *drill],
        input="net_ticktime = 8\n",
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
    version = re.search(r"RabbitMQ (\S+) is up", done.stderr)[1]
    figures = [sum(each["hit"] for each in report["rounds"])]
    figures += [report[key] for key in ("messages", "lost", "reordered", "overlaps", "repeated")]
    print_row([version, kind, nodes, f"`{shape}`"], figures, report["verdict"])
    return figures, report["verdict"]


def print_row(labels, figures, verdict):
    cells = [*map(str, labels), *(f"{figure:,}" for figure in figures), verdict]
    print(f"| {' | '.join(cells)} |", flush=True)


def main(folders):
    kinds = ("classic", "quorum") * DRILLS_OF_A_SETTING
    settings = [(f, kind, n) for n, f, kind in product((3, 1), folders, kinds)]
    headings = (
        "RabbitMQ,Type,Nodes,Options,Faults,Messages,Lost,Reordered,Overlaps,Repeated,Verdict"
    )
    print(f"| {headings.replace(',', ' | ')} |\n{'|---' * 11}|", flush=True)
    with ThreadPoolExecutor(AT_ONCE) as pool:
        results = list(pool.map(lambda job: soak(*job, len(settings)), enumerate(settings)))
    passed = all(result and result[1] == "ok" for result in results)
    totals = map(sum, zip(*(result[0] for result in results if result), strict=True))
    print_row(["**All**", "", "", ""], totals, "ok" if passed else "failed")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or [""]))
