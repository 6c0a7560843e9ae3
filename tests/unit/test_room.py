"""Whether a message fits, when the statistics of a queue's count and of its size differ in age."""

import asyncio
from types import SimpleNamespace

import pytest

from sacctl.core.errors import AnswerIsNo
from sacctl.core.observing.statistics import Statistics
from sacctl.core.queues import Queue
from sacctl.ops import room

QUEUE = Queue("q", "/", arguments={"x-max-length-bytes": 1000})


def take_300_bytes(monkeypatch, size, size_is_listed_after):
    """The queue has ten messages, and the statistics count those from the start."""
    now = 0.0

    async def counts(_):
        return SimpleNamespace(ready=10, tells_nothing=False)

    async def statistics_of(*_):
        nonlocal now
        now += 0.25
        return [Statistics(QUEUE, ready=10, size=size if now > size_is_listed_after else 0)]

    monkeypatch.setattr(room, "POLL", 0)
    monkeypatch.setattr(room, "monotonic", lambda: now)
    monkeypatch.setattr(room, "statistics_of", statistics_of)
    link = SimpleNamespace(vhost="/", version=(4, 3), counts=counts)
    asyncio.run(room.Room(None, link, "q").take(300))


@pytest.mark.parametrize("late", [0, 1, 5])
def test_a_size_that_is_older_than_the_count_lets_nothing_in(monkeypatch, late):
    take_300_bytes(monkeypatch, 100, late)
    with pytest.raises(AnswerIsNo, match="could be lost"):
        take_300_bytes(monkeypatch, 1000, late)


@pytest.mark.parametrize(
    ("listed", "count", "size"),
    [(10, 10, 400), (10, 5, 400), (10, 30, 1200), (0, 30, None), (10, None, None)],
)
def test_a_size_grows_with_the_messages_that_the_statistics_have_missed(listed, count, size):
    assert Statistics(QUEUE, ready=listed, size=40 * listed).size_at(count) == size
