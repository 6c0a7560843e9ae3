"""Each finding is produced on a real broker, and its fix, if a command, clears it."""

import shlex

import pytest

from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.queues import Queue
from tests.integration.harness import SAC, eventually


def finding(lab, code, *args):
    return eventually(lambda: lab.findings("q", *args).get(code))


def start_the_fix(lab, found, env=None):
    words = shlex.split(found["fix"].replace("YOUR-HANDLER", "true"), comments=True)
    return lab.start(*words[1:], env=env).wait_for("joined")


def test_from_nobody_to_healthy(lab, kind):
    lab.declare(kind)
    assert finding(lab, "no-consumer")["fix"] == (
        "# start its consumers, or restart any that still run but have lost their connection"
    )
    lab.worker("first", "--", "true")
    start_the_fix(lab, finding(lab, "no-standby"))
    found = finding(lab, "one-host")
    assert lab.run("check", "q").stdout.startswith("SAC OK")
    start_the_fix(lab, found, env={"SACCTL_HOST_NAME": "elsewhere"})
    status = lab.status()
    assert (status["state"], status["findings"]) == ("active", [])


KEPT = {
    "x-dead-letter-exchange": "kept",
    "x-max-length-bytes": 10**9,
    "x-overflow": "reject-publish",
}


@pytest.mark.parametrize(
    ("code", "kind", "arguments", "flags"),
    [
        *(
            (code, kind, arguments, {})
            for kind in ("classic", "quorum")
            for code, arguments in [
                ("misspelt-argument", {"x-single-active-consumers": True}),
                ("misspelt-argument", {"single_active_consumer": True}),
                ("message-ttl", SAC | {"x-message-ttl": 5000}),
                ("queue-expires", SAC | {"x-expires": 600000}),
            ]
        ),
        ("message-priority", "classic", SAC | {"x-max-priority": 5}, {}),
        ("length-limit", "classic", SAC | {"x-overflow": "drop-head"}, {}),
        ("auto-delete", "classic", SAC, {"auto_delete": True}),
        ("not-durable", "classic", SAC, {"durable": False, "exclusive": True}),
        ("delivery-limit", "quorum", SAC | {"x-delivery-limit": 3}, {}),
    ],
)
def test_what_only_a_new_queue_can_mend(lab, code, kind, arguments, flags):
    arguments = KEPT | arguments | {"x-queue-type": kind}
    with lab.channel() as channel:
        channel.queue_declare("q", arguments=arguments, **{"durable": True} | flags)
        lab.fix(finding(lab, code))
    assert lab.findings("q-v2").keys() == {"no-consumer"}
    new = lab.api("GET", "queues", lab.vhost, "q-v2")
    assert new["type"] == kind and new["arguments"].items() >= KEPT.items()


def policy_in_force(lab, name):
    queue = eventually(
        lambda: (q := lab.api("GET", "queues", lab.vhost, "q")).get("policy") == name and q
    )
    return queue["effective_policy_definition"]


@pytest.mark.parametrize(
    ("code", "policy", "after"),
    [
        ("length-limit", {"max-length": 9}, {"max-length": 9, "overflow": "reject-publish"}),
        ("message-ttl", {"message-ttl": 60000}, {}),
        ("queue-expires", {"expires": 600000}, {}),
    ],
)
def test_what_a_policy_can_mend(lab, kind, code, policy, after):
    kept = {"dead-letter-exchange": "kept"}
    lab.policy(policy | kept, priority=2000)
    lab.declare(kind)
    lab.fix(finding(lab, code))
    assert lab.findings().keys() == {"no-consumer"}
    assert policy_in_force(lab, "sacctl-q") == after | kept


def test_the_only_setting_of_a_policy_is_really_lifted(lab, kind):
    lab.policy({"message-ttl": 60000})
    lab.declare(kind)
    lab.fix(finding(lab, "message-ttl"))
    assert policy_in_force(lab, "sacctl-q") == {"overflow": "drop-head"}


def test_no_command_is_printed_for_what_an_operator_policy_sets(lab):
    lab.policy({"delivery-limit": 3, "message-ttl": 60000}, "fleet", "operator-policies")
    lab.policy({"expires": 600000, "dead-letter-exchange": "kept"})
    lab.declare("quorum")
    found = lab.findings()
    for code in "delivery-limit", "message-ttl":
        assert found[code]["fix"].startswith("# the operator policy 'fleet'")
        assert "goes to the exchange 'kept', out of order" in found[code]["message"]
    lab.fix(found["queue-expires"])
    ours = lab.api("GET", "policies", lab.vhost, "sacctl-q")
    assert ours["definition"] == {"dead-letter-exchange": "kept"}


