import json
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from sacctl.base.errors import AnswerIsNo, BadUsage, Forbidden
from sacctl.base.options import option
from sacctl.base.text import counted
from sacctl.cli.connection import with_broker
from sacctl.cli.declare import ARGUMENTS, PARTITIONS, parse_arguments
from sacctl.cli.options import DRY_RUN, JSON, YES, at_most_one, complete_queues
from sacctl.cli.parsing import warn_unused
from sacctl.cli.terminal import confirm, progress, require_terminal, run, say, show, show_json
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.findings import command
from sacctl.rabbit.queues import TYPE, Queue, check_name

if TYPE_CHECKING:
    from sacctl.lifecycle.declare import Declaration
    from sacctl.lifecycle.migrate.abort import Aborted
    from sacctl.lifecycle.migrate.plan import MigrationPlan


WATCH = 15.0


@dataclass(frozen=True)
class _Job:
    broker: Broker
    old: Queue
    new: Queue
    force: bool
    dry_run: bool
    yes: bool
    as_json: bool

    def tell(self, line: str) -> None:
        (say if self.as_json else show)(line)

    def report(self, state: str, details: dict[str, object], lines: list[str]) -> None:
        if self.as_json:
            show_json({"old": self.old.name, "new": self.new.name, "state": state} | details)
        elif state == "planned":
            show("This is a dry run, so nothing was changed.")
        else:
            show(*lines)


@with_broker
def migrate(
    broker: Broker,
    old: Annotated[
        str,
        typer.Argument(
            metavar="OLD",
            autocompletion=complete_queues,
            help="The queue or group that gets the traffic now.",
        ),
    ],
    new: Annotated[
        str,
        typer.Argument(
            metavar="NEW", help="The name of the queue or group that is to take its place."
        ),
    ],
    type: Literal["classic", "quorum"] | None = option(
        None, "The type of NEW.  [default: that of OLD]"
    ),
    arg: tuple[str, ...] = ARGUMENTS,
    partitions: int | None = PARTITIONS,
    key: Literal["routing-key"] | None = option(
        None, "If NEW is a group, confirm that each routing key names one entity."
    ),
    watch_for: float = option(
        WATCH,
        "First watch for this long for publishers that send to OLD by name. 0 skips that.",
        seconds=True,
    ),
    timeout: float | None = option(
        None,
        "Exit 1 after this long. The same command then goes on from there.",
        seconds=True,
        positive=True,
    ),
    abort: bool = option(False, "Undo an unfinished migration, and give OLD its traffic back."),
    force: bool = option(
        False, "Go on even where messages may be lost or, with --abort, reordered."
    ),
    dry_run: bool = DRY_RUN,
    yes: bool = YES,
    as_json: bool = JSON,
) -> None:
    """Move a queue's traffic to a new SAC queue or group. Publishers go on, and order is kept.

    \b
    Examples:
      sacctl migrate orders orders-v2 --type quorum
      sacctl migrate accounts accounts-v2 --partitions 16 --key routing-key --dry-run
      sacctl migrate orders orders-v2 --abort
    """
    from sacctl.lifecycle.declare import Declaration

    if check_name(old) == check_name(new):
        raise BadUsage("OLD and NEW are the same", f"Choose a new name, such as {old}-v2.")
    at_most_one(abort=abort, timeout=timeout)
    if force and watch_for not in (0, WATCH):
        warn_unused("--watch-for", "with --force")
    require_terminal(yes or dry_run)
    arguments = parse_arguments(arg)
    wanted = Declaration(new, type or arguments.pop(TYPE, None), arguments, [], partitions)
    ends = Queue(old, broker.vhost), Queue(new, broker.vhost)
    job = _Job(broker, *ends, force, dry_run, yes, as_json)
    run(_go_back(job) if abort else _go_on(job, wanted, bool(key), watch_for, timeout))


async def _go_on(
    job: _Job, wanted: "Declaration", keyed: bool, watch_for: float, timeout: float | None
) -> None:
    from sacctl.broker.gateway import reaching
    from sacctl.broker.locks import lock_for_migration
    from sacctl.broker.migrations import tidy
    from sacctl.lifecycle.migrate.checks import require_safe
    from sacctl.lifecycle.migrate.planning import make_plan
    from sacctl.lifecycle.migrate.run import migrate as carry_out
    from sacctl.lifecycle.migrate.tap import tapping

    broker, old, tap, unchecked = job.broker, job.old.name, None, []
    async with reaching(broker, "sacctl migrate") as gateway, AsyncExitStack() as taps:
        if plan := await make_plan(gateway, old, wanted, keyed):
            for line in plan_lines(plan):
                job.tell(line)
            if plan.missing_permissions:
                advice = (
                    "Nothing was changed. Grant those that the plan lists. See: "
                    "sacctl docs permissions"
                )
                raise Forbidden("permissions are missing", advice)
            if not (job.force or plan.is_resumed):
                require_safe(plan)
                if watch_for:
                    tap = await taps.enter_async_context(tapping(broker, plan))
                    await tap.watch(plan, watch_for, say)
            unchecked = plan.unchecked
        if plan and not job.dry_run:
            if not job.yes:
                await confirm("Go on?")
            await lock_for_migration(gateway, [old, wanted.name])
            # Another run may have come between the plan and the lock.
            if plan := await make_plan(gateway, old, wanted, keyed):
                if not job.force:
                    require_safe(plan)
                plan.unchecked = list(dict.fromkeys([*unchecked, *plan.unchecked]))
                if tap and not tap.covers(plan):
                    tap = None
                    await taps.aclose()
                with progress("drained") as show_done:
                    show_left = _counting_down(show_done)
                    await carry_out(gateway, plan, tap, timeout, job.force, say, show_left)
        elif not job.dry_run:
            await tidy(gateway, old, wanted.name)
    job.report(
        "planned" if plan and job.dry_run else "done",
        plan_document(plan) if plan else {},
        list(opened_lines(job.old, job.new, was_open=not plan)),
    )


