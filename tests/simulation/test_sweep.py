"""No fault at any request of a command loses a message, or makes its exit code claim too much."""

import os
from zlib import crc32

import pytest

from sacctl.base.errors import BrokerError
from sacctl.broker import link
from sacctl.broker.management import Management
from sacctl.cli.main import VERBS
from sacctl.messages.transfer import Sender
from sacctl.rabbit.statistics import Counts, Reports
from tests.simulation.rabbit.line import V3, V40, V43
from tests.simulation.scenarios import SCENARIOS
from tests.simulation.sweep import sweep

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*use of fork"),
    pytest.mark.timeout(0),  # A hang is found in virtual time, and CI runs this on idle cores.
]
VERSIONS = V3, V40, V43
CHANGES_NOTHING = {"status", "check", "wait", "exporter", "verify", "docs"}
HAS_ITS_OWN_PROOF = {"consume", "drill", "sandbox", "node"}
"""The worker has its own simulation. The others touch only queues and brokers that they made."""
SAMPLE = 16
SEED = int(os.environ.get("SEED", 0))
"""SEED=1 and SEED=2 give each scenario the other two versions, and other phases."""


def assert_passes(name, is_wanted, most_failures=5):
    seed = crc32(name.encode()) + SEED
    tried, failures = sweep(SCENARIOS[name], VERSIONS[seed % 3], seed, is_wanted, most_failures)
    assert tried and not failures, f"{len(failures)} of {tried}:\n" + "\n".join(failures)


def test_every_command_that_changes_anything_is_swept():
    swept = {name.partition("_")[0] for name in SCENARIOS}
    assert swept == set(VERBS) - CHANGES_NOTHING - HAS_ITS_OWN_PROOF


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_sample_of_the_faults(name):
    assert_passes(name, lambda number: number % SAMPLE == 1)


@pytest.mark.long
@pytest.mark.parametrize("name", SCENARIOS)
def test_all_other_faults(name):
    assert_passes(name, lambda number: number % SAMPLE != 1)


def believe_a_slow_leader(monkeypatch):
    monkeypatch.setattr(link, "silent_leader", lambda _: Counts(0, 0))
    monkeypatch.setattr("sacctl.lifecycle.delete._prove_empty", nothing({}))
    monkeypatch.setattr("sacctl.lifecycle.delete._require_unused", lambda _: None)


def take_a_failed_list_for_an_empty_one(monkeypatch):
    async def bindings(*args, read=Management.bindings):
        try:
            return await read(*args)
        except BrokerError:
            return []

    monkeypatch.setattr(Management, "bindings", bindings)


def take_any_report_for_a_fresh_one(monkeypatch):
    monkeypatch.setattr(Reports, "has_all_figures", True)


def ack_before_the_confirm(monkeypatch):
    monkeypatch.setattr(Sender, "confirmed", property(lambda self: self._outbox.ledger.sent))


def nothing(result):
    async def stand_in(*_):
        return result

    return stand_in


@pytest.mark.parametrize(
    ("remove_guard", "name", "sign"),
    [
        (believe_a_slow_leader, "delete_a_queue_that_fills_at_the_question-quorum", "lost: "),
        (
            take_a_failed_list_for_an_empty_one,
            "delete_the_new_queue_of_a_migration-classic",
            "reached no queue",
        ),
        (
            take_any_report_for_a_fresh_one,
            "peek_at_a_byte_limit_with_slow_statistics-classic",
            "lost: ",
        ),
        (ack_before_the_confirm, "replay_parked_messages-classic", "AssertionError"),
    ],
)
def test_it_fails_without_a_guard(monkeypatch, remove_guard, name, sign):
    """C1, C2 and C6."""
    remove_guard(monkeypatch)
    with pytest.raises(AssertionError, match=sign):
        assert_passes(name, lambda number: True, most_failures=1)
