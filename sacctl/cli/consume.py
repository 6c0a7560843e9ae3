import os
import secrets
import socket
import sys
import time
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from sacctl.cli.connection import with_broker
from sacctl.cli.options import QueueArgument, queue_name
from sacctl.cli.parsing import duration
from sacctl.cli.terminal import run
from sacctl.core.endpoints import Broker
from sacctl.core.errors import BadUsage, SacctlError
from sacctl.core.identity import LONGEST_HOST, LONGEST_NAME, Identity
from sacctl.core.records import Record
from sacctl.core.text import counted, printable
from sacctl.core.working.returns import LARGEST_PREFETCH
from sacctl.core.working.rules import LARGEST_BATCH, LONGEST_RETRY, MOST_PARALLEL
from sacctl.host.platform import require_linux

if TYPE_CHECKING:
    from sacctl.host.output import Output

TAKEOVER_DELAY = 0.1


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
            help="A quorum queue's order may need more.  [default: 1, or by --parallel, --batch]",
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
    max_attempts: Annotated[int | None, typer.Option(min=1, help="[default: no limit]")] = None,
    on_failure: Annotated[
        Literal["stop", "park"], typer.Option(help="What happens after --max-attempts.")
    ] = "stop",
    park_on_exit: Annotated[
        list[int] | None,
        typer.Option(metavar="CODE", min=1, max=255, help="Park at once on this exit code."),
    ] = None,
    max_parked: Annotated[
        int | None, typer.Option(min=1, help="After so many in a row, retry in place.")
    ] = None,
    timeout: Annotated[float | None, duration("Fail an attempt after this long.", True)] = None,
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

    With `-- COMMAND` at the end, a message is acked once that has succeeded.

    \b
    Examples:
      sacctl consume orders --name a --log a.jsonl
      sacctl consume orders --standby -- ./handle-order
      sacctl consume orders --park-on-exit 65 --max-parked 3 -- ./handle-order
      sacctl consume orders --parallel 32 --key order.id --stream -- ./handle-orders
    """
    from sacctl.host.journal import Journal
    from sacctl.host.programs import find_program
    from sacctl.worker import main as worker
    from sacctl.worker.health import listen_on
    from sacctl.worker.options import Options

    command = tuple(ctx.meta.get("command", ()))
    if no_body and not command:
        cause = "with no handler the record is a message's only copy, so --no-body would lose it"
        raise BadUsage(cause, "Leave it out, or name a handler at the end: -- COMMAND")
    if stream and park_on_exit:
        cause = "--park-on-exit is for a command that runs once for each message"
        raise BadUsage(cause, "A stream handler answers `park` and a reason.")
    if max_parked and not (park_on_exit or stream or on_failure == "park"):
        raise BadUsage("--max-parked needs a way to park", "Give --park-on-exit CODE.")
    if parallel and not (key and all(key)):
        cause = "--parallel needs --key, to know which messages have to stay in order"
        raise BadUsage(cause, "Name the field that holds the entity's id: --key order.id")
    if key and not parallel:
        raise BadUsage("--key needs --parallel", "Say how many to handle at once: --parallel 8")
    if batch_wait and not batch:
        raise BadUsage("--batch-wait needs --batch", "Say how many to take at once: --batch 100")
    if warm and not stream:
        raise BadUsage("--warm needs --stream", "Only a handler that keeps running can wait warm.")
    wants_handler = stream or max_attempts or timeout or park_on_exit or parallel or batch
    if not command and (wants_handler or "command" in ctx.meta):
        raise BadUsage("a handler is missing", "Name it at the end: -- COMMAND [ARGUMENT]...")
    if on_failure == "park" and max_attempts is None:
        raise BadUsage(
            "--on-failure park needs --max-attempts", "Say when to give up on a message."
        )
    if command:
        require_linux("running a handler")
        # Found once, not again for every message.
        command = find_program(command[0]), *command[1:]
    options = Options(
        name=queue_name(queue),
        identity=_identity(name, host_name),
        command=command,
        stream=stream,
        standby=standby,
        count=count,
        idle_timeout=idle_timeout,
        prefetch=prefetch,
        parallel=parallel,
        key=tuple(key or ()),
        batch=batch,
        batch_wait=batch_wait,
        warm=warm,
        retry_max=retry_max,
        drain=drain,
        heartbeat=heartbeat or broker.heartbeat or 5,
        max_attempts=max_attempts,
        park=on_failure == "park",
        park_on_exit=tuple(park_on_exit or ()),
        max_parked=max_parked,
        no_body=no_body,
        timeout=timeout,
        stop_timeout=stop_timeout,
        takeover_delay=TAKEOVER_DELAY * bool(command) if takeover_delay is None else takeover_delay,
        retry_connect=retry_connect,
        assume_sac=assume_sac,
        listener=None if listen is None else listen_on(listen),
        drill_mode=drill_mode,
    )
    if log or not sys.stdout.isatty():  # Only there can we see that a record has arrived.
        require_linux("writing records to a file or a pipe")
    output = _output(None if log == "-" else log, to_stdout=not command or log == "-")
    journal = Journal(options.identity.name, options.name, events)
    try:
        finished = run(worker.consume(broker, options, output, journal))
        journal.tell("ended", f"left after {counted(finished, 'message')}", handled=finished)
    except SacctlError as error:
        journal.tell("ended", cause=error.cause)
        raise
    finally:
        journal.close()


def _identity(name: str | None, host_name: str | None) -> Identity:
    host = host_name or socket.gethostname()
    name = f"{host.partition('.')[0]}-{os.getpid()}" if name is None else name
    for flag, value, longest in ("--name", name, LONGEST_NAME), ("--host-name", host, LONGEST_HOST):
        if not 0 < len(value.encode()) <= longest or "\n" in value or "\r" in value:
            raise BadUsage(f"{flag} has to be one line of 1 to {longest} bytes", "Choose another.")
    return Identity(
        name, host.replace("@", "-").replace(":", "-"), os.getpid(), secrets.token_hex(4)
    )


def _output(log: str | None, to_stdout: bool) -> "Output":
    from sacctl.host.output import Output
    from sacctl.host.sinks import open_log, sink_of

    sinks = [open_log(log)] if log else []
    is_the_log = bool(sinks) and os.path.sameopenfile(sinks[0].descriptor, 1)
    if to_stdout and not is_the_log:
        sinks.append(sink_of("stdout", 1, _for_people))
    return Output(sinks)


def _for_people(record: Record) -> bytes:
    clock = time.strftime("%H:%M:%S", time.localtime(record.started))
    body = record.body if record.body is not None else f"base64:{record.body_base64}"
    again = "  (redelivered)" if record.redelivered else ""
    return f"{clock}  {printable(body.rstrip())}{again}\n".encode()