def _counting_down(show_done: Callable[[int, int], None]) -> Callable[[int | None], None]:
    """The highest count so far is the total."""
    most = 0

    def show_left(left: int | None) -> None:
        nonlocal most
        if left is not None:
            most = max(most, left)
            show_done(most - left, most)

    return show_left


async def _go_back(job: _Job) -> None:
    from sacctl.broker.gateway import reaching
    from sacctl.broker.locks import lock_for_migration
    from sacctl.broker.migrations import tidy
    from sacctl.lifecycle.migrate.abort import Abort, find_abortable

    broker, old, new = job.broker, job.old.name, job.new.name
    async with reaching(broker, "sacctl migrate") as gateway:
        if plan := await find_abortable(gateway, old, new):
            job.tell(
                f"Plan: give '{old}' its traffic back, and move the messages of '{new}' to it."
            )
            if job.dry_run:
                return job.report("planned", {}, [])
            if not job.yes:
                await confirm("Go on?")
            await lock_for_migration(gateway, [old, new])
            plan = await find_abortable(gateway, old, new)
        if plan is None:
            if not job.dry_run:
                await tidy(gateway, old, new)
            return job.report("aborted", {}, [f"No migration of '{old}' to '{new}' is under way."])
        result = await Abort(gateway, plan, job.force, say).run()
    job.report("aborted", asdict(result), list(aborted_lines(job.old, job.new, result)))
    if lost := result.unbound_sources:
        cause = f"the binding to '{lost[0]}' is gone, so '{old}' gets nothing from it"
        raise AnswerIsNo(cause, "Bind the queue to that exchange again.")
    return None


def plan_lines(plan: "MigrationPlan") -> Iterator[str]:
    note, old, new = plan.note, plan.old.name, plan.new.name
    size = len(plan.new.queues)
    kind = f"group of {size} {note.type} queues" if plan.new.is_group else f"{note.type} queue"
    verb = "go on moving" if plan.is_resumed else "move"
    yield f"Plan: {verb} '{old}' to the {kind} '{new}'."
    arguments = plan.all_arguments.items()
    for heading, items in [
        ("Bindings that move", list(map(str, plan.routes.moving))),
        (
            "Arguments, all of which an application that declares it has to give",
            [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in arguments],
        ),
        ("Arguments left behind", [f"{key}, as {why}" for key, why in plan.left_behind.items()]),
        ("Policies that stop applying", plan.policies_that_stop),
        ("Policies that start applying", plan.policies_that_start),
        ("Permissions that are missing", plan.missing_permissions),
        (
            f"What sends to '{old}' by name, and does not move",
            [sender.what for sender in plan.direct_senders],
        ),
        ("What could not be checked for that", plan.unchecked),
        ("Warnings", plan.warnings),
    ]:
        yield from [f"{heading}:", *(f"  {item}" for item in items)] * bool(items)
    if plan.parked:
        count = counted(plan.parked, "parked message")
        yield f"The {count} of '{old}' will follow: afterwards, replay '{new}'."
    if plan.with_held_keys:
        yield f"Keys of '{old}' are held, and it is not drained until they have resumed."
    yield f"Consumers pause: '{new}' opens only when '{old}' is drained, and at least 11 s later."
    yield f"Start no other library's consumer on '{new}' until this says that it is open."


def plan_document(plan: "MigrationPlan") -> dict[str, object]:
    routes = plan.routes.moving
    return {
        "type": plan.note.type,
        "queues": plan.new.queues,
        "bindings": [
            {"exchange": r.source, "key": r.key, "arguments": r.arguments} for r in routes
        ],
        "arguments": plan.all_arguments,
        "left_behind": list(plan.left_behind),
        "policies_that_stop": plan.policies_that_stop,
        "policies_that_start": plan.policies_that_start,
        "by_name": [sender.what for sender in plan.direct_senders],
        "unchecked": plan.unchecked,
        "parked": plan.parked,
        "late": plan.late,
        "warnings": plan.warnings,
    }


def opened_lines(old: Queue, new: Queue, was_open: bool) -> Iterator[str]:
    already = " already" * was_open
    yield f"'{new.name}' is open{already}. Start other libraries' consumers on it."
    yield (
        f"Stop the consumers of '{old.name}', but keep that queue for a while: "
        "a publisher that names it"
    )
    yield "may have been silent. This reports whatever still reaches it, or binds it again:"
    yield f"  {command('check', new)}"
    yield "Once even your rarest publisher has run, and that command has reported nothing, run:"
    yield f"  {command('delete', old)}"


def aborted_lines(old: Queue, new: Queue, result: "Aborted") -> Iterator[str]:
    moved = counted(result.moved, "message")
    yield f"Aborted: traffic goes to '{old.name}', which got {moved} back."
    if result.late:
        yield f"{result.late:,} of them came late, so later messages may have overtaken them."
    if result.has_copies:
        yield "Both queues were bound for a while, so it now has some messages twice, out of order."
    if result.was_interrupted:
        yield "An earlier run had begun this. If it was killed, some messages have come twice."
    if result.left:
        yield f"'{new.name}' has {result.left:,} more, as something sends to it by name."
    else:
        yield f"Stop the workers of '{new.name}'. If it is there, this removes it:"
        yield f"  {command('delete', new)}"
