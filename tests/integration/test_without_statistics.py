import pytest

from tests.integration.harness import Sandbox


@pytest.fixture(scope="module")
def sandbox():
    sandbox = Sandbox(config="management_agent.disable_metrics_collector = true")
    yield sandbox
    sandbox.close()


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
