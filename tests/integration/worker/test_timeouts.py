"""The consumer timeout measures work and not waiting, and rejoins stay within a delivery limit."""

import json
from itertools import islice

import pytest
import requests

from tests.integration.harness import Accounts, eventually, free_port, lines_of, no_api, sh

# Before 3.12 only the broker's own timeout exists. Tests that set the queue's give it the same.
pytestmark = [
    pytest.mark.each_version,
    pytest.mark.broker(
        config="consumer_timeout = 2000",
        evaluate="application:set_env(rabbit, channel_tick_interval, 200).",
    ),
]
FAILS_ON_2 = sh("[ $SACCTL_SEQ != 2 -o -e mended ] && echo $SACCTL_SEQ >> seen")


def declare(lab, kind="quorum", timeout=2000, limit=None):
    """As an application does: 4.x limits a quorum queue's deliveries, and on 3.x a policy can."""
    has_own = lab.version >= (3, 12) and (kind == "quorum" or lab.version < (4, 3))
    lab.theirs(kind, **({"consumer_timeout": timeout} if has_own else {}))
    if kind == "quorum" and (limit or lab.version < (4,)):
        lab.policy({"delivery-limit": limit or 20})


def seen(lab, count):
    eventually(lambda: len(lines_of(lab.folder / "seen")) >= count, 120)
    return list(map(int, lines_of(lab.folder / "seen")))


def is_ready(port):
    with requests.Session() as session:
        session.trust_env = False
        return session.get(f"http://127.0.0.1:{port}/ready", timeout=30).ok


def test_a_healthy_backlog_of_one_key_is_finished_with_no_return(lab, kind):
    declare(lab, kind)
    lab.run("publish", "q", "--count", 24, "--keys", 1)
    worker = lab.worker("a", "--parallel", 8, "--key", "key", "--count", 24, *sh("sleep 0.3"))
    worker.ends()
    assert [(each["seq"], each["redelivered"]) for each in worker.records] == [
        (seq, False) for seq in range(1, 25)
    ]
    eventually(lambda: lab.status(code=None)["unacked"] == 0)
    assert lab.ready() == 0


def test_no_attempt_is_cut_off_for_the_time_that_others_waited(lab, kind):
    declare(lab, kind)
    lab.run("publish", "q", "--count", 10)
    worker = lab.worker("a", "--prefetch", 20, "--count", 10, *sh("sleep 0.7"))
    worker.ends()
    assert not worker.events("interrupted") + worker.events("failed") + worker.events("lost")


def test_what_waited_beyond_the_timeout_is_still_queued_after_a_crash(lab, kind):
    declare(lab, kind)
    lab.run("publish", "q", "--count", 20)
    first = lab.worker("a", "--prefetch", 20, *sh("sleep 0.5")).handles(6)
    first.kill()
    second = lab.worker("b", "--prefetch", 20, "--", "true")
    eventually(lambda: second.records and second.records[-1]["seq"] == 20)
    verdict = lab.verify()
    assert verdict["messages"] == 20 and verdict["repeated"] <= 1


def test_a_failure_policy_fires_although_it_takes_longer_than_the_timeout(lab):
    declare(lab)
    lab.run("publish", "q", "--count", 1)
    policy = "--timeout", "500ms", "--max-attempts", 5, "--on-failure", "park"
    worker = lab.worker("a", "--count", 1, *policy, "--", "sleep", 999)
    worker.ends()
    assert [(each["outcome"], each["attempt"]) for each in worker.records] == [("parked", 5)]


@pytest.mark.rabbitmq(since="3.12")
@pytest.mark.parametrize("prefetch", [1, 5])
def test_a_failing_message_is_kept_within_the_limit_and_passed_by_none(lab, prefetch):
    # Long enough for the holder to pause the broker's clock in time, also on a busy machine.
    declare(lab, timeout=1500)
    ports = free_port(), free_port()
    workers = [
        lab.worker(name, "--prefetch", prefetch, "--listen", port, *FAILS_ON_2)
        for name, port in zip("ab", ports, strict=True)
    ]
    lab.run("publish", "q", "--count", 8)
    for worker, port in zip(workers, ports, strict=True):
        worker.said("No further worker joins")
        assert not is_ready(port)
    finding = lab.findings()["at-delivery-limit"]
    assert all(finding["fix"] in worker.err.read_text() for worker in workers)
    assert "First: sacctl fix q" in lab.run("handover", "q", "--yes", code=1).stderr
    (lab.folder / "mended").touch()
    assert seen(lab, 8) == list(range(1, 9))
    eventually(lambda: all(map(is_ready, ports)))


