"""Each finding is produced on a real broker, and its own fix clears it."""

import shlex

import pytest

from tests.integration.harness import SAC, eventually


def finding(lab, code, *args):
    return eventually(lambda: lab.findings("q", *args).get(code))


def start_the_fix(lab, found, handler="true", env=None):
    words = shlex.split(found["fix"].replace("YOUR-HANDLER", handler), comments=True)
    return lab.start(*words[1:], env=env).said("waiting on", "active on")


def test_from_nobody_to_healthy(lab, kind):
    lab.declare(kind)
    start_the_fix(lab, finding(lab, "no-consumer"))
    start_the_fix(lab, finding(lab, "no-standby"))
    found = finding(lab, "one-host")
    assert lab.run("check", "q").stdout.startswith("SAC OK")
    start_the_fix(lab, found, env={"SACCTL_HOST_NAME": "elsewhere"})
    status = lab.status()
    assert (status["state"], status["findings"]) == ("active", [])


@pytest.mark.parametrize(
    ("code", "declaration"),
    [
        ("not-sac", {"arguments": {}}),
        ("misspelt-argument", {"arguments": {"x-single-active-consumers": True}}),
        ("misspelt-argument", {"arguments": {"single_active_consumer": True}}),
        ("message-priority", {"arguments": SAC | {"x-max-priority": 5}}),
        ("message-ttl", {"arguments": SAC | {"x-message-ttl": 5000}}),
        ("auto-delete", {"arguments": SAC, "auto_delete": True}),
        ("not-durable", {"arguments": SAC, "durable": False, "exclusive": True}),
        ("delivery-limit", {"arguments": SAC | {"x-queue-type": "quorum", "x-delivery-limit": 3}}),
    ],
)
def test_what_only_a_new_queue_can_mend(lab, code, declaration):
    with lab.channel() as channel:
        channel.queue_declare("q", **{"durable": True} | declaration)
        lab.fix(finding(lab, code))
    assert lab.findings("q-v2").keys() == {"no-consumer"}


@pytest.mark.parametrize(
    ("code", "policy"),
    [
        ("delivery-limit", {"delivery-limit": 3, "dead-letter-exchange": "kept"}),
        ("length-limit", {"max-length": 100, "dead-letter-exchange": "kept"}),
        ("message-ttl", {"message-ttl": 60000, "dead-letter-exchange": "kept"}),
        ("queue-expires", {"expires": 600000}),
    ],
)
def test_what_a_policy_can_mend(lab, code, policy):
    lab.api("PUT", "policies", lab.vhost, "theirs", pattern=".*", definition=policy, priority=5)
    lab.declare("quorum")
    lab.fix(finding(lab, code))
    eventually(lambda: code not in lab.findings())
    now = lab.api("GET", "queues", lab.vhost, "q")["effective_policy_definition"]
    assert now.get("dead-letter-exchange") == policy.get("dead-letter-exchange")


def test_the_default_limit_of_4_x_is_found_and_really_lifted(lab):
    with lab.channel() as channel:
        channel.queue_declare("q", durable=True, arguments=SAC | {"x-queue-type": "quorum"})
    found = lab.findings().get("delivery-limit")
    assert bool(found) == (lab.version >= (4,))
    if found:
        lab.fix(found)
        eventually(lambda: "delivery-limit" not in lab.findings())
    lab.send(b"precious")
    for _ in range(25):
        holder = lab.plain("holder", reply=None)
        eventually(lambda holder=holder: holder.bodies)
        holder.kill()


def test_auto_ack_and_mixed_prefetch(lab):
    lab.declare("quorum")
    lab.plain("five", prefetch=5)
    lab.run("wait", "q")
    careless = [lab.plain("auto", auto_ack=True), lab.plain("nine", prefetch=9)]
    found = [finding(lab, code) for code in ("auto-ack", "mixed-prefetch")]
    for consumer in careless:
        consumer.kill()
    for each in found:
        start_the_fix(lab, each)
    eventually(lambda: lab.findings().keys() == {"one-host"})


def test_a_stuck_worker(lab):
    lab.declare()
    lab.worker("hung", "--", "sleep", "999")
    lab.worker("well")
    lab.run("publish", "q", "--count", 3)
    found = finding(lab, "stuck", "--stuck-after", 1)
    assert "hung has been on message 1" in found["message"]
    lab.fix(found, "--yes", "--timeout", 1)
    assert "stuck" not in lab.findings("q", "--stuck-after", 1)


def test_a_retrying_worker(lab):
    lab.declare()
    worker = lab.worker("a", "--", "false")
    lab.run("publish", "q", "--count", 1)
    found = finding(lab, "retrying")
    held = lab.status()["active"]["in_hand"]
    assert (held["message"], held["last_error"]) == ("message 1", "exit code 1")
    worker.stop()
    start_the_fix(lab, found, "false").said("parked in")
    assert "retrying" not in lab.findings()


@pytest.mark.parametrize(("code", "reply"), [("stuck", None), ("retrying", "nack")])
def test_another_librarys_consumer_that_gets_nowhere(lab, kind, code, reply):
    lab.declare(kind)
    lab.plain("theirs", reply=reply)
    lab.worker("well")
    lab.run("publish", "q", "--count", 3)
    found = finding(lab, code, "--stuck-after", 10)
    assert lab.run("check", "q", "--stuck-after", 10, code=None).returncode in (1, 2)
    lab.fix(found, "--yes")
    assert code not in lab.findings("q", "--stuck-after", 10)


def test_a_growing_backlog(lab):
    lab.declare()
    slow = lab.worker("slow", "--", "sleep", "0.1")
    lab.load()
    assert "to drain if publishing stopped" in finding(lab, "backlog-growing")["message"]
    assert (
        "backlog" in lab.run("check", "q", "--min-standbys", 0, "--max-backlog", 5, code=1).stdout
    )
    lab.worker("fast")
    slow.stop()
    eventually(lambda: "backlog-growing" not in lab.findings())


def test_a_pre_emption_that_waits_on_acks(lab):
    lab.declare("quorum")
    low = lab.plain("low", reply=None)
    lab.send(b"held", b"next")
    eventually(lambda: low.bodies)
    high = lab.plain("high", priority=9)
    status = eventually(lambda: ((s := lab.status(code=None))["active"] or s["findings"]) and s)
    found = {each["code"]: each for each in status["findings"]}.get("preemption-pending")
    # Before 4.0 a quorum queue ignores priorities.
    assert (status["active"] is None) == bool(found) == (lab.version >= (4,))
    if found:
        lab.fix(found, "--yes")
        assert high.bodies == [b"held", b"next"]
