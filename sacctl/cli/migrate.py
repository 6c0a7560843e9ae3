import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Literal

from sacctl.base.errors import AnswerIsNo, BadUsage
from sacctl.base.options import REQUIRED, argument, option
from sacctl.base.text import counted
from sacctl.cli.connection import with_broker
from sacctl.cli.declare import ARGUMENTS, PARTITIONS, parse_arguments
from sacctl.cli.options import DRY_RUN, JSON, YES, at_most_one, complete_queues
from sacctl.cli.parsing import warn_unused
from sacctl.cli.terminal import asking_unless, progress, run, say, show, show_json
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.findings import command
from sacctl.rabbit.queues import TYPE, Queue, check_name

if TYPE_CHECKING:
    from sacctl.lifecycle.migrate.abort import Aborted
    from sacctl.lifecycle.migrate.plan import MigrationPlan

_DEFAULT_WATCH = 15.0
_ONLY_PLANNED = "This is a dry run, so nothing was changed."


@with_broker
def migrate(
    broker: Broker,
    old: str = argument(
        REQUIRED,
        "OLD",
        "The queue or group that gets the traffic now.",
        autocompletion=complete_queues,
    ),
    new: str = argument(
        REQUIRED, "NEW", "The name of the queue or group that is to take its place."
    ),
    type: Literal["classic", "quorum"] | None = option(
        None, "The type of NEW.  [default: that of OLD]"
    ),
    arg: tuple[str, ...] = ARGUMENTS,
    partitions: int | None = PARTITIONS,
    key: Literal["routing-key"] | None = option(
        None, "If NEW is a group, confirm that each routing key names one entity."
    ),
    watch_for: float = option(
        _DEFAULT_WATCH,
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
    from sacctl.lifecycle.migrate.plan import MigrationRequest

    if check_name(old) == check_name(new):
        raise BadUsage("OLD and NEW are the same", f"Choose a new name, such as {old}-v2.")
    at_most_one(abort=abort, timeout=timeout)
    if force and watch_for not in (0, _DEFAULT_WATCH):
        warn_unused("--watch-for", "with --force")
    ask = asking_unless(yes, dry_run)
    arguments = parse_arguments(arg)
    wanted = Declaration(new, type or arguments.pop(TYPE, None), arguments, [], partitions)
    ends = Queue(old, broker.vhost), Queue(new, broker.vhost)

    def show_plan(plan: "MigrationPlan") -> None:
        going_back = f"Plan: give '{old}' its traffic back, and move the messages of '{new}' to it."
        tell = say if as_json else show
        tell(*([going_back] if abort else _plan_lines(plan)))

    def report(state: str, details: dict[str, object], lines: Iterable[str]) -> None:
        if as_json:
            show_json({"old": old, "new": new, "state": state} | details)
        else:
            show(*lines)

    request = MigrationRequest(say, ask, broker, old, wanted, show_plan, force, dry_run=dry_run)
    if abort:
        from sacctl.lifecycle.migrate.abort import abort as go_back

        if (result := run(go_back(request))) is None:
            report("aborted", {}, [f"No migration of '{old}' to '{new}' is under way."])
        elif dry_run:
            report("planned", {}, [_ONLY_PLANNED])
        else:
            report("aborted", asdict(result), _aborted_lines(*ends, result))
            if lost := result.unbound_sources:
                cause = f"the binding to '{lost[0]}' is gone, so '{old}' gets nothing from it"
                raise AnswerIsNo(cause, "Bind the queue to that exchange again.")
    else:
        from sacctl.lifecycle.migrate.run import migrate as go_on

        if (plan := run(go_on(request, bool(key), watch_for, timeout, progress))) is None:
            report("done", {}, _opened_lines(*ends, was_open=True))
        elif dry_run:
            report("planned", _plan_document(plan), [_ONLY_PLANNED])
        else:
            report("done", _plan_document(plan), _opened_lines(*ends, was_open=False))


def _plan_lines(plan: "MigrationPlan") -> Iterator[str]:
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


def _plan_document(plan: "MigrationPlan") -> dict[str, object]:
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


def _opened_lines(old: Queue, new: Queue, was_open: bool) -> Iterator[str]:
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


def _aborted_lines(old: Queue, new: Queue, result: "Aborted") -> Iterator[str]:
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
