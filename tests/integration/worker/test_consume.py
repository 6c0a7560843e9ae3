import base64
import json
import os
import pty
import signal
import struct
import subprocess
from datetime import UTC, datetime
from decimal import Decimal

import pika
import pytest

from tests.integration.harness import eventually, free_port, lines_of


@pytest.mark.quick
def test_a_standby_that_starts_first_still_lets_the_primary_win(lab, kind):
    lab.declare(kind)
    lab.run("publish", "q", "--count", 20)
    standby = lab.worker("standby", "--standby", wait=False)
    primary = lab.worker("primary")
    standby.wait_for("joined")
    eventually(lambda: len(primary.records) == 20)
    assert standby.records == []


def test_a_lone_standby_takes_the_queue(lab):
    lab.declare()
    lab.run("publish", "q", "--count", 2)
    lab.worker("standby", "--standby", "--count", 2).said("no primary came").ends()
    assert lab.verify("--strict")["messages"] == 2


@pytest.mark.parametrize("prefetch", [1, 100])
def test_count_and_idle_timeout_leave_in_order(lab, kind, prefetch):
    lab.declare(kind)
    first = lab.worker("a", "--prefetch", prefetch, "--count", 703)
    second = lab.worker("b", "--prefetch", prefetch, "--count", 1)
    third = lab.worker("c", "--prefetch", prefetch, "--count", 700)
    lab.run("publish", "q", "--count", 1500)
    for worker in first, second, third:
        worker.ends()
    # It starts last, as a standby is idle for as long as the others take.
    lab.worker("d", "--prefetch", prefetch, "--idle-timeout", "3s").ends()
    assert [len(worker.records) for worker in lab.workers] == [703, 1, 700, 96]
    assert lab.verify("--strict")["verdict"] == "ok"


def test_prefetch_follows_the_others_on_a_quorum_queue(lab):
    lab.declare("quorum")
    plain = lab.plain("theirs", prefetch=7)
    lab.worker("a").wait_for("joined", prefetch=7)
    plain.kill()
    lab.worker("b").wait_for("joined", prefetch=7)
    lab.worker("c", "--prefetch", 3).said("--prefetch 3 differs")


@pytest.mark.parametrize("destination", ["| cat", "> /dev/null", "--log /dev/null | cat"])
def test_an_applications_message_stays_queued_with_nowhere_to_go(lab, kind, destination):
    lab.declare(kind)
    lab.run("publish", "q", "--count", 2)
    lab.send(b"precious \x1b[2J")
    said = lab.shell(f"set -o pipefail; sacctl consume q --prefetch 9 {destination}", code=2).stderr
    assert r"precious \x1b[2J" in said and "--drain" in said
    eventually(lambda: lab.ready() == 1)


@pytest.mark.quick
@pytest.mark.parametrize("destination", ["> out", "--log out >/dev/null", "--drain | cat > out"])
def test_a_file_or_drain_takes_it(lab, destination):
    lab.declare()
    lab.send(b"precious", message_id="m-1")
    lab.shell(f"set -o pipefail; sacctl consume q --count 1 {destination}")
    (record,) = map(json.loads, lines_of(lab.folder / "out"))
    assert (record["body"], record["properties"]["message_id"]) == ("precious", "m-1")
    assert lab.ready() == 0


def test_a_full_disk_leaves_the_message_queued(lab):
    lab.declare()
    lab.run("publish", "q", "--count", 3)
    assert "No space left" in lab.run("consume", "q", "--log", "/dev/full", code=2).stderr
    eventually(lambda: lab.ready() == 3)


def test_head_takes_one_message_however_late_it_starts(lab, kind):
    lab.declare(kind)
    lab.run("publish", "q", "--count", 50)
    reader, writer = os.pipe()
    worker = lab.start("consume", "q", "--prefetch", 20, stdout=writer).wait_for("active")
    os.close(writer)
    eventually(lambda: lab.status()["unacked"] == 20)
    head = subprocess.Popen(["head", "-1"], stdin=reader, stdout=subprocess.PIPE)
    os.close(reader)
    assert json.loads(head.communicate()[0])["seq"] == 1
    worker.ends()
    eventually(lambda: lab.ready() == 49)


def test_refuses_a_plain_queue_by_the_api_or_over_amqp(lab, kind):
    with lab.channel() as channel:
        arguments = {"x-queue-type": kind, "x-max-length": 9, "x-dead-letter-exchange": "it's"}
        channel.queue_declare("plain", durable=True, arguments=arguments)
    lab.declare(kind, "--arg", "x-max-length=9")
    no_api = "--api", f"http://127.0.0.1:{free_port()}"
    for args in (), no_api, (*no_api, "--assume-sac"):
        assert "not a single-active" in lab.run("consume", "plain", *args, code=4).stderr
    lab.run("consume", "q", *no_api, "--idle-timeout", "100ms")


def test_needs_assume_sac_where_nothing_can_tell(lab):
    lab.declare()
    lab.run("publish", "q", "--count", 2)
    reader = lab.user(read="^q$")
    assert "--assume-sac" in lab.run("consume", "q", env=reader, code=5).stderr
    worker = lab.worker("a", "--assume-sac", "--count", 2, env=reader)
    worker.said("cannot answer status").ends()
    assert len(worker.records) == 2


