"""Held keys through kills, and through copies that arrive after their worker has gone."""

import os
import threading
from itertools import count

import pytest

from tests.integration.harness import Accounts, Killer, Relay, eventually

STRIDE = int(os.environ.get("KILL_STRIDE", 7))
"""1 kills at every answer of the broker, which takes minutes."""


class LateKiller(Killer):
    def __init__(self, port):
        super().__init__(port, -1)

    def arm(self, victim, nth):
        self.victim, self._left = victim, count(nth, -1)
        self.has_victim.set()


@pytest.mark.long
def test_a_kill_at_any_step_of_holding_and_resuming_keeps_every_account_right(lab, kind):
    lab.declare(kind)
    accounts, options = Accounts(lab), ("--prefetch", 6, "--retry-max", "50ms")
    for step in count(0, STRIDE):
        (lab.folder / "fixed").unlink(missing_ok=True)
        relay = lab.keep(LateKiller(lab.sandbox.port))
        victim = accounts.worker("victim", *options, env={"SACCTL_URL": relay.url})
        successor = accounts.worker("successor", *options)
        relay.arm(victim, step)
        accounts.send("aA" + "ab" * 8)
        accounts.wait_for("b")
        accounts.fix()
        accounts.send("ab" * 3)
        accounts.wait_for()
        has_survived = victim.popen.poll() is None and not successor.events("active")
        successor.stop()
        victim.kill()
        relay.kill()
        if has_survived:
            break
    print(f"it was killed at {step // STRIDE} of {step} steps")
    assert victim.events("held") and step
    # The last kill may have come between a handler's write and the worker's record of it.
    accounts.worker("last", *options)
    lab.run("wait", "q", "--drained")
    assert lab.verify("--key", "account", "--seq", "version")["messages"] == accounts.sent.total()


class StuckCopies(Relay):
    def __init__(self, port):
        self.is_armed, self.is_stuck, self.may_go = False, threading.Event(), threading.Event()
        super().__init__(port)

    def on_request(self, data):
        if self.is_armed and b"sacctl-heldS" in data:
            self.is_stuck.set()
            self.may_go.wait(120)

    def keeps_open(self):
        # A broker can drop a publish if the connection's end comes right behind it.
        return self.may_go.is_set()


def test_a_copy_that_arrives_after_its_key_has_resumed_is_not_handled(lab, kind):
    lab.declare(kind)
    accounts, relay = Accounts(lab), lab.keep(StuckCopies(lab.sandbox.port))
    first = accounts.worker("first", env={"SACCTL_URL": relay.url})
    accounts.hold(first)
    relay.is_armed = True
    accounts.send("a")
    assert relay.is_stuck.wait(60)
    first.kill()
    accounts.fix()
    accounts.send("aa")
    second = accounts.worker("second")
    accounts.wait_for()
    second.stop()
    relay.may_go.set()
    eventually(lambda: lab.ready("q.held"))
    accounts.send("a")
    accounts.worker("third")
    accounts.wait_for()
    assert accounts.ledger["a"] == list(range(1, accounts.sent["a"] + 1))
