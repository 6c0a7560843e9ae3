import asyncio
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

import typer

from sacctl.base.durations import format_duration
from sacctl.base.errors import AnswerIsNo, BadUsage, BrokerError, Missing
from sacctl.base.options import option
from sacctl.base.text import Dialogue, counted, listed_briefly
from sacctl.cli.connection import with_broker
from sacctl.cli.options import DRY_RUN, JSON, YES, with_selection
from sacctl.cli.terminal import (
    asking_unless,
    may_go_on,
    run,
    say,
    show,
    show_json,
    telling,
)
from sacctl.host.programs import find_program, require_linux
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.markers import Pause
from sacctl.rabbit.queues import Selection
from sacctl.rabbit.statistics import ROW_LAG

if TYPE_CHECKING:
    from sacctl.lifecycle.pause.planning import QueuePlan, Request
    from sacctl.status.survey import Survey

_LONGEST_REASON, _LONGEST_PAUSE = 1000, 366 * 86400


@with_broker
@with_selection
def pause(
    broker: Broker,
    ctx: typer.Context,
    selection: Selection,
    duration: float | None = option(
        None, "End the pause after this long.", flag="--for", seconds=True, positive=True
    ),
    reason: str | None = option(None, "Say why, for those who run `status`.", metavar="TEXT"),
    force: bool = option(
        False, "Pause even where that disconnects consumers, or could lose messages that wait."
    ),
    dry_run: bool = DRY_RUN,
    yes: bool = YES,
    as_json: bool = JSON,
) -> int:
    """Stop the work on a queue, while publishers go on. With COMMAND, for as long as that runs.

    \b
    Examples:
      sacctl pause orders --yes -- ./vacuum.sh
      sacctl pause orders --for 5m --reason 'database failover'
      sacctl pause --match 'billing.*' --dry-run
    """
    from sacctl.lifecycle.pause.holding import Pauser
    from sacctl.lifecycle.pause.planning import Request
    from sacctl.status.survey import surveying

    request = Request(reason or None, duration, force, tuple(ctx.meta.get("command") or ()))
    _check(request, selection, has_dashes="command" in ctx.meta)
    user = Dialogue(say, asking_unless(yes, dry_run))
    tell = say if as_json or request.command else show

    def report(plans: "list[QueuePlan]", pauses: list[Pause | None]) -> None:
        if as_json:
            queues = [
                {"name": plan.name, "vhost": plan.vhost, "way": plan.way, "paused": each}
                for plan, each in zip(plans, pauses, strict=True)
            ]
            show_json({"dry_run": dry_run, "queues": queues})
        if not dry_run:
            tell(*_result_lines(plans, request))

    async def go() -> int:
        async with surveying(broker, selection) as survey:
            plans = await _plan(survey, request)
            tell(*_plan_lines(plans, request))
            if not await may_go_on(user, dry_run, tell):
                report(plans, [None] * len(plans))
                return 0
            if user.confirm:
                survey.start_over()
                agreed, plans = plans, await _plan(survey, request)
                if [each.gist for each in plans] != [each.gist for each in agreed]:
                    cause = "the consumers have changed meanwhile"
                    raise AnswerIsNo(cause, "Nothing was changed. Try again.")
            pauser = Pauser(survey, plans, request, say)
            code = await pauser.run(lambda pauses: report(plans, pauses))
            return code or BrokerError.exit_code * pauser.has_left_marker

    return run(go())


def _check(request: "Request", selection: Selection, has_dashes: bool) -> None:
    if selection == Selection():
        raise BadUsage("say which queue to pause", "Name a QUEUE, or give --match '*' for all.")
    if has_dashes and not request.command:
        raise BadUsage("there is no command after --", "Give one, or leave the dashes out.")
    if len(request.reason or "") > _LONGEST_REASON:
        raise BadUsage(f"--reason is longer than {_LONGEST_REASON:,} characters", "Shorten it.")
    if (request.duration or 0) > _LONGEST_PAUSE:
        raise BadUsage("--for is longer than a year", "Leave it out for a pause with no end.")
    if request.command:
        require_linux("pause with a COMMAND")
        find_program(request.command[0])


async def _plan(survey: "Survey", request: "Request") -> "list[QueuePlan]":
    from sacctl.lifecycle.pause.planning import needs_role, plan_pause
    from sacctl.roles.preemption import require_few_claims

    seen = await survey.settle(on_wait=telling())
    if any(each.status.unlisted for each in seen):
        say("waiting for the API to list a consumer that has just joined")
        async for seen in survey.looks(ROW_LAG + 1):
            if not any(each.status.unlisted or not each.settled for each in seen):
                break
    for missing in survey.missing:
        raise missing
    # A pattern also matches queues on which there is no work to pause.
    seen = [
        e
        for e in seen
        if e.evidence.is_named or (e.evidence.queue.is_sac and e.evidence.needs_consumer)
    ]
    if not seen:
        raise Missing("no SAC queue matches", "See the list in `sacctl status`.")
    require_few_claims(sum(bool(request.command) or needs_role(each) for each in seen))
    say_once = cache(say)
    return await asyncio.gather(*(plan_pause(survey, each, request, say_once) for each in seen))


def _plan_lines(plans: "list[QueuePlan]", request: "Request") -> Iterator[str]:
    from sacctl.lifecycle.pause.planning import Way
    from sacctl.roles.checks import closing_lines
    from sacctl.roles.preemption import risk_of_outranking, time_to_finish

    length = (
        f"for {format_duration(request.duration)}" if request.duration else "until it is resumed"
    )
    if request.command:
        length = f"while {request.command[0]} runs" + f", {length} at most" * bool(request.duration)
    yield f"Plan: pause {listed_briefly([repr(each.name) for each in plans])} {length}."
    for plan in plans:
        active = plan.seen.status.active
        how = {
            Way.MARKER: "Its workers finish their messages, and start no more.",
            Way.JOIN: "It has no consumer, so sacctl takes the active role before one comes.",
            Way.OUTRANK: f"{active and active.label} acks what it holds, and then sacctl has the "
            f"active role. {time_to_finish(plan.seen)}",
            Way.DISCONNECT: "Its consumers are disconnected, and sacctl takes the active role.",
        }[plan.way]
        yield f"  {plan.name}: {how}" if len(plans) > 1 else how
        yield from (f"  --force accepts that {each}." for each in plan.risks)
    if closings := [(plan.seen, each) for plan in plans for each in plan.casualties]:
        yield "That closes:"
        yield from closing_lines(closings)
        yield "Their processes are not stopped, and may still finish the messages that they hold."
    yield from risk_of_outranking([each.seen for each in plans if each.way is Way.OUTRANK])


def _result_lines(plans: "list[QueuePlan]", request: "Request") -> Iterator[str]:
    from sacctl.lifecycle.pause.planning import Way

    yield (
        f"'{plans[0].name}' is paused."
        if len(plans) == 1
        else f"{counted(len(plans), 'queue')} are paused."
    )
    if request.command:
        return
    if any(each.way is not Way.MARKER for each in plans):
        yield "This command holds the active role, so it stays running."
        yield "Ctrl-C or `sacctl resume` ends the pause."
    else:
        yield "The pause outlasts this command. `sacctl resume` ends it."
