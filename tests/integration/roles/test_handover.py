import json
import os
import signal
import socket
import subprocess
from contextlib import suppress
from itertools import cycle

import pika
import pytest

from tests.integration.harness import SACCTL, Relay, eventually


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
        lab.run("wait", "other")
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


def slow_pair(lab):
    """The first consumer needs 15 s for what it has prefetched."""
    lab.declare("quorum")
    lab.send(*(str(number).encode() for number in range(200)))
    pair = [lab.plain(tag, prefetch=30, work=0.5) for tag in ("old", "new")]
    lab.run("wait", "q", "--standbys", 1)
    return pair


@pytest.mark.rabbitmq(since="4.0")
def test_it_waits_for_a_slow_consumer_and_does_not_give_up_halfway(lab):
    """S2."""
    old, new = slow_pair(lab)
    done = lab.run("handover", "q", "--force", "--yes", "--json")
    old.kill()
    assert done.stderr.count("Plan:") == 1
    (moved,) = json.loads(done.stdout)["queues"]
    assert (moved["from"], moved["to"]) == ("old", "new")
    assert int(eventually(lambda: new.bodies)[0]) == int(old.bodies[-1]) + 1


@pytest.mark.rabbitmq(since="4.3")
def test_an_interrupt_names_the_risk_and_a_repair_that_works(lab):
    old, new = slow_pair(lab)
    handover = lab.start("handover", "q", "--force", "--yes").said("letting old")
    handover.signal(signal.SIGTERM)
    handover.ends(143)
    old.kill()
    lab.fix({"fix": handover.err.read_text().rpartition("then: ")[2]})
    eventually(lambda: new.bodies)


@pytest.mark.rabbitmq(since="4.3")
def test_one_that_hangs_while_it_is_outranked_is_called_stuck(lab):
    old, _ = slow_pair(lab)
    handover = lab.start("handover", "q", "--force", "--yes").said("letting old")
    old.reply = None
    handover.said("has acked nothing")
    stuck = eventually(lambda: lab.findings("q", "--stuck-after", 10).get("stuck"))
    assert stuck["fix"].startswith("sacctl handover q")
    assert "rabbitmqctl eval" in lab.run("handover", "q", "--force", "--dry-run").stdout


def test_a_missing_tag_is_known_before_anything_changes(lab):
    """S3."""
    lab.declare("quorum")
    for tag in "ab":
        lab.plain(tag)
    monitor = lab.user("monitoring", ".*", ".*", ".*")
    refusal = lab.run("handover", "q", "--force", "--dry-run", env=monitor, code=3).stderr
    assert "administrator tag" in refusal


@pytest.mark.rabbitmq(since="4.0")
def test_with_only_the_http_port_the_plan_says_that_it_just_closes(lab):
    """S3."""
    _, new = slow_pair(lab)
    only_http = {"SACCTL_URL": "amqp://127.0.0.1:1"}
    plan = lab.run("handover", "q", "--force", "--yes", env=only_http).stdout
    assert "cannot finish first, because that needs AMQP" in plan
    eventually(lambda: new.bodies)


@pytest.mark.rabbitmq(since="4.0")
def test_the_plan_names_the_standby_with_the_larger_prefetch(lab):
    """S4."""
    lab.declare("quorum")
    for name, prefetch in ("a", 1), ("b", 1), ("c", 5):
        lab.worker(name, "--prefetch", prefetch)
    assert "prefetch is larger" in lab.run("handover", "q", "--to", "b", "--yes", code=1).stderr
    shown = lab.run("handover", "q", "--yes").stdout
    assert "and c will take over" in shown and "c is active" in shown


@pytest.mark.parametrize("trouble", ["down", "frozen"])
def test_a_standby_whose_service_cannot_work_is_passed_over(lab, trouble):
    """S4."""
    lab.declare()
    with socket.socket() as service:
        service.bind(("127.0.0.1", 0))
        if trouble == "frozen":
            service.listen()
        lab.worker("a")
        lab.worker("b", "--post", "http://{}:{}/".format(*service.getsockname()))
        assert "b cannot take messages" in lab.run("handover", "q", "--yes", code=1).stderr
        lab.worker("c")
        shown = lab.run("handover", "q", "--yes").stdout
    assert "and c will take over" in shown and "c is active" in shown


def test_one_command_drains_a_host_and_closes_each_connection_once(lab, kind):
    queues = ["q0", "q1", "q2"]
    for queue in *queues, "stays":
        lab.declare(kind, queue=queue)
        lab.send(*(str(number).encode() for number in range(400)), queue=queue)
    leaver = lab.plain("leaver", queues, prefetch=5, work=0.02)
    stayer = lab.plain("stayer", [*queues, "stays"], prefetch=5, work=0.02)
    assert "--force" in lab.run("handover", "--from-host", leaver.peer, "--yes", code=1).stderr
    of_one = lab.run("handover", "q0", "--force", "--dry-run").stdout
    assert "Those do not finish first" in of_one
    everyone = lab.run("handover", "--from-host", "127.0.0.1", "--force", "--yes", code=1)
    assert "no live standby on another host" in everyone.stderr
    done = lab.run("handover", "--from-host", leaver.peer, "--force", "--yes", "--json")
    moved = json.loads(done.stdout)
    assert [(each["name"], each["to"]) for each in moved["queues"]] == [
        (q, f"stayer-{q}") for q in queues
    ]
    assert len(moved["closed"]) == done.stderr.count("closing the connection") == 1
    assert stayer.is_alive()
    assert "has no role" in lab.run("handover", "--from-host", leaver.peer, "--yes").stdout


@pytest.mark.any_version
def test_a_drain_of_many_queues_lists_the_consumers_once(lab):
    queues = [f"q{number}" for number in range(30)]
    for queue in queues:
        lab.theirs("classic", queue)
    leaver, _ = (lab.plain(tag, queues) for tag in ("leaver", "stayer"))
    requests = []

    class Recorder(Relay):
        def on_request(self, data):
            requests.append(data)

    api = lab.keep(Recorder(int(lab.sandbox.apis[0].rpartition(":")[2])))
    drain = "handover", "--from-host", leaver.peer, "--force", "--dry-run"
    plan = lab.run(*drain, env={"SACCTL_API": f"http://127.0.0.1:{api.port}"}).stdout
    assert "move 30 roles" in plan and "its consumer" not in plan
    assert b"".join(requests).count(b"GET /api/connections/") < 30
    assert b"".join(requests).count(b"GET /api/consumers/") < 30
