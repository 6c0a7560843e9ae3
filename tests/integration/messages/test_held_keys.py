"""`peek --held` and `park --held`, and what `replay` does beside held keys."""

import json
import shlex
import signal
from itertools import count

import pytest

from sacctl.rabbit.markers import Marker
from tests.integration.cli.test_keyboard import Terminal
from tests.integration.harness import Accounts, Killer, eventually, lines_of, sh

BY_ACCOUNT = "--key", "account", "--hold", "--retry-max", "300ms"
IN_TURN = sh(
    'read k v; [ $k != a ] || [ $v = 1 ] || grep -qx "a $((v - 1))" done && echo $k $v >> done'
)
OPERATOR = {
    "configure": r"^sacctl\.|\.parked$",
    "write": r"^sacctl\.|^amq\.default$",
    "read": r"^q(\.held)?$|^sacctl\.",
}


@pytest.fixture
def accounts(lab):
    return Accounts(lab)


def stop(worker):
    worker.signal(signal.SIGTERM)
    worker.ends()


def is_marked(lab, queue="q"):
    return Marker.HELD.name_for(queue) in {
        e["name"] for e in lab.api("GET", "exchanges", lab.vhost)
    }


def done_of_a(lab):
    return [each for each in lines_of(lab.folder / "done") if each[0] == "a"]


def version_of(record):
    return json.loads(record["body"])["version"]


def test_a_keys_first_message_is_seen_and_skipped_while_workers_run(lab, accounts, kind):
    lab.declare(kind)
    first, second = accounts.worker("first"), accounts.worker("second")
    accounts.hold(first)
    env = lab.user("management", **OPERATOR)
    accounts.send("b" * 2000)
    both = [lab.start("peek", "q", "--held", "a", "--yes", env=env) for _ in range(2)]
    for each in both:
        each.ends()
        assert '"version": 1' in each.out.read_text()
    assert "its id is not" in lab.run("park", "q", "--held=a", "--id=x", "-y", code=1).stderr
    lab.run(*shlex.split(both[0].out.read_text().splitlines()[-1])[1:], "--yes", env=env)
    accounts.send("ab")
    eventually(lambda: accounts.ledger["a"][-1:] == [4])
    eventually(lambda: accounts.ledger["b"][-1] == accounts.sent["b"])
    assert accounts.ledger == {"a": [2, 3, 4], "b": list(range(1, accounts.sent["b"] + 1))}
    stop(second)
    stop(first)
    assert lab.ready("q.parked") == 1 and not is_marked(lab)


def test_with_no_worker_the_last_park_lets_workers_without_hold_in(lab, accounts, kind):
    lab.declare(kind)
    worker = accounts.worker("holder")
    accounts.send("AA" + "b" * 20, headers={"trace": "t"}, content_type="application/json")
    worker.wait_for("held", key="a")
    accounts.wait_for("b")
    stop(worker)
    assert "are held: 'a'" in lab.run("park", "q", "--held", "b", "--yes", code=1).stderr
    (seen,) = lab.json("peek", "q", "--held", "a", "--yes")["messages"]
    assert seen["headers"] == {"trace": "t"} and seen["routing_key"] == "q"
    for version in 1, 2:
        assert is_marked(lab)
        assert version_of(lab.json("park", "q", "--held", "a", "--yes")["parked"]) == version
    assert not is_marked(lab) and lab.ready("q.held") == 0
    assert "No key is" in lab.run("peek", "q", "--held", "a", "--yes", code=1).stderr
    parked = lab.worker("parked", queue="q.parked")
    eventually(lambda: len(parked.records) == 2)
    assert [version_of(each) for each in parked.records] == [1, 2]
    assert parked.records[0]["headers"].items() >= {"trace": "t", "sacctl-parked-from": "q"}.items()


@pytest.mark.any_version
def test_without_an_id_only_the_message_that_fails_is_parked(lab, accounts):
    lab.declare()
    worker = accounts.worker("holder")
    accounts.hold(worker)
    assert "--held KEY" in lab.run("park", "q", "--yes", code=1).stderr
    assert "--held KEY" in lab.run("peek", "q", "--yes").stdout
    for command in ("peek", "q.held"), ("park", "q.held"), ("replay", "q", "--from", "q.held"):
        assert "sacctl peek q --held KEY" in lab.run(*command, "--yes", code=4).stderr
    for command in ("publish", "q.held"), ("consume", "q.held", "--drain"):
        assert "'q'" in lab.run(*command, code=4).stderr
    assert "Name 'q'" in lab.run("migrate", "q.held", "new", "--yes", code=4).stderr
    assert "are held: 'a'" in lab.run("park", "q", "--held", "b", "--yes", code=1).stderr
    stop(worker)
    (seen,) = lab.json("peek", "q", "--held", "a", "--yes")["messages"]
    slow = sh("touch started; until [ -e go ]; do sleep 0.1; done")
    worker = lab.worker("mended", "--key", "account", "--hold", *slow)
    eventually((lab.folder / "started").exists)
    assert "may be resuming" in lab.run("park", "q", "--held", "a", "--yes", code=1).stderr
    parking = lab.start("park", "q", "--held", "a", "--id", seen["identity"], "--yes")
    worker.begins_to_step_aside()
    (lab.folder / "go").touch()
    parking.ends(1)
    eventually(lambda: len(worker.records) == 3)
    assert [version_of(each) for each in worker.records] == [1, 2, 3]
    stop(worker)
    accounts.hold(worker := accounts.worker("unmended"))
    assert version_of(lab.json("park", "q", "--held", "a", "--yes")["parked"]) == 4


