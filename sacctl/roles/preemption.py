"""Let another library's consumer finish its unacked messages before its connection is closed.

On a 4.x quorum queue, subscribing with a higher priority stops further deliveries to it. But on
4.3, if it then leaves with a message unacked, it stays in line as a ghost, and the queue has no
active consumer. So there we pre-empt only a consumer that is seen to ack each message, and never
close it before it has finished.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import pairwise

from sacctl.base.errors import AnswerIsNo, Unknown
from sacctl.base.text import Say
from sacctl.broker.gateway import reaching
from sacctl.broker.taking import Arrivals, subscribe_as_visitor
from sacctl.host.clock import monotonic
from sacctl.rabbit.findings import restart_queue
from sacctl.rabbit.protocol import VISITOR_TAG
from sacctl.rabbit.statistics import TWO_REPORTS
from sacctl.status.logic.emptiness import Emptiness, Empty
from sacctl.status.logic.observation import Observation
from sacctl.status.logic.progress import is_redelivering
from sacctl.status.logic.status import Consumer
from sacctl.status.survey import POLL, Survey


def can_pause(observation: Observation) -> bool:
    """Pre-empting stalls a queue with a node down, and is no use if the consumer never acks."""
    evidence, active = observation.evidence, observation.status.active
    is_hopeless = any(each.code in ("stuck", "retrying") for each in observation.status.findings)
    return (
        evidence.behaviour.has_priorities
        and evidence.behaviour.delivery_limit != 0
        and not evidence.statistics.down_nodes
        and not (active is None or active.worker_id or active.auto_ack or is_hopeless)
    )


@asynccontextmanager
async def paused(
    survey: Survey, before: Observation, timeout: float, say: Say
) -> AsyncIterator[None]:
    """Close the active consumer in this block. If it finished in time, it has nothing unacked."""
    status, evidence = before.status, before.evidence
    assert status.active is not None
    active, deadline = status.active, monotonic() + timeout
    if evidence.behaviour.leaves_ghosts and not await _will_finish(survey, active, timeout + 2):
        say(f"{active.label} is not seen to ack each message")
        yield
        return
    say(f"letting {active.label} finish what it holds")
    async with reaching(survey.broker, "sacctl handover") as gateway:
        channel, batch = await gateway.link.channel(), Arrivals(gateway.link)
        prefetch = max(1, evidence.statistics.returned or 0)
        above = max(each.priority for each in status.consumers) + 1
        await subscribe_as_visitor(channel, evidence.behaviour, batch.add, prefetch, above)
        if evidence.behaviour.leaves_ghosts:
            deadline = monotonic() + max(timeout, TWO_REPORTS)
        if await _has_role(survey, batch, deadline):
            yield
            await _until_gone(survey, active)
            return
        if evidence.behaviour.leaves_ghosts:
            raise AnswerIsNo(
                f"{active.label} has not finished, "
                "and closing it now would leave the queue with no active consumer",
                "It gets no more messages until it has acked all that it holds.",
                f"If it does not, stop it, and free the queue: {restart_queue(evidence.queue)}",
            )
        say(f"{active.label} has not finished after {timeout:g} s")
    yield


async def _will_finish(survey: Survey, active: Consumer, patience: float) -> bool:
    """Whether the consumer acks each message. One that acks batches would wait for more."""
    emptiness, totals, falls = Emptiness(), set[int](), list[int]()
    survey.count_freshly()
    async for (now,) in survey.looks(min(patience, TWO_REPORTS), thorough=False):
        trends = now.evidence.statistics.trends
        totals.update(total for _, total in trends.acks.samples[-1:])
        falls += await _falls(survey, now.status.name)
        takes_one = active.prefetch == 1 or all(n <= 1 for _, n in trends.unacked.samples[-6:])
        goes_singly = falls.count(1) >= max(3, len(falls) / 4)
        if (
            (len(totals) > 2 and takes_one)
            or goes_singly
            or isinstance(emptiness.judge(now), Empty)
        ):
            return not is_redelivering(now.evidence)
    return False


async def _falls(survey: Survey, queue: str) -> list[int]:
    """By how much the backlog fell each time, in half a second of quick counts."""
    until, counts = monotonic() + 0.5, list[int]()
    while survey.amqp().link and monotonic() < until:
        if not isinstance(live := await survey.amqp().gateway.counts(queue), Unknown):
            counts.append(live.ready)
        await asyncio.sleep(0.001)
    await asyncio.sleep(until - monotonic())
    return [before - after for before, after in pairwise(counts) if after < before]


async def _has_role(survey: Survey, batch: Arrivals, deadline: float) -> bool:
    """Wait until we are active, which a delivery shows or, on an empty queue, the API."""
    async for (now,) in survey.looks(deadline - monotonic(), thorough=False):
        rows = now.evidence.statistics.rows or []
        is_flagged = any(row.tag == VISITOR_TAG and row.flagged for row in rows)
        if is_flagged or await batch.reaches(1, POLL):
            return True
    return False


async def _until_gone(survey: Survey, consumer: Consumer) -> None:
    """Wait for the closed consumer to go, as it would get the role back if we left first."""
    await asyncio.sleep(POLL)
    async for (now,) in survey.looks(5, thorough=False):
        if all(each.connection != consumer.connection for each in now.status.consumers):
            return
