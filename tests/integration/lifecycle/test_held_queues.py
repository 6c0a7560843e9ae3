"""`migrate`, `delete`, `handover` and `rebalance` beside held keys."""

import json
import signal

import pytest

from tests.integration.harness import Accounts, eventually
from tests.integration.harness.accounts import HANDLER
from tests.integration.messages.test_held_keys import is_marked, stop
from tests.integration.traffic import UNWATCHED

MIGRATE = "migrate", "old", "q", "--yes", *UNWATCHED


def send_by_binding(lab, accounts, account):
    accounts.sent[account] += 1
    with lab.channel() as channel:
        channel.confirm_delivery()
        event = {"account": account, "version": accounts.sent[account]}
        channel.basic_publish("amq.direct", "k", json.dumps(event), mandatory=True)


@pytest.mark.long
def test_new_stays_closed_for_a_key_that_is_held_during_the_drain(lab):
    lab.declare("classic", "--bind", "amq.direct:k", queue="old")
    accounts = Accounts(lab, "old")
    accounts.send("Aa" + "b" * 20)
    migration = lab.start(*MIGRATE).said("nobody consumes 'old'")
    send_by_binding(lab, accounts, "a")
    Accounts(lab).worker("new", wait=False).waits_for_a_migration()
    old = accounts.worker("old")
    migration.said("'old' has held messages").kill()
    assert "park old --held KEY" in lab.run(*MIGRATE, "--timeout", 18, code=1).stderr
    assert not accounts.ledger["a"]
    accounts.fix()
    lab.run(*MIGRATE)
    accounts.wait_for()
    stop(old)
    lab.run("delete", "old", "--yes")
    assert lab.queues().keys() == {"q", "q.held"}


@pytest.mark.any_version
def test_migrate_begins_only_by_force_while_keys_are_held_and_an_abort_keeps_their_order(lab):
    lab.declare("classic", "--bind", "amq.direct:k", queue="old")
    accounts = Accounts(lab, "old")
    accounts.hold(accounts.worker("old"))
    assert "has held messages" in lab.run(*MIGRATE, code=1).stderr
    assert "q" not in lab.queues()
    lab.start(*MIGRATE, "--force").said("stays closed").kill()
    for account in "aba":
        send_by_binding(lab, accounts, account)
    assert lab.json("migrate", "old", "q", "--abort", "--yes")["moved"] == 3
    accounts.wait_for("b")
    accounts.fix()
    accounts.wait_for()


def test_delete_counts_held_messages_and_spares_an_applications_queue(lab, kind):
    lab.declare(kind)
    accounts = Accounts(lab)
    accounts.hold(worker := accounts.worker("holder"))
    stop(worker)
    assert "has held messages" in lab.run("delete", "q", "--yes", code=1).stderr
    least = lab.user("management", configure=r"^q(\.held|\.parked)?$|^sacctl\.")
    lab.run("delete", "q", "--yes", "--force", env=least)
    assert not lab.queues() and not is_marked(lab)
    lab.declare(kind)
    lab.theirs("classic", "q.held")
    released = lab.user("management", configure=r"^q(\.parked)?$")
    lab.run("delete", "q", "--yes", "--force", env=released)
    assert lab.queues().keys() == {"q.held"}


def test_handover_goes_to_a_worker_that_resumes_the_held_keys(lab, kind):
    lab.declare(kind)
    accounts = Accounts(lab)
    first = accounts.worker("first")
    lab.worker("plain", *HANDLER)
    accounts.hold(first)
    assert "--hold" in lab.run("handover", "q", "--yes", code=1).stderr
    second = accounts.worker("second")
    assert "--hold" in lab.run("handover", "q", "--to", "plain", "--yes", code=1).stderr
    assert "second" in lab.run("handover", "q", "--yes").stdout
    second.wait_for("failed", key="a")
    accounts.send("ab")
    accounts.fix()
    accounts.wait_for()
    assert accounts.repeats == 0


@pytest.mark.long
def test_a_forced_handover_takes_the_held_keys_from_a_frozen_worker(lab, kind):
    lab.declare(kind)
    accounts = Accounts(lab)
    accounts.hold(first := accounts.worker("first", "--heartbeat", 30))
    accounts.worker("second")
    eventually(lambda: lab.status(code=None)["active"]["connection"])
    first.signal(signal.SIGSTOP)
    assert "second" in lab.run("handover", "q", "--force", "--yes").stdout
    first.signal(signal.SIGCONT)
    accounts.send("ab")
    accounts.fix()
    accounts.wait_for()


@pytest.mark.any_version
def test_rebalance_moves_held_keys_only_among_workers_that_hold(lab):
    lab.declare("classic", "--partitions", 2)
    accounts = Accounts(lab, "q.0")
    first = Accounts(lab).worker("first")
    accounts.hold(first)
    second = Accounts(lab).worker("second", "--standby")
    plain = lab.worker("plain", "--standby", *HANDLER)
    assert "without --hold" in lab.run("handover", "q", "--from", "first", "-y", code=1).stderr
    stop(plain)
    lab.run("handover", "q", "--from", "first", "--yes")
    second.wait_for("failed", key="a")
    lab.run("rebalance", "q", "--include", "first")
    accounts.send("ab")
    accounts.fix()
    accounts.wait_for()
    assert accounts.repeats == 0
