"""Arguments and options that several verbs share, and what TAB offers for them."""

import os
from collections.abc import Callable, Coroutine, Iterable
from inspect import signature
from typing import TYPE_CHECKING, Any, TypeVar

import typer

from sacctl.base.errors import BadUsage
from sacctl.base.options import argument, option
from sacctl.cli.connection import PATIENCE, broker_from, offer
from sacctl.cli.parsing import with_group
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.queues import DEFAULT_QUEUE, Selection, check_name

if TYPE_CHECKING:
    from sacctl.broker.management import Management

T = TypeVar("T")


def complete_queues(ctx: typer.Context, incomplete: str) -> list[str]:
    def names() -> Iterable[str]:
        broker = _broker(ctx)
        listed = _ask(broker, lambda api: api.queues(broker.vhost, with_statistics=False))
        return {topic for each in listed if each.queue.is_sac for topic in each.queue.topics}

    return offer(names)


def complete_workers(ctx: typer.Context, incomplete: str) -> list[str]:
    def names() -> Iterable[str]:
        broker = _broker(ctx)
        # While an option lacks its value, the parser leaves the queue among the loose arguments.
        queue = next(iter(ctx.args), None) or ctx.params.get("queue") or DEFAULT_QUEUE
        askable = _ask(broker, lambda api: api.askable_workers(broker.vhost))
        workers = askable.get(queue) or askable.get(queue.rpartition(".")[0], [])
        return {worker.name for worker in workers}

    return offer(names)


def _ask(broker: Broker, question: "Callable[[Management], Coroutine[Any, Any, T]]") -> T:
    import asyncio

    from sacctl.broker.gateway import Gateway

    return asyncio.run(question(Gateway(broker).management(PATIENCE)))


def _broker(ctx: typer.Context) -> Broker:
    return broker_from(**{name: ctx.params.get(name) for name in signature(broker_from).parameters})  # type: ignore[arg-type]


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
