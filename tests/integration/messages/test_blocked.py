"""Message 5 of 30 is bad. `peek` and `park` get the queue moving, whoever consumes it."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.integration.harness import SACCTL, eventually, lines_of, no_api, sh

CRASHES = sys.executable, Path(__file__).parents[1] / "crashing_consumer.py"
FAILS = sh('n=$(cat); [ "$n" != 5 ] && echo $n >> seen')
GOOD = [str(number) for number in range(1, 31) if number != 5]


def send_thirty(lab, queue="q"):
    with lab.channel() as channel:
        channel.confirm_delivery()
        for number in map(str, range(1, 31)):
            properties = lab.properties(message_id=f"id-{number}", delivery_mode=2)
            channel.basic_publish("", queue, number, properties)


def crashing(lab, after=0, rest=0.3):
    """An application that dies so long `after` it gets message 5, and restarts after a `rest`."""
    once = '"$@" 2>/dev/null & p=$!; trap "kill $p; exit" TERM; wait $p'
    loop = f"while :; do {once}; sleep {rest}; done"
    return lab.start("-c", loop, "sh", *CRASHES, lab.url, "seen", after, program="sh")


def seen(lab):
    return lines_of(lab.folder / "seen")


def peek_and_park(lab, *options):
    (head,) = lab.json("peek", "q", "--yes", *options)["messages"]
    assert (head["body"], head["finished"], head["outcome"]) == ("5", None, None)
    assert lab.json("park", "q", "--yes", "--id", "id-5", *options)["parked"]["body"] == "5"
    assert lab.ready("q.parked") == 1


def retrying(lab, *options):
    workers = [lab.worker(name, *options, *FAILS) for name in "abc"]
    send_thirty(lab)
    return workers[0].wait_for("failed", attempt=2)


@pytest.mark.quick
@pytest.mark.parametrize("prefetch", [1, 10])
def test_a_retrying_worker(lab, kind, prefetch):
    lab.declare(kind)
    first = retrying(lab, "--prefetch", prefetch)
    peek_and_park(lab)
    eventually(lambda: len(first.records) == 30)
    assert seen(lab) == GOOD
    assert lab.status()["parked"] == 1
    first.stop()
    lab.run("wait", "q", "--active", "b", "--timeout", 20)


def test_a_crash_loop(lab, kind):
    lab.declare(kind)
    send_thirty(lab)
    looping = crashing(lab)
    try:
        found = eventually(lambda: lab.findings("q", "--no-wait").get("crash-loop"))
        assert "sacctl peek q" in found["fix"]
        peek_and_park(lab, *["--prefetch", 10] * (kind == "quorum" and lab.version < (4,)))
        eventually(lambda: len(seen(lab)) >= 29)
    finally:
        looping.signal(signal.SIGTERM)
    assert seen(lab) == GOOD


@pytest.mark.parametrize("how", ["hangs", "nacks"])
def test_a_consumer_that_keeps_the_role(lab, kind, how):
    lab.declare(kind)
    handled = []

    def start():
        has_hung = []

        def reply(body):
            if body == b"5" or (has_hung and how == "hangs"):
                has_hung.append(body)
                return "nack" if how == "nacks" else None
            handled.append(body.decode())
            return "ack"

        consumer = lab.plain(None, prefetch=10 if how == "hangs" else 1, reply=reply)
        return eventually(lambda: has_hung or lab.ready() == 0) and consumer

    send_thirty(lab)
    start()
    if how == "hangs":
        assert "--force" in lab.run("peek", "q", "--yes", code=1).stderr
    assert lab.json("peek", "q", "--yes", "--force")["messages"][0]["body"] == "5"
    start()
    done = lab.run("park", "q", "--yes", "--force", "--id", "id-5")
    assert "This closes:" in done.stderr and "message 'id-5'" in done.stdout
    start()
    eventually(lambda: len(handled) >= 29)
    assert handled == GOOD


def test_a_hung_worker_needs_force_and_is_active_again_afterwards(lab):
    lab.declare()
    hangs = sh('n=$(cat); [ "$n" != 5 ] || sleep 999; echo $n >> seen')
    first, _ = (lab.worker(name, *hangs) for name in "ab")
    send_thirty(lab)
    eventually(lambda: len(first.records) == 4)
    lab.run("park", "q", "--yes", "--force")
    eventually(lambda: len(first.records) == 30)
    assert seen(lab) == GOOD


def test_an_applications_queue_after_twenty_crashes(lab):
    lab.theirs("quorum")
    send_thirty(lab)
    for _ in range(20):
        lab.run(*CRASHES[1:], lab.url, "seen", program=CRASHES[0], code=1)
    options = ["--yes"]
    if lab.version >= (4,):
        lift = lab.run("peek", "q", *options, code=1).stderr.splitlines()[-1]
        assert "cannot be read" in lab.run("peek", "q", *options, env=no_api(), code=5).stderr
        lab.fix({"fix": lift})
    else:
        assert "--prefetch" in lab.run("peek", "q", *options, code=2).stderr
        options += "--prefetch", 10
    shown = lab.json("peek", "q", "--count", 50, *options)["messages"]
    assert [each["body"] for each in shown] == [str(number) for number in range(5, 15)]
    assert "returned 2" in lab.run("park", "q", *options).stderr
    lab.run("replay", "q", "--yes")
    worker = lab.worker("a", "--count", 26, "--prefetch", 10)
    worker.ends()
    assert [each["body"] for each in worker.records] == [*GOOD[4:], "5"]


def test_park_takes_no_other_message(lab):
    lab.declare()
    assert "empty" in lab.run("park", "q", "--yes", code=1).stderr
    assert lab.json("peek", "q", "--yes") == {"messages": []}
    lab.run("park", "q", code=2)
    slow = lab.worker("a", *sh("until [ -e go ]; do sleep 0.02; done"))
    send_thirty(lab)
    parking = lab.start("park", "q", "--yes")
    slow.begins_to_step_aside()
    (lab.folder / "go").touch()
    parking.said("has moved on").ends(1)
    eventually(lambda: len(slow.records) == 30)
    slow.stop()
    lab.send(b"good", message_id="good")
    assert "not 'bad'" in lab.run("park", "q", "--yes", "--id", "bad", code=1).stderr
    assert lab.status()["parked"] == 0 and lab.ready() == 1


def test_the_brokers_permissions_decide(lab):
    lab.declare()
    lab.send(b"secret")
    lab.run("peek", "q", "--yes", env=lab.user("management"), code=3)
    reader = lab.user("management", read="^q$")
    assert "secret" in lab.run("peek", "q", "--yes", env=reader).stdout
    lab.run("park", "q", "--yes", env=reader, code=3)
    eventually(lambda: lab.ready() == 1)
    parker = lab.user("management", r"\.parked$", r"^amq\.default$", "^q$")
    lab.run("park", "q", "--yes", env=parker)


def test_leaving_would_delete_an_auto_delete_queue(lab):
    with lab.channel() as channel:
        arguments = {"x-single-active-consumer": True}
        channel.queue_declare("q", durable=True, auto_delete=True, arguments=arguments)
    lab.send(b"precious")
    lab.run("peek", "q", "--yes", code=4)
    assert lab.ready() == 1


def test_json_is_pretty_and_binary_is_safe(lab):
    lab.declare()
    lab.send(b'{"n":1.10,"a":[1]}', b"\xff\x1b[2J", b"\x1b[2J", headers={"h": "\x1b[2J"})
    shown = lab.run("peek", "q", "--yes", "--count", 3).stdout
    assert '{\n  "n": 1.10,\n' in shown and "ff 1b 5b" in shown and "\x1b" not in shown


def test_a_groups_one_blocked_partition_is_found(lab):
    lab.declare("classic", "--partitions", 4)
    worker = lab.worker("a", *sh('[ "$SACCTL_QUEUE" != q.2 ] || [ "$SACCTL_MESSAGE_ID" != id-5 ]'))
    assert "none is blocked" in lab.run("peek", "q", "--yes", code=2).stderr
    send_thirty(lab, "q.2")
    worker.wait_for("failed", attempt=2)
    assert lab.json("park", "q", "--yes")["queue"] == "q.2.parked"
    eventually(lambda: len(worker.records) == 30)
    worker.stop()
    assert lab.json("replay", "q", "--yes")["replayed"] == 1 == lab.ready("q.2")


def test_a_parked_queue_needs_no_consumer_and_shows_on_its_own(lab):
    lab.declare()
    retrying(lab)
    lab.run("park", "q", "--yes")
    assert lab.run("check").stdout.startswith("SAC OK")
    assert lab.run("check", "q.parked").stdout.startswith("SAC OK")
    assert re.search(r'sacctl_parked\{.*queue="q"\} 1\n', lab.run("status", "--prometheus").stdout)
    found = lab.findings()["parked"]
    for worker in lab.workers:
        worker.stop()
    lab.fix(found, "--yes")
    assert "parked" not in lab.findings()


def test_peek_park_and_replay_in_a_row_keep_the_other_messages_order(lab):
    lab.declare("quorum", queue="orders")
    handler = lab.folder / "handle-order"
    handler.write_text(
        '#!/bin/sh\nn=$(cat); [ "$n" != 5 ] || [ -e mended ] || exit 1; echo $n >> seen'
    )
    handler.chmod(0o700)
    for name in "worker-a", "worker-b":
        lab.worker(name, "--", "./handle-order", queue="orders")
    send_thirty(lab, "orders")
    lab.workers[0].wait_for("failed", attempt=2)
    lab.run("peek", "orders", "--yes")
    lab.run("park", "orders", "--id=id-5", "--yes")
    (lab.folder / "mended").touch()
    lab.run("replay", "orders", "--yes")
    lab.run("wait", "orders", "--drained")
    assert seen(lab) == [*GOOD, "5"]
    assert json.loads(lab.run("status", "orders", "--json").stdout)["queues"][0]["parked"] == 0


@pytest.mark.parametrize("verb", ["peek", "park"])
def test_returned_messages_that_came_after_the_count_keep_their_order(lab, verb):
    lab.declare("quorum")
    send_thirty(lab)
    keyboard, terminal = os.openpty()
    command = [SACCTL, verb, "q", "--prefetch", "3", "--force"]
    gate = lab.relay()
    env = lab.env | {"SACCTL_URL": gate.url}
    # Hold the look back at its subscription, until a consumer has come and crashed.
    subscribing = threading.Event()

    def on_request(data):
        if b"sacctl-look" in data and not subscribing.is_set():
            subscribing.set()
            lab.run(*CRASHES[1:], lab.url, "seen", program=CRASHES[0], code=1)

    gate.on_request = on_request
    os.write(keyboard, b"y\n")
    assert subprocess.run(command, env=env, stdin=terminal, capture_output=True).returncode == 0
    left = [str(number) for number in range(5 + (verb == "park"), 31)]
    worker = lab.worker("a", "--count", len(left))
    worker.ends()
    assert [record["body"] for record in worker.records] == left


@pytest.mark.parametrize(
    ("arguments", "properties"),
    [({"message_ttl": 1000}, {}), ({"max_length": 1}, {}), ({}, {"expiration": "1000"})],
)
def test_a_head_that_would_not_survive_its_return_is_left_alone(lab, arguments, properties):
    lab.theirs("classic", **arguments)
    worker = lab.worker("a", *sh("[ -e mended ]"))
    lab.send(b"held", **properties)
    worker.wait_for("failed", attempt=1)
    lab.send(b"next")
    worker.wait_for("failed", attempt=5)
    lab.run("peek", "q", "--yes", code=1)
    (lab.folder / "mended").touch()
    assert eventually(lambda: worker.records)[0]["body"] == "held"


def test_the_head_of_a_queue_that_has_just_filled_up_in_bytes_is_left_alone(lab):
    lab.theirs("classic", max_length_bytes=1000)
    worker = lab.worker("a", *sh("[ -e mended ]"))
    lab.send(b"held")
    worker.wait_for("failed", attempt=1)
    # The next report is 5 s away, and until then the queue looks almost empty.
    eventually(lambda: lab.api("GET", "queues", lab.vhost, "q").get("message_bytes") == 4)
    lab.send(*[b"%100d" % number for number in range(10)])
    assert "could be lost" in lab.run("peek", "q", "--yes", code=1).stderr
    (lab.folder / "mended").touch()
    assert eventually(lambda: worker.records)[0]["body"] == "held"


def test_a_queue_far_from_its_limit_in_bytes_can_be_peeked_at(lab):
    lab.theirs("classic", max_length_bytes=10**6)
    retrying(lab)
    assert lab.json("peek", "q", "--yes")["messages"][0]["body"] == "5"


def test_messages_with_no_id_are_not_mistaken_for_each_other(lab):
    lab.declare()
    slow = lab.worker("a", "--prefetch", 5, *sh("until [ -e go ]; do sleep 0.02; done"))
    lab.send(b"slow", b"good")
    parking = lab.start("park", "q", "--yes")
    slow.begins_to_step_aside()
    (lab.folder / "go").touch()
    parking.said("has moved on").ends(1)


def printed_park(lab, *options):
    """The words of the command that `peek` ends with."""
    return shlex.split(lab.run("peek", "q", "--yes", *options).stdout.splitlines()[-1])[1:]


def test_a_message_with_no_id_is_parked_by_its_identity(lab, kind):
    lab.declare(kind)
    worker = lab.worker("a", "--prefetch", 10, *sh('[ "$(cat)" = good ]'))
    lab.send(b"bad", b"also bad", b"good")
    (failed, *_) = worker.wait_for("failed").events("failed")
    park = printed_park(lab)
    assert park[2] == f"--id={failed['identity']}" and failed["message_id"] is None
    assert failed["identity"] in failed["message"]
    assert park[2] in eventually(lambda: lab.findings().get("retrying"))["fix"]
    parked = lab.json(*park, "--yes")["parked"]
    assert (parked["body"], parked["identity"]) == ("bad", failed["identity"])
    assert "its id is not" in lab.run(*park, "--yes", code=1).stderr
    assert lab.ready("q.parked") == 1


@pytest.mark.any_version
def test_of_two_parks_at_once_the_second_refuses_even_an_equal_message(lab):
    lab.declare()
    worker = lab.worker("a", "--prefetch", 10, *sh("[ -e mended ]"))
    lab.send(b"same", b"same")
    worker.wait_for("failed")
    gate, subscribing, go_on = lab.relay(), threading.Event(), threading.Event()

    def on_request(data):
        if b"sacctl-look" in data:
            subscribing.set()
            go_on.wait(60)

    gate.on_request = on_request
    first = lab.start("park", "q", "--yes", env={"SACCTL_URL": gate.url})
    assert subscribing.wait(60)
    second = lab.run("park", "q", "--yes", code=None)
    go_on.set()
    assert second.returncode == 1 and "another sacctl command" in second.stderr
    first.ends()
    assert lab.ready("q.parked") == 1


@pytest.mark.any_version
def test_park_does_not_guess_what_a_consumer_that_acks_early_hangs_on(lab):
    lab.declare()
    send_thirty(lab)
    # It has acked 3, hangs on it, and holds 4 to 7.
    lab.plain("early", prefetch=4, reply=lambda body: "ack" if int(body) <= 3 else None)
    eventually(lambda: lab.ready() == 23)
    refused = lab.run("park", "q", "--force", "--yes", code=1).stderr
    assert "no way to know which message" in refused and "This closes" not in refused
    shown = lab.run("peek", "q", "--force", "--yes").stdout
    assert "message 'id-4'" in shown and "no way to know which message" in shown
    # The look has closed it, so now no consumer is in sight.
    assert "no way to know" in lab.run("park", "q", "--force", "--yes", code=1).stderr
    lab.run("park", "q", "--force", "--yes", "--id", "id-3", code=1)
    eventually(lambda: lab.ready() == 27)


def test_an_alarm_is_named_and_no_worker_is_blamed(lab):
    lab.declare()
    lab.declare(queue="unused")
    worker = lab.worker("a", "--", "false")
    lab.send(b"bad")
    lab.send(b"waiting", queue="unused")
    worker.wait_for("failed")
    with lab.alarm():
        eventually(lambda: "broker-alarm" in lab.findings("q", "--no-wait"))
        for words in ["peek", "q"], ["park", "q"], ["park", "q", "--force"], ["park", "unused"]:
            said = lab.run(*words, "--yes", code=3).stderr
            assert "memory alarm" in said and "--force" not in said and "This closes" not in said
        assert "low on memory" in lab.run("peek", "q", "--yes", env=no_api(), code=3).stderr
        assert "waiting" in lab.run("peek", "unused", "--yes").stdout
    eventually(lambda: "broker-alarm" not in lab.findings("q", "--no-wait"))


def test_nothing_is_parked_where_a_policy_would_lose_it(lab):
    lab.api("PUT", "policies", lab.vhost, "all", pattern="^q", definition={"expires": 600000})
    lab.declare()
    lab.send(b"bad")
    lift = lab.run("park", "q", "--yes", code=1).stderr.splitlines()[-1]
    lab.fix({"fix": lift})
    lab.run("park", "q", "--yes")
