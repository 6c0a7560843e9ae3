from sacctl.base.errors import BadUsage
from sacctl.base.options import option
from sacctl.base.text import Dialogue
from sacctl.cli.connection import with_broker
from sacctl.cli.options import DRY_RUN, JSON, YES, at_most_one, complete_workers, with_selection
from sacctl.cli.terminal import asking_unless, run, say, show, show_json
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.queues import DEFAULT_QUEUE, Selection


@with_broker
@with_selection
def handover(
    broker: Broker,
    to: str | None = option(
        None, "Give the role to this standby.", metavar="NAME", autocompletion=complete_workers
    ),
    leaver: str | None = option(
        None,
        "On a queue, refuse unless this consumer is active. On a group, "
        "move all partitions away from this worker.",
        flag="--from",
        metavar="NAME",
        autocompletion=complete_workers,
    ),
    from_host: str | None = option(
        None,
        "Move every selected role off this host: a worker's host name, or a consumer's address. "
        "With no QUEUE, that is every SAC queue's.",
        metavar="HOST",
    ),
    force: bool = option(
        False, "Close the active consumer's connection if it will not step aside."
    ),
    yes: bool = YES,
    dry_run: bool = DRY_RUN,
    as_json: bool = JSON,
    timeout: float | None = option(
        None,
        "How long the active consumer gets to finish its messages.  [default: "
        "60s for a worker, and no limit for another consumer that is seen to ack]",
        seconds=True,
        positive=True,
    ),
    *,
    selection: Selection,
) -> None:
    """Move the active role to a standby. It keeps order, and confirms who took over.

    \b
    Examples:
      sacctl handover orders
      sacctl handover orders --to worker-b --yes
      sacctl handover accounts --from worker-a --yes
      sacctl handover --from-host 10.0.3.17 --force --yes
    """
    from sacctl.cli.handover_dialogue import Handover
    from sacctl.roles.handover_plan import Wish

    at_most_one(from_host=from_host, to=to)
    at_most_one(**{"from_host": from_host, "from": leaver})
    if from_host is None:
        if selection.patterns or selection.all_vhosts or len(selection.names) > 1:
            cause = "only --from-host works on several queues"
            raise BadUsage(cause, "Name one QUEUE, or give --from-host HOST.")
        selection = Selection(selection.names or (DEFAULT_QUEUE,))
    user, wish = Dialogue(say, asking_unless(yes, dry_run)), Wish(to, leaver, from_host, force)
    job = Handover(broker, wish, timeout, user, say if as_json else show)
    document = run(job.run(selection, dry_run))
    if as_json:
        show_json(document)
