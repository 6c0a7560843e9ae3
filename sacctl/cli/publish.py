import math
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

import typer

from sacctl.base.durations import format_duration
from sacctl.base.errors import BadUsage, SacctlError
from sacctl.base.options import option
from sacctl.base.text import as_ranges, counted
from sacctl.cli.connection import with_broker
from sacctl.cli.options import JSON, QUEUE, YES, at_most_one, queue_name
from sacctl.cli.terminal import can_ask, confirm, progress, run, say, show, show_json
from sacctl.host.textfiles import stdin_may_bring_input
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.messages import LARGEST_BODY, new_run, numbered

if TYPE_CHECKING:
    from sacctl.messages.publish import PublishResult


@with_broker
def publish(
    broker: Broker,
    queue: str | None = QUEUE,
    count: int | None = option(
        None, "Send this many test messages.  [default: 100]", min=1, max=2**31 - 1
    ),
    rate: float | None = option(
        None, "Send at most this many messages a second.", min=0.001, metavar="PER_SECOND"
    ),
    size: int = option(
        0, "Pad the test messages to this size.", min=0, max=LARGEST_BODY, metavar="BYTES"
    ),
    keys: int | None = option(None, "Spread the test messages over this many keys.", min=1),
    lines: str | None = option(
        None, "Send each line of this file as a message. - is stdin.", metavar="FILE|-"
    ),
    key: str | None = option(
        None, "With --lines to a group, use this JSON field as the routing key.", metavar="FIELD"
    ),
    timeout: float = option(
        8, "Give up if the broker confirms nothing for this long.", seconds=True, positive=True
    ),
    yes: bool = YES,
    as_json: bool = JSON,
) -> None:
    """Send test messages or lines, in order and confirmed.

    \b
    Examples:
      sacctl publish orders --count 1000 --rate 200
      sacctl publish orders --lines orders.jsonl
      sacctl publish accounts --keys 50 --count 10000
    """
    from sacctl.messages import publish as operation

    for flag, value in ("count", count), ("size", size), ("keys", keys):
        at_most_one(lines=lines is not None, **{flag: value})
    if key and lines is None:
        raise BadUsage("--key needs --lines", "For test messages with keys, use --keys N.")
    if rate is not None and not math.isfinite(rate):
        raise BadUsage("--rate has to be a number", "Leave it out for full speed.")
    if lines is None and count is None and stdin_may_bring_input():
        raise BadUsage(
            "stdin is a pipe, a socket or a file, and neither --lines nor --count is given",
            "To send its lines, add: --lines -",
            "To send test messages instead, add: --count 100",
        )
    name, run_id, total = queue_name(queue), new_run(), None
    if lines is None:
        total = count or 100
        batches = operation.batched(numbered(run_id, total, keys, size), size)
    else:
        batches = operation.from_lines(lines, key)
    if lines is None and not yes and can_ask() and (use := run(operation.use_of(broker, name))):
        run(confirm(f"'{name}' {use}. Send {counted(total or 0, 'test message')} to it?"))
    publisher = operation.Publisher(broker, name, run_id, timeout, say)
    unit = "message" if lines is None else "line"
    try:
        with progress("confirmed") as show_done:
            on_progress = partial(show_done, total=total)
            run(publisher.publish(batches, rate, on_progress, keyed_by_user=bool(key)))
    except SacctlError as error:
        if publisher.began:
            error.advice = (*_account(publisher.tally, unit), *error.advice)
        raise
    except typer.Exit:
        say(*_account(publisher.tally, unit))
        raise
    finally:
        if as_json and publisher.began:
            show_json({"queue": name, "run": run_id, "total": total} | asdict(publisher.tally))
    tally = publisher.tally
    if tally.resent:
        say(f"sent again after a failover, so perhaps twice in a row: {as_ranges(tally.resent)}")
    if not as_json:
        sent = counted(tally.confirmed, "message")
        show(f"Published {sent} to '{name}' in {format_duration(tally.seconds)}, all confirmed.")


def _account(tally: "PublishResult", unit: str) -> Iterator[str]:
    if tally.confirmed:
        yield f"Confirmed in order: up to {unit} {tally.confirmed_through}."
    else:
        yield "Confirmed in order: nothing."
    for label, positions in (
        ("Not taken", tally.refused),
        ("Confirmed past that gap", tally.confirmed_past_gap),
        ("Sent but not confirmed, so perhaps queued", tally.in_doubt),
    ):
        if positions:
            yield f"{label}: {as_ranges(positions)}."