@pytest.mark.parametrize(
    ("argument", "policy"),
    [
        ("reject-publish", "drop-head"),
        ("drop-head", "reject-publish"),
        ("reject-publish-dlx", None),
    ],
)
def test_a_length_limit_is_reported_exactly_where_it_drops(lab, kind, argument, policy):
    if policy:
        lab.policy({"overflow": policy})
    lab.theirs(kind, max_length=3, overflow=argument)
    is_reported = "length-limit" in lab.findings()
    lab.run("publish", "q", "--count", 10, "--rate", 20, code=None)
    first = lab.worker("a", "--count", 1)
    first.ends()
    assert is_reported == (first.records[0]["seq"] != 1)


def test_a_policy_that_does_not_suit_the_queue_is_skipped_as_the_broker_does(lab):
    lab.policy({"message-ttl": 60000, "delivery-limit": 5}, "for-quorum", priority=9)
    lab.policy({"expires": 600000}, "for-all")
    lab.declare()
    assert lab.findings().keys() == {"no-consumer", "queue-expires"}
    assert policy_in_force(lab, "for-all") == {"expires": 600000}


def assert_a_message_survives_25_returns(lab):
    lab.send(b"precious")
    for _ in range(25):
        holder = lab.plain("holder", reply=None)
        eventually(lambda holder=holder: holder.bodies)
        holder.kill()


@pytest.mark.rabbitmq(since="4.0")
def test_the_default_limit_of_4_x_is_found_and_really_lifted(lab):
    lab.theirs("quorum")
    lab.fix(lab.findings()["delivery-limit"])
    eventually(lambda: "delivery-limit" not in lab.findings())
    assert_a_message_survives_25_returns(lab)


@pytest.mark.rabbitmq(before="4.0")
def test_no_limit_is_reported_where_there_is_none_by_default(lab):
    lab.theirs("quorum")
    assert "delivery-limit" not in lab.findings()
    assert_a_message_survives_25_returns(lab)


def test_auto_ack_and_mixed_prefetch(lab):
    lab.declare("quorum")
    lab.plain("five", prefetch=5)
    lab.run("wait", "q")
    careless = [lab.plain("auto", auto_ack=True), lab.plain("nine", prefetch=9)]
    finding(lab, "auto-ack")
    assert finding(lab, "mixed-prefetch")["fix"].endswith("a prefetch of 5")
    for consumer in careless:
        consumer.kill()
    lab.plain("mended", prefetch=5)
    eventually(lambda: lab.findings().keys() == {"one-host"})


def test_a_stuck_worker(lab, kind):
    lab.declare(kind)
    lab.worker("hung", "--", "sleep", "999")
    lab.run("publish", "q", "--count", 3)
    assert finding(lab, "stuck", "--stuck-after", 1)["fix"].startswith("# start a standby")
    lab.worker("well")
    found = finding(lab, "stuck", "--stuck-after", 1)
    assert "hung has been on message 1" in found["message"]
    lab.fix(found, "--yes", "--timeout", 1)
    assert "stuck" not in lab.findings("q", "--stuck-after", 1)


def test_a_retrying_worker(lab, kind):
    lab.declare(kind)
    lab.worker("a", "--", "false")
    lab.run("publish", "q", "--count", 1)
    found = finding(lab, "retrying")
    held = lab.status()["active"]["in_hand"]
    assert (held["message"], held["last_error"]) == ("message 1", "exit code 1")
    lab.fix({"fix": found["fix"].split("`")[1]}, "--yes")
    assert "retrying" not in lab.findings()


@pytest.mark.parametrize(("code", "reply"), [("stuck", None), ("retrying", "nack")])
def test_another_librarys_consumer_that_gets_nowhere(lab, kind, code, reply):
    lab.declare(kind)
    lab.plain("theirs", reply=reply)
    lab.worker("well")
    lab.run("publish", "q", "--count", 3)
    found = finding(lab, code, "--stuck-after", 10)
    assert lab.run("check", "q", "--stuck-after", 10, code=None).returncode in (1, 2)
    # For `retrying` it is advice, with a command in backticks that closes the consumer too.
    lab.fix({"fix": found["fix"].split("`")[code == "retrying"]}, "--yes")
    assert code not in lab.findings("q", "--stuck-after", 10)


