"""`pause` and `resume`, judged by what the consumers themselves have handled."""

import json
import signal

import pytest

from tests.integration.cli.test_keyboard import Terminal
from tests.integration.harness import eventually, is_gone, lines_of, sh

ON_4_X = pytest.mark.rabbitmq(since="4.0")
BLOCKS = sh("echo $$ > pid; exec sleep 600")


def numbered(count, first=0):
    return [str(number).encode() for number in range(first, first + count)]


def pausing(lab, *args):
    """A pause in the background, once the work has stopped."""
    process = lab.start("pause", "q", "--yes", "--json", *args)
    return process.said("is paused.")


def pid_of_command(lab):
    return int(eventually(lambda: lines_of(lab.folder / "pid"))[0])


def publishers_go_on(lab, count=100):
    """Wait until so many more messages wait. No consumer could have let that happen."""
    before = lab.ready()
    eventually(lambda: lab.ready() >= before + count)


@pytest.mark.quick
def test_workers_stay_paused_through_a_failover_and_go_on_in_order(lab, kind):
    lab.declare(kind)
    a, b = (lab.worker(name, "--prefetch", 5, *sh("sleep 0.01")) for name in "ab")
    lab.load()
    a.handles(5)
    lab.run("pause", "q", "--yes", "--reason", "vacuum")
    handled = len(a.records)
    status = lab.status("q", "--stuck-after", "0.1")
    assert (status["paused"]["reason"], status["paused"]["until"]) == ("vacuum", None)
    assert {each["severity"] for each in status["findings"]} == {"note"}
    publishers_go_on(lab, 25)
    a.kill()
    b.wait_for("active")
    publishers_go_on(lab, 50)
    assert (len(a.records), b.records) == (handled, [])
    lab.run("resume", "q")
    b.handles(5)
    assert lab.status()["paused"] is None
    lab.verify_load("--strict")


def test_it_returns_only_when_the_message_in_hand_is_finished(lab):
    lab.declare()
    worker = lab.worker("a", *sh("touch began; until [ -e go ]; do sleep 0.05; done"))
    lab.send(b"1", b"2")
    eventually((lab.folder / "began").exists)
    pause = lab.start("pause", "q", "--yes", *sh("cat a-*.jsonl > seen")).said(
        "to finish a message"
    )
    (lab.folder / "go").touch()
    pause.ends()
    assert len(lines_of(lab.folder / "seen")) == 1
    eventually(lambda: len(worker.records) == 2)


def test_the_pause_and_its_command_outlast_the_broker(lab, kind):
    lab.declare(kind)
    worker = lab.worker("a")
    pause = pausing(lab, *sh("until [ -e go ]; do sleep 0.1; done; exit 7"))
    lab.send(b"waits", delivery_mode=2)
    lab.run("node", "stop", 1)
    lab.run("node", "start")
    worker.said("is paused", times=2)
    assert worker.records == []
    (lab.folder / "go").touch()
    pause.ends(7)
    eventually(lambda: worker.records)


def test_held_keys_wait_too(lab):
    lab.declare()
    script = sh('echo >> attempts; [ -e mended ] || [ "$(cat)" = fine ]')
    worker = lab.worker("a", "--key", "type", "--hold", "--prefetch", 2, *script)
    lab.send(*numbered(3), type="bad")
    lab.send(b"fine", type="good")
    worker.handles()
    lab.run("pause", "q", "--yes", "--for", "8s")
    attempts = lines_of(lab.folder / "attempts")
    (lab.folder / "mended").touch()
    until = lab.status()["paused"]["until"]
    eventually(lambda: len(worker.records) == 4)
    assert worker.records[1]["started"] >= until
    assert len(lines_of(lab.folder / "attempts")) == len(attempts) + 3


@pytest.mark.rabbitmq(since="3.12")
@pytest.mark.parametrize("prefetch", [1, 5])
def test_a_pause_that_outlasts_the_consumer_timeout_returns_nothing(lab, prefetch):
    lab.declare("quorum")
    lab.policy({"consumer-timeout": 1000})
    worker = lab.worker("a", "--prefetch", prefetch)
    lab.run("pause", "q", "--yes", "--for", "12s")
    lab.send(b"waits")
    (record,) = eventually(lambda: worker.records)
    assert not record["redelivered"] and len(worker.events("joined")) == 1


@ON_4_X
def test_an_application_is_paused_without_being_disconnected(lab):
    lab.theirs("quorum")
    lab.send(*numbered(3000))
    active, standby = (lab.plain(tag, prefetch=10, work=0.02) for tag in "ab")
    pause = pausing(lab, "--reason", "vacuum")
    handled = len(active.bodies)
    status = lab.status("q", "--ignore", "delivery-limit", "--ignore", "one-host")
    assert [(each["code"], each["severity"]) for each in status["findings"]] == [("paused", "note")]
    for verb in "handover", "peek":
        lab.run(verb, "q", "--force", "--yes", code=1)
    assert "already paused" in lab.run("pause", "q", "--yes", code=1).stderr
    assert len(active.bodies) == handled
    lab.run("resume", "q")
    pause.ends()
    eventually(lambda: len(active.bodies) > handled + 20)
    so_far = list(active.bodies)
    assert (so_far, standby.bodies) == (numbered(len(so_far)), [])


@ON_4_X
def test_an_idle_application_and_a_worker_are_paused_together(lab):
    lab.declare("quorum")
    application, worker = lab.plain("theirs"), lab.worker("ours")
    lab.run("wait", "q", "--standbys", 1)
    pause = pausing(lab, *BLOCKS)
    lab.send(b"waits")
    command = pid_of_command(lab)
    pause.kill()
    eventually(lambda: is_gone(command) and application.bodies)
    assert "theirs" in eventually(lambda: lab.findings().get("paused"))["message"]
    application.kill()
    lab.send(b"next")
    worker.said("is paused")
    lab.run("resume", "q")
    eventually(lambda: worker.records)


