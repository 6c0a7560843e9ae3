"""Take the role on `QUEUE.held` for a moment, to see or park one key's first message.

Workers leave both of their queues when they step aside. So the visit stands in the main queue's
line too, which keeps their order there, and that of the messages that they return.
"""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, replace

from sacctl.base.errors import AnswerIsNo, SacctlError, Unknown, known
from sacctl.base.text import Say, printable, shorten
from sacctl.broker.copier import Copier
from sacctl.broker.gateway import Gateway, reaching
from sacctl.host.clock import monotonic
from sacctl.messages.held_reader import First, Reader, reading
from sacctl.messages.park import tell_of_parking
from sacctl.messages.safety import require_harmless, require_no_alarm
from sacctl.messages.visit import (
    PATIENCE,
    Consent,
    Visit,
    alarms,
    displace_workers,
    in_line,
    move_those_ahead,
    plan_visit,
)
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.findings import command
from sacctl.rabbit.held_records import losing_settings
from sacctl.rabbit.protocol import HeldKey
from sacctl.rabbit.queues import Queue, held_name
from sacctl.status.held_keys import refuse_held_queue, with_held_keys
from sacctl.status.logic.observation import Observation
from sacctl.status.survey import Survey

MOST_LISTED = 8
FIRST_ATTEMPT = 3.0
"""How long a worker whose turn has just begun, as after a `peek`, gets to try its held keys."""
_NOTHING = "Nothing was parked."
_UNREADABLE = "held messages cannot be read"


@dataclass(frozen=True)
class HeldVisit:
    observation: Observation
    held: Behaviour
    key: str
    main: Visit | None
    """The visit to the main queue. None if no worker has to step aside: it is then untouched."""

    @property
    def queue(self) -> Queue:
        return self.observation.evidence.queue


async def places_of(survey: Survey, name: str, key: str) -> list[str]:
    """The queue of that name, or those partitions of that group on which the key may be held."""
    async with reaching(survey.broker, "sacctl look") as gateway:
        await refuse_held_queue(gateway, name)
        seen = {each.status.name: each for each in await survey.look(thorough=False)}
        marked = known(await with_held_keys(gateway, seen))
    places = [queue for queue in marked if _reported(seen[queue], key)]
    lists = {queue: seen[queue].status.held for queue in marked}
    places = places or [q for q, held in lists.items() if not (held and held.is_whole)]
    if not places:
        keys = (each.key for held in lists.values() if held for each in held.keys)
        raise not_held_error(name, key, keys)
    return places


def _reported(observation: Observation, key: str) -> HeldKey | None:
    held, name = observation.status.held, shorten(key)
    keys = held.keys if held else []
    return next((each for each in keys if name in (each.key, printable(each.key))), None)


def not_held_error(name: str, key: str, others: Iterable[str | None]) -> AnswerIsNo:
    keys = [f"'{shorten(each)}'" for each in dict.fromkeys(others) if each is not None]
    listed = ", ".join(keys[:MOST_LISTED]) + ", and more" * (len(keys) > MOST_LISTED)
    return AnswerIsNo(
        f"the key '{shorten(key)}' is not held on '{name}'",
        f"These keys are held: {listed}" if keys else "No key is held there.",
        "A key that has only just begun to fail may be held soon. `sacctl status` shows it.",
    )


async def plan_held_visit(
    survey: Survey, key: str, prefetch: int | None, force: bool, say: Say
) -> HeldVisit:
    (observation,) = await survey.look(thorough=False)
    require_no_alarm(alarms(survey, observation), _UNREADABLE)
    async with reaching(survey.broker, "sacctl look") as gateway:
        held = await _held_queue(gateway, observation.evidence.behaviour)
        counts = await gateway.counts(held.queue.name)
    has_reader = isinstance(counts, Unknown) or counts.consumers > 0
    has_workers = any(each.worker_id for each in observation.status.consumers)
    if not (has_reader and (has_workers or observation.status.unlisted != 0)):
        return HeldVisit(observation, held, key, None)
    main = await plan_visit(survey, 1, prefetch, force, say, to_park=False)
    return HeldVisit(main.observation, held, key, main)