def test_a_growing_backlog(lab):
    lab.declare()
    slow = lab.worker("slow", "--", "sleep", "0.1")
    lab.load("q", "--rate", 30)
    eventually(lambda: "to drain if publishing" in finding(lab, "backlog-growing")["message"])
    assert (
        "backlog" in lab.run("check", "q", "--min-standbys", 0, "--max-backlog", 5, code=1).stdout
    )
    lab.worker("fast")
    slow.stop()
    eventually(lambda: "backlog-growing" not in lab.findings())


def outrank(lab, reply):
    """A consumer that never acks, and then one with a higher priority."""
    lab.declare("quorum")
    low = lab.plain("low", reply=reply)
    lab.send(b"held", b"next")
    eventually(lambda: low.bodies)
    return lab.plain("high", priority=9)


def first_verdict(lab):
    status = eventually(lambda: ((s := lab.status(code=None))["active"] or s["findings"]) and s)
    return status["active"], {each["code"]: each for each in status["findings"]}


@pytest.mark.rabbitmq(since="4.0")
def test_a_pre_emption_that_waits_on_acks(lab):
    high = outrank(lab, reply=None)
    active, found = first_verdict(lab)
    assert active is None
    lab.fix(found["preemption-pending"], "--yes")
    assert high.bodies == [b"held", b"next"]
    standby = lab.plain("standby")
    high.kill()
    if lab.version >= (4, 3):  # The one that was closed is still in line, as a ghost.
        assert "no-active" not in lab.findings(), "a restart needs more than a missing field"
    lab.send(b"later")
    if lab.version >= (4, 3):
        lab.fix(finding(lab, "no-active"))
    eventually(lambda: standby.bodies)


@pytest.mark.rabbitmq(since="4.0")
def test_a_pre_emption_of_a_consumer_that_nacks(lab):
    high = outrank(lab, reply="nack")
    if lab.version == (4, 0):  # It halts.
        lab.fix(finding(lab, "no-active"), "--yes")
    lab.run("wait", "q", "--active", "high")
    assert len(high.bodies) == 2


@pytest.mark.rabbitmq(before="4.0")
@pytest.mark.parametrize("reply", [None, "nack"])
def test_no_pre_emption_is_reported_where_priorities_are_ignored(lab, reply):
    high = outrank(lab, reply)
    active, found = first_verdict(lab)
    assert active["name"] == "low" and "preemption-pending" not in found and high.bodies == []


@pytest.mark.long
def test_a_successor_is_not_as_stuck_as_the_one_before(lab, kind):
    lab.declare(kind)
    for tag in "first", "second", "third":
        lab.plain(tag, reply=None)
    lab.send(b"slow")
    lab.fix(finding(lab, "stuck", "--stuck-after", 30), "--yes")
    assert lab.findings("q", "--stuck-after", 30).keys() == {"one-host"}


DELAYED = {"delayed_retry_type": "all", "delayed_retry_min": 60000, "delivery_limit": 2**31 - 1}


@pytest.mark.rabbitmq(since="4.3")
def test_delayed_retries(lab):
    lab.theirs("quorum", **DELAYED)
    found = lab.findings()["delayed-retry"]
    assert "delays" in lab.run("peek", "q", "--yes", code=1).stderr
    lab.fix(found)
    assert lab.findings().keys() == {"no-consumer"}


@pytest.mark.rabbitmq(before="4.3")
def test_no_delay_is_reported_where_its_arguments_are_ignored(lab):
    lab.theirs("quorum", **DELAYED)
    assert "delayed-retry" not in lab.findings()


def test_workers_report_priorities_exactly_where_they_overtake(lab):
    """C13."""
    priorities = [0, None, 4, 5, 9, 40, 31, 1]
    for queue, kind, arguments in (
        ("plain", "classic", {}),
        ("ranked", "classic", {"max_priority": 5}),
        ("q", "quorum", {"delivery_limit": 2**31 - 1}),
    ):
        lab.theirs(kind, queue, **arguments)
        for number, priority in enumerate(priorities):
            lab.send(str(number), queue=queue, priority=priority)
        worker = lab.worker("a", queue=queue)
        eventually(lambda worker=worker: len(worker.records) == len(priorities))
        came = [int(record["body"]) for record in worker.records]
        assert ("message-priority" in lab.findings(queue, "--no-wait")) == (came != sorted(came))
        settings = Queue(queue, lab.vhost, kind, {"x-max-priority": 5} if queue == "ranked" else {})
        classes = [*map(Behaviour(settings, lab.version).priority_class, priorities)]
        by_class = sorted(range(len(priorities)), key=lambda number: -classes[number])
        # Before 4.3, a quorum queue lets its lower class through now and then.
        assert sorted(came, key=lambda number: -classes[number]) == by_class
        assert came == by_class or (kind == "quorum" and lab.version < (4, 3))
