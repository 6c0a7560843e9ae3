"""The control channel under a vhost's policies and limits, and a worker that has none."""

import pytest
import requests

from tests.integration.harness import eventually, free_port, sh

pytestmark = pytest.mark.each_version


def metrics(port):
    with requests.Session() as session:
        session.trust_env = False
        return session.get(f"http://127.0.0.1:{port}/metrics", timeout=30).text


def test_no_policy_refuses_its_messages_or_sends_them_to_a_users_queue(lab, kind):
    lab.declare(kind)
    with lab.channel() as channel:
        channel.exchange_declare("unrouted", "fanout", durable=True)
        channel.queue_declare("theirs", durable=True)
        channel.queue_bind("theirs", "unrouted")
    on_queues = {"dead-letter-exchange": "unrouted", "max-length": 0, "overflow": "reject-publish"}
    for target, definition in (
        ("exchanges", {"alternate-exchange": "unrouted"}),
        ("queues", on_queues),
    ):
        policy = {"pattern": "^sacctl", "apply-to": target, "definition": definition}
        lab.api("PUT", "policies", lab.vhost, target, **policy)
    # A successor that does not see its predecessor vanish waits for this lease of 30 s.
    patient = "--heartbeat", 20, *sh("sleep 999")
    lab.run("publish", "q", "--count", 1)
    first, second = lab.worker("a", *patient).wait_for("active"), lab.worker("b", "--", "true")
    assert lab.status()["active"]["answers"]
    first.kill()
    eventually(lambda: second.records)
    waited = second.records[0]["started"] - second.events("active")[0]["time"]
    assert waited < (7.5 if kind == "quorum" else 30) and lab.ready("theirs") == 0


@pytest.mark.rabbitmq(before="4.3")
def test_all_of_it_goes_with_the_last_worker(lab):
    lab.declare("quorum")
    worker = lab.worker("a")
    assert lab.status()["active"]["answers"]
    worker.stop()
    for things in "exchanges", "queues":
        eventually(lambda t=things: "sacctl." not in str(lab.api("GET", t, lab.vhost)))


def test_a_worker_with_none_shows_that_and_gets_one_when_the_vhost_has_room(lab):
    lab.declare()
    lab.api("PUT", "vhost-limits", lab.vhost, "max-queues", value=1)
    port = free_port()
    worker = lab.worker("a", "--listen", port).said("cannot answer status")
    assert 'sacctl_control_channel{queue="q"} 0.0' in metrics(port)
    assert (
        "a has no control"
        in eventually(lambda: lab.findings().get("no-control-channel"))["message"]
    )
    lab.api("DELETE", "vhost-limits", lab.vhost, "max-queues")
    worker.said("answers status and handover again")
    assert 'sacctl_control_channel{queue="q"} 1.0' in metrics(port)
    assert "no-control-channel" not in lab.findings() and lab.status()["active"]["answers"]


def test_workers_with_different_keys_are_a_finding(lab):
    lab.declare()
    by_key = lambda name, key: lab.worker(name, "--parallel", 2, "--key", key, "--", "true")  # noqa: E731
    by_key("a", "order")
    by_key("b", "order")
    assert "mixed-key" not in lab.findings()
    by_key("c", "customer")
    line = lab.run("check", "q", code=1).stdout
    assert "c has 'customer'" in line and "'order'" in line
