"""What `peek` and `park` share: their options, and the steps up to holding the head."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from sacctl.cli.terminal import confirm, say
from sacctl.core.endpoints import Broker
from sacctl.core.messages import Delivery
from sacctl.core.observing.status import Consumer
from sacctl.core.records import Record, Recorder
from sacctl.core.working.returns import LARGEST_PREFETCH

if TYPE_CHECKING:
    from sacctl.ops.blocked.head import Head, Visit

Prefetch = Annotated[
    int | None,
    typer.Option(min=1, max=LARGEST_PREFETCH, help="The consumers' own, where none is in sight."),
]
Force = Annotated[
    bool, typer.Option("--force", help="Close the connections of those that will not step aside.")
]


@asynccontextmanager
async def visiting(
    broker: Broker, name: str, count: int, prefetch: int | None, force: bool, ask: bool, yes: bool
) -> AsyncIterator["tuple[Visit, Head | None]"]:
    """With `ask`, also a visit that closes nothing needs the user's word."""
    from sacctl.ops.blocked.head import blocked_partition, holding_head, plan_visit
    from sacctl.ops.handover import casualties
    from sacctl.ops.survey.survey import surveying

    async def consent(consumers: list[Consumer]) -> None:
        say("This closes:")
        for consumer in consumers:
            for line in await casualties(survey, visit.observation, consumer):
                say(f"  {line}")
        if not yes:
            await confirm("Go on?")

    async with surveying(broker, name, for_drain=True) as survey:
        queue = await blocked_partition(survey, name)
        survey.narrow_to(queue)
        visit = await plan_visit(survey, count, prefetch, force, say)
        if visit.is_empty:
            yield visit, None
            return
        aside = ", ".join(each.report.worker.name for each in visit.workers)
        say(f"Plan: take the role on '{queue}' for a moment, with a prefetch of {visit.prefetch}.")
        if aside:
            say(f"These workers step aside, and come back in their order: {aside}")
        if ask and not yes and not (force and visit.in_the_way):
            await confirm("Go on?")
        async with holding_head(survey, visit, consent) as head:
            yield visit, head if head.messages else None


def record_of(visit: "Visit", message: Delivery, verb: str) -> Record:
    import time

    recorder = Recorder(visit.queue, visit.observation.status.group, f"sacctl {verb}", None)
    return recorder.record(message, time.time(), None, None)
