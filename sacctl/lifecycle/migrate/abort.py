"""`migrate --abort`: give OLD its traffic back, and append NEW's messages to it.

This is the same switch in reverse. NEW's messages are moved first, so order is kept unless more
arrive just before the switch. Publishers cannot be paused for that moment.
"""

import asyncio
from dataclasses import dataclass

from sacctl.base.errors import AnswerIsNo, Missing, SacctlError, known
from sacctl.base.text import Say, counted
from sacctl.broker import migrations, properties
from sacctl.broker.gateway import LONG_PATIENCE, Gateway, reaching
from sacctl.broker.locate import find_target
from sacctl.broker.locks import counts_after_kill
from sacctl.lifecycle.migrate.checks import require_all_nodes
from sacctl.lifecycle.migrate.plan import MigrationPlan, MigrationRequest, close_new, read_routes
from sacctl.lifecycle.migrate.planning import find_unfinished
from sacctl.lifecycle.migrate.switch import Switch
from sacctl.messages.transfer import (
    Resend,
    Transfer,
    TransferCounts,
    carry_out,
    find_backlog,
    require_may_take,
)
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.findings import command
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.migration import ABORTING, COPIES, Routes
from sacctl.rabbit.queues import PARKED_SUFFIX, Queue
from sacctl.status.held_keys import with_held_keys

QUIET = 3.0
"""Publishers count as quiet if NEW receives nothing for this many seconds."""
MOST_PASSES = 4


@dataclass
class Aborted:
    moved: int = 0
    late: int = 0
    """How many were moved after the switch back, and so may be behind later messages."""
    has_copies: bool = False
    was_interrupted: bool = False
    """Whether an earlier abort had begun. If it was killed, OLD may now have duplicates."""
    left: int = 0
    """How many messages have reached NEW since the move, from publishers that name it."""
    unbound_sources: tuple[str, ...] = ()
    """The exchanges that OLD was bound to before the migration, and is no longer."""


async def abort(request: MigrationRequest) -> Aborted | None:
    """None if no migration is under way. A dry run returns an empty result."""
    old, new = request.old, request.new.name
    async with reaching(request.broker, "sacctl migrate") as gateway:
        if plan := await _find_abortable(gateway, old, new):
            request.show_plan(plan)
            if request.dry_run:
                return Aborted()
            await request.confirm_and_lock(gateway)
            if plan := await _find_abortable(gateway, old, new):
                return await _Abort(gateway, plan, request.force, request.say).run()
        if not request.dry_run:
            await migrations.tidy(gateway, old, new)
        return None


async def _find_abortable(gateway: Gateway, old: str, new: str) -> MigrationPlan | None:
    """None if traffic goes to OLD, with no migration under way."""
    if plan := await find_unfinished(gateway, old, new):
        return plan
    await find_target(gateway, old)
    done = (await migrations.read_records(await gateway.api(), gateway.vhost)).retirements
    if any((each.old, each.new) == (old, new) for each in done):
        raise AnswerIsNo(
            f"'{new}' is open, so it is too late to abort",
            "Nothing was changed. To go back, migrate it to another queue.",
        )
    return None


