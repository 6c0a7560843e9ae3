"""Accounts with numbered events, of which some are bad until the handler is fixed."""

import json
import sys
from collections import Counter, defaultdict

from tests.integration.harness.commands import ROOT
from tests.integration.harness.waiting import eventually, lines_of

HANDLER = "--stream", "--", sys.executable, "-ISP", ROOT / "tests/integration/ledger_handler.py"
HOLDING = "--key", "account", "--hold"


class Accounts:
    def __init__(self, lab, queue="q"):
        self._lab, self._queue, self.sent = lab, queue, Counter()

    def send(self, accounts, **properties):
        """One event for each letter. A capital is a bad event of the small letter's account."""
        with self._lab.channel() as channel:
            channel.tx_select()
            for letter in accounts:
                self.sent[account := letter.lower()] += 1
                event = {"account": account, "version": self.sent[account], "bad": letter.isupper()}
                sent = self._lab.properties(delivery_mode=2, **properties)
                channel.basic_publish("", self._queue, json.dumps(event), sent)
            channel.tx_commit()

    def worker(self, name, *options, **more):
        if "--retry-max" not in options:
            options = *options, "--retry-max", "300ms"
        return self._lab.worker(name, *HOLDING, *options, *HANDLER, queue=self._queue, **more)

    def hold(self, worker):
        """Have that worker, which is active, hold the account a."""
        self.send("Aabab" + "b" * 20)
        worker.wait_for("held", key="a")
        self.wait_for("b")

    def fix(self):
        (self._lab.folder / "fixed").touch()

    @property
    def ledger(self):
        versions = defaultdict(list)
        for account, version in map(str.split, lines_of(self._lab.folder / "ledger")):
            versions[account].append(int(version))
        return versions

    def wait_for(self, accounts=None, timeout=60):
        """Until these accounts are complete. None of them may ever have skipped an event."""

        def is_complete():
            ledger = self.ledger
            return all(ledger[each][-1:] == [self.sent[each]] for each in accounts or self.sent)

        eventually(is_complete, timeout)
        for account, versions in self.ledger.items():
            steps = zip([0, *versions], versions, strict=False)
            assert all(now <= before + 1 for before, now in steps), (account, versions)

    @property
    def repeats(self):
        return sum(len(versions) - len(set(versions)) for versions in self.ledger.values())
