"""`peek --held` and `park --held`."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from sacctl.base.errors import BadUsage
from sacctl.base.text import counted, shorten
from sacctl.broker.locks import only_one
from sacctl.cli.message_view import message_lines
from sacctl.cli.terminal import confirm, say
from sacctl.cli.visiting import consent_to_close, say_who_steps_aside
from sacctl.messages.held_key import (
    HeldVisit,
    doubt_about_key,
    doubt_error,
    holding_key,
    moved_on_error,
    not_held_error,
    once_tried,
    park_first,
    places_of,
    plan_held_visit,
    require_expected_first,
)
from sacctl.messages.held_reader import First, Reader
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.findings import command
from sacctl.rabbit.queues import parked_name
from sacctl.status.survey import Survey, surveying

LOCK_PATIENCE = 60.0
"""How long to wait for another command's lock, as that command hides where the workers stand."""
Ask = Callable[[str, str | None], Awaitable[None]]
"""A callback that gets the parked queue's name and any doubt, and raises unless the user agrees."""


@dataclass(frozen=True)
class HeldKeyRequest:
    broker: Broker
    name: str
    key: str
    prefetch: int | None
    force: bool
    yes: bool

    async def peek(self) -> tuple[HeldVisit, First]:
        async with surveying(self.broker, self.name, for_drain=True) as survey:
            places = await places_of(survey, self.name, self.key)
            return await self._find(survey, places, asks=not self.yes)

    async def park(
        self, identity: str | None, ask: Ask, by: str, reason: str
    ) -> tuple[HeldVisit, First]:
        async with surveying(self.broker, self.name, for_drain=True) as survey:
            places = await places_of(survey, self.name, self.key)
            if len(places) > 1:
                places = [(await self._find(survey, places, asks=False))[0].queue.name]
            async with only_one(self.broker, places[0]):
                visit, agreed = await self._plan(survey, places[0]), None
                visit = await once_tried(survey, visit) if identity is None else visit
                doubt = doubt_about_key(visit) if identity is None else None
                if not self.yes:
                    # The question comes between two visits, so that the workers do not wait for it.
                    async with self._at_first(survey, visit, identity) as (_, agreed):
                        pass
                    for line in first_lines(agreed):
                        say(line)
                    await ask(parked_name(places[0]), doubt)
                    visit, identity = await self._plan(survey, places[0]), agreed.message.identity
                elif doubt:
                    raise doubt_error(visit, doubt)
                async with self._at_first(survey, visit, identity) as (reader, first):
                    if agreed and not first.is_same(agreed):
                        raise moved_on_error()
                    await park_first(survey, visit, reader, first, by, reason, say)
        for line in first_lines(first) if self.yes else ():
            say(line)
        return visit, first

    async def _plan(self, survey: Survey, queue: str) -> HeldVisit:
        survey.select(queue)
        visit = await plan_held_visit(survey, self.key, self.prefetch, self.force, say)
        say(f"Plan: become the active consumer of '{visit.held.queue.name}' for a moment.")
        if visit.main:
            say_who_steps_aside(visit.main)
        return visit

    async def _find(self, survey: Survey, places: list[str], asks: bool) -> tuple[HeldVisit, First]:
        found, keys = [], list[str | None]()
        if asks:
            say(f"Plan: read the held keys of {', '.join(places)}. Workers step aside meanwhile.")
            await confirm("Go on?")
        for queue in places:
            async with only_one(self.broker, queue, LOCK_PATIENCE):
                visit = await self._plan(survey, queue)
                consent = consent_to_close(survey, visit.observation, self.yes)
                async with holding_key(survey, visit, consent, to_park=False) as reader:
                    contents = reader.contents
            keys += contents.by_key()
            if first := contents.first():
                found.append((visit, first))
        if not found:
            raise not_held_error(self.name, self.key, keys)
        if len(found) > 1:
            names = ", ".join(visit.queue.name for visit, _ in found)
            raise BadUsage(f"that key is held on several partitions: {names}", "Name one of them.")
        return found[0]

    @asynccontextmanager
    async def _at_first(
        self, survey: Survey, visit: HeldVisit, identity: str | None
    ) -> AsyncIterator[tuple[Reader, First]]:
        consent = consent_to_close(survey, visit.observation, self.yes)
        async with holding_key(survey, visit, consent, to_park=True) as reader:
            if (first := reader.contents.first()) is None:
                await reader.tidy(visit.queue.name)  # A killed run may have left that undone.
                raise not_held_error(self.name, self.key, reader.contents.by_key())
            require_expected_first(visit, first, identity)
            yield reader, first


def first_lines(first: First) -> Iterator[str]:
    key = shorten(first.message.key or "")
    yield f"The key '{key}' has {counted(first.count, 'held message')}. This is the first:"
    yield from message_lines(first.message)


def way_to_park(visit: HeldVisit, first: First) -> Iterator[str]:
    words = [f"--held={visit.key}", f"--id={first.message.identity}"]
    yield f"To skip {first.message.label}, and no other:"
    yield f"  {command('park', visit.queue, *words)}"
