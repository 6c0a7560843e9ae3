"""Streams and super streams, which sacctl only looks at."""

import json
from contextlib import closing

import pytest

from tests.integration.harness import Sandbox, eventually, free_port, lines_of, no_api
from tests.integration.traffic import node_client

pytestmark = pytest.mark.rabbitmq(since="3.13")

PORT = free_port()


@pytest.fixture(scope="module")
def sandbox():
    config = f"stream.listeners.tcp.1 = 127.0.0.1:{PORT}\nstream.advertised_host = 127.0.0.1"
    with closing(Sandbox.set_up(config=config, plugins=["rabbitmq_stream_management"])) as sandbox:
        yield sandbox


def declare_stream(lab):
    with lab.channel() as channel:
        channel.queue_declare("q", durable=True, arguments={"x-queue-type": "stream"})


def consumer(lab, name, group, role="one", stream="q"):
    return node_client(lab, "stream.js", PORT, lab.vhost, role, stream, group, name)


def gist(status):
    active = status["active"] and status["active"]["connection_name"]
    return status["consumer_group"], status["state"], active, len(status["standbys"]), status["lag"]


def test_each_group_has_its_active_consumer_and_its_lag(lab):
    declare_stream(lab)
    lab.declare(queue="queue")
    slow = consumer(lab, "slow", "billing", "stall")
    consumer(lab, "next", "billing")
    lone = consumer(lab, "lone", "audit")
    watcher = lab.start("status", "--watch", "--json")

    def becomes(*wanted):
        def is_shown():
            statuses = json.loads([*lines_of(watcher.out)[-1:], '{"queues": []}'][0])["queues"]
            return [gist(each) for each in statuses if each["type"] == "stream"] == list(wanted)

        eventually(is_shown)

    lab.send(*[b"event"] * 10)  # Each is confirmed, and so a chunk of its own.
    becomes(("audit", "active", "lone", 0, 0), ("billing", "active", "slow", 1, 9))
    line = lab.run("check", "q", "--min-standbys", 0, "--max-backlog", 5, code=1).stdout
    assert line.startswith("SAC WARNING - q (billing): backlog-limit")
    hanging = lab.run("check", "q", "--min-standbys", 0, code=3).stdout  # S10.
    assert hanging.startswith("SAC UNKNOWN - q (billing): its consumer lags by 9")
    lab.run("check", "q", "--min-standbys", 0, "--ignore", "stuck")
    metrics = lab.run("status", "q", "--prometheus").stdout
    assert f'{{vhost="{lab.vhost}",queue="q",consumer_group="billing"}} 9\n' in metrics
    slow.kill()
    lab.run("wait", "q", "--active", "next")
    lone.kill()
    becomes(("audit", "no-consumers", None, 0, None), ("billing", "active", "next", 0, 0))
    assert "q (billing): next@127.0.0.1:" in lab.run("status", "q").stdout


def test_a_super_stream_is_its_partitions(lab):
    for name in "first", "second":
        consumer(lab, name, "billing", "super", "orders")
    lab.run("wait", "orders", "--standbys", 1)
    statuses = lab.json("status", "orders")["queues"]
    assert {each["name"]: gist(each) for each in statuses} == {
        "orders-0": ("billing", "active", "first", 1, 0),
        "orders-1": ("billing", "active", "second", 1, 0),
    }
    for words in ("consume", "orders"), ("handover", "orders", "--yes"), ("publish", "orders"):
        assert "is a super stream, and this command" in lab.run(*words, code=4).stderr


def test_the_other_commands_say_that_they_do_not_work_on_streams(lab):
    declare_stream(lab)
    lab.declare(queue="queue")
    assert lab.findings().keys() == {"no-consumer"}
    assert lab.status("q", env=no_api(), code=5)["state"] == "unconfirmed"
    assert [each["name"] for each in lab.json("status")["queues"]] == ["queue"]
    for words in (
        *((verb, "q") for verb in ("declare", "consume", "rebalance")),
        *((verb, "q", "--yes") for verb in ("handover", "peek", "park", "replay", "delete")),
        ("migrate", "q", "new", "--yes"),
        ("replay", "queue", "--from", "q", "--yes"),
        ("wait", "q", "--drained"),
    ):
        assert "does not work on streams" in lab.run(*words, code=4).stderr, words
