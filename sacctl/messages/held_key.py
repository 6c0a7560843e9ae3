"""`peek --held` and `park --held`: take the role on `QUEUE.held`, for one key's first message.

A worker that steps aside leaves both of its queues. So we subscribe to the main queue too, to keep
the order of the workers there, and of the messages that they return.
"""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, replace

from sacctl.base.errors import AnswerIsNo, BadUsage, Unknown, advising, known
from sacctl.base.text import printable, shorten
from sacctl.broker.gateway import Gateway, reaching
from sacctl.broker.locks import only_one
from sacctl.host.clock import monotonic
from sacctl.messages.held_reader import First, Reader, reading
from sacctl.messages.park import NOTHING_PARKED, ParkRequest, park_copy
from sacctl.messages.safety import require_harmless, require_no_alarm
from sacctl.messages.visit import (
    ROLE_PATIENCE,
    Visit,
    VisitRequest,
    alarms,
    ask_to_close,
    displace_workers,
    in_line,
    move_those_ahead,
    plan_visit,
)
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.findings import command
from sacctl.rabbit.held_records import losing_settings
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.protocol import HeldKey
from sacctl.rabbit.queues import Queue, held_name
from sacctl.status.held_keys import refuse_held_queue, with_held_keys
from sacctl.status.logic.observation import Observation
from sacctl.status.survey import Survey, surveying

_MOST_KEYS_LISTED = 8
_FIRST_ATTEMPT_PATIENCE = 3.0
"""How long a worker that has just become active, as after a `peek`, gets to try its held keys."""
_LOCK_PATIENCE = 60.0
"""How long to wait for another command's lock. While it runs, the workers' order is not known."""
_UNTIDY = "It is parked. But workers without --hold stay out until one with it has run."
_UNREADABLE = "held messages cannot be read"


@dataclass(frozen=True)
class HeldVisit:
    request: VisitRequest
    observation: Observation
    held_queue: Behaviour
    key: str
    main: Visit | None
    """The visit to the main queue. None if no worker has to step aside, so that none is needed."""

    @property
    def queue(self) -> Queue:
        return self.observation.evidence.queue


async def peek_at_key(request: VisitRequest, key: str) -> tuple[HeldVisit, First]:
    async with surveying(request.broker, request.name, for_drain=True) as survey:
        places = await _places_of(survey, request.name, key)
        if request.confirm:
            names = ", ".join(places)
            request.say(f"Plan: read the held keys of {names}. Workers step aside meanwhile.")
            await request.ask_to_go_on()
        return await _find(survey, request, key, places)


async def park_first_of_key(request: ParkRequest, key: str) -> tuple[Observation, Delivery]:
    identity = request.identity
    async with surveying(request.broker, request.name, for_drain=True) as survey:
        queue, *others = places = await _places_of(survey, request.name, key)
        if others:
            queue = (await _find(survey, request, key, places))[0].queue.name
        async with only_one(request.broker, queue):
            visit, agreed = await _plan(survey, request, key, queue), None
            visit = await _once_tried(survey, visit) if identity is None else visit
            doubt = _doubt_about(visit) if identity is None else None
            if request.confirm:
                # The question comes between two visits, so that the workers do not wait for it.
                async with _at_first(survey, visit, identity) as (_, agreed):
                    pass
                request.show(agreed.message, agreed.count)
                await request.ask_to_park(queue, doubt)
                visit, identity = await _plan(survey, request, key, queue), agreed.message.identity
            elif doubt:
                raise _doubt_error(visit, doubt)
            async with _at_first(survey, visit, identity) as (reader, first):
                if agreed and not first.is_same(agreed):
                    raise _moved_on_error()
                await reader.require_subscribed()
                await park_copy(survey, visit.observation, request, first.message, None)
                with advising("Its copy is parked, and it may also be held still."):
                    await reader.remove(first.tag)
                with advising(_UNTIDY):
                    await reader.tidy(queue)
    if not request.confirm:
        request.show(first.message, first.count)
    return visit.observation, first.message


async def _find(
    survey: Survey, request: VisitRequest, key: str, places: list[str]
) -> tuple[HeldVisit, First]:
    found, keys = [], list[str | None]()
    for queue in places:
        async with only_one(request.broker, queue, _LOCK_PATIENCE):
            visit = await _plan(survey, request, key, queue)
            async with _reading_key(survey, visit, to_park=False) as reader:
                contents = reader.contents
        keys += contents.by_key()
        if first := contents.first():
            found.append((visit, first))
    if not found:
        raise _not_held_error(request.name, key, keys)
    if len(found) > 1:
        names = ", ".join(visit.queue.name for visit, _ in found)
        raise BadUsage(f"that key is held on several partitions: {names}", "Name one of them.")
    return found[0]


