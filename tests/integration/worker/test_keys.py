"""Keys that are slow, throttled, large or costly to read, on a real broker."""

import gzip
import json
from threading import Event

import pytest

from tests.integration.harness import Accounts, eventually
from tests.integration.worker.test_listen import listening, metrics
from tests.service import Service, http_answer

pytestmark = pytest.mark.any_version


def test_the_others_flow_behind_a_dozen_keys_that_fail(lab):
    """K2."""
    lab.declare()
    accounts, down = Accounts(lab), "abcdefghijkl"
    accounts.send(down.upper() + down * 11 + "yz" * 50)
    accounts.worker("a", "--parallel", 8)
    accounts.wait_for("yz")
    assert accounts.ledger.keys() == {"y", "z"}


def test_large_headers_and_keys_keep_no_other_key_from_being_held(lab):
    """K4."""
    lab.declare()
    accounts = Accounts(lab)
    worker = accounts.worker("a")
    accounts.send("C", headers={"large": "x" * 100_000})
    lab.send(json.dumps({"account": "k" * 140_000, "version": 1, "bad": True}))
    accounts.send("A" + "ab" * 200)
    accounts.wait_for("b")
    assert "'c' has headers too large" in lab.findings()["held-obstacle"]["message"]
    worker.stop()
    accounts.fix()
    accounts.worker("b")
    accounts.wait_for()
    eventually(lambda: accounts.ledger["k" * 140_000] == [1])


def test_no_backlog_of_large_bodies_outlasts_a_lease(lab):
    """K5."""
    lab.declare()
    items = b"[]," * 5_000_000
    packed = gzip.compress(b'{"items": [%b[]], "account": "a"}' % items)
    lab.send(*[packed] * 60, content_encoding="gzip")
    options = "--key", "account", "--hold", "--heartbeat", 1, "--count", 60
    worker = lab.worker("a", *options, "--no-body", "--", "true")
    worker.ends()
    assert not worker.events("lost")


def test_a_key_on_two_partitions_is_a_finding(lab):
    """K18."""
    lab.declare("classic", "--partitions", 2)
    worker = lab.worker("a", "--key", "run", "--parallel", 2, "--", "true")
    lab.run("publish", "q", "--count", 20, "--keys", 20)
    worker.said("keep no order")
    queues = lab.json("status", "q", code=None)["queues"]
    assert "split-key" in {finding["code"] for each in queues for finding in each["findings"]}


def test_status_and_metrics_name_a_slow_key_and_a_throttled_one(lab):
    """K1, K3 and K13."""

    def reply(request):
        key = request.headers["Sacctl-Key"]
        if key == "slow":
            may_answer.wait(120)
        return http_answer(429, "Retry-After: 1") if key == "busy" else http_answer(200)

    def send(*keys):
        lab.send(*(json.dumps({"id": key}) for key in keys))

    lab.declare()
    may_answer = Event()
    with Service(reply) as service:
        options = "--key", "id", "--hold", "--parallel", 4, "--post", service.url
        worker = listening(lab, "a", *options)
        send(*["slow"] * 200, *"abc")
        eventually(lambda: len(worker.records) == 3)
        held = lab.findings()["held"]
        assert held["severity"] == "note" and "'slow'" in held["message"]
        send(*["busy"] * 200, *"abc")
        eventually(lambda: len(worker.records) == 6)
        causes = {each["key"]: each["cause"] for each in lab.status()["held"]["keys"]}
        assert causes == {"slow": "slow", "busy": "throttled"}
        assert metrics(worker)["sacctl_key_messages_on_hold throttled busy q"] == 200
        eventually(lambda: any("Sacctl-Held" in each.headers for each in service.requests))
        may_answer.set()
    busy = (each.headers for each in service.requests if each.headers["Sacctl-Key"] == "busy")
    assert len({each["Idempotency-Key"] for each in busy}) == 1