async def _held_queue(gateway: Gateway, main: Behaviour) -> Behaviour:
    name = held_name(main.queue.name)
    if not await gateway.exists(name):
        raise AnswerIsNo(
            f"'{name}' has been deleted, with whatever was held in it",
            f"To go on without that: {command('resume', main.queue, '--accept-loss')}",
        )
    held = Behaviour(known((await gateway.settings((name,)))[0]), gateway.version)
    require_harmless(held)
    for finding in losing_settings(held, main):
        cause = f"reading held messages could lose them: on '{name}', {finding.message}"
        raise AnswerIsNo(cause, "To lift that:", finding.fix)
    return held


@asynccontextmanager
async def holding_key(
    survey: Survey, visit: HeldVisit, consent: Consent, to_park: bool
) -> AsyncIterator[Reader]:
    main = visit.main
    if main and main.force and main.in_the_way:
        await consent(main.in_the_way)
    async with (
        reading(survey.broker, visit.held, visit.key) as reader,
        in_line(survey, main) if main else nullcontext(),
    ):
        joined = monotonic()
        if main and (unstopped := await displace_workers(survey, main, consent)) and to_park:
            raise AnswerIsNo(
                f"the connection of {unstopped.label} is closed, but its handler may still run",
                f"{_NOTHING} Stop that process, and run this again.",
            )
        deadline = monotonic() + PATIENCE
        while not await reader.probe():
            if monotonic() > deadline:
                cause = f"another consumer is still active on '{visit.held.queue.name}'"
                raise AnswerIsNo(cause, "Nothing was changed. See `sacctl status`, and try again.")
            if main:
                await move_those_ahead(survey, main, joined)
        yield reader


def doubt_about_key(visit: HeldVisit) -> str | None:
    """Why the key's first message may not be the one that fails, or None."""
    if not (visit.main and visit.main.workers):
        return None
    if (told := _reported(visit.observation, visit.key)) is None:
        return "no worker says which message of that key it is on"
    if told.last_error is None:
        return "that key's first message has not failed yet: the key may be resuming"
    return None


async def once_tried(survey: Survey, visit: HeldVisit) -> HeldVisit:
    if visit.main and doubt_about_key(visit):
        async for (seen,) in survey.looks(FIRST_ATTEMPT, thorough=False):
            if (told := _reported(seen, visit.key)) and told.last_error is not None:
                return replace(visit, observation=seen)
    return visit


def doubt_error(visit: HeldVisit, doubt: str) -> AnswerIsNo:
    """The error for an unattended `park` without --id, when the message is in doubt."""
    held = visit.observation.status.held
    if held and held.is_whole and not _reported(visit.observation, visit.key):
        return not_held_error(visit.queue.name, visit.key, (each.key for each in held.keys))
    peek = command("peek", visit.queue, f"--held={visit.key}")
    return AnswerIsNo(
        doubt, f"{_NOTHING} See it with `{peek}`. If it is the bad one, give its --id."
    )


def require_expected_first(visit: HeldVisit, first: First, identity: str | None) -> None:
    message, told = first.message, _reported(visit.observation, visit.key)
    if identity is not None:
        if not message.is_called(identity):
            cause = f"that key's first message is {message.label}, and its id is not '{identity}'"
            raise AnswerIsNo(cause, _NOTHING)
    elif told and told.identity != shorten(message.identity):
        raise moved_on_error()


def moved_on_error() -> AnswerIsNo:
    cause = "the key has moved on: this is no longer the message that failed"
    return AnswerIsNo(cause, f"{_NOTHING} To park this one all the same, give its --id.")


async def park_first(
    survey: Survey, visit: HeldVisit, reader: Reader, first: First, by: str, reason: str, say: Say
) -> None:
    await reader.require_subscribed()
    async with Copier(survey.broker, f"sacctl parking for {by}") as copier:
        await copier.park(visit.queue, first.message, by, shorten(reason, 1000), None, 0)
    await tell_of_parking(survey.amqp().asker, visit.observation, first.message, by, reason, say)
    try:
        await reader.remove(first.tag)
    except SacctlError as error:
        error.advice = ("Its copy is parked, and it may also be held still.", *error.advice)
        raise
    try:
        await reader.tidy(visit.queue.name)
    except SacctlError as error:
        left = "It is parked. But workers without --hold stay out until one with it has run."
        error.advice = (left, *error.advice)
        raise
