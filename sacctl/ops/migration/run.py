"""A migration from its plan to the opening of NEW."""

from dataclasses import replace
from math import inf

import msgspec

from sacctl.broker.link import Link
from sacctl.broker.management import Management
from sacctl.core.endpoints import Broker
from sacctl.core.errors import AnswerIsNo, Missing, SacctlError
from sacctl.core.migration import ABORTING, RETIRED, Retirement
from sacctl.core.observing.fixes import command
from sacctl.core.queues import Queue, Target, held_name, target_of
from sacctl.core.text import Say
from sacctl.host.clock import monotonic
from sacctl.ops.declare import declare
from sacctl.ops.held.lookup import with_held_keys
from sacctl.ops.limit_marks import allow_one_more_try
from sacctl.ops.locate import exists
from sacctl.ops.migration import marks
from sacctl.ops.migration.checks import require_all_nodes, require_unconsumed
from sacctl.ops.migration.drain import Draining, OnProgress, require_new_bound
from sacctl.ops.migration.plan import Plan, end_of
from sacctl.ops.migration.switch import Switch


async def migrate(
    broker: Broker,
    link: Link,
    api: Management,
    plan: Plan,
    timeout: float | None,
    force: bool,
    say: Say,
    on_progress: OnProgress,
) -> None:
    """`link` holds the locks."""
    deadline = inf if timeout is None else monotonic() + timeout
    switch = Switch(link, api, plan.old, plan.new)
    if plan.is_resumed:
        await _require_resumable(link, switch, plan, say)
    elif not plan.note.declares:
        await require_unconsumed(link, plan.new, must_be_empty=True)
    await _declare_closed(broker, link, plan)
    say(f"'{plan.new.name}' is there, and closed: sacctl workers may start on it, and will wait")
    await require_unconsumed(link, plan.new, must_be_empty=False)
    if not (await switch.settled()).have_switched:
        await switch.divert()
        await require_unconsumed(link, plan.new, must_be_empty=False)
        await require_all_nodes(api, link.vhost)
        await switch.flip()
        say(f"switched: new messages go to '{plan.new.name}'")
    await switch.tidy_up()
    for queue in plan.old.queues:  # Workers kept off by its delivery limit have to drain it.
        await allow_one_more_try(broker, link, queue, say)
    try:
        await Draining(broker, link, plan, force, say).run(deadline, on_progress)
        await _retire(link, api, plan)
    except Missing:
        if any([await exists(link, queue) for queue in plan.old.queues]):
            raise
        say(f"'{plan.old.name}' is gone")
        await _require_none_left_held(broker, link, plan)
        require_new_bound(plan, await switch.settled(), force)
    await marks.open_up(link, plan.new)


async def _require_none_left_held(broker: Broker, link: Link, plan: Plan) -> None:
    """Another program has deleted OLD, which leaves its held messages behind."""
    for queue in await with_held_keys(broker, link, plan.old.queues):
        if await exists(link, name := held_name(queue)):
            delete = command("delete", Queue(name, plan.vhost), "--force")
            raise AnswerIsNo(
                f"'{name}' still has held messages, so '{plan.new.name}' stays closed",
                f"Declare '{plan.old.name}' again with no bindings, and run a worker with --hold.",
                f"Or give them up with `{delete}`. Then run this again.",
            )


async def _declare_closed(broker: Broker, link: Link, plan: Plan) -> None:
    await marks.close(link, plan.old.name, plan.new, msgspec.json.encode(plan.note).decode())
    if plan.note.declares or not await exists(link, plan.new.queues[0]):
        try:
            await declare(broker, plan.declaration)
        except SacctlError:
            is_untouched = not (link.failure or plan.routes.switch)
            if is_untouched and not await exists(link, plan.new.queues[0]):
                await marks.open_up(link, plan.new)  # So that other arguments can be tried.
            raise


async def _require_resumable(link: Link, switch: Switch, plan: Plan, say: Say) -> None:
    """Somebody may have changed both ends since the last run."""
    old, new, routes = plan.old, plan.new, plan.routes
    gone = [each.name for each in (old, new) if not await exists(link, each.queues[0])]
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
        await marks.open_up(link, new)
        raise AnswerIsNo(
            f"'{gone[0]}' was deleted during the migration, with its messages and the bindings",
            "The migration is cleared away. Bind a queue again with `sacctl declare --bind`.",
        )
    if new.name in gone and routes.have_switched:
        say(f"warning: '{new.name}' was deleted during the migration, and its messages are lost")
    if routes.old and not routes.have_switched and not gone and await _holds_any(link, new):
        raise AnswerIsNo(
            f"traffic goes to '{old.name}' again, and '{new.name}' holds earlier messages",
            "Send those back, and then start afresh:",
            plan.abort_command,
        )


async def _holds_any(link: Link, target: Target) -> bool:
    for queue in target.queues:
        if await exists(link, queue) and (await link.counts(queue)).ready:
            return True
    return False


async def _retire(link: Link, api: Management, plan: Plan) -> None:
    old, traffic = plan.old, await api.traffic(link.vhost)
    earlier = await api.retirements(link.vhost)
    # Queues that were once migrated to OLD now count as NEW's predecessors.
    inherited = [each for each in earlier if each.new == old.name and each.old != plan.new.name]
    outdated = [old, plan.new, *(target_of(each.old, each.partitions) for each in inherited)]
    for end in map(end_of, outdated):
        for route in await api.routes_to(link.vhost, end):
            if route.source == RETIRED:
                await api.unbind(link.vhost, end, route)
    for each in inherited:
        await marks.retire(link, replace(each, new=plan.new.name))
    queues = [traffic[name] for name in old.queues if name in traffic]
    published = sum(each.published or 0 for each in queues)
    finished = sum(each.finished or 0 for each in queues)
    partitions = len(old.queues) if old.is_group else None
    await marks.retire(link, Retirement(old.name, plan.new.name, partitions, published, finished))
