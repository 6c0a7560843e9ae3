import os
import secrets
import socket
import sys
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import typer

from sacctl.base.errors import BadUsage
from sacctl.base.text import counted, printable
from sacctl.cli.connection import with_broker
from sacctl.cli.options import QUEUE, queue_name
from sacctl.cli.parsing import those_set, warn_unused, with_group
from sacctl.cli.terminal import run
from sacctl.host.programs import find_program, require_linux
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.protocol import LONGEST_HOST, LONGEST_NAME, Identity
from sacctl.rabbit.records import Record
from sacctl.worker.logic.options import LONGEST_RETRY, Options

if TYPE_CHECKING:
    from sacctl.host.output import Output


TAKEOVER_DELAY = 0.1


@with_broker
@with_group("chosen", Options, those_set)
def consume(
    broker: Broker, ctx: typer.Context, queue: str | None = QUEUE, *, chosen: dict[str, Any]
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
    from sacctl.host.journal import Journal
    from sacctl.worker import main as worker

    command, has_dashes = tuple(ctx.meta.get("command", ())), "command" in ctx.meta
    chosen.setdefault("heartbeat", broker.heartbeat or 5)
    chosen.setdefault("takeover_delay", TAKEOVER_DELAY if command or "post" in chosen else 0.0)
    if "post" in chosen:  # Not through typer, which would split the variable at spaces.
        lines = os.environ.get("SACCTL_POST_HEADER", "").splitlines()
        chosen.setdefault("post_header", tuple(line for line in lines if line.strip()))
    identity = _identity(chosen.get("name"), chosen.get("host_name"))
    options = Options(queue_name(queue), identity, command, **chosen)
    _check(options, has_dashes)
    if command:  # Resolve the handler's path once, so that PATH is not searched for every message.
        require_linux("running a handler")
        command = find_program(command[0]), *command[1:]
    output = _output(options)
    options = replace(
        options,
        command=command,
        output_keeps_messages=output.keeps_messages,
        output_has_pipe=output.has_pipe,
    )
    with Journal(identity.name, options.queue, options.events) as journal:
        finished = run(worker.consume(broker, options, output, journal))
        journal.tell("ended", f"left after {counted(finished, 'message')}", handled=finished)


def _check(options: Options, has_dashes: bool) -> None:
    _check_post(options, has_dashes)
    if options.no_body and not options.has_handler:
        cause = "with no handler the record is a message's only copy, so --no-body would lose it"
        raise BadUsage(cause, "Leave it out, or name a handler at the end: -- COMMAND")
    if options.no_body and options.log is None:
        warn_unused("--no-body", "without --log")
    if options.drain and options.has_handler:
        warn_unused("--drain", "with a handler, whose answer decides what is acked")
    if options.retry_max != LONGEST_RETRY and not options.has_handler:
        warn_unused("--retry-max", "without a handler")
    if options.stream and options.park_on_exit:
        cause = "--park-on-exit is for a command that runs once for each message"
        raise BadUsage(cause, "A stream handler answers `park` and a reason.")
    if options.max_parked and not (
        options.park_on_exit or options.park_on_status or options.stream or options.park
    ):
        way = "--park-on-status" if options.post else "--park-on-exit"
        raise BadUsage("--max-parked needs a way to park", f"Give {way} CODE.")
    if (options.parallel or options.hold) and not (options.key and all(options.key)):
        option = "--parallel" if options.parallel else "--hold"
        cause = f"{option} needs --key, to know which messages have to stay in order"
        raise BadUsage(cause, "Name the field that holds the entity's id: --key order.id")
    if options.key and not (options.parallel or options.hold):
        ways = "--parallel 8 handles several keys at once.", "--hold moves a failing key aside."
        raise BadUsage("--key needs --parallel or --hold", *ways)
    if options.batch_wait and not options.batch:
        raise BadUsage("--batch-wait needs --batch", "Say how many to take at once: --batch 100")
    if options.warm and not options.stream:
        raise BadUsage(
            "--warm needs --stream",
            "Add --stream, or leave --warm out: "
            "only a handler that keeps running can be started early.",
        )
    wants_handler = (
        options.stream
        or options.max_attempts
        or options.timeout
        or options.park_on_exit
        or options.parallel
        or options.hold
        or options.batch
    )
    if (wants_handler and not options.has_handler) or (has_dashes and not options.command):
        advice = "Name it at the end: -- COMMAND [ARGUMENT]...", "Or give --post URL."
        raise BadUsage("a handler is missing", *advice)
    if options.park and options.max_attempts is None:
        raise BadUsage(
            "--on-failure park needs --max-attempts", "Say when to give up on a message."
        )


def _check_post(options: Options, has_dashes: bool) -> None:
    if options.post is None:
        if options.post_header:
            raise BadUsage("--post-header needs --post", "Name the service: --post URL")
        if not options.command and os.environ.get("SACCTL_POST") == "":
            # A secret that is missing must not send the service's messages to the log.
            raise BadUsage("SACCTL_POST is empty", "Set it to the service's URL, or unset it.")
        if options.park_on_status:
            raise BadUsage("--park-on-status needs --post", "A command has --park-on-exit CODE.")
        return
    from sacctl.worker.destinations.posting import service_at

    require_linux("posting messages")
    service_at(options.post, options.post_header)
    if has_dashes or options.stream or options.warm:
        other = "a COMMAND" if has_dashes else "--stream" if options.stream else "--warm"
        cause = f"--post (or SACCTL_POST) runs no program, so it does not go with {other}"
        raise BadUsage(cause, "Leave one of them out.")
    if options.park_on_exit:
        raise BadUsage("--park-on-exit is for a command", "--post has --park-on-status CODE.")


def _identity(name: str | None, host_name: str | None) -> Identity:
    host = host_name or socket.gethostname()
    name = f"{host.partition('.')[0]}-{os.getpid()}" if name is None else name
    for flag, value, longest in ("--name", name, LONGEST_NAME), ("--host-name", host, LONGEST_HOST):
        if not 0 < len(value.encode()) <= longest or "\n" in value or "\r" in value:
            raise BadUsage(f"{flag} has to be one line of 1 to {longest} bytes", "Choose another.")
    return Identity(
        name, host.replace("@", "-").replace(":", "-"), os.getpid(), secrets.token_hex(4)
    )


def _output(options: Options) -> "Output":
    from sacctl.host.output import Output, open_log, sink_of

    log = options.log
    if log or not sys.stdout.isatty():  # Only Linux shows that a record has arrived.
        require_linux("writing records to a file or a pipe")
    to_stdout = not options.has_handler or log == "-"
    sinks = [open_log(log)] if log and log != "-" else []
    is_the_log = bool(sinks) and os.path.sameopenfile(sinks[0].descriptor, 1)
    if to_stdout and not is_the_log:
        sinks.append(sink_of("stdout", 1, _for_people))
    return Output(sinks)


def _for_people(record: Record) -> bytes:
    clock = time.strftime("%H:%M:%S", time.localtime(record.started))
    body = record.body if record.body is not None else f"base64:{record.body_base64}"
    body = "(parked)" if record.outcome == "parked" else body
    again = "  (redelivered)" if record.redelivered else ""
    return f"{clock}  {printable(body.rstrip())}{again}\n".encode()
