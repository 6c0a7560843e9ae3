"""A migration's plan and its outcome, for people and as JSON."""

import json
from collections.abc import Iterator

from sacctl.base.text import counted
from sacctl.lifecycle.migrate.abort import Aborted
from sacctl.lifecycle.migrate.plan import Plan
from sacctl.rabbit.fixes import command
from sacctl.rabbit.queues import Queue


def plan_lines(plan: Plan) -> Iterator[str]:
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
        (f"What sends to '{old}' by name, and does not move", [lead.what for lead in plan.leads]),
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


def plan_document(plan: Plan) -> dict[str, object]:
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
        "by_name": [lead.what for lead in plan.leads],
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


def aborted_lines(old: Queue, new: Queue, result: Aborted) -> Iterator[str]:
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
