"""A queue's size, where the statistics of its count and of its size differ in age."""

import pytest

from sacctl.rabbit.queues import Queue
from sacctl.rabbit.statistics import Statistics

QUEUE = Queue("q", "/", arguments={"x-max-length-bytes": 1000})


@pytest.mark.parametrize(
    ("listed", "count", "size"),
    [(10, 10, 400), (10, 5, 400), (10, 30, 1200), (0, 30, None), (10, None, None)],
)
def test_a_size_grows_with_the_messages_that_the_statistics_have_missed(listed, count, size):
    assert Statistics(QUEUE, ready=listed, size=40 * listed).size_at(count) == size
