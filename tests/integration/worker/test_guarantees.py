"""In order, at least once and one at a time, for every kind of destination."""

import pytest

from tests.integration.harness import stream
from tests.service import Service

pytestmark = pytest.mark.any_version

DESTINATIONS = {
    "log": (),
    "command": ("--", "true"),
    "stream": stream("while read -r _; do echo ok; done"),
    "post": ("--post",),
}


@pytest.fixture(params=DESTINATIONS)
def workers(request, lab, kind):
    lab.declare(kind)
    with Service() as service:
        options = *DESTINATIONS[request.param], *[service.url] * (request.param == "post")
        yield [lab.worker(name, "--prefetch", 5, *options) for name in "abc"]


def test_polite_exits_repeat_nothing_and_a_crash_loses_nothing(lab, workers):
    first, second, third = workers
    lab.load()
    first.handles(20).stop()
    second.handles(20)
    lab.run("handover", "q", "--yes")
    third.handles(20)
    before = [record["seq"] for each in (first, second) for record in each.records]
    assert [*before, third.records[0]["seq"]] == list(range(1, len(before) + 2))
    third.kill()
    second.handles(20)
    assert len(lab.verify_load()["failovers"]) == 3
