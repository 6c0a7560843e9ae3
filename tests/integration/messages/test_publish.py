import json
import subprocess

import pytest

from tests.integration.harness import SACCTL, eventually, free_port

pytestmark = pytest.mark.any_version


@pytest.mark.quick
def test_the_sequence_is_numbered_persistent_and_padded(lab, kind):
    lab.declare(kind)
    run = lab.json("publish", "q", "--count", 3, "--size", 200)["run"]
    worker = lab.worker("a", "--count", 3)
    worker.ends()
    for seq, record in enumerate(worker.records, 1):
        assert json.loads(record["body"]) == {"run": run, "seq": seq, "total": 3}
        assert (
            record["headers"].items()
            >= {"sacctl-run": run, "sacctl-seq": seq, "sacctl-total": 3}.items()
        )
        assert (len(record["body"]), record["properties"]["delivery_mode"]) == (200, 2)
    assert len(worker.records) == 3


def test_keys_count_on_their_own_and_are_the_routing_key(lab, kind):
    lab.declare(kind)
    lab.run("publish", "q", "--count", 5, "--keys", 2)
    worker = lab.worker("a", "--count", 5)
    worker.ends()
    numbers = [(record["seq"], record["total"]) for record in worker.records]
    assert numbers == [(1, 3), (1, 2), (2, 3), (2, 2), (3, 3)]
    assert all(r["routing_key"] == r["key"] == json.loads(r["body"])["key"] for r in worker.records)
    assert lab.verify()["sequences"] == 2


@pytest.mark.parametrize(
    "content",
    [b"one\ntw\xc3\xb6\n", b"\xef\xbb\xbfone\r\n\r\n \r\ntw\xc3\xb6", b"one\rtw\xc3\xb6\r"],
)
@pytest.mark.quick
def test_lines_as_users_save_them(lab, content):
    lab.declare()
    (lab.folder / "in").write_bytes(content)
    assert lab.json("publish", "q", "--lines", "in")["confirmed"] == 2
    consumer = lab.plain("reader")
    eventually(lambda: consumer.bodies == [b"one", "twö".encode()])


def test_utf_16_is_named_as_the_cause(lab):
    lab.declare()
    (lab.folder / "in").write_text("one\n", encoding="utf-16")
    assert "UTF-16" in lab.run("publish", "q", "--lines", "in", code=2).stderr
    assert lab.ready() == 0


def test_a_slow_writers_lines_go_out_as_they_come_and_a_deleted_queue_is_noticed(lab):
    lab.declare()
    command = [SACCTL, "publish", "q", "--lines", "-", "--json"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, env=lab.env, text=True, **pipes) as publisher:
        print("first", file=publisher.stdin, flush=True)
        eventually(lambda: lab.ready() == 1)
        lab.api("DELETE", "queues", lab.vhost, "q")
        out, err = publisher.communicate("\nsecond\n")
    assert publisher.returncode == 4
    assert "up to line 1" in err
    assert json.loads(out)["refused"] == [3]


def test_a_missing_queue(lab):
    assert "no queue 'q'" in lab.run("publish", "q", code=4).stderr


def test_a_nack_names_what_was_confirmed_past_the_gap(lab):
    lab.declare("classic", "--arg", "x-max-length-bytes=20", "--arg", "x-overflow=reject-publish")
    done = lab.run("publish", "q", "--lines", "-", "--json", input=f"a\n{'b' * 50}\nc\n", code=3)
    tally = json.loads(done.stdout)
    assert (tally["confirmed_through"], tally["refused"]) == (1, [2])
    assert lab.ready() == 1 + len(tally["confirmed_past_gap"])
    assert ("past that gap: 3" in done.stderr) == (tally["confirmed_past_gap"] == [3])


def test_an_alarm_ends_it(lab):
    lab.declare()
    with lab.alarm():
        said = lab.run("publish", "q", "--timeout", "2s", code=3).stderr
        slow = lab.run("publish", "q", "--timeout", "2s", "--rate", 2, "--count", 9999, code=3)
    assert "blocks publishers" in slow.stderr
    assert "blocks publishers" in said and "perhaps queued: 1-100" in said


def test_a_silent_network_ends_it_and_nothing_is_sent_again(lab):
    lab.declare()
    relay = lab.relay()
    args = "--url", relay.url, "--url", lab.url, "--vhost", lab.vhost, "--timeout", 2, "--json"
    args = [arg.replace("%2F", lab.vhost) for arg in map(str, args)]
    publisher = lab.start("publish", "q", "--count", 10**5, "--rate", 500, *args)
    eventually(lambda: lab.ready() > 20)
    relay.flowing.clear()
    publisher.ends(3)
    tally = json.loads(publisher.out.read_text())
    assert tally["in_doubt"][0] == tally["confirmed"] + 1 and not tally["resent"]
    assert tally["confirmed"] <= lab.ready() <= tally["in_doubt"][-1]


def test_fails_over_to_the_next_node_in_order(lab):
    lab.declare()
    relay = lab.relay()
    dead = f"amqp://guest:guest@127.0.0.1:{free_port()}"
    urls = ",".join([dead, relay.url, lab.sandbox.urls[0]])
    publisher = lab.start("publish", "q", "--count", 20, "--rate", 5, "--url", urls)
    eventually(lambda: lab.ready() >= 2)
    relay.kill()
    publisher.said("going on at").ends()
    lab.worker("a", "--idle-timeout", 1).ends()
    assert lab.verify()["messages"] == 20


def test_a_carriage_return_inside_a_line_is_part_of_its_body(lab):
    lab.declare()
    (lab.folder / "in").write_bytes(b"a\rb\nc\n")
    lab.run("publish", "q", "--lines", "in")
    consumer = lab.plain("reader")
    eventually(lambda: consumer.bodies == [b"a\rb", b"c"])


def test_nothing_of_an_indented_array_is_sent_until_jq_has_split_it(lab):
    """C12."""
    lab.declare()
    array = json.dumps([{"order": 1}, {"order": 2}], indent=2)
    said = lab.run("publish", "q", "--lines", "-", input=array, code=2).stderr
    assert "jq -c '.[]'" in said and lab.ready() == 0
    lab.shell("jq -c '.[]' | sacctl publish q --lines -", input=array)
    assert lab.ready() == 2
