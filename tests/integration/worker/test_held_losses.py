"""What a real broker does to `QUEUE.held`, and what workers and commands make of that."""

import pytest

from sacctl.broker.copier import COPIES_AT_ONCE
from sacctl.rabbit.endpoints import API_PORT_OFFSET
from sacctl.rabbit.markers import Marker
from tests.integration.harness import Accounts, Relay, eventually, no_api
from tests.integration.harness.accounts import HANDLER
from tests.integration.worker.test_listen import get, listening


@pytest.fixture
def accounts(lab):
    return Accounts(lab)


def policy(lab, **definition):
    named = {key.replace("_", "-"): value for key, value in definition.items()}
    lab.api("PUT", "policies", lab.vhost, "held", pattern=r"\.held$", definition=named)


def lost(lab):
    return eventually(lambda: lab.findings().get("held-lost"))


def test_a_deleted_queue_is_written_again(lab, accounts, kind):
    """K6."""
    lab.declare(kind)
    first, _ = accounts.worker("first"), accounts.worker("second")
    accounts.hold(first)
    with lab.channel() as channel:
        channel.queue_delete("q.held", if_empty=kind == "classic")
    first.said("from memory")
    lab.run("handover", "q", "--yes")
    accounts.fix()
    accounts.send("a")
    accounts.wait_for()
    assert accounts.repeats == 0


def test_after_a_purge_nothing_passes_until_the_loss_is_accepted(lab, accounts, kind):
    lab.declare(kind)
    accounts.hold(first := accounts.worker("first"))
    first.stop()
    eventually(lambda: lab.ready("q.held"))
    with lab.channel() as channel:
        channel.queue_purge("q.held")
    assert lost(lab)["severity"] == "critical"
    accounts.fix()
    accounts.send("ab")
    second = accounts.worker("second").said("has lost messages of unknown keys")
    assert "--accept-loss" in lab.run("resume", "q", code=1).stderr and not second.records
    assert lab.json("resume", "q", "--accept-loss")["queues"][0]["accepted_loss"]
    eventually(lambda: accounts.ledger["a"] == [4])
    assert "held-lost" not in lab.findings()


def test_a_new_ttl_keeps_handover_from_returning_them_and_a_kill_stops_the_key(lab, accounts, kind):
    """K7. The worker's API is silent, so it goes on moving until its last answer is too old."""
    lab.declare(kind)
    api = lab.keep(Relay(lab.sandbox.port + API_PORT_OFFSET))
    first = accounts.worker("first", env={"SACCTL_API": api.api})
    second = accounts.worker("second")
    accounts.hold(first)
    api.flowing.clear()
    policy(lab, message_ttl=1)
    eventually(lambda: lab.api("GET", "queues", lab.vhost, "q.held").get("policy"))
    accounts.send("a" * 5)
    eventually(lambda: lab.status(code=None)["held"]["messages"] == 8)
    assert "could lose held messages" in lab.run("handover", "q", "--yes", code=1).stderr
    first.kill()
    accounts.fix()
    second.said("has lost")
    assert lost(lab) and not accounts.ledger["a"]


@pytest.mark.any_version
def test_nothing_is_held_without_the_api(lab, accounts):
    """K7."""
    lab.declare()
    worker = accounts.worker("a", env=no_api())
    accounts.send("Aab")
    worker.said("a policy could drop messages unseen")
    assert not worker.events("held")


@pytest.mark.each_version
def test_restarts_do_not_use_up_a_new_delivery_limit(lab, accounts):
    """K8."""
    lab.declare("quorum")
    accounts.hold(worker := accounts.worker("w"))
    policy(lab, delivery_limit=2)
    for number in range(4):
        worker.stop()
        worker = accounts.worker(f"w{number}").wait_for("failed", key="a")
    accounts.fix()
    accounts.wait_for()
    assert accounts.repeats == 0


