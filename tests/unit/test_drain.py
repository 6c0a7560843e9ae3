from sacctl.core.observing.drain import FRESH_REVISION, Drain
from sacctl.core.observing.statistics import Counts
from tests.unit.test_observing import evidence, observe


def is_drained(drain, at, revision, unacked=0):
    statistics = {"ready": 0, "unacked": unacked, "revision": revision}
    seen = evidence([], kind="quorum", counts=Counts(0, 0), statistics=statistics, looked=at)
    return drain.unmet(observe(seen)) is None


def test_a_long_wait_on_an_empty_queue_keeps_few_revisions():
    drain = Drain()
    verdicts = [is_drained(drain, second, second // 5) for second in range(500)]
    assert verdicts == [False] * 11 + [True] * 489
    assert len(drain._revisions) == FRESH_REVISION


def test_a_report_that_was_on_its_way_is_not_taken_for_a_fresh_one():
    drain = Drain()
    looks = (0, 1), (0.3, 2), (0.9, 3), (3, 3)
    assert not any(is_drained(drain, at, revision) for at, revision in looks)


def test_a_revision_that_shows_before_its_counts_is_not_believed():
    drain = Drain()
    assert not any(is_drained(drain, at, at // 5) for at in (0, 2, 5, 10))
    assert not is_drained(drain, 10.2, 2, unacked=1)
