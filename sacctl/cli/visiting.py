"""What `peek` and `park` share: their options, and the steps up to holding the head."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from sacctl.cli.terminal import confirm, say
from sacctl.core.deaths import first_death
from sacctl.core.endpoints import Broker
from sacctl.core.messages import Delivery
from sacctl.core.observing.status import Consumer
from sacctl.core.records import Recorder
from sacctl.core.working.returns import LARGEST_PREFETCH

if TYPE_CHECKING:
    from sacctl.ops.blocked.head import Head, Visit
    from sacctl.ops.survey.survey import Survey

Prefetch = Annotated[
    int | None,
    typer.Option(min=1, max=LARGEST_PREFETCH, help="The consumers' own, where none is in sight."),
]
Force = Annotated[
    bool, typer.Option("--force", help="Close the connections of those that will not step aside.")
]


@asynccontextmanager
async def planned(
    broker: Broker, name: str, count: int, prefetch: int | None, force: bool, to_park: bool
) -> AsyncIterator["tuple[Survey, Visit]"]:
    from sacctl.ops.blocked.head import blocked_partition, plan_visit
    from sacctl.ops.locks import only_one
    from sacctl.ops.survey.survey import surveying

    async with surveying(broker, name, for_drain=True) as survey:
        queue = await blocked_partition(survey, name)
        survey.narrow_to(queue)
        # Before the look, as nothing else tells the head from an equal message behind it.
        async with only_one(broker, queue) if to_park else nullcontext():
            yield survey, await plan_visit(survey, count, prefetch, force, say, to_park)


@asynccontextmanager
async def visiting(
    survey: "Survey", visit: "Visit", ask: bool, yes: bool
) -> AsyncIterator["Head | None"]:
    """With `ask`, also a visit that closes nothing needs the user's word."""
    from sacctl.ops.blocked.head import holding_head
    from sacctl.ops.handover import casualties

    async def consent(consumers: list[Consumer]) -> None:
        say("This closes:")
        for consumer in consumers:
            for line in await casualties(survey, visit.observation, consumer):
                say(f"  {line}")
        if not yes:
            await confirm("Go on?")

    if visit.is_empty:
        yield None
        return
    queue, aside = visit.queue, ", ".join(each.report.worker.name for each in visit.workers)
    say(f"Plan: take the role on '{queue}' for a moment, with a prefetch of {visit.prefetch}.")
    if aside:
        say(f"These workers step aside, and come back in their order: {aside}")
    if ask and not yes and not (visit.force and visit.in_the_way):
        await confirm("Go on?")
    async with holding_head(survey, visit, consent) as head:
        yield head if head.messages else None


def record_of(visit: "Visit", message: Delivery, verb: str) -> dict[str, Any]:
    """A worker's record, with the message's identity, and its first death if it has had one."""
    import time

    recorder = Recorder(visit.queue, visit.observation.status.group, f"sacctl {verb}", None)
    record = msgspec.to_builtins(recorder.record(message, time.time(), None, None))
    death = first_death(message.headers)
    return {**record, "identity": message.identity, **({"death": death} if death else {})}
