import sys
from typing import Annotated

import typer

from sacctl.cli.options import Json, QueueArgument, at_most_one, duration, queue_name, with_broker
from sacctl.cli.terminal import console, run, say, show, show_json
from sacctl.core.endpoints import Broker
from sacctl.core.errors import AnswerIsNo, BadUsage, CannotTell, WrongKind
from sacctl.core.findings import Limits
from sacctl.core.queues import not_sac_error
from sacctl.core.snapshot import Status, document_of, worst_first


@with_broker
def status(
    broker: Broker,
    queue: QueueArgument = None,
    as_json: Json = False,
    active: Annotated[
        bool, typer.Option("--active", help="Print only the active consumer's name.")
    ] = False,
    prometheus: Annotated[bool, typer.Option("--prometheus", help="Print metrics.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep showing it.")] = False,
    no_wait: Annotated[
        bool, typer.Option("--no-wait", help="Do not wait for statistics to catch up.")
    ] = False,
    all_vhosts: Annotated[
        bool, typer.Option("--all-vhosts", help="With no QUEUE: look in every vhost.")
    ] = False,
    stuck_after: Annotated[float, duration("When a message counts as stuck.", True)] = 60,
) -> int | None:
    """Show who is active, who waits, and what is wrong. With no QUEUE, for every SAC queue.

    \b
    Examples:
      sacctl status
      sacctl status orders --watch
      sacctl status orders --active
    """
    from sacctl.ops.survey import PATIENCE, surveying

    at_most_one(json=as_json, active=active, prometheus=prometheus)
    at_most_one(watch=watch, active=active, prometheus=prometheus)
    name = None if queue is None else queue_name(queue)
    if name is not None and all_vhosts:
        raise BadUsage("--all-vhosts lists queues, so it takes no QUEUE", "Use --vhost instead.")
    if name is None and active:
        raise BadUsage("--active needs a QUEUE", "Name one, or set SACCTL_QUEUE.")
    told: set[str | None] = set()

    def on_wait(pending: Status) -> None:
        if pending.waiting_for not in told:
            told.add(pending.waiting_for)
            say(f"'{pending.name}': waiting for {pending.waiting_for}")

    async def look() -> list[Status]:
        async with surveying(broker, name, Limits(stuck_after=stuck_after), all_vhosts) as survey:
            if watch:
                from sacctl.cli.watch import keep_watching

                await keep_watching(survey, name, as_json)
            seen = await survey.settle(0 if no_wait else PATIENCE, on_wait=on_wait)
        return [each.status for each in seen]

    statuses = run(look())
    statuses = worst_first(statuses) if name is None else statuses
    if active:
        show(_active_name(statuses, name))
    elif as_json:
        show_json(document_of(statuses))
    elif prometheus:
        from sacctl.core.metrics import exposition

        sys.stdout.buffer.write(exposition(statuses).encode())
    else:
        from sacctl.cli.status_view import status_view

        console().print(status_view(statuses, name), crop=False)
    return CannotTell.exit_code if any(each.state == "unconfirmed" for each in statuses) else None


def _active_name(statuses: list[Status], name: str | None) -> str:
    first = statuses[0]
    if first.state == "not-sac":
        raise not_sac_error(first.name, 0)
    for each in statuses:
        if each.state == "unconfirmed":
            raise CannotTell(f"cannot tell who is active: still waiting for {each.waiting_for}")
        if each.active is None:
            raise AnswerIsNo(f"nobody is active on '{each.name}' ({each.state})")
    names = sorted({each.active.name for each in statuses if each.active})
    if len(names) > 1:
        cause = f"the partitions of '{name}' have several active consumers: {', '.join(names)}"
        raise WrongKind(cause, f"Ask about one partition, such as {first.name}.")
    return names[0]
