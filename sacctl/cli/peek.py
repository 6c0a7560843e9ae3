from typing import Annotated

import typer

from sacctl.cli.connection import with_broker
from sacctl.cli.message_view import message_lines
from sacctl.cli.options import Json, QueueArgument, Yes, queue_name
from sacctl.cli.terminal import require_terminal, run, say, show, show_json
from sacctl.cli.visiting import Force, Prefetch, record_of, visiting
from sacctl.core.endpoints import Broker


@with_broker
def peek(
    broker: Broker,
    queue: QueueArgument = None,
    count: Annotated[int, typer.Option(min=1, max=1000, help="At most so many.")] = 1,
    prefetch: Prefetch = None,
    force: Force = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Show the head of a queue. It keeps its messages, and their order.

    \b
    Examples:
      sacctl peek orders
      sacctl peek orders --force --yes --json
    """
    require_terminal(yes)

    async def go() -> None:
        async with visiting(broker, queue_name(queue), count, prefetch, force, True, yes) as taken:
            visit, head = taken
        # Only now, so that a slow reader does not keep the role.
        messages = head.messages if head else []
        if len(messages) == visit.prefetch < count:
            say(f"only {visit.prefetch} can be taken without a risk to this quorum queue's order")
        if as_json:
            return show_json({"messages": [record_of(visit, each, "peek") for each in messages]})
        for index, message in enumerate(messages):
            for line in [""] * bool(index) + list(message_lines(message)):
                show(line)
        return None if messages else show(f"'{visit.queue}' is empty.")

    run(go())
