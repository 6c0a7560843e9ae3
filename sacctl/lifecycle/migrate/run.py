"""Run a migration: plan it, close NEW, switch the traffic, drain OLD, and open NEW."""

from collections.abc import Callable
from contextlib import AbstractContextManager, AsyncExitStack
from math import inf

from sacctl.base.errors import AnswerIsNo, Forbidden, Missing, SacctlError, known
from sacctl.base.text import Say
from sacctl.broker import migrations
from sacctl.broker.gateway import Gateway, reaching
from sacctl.broker.markers import allow_one_more_try
from sacctl.host.clock import monotonic
from sacctl.lifecycle.declare import declare
from sacctl.lifecycle.migrate import checks
from sacctl.lifecycle.migrate.drain import Draining, OnProgress, require_new_bound
from sacctl.lifecycle.migrate.plan import MigrationPlan, MigrationRequest, close_new
from sacctl.lifecycle.migrate.planning import make_plan
from sacctl.lifecycle.migrate.switch import Switch
from sacctl.lifecycle.migrate.tap import Tap, tapping
from sacctl.rabbit.findings import command
from sacctl.rabbit.migration import ABORTING, Retirement
from sacctl.rabbit.queues import Queue, Target, held_name
from sacctl.status.held_keys import with_held_keys


async def migrate(
    request: MigrationRequest,
    keyed: bool,
    watch_for: float,
    timeout: float | None,
    progress: Callable[[str], AbstractContextManager[OnProgress]],
) -> MigrationPlan | None:
    """Return the plan that was followed, or only shown in a dry run. None if NEW was open."""
    async with reaching(request.broker, "sacctl migrate") as gateway, AsyncExitStack() as taps:
        if (shown := await make_plan(gateway, request.old, request.new, keyed)) is None:
            if not request.dry_run:
                await migrations.tidy(gateway, request.old, request.new.name)
            return None
        request.show_plan(shown)
        if shown.missing_permissions:
            raise Forbidden(
                "permissions are missing",
                f"{checks.UNCHANGED} Grant those that the plan lists. See: sacctl docs permissions",
            )
        tap = None
        if not (request.force or shown.is_resumed):
            checks.require_safe(shown)
            if watch_for:
                tap = await taps.enter_async_context(tapping(request.broker, shown))
                await tap.watch(shown, watch_for, request.say)
        if request.dry_run:
            return shown
        await request.confirm_and_lock(gateway)
        if (plan := await make_plan(gateway, request.old, request.new, keyed)) is None:
            return None
        if not request.force:
            checks.require_safe(plan)
        plan.unchecked = list(dict.fromkeys([*shown.unchecked, *plan.unchecked]))
        if tap and not tap.covers(plan):
            tap = None
            await taps.aclose()
        with progress("drained") as on_progress:
            await _carry_out(gateway, request, plan, tap, timeout, on_progress)
        return plan


async def _carry_out(
    gateway: Gateway,
    request: MigrationRequest,
    plan: MigrationPlan,
    tap: Tap | None,
    timeout: float | None,
    on_progress: OnProgress,
) -> None:
    """`gateway` must have the locks. `tap` is None if the traffic was not watched."""
    force, say = request.force, request.say
    deadline = inf if timeout is None else monotonic() + timeout
    switch = Switch(gateway, plan.old, plan.new)
    if plan.is_resumed:
        await _require_resumable(gateway, switch, plan, say)
    elif not plan.note.declares:
        await checks.require_unconsumed(gateway, plan.new, must_be_empty=True)
    await _declare_closed(gateway, plan)
    say(f"'{plan.new.name}' is there, and closed: sacctl workers may start on it, and will wait")
    await checks.require_unconsumed(gateway, plan.new, must_be_empty=False)
    if not (await switch.settled()).have_switched:
        await switch.divert()
        await checks.require_unconsumed(gateway, plan.new, must_be_empty=False)
        await checks.require_all_nodes(gateway)
        await switch.flip()
        say(f"switched: new messages go to '{plan.new.name}'")
    await switch.tidy_up()
    for queue in plan.old.queues:  # Workers that left near the delivery limit must drain it.
        await allow_one_more_try(gateway, queue, say)
    try:
        await Draining(gateway, plan, tap, force, say).run(deadline, on_progress)
        await _retire(gateway, plan, await tap.end(plan, say) if tap else None)
    except Missing:
        if any([await gateway.exists(queue) for queue in plan.old.queues]):
            raise
        say(f"'{plan.old.name}' is gone")
        await _require_none_left_held(gateway, plan)
        require_new_bound(plan, await switch.settled(), force)
    await migrations.open_up(gateway, plan.new)


