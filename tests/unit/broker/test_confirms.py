from hypothesis import given
from hypothesis import strategies as st

from sacctl.base.text import as_ranges
from sacctl.broker.outbox import Confirms


@given(st.lists(st.tuples(st.integers(1, 12), st.booleans(), st.booleans())))
def test_the_reach_ends_at_the_first_message_that_is_not_confirmed(answers):
    ledger, truth = Confirms(), {}
    for number in range(1, 13):
        ledger.add(number * 10)
    for number, and_earlier, taken in answers:
        ledger.answer(number, and_earlier, taken)
        truth = dict.fromkeys(range(1 if and_earlier else number, number + 1), taken) | truth
    reach = next(number for number in range(1, 14) if not truth.get(number)) - 1
    assert (ledger.confirmed, ledger.reach) == (reach, reach * 10)
    for verdict in True, False, None:
        expected = [n * 10 for n in range(reach + 1, 13) if truth.get(n) is verdict]
        assert ledger.positions(verdict) == expected


def test_a_returned_message_stays_refused_when_its_ack_comes():
    ledger = Confirms()
    for line in 4, 6, 9:
        ledger.add(line)
    ledger.returned(6)
    ledger.answer(3, True, True)
    assert (ledger.reach, ledger.positions(False), ledger.positions(True)) == (4, [6], [9])


def test_ranges():
    assert as_ranges([1, 2, 3, 7, 9, 10]) == "1-3, 7, 9-10"