@asynccontextmanager
async def _at_first(
    survey: Survey, visit: HeldVisit, identity: str | None
) -> AsyncIterator[tuple[Reader, First]]:
    """Yield the key's first message, unacked, if it is the one that the user or worker named."""
    async with _reading_key(survey, visit, to_park=True) as reader:
        if (first := reader.contents.first()) is None:
            await reader.tidy(visit.queue.name)  # A killed run may not have cleaned up.
            raise _not_held_error(visit.request.name, visit.key, reader.contents.by_key())
        message, told = first.message, _reported(visit.observation, visit.key)
        if identity is not None and not message.is_called(identity):
            cause = f"that key's first message is {message.label}, and its id is not '{identity}'"
            raise AnswerIsNo(cause, NOTHING_PARKED)
        if identity is None and told and told.identity != shorten(message.identity):
            raise _moved_on_error()
        yield reader, first


async def _places_of(survey: Survey, name: str, key: str) -> list[str]:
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
        raise _not_held_error(name, key, keys)
    return places


def _reported(observation: Observation, key: str) -> HeldKey | None:
    """What a worker reports about this held key, if anything."""
    held, name = observation.status.held, shorten(key)
    keys = held.keys if held else []
    return next((each for each in keys if name in (each.key, printable(each.key))), None)


def _not_held_error(name: str, key: str, others: Iterable[str | None]) -> AnswerIsNo:
    keys = [f"'{shorten(each)}'" for each in dict.fromkeys(others) if each is not None]
    listed = ", ".join(keys[:_MOST_KEYS_LISTED]) + ", and more" * (len(keys) > _MOST_KEYS_LISTED)
    return AnswerIsNo(
        f"the key '{shorten(key)}' is not held on '{name}'",
        f"These keys are held: {listed}" if keys else "No key is held there.",
        "A key that has only just begun to fail may be held soon. `sacctl status` shows it.",
    )


async def _plan(survey: Survey, request: VisitRequest, key: str, queue: str) -> HeldVisit:
    survey.select(queue)
    (observation,) = await survey.look(thorough=False)
    require_no_alarm(alarms(survey, observation), _UNREADABLE)
    async with reaching(survey.broker, "sacctl look") as gateway:
        held = await _held_queue(gateway, observation.evidence.behaviour)
        counts = await gateway.counts(held.queue.name)
    has_reader = isinstance(counts, Unknown) or counts.consumers > 0
    has_workers = any(each.worker_id for each in observation.status.consumers)
    must_move = has_reader and (has_workers or observation.status.unlisted != 0)
    main = await plan_visit(survey, request, 1, to_park=False) if must_move else None
    request.say(f"Plan: become the active consumer of '{held.queue.name}' for a moment.")
    if main:
        main.say_who_steps_aside()
    return HeldVisit(request, main.observation if main else observation, held, key, main)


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
async def _reading_key(survey: Survey, visit: HeldVisit, to_park: bool) -> AsyncIterator[Reader]:
    """Become the active consumer of `QUEUE.held`, and yield once all of it has been read."""
    main = visit.main
    if main and main.force and main.in_the_way:
        await ask_to_close(survey, main, main.in_the_way)
    async with (
        reading(survey.broker, visit.held_queue, visit.key) as reader,
        in_line(survey, main) if main else nullcontext(),
    ):
        joined = monotonic()
        if main and (unstopped := await displace_workers(survey, main)) and to_park:
            raise AnswerIsNo(
                f"the connection of {unstopped.label} is closed, but its handler may still run",
                f"{NOTHING_PARKED} Stop that process, and run this again.",
            )
        deadline = monotonic() + ROLE_PATIENCE
        while not await reader.probe():
            if monotonic() > deadline:
                cause = f"another consumer is still active on '{visit.held_queue.queue.name}'"
                raise AnswerIsNo(cause, "Nothing was changed. See `sacctl status`, and try again.")
            if main:
                await move_those_ahead(survey, main, joined)
        yield reader


def _doubt_about(visit: HeldVisit) -> str | None:
    """Why the key's first message may not be the one that fails, or None."""
    if not (visit.main and visit.main.workers):
        return None
    if (told := _reported(visit.observation, visit.key)) is None:
        return "no worker says which message of that key it is on"
    if told.last_error is None:
        return "that key's first message has not failed yet: the key may be resuming"
    return None


async def _once_tried(survey: Survey, visit: HeldVisit) -> HeldVisit:
    """Give a worker that has just become active time to try the key's first message."""
    if visit.main and _doubt_about(visit):
        async for (seen,) in survey.looks(_FIRST_ATTEMPT_PATIENCE, thorough=False):
            if (told := _reported(seen, visit.key)) and told.last_error is not None:
                return replace(visit, observation=seen)
    return visit


def _doubt_error(visit: HeldVisit, doubt: str) -> AnswerIsNo:
    """The error for an unattended `park` without --id, when the message is in doubt."""
    held = visit.observation.status.held
    if held and held.is_whole and not _reported(visit.observation, visit.key):
        return _not_held_error(visit.queue.name, visit.key, (each.key for each in held.keys))
    peek = command("peek", visit.queue, f"--held={visit.key}")
    return AnswerIsNo(
        doubt, f"{NOTHING_PARKED} See it with `{peek}`. If it is the bad one, give its --id."
    )


def _moved_on_error() -> AnswerIsNo:
    cause = "the key has moved on: this is no longer the message that failed"
    return AnswerIsNo(cause, f"{NOTHING_PARKED} To park this one all the same, give its --id.")
