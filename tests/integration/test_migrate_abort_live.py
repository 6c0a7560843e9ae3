"""`migrate --abort` from every step, under three publishers that are each on their own node."""

import pytest

from tests.integration.harness import StepKiller
from tests.integration.traffic import UNWATCHED, Traffic, plain_queue, topology

pytestmark = [pytest.mark.long, pytest.mark.broker(nodes=3)]
MIGRATE = "migrate", "old", "q", "--yes", "--type", "quorum", "--timeout", 1, *UNWATCHED
ABORT = "migrate", "old", "q", "--yes", "--abort", "--force"


@pytest.fixture
def traffic(lab):
    plain_queue(lab)
    traffic = Traffic(lab, pause=0.05)
    yield traffic
    traffic.consume_plainly("old")
    traffic.assert_none_lost("old")


def assert_is_back(lab):
    names, bindings = topology(lab)
    assert names - {"q"} == {"old"} and bindings == {("amq.topic", "old")}


def test_an_abort_from_every_step_of_the_migration(lab, traffic):
    killer = lab.keep(StepKiller(lab.sandbox.port))
    while killer.start(lab, *MIGRATE).popen.wait(90) == -9:
        lab.run(*ABORT)
        assert_is_back(lab)
    assert "timed out" in killer.victim.err.read_text() and len(killer.steps) >= 15
    lab.run(*ABORT)
    assert_is_back(lab)


def test_a_kill_at_every_step_of_the_abort(lab, traffic):
    lab.run(*MIGRATE, code=1)
    killer = lab.keep(StepKiller(lab.sandbox.port))
    while killer.start(lab, *ABORT).popen.wait(90) == -9:
        pass
    killer.victim.ends()
    assert len(killer.steps) >= 15
    assert_is_back(lab)
