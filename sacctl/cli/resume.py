from sacctl.base.options import option
from sacctl.cli.connection import with_broker
from sacctl.cli.options import JSON, with_selection
from sacctl.cli.terminal import run, say, show, show_json
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.queues import DEFAULT_QUEUE, Selection


@with_broker
@with_selection
def resume(
    broker: Broker,
    selection: Selection,
    accept_loss: bool = option(False, "Go on although held messages are missing."),
    as_json: bool = JSON,
) -> None:
    """End a pause, or let a queue that has lost held messages go on.

    \b
    Examples:
      sacctl resume orders
      sacctl resume --match 'billing.*'
      sacctl resume orders --accept-loss
    """
    from sacctl.roles import resume as operation

    if selection == Selection():
        selection = Selection((DEFAULT_QUEUE,))
    results = run(operation.resume(broker, selection, accept_loss, say))
    if as_json:
        listed = [
            {
                "name": r.status.name,
                "vhost": r.status.vhost,
                "ended_pause": r.pause,
                "accepted_loss": r.loss,
            }
            for r in results
        ]
        return show_json({"queues": listed})
    for each in results:
        if each.pause:
            show(f"'{each.status.name}' is no longer paused.")
        if each.loss:
            show(f"'{each.status.name}' goes on without its missing messages.")
    if not any(each.pause or each.loss for each in results):
        subject = f"'{selection.only_name}' is not" if selection.only_name else "No such queue is"
        lost = "has lost no" if selection.only_name else "none has lost"
        show(f"{subject} paused, and {lost} held messages, so nothing was changed.")
    return None
