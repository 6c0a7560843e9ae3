import json
import os
import signal
import sqlite3
import sys

import pytest

from tests.integration.harness import ROOT, eventually, is_gone, lines_of, sh, stream
from tests.integration.worker.test_consume import RawHeaders, nested

pytestmark = pytest.mark.any_version

FAILS_TWICE_ON_3 = {
    "command": sh("echo $SACCTL_SEQ >> seen; [ $SACCTL_SEQ != 3 -o $SACCTL_ATTEMPT = 3 ]"),
    "stream": (
        *("--stream", "--", sys.executable, "-c"),
        """
import json, sys
for record in map(json.loads, sys.stdin):
    print(record["seq"], file=open("seen", "a"), flush=True)
    print("retry not yet" if record["seq"] == 3 and record["attempt"] < 3 else "ok", flush=True)
""",
    ),
}


@pytest.mark.quick
@pytest.mark.parametrize("style", FAILS_TWICE_ON_3)
def test_a_failure_is_retried_in_place(lab, kind, style):
    lab.declare(kind)
    lab.run("publish", "q", "--count", 4)
    worker = lab.worker("a", "--prefetch", 10, "--count", 4, *FAILS_TWICE_ON_3[style])
    worker.wait_for("failed", message="message 3", times=2).ends()
    assert lines_of(lab.folder / "seen") == ["1", "2", "3", "3", "3", "4"]
    assert lab.verify("--strict")["messages"] == 4


def test_a_handler_gets_the_body_and_its_variables(lab):
    lab.declare()
    body = bytes(range(256)) * 4000
    lab.send(body, message_id="m\0", headers={"a": "$(x)"})
    lab.send(b"", headers={"big": "x" * 120_000})
    script = 'cat >> body; env | grep ^SACCTL_ >> env; cat "${SACCTL_HEADERS_FILE-/dev/null}" > big'
    lab.worker("a", "--count", 2, *sh(script), env={"SACCTL_SEQ": "stale"}).ends()
    assert (lab.folder / "body").read_bytes() == body
    variables = lines_of(lab.folder / "env")
    expected = "QUEUE=q", "CONSUMER=a", "ATTEMPT=1", "REDELIVERED=0", "ROUTING_KEY=q"
    for variable in *expected, r"MESSAGE_ID=m\x00", 'HEADERS={"a":"$(x)"}':
        assert f"SACCTL_{variable}" in variables
    assert "SACCTL_SEQ=stale" not in variables
    assert json.loads((lab.folder / "big").read_text()) == {"big": "x" * 120_000}


def test_stop_leaves_the_message_at_the_head(lab, kind):
    lab.declare(kind)
    lab.run("publish", "q", "--count", 4)
    lab.worker("a", "--prefetch", 4, "--max-attempts", 2, *sh("[ $SACCTL_SEQ != 2 ]")).ends(1)
    rest = lab.worker("b", "--prefetch", 4, "--count", 3)
    rest.ends()
    assert [record["seq"] for record in rest.records] == [2, 3, 4]


@pytest.mark.quick
def test_park_keeps_a_lasting_copy_with_its_properties(lab, kind):
    lab.declare(kind)
    lab.run("publish", "q", "--count", 3)
    lab.send(b"odd", expiration="600000", content_type="text/x", headers={"mine": 1})
    with lab.channel() as channel:
        channel.confirm_delivery()
        channel.basic_publish("", "q", b"deep", RawHeaders(b"\x04deep" + nested(99)))
    handler = sh('[ "$SACCTL_SEQ" = 1 -o "$SACCTL_SEQ" = 3 ] || exit 7')
    lab.worker("a", "--count", 5, "--max-attempts", 2, "--on-failure", "park", *handler).ends()
    assert lab.verify("--strict").items() >= {"parked": 3, "messages": 3}.items()
    reader = lab.worker("reader", "--count", 3, queue="q.parked")
    reader.ends()
    second, odd, deep = reader.records
    assert second["seq"] == 2 and second["headers"]["sacctl-parked-reason"] == "exit code 7"
    assert odd["properties"] == {"content_type": "text/x", "delivery_mode": 2}
    assert odd["headers"].items() >= {"mine": 1, "sacctl-parked-expiration": "600000"}.items()
    assert "amqp_base64" in deep["headers"]["deep"]


