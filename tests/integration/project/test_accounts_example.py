"""examples/accounts.py, on a real PostgreSQL."""

import json
import random
import signal
from collections import Counter
from contextlib import closing, contextmanager

import pytest

from tests.integration.harness.commands import ROOT
from tests.integration.harness.waiting import eventually
from tests.integration.postgres import Postgres

pytestmark = [pytest.mark.long, pytest.mark.any_version]

OPTIONS = (
    "--batch",
    200,
    "--parallel",
    8,
    "--key",
    "account",
    "--hold",
    "--warm",
    "--retry-max",
    "1s",
)


class Bank:
    """500 accounts, one with a fifth of the traffic, and what their rows have to become."""

    def __init__(self):
        self.versions, self.balances, self._random = Counter(), Counter(), random.Random(1)

    def events(self, count):
        lines = []
        for _ in range(count):
            account = f"A-{0 if self._random.random() < 0.2 else self._random.randrange(1, 500)}"
            amount = self._random.randint(-9_999, 9_999)
            self.versions[account] += 1
            self.balances[account] += amount
            lines.append(event(account, self.versions[account], amount))
        return "\n".join(lines)

    @property
    def rows(self):
        return {(name, version, self.balances[name]) for name, version in self.versions.items()}


def event(account, version, amount):
    return json.dumps({"account": account, "version": version, "amount": amount})


def test_every_balance_is_right_after_kills_and_an_outage(lab):
    database, bank = lab.keep(Postgres()), Bank()
    database.start()
    database.rows((ROOT / "examples/accounts.sql").read_text())
    lab.declare("quorum")
    handler = "--stream", "--", ROOT / "examples/accounts.py"
    a, b, c = (lab.worker(name, *OPTIONS, *handler, env=database.env) for name in "abc")

    def applied():
        return database.rows("SELECT coalesce(sum(version), 0) FROM accounts")[0][0]

    def catch_up():
        eventually(lambda: applied() >= bank.versions.total())

    def events(name):
        return [each for worker in (a, b, c) for each in worker.events(name)]

    @contextmanager
    def in_mid_transaction():
        with closing(database.connect()) as blocker:
            blocker.execute("LOCK accounts IN EXCLUSIVE MODE")
            lab.run("publish", "q", "--lines", "-", input=bank.events(4_000))
            eventually(lambda: database.rows("SELECT 1 FROM pg_locks WHERE NOT granted"))
            yield

    # Batches are committed that the worker never acks, so they come again.
    with in_mid_transaction():
        a.signal(signal.SIGSTOP)
    eventually(applied)
    a.kill()
    catch_up()

    # The database goes away under one worker, and is still away when the next takes over.
    with in_mid_transaction():
        database.crash()
    eventually(lambda: events("failed"))
    b.kill()
    c.wait_for("failed")
    database.start()
    catch_up()
    assert set(database.rows("SELECT * FROM accounts")) == bank.rows
    assert not events("parked")

    # Neither a gap nor a bad event is applied or dropped, and the other accounts go on.
    bad = [event("gap", 10**6, 5), event("zero", 0, 5), event("rich", 1, 2**63)]
    lines = "not JSON", bank.events(9), *bad, event("zero", 1, 5), bank.events(9)
    lab.run("publish", "q", "--lines", "-", input="\n".join(lines))

    def are_held():
        lab.run("publish", "q", "--lines", "-", input=bank.events(9))
        return {each["key"] for each in c.events("held")} >= {"gap", "zero", "rich"}

    eventually(are_held)
    catch_up()
    assert [each["body"] for each in c.records if each["outcome"] == "parked"] == ["not JSON"]
    assert set(database.rows("SELECT * FROM accounts")) == bank.rows
