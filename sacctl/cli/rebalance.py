from collections.abc import Iterator
from typing import TYPE_CHECKING

from sacctl.base.options import option
from sacctl.base.text import counted, shell_line
from sacctl.cli.connection import with_broker
from sacctl.cli.options import DRY_RUN, QUEUE, complete_workers, queue_name
from sacctl.cli.terminal import run, show
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.protocol import ASIDE

if TYPE_CHECKING:
    from sacctl.roles.moves import Move


@with_broker
def rebalance(
    broker: Broker,
    queue: str | None = QUEUE,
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
    from sacctl.roles.moves import takers

    members, moves = run(operation.rebalance(broker, queue_name(queue), include, dry_run, timeout))
    aside = [each.report.worker.name for each in members if each.report.rank == ASIDE]
    unfit = [each.report for each in members if each.report.trouble]
    among = f" among {len(takers(members))} of {len(members)} workers" if aside or unfit else ""
    show(*move_lines("Plan" if dry_run else f"Balanced{among}", moves))
    for worker in aside:
        show(f"{worker} stands aside. To bring it back, add: --include {shell_line(worker)}")
    for report in unfit:
        show(f"{report.worker.name} cannot take messages: {report.trouble}")


def move_lines(heading: str, moves: "list[Move]") -> Iterator[str]:
    yield f"{heading}: {counted(len(moves), 'move')}."
    for move in moves:
        source = move.source.report.worker.name if move.source else "?"
        yield f"  {move.queue}: {source} -> {move.successor.report.worker.name}"