def test_nothing_is_acked_while_the_copy_cannot_be_parked(lab):
    lab.declare()
    lab.declare(
        "classic", "--arg", "x-max-length=0", "--arg", "x-overflow=reject-publish", queue="q.parked"
    )
    lab.run("publish", "q", "--count", 2)
    worker = lab.worker("a", "--max-attempts", 1, "--on-failure", "park", "--", "false")
    worker.said("cannot park").stop()
    assert worker.records == []
    eventually(lambda: lab.ready() == 2)


@pytest.mark.parametrize("wrapper", [[], ["timeout", 999], ["setsid"]])
def test_a_timeout_ends_the_handler_and_its_children(lab, wrapper):
    lab.declare()
    lab.run("publish", "q", "--count", 1)
    script = "sleep 999 & echo $! >> pids; setsid sleep 999 & echo $! >> pids; wait"
    worker = lab.worker(
        "a", "--timeout", 2, "--max-attempts", 1, "--", *wrapper, "sh", "-c", script
    )
    worker.said("timed out").ends(1)
    assert [is_gone(int(pid)) for pid in lines_of(lab.folder / "pids")] == [True, True]


def test_a_misbehaving_stream_handler_gets_nothing_acked(lab):
    lab.declare()
    lab.send(b"x" * 300_000)
    worker = lab.worker("a", "--max-attempts", 2, *stream("yes ok"))
    worker.ends(1)
    assert worker.records == []
    eventually(lambda: lab.ready() == 1)


def test_a_handler_may_ignore_a_large_body_and_flood_its_output(lab):
    lab.declare()
    lab.send(b"x" * 5_000_000)
    done = lab.run("consume", "q", "--count", 1, *sh("head -c 5000000 /dev/zero"))
    assert len(done.stdout) == 5_000_000 and lab.ready() == 0


def test_a_stream_handler_sees_the_end_of_its_input_before_the_worker_leaves(lab):
    lab.declare()
    lab.run("publish", "q", "--count", 3)
    script = "echo start >> seen; while read -r _; do echo ok; done; sleep 0.3; echo end >> seen"
    lab.worker("a", "--count", 3, *stream(script)).ends()
    assert lines_of(lab.folder / "seen") == ["start", "end"]


WAITS_FOR_GO = sh("echo $SACCTL_SEQ >> began; until [ -e go ]; do sleep 0.02; done")


def test_the_first_signal_lets_the_message_finish(lab):
    lab.declare()
    lab.run("publish", "q", "--count", 3)
    worker = lab.worker("a", "--prefetch", 3, *WAITS_FOR_GO)
    eventually(lambda: lines_of(lab.folder / "began"))
    worker.signal(signal.SIGINT)
    worker.begins_to_stop()
    (lab.folder / "go").touch()
    worker.ends()
    assert len(worker.records) == 1
    eventually(lambda: lab.ready() == 2)


@pytest.mark.parametrize("stop_timeout", ["1h", "500ms"])
def test_a_second_signal_or_the_stop_timeout_leaves_it_queued(lab, stop_timeout):
    lab.declare()
    lab.run("publish", "q", "--count", 3)
    worker = lab.worker("a", "--stop-timeout", stop_timeout, *WAITS_FOR_GO)
    eventually(lambda: lines_of(lab.folder / "began"))
    worker.signal(signal.SIGTERM)
    if stop_timeout == "1h":
        worker.begins_to_stop().signal(signal.SIGTERM)
    worker.ends()
    assert worker.records == []
    eventually(lambda: lab.ready() == 3)