def test_elsewhere_an_application_needs_force_and_order_is_kept(lab, kind):
    lab.declare(kind)
    lab.send(*numbered(30))
    hung = lab.plain("hung", prefetch=10, reply=None)
    lab.run("wait", "q")
    assert "--force" in lab.run("pause", "q", "--yes", code=1).stderr
    pause = pausing(lab, "--force")
    hung.join(10)
    back = lab.plain("back", prefetch=10)
    eventually(lambda: lab.status()["standbys"])
    assert back.bodies == []
    pause.signal(signal.SIGTERM)
    pause.ends(143)
    eventually(lambda: len(back.bodies) == 30)
    assert back.bodies == numbered(30) and lab.status()["paused"] is None


def test_with_no_consumer_one_that_comes_waits_and_returned_messages_keep_their_order(lab, kind):
    lab.declare(kind)
    lab.send(*numbered(30))
    crashed = lab.plain("crashed", prefetch=10, reply=None)
    eventually(lambda: len(crashed.bodies) == 10)
    crashed.kill()
    eventually(lambda: lab.ready() == 30)
    pause = pausing(lab, *sh("until [ -e go ]; do sleep 0.1; done"))
    late = lab.plain("late", prefetch=10)
    eventually(lambda: lab.status()["standbys"])
    assert late.bodies == []
    (lab.folder / "go").touch()
    pause.ends()
    eventually(lambda: len(late.bodies) >= 30)
    assert late.bodies == numbered(30)


@pytest.mark.parametrize("how", ["close", "freeze", "resume"])
def test_the_command_does_not_outlive_the_role(lab, how):
    lab.declare("quorum")
    lab.send(b"waits")
    pause = pausing(lab, *BLOCKS)
    command = pid_of_command(lab)
    if how == "close":
        lab.disconnect("sacctl-pause")
    elif how == "freeze":
        pause.signal(signal.SIGSTOP)
        eventually(lambda: is_gone(command))
        pause.signal(signal.SIGCONT)
    else:
        lab.run("resume", "q")
        assert is_gone(command)
    pause.ends(1)
    assert is_gone(command) and lab.status()["paused"] is None


@pytest.mark.parametrize(
    ("arguments", "auto_ack", "why"),
    [
        ({"message_ttl": 60000}, False, "60,000 ms"),
        ({"max_length": 100}, False, "oldest message"),
        ({}, True, "automatic acks"),
    ],
)
def test_it_refuses_where_waiting_could_lose_messages(lab, arguments, auto_ack, why):
    lab.theirs("classic", **arguments)
    lab.plain("theirs", auto_ack=True) if auto_ack else lab.worker("ours")
    assert why in lab.run("pause", "q", "--yes", code=1).stderr
    assert why in lab.run("pause", "q", "--force", "--dry-run").stdout
    assert lab.status()["paused"] is None


def test_a_pattern_pauses_a_group_and_a_queue_with_one_command(lab):
    lab.declare("classic", "--partitions", 3, queue="a.group")
    for name in "a.queue", "other":
        lab.declare(queue=name)
    for name in "a.group", "a.queue", "other":
        lab.worker(name, queue=name)

    def paused():
        return [each["name"] for each in lab.json("status")["queues"] if each["paused"]]

    done = lab.run("pause", "--match", "a.*", "--yes", "--json")
    assert len(json.loads(done.stdout)["queues"]) == 4
    assert paused() == ["a.group.0", "a.group.1", "a.group.2", "a.queue"]
    lab.run("resume", "--match", "a.*")
    assert paused() == []


def test_the_command_can_use_the_terminal(lab):
    lab.declare()
    script = sh('echo ready; read answer; echo "got $answer"; exec sleep 600')
    terminal = Terminal(lab, "pause", "q", "--yes", *script, controls=True)
    terminal.shows("ready")
    terminal.type(b"this\n")
    terminal.shows("got this")
    terminal.type(b"\x03")
    terminal.ends(130)
    assert lab.status()["paused"] is None


@ON_4_X
def test_a_pause_neither_counts_as_a_consumer_nor_hides_one(lab):
    lab.declare("quorum")
    lab.send(*numbered(3000))
    first, second = (lab.plain(tag, work=0.02) for tag in "ab")
    lab.run("wait", "q", "--standbys", 1)
    pausing(lab)
    drain = lab.run("handover", "--from-host", first.peer, "--force", "--yes", code=1)
    assert "is paused" in drain.stderr
    line = lab.run("check", "q").stdout
    assert "paused" in line and "standbys=1;" in line
    second.kill()
    eventually(lambda: "no-standby" in lab.findings())
    first.kill()
    eventually(lambda: "no-consumer" in lab.findings())
    lab.run("wait", "q", "--timeout", 1, code=1)


@ON_4_X
def test_a_shared_connection_is_closed_only_once_its_outranked_consumer_has_finished(lab):
    lab.declare("quorum")
    lab.declare("classic", queue="q-classic")
    lab.send(*numbered(500))
    old = lab.plain("old", ["q", "q-classic"], prefetch=30, work=0.1)
    lab.run("wait", "q-classic")
    lab.run("pause", "--match", "q*", "--force", "--yes", "--", "true")
    new = lab.plain("new", prefetch=30)
    assert int(eventually(lambda: new.bodies)[0]) == int(old.bodies[-1]) + 1
