"""Begin a pause, keep it for as long as this process has to, and end it.

The role is taken before the marker is set, as a paused worker would never finish for us.
"""

import asyncio
import getpass
import platform
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from itertools import count

from sacctl.base.durations import reconnect_pause
from sacctl.base.errors import AnswerIsNo, Cancelled, Forbidden, SacctlError
from sacctl.base.text import Say, listed_briefly, warning
from sacctl.broker.control_exchange import open_temporary_queue
from sacctl.broker.gateway import SideConnection
from sacctl.broker.markers import has_marker, note_own_act, remove_marker, set_marker
from sacctl.host.clock import monotonic, unix_time
from sacctl.host.loop import start, unless, within
from sacctl.lifecycle.pause.planning import QueuePlan, Request, Way, require_all_obey
from sacctl.messages.visit import Visit, VisitRequest, clear_the_way
from sacctl.rabbit.findings import command
from sacctl.rabbit.markers import Marker, Pause, keeper_name
from sacctl.rabbit.protocol import PAUSE_TAG
from sacctl.rabbit.statistics import TWO_REPORTS
from sacctl.roles.preemption import Claim, claiming, risk_of_outranking, until_roles
from sacctl.roles.resume import tell_workers
from sacctl.status.logic.observation import Observation
from sacctl.status.survey import Survey

TOP_PRIORITY = 2**31 - 1
_SILENCE_PATIENCE = 10.0
"""A worker that is restarting is silent for a moment."""
_RIVAL_POLL = 2.0


class _Hold:
    """One queue's part of the pause."""

    def __init__(self, plan: QueuePlan, side: SideConnection) -> None:
        self.plan, self.side, self.claim = plan, side, _claim_for(plan)
        self.marker: Pause | None = None
        """Set from when we may have put it on the broker, until we have taken it off."""
        self.is_resumed = False


def _claim_for(plan: QueuePlan) -> Claim | None:
    if plan.way is Way.MARKER:
        return None
    priority = TOP_PRIORITY * plan.seen.evidence.behaviour.has_priorities
    if plan.way is Way.DISCONNECT:  # Outranking a consumer that hangs could wedge the queue.
        priority = max(each.priority for each in plan.seen.status.consumers)
    return Claim(plan.seen, PAUSE_TAG, plan.prefetch, priority)


