"""Polite operations at one time, on a quorum queue whose failing head has been returned."""

import random
import signal
from itertools import combinations_with_replacement, count

import pytest

from tests.integration.harness import eventually, lines_of, sh

BLOCKED = sh("echo $SACCTL_SEQ >> tried; [ -e mended ] && echo $SACCTL_SEQ >> seen")


def assert_in_order(lab, total):
    assert set(lines_of(lab.folder / "tried")) == {"1"}
    (lab.folder / "mended").touch()
    eventually(lambda: len(lines_of(lab.folder / "seen")) == total)
    assert list(map(int, lines_of(lab.folder / "seen"))) == list(range(1, total + 1))


def tries_again(lab):
    before = len(lines_of(lab.folder / "tried"))
    eventually(lambda: len(lines_of(lab.folder / "tried")) > before)


@pytest.mark.parametrize("prefetch", [1, 3])
def test_any_two_of_peek_handover_and_a_signal_keep_the_order(lab, prefetch):
    lab.declare("quorum")
    lab.run("publish", "q", "--count", 9)
    names, chance = count(), random.Random(prefetch)

    def start_worker():
        return lab.worker(f"w{next(names)}", "--prefetch", prefetch, *BLOCKED)

    def begin(operation):
        if operation != "signal":
            # The pause is the subject: it spreads the two over each other's steps.
            script = f"sleep {chance.uniform(0, 0.5):.2f}; exec sacctl {operation} q --yes"
            return lab.start("-c", script, program="sh")
        latest = max(workers, key=lambda w: max([e["time"] for e in w.events("active")], default=0))
        workers.remove(latest)
        workers.append(start_worker())
        latest.signal(signal.SIGTERM)
        return latest

    start_worker().wait_for("failed").stop()
    workers = [start_worker(), start_worker()]
    for pair in combinations_with_replacement(["peek", "handover", "signal"], 2):
        for process in [begin(operation) for operation in pair]:
            assert process.popen.wait(90) in (0, 1, 5), process.err.read_text()
        tries_again(lab)
    assert_in_order(lab, 9)


@pytest.mark.parametrize("operation", ["signal", "handover"])
def test_a_standby_does_not_get_between_a_worker_and_the_rest_of_the_returns(lab, operation):
    lab.declare("quorum")
    lab.run("publish", "q", "--count", 20)
    first, second = (lab.worker(name, "--prefetch", 2, *BLOCKED) for name in "ab")
    # Another consumer gets the role while both are away, takes more, and crashes.
    theirs = lab.plain("theirs", prefetch=10, reply=None)
    for worker in first, second:
        lab.disconnect(worker.name)
        worker.wait_for("joined", times=2)
    eventually(lambda: len(theirs.bodies) == 10)
    theirs.kill()
    tries_again(lab)
    first.stop() if operation == "signal" else lab.run("handover", "q", "--yes")
    second.wait_for("joined", prefetch=10)
    tries_again(lab)
    assert_in_order(lab, 20)


def test_a_prefetch_that_was_taken_from_another_consumer_comes_down_when_that_has_gone(lab):
    lab.declare("quorum")
    theirs = lab.plain("theirs", prefetch=250)
    workers = [lab.worker(name, "--", "true").wait_for("joined", prefetch=250) for name in "ab"]
    theirs.kill()
    for worker in workers:
        worker.wait_for("joined", prefetch=1)
    lab.worker("c", "--", "true").wait_for("joined", prefetch=1)
    lab.run("publish", "q", "--count", 3)
    eventually(lambda: len(workers[0].records) == 3)


@pytest.mark.rabbitmq(since="4.0")
def test_a_worker_that_was_preempted_starts_a_fresh_stream_handler(lab):
    lab.declare("quorum")
    script = "while read -r _; do echo $$ >> pids; echo ok; done"
    worker = lab.worker("a", "--stream", *sh(script))
    lab.send(b"1")
    eventually(lambda: worker.records)
    theirs = lab.plain("theirs", priority=5, reply=lambda body: "ack" if body == b"2" else None)
    lab.send(b"2", b"3")
    eventually(lambda: len(theirs.bodies) == 2)
    theirs.kill()
    eventually(lambda: len(worker.records) == 2)
    assert len(set(lines_of(lab.folder / "pids"))) == 2


def test_a_peek_follows_a_line_that_has_changed_while_it_asked(lab):
    lab.declare("quorum")
    lab.run("publish", "q", "--count", 3)
    first = lab.worker("a", *BLOCKED).wait_for("failed")
    lab.worker("b", *BLOCKED)
    relay = lab.relay()

    def change_the_line(data):
        if b"sacctl-look" in data:  # Its subscription, which it makes once it has its plan.
            first.stop()
            lab.worker("c", *BLOCKED)

    relay.on_request = change_the_line
    (head,) = lab.json("peek", "q", "--yes", env={"SACCTL_URL": relay.url})["messages"]
    assert head["seq"] == 1
    assert_in_order(lab, 3)
