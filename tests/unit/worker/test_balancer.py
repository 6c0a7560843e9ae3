"""The balancer's rounds, with workers that answer late."""

import asyncio

import pytest

from sacctl.rabbit.protocol import Answer, Identity, Seat
from sacctl.rabbit.queues import target_of
from sacctl.worker import balancer
from tests.unit.reports import report_of

GROUP = target_of("g", 6)
IDS = "a", "b", "c"


class Workers:
    """In place of the control channel. Each has two partitions, and after a while c is slow."""

    usable = True

    def __init__(self, delay):
        self.asked_aside, self._delay, self._questions = [], delay, 0

    def patience(self, seconds):
        return seconds

    async def ask(self, topics, request, expected, timeout):
        self._questions += 1
        if self._questions > 20:
            raise TimeoutError
        is_late = self._questions > 3 and self._delay > timeout
        return [self._answer(worker) for worker in IDS[: 2 if is_late else 3]]

    async def step_aside(self, topics, request, timeout):
        self.asked_aside.append(request)
        return True

    def _answer(self, worker):
        seats = []
        for index, queue in enumerate(GROUP.queues):
            age = 100 if IDS[index % 3] == worker else 10 + IDS.index(worker)
            seats.append(Seat(queue, f"{worker}.{index}", age, age, None, 0, False, None))
        return Answer(report_of(Identity(worker, "host", 1, worker), seats, "g"), 0, 0)


@pytest.mark.parametrize(("delay", "moves"), [(1.2, False), (60, True)])
def test_only_a_worker_that_stays_silent_counts_as_gone(monkeypatch, delay, moves):
    monkeypatch.setattr(balancer, "ROUND", 0)
    workers = Workers(delay)
    with pytest.raises(TimeoutError):
        asyncio.run(balancer.Balancer("a", lambda: workers, lambda _: None).run(GROUP))
    assert bool(workers.asked_aside) is moves