class Pauser:
    def __init__(self, survey: Survey, plans: list[QueuePlan], request: Request, say: Say) -> None:
        self._survey, self._request, self._say = survey, request, say
        self._sides = {
            vhost: SideConnection(replace(survey.broker, vhost=vhost), "sacctl pause marker")
            for vhost in {each.vhost for each in plans}
        }
        self._holds = [_Hold(each, self._sides[each.vhost]) for each in plans]
        self._claims = [each.claim for each in self._holds if each.claim]
        self._changed = asyncio.Event()
        """Set when a role is lost, or `resume` has ended a queue's pause."""
        self._loss: SacctlError | None = None
        self._until: float | None = None
        self._chores: list[asyncio.Task[None]] = []
        self.has_left_marker = False
        """Whether a marker that should have gone could not be removed."""

    async def run(self, on_paused: Callable[[list[Pause | None]], None]) -> int:
        """Return the exit code. Markers stay only where workers alone are left paused."""
        async with AsyncExitStack() as stack:
            for side in self._sides.values():
                await stack.enter_async_context(side)
            stack.callback(lambda: [each.cancel() for each in self._chores])
            for hold in (each for each in self._holds if each.claim or self._request.command):
                await self._keep(hold)
            broker = self._survey.broker
            await stack.enter_async_context(
                claiming(broker, "sacctl pause", self._claims, self._say)
            )
            stack.push_async_callback(self._end, self._holds)
            for claim in self._claims:
                claim.channel.on_lost = self._lose
            await unless(self._changed, self._begin())
            if self._changed.is_set():
                self._say_if_unfinished()
                raise self._why_over("before the work had stopped")
            on_paused([each.marker or each.plan.standing for each in self._holds])
            for hold in (each for each in self._holds if not (each.claim or self._request.command)):
                hold.marker = None
            return await (self._run_command() if self._request.command else self._wait())

    # Beginning

    async def _begin(self) -> None:
        survey = self._survey
        if self._claims:
            self._say("waiting for the active role")
        # These come first, as a connection that we close can also have an outranked consumer.
        await self._until_roles([each for each in self._claims if each.outranks], None)
        for plan in (each.plan for each in self._holds if each.plan.way is Way.DISCONNECT):
            request = VisitRequest(self._say, None, survey.broker, plan.name, None, force=True)
            await clear_the_way(survey, Visit(request, plan.seen, plan.prefetch, 1))
        await self._until_roles([c for c in self._claims if not c.has_role], 2 * TWO_REPORTS)
        now, duration = round(unix_time(), 1), self._request.duration
        self._until = None if duration is None else now + duration
        for hold in (each for each in self._holds if not each.plan.standing):
            link, name = await hold.side.connected(0), hold.plan.name
            hold.marker = Pause(_me(), self._request.reason, now, self._until, bool(hold.claim))
            if hold.plan.seen.evidence.pause:  # A marker's arguments cannot be changed.
                await remove_marker(link, Marker.PAUSED, name)
            await set_marker(link, Marker.PAUSED, name, hold.marker.as_arguments)
            if hold.claim:
                await note_own_act(link, name)
                if (
                    hold.plan.way is Way.DISCONNECT
                    and hold.plan.seen.evidence.behaviour.has_priorities
                ):
                    self._chores.append(start(self._watch_for_rivals(hold.plan)))
        await self._until_workers_rest()

    async def _until_roles(self, claims: list[Claim], patience: float | None) -> None:
        for late in await until_roles(self._survey, claims, patience, self._say) if claims else []:
            cause = f"another consumer has kept the role of '{late.seen.status.name}'"
            raise AnswerIsNo(cause, "Nothing was paused. See `sacctl status`.")

    async def _until_workers_rest(self) -> None:
        """Look afresh, since a worker that has just started may have read the marker too early."""
        holds, told, last_heard = (
            {each.plan.seen.status.key: each for each in self._holds},
            "",
            monotonic(),
        )
        async for looks in self._survey.looks(thorough=False):
            ours = [each for each in looks if each.status.key in holds]
            if len(ours) < len(holds):
                raise AnswerIsNo("a queue has gone meanwhile", "Nothing was paused.")
            try:
                busy = [
                    name for each in ours for name in _still_at_work(each, holds[each.status.key])
                ]
            except SacctlError:
                if monotonic() - last_heard > _SILENCE_PATIENCE:
                    raise
                continue
            if not busy:
                return
            if self._until is not None and unix_time() >= self._until:
                raise AnswerIsNo("--for has run out before the work had stopped", "Give it longer.")
            last_heard = monotonic()
            await tell_workers(
                self._survey, [each for each in ours if "none" in _stages(each).values()]
            )
            finishing = sorted(
                {n for e in ours for n, stage in _stages(e).items() if stage == "finishing"}
            )
            if finishing and told != (names := listed_briefly(finishing)):
                told = names
                self._say(f"waiting for {names} to finish a message")

    def _say_if_unfinished(self) -> None:
        for line in risk_of_outranking(
            [c.seen for c in self._claims if c.outranks and not c.has_role]
        ):
            self._say(line)

    # Keeping

    async def _keep(self, hold: _Hold) -> None:
        """Consume the queue that `resume` deletes. It also keeps a second `pause` out."""

        def on_lost(failure: SacctlError) -> None:
            if isinstance(failure, Cancelled):
                hold.is_resumed = True
                self._changed.set()
            else:
                self._chores.append(start(self._keep_again(hold)))

        link, name = await hold.side.connected(0), keeper_name(hold.plan.name)
        try:
            channel = await open_temporary_queue(link, name, lambda _: None)
        except Forbidden as refusal:
            if "exclusive use" not in refusal.cause:
                raise
            cause = f"another `sacctl pause` is at work on '{hold.plan.name}'"
            raise AnswerIsNo(cause, "Nothing was changed. `sacctl resume` ends it.") from None
        channel.on_lost = on_lost

    async def _keep_again(self, hold: _Hold) -> None:
        """The marker outlasts a restart of the broker, and so does a pause of workers alone."""
        for failures in count(1):
            await asyncio.sleep(reconnect_pause(failures))
            with suppress(SacctlError):
                await hold.side.connected(failures)
                is_marked = await has_marker(hold.side.gateway, Marker.PAUSED, hold.plan.name)
                if hold.marker and is_marked is False:
                    hold.is_resumed = True
                    self._changed.set()
                else:
                    await self._keep(hold)
                return

    async def _watch_for_rivals(self, plan: QueuePlan) -> None:
        """We have only the others' priority here, so a higher one could pre-empt us."""
        ours = max(each.priority for each in plan.seen.status.consumers)
        while True:
            await asyncio.sleep(_RIVAL_POLL)
            with suppress(SacctlError):
                found = await self._survey.management.queue(plan.vhost, plan.name)
                if found and any(row.priority > ours for row in found.rows or []):
                    return self._lose(AnswerIsNo("a consumer with a higher priority has joined"))

    def _lose(self, failure: SacctlError) -> None:
        self._loss = self._loss or failure
        self._changed.set()

    def _why_over(self, when: str) -> AnswerIsNo:
        if self._loss:
            cause = f"the pause has lost the active role {when}: {self._loss.cause}"
            return AnswerIsNo(cause, "The consumers may be at work again.")
        how = (
            "`sacctl resume` has ended the pause" if self._changed.is_set() else "--for has run out"
        )
        return AnswerIsNo(f"{how} {when}")

    async def _until_changed(self) -> bool:
        """False if the time is up first."""
        if self._until is None:
            return await self._changed.wait()
        return await within(self._until - unix_time(), self._changed.wait())

    async def _wait(self) -> int:
        holding = [each for each in self._holds if each.claim]
        while holding and await self._until_changed():
            if self._loss:
                raise self._why_over("early")
            self._changed.clear()
            resumed = [each for each in holding if each.is_resumed]
            holding = [each for each in holding if each not in resumed]
            await self._end(resumed)
        return 0

    async def _run_command(self) -> int:
        from sacctl.lifecycle.pause.command import run_under_lease

        words, ending = self._request.command, self._until_changed
        code = await run_under_lease(
            words, self._claims, self._until, ending, self._lose, self._say
        )
        if code is None:
            raise self._why_over(f"while {words[0]} ran, so that was stopped")
        return code

    # Ending

    async def _end(self, holds: list[_Hold]) -> None:
        marked = [each for each in holds if each.marker]
        for hold in marked:
            name, hold.marker = hold.plan.name, None
            try:
                link = await hold.side.connected(0)
                await remove_marker(link, Marker.PAUSED, name)
            except SacctlError as failure:
                way = command("resume", hold.plan.seen.evidence.queue)
                self._say(
                    warning(
                        f"'{name}' may still be paused for workers ({failure.cause}). Run: {way}"
                    )
                )
                self.has_left_marker = True
                continue
            if hold.claim:
                await note_own_act(link, name)
            self._say(f"'{name}' goes on")
        for claim in (each.claim for each in marked if each.claim):
            await claim.leave()
        with suppress(SacctlError):  # A paused worker also looks by itself.
            await tell_workers(self._survey, [each.plan.seen for each in marked])


def _stages(seen: Observation) -> dict[str, str | None]:
    """By each worker's label, how far it has come."""
    seats = (
        (each.report.worker, each.seat(seen.status.name)) for each in seen.evidence.answers or []
    )
    return {
        f"{worker.name}@{worker.host}:{worker.pid}": seat.pause for worker, seat in seats if seat
    }


def _still_at_work(seen: Observation, hold: _Hold) -> list[str]:
    """Raises if that cannot be told, or if the marker does not stop every consumer."""
    for failure in filter(None, [seen.evidence.no_api, seen.evidence.no_amqp]):
        raise failure
    require_all_obey(seen)
    if hold.claim is None and not all(each.worker_id for each in seen.likely.consumers):
        raise AnswerIsNo("another consumer has joined meanwhile", "Nothing was paused. Try again.")
    return [name for name, stage in _stages(seen).items() if stage != "paused"]


def _me() -> str:
    with suppress(KeyError, OSError):  # A container's user may have no name.
        return f"{getpass.getuser()}@{platform.node()}"
    return platform.node()
