"""What `peek` and `park` take, and what they refuse."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sacctl.base.errors import AnswerIsNo
from sacctl.messages.park import require_expected
from sacctl.messages.safety import safe_prefetch
from sacctl.messages.visit import Head, Visit
from sacctl.rabbit.protocol import InHand
from sacctl.rabbit.returns import Lap
from sacctl.rabbit.statistics import Counts, Row
from tests.unit.rabbit.test_identity import message
from tests.unit.rabbit.test_returns import Returns
from tests.unit.status.test_observing import A, answer, evidence, observe


def test_messages_that_two_reports_count_are_prefetched_once():
    rows = [Row("theirs", flagged=True, prefetch=10, connection="c")]
    counts = {"returned": 10, "unacked": 10, "ready": 20}
    seen = evidence(rows, "theirs", "quorum", statistics=counts, counts=Counts(20, 1))
    assert safe_prefetch(observe(seen), 1, None) == 10


def expect(held, head, identity=None):
    worker = answer(A, 5, delivered_ago=1)
    (seat,) = worker.report.seats
    seat.unacked, seat.in_hand = 2, held
    visit = Visit(None, observe(evidence(None, answers=[worker])), 1, 1)
    require_expected(visit, Head([replace(head, redelivered=True)], None), identity)


def test_the_head_has_to_be_the_message_that_the_worker_was_on():
    bad = message(b"bad")
    held = InHand(bad.label, 1, 1, "failed", identity=bad.identity)
    expect(held, bad)
    with pytest.raises(AnswerIsNo, match="moved on"):
        expect(held, message(b"good"))


def test_an_id_is_taken_as_a_terminal_was_shown_it():
    for typed in "a\0b", r"a\x00b":
        expect(None, message(message_id="a\0b"), typed)


@given(st.integers(1, 3000), st.integers(1, 1000), st.booleans())
def test_a_growing_lap_restores_any_list_in_a_few_steps(length, size, same_bodies):
    returns = Returns(length, same_bodies)
    lap, steps = Lap(returns.take_and_return(min(size, length)), is_alone=True), 0
    while lap.wanted:
        lap.take(returns.take_and_return(lap.wanted))
        steps += 1
    assert list(returns.list) == list(range(length)) and steps <= 14
