import signal
import sys
from itertools import pairwise

import pytest

from tests.integration.harness import ROOT, eventually, lines_of

OK_AFTER = "--stream", "--", sys.executable, "-ISP", ROOT / "benchmarks/ok_handler.py"
# By prefetch. With 1, a worker on a busy machine falls ever further behind 200 a second.
RATES = {1: 50, 100: 200}


def restart_the_active(lab, times, number, prefetch, *handler):
    args = "--prefetch", prefetch, *handler
    line = [lab.worker(f"w{index}", *args) for index in range(2)]
    lab.load("q", "--rate", RATES[prefetch])
    for index in range(times):
        active = line.pop(0).handles(RATES[prefetch] // 6)
        active.signal(number)
        active.ends(0 if number != signal.SIGKILL else -number)
        line.append(lab.worker(f"w{index + 2}", *args))
    line[0].handles()


@pytest.mark.parametrize("prefetch", [1, 100])
def test_ten_polite_restarts_repeat_nothing(lab, kind, prefetch):
    lab.declare(kind)
    restart_the_active(lab, 10, signal.SIGTERM, prefetch)
    assert len(lab.verify_load("--strict")["failovers"]) == 10


@pytest.mark.parametrize("prefetch", [1, 100])
def test_ten_kills_lose_and_reorder_nothing(lab, kind, prefetch):
    lab.declare(kind)
    restart_the_active(lab, 10, signal.SIGKILL, prefetch, *OK_AFTER, 0.2 / RATES[prefetch])
    assert len(lab.verify_load()["failovers"]) == 10


def test_leaving_at_full_speed_loses_no_ack(lab, kind):
    lab.declare(kind)
    lab.run("publish", "q", "--count", 12_000)
    for index in range(6):
        lab.worker(f"w{index}", "--prefetch", 1000, "--count", 2000, *OK_AFTER, 0).ends()
    assert lab.verify("--strict")["messages"] == 12_000


def test_a_rolling_restart_by_the_handlers_own_account(lab, kind):
    lab.declare(kind)
    seen = lab.folder / "seen"
    handler = "--prefetch", 10, "--", "sh", "-c", f"sleep 0.01; echo $SACCTL_SEQ >> {seen}"
    workers = [lab.worker(f"old{index}", *handler) for index in range(3)]
    lab.load("q", "--rate", 100)
    for index, worker in enumerate(workers):
        worker.handles(10).stop()
        lab.worker(f"new{index}", *handler)
    total = lab.verify_load("--strict")["messages"]
    assert lines_of(seen) == [str(seq) for seq in range(1, total + 1)]


def test_a_broker_restart_loses_nothing_and_everyone_returns(lab, kind):
    lab.declare(kind)
    seen = lab.folder / "seen"
    handler = "--prefetch", 5, "--", "sh", "-c", f"echo $SACCTL_SEQ >> {seen}; sleep 0.02"
    workers = [lab.worker(name, *handler) for name in "abc"]
    lab.run("publish", "q", "--count", 400)
    workers[0].handles(5)
    watcher = lab.start("status", "q", "--watch", "--json")
    eventually(lambda: lines_of(watcher.out))
    lab.run("node", "stop")
    watcher.said("still watching")
    changes = len(lines_of(watcher.out))
    late = lab.worker("late", "--retry-connect", *handler, wait=False).begins_to_reconnect()
    lab.run("node", "start")
    lab.run("wait", "q", "--standbys", 3, "--drained")
    assert lab.verify()["messages"] == 400
    numbers = list(map(int, lines_of(seen)))
    assert all(after <= before + 1 for before, after in pairwise(numbers)) and numbers[-1] == 400
    eventually(lambda: any('"state":"active"' in line for line in lines_of(watcher.out)[changes:]))
    watcher.stop()
    late.stop()


def test_verify_fails_competing_consumers_and_a_missing_line(lab):
    with lab.channel() as channel:
        channel.queue_declare("q", durable=True)
    blind = lab.user(read="^q$")
    for name in "ab":
        lab.worker(name, "--assume-sac", env=blind)
    lab.run("publish", "q", "--count", 40, "--rate", 50)
    eventually(lambda: sum(len(worker.records) for worker in lab.workers) == 40)
    assert lab.verify(code=1)["overlaps"] > 0

    lab.declare(queue="sac")
    lab.run("publish", "sac", "--count", 9)
    worker = lab.worker("c", "--count", 9, queue="sac")
    worker.ends()
    lines = lines_of(worker.log)
    worker.log.write_text("\n".join(lines[:4] + lines[5:]))
    assert f"{worker.log}:5: message 5 is never" in lab.run("verify", worker.log, code=1).stdout
