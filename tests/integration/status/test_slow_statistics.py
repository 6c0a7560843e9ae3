"""A broker that collects statistics once a minute, as RabbitMQ's guides advise."""

import pytest

from tests.integration.harness import eventually

pytestmark = [pytest.mark.long, pytest.mark.broker(config="collect_statistics_interval = 60000")]


def test_what_a_busy_consumer_holds_is_not_drained(lab, kind):
    lab.declare(kind)
    eventually(lambda: lab.api("GET", "queues", lab.vhost, "q").get("messages") == 0)
    holder = lab.plain("holder", prefetch=0, work=0.1)
    lab.run("publish", "q", "--count", 200)
    lab.run("wait", "q", "--drained")
    assert len(holder.bodies) == 200


def test_a_failover_is_seen_without_waiting_for_them(lab, kind):
    lab.declare(kind)
    first, _ = lab.plain("first"), lab.plain("second")
    lab.load()
    assert lab.status()["active"]["name"] == "first"
    first.kill()
    assert lab.status()["active"]["name"] == "second"


def test_a_consumer_is_stuck_only_if_its_reports_say_so(lab):
    queues = {f"{how}-{kind}": kind for how in ("busy", "hung") for kind in ("classic", "quorum")}
    for queue, kind in queues.items():
        lab.declare(kind, queue=queue)
        lab.run("publish", queue, "--count", 3000)
        busy = lab.plain("it", queue, **{"work": 0.1} if "busy" in queue else {"reply": None})
        lab.plain("standby", queue)
        if "busy" in queue:
            counter = busy
    ever_stuck, hung = set(), {"hung-classic", "hung-quorum"}

    def has_outlasted_a_report():
        for status in lab.json("status", "--stuck-after", 5, code=None)["queues"]:
            if "stuck" in [finding["code"] for finding in status["findings"]]:
                ever_stuck.add(status["name"])
            assert status["ack_rate"] is None or status["ack_rate"] < 11
        # A classic queue that is asked too often to fall idle shows it by its second report.
        return len(counter.bodies) > 850 and hung <= ever_stuck

    eventually(has_outlasted_a_report, 240)
    assert ever_stuck == hung


def test_peek_does_not_go_by_a_size_that_is_a_report_behind(lab):
    """C6. Questions keep the queue from falling idle, which would make it report."""
    lab.theirs("classic", max_length_bytes=1000)
    worker = lab.worker("a", "--", "false")
    lab.send(b"head")
    worker.wait_for("failed")
    eventually(lambda: lab.api("GET", "queues", lab.vhost, "q").get("message_bytes"), 120)
    lab.start("wait", "q", "--standbys", 9, "--timeout", "5m")
    lab.send(*[bytes(250)] * 4)
    assert lab.run("peek", "q", "--yes", code=None).returncode in (1, 5)
    assert lab.status()["unacked"] + lab.ready() == 5
