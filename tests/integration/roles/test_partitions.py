import json
from collections import Counter

import pytest

from tests.integration.harness import Lab, Sandbox, eventually, lines_of, sh


def shares(lab):
    (group,) = lab.json("status", "q", code=None)["groups"]
    return {worker["name"]: len(worker["partitions"]) for worker in group["workers"]}


def settle(lab, *expected):
    eventually(lambda: sorted(shares(lab).values()) == sorted(expected))


def test_declare_keeps_its_number_and_its_name(lab, kind):
    for created in True, False:
        declared = lab.json("declare", "q", "--type", kind, "--partitions", 3)
        assert (declared["queues"], declared["created"]) == (["q.0", "q.1", "q.2"], created)
    for other in ["--partitions", 4], ["--partitions", 2], []:
        assert "sacctl migrate q q-v2" in lab.run("declare", "q", *other, code=4).stderr
    assert len(lab.queues()) == 3
    lab.declare(queue="single")
    lab.run("declare", "single", "--partitions", 2, code=4)


def test_a_key_stays_on_its_partition_across_a_restart(lab):
    lab.declare("classic", "--partitions", 12)
    lab.run("publish", "q", "--keys", 120, "--count", 120)
    lab.run("node", "stop")
    lab.run("node", "start")
    lab.run("publish", "q", "--keys", 120, "--count", 120)
    worker = lab.worker("a", "--count", 240)
    worker.ends()
    places = Counter((record["key"], record["queue"]) for record in worker.records)
    assert list(places.values()) == [2] * 120 and len({queue for _, queue in places}) == 12


def enable_khepri_under_a_group(lab):
    """By the steps of docs/reference/partitions.md."""
    lab.declare("classic", "--partitions", 12)
    worker = lab.worker("a")

    def publish(versions):
        events = (json.dumps({"id": key, "v": v}) for v in versions for key in range(60))
        lab.run("publish", "q", "--lines", "-", "--key", "id", input="\n".join(events))
        lab.run("wait", "q", "--drained")

    publish(range(5))
    assert "unstable-hash" not in lab.run("status", "q").stdout
    lab.run("enable_feature_flag", "--experimental", "khepri_db", program="rabbitmqctl")
    assert "unstable-hash" in lab.run("check", "q", "--min-standbys", 0, code=1).stdout
    lab.run("node", "stop")
    lab.run("node", "start")
    publish(range(5, 10))
    worker.stop()
    assert lab.verify("--seq", "v", "--key", "id", "--strict")["messages"] == 600


def test_refuses_a_broker_that_would_move_keys_or_lacks_the_exchange(tmp_path):
    sandbox = Sandbox()
    try:
        lab = Lab(sandbox, tmp_path)
        lab.run("disable", "rabbitmq_sharding", program="rabbitmq-plugins")
        built_in = lab.version >= (4, 3)
        said = lab.run("declare", "a", "--partitions", 2, code=0 if built_in else 3).stderr
        assert built_in or "rabbitmq-plugins enable rabbitmq_sharding" in said
        if (4, 0) <= lab.version < (4, 3):
            lab.run("enable", "rabbitmq_sharding", program="rabbitmq-plugins")
            enable_khepri_under_a_group(lab)
            said = lab.run("declare", "b", "--partitions", 2, code=3).stderr
            assert "Khepri" in said and "A new 4.2 broker" in said and "--parallel" in said
    finally:
        sandbox.close()


def test_one_worker_to_four_and_back_to_two(lab, kind):
    lab.declare(kind, "--partitions", 8)
    first = lab.worker("a")
    lab.load("q", "--rate", 50, "--keys", 100)
    first.handles(100)
    settle(lab, 8)
    others = [lab.worker(name) for name in "bcd"]
    settle(lab, 2, 2, 2, 2)
    assert "0 moves" in lab.run("rebalance", "q").stdout
    # On a busy machine the workers may really be behind.
    line = lab.run("check", "q", "--ignore", "backlog-growing").stdout
    assert line.startswith("SAC OK - 8 queues")
    for worker in first, others[0]:
        worker.stop()
    settle(lab, 4, 4)
    assert lab.verify_load("--strict")["sequences"] == 100


@pytest.mark.long
def test_64_partitions_over_8_workers_settle_and_stay_still(lab, kind):
    lab.declare(kind, "--partitions", 64)
    workers = [lab.worker(f"w{index}") for index in range(8)]
    lab.load("q", "--rate", 100, "--keys", 700)
    settle(lab, *[8] * 8)

    def actives():
        return [queue["active"]["tag"] for queue in lab.json("status", "q")["queues"]]

    before = actives()
    workers[0].handles(150)
    assert actives() == before
    lab.verify_load("--strict")


def test_a_failing_message_holds_up_only_its_partition(lab):
    lab.declare("classic", "--partitions", 4)
    lab.run("publish", "q", "--keys", 40, "--count", 200)
    held = lab.ready("q.1")
    worker = lab.worker("a", "--", "sh", "-c", '[ "$SACCTL_QUEUE" != q.1 ]')
    eventually(lambda: len(worker.records) == 200 - held)
    troubled = [
        queue["name"]
        for queue in lab.json("status", "q")["queues"]
        if "retrying" in [finding["code"] for finding in queue["findings"]]
    ]
    assert troubled == ["q.1"]


