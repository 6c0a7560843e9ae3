"""The order of workers in line, which `peek` and `park` put back as it was."""

import asyncio
from dataclasses import replace

import pytest
from msgspec import structs

from sacctl.messages.visit import VisitRequest, displace_workers, in_line, plan_visit
from sacctl.rabbit.endpoints import Choices, resolve
from sacctl.status.survey import surveying
from tests.integration.harness import eventually

pytestmark = pytest.mark.any_version


def test_a_slow_answer_does_not_move_a_worker_up_the_line(lab):
    lab.declare()
    for name in "abc":
        lab.worker(name)
    broker = resolve(Choices(url=(lab.url,), api=(lab.env["SACCTL_API"],)), Choices())

    def with_a_slow_answer(visit, name):
        """As if the question had taken a minute to reach that worker."""
        evidence = visit.observation.evidence
        answers = [
            structs.replace(each, asked=each.asked - 60)
            if each.report.worker.name == name
            else each
            for each in evidence.answers
        ]
        observation = structs.replace(
            visit.observation, evidence=structs.replace(evidence, answers=answers)
        )
        return replace(visit, observation=observation)

    async def visit_the_queue():
        async with surveying(broker, "q") as survey:
            request = VisitRequest(print, None, broker, "q", None, False)
            visit = with_a_slow_answer(await plan_visit(survey, request, 1, False), "c")
            async with in_line(survey, visit):
                await displace_workers(survey, visit)

    asyncio.run(visit_the_queue())
    lab.workers[0].stop()
    lab.send(b"probe")
    assert eventually(lambda: [each.name for each in lab.workers if each.records]) == ["b"]
