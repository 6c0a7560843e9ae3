"""Arguments and options that several verbs share, and what TAB offers for them."""

import os
from collections.abc import Callable, Coroutine, Iterable
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from sacctl.base.errors import BadUsage
from sacctl.base.options import option
from sacctl.cli.connection import CONNECTION_OPTIONS, PATIENCE, broker_from, offer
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
    return broker_from(**{name: ctx.params.get(name) for name in CONNECTION_OPTIONS})  # type: ignore[arg-type]


QueueArgument = Annotated[
    str | None,
    typer.Argument(
        envvar="SACCTL_QUEUE",
        metavar="QUEUE",
        autocompletion=complete_queues,
        help="A queue, or a partitioned group.",
        show_default=False,
    ),
]
QueueArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="QUEUE",
        autocompletion=complete_queues,
        help="Queues, or partitioned groups.  [env var: SACCTL_QUEUE]",
        show_default=False,
    ),
]
MATCH: tuple[str, ...] = option(
    (), "Select the SAC queues and groups whose names match. Repeat it for several.", metavar="GLOB"
)
IGNORE: tuple[str, ...] = option(
    (), "Leave out the finding with this code. Repeat it for several.", metavar="CODE"
)
MIN_STANDBYS = option(1, "Warn if there are fewer standbys than this.", min=0)
MAX_BACKLOG: int | None = option(None, "Warn if more messages than this are ready.", min=0)
STUCK_AFTER: float = option(
    60, "Call a consumer stuck when it has not acked for this long.", seconds=True, positive=True
)
ALL_VHOSTS = option(False, "With no QUEUE, look in every vhost.")
DRY_RUN = option(False, "Show the plan, and change nothing.")
YES = option(False, "Do not ask for confirmation.", flag="--yes -y")
JSON = option(False, "Print the result as JSON.", flag="--json")


def queue_name(queue: str | None) -> str:
    return DEFAULT_QUEUE if queue is None else check_name(queue)


def selection_of(queues: list[str] | None, match: tuple[str, ...], all_vhosts: bool) -> Selection:
    # Not through typer, which would split the variable at a name's spaces.
    names = queues or ([] if match else list(filter(None, [os.environ.get("SACCTL_QUEUE")])))
    return Selection(tuple(dict.fromkeys(map(check_name, names))), match, all_vhosts)


def at_most_one(**flags: object) -> None:
    given = [f"--{name.replace('_', '-')}" for name, value in flags.items() if value]
    if len(given) > 1:
        raise BadUsage(f"{given[0]} and {given[1]} do not go together", "Give one of them.")
