import json
import os
import signal
import time
from contextlib import contextmanager

import pika
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.integration.harness import SAC, eventually, free_port, lines_of, no_api


def next_receiver(lab, consumers):
    before = [len(each.bodies) for each in consumers]
    lab.send(b"probe")
    return eventually(
        lambda: next((c for c, n in zip(consumers, before, strict=True) if len(c.bodies) > n), None)
    )


def test_right_after_a_start_and_a_kill_by_the_api_alone(lab, kind):
    lab.declare(kind)
    onlooker = lab.user("management")
    consumers = [lab.plain(tag) for tag in ("twin", "twin", "third")]
    for _ in range(3):
        status = lab.status(env=onlooker)
        receiver = next_receiver(lab, consumers)
        assert (status["active"]["name"], status["active"]["peer"]) == (receiver.tag, receiver.peer)
        assert len(status["standbys"]) == len(consumers) - 1
        consumers.remove(receiver)
        receiver.kill()
    assert lab.status(env=onlooker)["state"] == "no-consumers"
    assert "nobody" in lab.run("status", "q", "--active", code=1).stderr


@pytest.mark.quick
def test_right_after_a_start_and_a_kill_on_an_idle_queue_of_workers(lab, kind):
    lab.declare(kind)
    workers = [lab.worker(name) for name in "abc"]
    for worker in workers:
        active = lab.status()["active"]
        assert (active["name"], active["pid"], active["prefetch"]) == (worker.name, worker.pid, 1)
        lab.send(b"probe")
        eventually(lambda worker=worker: worker.records)
        worker.kill()


def test_workers_answer_at_once_while_messages_flow(lab, kind):
    lab.declare(kind)
    workers = [lab.worker(name, "--", "sleep", "0.02") for name in "acb"]
    lab.run("publish", "q", "--count", 2000)
    for worker, following in zip(workers, ["c", "b", None], strict=True):
        worker.handles()
        status = lab.status("q", "--no-wait")
        assert (status["active"]["name"], status["evidence"]) == (worker.name, ["workers"])
        assert status["next"] == following
        worker.kill()


def test_priorities_never_make_it_name_the_wrong_one(lab, kind):
    lab.declare(kind)
    consumers = [lab.plain("low", priority=1)]
    assert lab.status()["active"]["name"] == "low"
    consumers.append(lab.plain("high", priority=9))
    named = [lab.status("q", *args, code=None)["active"] for args in (["--no-wait"], [])]
    receiver = next_receiver(lab, consumers)
    assert receiver.tag == ("high" if kind == "quorum" and lab.version >= (4,) else "low")
    named.append(lab.status()["active"])
    assert {each["name"] for each in named if each} == {receiver.tag}


@pytest.mark.rabbitmq(since="4.0")
def test_a_worker_that_was_pre_empted_is_not_named(lab):
    lab.declare("quorum")
    worker = lab.worker("worker")
    lab.send(b"first")
    eventually(lambda: worker.records)
    high = lab.plain("high", priority=9)
    eventually(lambda: lab.send(b"later") or high.bodies)
    # A single status gives up just before this answer has stood for long enough.
    watcher = lab.start("status", "q", "--watch", "--json")

    def named():
        actives = (json.loads(line)["queues"][0]["active"] for line in lines_of(watcher.out))
        return {active["name"] for active in actives if active}

    assert eventually(named) == {"high"}


def test_statistics_that_have_not_arrived_are_not_an_answer(lab, kind):
    lab.declare(kind)
    lab.send(b"waiting", b"waiting")
    lab.plain("fresh", reply=None)
    no_amqp = "--url", f"amqp://guest:guest@127.0.0.1:{free_port()}"
    status = lab.status("q", "--no-wait", *no_amqp, code=None)
    assert status["state"] in ("unconfirmed", "active")
    assert lab.status("q", *no_amqp)["active"]["name"] == "fresh"


def test_a_frozen_worker_is_shown_as_silent(lab, kind):
    lab.declare(kind)
    workers = [lab.worker(name, "--heartbeat", 60, "--", "sleep", "0.05") for name in "ab"]
    lab.run("publish", "q", "--count", 2000)
    eventually(lambda: lab.status()["active"]["connection"])
    workers[0].signal(signal.SIGSTOP)
    assert "does not answer" in lab.run("status", "q").stdout
    assert "worker-silent" in lab.run("check", "q", code=2).stdout
    lab.fix(lab.findings()["worker-silent"], "--yes")
    assert lab.status()["active"]["name"] == "b"


def test_a_frozen_standby_is_not_counted(lab):
    lab.declare()
    workers = [lab.worker(name, "--heartbeat", 60) for name in "abc"]
    eventually(lambda: all(each["connection"] for each in lab.status()["standbys"]))
    workers[2].signal(signal.SIGSTOP)
    metrics = lab.run("status", "q", "--prometheus").stdout
    assert f'sacctl_standbys{{vhost="{lab.vhost}",queue="q"}} 1\n' in metrics


