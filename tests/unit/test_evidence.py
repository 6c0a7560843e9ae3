import pytest

from sacctl.core.control import Answer, Report, Seat
from sacctl.core.evidence import ROW_LAG, TAG_LAG, read
from sacctl.core.identity import Identity
from sacctl.core.queues import SAC, Queue
from sacctl.core.snapshot import Counts, Row, Sighting, Statistics

A, B = Identity("a", "h", 1, "0000000a"), Identity("b", "h", 2, "0000000b")


def reading(rows, tag=None, kind="classic", version=(4, 0), **more):
    queue = Queue("q", "/", kind, {SAC: True})
    return read(Sighting(Statistics(queue, rows, tag), version, **more))


def answer(worker, joined_ago, delivered_ago=None, turn=1):
    seat = Seat("q", worker.tag(turn), joined_ago, joined_ago, delivered_ago, 0, False, None)
    return Answer(Report(worker, 0, None, 1, None, [seat]), 100.0, 100.01)


@pytest.mark.parametrize(
    ("rows", "tag"),
    [
        ([Row("b")], "b"),
        ([Row("b", flagged=True)], "dead"),
        ([Row("b", flagged=True)], None),
        ([Row("twin", flagged=True), Row("twin", flagged=True)], "twin"),
        ([], "dead"),
        (None, "b"),
    ],
)
def test_evidence_that_does_not_agree_names_nobody(rows, tag):
    status = reading(rows, tag).status
    assert (status.state, status.active, status.ready) == ("unconfirmed", None, None)


def test_a_workers_word_replaces_its_stale_row():
    rows = [Row(A.tag(1), flagged=True), Row(B.tag(1))]
    answers = [answer(A, 0.1, turn=2), answer(B, 9, delivered_ago=0.01)]
    status = reading(rows, A.tag(1), "quorum", answers=answers).status
    assert (status.active.name, status.next, status.standbys[0].tag) == ("b", "a", A.tag(2))


def test_an_old_delivery_proves_nothing_where_a_consumer_can_be_pre_empted():
    answers = [answer(A, 60, delivered_ago=30)]
    assert reading([], None, "quorum", (3, 10), answers=answers).status.active.name == "a"
    assert reading([], None, "quorum", (4, 0), answers=answers).status.active is None
    just_before = [answer(A, 60, delivered_ago=2.1)]
    assert reading([], None, "quorum", answers=just_before, watched=2).status.active is None
    agreed = reading([Row(A.tag(1), flagged=True)], A.tag(1), "quorum", answers=answers)
    assert (agreed.status.active.name, agreed.watch_for) == ("a", ROW_LAG)


def test_order_of_joining_counts_only_if_it_is_certain_and_everyone_answers():
    clear, close = [answer(A, 5), answer(B, 4)], [answer(A, 5), answer(B, 4.999)]
    assert reading([], answers=clear, live=Counts(0, 2)).status.active.name == "a"
    assert reading([], answers=clear, live=Counts(0, 3)).status.active is None
    assert reading([], answers=close, live=Counts(0, 2)).status.active is None
    assert reading([], kind="quorum", answers=clear[:1], live=Counts(0, 1)).status.active is None


def test_priorities_make_an_answer_wait():
    low, high = Row("low", flagged=True), Row("high", flagged=True, priority=5)
    after = reading([low, high], "high", "quorum")
    assert (after.status.active.name, after.hold_for) == ("high", TAG_LAG)
    assert reading([low, high], "low", "quorum").status.active is None
