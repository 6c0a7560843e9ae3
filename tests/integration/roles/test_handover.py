import json
import os
import subprocess
from contextlib import suppress
from itertools import cycle

import pika
import pytest

from tests.integration.harness import SACCTL, eventually


def test_twenty_handovers_under_load(lab, kind):
    lab.declare(kind)
    for name in "abc":
        lab.worker(name, "--prefetch", 20)
    lab.load("q", "--rate", 200)
    lab.workers[0].handles()
    for turn in range(1, 21):
        lab.run("handover", "q", "--yes")
        successor = lab.workers[turn % 3]
        assert lab.run("status", "q", "--active").stdout == f"{successor.name}\n"
        successor.handles()
    assert len(lab.verify_load("--strict")["failovers"]) == 20


@pytest.mark.quick
def test_to_lets_nobody_else_handle_a_message(lab, kind):
    lab.declare(kind)
    first, second, third, last = (lab.worker(name) for name in "abcd")
    lab.load()
    first.handles()
    lab.run("handover", "q", "--to", "d", "--yes")
    last.handles()
    assert "active already" in lab.run("handover", "q", "--to", "d", "--yes").stdout
    assert second.records == third.records == []
    assert len(lab.verify_load("--strict")["failovers"]) == 1


def test_on_an_idle_queue_it_still_confirms(lab, kind):
    lab.declare(kind)
    lab.worker("a")
    second = lab.worker("b")
    assert "b is active" in lab.run("handover", "q", "--yes").stdout
    lab.send(b"probe")
    eventually(lambda: second.records)


def test_refusals_and_a_dry_run_change_nothing(lab, kind):
    lab.declare(kind)
    lab.worker("a")
    lab.load()
    tag = lab.status()["active"]["tag"]
    assert "no live standby" in lab.run("handover", "q", "--yes", code=1).stderr
    lab.plain("theirs")
    lab.worker("b")
    assert "may be ahead" in lab.run("handover", "q", "--to", "b", "--yes", code=1).stderr
    assert "named 'z'" in lab.run("handover", "q", "--to", "z", "--yes", code=1).stderr
    assert "--yes" in lab.run("handover", "q", code=2).stderr
    assert "dry run" in lab.run("handover", "q", "--dry-run").stdout
    assert lab.status()["active"]["tag"] == tag


def test_asks_first_on_a_terminal(lab):
    lab.declare()
    for name in "ab":
        lab.worker(name)
    for answer, code, active in (b"n\n", 1, "a"), (b"y\n", 0, "b"):
        keyboard, terminal = os.openpty()
        os.write(keyboard, answer)
        done = subprocess.run(
            [SACCTL, "handover", "q"], env=lab.env, stdin=terminal, capture_output=True
        )
        assert done.returncode == code and b"Go on?" in done.stderr
        assert lab.status()["active"]["name"] == active


def test_force_closes_one_connection_and_says_what_goes_with_it(lab, kind):
    lab.declare(kind)
    lab.declare(queue="other")
    with suppress(pika.exceptions.AMQPError), lab.channel() as channel:
        for queue in "q", "other":
            channel.basic_consume(queue, lambda *_: None, consumer_tag=f"theirs on {queue}")
        lab.worker("ours")
        assert "--force" in lab.run("handover", "q", "--yes", code=1).stderr
        shown = lab.run("handover", "q", "--yes", "--force").stdout
    assert "'theirs on other' on the queue 'other'" in shown and "may still finish" in shown
    assert lab.status()["active"]["name"] == "ours"


def test_looks_again_after_the_question(lab):
    lab.declare()
    lab.worker("a")
    standby = lab.worker("b")
    keyboard, terminal = os.openpty()
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(
        [SACCTL, "handover", "q"], env=lab.env, stdin=terminal, **pipes
    ) as asking:
        asked = b""
        while b"Go on?" not in asked:
            asked += asking.stderr.read1()
        standby.stop()
        os.write(keyboard, b"y\n")
        assert b"no live standby" in asking.communicate()[1]


@pytest.mark.rabbitmq(since="4.0")
def test_ten_forced_handovers_between_pika_consumers_repeat_nothing_on_4_x(lab):
    lab.declare("quorum")
    lab.run("publish", "q", "--count", 20_000)
    handled = []

    def consumer(number):
        def reply(body):
            handled.append(json.loads(body)["seq"])
            return "ack"

        return lab.plain(f"c{number}", prefetch=10, work=0.02, reply=reply)

    consumer(0)
    for number in range(1, 11):
        successor = consumer(number)
        said = lab.run("handover", "q", "--force", "--yes").stderr
        assert "finish what it holds" in said
        eventually(lambda successor=successor: successor.bodies)
    so_far = list(handled)
    assert so_far == list(range(1, len(so_far) + 1))


@pytest.mark.rabbitmq(before="4.0")
def test_a_forced_handover_promises_no_pause_where_priorities_are_ignored(lab):
    lab.declare("quorum")
    lab.run("publish", "q", "--count", 5000)
    _, successor = (lab.plain(tag, prefetch=10, work=0.02) for tag in "ab")
    assert "finish what it holds" not in lab.run("handover", "q", "--force", "--yes").stderr
    eventually(lambda: successor.bodies)


def test_one_that_has_just_hung_is_closed_and_wedges_nothing(lab):
    lab.declare("quorum")
    hung = lab.plain("hung", reply=lambda body: None if body == b"hang" else "ack")
    standby = lab.plain("standby")
    lab.run("wait", "q", "--standbys", 1)
    lab.send(b"fine", b"hang", b"after")
    eventually(lambda: b"hang" in hung.bodies)
    lab.run("handover", "q", "--force", "--yes", "--timeout", 3)
    eventually(lambda: standby.bodies == [b"hang", b"after"])


def test_one_that_acks_in_batches_is_closed_and_wedges_nothing(lab):
    lab.declare("quorum")
    lab.run("publish", "q", "--count", 20_000)
    replies = cycle([None] * 9 + ["ack-all"])
    lab.plain("batches", prefetch=25, work=0.02, reply=lambda _: next(replies))
    standby = lab.plain("standby", prefetch=25)
    lab.run("handover", "q", "--force", "--yes", "--timeout", 3)
    eventually(lambda: standby.bodies)
