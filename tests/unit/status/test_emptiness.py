import random
from math import floor

from sacctl.rabbit.statistics import Counts
from sacctl.status.logic.emptiness import Emptiness, Empty
from tests.unit.status.test_observing import evidence, observe


def is_drained(drain, at, revision, unacked=0):
    statistics = {"ready": 0, "unacked": unacked, "revision": revision}
    seen = evidence([], kind="quorum", counts=Counts(0, 0), statistics=statistics, looked=at)
    return isinstance(drain.judge(observe(seen)), Empty)


def test_an_empty_queue_is_drained_by_its_second_report_and_stays_so():
    drain = Emptiness()
    verdicts = [is_drained(drain, second, second // 5) for second in range(500)]
    assert verdicts == [False] * 11 + [True] * 489


def test_a_report_that_was_on_its_way_is_not_taken_for_a_fresh_one():
    drain = Emptiness()
    looks = (0, 1), (0.3, 2), (0.9, 3), (3, 3), (20, 3)
    assert not any(is_drained(drain, at, revision) for at, revision in looks)


def test_a_revision_that_shows_before_its_counts_is_not_believed():
    drain = Emptiness()
    assert not any(is_drained(drain, at, at // 10) for at in (0, 2, 10, 20))
    assert not is_drained(drain, 20.2, 2, unacked=1)


def test_statistics_without_a_revision_never_show_a_queue_drained():
    drain = Emptiness()
    assert not any(is_drained(drain, at, None) for at in range(60))


def test_old_reports_from_two_leaders_are_not_taken_for_a_fresh_one():
    drain = Emptiness()
    looks = (0, 70), (1, 70), (2, 80), (3, 80 + 3), (5, 80 + 3), (10, 80 + 3)
    assert not any(is_drained(drain, at, revision) for at, revision in looks)


def test_the_figures_of_a_former_leader_are_no_report_when_they_go():
    drain = Emptiness()
    looks = (0, 70), (1, 70), (2, 70 + 3), (4, 3), (20, 3), (21, 4), (30, 4)
    assert not any(is_drained(drain, at, revision) for at, revision in looks)
    assert [is_drained(drain, at, 5) for at in (51, 52)] == [False, True]


def last_report_collected(now, interval, first_report, first_collection):
    """The number and the time of the report that the API shows."""
    collection = now - (now - first_collection) % 5
    number = floor((collection - first_report) / interval)
    return 100 + number, first_report + number * interval


def test_a_message_is_never_missed_whenever_the_queue_reports_and_the_api_collects():
    chance = random.Random(1)
    for _ in range(100):
        interval = chance.choice([5, 30])
        clocks = interval, chance.uniform(0, interval), chance.uniform(0, 5)
        holding, empty, verdicts = Emptiness(), Emptiness(), []
        for now in range(2 * interval + 9):
            revision, reported = last_report_collected(now, *clocks)
            assert not is_drained(holding, now, revision, unacked=int(reported > 0)), clocks
            verdicts.append(is_drained(empty, now, revision))
        assert verdicts[-1], clocks
