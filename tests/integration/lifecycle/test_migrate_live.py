"""Migrations under three publishers that never pause, each on its own node."""

import os
from itertools import cycle, islice

import pytest

from tests.integration.harness import StepKiller
from tests.integration.traffic import UNWATCHED, Traffic, migrate_in_a_row, plain_queue, topology

SHAPES = "", "--type quorum", "--partitions 8 --key routing-key --type classic", "--partitions 16"
IN_A_ROW, NODES = int(os.environ.get("MIGRATIONS", len(SHAPES))), os.environ.get("NODES", 3)

pytestmark = [pytest.mark.long, pytest.mark.broker(nodes=NODES)]


@pytest.mark.timeout(100 * IN_A_ROW)
def test_plain_to_sac_to_quorum_to_8_partitions_to_16(lab):
    messages = migrate_in_a_row(lab, islice(cycle(SHAPES), IN_A_ROW))
    print(f"{IN_A_ROW} migrations, {messages:,} messages, each once and in order")


def test_a_kill_at_every_step(lab):
    killer = lab.keep(StepKiller(lab.sandbox.port))

    def kill_at_each_step_of_the_switch(command):
        while not any(
            step.startswith(b"\0\x28\0\x14") and b"ahead" in step for step in killer.steps
        ):
            killer.start(lab, *command).ends(-9)

    migrate_in_a_row(lab, ["--partitions 2 --key routing-key"], kill_at_each_step_of_the_switch)
    assert len(killer.steps) >= 20


def test_an_abort(lab):
    """The sweep aborts from every step, and kills the abort at each of its own."""
    plain_queue(lab)
    traffic = Traffic(lab, pause=0.05)
    migrate = "migrate", "old", "q", "--yes"
    lab.run(*migrate, "--type", "quorum", "--timeout", 1, *UNWATCHED, code=1)
    lab.run(*migrate, "--abort", "--force")
    names, bindings = topology(lab)
    assert names - {"q"} == {"old"} and bindings == {("amq.topic", "old")}
    traffic.consume_plainly("old")
    traffic.assert_none_lost("old")