def near_the_limit(lab):
    """Restart a worker on a failing message until it leaves a mark."""
    lab.run("publish", "q", "--count", 4)
    while True:
        worker = lab.worker("old", "--prefetch", 4, *FAILS_ON_2).wait_for("failed")
        worker.stop()
        if "No further worker joins" in worker.err.read_text():
            return


def test_restarted_workers_spend_no_return_and_go_on_when_the_limit_is_lifted(lab):
    declare(lab, timeout=10**6, limit=8)
    near_the_limit(lab)
    for _ in range(4):
        restarted = lab.worker("new", *FAILS_ON_2, wait=False).said("No further worker joins")
        restarted.stop()
        assert restarted.events("joined") == []
    last = lab.worker("last", "--prefetch", 4, *FAILS_ON_2, wait=False).said(
        "No further worker joins"
    )
    findings = lab.findings()
    assert "no-consumer" not in findings
    (lab.folder / "mended").touch()
    lab.fix(findings["at-delivery-limit"])
    assert seen(lab, 4) == [1, 2, 3, 4]
    last.said("has been lifted")
    eventually(lambda: "sacctl.limit." not in json.dumps(lab.api("GET", "exchanges", lab.vhost)))


@pytest.mark.long
def test_a_limit_that_an_argument_sets_is_left_by_a_migration(lab):
    lab.theirs("quorum", delivery_limit=8)
    with lab.channel() as channel:
        channel.queue_bind("q", "amq.direct", "orders")
    near_the_limit(lab)
    (lab.folder / "mended").touch()
    lab.worker("new", "--prefetch", 4, *FAILS_ON_2, wait=False).said("sacctl migrate")
    lab.fix(lab.findings()["at-delivery-limit"], "--yes")
    assert seen(lab, 4) == [1, 2, 3, 4]


def test_a_migration_lets_no_worker_in_that_would_drop_a_message(lab):
    lab.theirs("quorum", delivery_limit=2)
    with lab.channel() as channel:
        channel.queue_bind("q", "amq.direct", "orders")
    near_the_limit(lab)
    lab.worker("new", *FAILS_ON_2, wait=False).said("No further worker joins")
    migration = lab.start("migrate", "q", "q-v2", "--yes", "--watch-for", 0)
    migration.said("one more return would drop").said("is at its delivery limit")
    assert lab.ready() == 3


@pytest.mark.rabbitmq(since="4.3")
def test_the_timeout_takes_nothing_from_a_peek(lab):
    lab.declare("quorum", "--arg", "x-consumer-timeout=1")
    lab.run("publish", "q", "--count", 3)
    lab.run("park", "q", "--yes", "--prefetch", 3)
    assert [each["seq"] for each in lab.json("peek", "q", "--yes")["messages"]] == [2]


@pytest.mark.rabbitmq(since="4.0")
def test_a_limit_that_cannot_be_read_counts_as_the_default(lab):
    declare(lab, timeout=10**6)
    lab.run("publish", "q", "--count", 4)
    for _ in range(15):
        with lab.channel() as channel:
            assert len(list(islice(channel.consume("q"), 4))) == 4
    worker = lab.worker("a", "--prefetch", 4, *FAILS_ON_2, env=no_api())
    worker.said("cannot read policies")
    (lab.folder / "mended").touch()
    assert seen(lab, 4) == [1, 2, 3, 4]


def test_a_key_stays_held_through_consumer_timeouts(lab, kind):
    declare(lab, kind)
    accounts = Accounts(lab)
    worker = accounts.worker("a", "--retry-max", "1s")
    accounts.hold(worker)
    worker.wait_for("failed", times=len(worker.events("failed")) + 4)
    accounts.fix()
    accounts.wait_for()
    assert not worker.events("lost") + worker.events("left")


def test_a_long_pause_returns_a_message_at_most_once_for_each_worker(lab):
    lab.theirs("quorum", delivery_limit=5)
    workers = [lab.worker(name) for name in "ab"]
    lab.run("pause", "q", "--yes", "--for", "20s")
    until = lab.status()["paused"]["until"]
    lab.send(b"first", b"second")

    def records():
        return [record for worker in workers for record in worker.records]

    eventually(lambda: len(records()) == 2)
    assert [each["body"] for each in records()] == ["first", "second"]
    assert records()[0]["started"] >= until
    returns = sum(len(worker.events("lost")) for worker in workers)
    assert returns == (2 if lab.version >= (4, 3) else 0)
