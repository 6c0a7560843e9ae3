from typing import Annotated

import typer

from sacctl.cli.connection import with_broker
from sacctl.cli.options import Yes, complete_queues
from sacctl.cli.terminal import confirm, require_terminal, run, say, show
from sacctl.core.endpoints import Broker
from sacctl.core.queues import check_name


@with_broker
def delete(
    broker: Broker,
    queue: Annotated[
        str, typer.Argument(metavar="QUEUE", autocompletion=complete_queues, help="Or a group.")
    ],
    force: Annotated[
        bool,
        typer.Option("--force", help="Even with messages, consumers, or senders that name it."),
    ] = False,
    yes: Yes = False,
) -> None:
    """Delete a queue or a whole group, with its .held and its empty .parked queues.

    \b
    Examples:
      sacctl delete orders
    """
    from sacctl.ops import delete as operation

    require_terminal(yes)

    async def agree() -> None:
        if not yes:
            await confirm("Go on?")

    run(operation.delete(broker, check_name(queue), force, agree, say))
    show(f"Deleted '{queue}'.")
