"""Telling a bad message from an outage, and what a worker leaves for afterwards."""

import json
import re

import pytest

from tests.integration.harness import eventually, sh, stream

pytestmark = pytest.mark.any_version


def outcomes(worker):
    return [(record["body"], record["outcome"]) for record in worker.records]


def test_a_bad_message_is_parked_at_once_and_an_outage_is_sat_out(lab):
    lab.declare()
    lab.send(b"bad", b"good")
    handler = sh('[ "$(cat)" != bad ] || exit 65; [ -e up ]')
    worker = lab.worker("a", "--count", 2, "--park-on-exit", 65, *handler)
    worker.wait_for("failed", attempt=4)
    (lab.folder / "up").touch()
    worker.ends()
    assert outcomes(worker) == [("bad", "parked"), ("good", "done")]
    assert worker.records[0]["attempt"] == 1


def test_a_stream_handler_parks_with_a_reason_until_too_many_in_a_row(lab):
    lab.declare()
    lab.send(b"bad", b"good", b"bad", b"bad", b"last", b"bad")
    script = """while read -r line; do case $line in
        *good*) echo ok;; *last*) [ -e up ] && echo ok || echo park;; *) echo park no such order;;
    esac; done"""
    worker = lab.worker("a", "--count", 6, "--max-parked", 2, *stream(script))
    worker.said("not parked, after 2 in a row", times=2)
    (lab.folder / "up").touch()
    worker.ends()
    expected = "parked done parked parked done parked"
    assert [outcome for _, outcome in outcomes(worker)] == expected.split()
    assert worker.records[0]["reason"] == "no such order"


@pytest.mark.quick
def test_verify_lists_each_failover_with_its_time_and_cause(lab):
    lab.declare()
    hangs, fails = sh("touch began-$SACCTL_CONSUMER; sleep 999"), sh("exit 3")
    handlers = {"a": sh('[ "$SACCTL_SEQ" = 1 ] || exit 3'), "b": hangs, "c": hangs, "d": fails}
    a, b, c, d = (lab.worker(n, *h) for n, h in handlers.items())
    last = lab.worker("e", "--count", 2, "--", "true")
    lab.run("publish", "q", "--count", 3)
    a.wait_for("failed", attempt=1).stop()
    eventually((lab.folder / "began-b").exists)
    b.kill()
    eventually((lab.folder / "began-c").exists)
    lab.disconnect("c")
    d.wait_for("failed", attempt=1)
    lab.run("handover", "q", "--yes", code=None)
    last.ends()
    told = [event for event in c.events() if "turn" in event]
    assert [each["event"] for each in told[:4]] == ["joined", "active", "interrupted", "lost"]
    assert all({"v", "time", "queue", "consumer"} <= each.keys() for each in told)
    events = [worker.events_file for worker in (a, b, c, d)]
    failovers = lab.verify(*events)["failovers"]
    assert [each["from"] + each["to"] for each in failovers] == ["ab", "bc", "cd", "de"]
    # The broker promotes the successor first, so that one's word can overtake the broker's own.
    closed = "closed the connection|another worker has been given its messages"
    causes = "told to stop", "killed", closed, "step aside"
    for cause, failover in zip(causes, failovers, strict=True):
        assert re.search(cause, failover["cause"])
    assert re.search(
        r"^20\d\d-\d\d-\d\d \d\d:.* b +c ",
        lab.run("verify", a.log, *events, code=None).stdout,
        re.M,
    )
    assert re.match(r"20\d\d-\d\d-\d\d ", c.err.read_text())


def test_events_in_place_of_the_text_and_a_log_without_bodies(lab):
    lab.declare()
    lab.send(b"secret", content_type="text/plain", correlation_id="c-1")
    assert "only copy" in lab.run("consume", "q", "--log", "log", "--no-body", code=2).stderr
    handler = sh('echo "$(cat) $SACCTL_CONTENT_TYPE $SACCTL_CORRELATION_ID ${SACCTL_TYPE-unset}"')
    options = "--count", 1, "--log", "log", "--no-body", "--events", "-"
    done = lab.run("consume", "q", *options, *handler, env={"SACCTL_TYPE": "inherited"})
    assert done.stdout == "secret text/plain c-1 unset\n"
    assert [json.loads(line)["event"] for line in done.stderr.splitlines()][-2:] == [
        "left",
        "ended",
    ]
    assert "secret" not in (lab.folder / "log").read_text() != ""
