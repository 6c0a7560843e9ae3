"""Findings about a migration, which is not over while its old queue exists."""

from collections.abc import Iterator

from sacctl.base.text import counted
from sacctl.rabbit.fixes import advice, command
from sacctl.rabbit.migration import ABORTING, COPIES, Predecessor, Unfinished
from sacctl.rabbit.queues import Queue
from sacctl.status.logic.evidence import Evidence
from sacctl.status.logic.status import Finding


def migration_findings(evidence: Evidence) -> Iterator[Finding]:
    migrations = evidence.known_migrations
    if migrations.unfinished:
        yield _unfinished(migrations.unfinished, evidence.queue)
    for predecessor in migrations.predecessors:
        yield _old_queue(predecessor, evidence.queue)
        if predecessor.parked:
            old, new = predecessor.retirement.old, predecessor.retirement.new
            message = f"{counted(predecessor.parked, 'message')} parked on the old queue '{old}'"
            fix = command("replay", evidence.queue, name=new) + "  # once the handler can take them"
            yield Finding("parked", "note", message, fix)


def _unfinished(migration: Unfinished, queue: Queue) -> Finding:
    is_abort = ABORTING in migration.flags
    what = f"{'aborting ' * is_abort}the migration of '{migration.old}' to '{migration.new}'"
    if migration.is_running:
        return Finding("migrating", "note", f"{what} is under way", advice("let it finish"))
    effect = "messages wait in the new one" if is_abort else "the new one's workers wait"
    effect += ", and some messages have gone to both" * (COPIES in migration.flags)
    fix = command("migrate", queue, migration.new, *["--abort"] * is_abort, name=migration.old)
    return Finding("migrating", "warning", f"{what} has stopped, so {effect}", fix)


def _old_queue(predecessor: Predecessor, queue: Queue) -> Finding:
    old, new = predecessor.retirement.old, predecessor.retirement.new
    subject = f"the old queue '{old}'"
    if routes := predecessor.routes:
        message = f"{subject} is bound again, to {routes[0]}, so messages go to both queues"
        fix = advice(f"stop its application from binding '{old}', and then remove that binding")
        return Finding("old-queue", "critical", message, fix)
    if predecessor.holds or predecessor.received:
        count = counted(max(predecessor.holds or 0, predecessor.received or 0), "message")
        message = f"{subject} has received {count} since the switch to '{new}'"
        fix = f"have whatever names '{old}' send to '{new}'"
        if predecessor.holds:
            replay = command("replay", queue, f"--from={predecessor.queues[0]}", name=new)
            fix += f"; unless it was bound again, which made them copies, then run: {replay}"
        return Finding("old-queue", "warning", message, advice(fix))
    if predecessor.holds is None:
        message = f"{subject} is still there, and the API does not show whether it receives"
    else:
        message = f"{subject} is still there, and empty. Its statistics, which a restart clears,"
        message += f" show no message since '{new}' opened"
    fix = (
        f"once even your rarest publisher has run, delete it: {command('delete', queue, name=old)}"
    )
    return Finding("old-queue", "note", message, advice(fix))
