import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from sacctl.cli.connection import with_broker
from sacctl.cli.declare import Arguments, Partitions, parse_argument
from sacctl.cli.options import DryRun, Json, Yes, complete_queues
from sacctl.cli.parsing import duration
from sacctl.cli.terminal import confirm, console, require_terminal, run, say, show, show_json
from sacctl.core.endpoints import Broker
from sacctl.core.errors import BadUsage, Forbidden
from sacctl.core.observing.fixes import command
from sacctl.core.queues import TYPE, Queue, check_name

if TYPE_CHECKING:
    from sacctl.ops.migration.plan import Plan


@with_broker
def migrate(
    broker: Broker,
    old: Annotated[
        str, typer.Argument(metavar="OLD", autocompletion=complete_queues, help="A queue or group.")
    ],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The one to take its place.")],
    type: Annotated[
        Literal["classic", "quorum"] | None, typer.Option(help="The default is OLD's.")
    ] = None,
    arg: Arguments = None,
    partitions: Partitions = None,
    key: Annotated[
        Literal["routing-key"] | None,
        typer.Option(help="For a group: confirm what names the entity."),
    ] = None,
    timeout: Annotated[float | None, duration("Exit 1 after this long, resumably.", True)] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Move a live queue's traffic to a new SAC queue or group, in order and without a pause.

    \b
    Examples:
      sacctl migrate orders orders-v2 --type quorum
      sacctl migrate accounts accounts-v2 --partitions 16 --key routing-key --dry-run
    """
    from sacctl.broker.link import connected
    from sacctl.broker.management import Management
    from sacctl.ops.declare import Declaration
    from sacctl.ops.migration import marks
    from sacctl.ops.migration.plan import make_plan
    from sacctl.ops.migration.run import migrate as carry_out

    if check_name(old) == check_name(new):
        raise BadUsage("OLD and NEW are the same", f"Choose a new name, such as {old}-v2.")
    require_terminal(yes or dry_run)
    arguments = dict(map(parse_argument, arg or []))
    wanted = Declaration(new, type or arguments.pop(TYPE, None), arguments, [], partitions)
    tell = say if as_json else show

    async def go() -> "Plan | None":
        async with connected(broker, "sacctl migrate") as link:
            api = Management(broker)
            plan = await make_plan(broker, link, api, old, wanted, bool(key))
            for line in _lines(plan) if plan else ():
                tell(line)
            if plan and plan.missing_permissions:
                raise Forbidden(
                    "permissions are missing", "Nothing was changed: docs/permissions.md"
                )
            if plan is None or dry_run:
                return plan
            if not yes:
                await confirm("Go on?")
            await marks.lock(link, [old, new])
            # Another run may have come between the plan and the lock.
            if plan := await make_plan(broker, link, api, old, wanted, bool(key)):
                with _progress() as on_progress:
                    await carry_out(broker, link, api, plan, timeout, say, on_progress)
            return plan

    plan = run(go())
    delete = command("delete", Queue(old, broker.vhost))
    if as_json:
        state = "planned" if plan and dry_run else "done"
        show_json({"old": old, "new": new, "state": state} | (_document(plan) if plan else {}))
    elif plan and dry_run:
        show("This is a dry run, so nothing was changed.")
    else:
        show(
            f"'{new}' is open{'' if plan else ' already'}. Start other libraries' consumers on it."
        )
        show(f"Stop those of '{old}', and then run: {delete}")


def _lines(plan: "Plan") -> Iterator[str]:
    note, new = plan.note, plan.new
    kind = (
        f"group of {len(new.queues)} {note.type} queues" if new.is_group else f"{note.type} queue"
    )
    verb = "go on moving" if plan.is_resumed else "move"
    yield f"Plan: {verb} '{plan.old.name}' to the {kind} '{new.name}'."
    for heading, items in [
        ("Bindings that move", list(map(str, plan.routes.moving))),
        (
            "Arguments",
            [f"{k} = {json.dumps(v, ensure_ascii=False)}" for k, v in note.arguments.items()],
        ),
        ("Arguments left behind", [f"{key}, as {why}" for key, why in plan.left_behind.items()]),
        ("Policies that stop applying", plan.policies_that_stop),
        ("Policies that start applying", plan.policies_that_start),
        ("Permissions that are missing", plan.missing_permissions),
        ("Warnings", plan.warnings),
    ]:
        yield from [f"{heading}:", *(f"  {item}" for item in items)] * bool(items)
    yield f"Start no other library's consumer on '{new.name}' until this says that it is open."


def _document(plan: "Plan") -> dict[str, object]:
    routes = plan.routes.moving
    return {
        "type": plan.note.type,
        "queues": plan.new.queues,
        "bindings": [
            {"exchange": r.source, "key": r.key, "arguments": r.arguments} for r in routes
        ],
        "arguments": plan.note.arguments,
        "left_behind": list(plan.left_behind),
        "policies_that_stop": plan.policies_that_stop,
        "policies_that_start": plan.policies_that_start,
        "warnings": plan.warnings,
    }


@contextmanager
def _progress() -> Iterator[Callable[[int | None], None]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = "drained", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console(stderr=True), transient=True) as bar:
        task, most = bar.add_task("", total=None, visible=False), 0

        def update(left: int | None) -> None:
            nonlocal most
            if left is not None:
                most = max(most, left)
                bar.update(task, total=most, completed=most - left, visible=True)

        yield update
