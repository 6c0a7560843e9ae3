"""Names for TAB. It must never print an error, or keep the shell waiting."""

import os
import re
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import typer

from sacctl.core.endpoints import Broker
from sacctl.core.errors import SacctlError
from sacctl.core.queues import DEFAULT_QUEUE
from sacctl.core.text import printable
from sacctl.host.config import read_profiles, usual_config

PATIENCE = 0.5


def profiles(ctx: typer.Context, incomplete: str) -> list[str]:
    config = ctx.params.get("config")
    return _offer(lambda: read_profiles(Path(config).expanduser() if config else usual_config()))


def queues(ctx: typer.Context, incomplete: str) -> list[str]:
    def names() -> Iterable[str]:
        from sacctl.broker.management import Management

        broker = _broker(ctx)
        listed = Management(broker, PATIENCE).queues(broker.vhost)
        return {topic for each in listed if each.queue.is_sac for topic in each.queue.topics}

    return _offer(names)


def workers(ctx: typer.Context, incomplete: str) -> list[str]:
    def names() -> Iterable[str]:
        from sacctl.broker.management import Management

        broker = _broker(ctx)
        # While an option lacks its value, the parser leaves the queue among the loose arguments.
        queue = next(iter(ctx.args), None) or ctx.params.get("queue") or DEFAULT_QUEUE
        roll = Management(broker, PATIENCE).roll(broker.vhost)
        return {worker.name for worker in roll.get(queue) or roll.get(queue.rpartition(".")[0], [])}

    return _offer(names)


def _broker(ctx: typer.Context) -> Broker:
    from sacctl.cli.options import CONNECTION_OPTIONS, broker_from

    return broker_from(
        **{name: ctx.params[name] for name in CONNECTION_OPTIONS if name in ctx.params}
    )


def _offer(find: Callable[[], Iterable[str]]) -> list[str]:
    found: list[str] = []

    def look() -> None:
        with suppress(SacctlError):
            found.extend(sorted(find()))

    thread = threading.Thread(target=look, daemon=True)
    thread.start()
    thread.join(PATIENCE)
    # zsh's script evaluates what it is given, and bash's inserts it as it is.
    safe = [
        name for name in found if printable(name) == name and not re.search(r"""['"\\$`]""", name)
    ]
    if os.environ.get("_SACCTL_COMPLETE") == "complete_bash":
        return [re.sub(r"([^\w./@+=,%:-])", r"\\\1", name) for name in safe]
    return safe
