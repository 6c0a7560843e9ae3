"""Arguments and options that several verbs share, and what TAB offers for them."""

import os
from collections.abc import Iterable

import typer

from sacctl.base.errors import BadUsage
from sacctl.base.options import argument, option
from sacctl.cli.connection import ask_api, broker_of, offer
from sacctl.cli.parsing import with_group
from sacctl.rabbit.queues import DEFAULT_QUEUE, Selection, check_name


def complete_queues(ctx: typer.Context, incomplete: str) -> list[str]:
    def names() -> Iterable[str]:
        broker = broker_of(ctx)
        listed = ask_api(broker, lambda api: api.queues(broker.vhost, with_statistics=False))
        queues = (each.queue for each in listed if not each.queue.holds_for)
        return {topic for q in queues if not q.name.startswith("sacctl.") for topic in q.topics}

    return offer(names)


def complete_workers(ctx: typer.Context, incomplete: str) -> list[str]:
    def names() -> Iterable[str]:
        broker = broker_of(ctx)
        # While an option lacks its value, the parser leaves the queue among the loose arguments.
        queue = next(iter([*ctx.args, *(ctx.params.get("queues") or ())]), None)
        queue = queue or ctx.params.get("queue") or DEFAULT_QUEUE
        askable = ask_api(broker, lambda api: api.askable_workers(broker.vhost))
        workers = askable.get(queue) or askable.get(queue.rpartition(".")[0], [])
        return {worker.name for worker in workers}

    return offer(names)


QUEUE: str | None = argument(
    None,
    "QUEUE",
    "A queue, or a partitioned group.",
    envvar="SACCTL_QUEUE",
    autocompletion=complete_queues,
)
QUEUES: tuple[str, ...] = argument(
    (),
    "QUEUE",
    "Queues, or partitioned groups.  [env var: SACCTL_QUEUE]",
    autocompletion=complete_queues,
)
DRY_RUN = option(False, "Show the plan, and change nothing.")
YES = option(False, "Do not ask for confirmation.", flag="--yes -y")
JSON = option(False, "Print the result as JSON.", flag="--json")


def queue_name(queue: str | None) -> str:
    return DEFAULT_QUEUE if queue is None else check_name(queue)


def selection_of(
    queues: tuple[str, ...] = QUEUES,
    match: tuple[str, ...] = option(
        (),
        "Select the SAC queues and groups whose names match. Repeat it for several.",
        metavar="GLOB",
    ),
    all_vhosts: bool = option(False, "With no QUEUE, look in every vhost."),
) -> Selection:
    # Not through typer, which would split the variable at a name's spaces.
    names = queues or (() if match else filter(None, [os.environ.get("SACCTL_QUEUE")]))
    return Selection(tuple(dict.fromkeys(map(check_name, names))), match, all_vhosts)


with_selection = with_group("selection", selection_of)


def at_most_one(**flags: object) -> None:
    given = [f"--{name.replace('_', '-')}" for name, value in flags.items() if value]
    if len(given) > 1:
        raise BadUsage(f"{given[0]} and {given[1]} do not go together", "Give one of them.")
