"""What `peek` and `park` share: their options, and the steps up to holding the head."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from sacctl.base.errors import BadUsage
from sacctl.cli.terminal import confirm, say
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.messages import Delivery, first_death
from sacctl.rabbit.queues import HELD_SUFFIX, Queue
from sacctl.rabbit.records import Recorder
from sacctl.rabbit.returns import LARGEST_PREFETCH
from sacctl.status.logic.status import Consumer

if TYPE_CHECKING:
    from sacctl.messages.visit import Consent, Head, Visit
    from sacctl.status.logic.observation import Observation
    from sacctl.status.survey import Survey

Prefetch = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=LARGEST_PREFETCH,
        help="The prefetch of the queue's consumers. Give it if sacctl asks for it.",
    ),
]
Force = Annotated[
    bool,
    typer.Option("--force", help="Close the connections of consumers that will not step aside."),
]
Held = Annotated[
    str | None,
    typer.Option(
        metavar="KEY", help="Take this key's first held message, in place of the queue's first."
    ),
]


@asynccontextmanager
async def planned(
    broker: Broker, name: str, count: int, prefetch: int | None, force: bool, to_park: bool
) -> AsyncIterator["tuple[Survey, Visit, list[str]]"]:
    """Plan a visit. Yield the survey, the visit, and a hint about `--held` if keys are held."""
    from sacctl.broker.gateway import reaching
    from sacctl.broker.locks import only_one
    from sacctl.messages.visit import blocked_partition, plan_visit
    from sacctl.status.held_keys import refuse_held_queue
    from sacctl.status.survey import surveying

    if name.endswith(HELD_SUFFIX):
        async with reaching(broker, "sacctl look") as gateway:
            await refuse_held_queue(gateway, name)
    async with surveying(broker, name, for_drain=True) as survey:
        try:
            queue = await blocked_partition(survey, name)
        except BadUsage as error:
            partitions = [each.status.name for each in await survey.look(thorough=False)]
            error.advice += tuple(await _pointer_to_held(survey, name, partitions))
            raise
        survey.select(queue)
        pointer = await _pointer_to_held(survey, queue, [queue])
        # Lock before looking, as nothing else tells the head from an equal message behind it.
        async with only_one(broker, queue) if to_park else nullcontext():
            yield survey, await plan_visit(survey, count, prefetch, force, say, to_park), pointer


async def _pointer_to_held(survey: "Survey", name: str, queues: list[str]) -> list[str]:
    from sacctl.base.errors import Unknown
    from sacctl.broker.gateway import reaching
    from sacctl.status.held_keys import ways_to_held, with_held_keys

    async with reaching(survey.broker, "sacctl look") as gateway:
        marked = await with_held_keys(gateway, queues)
    if isinstance(marked, Unknown) or not marked:  # It is only a hint.
        return []
    ways = ways_to_held(Queue(name, gateway.vhost))
    return [f"'{name}' also has held keys. To see those, give --held KEY.", *ways]


def consent_to_close(survey: "Survey", observation: "Observation", yes: bool) -> "Consent":
    from sacctl.roles.handover import casualties

    async def consent(consumers: list[Consumer]) -> None:
        say("This closes:")
        for consumer in consumers:
            for line in await casualties(survey, observation, consumer):
                say(f"  {line}")
        if not yes:
            await confirm("Go on?")

    return consent


def say_who_steps_aside(visit: "Visit") -> None:
    if aside := ", ".join(sorted(each.report.worker.name for each in visit.workers)):
        say(f"These workers step aside, and then get their roles back: {aside}")


@asynccontextmanager
async def visiting(
    survey: "Survey", visit: "Visit", ask: bool, yes: bool
) -> AsyncIterator["Head | None"]:
    """Hold the queue's head. With `ask`, prompt even if the visit closes no connection."""
    from sacctl.messages.visit import holding_head

    if visit.is_empty:
        yield None
        return
    prefetch = f"a prefetch of {visit.prefetch}" if visit.prefetch else "an unlimited prefetch"
    say(f"Plan: become the active consumer of '{visit.queue}' for a moment, with {prefetch}.")
    say_who_steps_aside(visit)
    if ask and not yes and not (visit.force and visit.in_the_way):
        await confirm("Go on?")
    async with holding_head(
        survey, visit, consent_to_close(survey, visit.observation, yes)
    ) as head:
        yield head if head.messages else None


def record_of(observation: "Observation", message: Delivery, verb: str) -> dict[str, Any]:
    """A worker's record, with the message's identity, and its first death if it has had one."""
    import time

    recorder = Recorder(observation.status.name, observation.status.group, f"sacctl {verb}", None)
    record = msgspec.to_builtins(recorder.record(message, time.time(), None, None))
    death = first_death(message.headers)
    return {**record, "identity": message.identity, **({"death": death} if death else {})}