def test_a_limit_that_drops_is_announced_and_refuses_stop(lab):
    lab.declare("quorum", "--arg", "x-delivery-limit=5")
    lab.worker("a", "--", "true").said("returned more than 5 times is dropped")
    assert "refused" in lab.run("consume", "q", "--max-attempts", 2, "--", "true", code=2).stderr


def test_the_example_state_machine_ignores_a_repeat(lab):
    lab.declare()
    events = (1, "placed"), (2, "paid"), (1, "placed"), (2, "paid"), (3, "shipped")
    lines = "\n".join(json.dumps({"order": "A", "version": v, "event": e}) for v, e in events)
    lab.run("publish", "q", "--lines", "-", input=lines)
    lab.worker("a", "--count", 5, "--stream", "--", ROOT / "examples/order_machine.py", "db").ends()
    rows = sqlite3.connect(lab.folder / "db").execute("SELECT * FROM orders").fetchall()
    assert rows == [("A", "shipped", 3)]


def test_a_stream_handler_that_ends_between_messages_has_failed_none(lab):
    lab.declare()
    lab.run("publish", "q", "--count", 20)
    script = "read -r _; echo ok; sleep 0.05"
    lab.worker("a", "--prefetch", 5, "--count", 20, "--max-attempts", 1, *stream(script)).ends()
    assert lab.verify("--strict")["messages"] == 20


PARK_AT_ONCE = "--max-attempts", 1, "--on-failure", "park"


@pytest.mark.parametrize("style", [sh, stream])
def test_a_handler_that_ends_while_its_worker_is_stalled_has_not_timed_out(lab, style):
    lab.declare()
    lab.run("publish", "q", "--count", 1)
    script = "read -r _; kill -STOP $PPID; (sleep 1.5; kill -CONT $PPID) & echo ok"
    worker = lab.worker("a", "--count", 1, "--timeout", 1, *PARK_AT_ONCE, *style(script))
    worker.ends()
    assert [record["outcome"] for record in worker.records] == ["done"]


def test_a_handler_that_cannot_be_started_has_failed_no_message(lab):
    lab.declare()
    handler = lab.folder / "handler"
    handler.write_text("#!/bin/sh\n")
    handler.chmod(0o755)
    worker = lab.worker("a", "--count", 1, *PARK_AT_ONCE, "--", handler)
    handler.chmod(0o644)
    lab.run("publish", "q", "--count", 1)
    worker.said("no attempt is counted", times=2)
    handler.chmod(0o755)
    worker.ends()
    assert [(record["outcome"], record["attempt"]) for record in worker.records] == [("done", 1)]


def test_a_handler_whose_output_nobody_reads_has_failed_no_message(lab):
    lab.declare()
    lab.run("publish", "q", "--count", 1)
    reader, writer = os.pipe()
    os.close(reader)
    worker = lab.start("consume", "q", "--count", 1, *PARK_AT_ONCE, "--", "cat", stdout=writer)
    os.close(writer)
    worker.said("nobody reads this worker's output").stop()
    eventually(lambda: lab.ready() == 1)


@pytest.mark.parametrize("size", [130_950, 131_030])
def test_a_message_with_no_room_for_notes_is_parked(lab, kind, size):
    lab.declare(kind)
    lab.send(b"big", headers={"h": "x" * size})
    # A quorum queue adds a header of its own to a message that has come back.
    holder = lab.plain("holder", reply=None)
    eventually(lambda: holder.bodies)
    holder.kill()
    worker = lab.worker("a", "--count", 1, *PARK_AT_ONCE, "--", "false")
    worker.wait_for("parked", "warning")
    assert worker.events("warning") == []
    reader = lab.worker("reader", "--count", 1, queue="q.parked")
    reader.ends()
    headers = reader.records[0]["headers"]
    assert len(headers["h"]) == size
    assert size > 131_000 or headers["sacctl-parked-routing-key"] == "q"