class RawHeaders(pika.BasicProperties):
    """pika will not encode what it cannot decode, so hand it the table's bytes."""

    def __init__(self, table):
        super().__init__()
        self._table = table

    def encode(self):
        return [struct.pack(">HI", self.FLAG_HEADERS, len(self._table)), self._table]


def nested(depth):
    value = b"t\x01"
    for _ in range(depth):
        value = b"A" + struct.pack(">I", len(value)) + value
    return value


def test_no_message_is_dropped_or_crashes_it(lab, kind):
    lab.declare(kind)
    when = datetime(2020, 1, 2, tzinfo=UTC)
    headers = {
        b"\xff": b"\xfe\0",
        "d": Decimal("1.5"),
        "t": when,
        "n": [None, {"a": 2**40}],
        "z": "\0é",
    }
    lab.send(b"", b"\xff\x00", headers=headers)
    with lab.channel() as channel:
        channel.confirm_delivery()
        channel.basic_publish(
            "", "q", b"deep", RawHeaders(b"\x04deep" + nested(200) + b"\x01bt\x01")
        )
    # Over pika's own cap, where the broker takes that much.
    large = b"x" * (70 if lab.version < (4,) and kind == "classic" else 15) * 2**20
    lab.send(large)
    worker = lab.worker("a", "--count", 4)
    worker.ends()
    empty, binary, deep, last = worker.records
    assert (empty["body"], binary["body_base64"], last["body"]) == ("", "/wA=", large.decode())
    assert binary["headers"] == {
        "\\xff": {"base64": "/gA="},
        "d": "1.5",
        "t": "2020-01-02T00:00:00+00:00",
        "n": [None, {"a": 2**40}],
        "z": "\0é",
    }
    assert base64.b64decode(deep["headers"]["deep"]["amqp_base64"]) == nested(200)
    assert deep["headers"]["b"] is True


def on_terminal(lab, *args):
    screen, terminal = pty.openpty()
    process = lab.start(*args, stdout=terminal, env={"NO_COLOR": "1", "TERM": "dumb"})
    os.close(terminal)
    with open(screen, "rb", buffering=0) as reader:
        shown = b""
        try:
            while chunk := reader.read(4096):
                shown += chunk
        except OSError:
            process.ends()
    return shown.decode()


def test_an_escape_sequence_never_reaches_the_terminal(lab):
    hostile = "\x1b]0;owned\x07 \x9b2J \u202e [red]:smile:"
    tame = r"\x1b]0;owned\x07 \x9b2J \u202e [red]:smile:"
    lab.declare()
    lab.send(hostile.encode(), hostile.encode())
    assert tame in on_terminal(lab, "consume", "q", "--drain", "--count", 1)
    piped = lab.run("consume", "q", "--drain", "--count", 1).stdout
    assert piped.isascii() and json.loads(piped)["body"] == hostile
    lab.plain(hostile)
    assert tame in on_terminal(lab, "status", "q")
    for form in ["--active"], ["--json"], ["--prometheus"], []:
        assert not set(lab.run("status", "q", *form).stdout) & set("\x1b\x07\x9b\u202e")


def test_a_deleted_queue_ends_active_and_standby(lab, kind):
    lab.declare(kind)
    workers = [lab.worker("a"), lab.worker("b")]
    lab.api("DELETE", "queues", lab.vhost, "q")
    for worker in workers:
        worker.said("was deleted").ends(4)


def test_a_log_that_a_kill_cut_off_is_continued_on_a_new_line(lab):
    lab.declare()
    lab.run("publish", "q", "--count", 3)
    log = lab.folder / "log"
    log.write_text('{"v":1,"queue":"q","consu')
    worker = lab.start("consume", "q", "--log", log)
    eventually(lambda: len(lines_of(log)) == 4)
    worker.signal(signal.SIGINT)
    worker.ends()
    assert lab.json("verify", log).items() >= {"messages": 3, "cut_lines": 1}.items()


@pytest.mark.parametrize("queue", ["a/b %41 #?+", "orders[eu] zürich 注文"])
def test_odd_names_work_in_every_command(lab, kind, queue):
    lab.declare(kind, queue=queue)
    first, second = lab.worker("a [1]", queue=queue), lab.worker("b/é", queue=queue)
    lab.load(queue)
    first.handles()
    assert queue in lab.run("status", queue).stdout
    assert [each["name"] for each in lab.json("status")["queues"]] == [queue]
    assert queue in lab.run("check", queue).stdout
    lab.run("handover", queue, "--yes")
    lab.run("wait", queue, "--active", "b/é")
    second.handles()
    assert lab.verify_load("--strict", queue=queue)["failovers"][0]["queue"] == queue


def test_closed_or_full_streams_lose_nothing(lab):
    lab.declare()
    lab.send(b"precious")
    assert "no handler or file" in lab.shell("sacctl consume q >&- <&-", code=2).stderr
    assert "No space left" in lab.shell("sacctl status q > /dev/full", code=2).stderr
    eventually(lambda: lab.ready() == 1)