async def _require_none_left_held(gateway: Gateway, plan: MigrationPlan) -> None:
    """Another program has deleted OLD, which leaves its held messages behind."""
    for queue in known(await with_held_keys(gateway, plan.old.queues)):
        if await gateway.exists(name := held_name(queue)):
            delete = command("delete", Queue(name, plan.vhost), "--force")
            raise AnswerIsNo(
                f"'{name}' still has held messages, so '{plan.new.name}' stays closed",
                f"Declare '{plan.old.name}' again with no bindings, and run a worker with --hold.",
                f"Or give them up with `{delete}`. Then run this again.",
            )


async def _declare_closed(gateway: Gateway, plan: MigrationPlan) -> None:
    if not plan.is_resumed:
        await migrations.clear_entries(gateway, plan.new.name)  # Drop an earlier run's flags.
    await close_new(gateway, plan)
    if plan.note.declares or not await gateway.exists(plan.new.queues[0]):
        try:
            await declare(gateway.broker, plan.declaration)
        except SacctlError:
            is_untouched = not (gateway.link.failure or plan.routes.switch)
            if is_untouched and not await gateway.exists(plan.new.queues[0]):
                await migrations.open_up(gateway, plan.new)  # So that other arguments can be tried.
            raise


async def _require_resumable(
    gateway: Gateway, switch: Switch, plan: MigrationPlan, say: Say
) -> None:
    """Somebody may have changed OLD or NEW since the last run."""
    old, new, routes = plan.old, plan.new, plan.routes
    gone = [each.name for each in (old, new) if not await gateway.exists(each.queues[0])]
    if ABORTING in plan.flags and old.name not in gone:
        raise AnswerIsNo(
            "this migration is being aborted", "Finish that first:", plan.abort_command
        )
    if routes.new and routes.switch_leads_to_old:
        raise AnswerIsNo(
            f"'{new.name}' was bound too early, to {routes.new[0]}, so messages go to both queues",
            "Stop its application from binding it, and then go back:",
            plan.abort_command,
        )
    if gone and not routes.moving:
        await switch.remove_helpers()
        await migrations.open_up(gateway, new)
        raise AnswerIsNo(
            f"'{gone[0]}' was deleted during the migration, with its messages and the bindings",
            "The migration is cleared away. Bind a queue again with `sacctl declare --bind`.",
        )
    if new.name in gone and routes.have_switched:
        say(f"warning: '{new.name}' was deleted during the migration, and its messages are lost")
    if routes.old and not routes.have_switched and not gone and await _holds_any(gateway, new):
        raise AnswerIsNo(
            f"traffic goes to '{old.name}' again, and '{new.name}' holds earlier messages",
            "Send those back, and then start afresh:",
            plan.abort_command,
        )


async def _holds_any(gateway: Gateway, target: Target) -> bool:
    for queue in target.queues:
        if await gateway.exists(queue) and (await gateway.sure_counts(queue)).ready:
            return True
    return False


async def _retire(gateway: Gateway, plan: MigrationPlan, routed: int | None) -> None:
    """Record OLD's counters, so that later traffic to it can be detected.

    `routed` is OLD's count of publishes, less those that are known to have been sent by name.
    """
    old, traffic = plan.old, await (await gateway.api()).traffic(gateway.vhost)
    queues = [traffic[name] for name in old.queues if name in traffic]
    # The API leaves out a counter until something has been counted.
    published = sum(each.published or 0 for each in queues) if routed is None else routed
    finished = sum(each.finished or 0 for each in queues)
    partitions = len(old.queues) if old.is_group else None
    done = Retirement(old.name, plan.new.name, partitions, published, finished)
    await migrations.record_done(gateway, done)