def test_partitions_run_side_by_side(lab):
    lab.declare("classic", "--partitions", 4)
    lab.run("publish", "q", "--keys", 40, "--count", 40)
    lab.worker("a", "--", "sh", "-c", "echo $SACCTL_QUEUE >> began; sleep 999")
    eventually(lambda: sorted(lines_of(lab.folder / "began")) == ["q.0", "q.1", "q.2", "q.3"])


@pytest.mark.quick
def test_a_standby_is_the_last_resort_and_a_worker_can_be_emptied(lab, kind):
    lab.declare(kind, "--partitions", 4)
    first = lab.worker("a")
    standby = lab.worker("standby", "--standby")
    second = lab.worker("b")
    lab.load("q", "--rate", 200, "--keys", 40)
    settle(lab, 2, 2, 0)
    assert "--from" in lab.run("handover", "q", "--yes", code=2).stderr
    assert "2 moves" in lab.run("handover", "q", "--from", "a", "--dry-run").stdout
    lab.run("handover", "q", "--from", "a", "--yes")
    second.handles(600)
    assert shares(lab) == {"a": 0, "b": 4, "standby": 0}
    assert standby.records == []
    assert "a stands aside" in lab.run("rebalance", "q").stdout
    (aside,) = [f for f in lab.json("status", "q")["queues"][0]["findings"] if "aside" in f["code"]]
    lab.fix(aside)
    settle(lab, 2, 2, 0)
    assert "aside" not in lab.run("status", "q").stdout
    lab.run("handover", "q", "--from", "a", "--yes")
    second.stop()
    eventually(lambda: shares(lab) == {"a": 0, "standby": 4})
    first.stop()
    lab.verify_load("--strict")


def test_an_applications_lines_are_routed_and_judged_by_their_key(lab):
    lab.declare("classic", "--partitions", 4)
    events = [{"account": {"id": n % 9}, "version": 50 + n // 9} for n in range(90)]
    lines = "\n".join(map(json.dumps, events))
    lab.run("publish", "q", "--lines", "-", "--key", "account.id", input=lines)
    lab.worker("a", "--count", 90).ends()
    verdict = lab.verify("--seq", "version", "--key", "account.id")
    assert (verdict["messages"], verdict["sequences"]) == (90, 9)
    lab.verify(code=5)


@pytest.mark.parametrize("damage", ["q.0", "q.2", "binding"])
def test_a_damaged_group_is_found_and_restored(lab, kind, damage):
    lab.declare(kind, "--partitions", 3)
    if damage == "binding":
        with lab.channel() as channel:
            channel.queue_unbind("q.1", "q", "")
    else:
        lab.api("DELETE", "queues", lab.vhost, damage)
        lab.run("consume", "q", code=4)
    lab.run("declare", "q", "--type", kind, "--partitions", 2, code=4)
    lab.run("publish", "q", "--keys", 9, code=4)

    def findings():
        return lab.json("status", "q")["queues"][0]["findings"]

    assert findings()[0]["code"] == "partitions-changed"
    lab.fix(findings()[0])
    assert findings()[0]["code"] == "no-consumer"


def test_binding_a_group_needs_the_word_that_routing_keys_name_entities(lab):
    bound = "declare", "q", "--partitions", 8, "--bind", "amq.topic:order.#"
    assert "--key routing-key" in lab.run(*bound, code=2).stderr
    assert not lab.queues()
    lab.run(*bound, "--key", "routing-key")
    with lab.channel() as channel:
        channel.basic_publish("amq.topic", "order.17", b"x")
    eventually(lambda: sum(lab.ready(f"q.{index}") for index in range(8)) == 1)


def test_a_long_message_holds_up_no_other_partitions_move(lab):
    lab.declare("classic", "--partitions", 6)
    handler = sh('[ "$SACCTL_QUEUE" != q.5 ] || sleep 999')
    first = lab.worker("a", *handler)
    lab.load("q", "--rate", 50, "--keys", 60)
    first.handles(30)
    for name in "bc":
        lab.worker(name, *handler)
    settle(lab, 2, 2, 2)
    lab.run("handover", "q", "--from", "a", "--yes", "--timeout", 3, code=1)
    lab.worker("d", *handler)
    eventually(lambda: (now := shares(lab))["a"] == 1 and now["d"] >= 1)


def test_a_host_is_drained_of_its_partitions_and_they_do_not_come_back(lab, kind):
    lab.declare(kind, "--partitions", 6)
    for name, host in ("a", "one"), ("b", "one"), ("c", "two"):
        last = lab.worker(name, env={"SACCTL_HOST_NAME": host})
    lab.load("q", "--rate", 200, "--keys", 40)
    settle(lab, 2, 2, 2)
    lab.run("handover", "--from-host", "one", "--yes")
    last.handles(600)
    assert shares(lab) == {"a": 0, "b": 0, "c": 6}
    assert "has no role" in lab.run("handover", "--from-host", "one", "--yes").stdout
    lab.verify_load("--strict")
