from typing import Annotated

import typer

from sacctl.cli.options import QueueArgument, duration, queue_name, with_broker
from sacctl.cli.terminal import run, show
from sacctl.core.endpoints import Broker
from sacctl.core.findings import Limits
from sacctl.core.monitoring import plugin_result
from sacctl.core.snapshot import Status


@with_broker
def check(
    broker: Broker,
    queue: QueueArgument = None,
    min_standbys: Annotated[int, typer.Option(min=0, help="Warn with fewer standbys.")] = 1,
    max_backlog: Annotated[int | None, typer.Option(min=0, help="Warn with more ready.")] = None,
    stuck_after: Annotated[float, duration("When a message counts as stuck.", True)] = 60,
    all_vhosts: Annotated[
        bool, typer.Option("--all-vhosts", help="With no QUEUE: look in every vhost.")
    ] = False,
) -> int:
    """Act as a monitoring plugin. One line, and exit 0 OK, 1 WARNING, 2 CRITICAL or 3 UNKNOWN.

    \b
    Examples:
      sacctl check
      sacctl check orders --min-standbys 2 --max-backlog 10000
    """
    from sacctl.ops.survey import surveying

    name = None if queue is None else queue_name(queue)

    async def look() -> list[Status]:
        limits = Limits(min_standbys, max_backlog, stuck_after)
        async with surveying(broker, name, limits, all_vhosts) as survey:
            seen = await survey.settle(thorough=False)
            if all(each.settled for each in seen) and any(each.status.gravity for each in seen):
                # Before raising an alarm, allow for a consumer that is not listed yet.
                seen = await survey.settle()
        return [each.status for each in seen]

    code, line = plugin_result(run(look()), max_backlog)
    show(line)
    return code
