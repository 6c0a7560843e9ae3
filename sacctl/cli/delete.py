from sacctl.base.options import REQUIRED, argument, option
from sacctl.base.text import Dialogue
from sacctl.cli.connection import with_broker
from sacctl.cli.options import YES, complete_queues
from sacctl.cli.terminal import asking_unless, run, say, show
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.queues import check_name


@with_broker
def delete(
    broker: Broker,
    queue: str = argument(
        REQUIRED, "QUEUE", "The queue or group to delete.", autocompletion=complete_queues
    ),
    force: bool = option(
        False, "Delete it even if it has messages or consumers, or something sends to it by name."
    ),
    yes: bool = YES,
) -> None:
    """Delete a queue or a whole group. Its .held queues and its empty .parked queues go too.

    \b
    Examples:
      sacctl delete orders
    """
    from sacctl.lifecycle import delete as operation

    run(operation.delete(broker, check_name(queue), force, Dialogue(say, asking_unless(yes))))
    show(f"Deleted '{queue}'.")
