"""The marks that keep a migration's new queues closed, and the locks that keep a second run out."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from time import monotonic

from sacctl.broker.link import Link
from sacctl.core.behaviour import passive_declare_needs_configure
from sacctl.core.endpoints import Broker
from sacctl.core.errors import AnswerIsNo, CannotTell, Forbidden, Missing, Refused
from sacctl.core.migration import MARK, REGISTRY, helper_name
from sacctl.core.queues import TYPE, Target
from sacctl.ops.locate import by_api, has_exchange

RELEASE_PATIENCE = 2.0
"""For the broker to notice that an earlier run was killed."""


async def lock(link: Link, names: Iterable[str]) -> None:
    """An exclusive queue lasts as long as the connection that every step is taken on."""
    deadline = monotonic() + RELEASE_PATIENCE
    for name in sorted(names):
        while not await _try_lock(link, name):
            if monotonic() > deadline:
                cause = f"another `sacctl migrate` is at work on '{name}'"
                raise AnswerIsNo(cause, "Nothing was changed. Let it finish, or stop it first.")
            await asyncio.sleep(0.1)


async def _try_lock(link: Link, name: str) -> bool:
    try:
        async with link.borrowed() as channel:
            await channel.declare_queue(
                helper_name(name, "lock"), {TYPE: "classic"}, exclusive=True
            )
    except Refused as refusal:
        if "locked queue" not in refusal.cause:
            raise
        return False
    return True


async def close(link: Link, old: str, new: Target, note: str) -> None:
    """The first mark comes first and goes last, so it alone says that there is a migration."""
    async with link.borrowed() as channel:
        for queue in new.queues:
            await channel.declare_exchange(
                queue, "fanout", {MARK: note}, durable=True, internal=True
            )
        async with _registry_to_ourselves(link):
            await channel.declare_exchange(REGISTRY, "direct", durable=True, auto_delete=True)
            await channel.bind_exchange(new.queues[0], REGISTRY, old, {"to": new.name})


async def open_up(link: Link, new: Target) -> None:
    async with _registry_to_ourselves(link), link.borrowed() as channel:
        for queue in reversed(new.queues):
            with suppress(Missing):
                await channel.delete_exchange(queue)


@asynccontextmanager
async def _registry_to_ourselves(link: Link) -> AsyncIterator[None]:
    """It goes with its last migration, which no binding may race: `breaks_on_late_bindings`."""
    while not await _try_lock(link, REGISTRY):
        await asyncio.sleep(0.1)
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
        return False  # Then it may not read the queue either.


async def is_closed(broker: Broker, link: Link, queue: str) -> bool:
    """For a worker."""
    if not await may_be_closed(link, queue):
        return False
    found = await by_api(broker, link, lambda api: [api.exchange(broker.vhost, queue)])
    if found is None:
        raise CannotTell(
            f"an exchange has the name of '{queue}', so a migration may have closed that queue",
            "Only the management API can tell. If there is none, give --assume-sac.",
        )
    return found[0] is not None and MARK in found[0].arguments
