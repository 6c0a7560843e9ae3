from sacctl.core.observing.drain import FRESH_REVISION, Drain
from sacctl.core.observing.statistics import Counts
from tests.unit.test_observing import evidence, observe


def test_a_long_wait_on_an_empty_queue_keeps_few_revisions():
    drain = Drain()
    for revision in range(100):
        statistics = {"ready": 0, "unacked": 0, "revision": revision}
        seen = evidence([], kind="quorum", counts=Counts(0, 0), statistics=statistics, looked=99)
        assert (drain.unmet(observe(seen)) is None) == (revision + 1 >= FRESH_REVISION)
    assert len(drain._revisions) == FRESH_REVISION