def test_live_counts_return_after_a_look_that_had_none(lab):
    lab.declare("quorum")
    watcher = lab.start("status", "q", "--watch", "--json")

    def latest():
        return json.loads(lines_of(watcher.out)[-1])["queues"][0] if lines_of(watcher.out) else {}

    eventually(latest)
    with suspended_leader(lab):
        eventually(lambda: latest()["state"] == "unconfirmed")
    eventually(lambda: latest()["evidence"] == ["live count"])


@contextmanager
def suspended_leader(lab):
    lab.tell_leader("suspend")
    try:
        yield
    finally:
        lab.tell_leader("resume")


def test_a_leader_that_does_not_answer_is_not_read_as_empty(lab):
    lab.declare("quorum")
    eventually(lambda: lab.api("GET", "queues", lab.vhost, "q").get("messages") == 0)
    lab.run("publish", "q", "--count", 50)
    with suspended_leader(lab):
        status = lab.status("q", "--no-wait", code=5)
        assert (status["ready"], status["findings"]) == (None, [])
        lab.run("wait", "q", "--drained", "--timeout", 13, code=1)
    assert lab.status()["ready"] == 50


def test_workers_ignore_malformed_requests_and_leave_nothing_behind(lab):
    lab.declare()
    worker = lab.worker("a")
    with lab.channel() as channel:
        for body in b"\xff", b"[" * 10**5, b'{"type":"exit"}', b'{"type":"step-aside","worker":1}':
            properties = pika.BasicProperties(reply_to="sacctl.reply.x")
            channel.basic_publish("sacctl.control", "q", body, properties)
        channel.basic_publish("sacctl.control", "q", b'{"type":"ask"}')
    assert lab.status()["active"]["answers"] is True
    worker.kill()
    eventually(lambda: [queue["name"] for queue in lab.api("GET", "queues", lab.vhost)] == ["q"])
    if lab.version < (4, 3):
        eventually(lambda: "sacctl" not in json.dumps(lab.api("GET", "exchanges", lab.vhost)))


def test_asking_where_no_worker_has_been_leaves_nothing_behind(lab):
    lab.declare()
    lab.plain("it")
    status = lab.status(env=no_api(), code=5)
    assert (status["not_asked"], status["unlisted"]) == (None, 1)
    eventually(lambda: "sacctl" not in json.dumps(lab.api("GET", "exchanges", lab.vhost)))


def test_the_control_exchange_cannot_go_where_a_late_binding_would_break_the_broker(lab):
    lab.declare()
    lab.worker("a").stop()
    eventually(lambda: [queue["name"] for queue in lab.api("GET", "queues", lab.vhost)] == ["q"])
    stays = lab.version >= (4, 3)
    eventually(lambda: ("sacctl" in json.dumps(lab.api("GET", "exchanges", lab.vhost))) == stays)


def test_under_an_alarm_it_falls_back_and_acks_go_on(lab):
    lab.declare()
    worker = lab.worker("a", "--", "sleep", "0.05")
    lab.run("publish", "q", "--count", 2000)
    with lab.alarm():
        status = lab.status()
        assert (status["active"]["name"], status["evidence"]) == ("a", ["statistics"])
        assert "alarm" in status["not_asked"] and status["findings"][0]["code"] == "broker-alarm"
        worker.handles(5)
    eventually(lambda: "broker-alarm" not in lab.findings())


def test_the_list_is_worst_first_and_hides_nobody(lab):
    names = [f"q{index:03}" for index in range(120)]
    with lab.channel() as channel:
        channel.queue_declare("plain", durable=True)
        for name in names:
            channel.queue_declare(name, durable=True, arguments=SAC)
    lab.plain("someone", queue="q000")
    for tag in "management", "monitoring":
        queues = lab.json("status", env=lab.user(tag))["queues"]
        assert [each["name"] for each in queues] == [*names[1:], "q000"]
        assert queues[-1]["active"]["name"] == "someone"
        assert {each["state"] for each in queues[:-1]} == {"no-consumers"}
    everywhere = lab.json("status", "--all-vhosts", env={"SACCTL_VHOST": "/"})["queues"]
    assert len(everywhere) == 120
    assert len(lab.run("status").stdout.splitlines()) > 120


@pytest.mark.quick
def test_prometheus_text_parses(lab):
    queue = 'a "b" \\c'
    lab.declare(queue=queue)
    lab.worker("w", queue=queue)
    families = text_string_to_metric_families(lab.run("status", "--prometheus").stdout)
    samples = {family.name: family.samples for family in families}
    (active,) = samples["sacctl_active_consumer"]
    assert (active.labels["queue"], active.labels["consumer"], active.value) == (queue, "w", 1)
    assert [each.labels["code"] for each in samples["sacctl_finding"]] == ["no-standby"]


