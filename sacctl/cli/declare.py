import json
from typing import Any, Literal

from sacctl.base.errors import BadUsage
from sacctl.base.options import option
from sacctl.cli.connection import with_broker
from sacctl.cli.options import JSON, QUEUE, queue_name
from sacctl.cli.terminal import run, say, show, show_json
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.queues import MOST_PARTITIONS

ARGUMENTS: tuple[str, ...] = option(
    (), "Give the new queue this argument. Repeat it for several.", metavar="KEY=VALUE"
)
PARTITIONS: int | None = option(
    None, "Make a partitioned group of this many queues.", min=1, max=MOST_PARTITIONS
)


@with_broker
def declare(
    broker: Broker,
    queue: str | None = QUEUE,
    type: Literal["classic", "quorum"] | None = option(
        None, "The queue's type.  [default: the vhost's]"
    ),
    arg: tuple[str, ...] = ARGUMENTS,
    bind: tuple[str, ...] = option(
        (),
        "Bind the queue to an existing exchange. Repeat it for several.",
        metavar="EXCHANGE[:KEY]",
    ),
    partitions: int | None = PARTITIONS,
    key: Literal["routing-key"] | None = option(
        None, "With --partitions and --bind, confirm that each routing key names one entity."
    ),
    dry_run: bool = option(False, "Show what would change, and change nothing."),
    as_json: bool = JSON,
) -> None:
    """Make a durable single-active-consumer queue. It is safe to run again.

    \b
    Examples:
      sacctl declare orders
      sacctl declare orders --type quorum --bind shop:order.*
      sacctl declare accounts --partitions 8
    """
    from sacctl.lifecycle import declare as operation

    if key and not partitions:
        raise BadUsage("--key is only for a partitioned group", "Give --partitions too.")
    if partitions and bind and not key:
        raise BadUsage(
            "a group keeps order only for each routing key, "
            "and with --bind your publishers choose those keys",
            "With keys like order.paid, one order's events would be spread out, and reordered.",
            "If each key names one entity, like order.17, and nothing else: add --key routing-key.",
        )
    arguments = parse_arguments(arg)
    wanted = operation.Declaration(
        queue_name(queue), type, arguments, list(bind), partitions, dry_run=dry_run
    )
    result = run(operation.declare(broker, wanted))
    target = result.target
    for finding in result.findings:
        say(f"warning: {finding.message}")
        if not result.created:
            say(f"  fix: {finding.fix}")
    if as_json:
        about = {"name": target.name, "queues": target.queues, "type": result.type}
        bound = [{"exchange": exchange, "key": key} for exchange, key in result.bindings]
        done = {"created": result.created, "arguments": result.arguments, "bindings": bound}
        show_json(about | done | ({"dry_run": True} if dry_run else {}))
        return
    state = "Declared" if result.created else "Found" if result.bindings else "Already there:"
    state = "Would declare" if dry_run and result.created else state
    bind_state = "Would bind" if dry_run else "Bound"
    kind = result.type or "vhost's default type of"
    if target.is_group:
        span = f"{target.queues[0]} to {target.queues[-1]}"
        show(f"{state} the group '{target.name}', with the {kind} queues {span}.")
        show(f"Publish to the exchange '{target.name}', with the entity's key as the routing key.")
    else:
        show(f"{state} the {kind} queue '{target.name}'.")
    for exchange, routing_key in result.bindings:
        show(f"{bind_state} it to the exchange '{exchange}', with the key '{routing_key}'.")
    show("An application that declares it too must make it durable, with these arguments:")
    show(f"  {json.dumps(result.arguments, ensure_ascii=False)}")


def parse_arguments(pairs: tuple[str, ...]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for key, value in map(_parse_argument, pairs):
        if repr(arguments.setdefault(key, value)) != repr(value):  # To Python, 1 equals true.
            raise BadUsage(f"--arg {key} is given twice, with different values", "Give it once.")
    return arguments


def _parse_argument(pair: str) -> tuple[str, Any]:
    key, equals, value = pair.partition("=")
    if not key or not equals or len(key.encode()) > 255:
        raise BadUsage(f"--arg '{pair}' is not KEY=VALUE", "Write it like x-max-length=1000.")
    if key in ("x-dead-letter-exchange", "x-dead-letter-routing-key"):
        return key, value
    if value.lower() in ("true", "false"):
        return key, value.lower() == "true"
    digits = value.removeprefix("-")
    return key, int(value) if digits.isascii() and digits.isdigit() and len(digits) < 19 else value