@pytest.mark.any_version
def test_copies_that_come_from_another_queue_while_a_worker_runs_are_handled(lab, accounts):
    """K9. They are moved as a shovel does it."""
    lab.declare()
    lab.declare(queue="blue")
    blue = Accounts(lab, "blue")
    blue.hold(old := blue.worker("old"))
    old.stop()
    accounts.fix()
    new = accounts.worker("new")
    lab.send(b'{"account": "c", "version": 1}')
    eventually(lambda: new.records)
    with lab.channel() as channel:
        for method, properties, body in channel.consume("blue.held", inactivity_timeout=0.5):
            if method is None:
                break
            channel.basic_publish("", "q.held", body, properties)
    blue.wait_for("a")


@pytest.mark.any_version
@pytest.mark.parametrize("options", [[], ["--hold", "--key", "version"], ["--hold", "--key", "no"]])
def test_a_worker_that_could_not_take_over_is_never_ready(lab, accounts, options):
    """K10 and K11."""
    lab.declare()
    accounts.hold(holder := accounts.worker("holder"))
    for name in "standby", "alone":
        worker = listening(lab, name, *options, *HANDLER, wait=False)
        eventually(lambda w=worker: get(w, "ready") or "waits until" in w.err.read_text())
        assert not get(worker, "ready")
        if name == "standby":
            worker.stop()
            holder.stop()
            accounts.fix()
            accounts.send("a")
            with lab.channel() as channel:
                channel.exchange_delete(Marker.HELD.name_for("q"))
    assert not accounts.ledger["a"]
    accounts.worker("again")
    accounts.wait_for()
    eventually(lambda: get(worker, "ready"))


@pytest.mark.any_version
def test_an_expiry_that_the_main_queue_has_too_is_no_obstacle(lab, accounts):
    """K12."""
    lab.declare()
    rule = {"pattern": ".*", "definition": {"expires": 28 * 86_400_000}}
    lab.api("PUT", "operator-policies", lab.vhost, "idle", **rule)
    accounts.hold(accounts.worker("a"))
    assert "held-unsafe" not in lab.findings()


@pytest.mark.each_version
def test_no_deletion_of_a_quorum_queue_costs_the_connection(lab, accounts):
    """K6. Subscribing to one that is still being deleted, or made, ends the connection."""
    lab.declare("quorum")
    first, _ = accounts.worker("first"), accounts.worker("second")
    accounts.hold(first)
    for times in range(1, 16):
        lab.api("DELETE", "queues", lab.vhost, "q.held")
        first.said("has its messages again", "reconnecting", times=times)
        assert not first.events("lost")
    accounts.fix()
    accounts.wait_for()


@pytest.mark.parametrize(
    "is_made_again", [False, pytest.param(True, marks=pytest.mark.each_version)]
)
def test_a_deletion_that_cancels_no_consumer_is_noticed(lab, accounts, is_made_again):
    """K6. Only a running leader sends cancels, and a queue that has none is deleted by force."""
    lab.declare("quorum")
    first, _ = accounts.worker("first"), accounts.worker("second")
    accounts.hold(first)
    steps = [  # In one call, so that the workers are unlikely to look in between.
        f'Name = rabbit_misc:r(<<"{lab.vhost}">>, queue, <<"q.held">>)',
        "{ok, Q} = rabbit_amqqueue:lookup(Name)",
        "ok = ra:stop_server(quorum_queues, amqqueue:get_pid(Q))",
        '{ok, _} = rabbit_amqqueue:delete(Q, false, false, <<"test">>)',
    ]
    if is_made_again:
        steps += [
            "Arguments = amqqueue:get_arguments(Q)",
            'rabbit_amqqueue:declare(Name, true, false, Arguments, none, <<"test">>)',
        ]
    lab.evaluate(", ".join(steps) + ".")
    first.said("has its messages again")
    first.kill()
    accounts.fix()
    accounts.wait_for()


def test_thousands_of_messages_are_written_again_in_order(lab, accounts):
    """They go out in parts, and the one commit at the end has to cover them all."""
    lab.declare("quorum")
    accounts.hold(first := accounts.worker("first"))
    accounts.send("a" * 2 * COPIES_AT_ONCE + "b")
    accounts.wait_for("b")
    lab.api("DELETE", "queues", lab.vhost, "q.held")
    first.said("has its messages again")
    first.kill()
    accounts.fix()
    accounts.worker("second")
    accounts.wait_for()
    assert accounts.ledger["a"] == list(range(1, accounts.sent["a"] + 1))
