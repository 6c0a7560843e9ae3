"""A cluster whose links go silent, with a short `net_ticktime` so that it notices soon."""

import pytest

from tests.integration.harness import eventually, lines_of, sh
from tests.integration.worker.test_fencing import TICKS, assert_no_overlap

pytestmark = [pytest.mark.long, pytest.mark.broker(nodes=3, config="net_ticktime = 8")]


def on_node(lab, number):
    return {"SACCTL_URL": lab.sandbox.urls[number - 1], "SACCTL_API": lab.sandbox.apis[number - 1]}


def declare_on(lab, number, kind):
    lab.run("declare", "q", "--type", kind, env=on_node(lab, number))


@pytest.mark.parametrize(("kind", "leader"), [("quorum", 2), ("classic", 1)])
def test_a_worker_on_a_cut_off_node_stops_before_its_standby_starts(lab, isolated, kind, leader):
    declare_on(lab, leader, kind)
    # With no control channel, only the lease stands.
    least = lab.user("management", read="^q$")
    old = lab.worker("old", "--heartbeat", 3, *TICKS, env=least | on_node(lab, 2))
    lab.worker("new", "--prefetch", 1, *TICKS, env=least | on_node(lab, 1))
    lab.run("publish", "q", "--count", 3)
    eventually(lambda: lines_of(lab.folder / "ticks"))
    isolated.append(2)
    lab.run("node", "cut", 2)
    assert_no_overlap(lab)
    old.said("no answer from")


def test_a_delivery_that_arrives_with_the_heal_is_not_started(lab, isolated):
    declare_on(lab, 1, "quorum")
    handler = "--heartbeat", 3, *sh("echo $SACCTL_CONSUMER $SACCTL_SEQ >> seen")
    old = lab.worker("old", *handler, env=on_node(lab, 2))
    new = lab.worker("new", *handler, env=on_node(lab, 1))
    publisher = lab.start("publish", "q", "--count", 30, "--rate", 10, env=on_node(lab, 1))
    old.handles()
    isolated.append(2)
    lab.run("node", "cut", 2)
    publisher.ends()
    eventually(lambda: new.records and new.records[-1]["seq"] == 30)
    lab.run("node", "mend")
    old.wait_for("lost")
    assert lines_of(lab.folder / "seen")[-1] == "new 30"
    assert lab.verify()["messages"] == 30


def test_an_election_that_is_shorter_than_the_lease_is_ridden_out(lab, isolated):
    declare_on(lab, 3, "quorum")
    handler = sh("echo began >> seen; until [ -e go ]; do sleep 0.02; done")
    worker = lab.worker("a", "--count", 2, *handler, env=on_node(lab, 1))
    lab.run("publish", "q", "--count", 2)
    eventually(lambda: lines_of(lab.folder / "seen"))
    isolated.append(3)
    lab.run("node", "kill", 3)
    eventually(
        lambda: (lab.status(code=None)["active"] or {}).get("in_hand", {}).get("age", 0) > 10
    )
    (lab.folder / "go").touch()
    worker.ends()
    assert lines_of(lab.folder / "seen") == ["began"] * 2


def test_through_a_longer_one_a_worker_stops_and_rejoins_in_order(lab, isolated):
    declare_on(lab, 3, "quorum")
    handler = "--heartbeat", 1, "--prefetch", 5, *sh("[ -e hurry ] || sleep 0.1")
    worker = lab.worker("a", *handler, env=on_node(lab, 1))
    lab.run("publish", "q", "--count", 200)
    worker.handles()
    isolated.append(3)
    lab.run("node", "cut", 3)
    worker.said("no answer from")
    (lab.folder / "hurry").touch()
    eventually(lambda: worker.records[-1]["seq"] == 200, 120)
    assert lab.verify()["messages"] == 200


def test_the_drill_splits_and_freezes_on_both_sides_of_the_leader(lab, isolated):
    isolated.append(2)
    faults = "--fault", "split", "--fault", "split", "--fault", "node-freeze", "--rounds", 3
    rounds = lab.json("drill", "--type", "quorum", *faults, "--seed", 1)["rounds"]
    assert [each["hit"] for each in rounds] == [True] * 3
    assert {each["leader_hit"] for each in rounds if each["fault"] == "split"} == {True, False}


@pytest.mark.rabbitmq(before="4.2")
def test_a_restored_cluster_agrees_even_if_the_split_had_parted_the_other_nodes(lab):
    def queues(node):
        return {queue["name"] for queue in lab.api("GET", "queues", lab.vhost, node=node)}

    lab.evaluate("[erlang:disconnect_node(Node) || Node <- nodes()].")
    declare_on(lab, 1, "classic")
    try:
        assert queues(0) != queues(2)
    finally:
        lab.restore(2)
    assert queues(0) == queues(1) == queues(2) == {"q"}
