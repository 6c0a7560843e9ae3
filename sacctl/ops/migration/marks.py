"""The marks that keep a migration's new queues closed, and the locks that keep a second run out."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from math import inf
from typing import Any

from sacctl.broker.link import Link
from sacctl.core.behaviour import passive_declare_needs_configure
from sacctl.core.endpoints import Broker
from sacctl.core.errors import AnswerIsNo, CannotTell, Forbidden, Missing
from sacctl.core.migration import MARK, REGISTRY, RETIRED, Retirement, helper_name
from sacctl.core.queues import Target
from sacctl.ops.locate import ONLY_API_PATIENCE, by_api, has_exchange
from sacctl.ops.locks import acquire


async def lock(link: Link, names: Iterable[str]) -> None:
    """The locks last as long as `link`, so every step must be taken on that connection."""
    for name in sorted(names):
        if not await acquire(link, helper_name(name, "lock")):
            cause = f"another `sacctl migrate` is at work on '{name}'"
            raise AnswerIsNo(cause, "Nothing was changed. Let it finish, or stop it first.")


async def close(link: Link, old: str, new: Target, note: str) -> None:
    """Mark NEW's queues. The first one's mark is set first and removed last, so it decides
    alone whether there is a migration."""
    async with link.borrowed() as channel:
        for queue in new.queues:
            await channel.declare_exchange(
                queue, "fanout", {MARK: note}, durable=True, internal=True
            )
        async with _registry_to_ourselves(link):
            await channel.declare_exchange(REGISTRY, "direct", durable=True, auto_delete=True)
            await channel.bind_exchange(new.queues[0], REGISTRY, old, {"to": new.name})


async def flag(link: Link, old: str, new: Target, name: str) -> None:
    """Record a flag while NEW is closed. It is removed with NEW's marks."""
    async with link.borrowed() as channel:
        await channel.bind_exchange(new.queues[0], REGISTRY, old, {"to": new.name, name: True})


async def retire(link: Link, retirement: Retirement) -> None:
    noted = {"published": retirement.published, "finished": retirement.finished}
    async with link.borrowed() as channel:
        await channel.declare_exchange(RETIRED, "direct", durable=True, internal=True)
        if retirement.partitions:
            noted["partitions"] = retirement.partitions
        bind = channel.bind_exchange if retirement.partitions else channel.bind
        await bind(retirement.old, RETIRED, retirement.new, noted)


async def open_up(link: Link, new: Target) -> None:
    async with _registry_to_ourselves(link), link.borrowed() as channel:
        for queue in reversed(new.queues):
            with suppress(Missing):
                await channel.delete_exchange(queue)


@asynccontextmanager
async def _registry_to_ourselves(link: Link) -> AsyncIterator[None]:
    """Lock the registry exchange, which is auto-deleted with its last migration.

    No new binding may race that deletion: see `breaks_on_late_bindings`.
    """
    await acquire(link, helper_name(REGISTRY, "lock"), patience=inf)
    yield
    async with link.borrowed() as channel:
        await channel.delete_queue(helper_name(REGISTRY, "lock"))


async def may_be_closed(link: Link, queue: str) -> bool:
    """Whether an exchange has the queue's name, as a mark does. An application's may too."""
    try:
        return await has_exchange(link, queue)
    except Forbidden:
        if passive_declare_needs_configure(link.version):
            raise
        return False  # Then the user may not read the queue either.


async def is_closed(broker: Broker, link: Link, queue: str) -> bool:
    """Whether a migration has closed this queue, so that a worker has to wait."""
    if not await may_be_closed(link, queue):
        return False

    async def read(api: Any) -> list[Any]:
        return [await api.exchange(broker.vhost, queue)]

    found = await by_api(broker, link, read, ONLY_API_PATIENCE)
    if found is None:
        raise CannotTell(
            f"an exchange has the name of '{queue}', so a migration may have closed that queue",
            "Only the management API can tell. If there is none, give --assume-sac.",
        )
    return found[0] is not None and MARK in found[0].arguments
