from pathlib import Path

from sacctl.base.errors import BadUsage
from sacctl.base.options import option
from sacctl.cli.connection import with_broker
from sacctl.cli.options import with_selection
from sacctl.cli.parsing import with_group
from sacctl.cli.terminal import run, show
from sacctl.host.config import read_text
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.queues import Selection
from sacctl.status.logic.check import check_definitions, definitions_result, plugin_result
from sacctl.status.logic.limits import Limits


@with_broker
@with_selection
@with_group("limits", Limits)
def check(
    broker: Broker,
    selection: Selection,
    limits: Limits,
    definitions: str | None = option(
        None,
        "Check the queues in a definitions export, without connecting to a broker.",
        metavar="FILE",
    ),
) -> int:
    """Check queues, as a monitoring plugin.

    It prints one line, and exits with 0 for OK, 1 for WARNING, 2 for CRITICAL or 3 for UNKNOWN.

    \b
    Examples:
      sacctl check --match 'billing.*' --ignore message-ttl
      sacctl check orders --min-standbys 2 --max-backlog 10000
      sacctl check --definitions definitions.json
    """
    limits = limits.with_profile(broker)
    if definitions is not None:
        return _check_file(definitions, selection, limits)
    from sacctl.status.survey import surveying

    async def look() -> tuple[int, str]:
        async with surveying(broker, selection, limits) as survey:
            seen = await survey.settle(thorough=False, for_health=True)
            if all(each.settled for each in seen) and any(each.status.gravity for each in seen):
                # Before raising an alarm, allow for a consumer that is not listed yet.
                seen = await survey.settle()
        missing = [error.cause for error in survey.missing]
        return plugin_result([each.status for each in seen], limits, missing)

    code, line = run(look())
    show(line)
    return code


def _check_file(path: str, selection: Selection, limits: Limits) -> int:
    text = read_text(Path(path), "definitions file")
    try:
        checked, faults = check_definitions(text, selection, limits)
    except (ValueError, RecursionError) as error:
        raise BadUsage(f"{path} cannot be read as a definitions export: {error}") from None
    if unknown := set(selection.names) - {name for queue, _ in checked for name in queue.topics}:
        raise BadUsage(f"{path} has no SAC queue '{min(unknown)}'")
    code, lines = definitions_result(checked, faults)
    show(*lines)
    return code
