import getpass
import socket

from sacctl.base.options import option
from sacctl.cli.connection import with_broker
from sacctl.cli.options import JSON, QUEUE, YES, queue_name
from sacctl.cli.peek import FORCE, HELD, PREFETCH
from sacctl.cli.terminal import asking_unless, run, say, show, show_json
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.queues import parked_name


@with_broker
def park(
    broker: Broker,
    queue: str | None = QUEUE,
    identity: str | None = option(
        None,
        "Park the message only if it has this id, as peek shows it.",
        flag="--id",
        metavar="ID",
    ),
    held: str | None = HELD,
    reason: str = option("parked by hand", "Why it is parked. This is kept with the message."),
    prefetch: int | None = PREFETCH,
    force: bool = FORCE,
    yes: bool = YES,
    as_json: bool = JSON,
) -> None:
    """Move a queue's first message to QUEUE.parked. The others can then go on.

    \b
    Examples:
      sacctl park orders
      sacctl park orders --id 4711 --reason 'bad currency' --yes
      sacctl park orders --held account-17
    """
    from sacctl.cli.message_view import message_lines, record_of
    from sacctl.messages.park import ParkRequest, park_head

    name = queue_name(queue)
    parked_name(name)
    ask, by = asking_unless(yes), _operator()
    request = ParkRequest(
        say, ask, broker, name, prefetch, force, identity, reason, by, message_lines
    )
    if held is None:
        seen, message = run(park_head(request))
    else:
        from sacctl.messages.held_key import park_first_of_key

        seen, message = run(park_first_of_key(request, held))
    place = parked_name(seen.status.name)
    if as_json:
        show_json({"queue": place, "parked": record_of(seen, message, "park")})
    else:
        show(f"Parked {message.label} in '{place}'. `sacctl replay` sends it back.")


def _operator() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # A container's user may have no name.
        return socket.gethostname()
