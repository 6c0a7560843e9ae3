"""What an engineer on call waits for, as whole processes on quorum queues."""

import statistics
import subprocess
import time
from contextlib import ExitStack, contextmanager

from rig import PEER, api, background, drawn_after, queue, run, timed

LISTED = 11
"""After this long, the statistics show a new consumer."""
STUCK = 75
HANDOVERS = 10


@contextmanager
def served(names, by, acks=True):
    """Two consumers on each of these queues. Yields a function that starts one more."""
    with ExitStack() as stack:

        def start():
            if by == "workers":
                for name in names:
                    stack.enter_context(background("sacctl", "consume", name, "--", "true"))
            else:
                stack.enter_context(background(*PEER, "application", ",".join(names), int(acks)))

        start()
        start()
        time.sleep(LISTED)
        yield start


def against_peer(title, target, repeats, *words, code=0):
    def ours():
        began = time.monotonic()
        done = subprocess.run(["sacctl", *words], capture_output=True, stdin=subprocess.DEVNULL)
        assert done.returncode == code, done
        return time.monotonic() - began

    compare(title, target, repeats, ours)


def on_a_terminal(title, repeats, name):
    """Until the last line is drawn."""
    compare(title, 2, repeats, lambda: drawn_after(b"The roles are", "sacctl", "status", name))


def compare(title, target, repeats, ours):
    pairs = [(ours(), timed("rabbitmqctl", "list_consumers")) for _ in range(repeats)]
    own, peer = (statistics.median(each) for each in zip(*pairs, strict=True))
    print(
        f"| {title} | {1000 * own:,.0f} ms | {1000 * peer:,.0f} ms | {peer / own:.2f} | {target} |",
        flush=True,
    )


def handovers(title, name, start, *options):
    """The pause between two grows, so that they meet the API's timers at each phase."""
    seconds = []
    for number in range(HANDOVERS):
        seconds.append(timed("sacctl", "handover", name, "--yes", *options))
        if options:
            start()
        time.sleep(LISTED + 5 * number / HANDOVERS)
    figures = f"{statistics.median(seconds):.1f} s in the median, {max(seconds):.1f} s at most"
    print(f"| {title} | {figures} | | | 6 s and 11 s |", flush=True)


def on_call(repeats):
    print(f"\nOn {len(api('GET', 'nodes'))} node(s), against `rabbitmqctl list_consumers`:\n")
    print("| Work | sacctl | Peer | Ratio | Target |\n|---|---|---|---|---|")
    for by, force in ("applications", ["--force"]), ("workers", []):
        with queue("quorum") as name, served([name], by) as start:
            for verb, *flags in ["status"], ["status", "--json"], ["status", "--active"], ["wait"]:
                against_peer(f"`{' '.join([verb, *flags])}`, {by}", 2, repeats, verb, name, *flags)
            on_a_terminal(f"`status` on a terminal, {by}", repeats, name)
            refusal = "handover", name, "--yes", "--from", "nobody"
            against_peer(f"A refused `handover`, {by}", 1, repeats, *refusal, code=1)
            dry_run = "handover", name, "--dry-run", *force
            against_peer(f"`handover --dry-run`, {by}", 1, repeats, *dry_run)
            handovers(f"`handover` of idle {by}", name, start, *force)
        with ExitStack() as stack:
            names = [stack.enter_context(queue("quorum")) for _ in range(50)]
            stack.enter_context(served(names, by))
            against_peer(f"A list of 50 queues, {by}", 1, repeats, "status")
    with queue("quorum") as name, served([name], "applications", acks=False) as start:
        run("sacctl", "publish", name, "--count", 20, "--yes")
        time.sleep(STUCK)
        assert b"critical stuck" in run("sacctl", "status", name)
        against_peer("`status` of a consumer that has long been stuck", 1, repeats, "status", name)
        dry_run = "handover", name, "--dry-run", "--force"
        against_peer("`handover --dry-run` of that consumer", 1, repeats, *dry_run)
        handovers("`handover` of hung applications", name, start, "--force")
