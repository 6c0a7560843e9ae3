import signal
from itertools import pairwise

import pytest

from tests.integration.harness import SAC, Plain, eventually, lines_of

pytestmark = [pytest.mark.long, pytest.mark.broker(nodes=3)]


@pytest.fixture(autouse=True)
def all_nodes_return(lab):
    yield
    lab.run("node", "start")


def test_each_node_is_killed_in_turn(lab):
    lab.declare("quorum")
    urls = lab.sandbox.urls
    handler = (
        "--prefetch",
        5,
        "--",
        "sh",
        "-c",
        "echo $SACCTL_SEQ >> seen; [ -e hurry ] || sleep 0.1",
    )
    for index, name in enumerate("abc"):
        lab.worker(name, *handler, env={"SACCTL_URL": ",".join(urls[index:] + urls[:index])})
    lab.run("publish", "q", "--count", 2500)
    seen = lab.folder / "seen"
    for node in 1, 2, 3:
        lab.run("node", "kill", node)
        before = len(lines_of(seen))
        # Well inside the minute that 4.3 would otherwise wait.
        eventually(lambda before=before: len(lines_of(seen)) > before + 10, 45)
        lab.run("node", "start", node)
        lab.run("wait", "q", "--standbys", 2)
    (lab.folder / "hurry").touch()
    lab.run("wait", "q", "--drained", "--timeout", "2m")
    numbers = list(map(int, lines_of(seen)))
    assert all(after <= before + 1 for before, after in pairwise(numbers))
    assert lab.verify()["messages"] == 2500


def test_a_lost_majority_is_found(lab):
    lab.declare("quorum")
    lab.worker("a")
    lab.run("wait", "q")
    lab.run("node", "kill", 2, 3)
    eventually(lambda: "majority-lost" in lab.findings())
    assert lab.run("status", "q", "--active", code=5).stdout == ""
    lab.run("node", "start")
    eventually(lambda: lab.status(code=None)["state"] == "active")
    assert "majority-lost" not in lab.findings()


def test_consumers_that_wait_for_a_dead_node(lab):
    with lab.channel() as channel:
        channel.queue_declare("q", durable=True, arguments=SAC | {"x-queue-type": "quorum"})
    lab.keep(Plain(lab.sandbox.urls[1].replace("%2F", lab.vhost), "q", "doomed"))
    lab.plain("waiting")
    assert lab.status()["active"]["name"] == "doomed"
    lab.run("node", "kill", 2)
    status = eventually(lambda: (s := lab.status(code=None))["state"] != "unconfirmed" and s)
    # Only 4.3 holds the role for the lost consumer.
    assert status["state"] == ("no-active" if lab.version >= (4, 3) else "active")
    assert ("no-active" in [each["code"] for each in status["findings"]]) == (not status["active"])
    lab.run("node", "start")
    lab.run("wait", "q", "--active", "waiting")


def test_a_partitioned_drill_with_kills_and_a_node_loss(lab):
    faults = "--fault", "kill", "--fault", "node-kill", "--rounds", 3, "--seed", 1
    report = lab.json("drill", "--type", "quorum", "--partitions", 4, *faults)
    assert {each["fault"] for each in report["rounds"] if each["hit"]} == {"kill", "node-kill"}
    assert (report["lost"], report["reordered"], report["sequences"]) == (0, 0, 32)


def test_a_consumer_that_has_gone_from_another_node_is_not_in_line(lab):
    lab.theirs("classic")
    elsewhere = lab.sandbox.urls[1].replace("%2F", lab.vhost)
    first, second, third = (lab.keep(Plain(elsewhere, "q", tag)) for tag in "abc")

    def line():
        status = lab.status()
        return [each and each["name"] for each in [status["active"], *status["standbys"]]]

    eventually(lambda: line() == ["a", "b", "c"])
    first.kill()
    assert line() == ["b", "c"]
    # The queue counts as many as before, so the count does not give the dead one away.
    second.kill()
    fourth = lab.keep(Plain(elsewhere, "q", "d"))
    assert line() == ["c", "d"]
    fourth.kill()
    assert "no-standby" in lab.findings()
    third.kill()
    assert lab.status()["state"] == "no-consumers"


def test_a_drill_disconnects_the_same_workers_again_and_again(lab):
    report = lab.json("drill", "--workers", 2, "--fault", "disconnect", "--rounds", 8)
    assert [each["hit"] for each in report["rounds"]] == [True] * 8


@pytest.mark.parametrize("was_listed", [False, True])
def test_a_mailbox_on_a_dead_node_is_no_worker(lab, was_listed):
    """C15. The API goes on listing a consumer for two minutes after its node has died."""
    lab.declare("classic")
    doomed = lab.worker("doomed", env={"SACCTL_URL": lab.sandbox.urls[1]})
    if was_listed:
        eventually(lambda: lab.api("GET", "consumers", lab.vhost))
    doomed.signal(signal.SIGSTOP)
    lab.run("node", "kill", 2)
    # With a worker in sight, the fix would be to run `sacctl consume`.
    eventually(lambda: "its consumers" in lab.findings().get("no-consumer", {}).get("fix", ""))
