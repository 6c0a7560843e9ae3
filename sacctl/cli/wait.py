from sacctl.base.options import option
from sacctl.cli.connection import with_broker
from sacctl.cli.options import QUEUE, at_most_one, complete_workers, queue_name
from sacctl.cli.terminal import run
from sacctl.rabbit.endpoints import Broker


@with_broker
def wait(
    broker: Broker,
    queue: str | None = QUEUE,
    active: str | None = option(
        None, "Wait until this consumer is active.", metavar="NAME", autocompletion=complete_workers
    ),
    any_active: bool = option(False, "Wait until any consumer is active."),
    standbys: int | None = option(None, "Wait until there are at least this many standbys.", min=0),
    drained: bool = option(False, "Wait until no message is ready, unacked or held."),
    timeout: float = option(60, "Exit 1 after this long.", seconds=True),
) -> None:
    """Wait for an active consumer, standbys or an empty queue.

    It waits until all the conditions hold. With none, it waits until any consumer is active.

    \b
    Examples:
      sacctl wait orders --active worker-a --standbys 1
      sacctl wait orders --drained --timeout 5m
    """
    from sacctl.status import wait as operation

    at_most_one(active=active, any_active=any_active)
    any_active = any_active or (active is None and (standbys is not None or not drained))
    conditions = operation.Conditions(active, any_active, standbys, drained)
    run(operation.wait(broker, queue_name(queue), conditions, timeout))
