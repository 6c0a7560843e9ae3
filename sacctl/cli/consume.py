from typing import Annotated, Literal

import typer

from sacctl.cli.connection import with_broker
from sacctl.cli.options import QueueArgument, queue_name
from sacctl.cli.parsing import duration
from sacctl.cli.terminal import run
from sacctl.core.endpoints import Broker
from sacctl.core.errors import SacctlError
from sacctl.core.text import counted
from sacctl.core.working.returns import LARGEST_PREFETCH
from sacctl.core.working.rules import LARGEST_BATCH, LONGEST_RETRY, MOST_PARALLEL

TAKEOVER_DELAY = 0.1
POST_TIMEOUT = 30.0


@with_broker
def consume(
    broker: Broker,
    ctx: typer.Context,
    queue: QueueArgument = None,
    standby: Annotated[bool, typer.Option("--standby", help="Let a primary go first.")] = False,
    name: Annotated[
        str | None, typer.Option(help="The worker's name.  [default: HOST-PID]")
    ] = None,
    count: Annotated[
        int | None, typer.Option(min=1, help="Leave after this many messages.")
    ] = None,
    idle_timeout: Annotated[float | None, duration("Leave after so long idle.", True)] = None,
    prefetch: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=LARGEST_PREFETCH,
            help="A quorum queue's order may need more.  [default: 1, or as other options need]",
        ),
    ] = None,
    parallel: Annotated[
        int | None,
        typer.Option(min=1, max=MOST_PARALLEL, help="Handle so many at once, in order per --key."),
    ] = None,
    key: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIELD", help="A header, a JSON field, routing_key or a property. Repeatable."
        ),
    ] = None,
    hold: Annotated[
        bool, typer.Option("--hold", help="Move a failing key to QUEUE.held, so others go on.")
    ] = False,
    batch: Annotated[
        int | None,
        typer.Option(min=1, max=LARGEST_BATCH, help="Give a handler up to so many at once."),
    ] = None,
    batch_wait: Annotated[float, duration("How long a batch may wait for more messages.")] = 0,
    warm: Annotated[
        bool, typer.Option("--warm", help="Start stream handlers first. Each prints: ready")
    ] = False,
    retry_max: Annotated[
        float, duration("The longest pause between two attempts.", True)
    ] = LONGEST_RETRY,
    listen: Annotated[
        str | None, typer.Option(metavar="[HOST:]PORT", help="Serve /live, /ready and /metrics.")
    ] = None,
    log: Annotated[
        str | None, typer.Option(metavar="FILE", help="Append records here. - is stdout.")
    ] = None,
    events: Annotated[
        str | None,
        typer.Option(metavar="FILE|-", help="Append all else as JSON. - replaces the text."),
    ] = None,
    no_body: Annotated[
        bool, typer.Option("--no-body", help="Keep bodies out of a handler's log.")
    ] = False,
    drain: Annotated[
        bool, typer.Option("--drain", help="Let a terminal or pipe take an application's messages.")
    ] = False,
    stream: Annotated[
        bool, typer.Option("--stream", help="Keep COMMAND running: a record in, its answer out.")
    ] = False,
    post: Annotated[
        str | None,
        typer.Option(
            metavar="URL", envvar="SACCTL_POST", help="Post each message here. 2xx is done."
        ),
    ] = None,
    post_header: Annotated[
        list[str] | None,
        typer.Option(
            metavar="'NAME: VALUE'",
            help="Send this header too. Repeatable.  [env var: SACCTL_POST_HEADER, one a line]",
        ),
    ] = None,
    max_attempts: Annotated[int | None, typer.Option(min=1, help="[default: no limit]")] = None,
    on_failure: Annotated[
        Literal["stop", "park"], typer.Option(help="What happens after --max-attempts.")
    ] = "stop",
    park_on_exit: Annotated[
        list[int] | None,
        typer.Option(metavar="CODE", min=1, max=255, help="Park at once on this exit code."),
    ] = None,
    park_on_status: Annotated[
        list[int] | None,
        typer.Option(metavar="CODE", min=300, max=599, help="Park at once on this HTTP status."),
    ] = None,
    max_parked: Annotated[
        int | None, typer.Option(min=1, help="After so many in a row, retry in place.")
    ] = None,
    timeout: Annotated[
        float | None, duration("Fail an attempt after this long.  [default: 30s with --post]", True)
    ] = None,
    stop_timeout: Annotated[float, duration("How long SIGTERM waits for the message.")] = 25,
    heartbeat: Annotated[
        int | None, typer.Option(min=1, max=3600, metavar="SECONDS", help="[default: 5]")
    ] = None,
    takeover_delay: Annotated[
        float | None,
        duration("Time for a vanished worker to stop.  [default: 100ms with a handler, else 0]"),
    ] = None,
    retry_connect: Annotated[
        bool, typer.Option("--retry-connect", help="Keep trying if the broker is not up yet.")
    ] = False,
    assume_sac: Annotated[
        bool, typer.Option("--assume-sac", help="Go on where the queue's kind cannot be read.")
    ] = False,
    host_name: Annotated[
        str | None, typer.Option(envvar="SACCTL_HOST_NAME", help="The host that status shows.")
    ] = None,
    drill_mode: Annotated[str, typer.Option(hidden=True)] = "sac",
) -> None:
    """Handle messages in order, as active or standby.

    With `-- COMMAND` at the end, or with --post, a message is acked once that has succeeded.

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
    if timeout is None and service:
        timeout = POST_TIMEOUT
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
    setup.check(options, has_dashes="command" in ctx.meta)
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