class _Abort:
    def __init__(self, gateway: Gateway, plan: MigrationPlan, force: bool, say: Say) -> None:
        self._gateway, self._plan = gateway, plan
        self._force, self._say = force, say
        self._has_begun, self._tally = ABORTING in plan.flags, TransferCounts()
        self._result = Aborted(has_copies=COPIES in plan.flags, was_interrupted=self._has_begun)
        self._queues: list[str] = []
        """NEW's queues that exist."""

    async def run(self) -> Aborted:
        try:
            return await self._run()
        except SacctlError as error:
            if self._has_begun:
                moved = counted(self._tally.moved, "message")
                unfinished = f"The abort is unfinished, with {moved} moved back and none lost."
                error.advice += f"{unfinished} To go on:", self._plan.abort_command
            raise

    async def _run(self) -> Aborted:
        gateway, plan, result = self._gateway, self._plan, self._result
        if not await gateway.exists(plan.old.queues[0]):
            cause = f"'{plan.old.name}' has been deleted, so there is nothing to go back to"
            raise Missing(cause, "Finish the migration: run it without --abort.")
        await require_all_nodes(gateway)
        self._queues = [queue for queue in plan.new.queues if await gateway.exists(queue)]
        await self._require_unconsumed()
        await self._require_none_held()
        if not self._force and await self._waiting():
            await self._require_no_expiry()
        if not self._has_begun:
            await self._begin()
            self._has_begun = True
        back = Switch(gateway, plan.new, plan.old)
        routes = await self._routes_back()
        if routes.old or routes.switch_leads_to_old:
            await back.divert()
            await self._catch_up()
            await back.flip()
            self._say(f"switched back: new messages go to '{plan.old.name}'")
        await back.tidy_up()
        result.late = await self._move_all()
        result.moved, result.left = self._tally.moved, await self._waiting()
        bound = {route.source for route in (await self._routes_back()).new}
        result.unbound_sources = tuple(sorted(set(plan.note.sources) - bound))
        await migrations.open_up(gateway, plan.new)
        return result

    async def _begin(self) -> None:
        """Finish or undo the forward switch, so that the reverse one starts from a known state."""
        gateway, plan, routes = self._gateway, self._plan, self._plan.routes
        if routes.have_switched or routes.new:
            await self._require_quiet()
        await close_new(gateway, plan)
        if routes.lead_to_both:
            self._result.has_copies = True
            await migrations.flag(gateway, plan.old.name, plan.new, COPIES)
        forward = Switch(gateway, plan.old, plan.new)
        await (forward.tidy_up() if routes.have_switched and self._queues else forward.undo())
        await migrations.flag(gateway, plan.old.name, plan.new, ABORTING)

    async def _routes_back(self) -> Routes:
        return await read_routes(self._gateway, self._plan.new, self._plan.old)

    async def _catch_up(self) -> None:
        """Move messages back until NEW is empty, or as near to that as its publishers allow."""
        for _ in range(MOST_PASSES):
            await self._move_all()
            if not await self._waiting():
                return
            await self._require_quiet()

    async def _require_quiet(self) -> None:
        if self._force:
            return
        before = await self._waiting()
        await asyncio.sleep(QUIET)
        if (arrived := await self._waiting() - before) > 0:
            raise AnswerIsNo(
                f"publishers are sending: {counted(arrived, 'message')} in {QUIET:g} s",
                "Those that arrive during the switch back would be overtaken. Nothing is lost.",
                "Pause the publishers and run this again, or accept that with --force.",
            )

    async def _require_unconsumed(self) -> None:
        for queue in self._queues:
            if (await counts_after_kill(self._gateway, queue, self._say)).consumers:
                cause = f"'{queue}' has a consumer, which takes the messages that are to go back"
                raise AnswerIsNo(cause, "Stop it, and run this again.")

    async def _require_none_held(self) -> None:
        """A worker started too early may have held messages, which the others would overtake."""
        for queue in known(await with_held_keys(self._gateway, self._queues)):
            park = command("park", Queue(queue, self._plan.vhost), "--held", "KEY")
            raise AnswerIsNo(
                f"'{queue}' has held messages, which are older than those that are to go back",
                f"Park each with `{park}`, handle them in '{queue}{PARKED_SUFFIX}', and run this "
                "again.",
            )

    async def _require_no_expiry(self) -> None:
        gateway = self._gateway
        for each in known(await gateway.statistics(self._plan.old.queues, LONG_PATIENCE)):
            name = each.queue.name
            ttl = Behaviour(each.queue, gateway.version).setting("message-ttl")
            if ttl is not None and not (await gateway.sure_counts(name)).consumers:
                raise AnswerIsNo(
                    f"nobody consumes '{name}', and its messages expire after {ttl:,} ms",
                    "Start a consumer first, or give --force.",
                )

    async def _waiting(self) -> int:
        return sum([(await self._gateway.sure_counts(queue)).ready for queue in self._queues])

    async def _move_all(self) -> int:
        old, tally = self._plan.old, self._tally
        before = tally.moved

        async def as_it_is(message: Delivery, user: str | None) -> Resend:
            wire = properties.for_resending(message.wire_properties, user)
            return Resend(old, message.routing_key, wire)

        for queue in self._queues:
            backlog = await find_backlog(self._gateway, queue, self._say)
            if not backlog.waiting:
                continue
            await require_may_take(self._gateway, backlog, takes_all=True)
            transfer = Transfer(backlog, old, as_it_is, backlog.waiting, is_forced=self._force)
            await carry_out(self._gateway, transfer, tally)
        return tally.moved - before
