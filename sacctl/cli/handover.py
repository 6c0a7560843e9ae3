from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from sacctl.base.errors import BadUsage
from sacctl.base.options import option
from sacctl.base.text import Dialogue, shell_line
from sacctl.cli.connection import with_broker
from sacctl.cli.options import DRY_RUN, QUEUE, YES, at_most_one, complete_workers, queue_name
from sacctl.cli.terminal import asking_unless, console, run, say, show
from sacctl.rabbit.endpoints import Broker
from sacctl.status.logic.status import Status

if TYPE_CHECKING:
    from sacctl.roles.handover import HandoverPlan
    from sacctl.status.survey import Survey


@with_broker
def handover(
    broker: Broker,
    queue: str | None = QUEUE,
    to: str | None = option(
        None, "Give the role to this standby.", metavar="NAME", autocompletion=complete_workers
    ),
    leaver: str | None = option(
        None,
        "On a queue, refuse unless this consumer is active. On a group, "
        "move all partitions away from this worker.",
        flag="--from",
        metavar="NAME",
        autocompletion=complete_workers,
    ),
    force: bool = option(
        False, "Close the active consumer's connection if it will not step aside."
    ),
    yes: bool = YES,
    dry_run: bool = DRY_RUN,
    timeout: float | None = option(
        None,
        "How long the active consumer gets to finish its message.  [default: "
        "60s for a worker, else 10s]",
        seconds=True,
        positive=True,
    ),
) -> None:
    """Move the active role to a standby. It keeps order, and confirms who took over.

    \b
    Examples:
      sacctl handover orders
      sacctl handover orders --to worker-b --yes
      sacctl handover accounts --from worker-a --yes
    """
    from sacctl.roles import handover as operation
    from sacctl.status.survey import surveying

    name, patience = queue_name(queue), timeout or operation.MESSAGE_TIMEOUT
    user = Dialogue(say, asking_unless(yes, dry_run))

    async def go() -> None:
        async with surveying(broker, name) as survey:
            seen = await survey.settle()
            _show([each.status for each in seen], name)
            if seen[0].status.name != name:
                at_most_one(**{"from": True, "to": to, "force": force} if leaver else {})
                return await _empty(survey, name, leaver, user, dry_run, patience)
            plan = await operation.plan_handover(survey, seen[0], to, force, leaver)
            if plan is None:
                return show(f"{to} is active already.")
            show(*_plan_lines(plan, to, patience))
            if await _may_go_on(user, dry_run):
                if not yes:
                    plan = await operation.still_valid(survey, plan, to, force)
                after = await operation.hand_over(survey, plan, timeout, say)
                _show_result([after], name)
        return None

    run(go())


def _plan_lines(plan: "HandoverPlan", to: str | None, patience: float) -> Iterator[str]:
    successor = to or plan.seen.status.next or "the next in line"
    how = "be disconnected" if plan.by_force else "finish its message and rejoin at the back"
    how = "finish what it holds and be disconnected" if plan.is_gentle else how
    yield f"Plan: {plan.active.label} will {how}, and {successor} will take over."
    if plan.casualties:
        yield "That closes:" if plan.by_force else f"After {patience:g} s, --force closes:"
        yield from (f"  {line}" for line in plan.casualties)
        yield "Its process is not stopped, and may still finish a message that it holds."


async def _empty(
    survey: "Survey", name: str, leaver: str | None, user: Dialogue, dry_run: bool, timeout: float
) -> None:
    from sacctl.cli.rebalance import show_moves
    from sacctl.roles import rebalance

    if leaver is None:
        raise BadUsage(
            f"'{name}' is a group, so say what to move",
            f"Give --from WORKER to empty a worker, or name one partition, such as {name}.0.",
        )
    member, moves = await rebalance.plan_emptying(survey, name, leaver)
    show_moves("Plan", moves)
    show(f"{leaver} will then take partitions only if no other worker can.")
    option = shell_line("--include", leaver)
    show(f"To bring it back, restart it, or run `sacctl rebalance` with {option}.")
    if await _may_go_on(user, dry_run):
        await rebalance.empty(survey, name, member, timeout, partial(_show_result, name=name))


async def _may_go_on(user: Dialogue, dry_run: bool) -> bool:
    if dry_run:
        show("This is a dry run, so nothing was changed.")
        return False
    await user.ask_to_go_on()
    return True


def _show(statuses: list[Status], name: str) -> None:
    from sacctl.cli.status_view import StatusView

    console().print(StatusView(statuses, name), "", crop=False, sep="\n")


def _show_result(statuses: list[Status], name: str) -> None:
    show("")
    _show(statuses, name)
