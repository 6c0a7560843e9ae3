from typing import TYPE_CHECKING

from sacctl.base.options import option
from sacctl.base.text import counted, shell_line
from sacctl.cli.connection import with_broker
from sacctl.cli.options import DRY_RUN, QueueArgument, complete_workers, queue_name
from sacctl.cli.terminal import run, show
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.protocol import ASIDE, REGULAR

if TYPE_CHECKING:
    from sacctl.roles.moves import Move


@with_broker
def rebalance(
    broker: Broker,
    queue: QueueArgument = None,
    include: str | None = option(
        None,
        "Bring back a worker that `handover --from` has emptied.",
        metavar="NAME",
        autocompletion=complete_workers,
    ),
    dry_run: bool = DRY_RUN,
    timeout: float = option(60, "Exit 1 after this long.", seconds=True, positive=True),
) -> None:
    """Spread a group's partitions evenly over its workers.

    \b
    Examples:
      sacctl rebalance accounts
      sacctl rebalance accounts --include worker-a
    """
    from sacctl.roles import rebalance as operation
    from sacctl.roles.moves import plan, takers
    from sacctl.status.survey import surveying

    name = queue_name(queue)

    async def go() -> None:
        async with surveying(broker, name) as survey:
            if include is not None and not dry_run:
                await operation.include(survey, name, include, timeout)
            moves = [] if dry_run else await operation.rebalance(survey, name, timeout)
            target, members, _ = await operation.group_of(survey, name)
            if dry_run and include is not None:
                members = operation.with_rank(
                    members, operation.find_member(members, include), REGULAR
                )
            aside = [each.report.worker.name for each in members if each.report.rank == ASIDE]
            unfit = [each.report for each in members if each.report.trouble]
            among = f" among {len(takers(members))} of {len(members)} workers" * bool(
                aside or unfit
            )
            if dry_run:
                show_moves("Plan", plan(target, members))
            else:
                show_moves(f"Balanced{among}", moves)
            for worker in aside:
                show(
                    f"{worker} stands aside. To bring it back, add: --include {shell_line(worker)}"
                )
            for report in unfit:
                show(f"{report.worker.name} cannot take messages: {report.trouble}")

    run(go())


def show_moves(heading: str, moves: "list[Move]") -> None:
    show(f"{heading}: {counted(len(moves), 'move')}.")
    for move in moves:
        source = move.source.report.worker.name if move.source else "?"
        show(f"  {move.queue}: {source} -> {move.successor.report.worker.name}")
