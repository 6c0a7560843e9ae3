"""Migrations under three publishers that never pause, each on its own node."""

import os
import re
import threading
from itertools import cycle, islice

import pytest

from tests.integration.harness import Relay
from tests.integration.traffic import migrate_in_a_row

SHAPES = "", "--type quorum", "--partitions 8 --key routing-key --type classic", "--partitions 16"
IN_A_ROW, NODES = int(os.environ.get("MIGRATIONS", len(SHAPES))), os.environ.get("NODES", 3)

pytestmark = [pytest.mark.long, pytest.mark.broker(nodes=NODES)]


@pytest.mark.timeout(100 * IN_A_ROW)
def test_plain_to_sac_to_quorum_to_8_partitions_to_16(lab):
    messages = migrate_in_a_row(lab, islice(cycle(SHAPES), IN_A_ROW))
    print(f"{IN_A_ROW} migrations, {messages:,} messages, each once and in order")


class StepKiller(Relay):
    """Kills a process as soon as the broker has carried out a change that is new to us."""

    CHANGE = re.compile(rb"\x01..\0\0..((?:\0\x28\0[\x0a\x14\x1e\x28]|\0\x32\0[\x14\x32]).*)", re.S)
    PROBE = re.compile(rb"\x10[0-9a-f]{16}\0\0\0\0\xce$|\x06direct\x01")

    def __init__(self, port):
        super().__init__(port)
        self.steps, self.victim, self.has_victim = set(), None, threading.Event()
        self._is_due = False

    def on_request(self, data):
        found = self.CHANGE.match(data)
        if found and found[1] not in self.steps and not self.PROBE.search(data):
            self.steps.add(found[1])
            self._is_due = True

    def on_answer(self):
        if self._is_due:
            self._is_due = False
            self.has_victim.wait()
            self.victim.kill()


def test_a_kill_at_every_step(lab):
    killer = lab.keep(StepKiller(lab.sandbox.port))

    def kill_at_each_step_of_the_switch(command):
        while not any(
            step.startswith(b"\0\x28\0\x14") and b"ahead" in step for step in killer.steps
        ):
            killer.has_victim.clear()
            killer.victim = lab.start(*command, env={"SACCTL_URL": killer.url})
            killer.has_victim.set()
            killer.victim.ends(-9)

    migrate_in_a_row(lab, ["--partitions 2 --key routing-key"], kill_at_each_step_of_the_switch)
    assert len(killer.steps) >= 20
