import pytest
from hypothesis import given
from hypothesis import strategies as st

from sacctl.base.errors import BadUsage, WrongKind
from sacctl.drill.conduct import TheirDeclaration
from sacctl.drill.plan import NODE_FAULTS, PROCESS_FAULTS, Setup, plan
from sacctl.drill.queues import setup_for
from sacctl.rabbit.queues import SAC, TYPE


def steps_of(seed=1, **options):
    return plan(Setup(seed=seed, **options), sandbox_nodes=3, can_relay=True)


@given(st.integers(), st.lists(st.sampled_from(PROCESS_FAULTS + NODE_FAULTS), unique=True))
def test_a_peek_overlaps_one_of_the_chosen_faults_of_a_worker(seed, others):
    steps = steps_of(seed, faults=("peek", *others), rounds=4 * (len(others) + 1))
    peeks = [step for step in steps if step.peeks_lead is not None]
    assert [step.long for step in peeks] == [False, False, False, True]
    allowed = set(others) & set(PROCESS_FAULTS) or {"handover", "term"}
    assert all(step.fault in allowed and abs(step.peeks_lead) <= 0.5 for step in peeks)


def test_peeks_come_only_on_request():
    assert all(step.peeks_lead is None for step in steps_of())


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"app_defaults": True, "partitions": 2}, "--app-defaults"),
        ({"app_defaults": True, "mode": "competing"}, "--app-defaults"),
        ({"fail_for": 1, "worker": "true"}, "--fail-for"),
        ({"fail_for": 1, "rounds": 0}, "--fail-for"),
        ({"faults": ("peek",), "worker": "true"}, "peek"),
        ({"batch": 5, "worker": "true"}, "--batch"),
        ({"warm": True, "mode": "competing"}, "--warm"),
        ({"post": True, "worker": "true"}, "--post"),
        ({"post": True, "warm": True}, "--warm"),
        ({"hold": True, "worker": "true"}, "--hold"),
        ({"hold": True, "rounds": 0}, "--hold"),
    ],
)
def test_what_could_not_happen_is_refused(options, named):
    with pytest.raises(BadUsage, match=named):
        steps_of(**options)


def test_the_type_that_a_consumer_declares_is_drilled():
    assert setup_for(TheirDeclaration({SAC: True, TYPE: "quorum"}), Setup(seed=1)).type == "quorum"
    assert setup_for(TheirDeclaration({SAC: True}), Setup(seed=1)).type == "classic"
    with pytest.raises(BadUsage, match="declares a classic queue"):
        setup_for(TheirDeclaration({SAC: True, TYPE: "classic"}), Setup(seed=1, type="quorum"))


@pytest.mark.parametrize(
    ("declared", "words"),
    [
        (TheirDeclaration({SAC: "true"}), f"without {SAC}"),
        (TheirDeclaration({SAC: True}, exclusive=True), "exclusive"),
        (TheirDeclaration({SAC: True, TYPE: "stream"}), "stream"),
    ],
)
def test_a_declared_queue_with_no_standbys_is_refused(declared, words):
    with pytest.raises(WrongKind, match=words):
        setup_for(declared, Setup(seed=1))


@pytest.mark.parametrize(
    ("options", "is_slow"),
    [
        ({}, False),
        ({"parallel": 1}, False),
        ({"parallel": 2}, True),
        ({"parallel": 2, "batch": 5}, False),
    ],
)
def test_a_key_is_made_slow_only_where_a_worker_would_hold_it(options, is_slow):
    assert Setup(seed=1, hold=True, **options).slows_a_key == is_slow
