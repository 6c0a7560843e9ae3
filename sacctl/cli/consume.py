from typing import Annotated, Literal

import typer

from sacctl.base.errors import SacctlError
from sacctl.base.text import counted
from sacctl.cli.connection import with_broker
from sacctl.cli.options import QueueArgument, queue_name
from sacctl.cli.parsing import duration
from sacctl.cli.terminal import run
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.returns import LARGEST_PREFETCH
from sacctl.worker.logic.rules import LARGEST_BATCH, LONGEST_RETRY, MOST_PARALLEL

TAKEOVER_DELAY = 0.1
_JOINING = "Joining the queue"
_HANDLING = "Handling messages"
_SPEED = "Going faster"
_FAILING = "When a message fails"
_STOPPING = "Stopping and failing over"
_WATCHING = "Logs and metrics"


@with_broker
def consume(
    broker: Broker,
    ctx: typer.Context,
    queue: QueueArgument = None,
    name: Annotated[
        str | None,
        typer.Option(
            "--name",
            metavar="NAME",
            help="The worker's name, which status shows.  [default: HOST-PID]",
            rich_help_panel=_JOINING,
        ),
    ] = None,
    standby: Annotated[
        bool,
        typer.Option(
            "--standby",
            help="If the queue has no consumer, wait 3 s so that a primary can join first.",
            rich_help_panel=_JOINING,
        ),
    ] = False,
    retry_connect: Annotated[
        bool,
        typer.Option(
            "--retry-connect",
            help="Keep trying if the broker is not up yet.",
            rich_help_panel=_JOINING,
        ),
    ] = False,
    assume_sac: Annotated[
        bool,
        typer.Option(
            "--assume-sac",
            help="Start even if this user cannot check that it is a SAC queue.",
            rich_help_panel=_JOINING,
        ),
    ] = False,
    host_name: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            envvar="SACCTL_HOST_NAME",
            help="The host name that status shows.",
            rich_help_panel=_JOINING,
        ),
    ] = None,
    stream: Annotated[
        bool,
        typer.Option(
            "--stream",
            help="Keep COMMAND running. It reads a JSON record on each line, and answers ok, "
            "retry or park.",
            rich_help_panel=_HANDLING,
        ),
    ] = False,
    warm: Annotated[
        bool,
        typer.Option(
            "--warm",
            help="With --stream, start COMMAND while the worker is still a standby.",
            rich_help_panel=_HANDLING,
        ),
    ] = False,
    post: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            envvar="SACCTL_POST",
            help="Post each message to this address, and ack it after a 2xx answer.",
            rich_help_panel=_HANDLING,
        ),
    ] = None,
    post_header: Annotated[
        list[str] | None,
        typer.Option(
            metavar="'NAME: VALUE'",
            help="Add this header to each request. Repeat it for several.  [env var: "
            "SACCTL_POST_HEADER, one on each line]",
            rich_help_panel=_HANDLING,
        ),
    ] = None,
    drain: Annotated[
        bool,
        typer.Option(
            "--drain",
            help="With no handler, ack real messages once they are written to a "
            "terminal or a pipe.",
            rich_help_panel=_HANDLING,
        ),
    ] = False,
    key: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIELD",
            help="Keep order only among messages with the same value of this header, "
            "JSON field or property, or of routing_key. Repeat it for several.",
            rich_help_panel=_SPEED,
        ),
    ] = None,
    parallel: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=MOST_PARALLEL,
            help="Handle up to this many keys at once.",
            rich_help_panel=_SPEED,
        ),
    ] = None,
    batch: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=LARGEST_BATCH,
            help="Give the handler up to this many messages at once, as a JSON array.",
            rich_help_panel=_SPEED,
        ),
    ] = None,
    batch_wait: Annotated[
        float,
        duration("Let a message wait this long for its batch to fill.", rich_help_panel=_SPEED),
    ] = 0,
    prefetch: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=LARGEST_PREFETCH,
            help="Take up to this many unacked messages. On a quorum queue, "
            "a worker may take more to keep order.  [default: 1, or as other options need]",
            rich_help_panel=_SPEED,
        ),
    ] = None,
    hold: Annotated[
        bool,
        typer.Option(
            "--hold",
            help="Move the messages of a key that fails, is throttled or is slow to QUEUE.held, "
            "so that the other keys go on.",
            rich_help_panel=_FAILING,
        ),
    ] = False,
    timeout: Annotated[
        float | None,
        duration(
            "Fail an attempt after this long.  [default: the consumer timeout]",
            True,
            rich_help_panel=_FAILING,
        ),
    ] = None,
    retry_max: Annotated[
        float, duration("The longest pause between two attempts.", True, rich_help_panel=_FAILING)
    ] = LONGEST_RETRY,
    max_attempts: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Give up on a message after this many attempts.  [default: never]",
            rich_help_panel=_FAILING,
        ),
    ] = None,
    on_failure: Annotated[
        Literal["stop", "park"],
        typer.Option(
            help="After --max-attempts, stop the worker, or move the message to QUEUE.parked.",
            rich_help_panel=_FAILING,
        ),
    ] = "stop",
    park_on_exit: Annotated[
        list[int] | None,
        typer.Option(
            metavar="CODE",
            min=1,
            max=255,
            help="Park a message at once if COMMAND exits with this code. Repeat it for several.",
            rich_help_panel=_FAILING,
        ),
    ] = None,
    park_on_status: Annotated[
        list[int] | None,
        typer.Option(
            metavar="CODE",
            min=300,
            max=599,
            help="Park a message at once if the service answers with this status. "
            "Repeat it for several.",
            rich_help_panel=_FAILING,
        ),
    ] = None,
    max_parked: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="After parking this many messages in a row, "
            "retry the next in place of parking it.",
            rich_help_panel=_FAILING,
        ),
    ] = None,
    count: Annotated[
        int | None,
        typer.Option(min=1, help="Stop after this many messages.", rich_help_panel=_STOPPING),
    ] = None,
    idle_timeout: Annotated[
        float | None,
        duration("Stop when no message has come for this long.", True, rich_help_panel=_STOPPING),
    ] = None,
    stop_timeout: Annotated[
        float,
        duration("After SIGTERM, give the handler this long to finish.", rich_help_panel=_STOPPING),
    ] = 25,
    heartbeat: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=3600,
            metavar="SECONDS",
            help="The AMQP heartbeat, which sets how soon a silent worker is replaced. "
            " [default: 5]",
            rich_help_panel=_STOPPING,
        ),
    ] = None,
    takeover_delay: Annotated[
        float | None,
        duration(
            "After a predecessor has crashed, wait this long before starting.  [default: "
            "100ms with a handler, else 0]",
            rich_help_panel=_STOPPING,
        ),
    ] = None,
    log: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="Append a JSON record of each handled message to this file. - is stdout.",
            rich_help_panel=_WATCHING,
        ),
    ] = None,
    no_body: Annotated[
        bool,
        typer.Option(
            "--no-body",
            help="Leave the bodies out of that log. This needs a handler.",
            rich_help_panel=_WATCHING,
        ),
    ] = False,
    events: Annotated[
        str | None,
        typer.Option(
            metavar="FILE|-",
            help="Append failures and changes of role to this file, as JSON. "
            "- writes them to stderr, in place of the text.",
            rich_help_panel=_WATCHING,
        ),
    ] = None,
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="[HOST:]PORT",
            help="Serve /live, /ready and /metrics at this address.",
            rich_help_panel=_WATCHING,
        ),
    ] = None,
    drill_mode: Annotated[str, typer.Option(hidden=True)] = "sac",
) -> None:
    """Handle messages in order, as active or standby.

    Put the handler at the end, as `-- COMMAND`. It gets a message's body on stdin, and the message
    is acked when it exits with 0. A message that fails is retried, and later ones wait for it.

    \b
    Examples:
      sacctl consume orders --name a --log a.jsonl
      sacctl consume orders --standby -- ./handle-order
      sacctl consume orders --key order.id --hold -- ./handle-order
      sacctl consume orders --park-on-exit 65 --max-parked 3 -- ./handle-order
      sacctl consume orders --parallel 32 --key order.id --stream -- ./handle-orders
      sacctl consume orders --post http://localhost:8080/events --park-on-status 422
    """
    from sacctl.cli import consume_setup as setup
    from sacctl.host.journal import Journal
    from sacctl.worker import main as worker
    from sacctl.worker.health import listen_on
    from sacctl.worker.options import Options

    command = tuple(ctx.meta.get("command", ()))
    service = setup.service_from(post, post_header)
    if takeover_delay is None:
        takeover_delay = TAKEOVER_DELAY if command or service else 0.0
    options = Options(
        name=queue_name(queue),
        identity=setup.identity(name, host_name),
        command=command,
        stream=stream,
        post=service,
        standby=standby,
        count=count,
        idle_timeout=idle_timeout,
        prefetch=prefetch,
        parallel=parallel,
        key=tuple(key or ()),
        hold=hold,
        batch=batch,
        batch_wait=batch_wait,
        warm=warm,
        retry_max=retry_max,
        drain=drain,
        heartbeat=heartbeat or broker.heartbeat or 5,
        max_attempts=max_attempts,
        park=on_failure == "park",
        park_on_exit=tuple(park_on_exit or ()),
        park_on_status=tuple(park_on_status or ()),
        max_parked=max_parked,
        no_body=no_body,
        timeout=timeout,
        stop_timeout=stop_timeout,
        takeover_delay=takeover_delay,
        retry_connect=retry_connect,
        assume_sac=assume_sac,
        listener=None if listen is None else listen_on(listen),
        drill_mode=drill_mode,
    )
    setup.check(options, has_dashes="command" in ctx.meta, has_log=log is not None)
    options, output = setup.with_program(options), setup.output(options, log)
    journal = Journal(options.identity.name, options.name, events)
    try:
        finished = run(worker.consume(broker, options, output, journal))
        journal.tell("ended", f"left after {counted(finished, 'message')}", handled=finished)
    except SacctlError as error:
        journal.tell("ended", cause=error.cause)
        raise
    finally:
        journal.close()