def test_watch_prints_a_line_for_each_change(lab):
    lab.declare()
    first, _, began = lab.worker("a"), lab.worker("b"), time.time()
    watcher = lab.start("status", "q", "--watch", "--json")

    def actives():
        seen = [json.loads(line)["queues"][0]["active"] for line in lines_of(watcher.out)]
        return [each["name"] for each in seen if each]

    eventually(actives)
    first.kill()
    eventually(lambda: actives()[-1] == "b")
    watcher.stop()
    assert actives()[0] == "a"
    times = [json.loads(line)["time"] for line in lines_of(watcher.out)]
    assert began < times[0] and times == sorted(times) and times[-1] < time.time()


def test_watch_draws_on_a_terminal(lab):
    lab.declare()
    lab.worker("a")
    screen, terminal = os.openpty()
    watcher = lab.start("status", "q", "--watch", stdout=terminal, env={"TERM": "xterm"})
    shown = b""
    while b"peak" not in shown:
        shown += os.read(screen, 65536)
    assert "▁".encode() in shown and b"a is active" in shown
    watcher.stop()


@pytest.mark.quick
def test_check_through_a_failover(lab, kind):
    lab.declare(kind)
    assert "no-consumer" in lab.run("check", "q", code=2).stdout
    first, _, _ = (lab.worker(name) for name in "abc")
    lab.load()
    first.handles().kill()
    line = lab.run("check", "q").stdout
    assert (
        line.startswith("SAC OK - q: an active consumer, and 1 standby | ready=")
        and line.count("\n") == 1
    )
    assert "no-standby" in lab.run("check", "--min-standbys", 2, code=1).stdout


@pytest.mark.parametrize("args", [["missing"], []])
def test_check_is_unknown_whenever_it_cannot_check(lab, args):
    assert lab.run("check", *args, code=3).stdout.startswith("SAC UNKNOWN - ")


def test_wait_drained_counts_what_is_unacked(lab, kind):
    lab.declare(kind)
    eventually(lambda: lab.api("GET", "queues", lab.vhost, "q").get("messages") == 0)
    holder = lab.plain("holder", reply=None)
    lab.send(b"held")
    eventually(lambda: holder.bodies)
    assert "1 unacked" in lab.run("wait", "q", "--drained", "--timeout", 13, code=1).stderr
    lab.worker("a", "--", "sh", "-c", "until [ -e go ]; do sleep 0.02; done")
    holder.kill()
    lab.run("wait", "q", "--active", "a")
    assert "1 unacked" in lab.run("wait", "q", "--drained", "--timeout", 1, code=1).stderr
    assert "0 standbys" in lab.run("wait", "q", "--standbys", 1, "--timeout", 1, code=1).stderr
    (lab.folder / "go").touch()
    lab.run("wait", "q", "--drained", "--any-active")


def test_wait_drained_counts_what_a_cancelled_consumer_holds(lab):
    lab.declare()
    lab.send(b"held")
    with lab.channel() as channel:
        tag = channel.basic_consume("q", lambda *_: channel.stop_consuming())
        channel.start_consuming()
        assert tag not in channel.consumer_tags
        lab.worker("a")
        eventually(lambda: lab.api("GET", "queues", lab.vhost, "q").get("messages_unacknowledged"))
        assert "1 unacked" in lab.run("wait", "q", "--drained", "--timeout", 2, code=1).stderr


def test_a_question_that_meets_a_starting_worker_does_not_hurt_it(lab):
    lab.declare()
    lab.worker("first")
    starting = [lab.worker(f"w{index}", wait=False) for index in range(4)]
    properties = pika.BasicProperties(reply_to="sacctl.reply.x")
    with lab.channel() as channel:

        def all_are_up():
            for _ in range(200):
                channel.basic_publish("sacctl.control", "q", b'{"type":"ask"}', properties)
            return all(worker.events("joined") for worker in starting)

        eventually(all_are_up)
    for worker in starting:
        worker.stop()


def test_a_worker_answers_again_after_its_exchange_is_lost(lab):
    lab.declare()
    lab.worker("a")
    lab.api("DELETE", "exchanges", lab.vhost, "sacctl.control")
    eventually(lambda: lab.status()["active"]["answers"])


def test_what_waits_to_be_dead_lettered_is_not_drained(lab):
    strategy = {"dead_letter_strategy": "at-least-once", "overflow": "reject-publish"}
    lab.theirs("quorum", dead_letter_exchange="amq.direct", message_ttl=0, **strategy)
    lab.send(b"unroutable")
    said = lab.run("wait", "q", "--drained", "--timeout", 16, code=1).stderr
    assert "1 delayed, or waiting to be dead-lettered" in said


def test_a_missing_name_hides_no_other(lab):
    lab.declare()
    assert "no queue 'nope'" in lab.run("check", "q", "nope", code=2).stdout
    assert lab.json("status", "q", "nope", code=4)["queues"][0]["name"] == "q"
    lab.run("check", "q", "nope", "--ignore", "no-consumer", code=3)
