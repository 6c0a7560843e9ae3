from sacctl.base.options import option
from sacctl.cli.connection import with_broker
from sacctl.cli.options import JSON, QUEUES, selection_of
from sacctl.cli.terminal import run, show, show_json
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.queues import DEFAULT_QUEUE, Selection


@with_broker
def resume(
    broker: Broker,
    queues: tuple[str, ...] = QUEUES,
    accept_loss: bool = option(False, "Go on although held messages are missing."),
    as_json: bool = JSON,
) -> None:
    """Let a queue that has lost held messages go on.

    \b
    Examples:
      sacctl resume orders --accept-loss
    """
    from sacctl.roles import resume as operation

    names = selection_of(queues, (), False).names or (DEFAULT_QUEUE,)
    seen = run(operation.resume(broker, Selection(names), accept_loss))
    results = [(each.status, operation.loss_of(each)) for each in seen]
    if as_json:
        listed = [{"name": s.name, "vhost": s.vhost, "accepted_loss": loss} for s, loss in results]
        return show_json({"queues": listed})
    for status, loss in results:
        if loss is None:
            show(f"'{status.name}' has lost no held messages, so nothing was changed.")
        else:
            show(f"'{status.name}' goes on without its missing messages.")
    return None
