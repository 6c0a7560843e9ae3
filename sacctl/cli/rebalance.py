from typing import TYPE_CHECKING, Annotated

import typer

from sacctl.cli.options import QueueArgument, duration, queue_name, with_broker
from sacctl.cli.terminal import run, show
from sacctl.core.endpoints import Broker
from sacctl.core.text import counted

if TYPE_CHECKING:
    from sacctl.ops.moves import Move


@with_broker
def rebalance(
    broker: Broker,
    queue: QueueArgument = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan, and stop.")] = False,
    timeout: Annotated[float, duration("Exit 1 after this long.", True)] = 60,
) -> None:
    """Spread a group's partitions evenly over its workers.

    \b
    Examples:
      sacctl rebalance accounts
      sacctl rebalance accounts --dry-run
    """
    from sacctl.ops import rebalance as operation
    from sacctl.ops.moves import plan
    from sacctl.ops.survey import surveying

    name = queue_name(queue)

    async def go() -> None:
        async with surveying(broker, name) as survey:
            if dry_run:
                target, members, _ = await operation.group_of(survey, name)
                show_moves("Plan", plan(target, members))
            else:
                show_moves("Balanced", await operation.rebalance(survey, name, timeout))

    run(go())


def show_moves(heading: str, moves: "list[Move]") -> None:
    show(f"{heading}: {counted(len(moves), 'move')}.")
    for move in moves:
        source = move.source.report.worker.name if move.source else "?"
        show(f"  {move.queue}: {source} -> {move.successor.report.worker.name}")