@pytest.mark.any_version
def test_the_other_keys_flow_while_park_asks(lab, accounts):
    lab.declare()
    accounts.hold(accounts.worker("holder"))
    terminal = Terminal(lab, "park", "q", "--held", "a")
    terminal.shows("Move it to 'q.parked'?")
    accounts.send("b")
    accounts.wait_for("b")
    terminal.type(b"y\n")
    terminal.ends()
    eventually(lambda: accounts.ledger["a"] == [2, 3])


@pytest.mark.any_version
def test_an_alarm_is_named(lab, accounts):
    lab.declare()
    accounts.hold(accounts.worker("holder"))
    with lab.alarm():
        for verb in "peek", "park":
            assert "memory" in lab.run(verb, "q", "--held", "a", "--yes", code=3).stderr


@pytest.mark.any_version
def test_a_group_is_searched_for_the_key(lab):
    lab.declare("classic", "--partitions", 2)
    left, right = Accounts(lab, "q.0"), Accounts(lab, "q.1")
    worker = Accounts(lab).worker("holder")
    left.send("Aa" + "b" * 20)
    right.send("Cc" + "d" * 20)
    worker.wait_for("held", key="a").wait_for("held", key="c")
    assert lab.json("peek", "q", "--held", "c", "--yes")["messages"][0]["queue"] == "q.1"
    assert "--held KEY" in lab.run("peek", "q", "--yes", code=2).stderr
    stop(worker)
    assert "'a', 'c'" in lab.run("peek", "q", "--held", "x", "--yes", code=1).stderr
    assert lab.json("park", "q", "--held", "c", "--yes")["queue"] == "q.1.parked"
    assert "held messages" in lab.run("delete", "q", "--yes", code=1).stderr
    lab.run("delete", "q", "--yes", "--force")
    assert list(lab.queues()) == ["q.1.parked"]
    assert not is_marked(lab, "q.0") and not is_marked(lab, "q.1")


@pytest.mark.long
def test_a_kill_at_any_step_of_park_loses_and_reorders_nothing(lab, accounts, kind):
    lab.declare(kind)
    worker = accounts.worker("holder")
    accounts.hold(worker)
    (seen,) = lab.json("peek", "q", "--held", "a", "--yes")["messages"]
    for nth in count(20, 4):
        accounts.send("ab")
        killer = lab.keep(Killer(lab.sandbox.port, nth))
        command = "park", "q", "--held", "a", "--id", seen["identity"], "--yes"
        killer.victim = lab.start(*command, env={"SACCTL_URL": killer.url})
        killer.has_victim.set()
        if killer.victim.popen.wait(60) >= 0 and "not held" in lab.run(*command, code=None).stderr:
            break
    eventually(lambda: accounts.ledger["a"][-1:] == [accounts.sent["a"]])
    assert accounts.ledger["a"] == list(range(2, accounts.sent["a"] + 1))
    assert accounts.repeats == 0 and lab.ready("q.parked") >= 1


@pytest.mark.any_version
def test_replay_keeps_back_the_messages_of_a_held_key_and_names_a_way_that_works(lab):
    lab.declare()
    for body in "a 1", "c 1":
        lab.send(body, headers={"account": body[0]})
        lab.run("park", "q", "--yes")
    worker = lab.worker("holder", *BY_ACCOUNT, *IN_TURN)
    for body in "a 2", "a 3", *["b 1"] * 20:
        lab.send(body, headers={"account": body[0]})
    worker.wait_for("held", key="a")
    stop(worker)
    assert "no worker says" in lab.run("replay", "q", "--yes", code=1).stderr
    assert lab.ready("q.parked") == 2
    worker = lab.worker("again", *BY_ACCOUNT, *IN_TURN).wait_for("failed", key="a")
    refusal = lab.run("replay", "q", "--yes", code=1).stderr
    assert "the key 'a' is held" in refusal and "Replayed so far: 1" in refusal
    way = shlex.split(refusal.splitlines()[-1])
    lab.run(*way[1 : way.index("--")], "--count", 1, *IN_TURN)
    worker.wait_for("resumed", key="a")
    assert done_of_a(lab) == ["a 1", "a 2", "a 3"]


@pytest.mark.any_version
def test_a_dead_letter_of_a_held_key_goes_first_once_the_held_ones_are_parked(lab):
    lab.declare()
    with lab.channel() as channel:
        channel.queue_declare("dead", durable=True)
    lab.send("a 1", queue="dead", headers={"account": "a"})
    worker = lab.worker("holder", *BY_ACCOUNT, *IN_TURN)
    for body in "a 2", *["b 1"] * 20:
        lab.send(body, headers={"account": body[0]})
    worker.wait_for("held", key="a")
    replay = "replay", "q", "--from", "dead", "--unknown-origin", "--yes"
    assert "sacctl park q --held KEY" in lab.run(*replay, code=1).stderr
    lab.run("park", "q", "--held", "a", "--yes")
    lab.run(*replay)
    lab.run("replay", "q", "--yes")
    eventually(lambda: done_of_a(lab) == ["a 1", "a 2"])
