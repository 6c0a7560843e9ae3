from typing import Annotated

import typer

from sacctl.cli.connection import with_broker
from sacctl.cli.options import DryRun, Json, QueueArgument, Yes, at_most_one, queue_name
from sacctl.cli.terminal import confirm, require_terminal, run, say, show, show_json
from sacctl.core.endpoints import Broker
from sacctl.core.errors import AnswerIsNo, BadUsage, SacctlError
from sacctl.core.queues import PARKED_SUFFIX
from sacctl.core.text import counted

_LATE = "They now follow the messages that were published after them."


@with_broker
def replay(
    broker: Broker,
    queue: QueueArgument = None,
    count: Annotated[int | None, typer.Option(min=1, help="Only the first so many.")] = None,
    message_id: Annotated[
        str | None, typer.Option("--id", metavar="MESSAGE_ID", help="Only the first with this id.")
    ] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Send a queue's or group's parked messages back to its tail.

    \b
    Examples:
      sacctl replay orders
      sacctl replay orders --id 4711 --yes
    """
    from sacctl.ops.blocked import replay as operation

    name = queue_name(queue)
    at_most_one(count=count, id=message_id is not None)
    if name.endswith(PARKED_SUFFIX):
        cause = "replay takes the name of the queue that they came from"
        raise BadUsage(cause, f"Give '{name.removesuffix(PARKED_SUFFIX)}'.")
    require_terminal(yes or dry_run)
    replayed: list[object] = []

    async def go() -> int:
        lots = await operation.find_lots(broker, name)
        parked = sum(lot.waiting for lot in lots)
        most = min(parked, 1 if message_id is not None else count or parked)
        for lot in lots:
            say(f"'{lot.settings.name}' holds {counted(lot.waiting, 'message')}")
        if most:
            which = counted(most, "message") if message_id is None else f"message '{message_id}'"
            say(f"Plan: send {which} back to the tail of '{name}', behind later ones.")
        if dry_run or not most:
            return parked
        if not yes:
            await confirm("Go on?")
        for lot in lots:
            if left := most - len(replayed):
                await operation.replay(broker, lot, left, message_id, lambda _: replayed.append(1))
        return parked

    try:
        parked = run(go())
    except SacctlError as error:
        if replayed:
            error.advice = (
                f"Replayed so far: {len(replayed):,}. The rest stay parked.",
                *error.advice,
            )
        raise
    if message_id is not None and not replayed and not dry_run:
        cause = f"no parked message has the id '{message_id}'"
        raise AnswerIsNo(cause, f"The first {operation.WINDOW:,} of each queue were searched.")
    if as_json:
        show_json({"queue": name, "replayed": len(replayed), "parked": parked - len(replayed)})
    elif dry_run and parked:
        show("This is a dry run, so nothing was changed.")
    elif replayed:
        show(f"Replayed {counted(len(replayed), 'message')} to '{name}'. {_LATE}")
    else:
        show(f"Nothing is parked for '{name}'.")
