import pytest

from tests.integration.harness import eventually

pytestmark = pytest.mark.broker(config="management_agent.disable_metrics_collector = true")


def test_workers_are_evidence_enough(lab, kind):
    lab.declare(kind)
    assert lab.status()["state"] == "no-consumers"
    first, _ = lab.worker("a"), lab.worker("b")
    lab.load()
    first.handles()
    (status,) = lab.json("status")["queues"]
    assert (status["active"]["name"], status["next"], status["evidence"]) == ("a", "b", ["workers"])
    lab.run("handover", "q", "--yes")
    assert lab.run("status", "q", "--active").stdout == "b\n"
    lab.verify_load("--strict")


def test_another_librarys_consumer_stays_unconfirmed(lab, kind):
    lab.declare(kind)
    lab.plain("theirs")
    lab.worker("ours", "--prefetch", 1)
    status = lab.status("q", "--no-wait", code=5)
    assert status["active"] is None and "statistics are off" in status["waiting_for"]


def test_policies_are_read_from_their_own_lists(lab, kind):
    lab.policy({"message-ttl": 60000, "max-length-bytes": 10**9, "overflow": "reject-publish"})
    lab.declare(kind)
    lab.fix(lab.findings()["message-ttl"])
    assert lab.findings().keys() == {"no-consumer"}
    kept = lab.api("GET", "policies", lab.vhost, "sacctl-q")["definition"]
    assert kept == {"max-length-bytes": 10**9, "overflow": "reject-publish"}


def test_a_queue_that_a_policy_makes_safe_is_not_refused(lab):
    lab.policy({"delivery-limit": 2**31 - 1})
    lab.theirs("quorum")
    lab.send(b"precious")
    assert "gave up" in lab.run("consume", "q", "--max-attempts", 1, "--", "false", code=1).stderr


def test_a_standby_that_cannot_be_seen_is_not_said_to_be_missing(lab):
    lab.declare("quorum")
    worker = lab.worker("a")
    lab.plain("unseen")
    lab.load()
    worker.handles()
    assert "standbys cannot be counted" in lab.run("check", "q", code=3).stdout
    assert "sacctl_standbys{" not in lab.run("status", "q", "--prometheus").stdout


def test_what_is_held_is_not_drained(lab, kind):
    lab.declare(kind)
    holder = lab.plain("holder", reply=None)
    lab.send(b"held")
    eventually(lambda: holder.bodies)
    assert "1 unacked" in lab.run("wait", "q", "--drained", "--timeout", 12, code=1).stderr
