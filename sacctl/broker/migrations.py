"""Reading and writing the markers and bindings that record migrations: see `rabbit.migration`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from sacctl.base.errors import AnswerIsNo, SacctlError
from sacctl.broker.gateway import Gateway
from sacctl.broker.link import Channel
from sacctl.broker.locks import RELEASE_PATIENCE, acquire, lock_for_migration
from sacctl.broker.management import Management
from sacctl.broker.markers import remove_marker
from sacctl.rabbit.markers import Marker
from sacctl.rabbit.migration import (
    MARK,
    MIGRATED,
    REGISTRY,
    REGISTRY_LOCK,
    RETIRED,
    Retirement,
    Unfinished,
    helper_name,
)
from sacctl.rabbit.queues import Target
from sacctl.rabbit.routing import NOT_FEDERATED, End, Route


class Records(Struct, frozen=True):
    unfinished: list[Unfinished]
    retirements: list[Retirement]
    """Finished migrations, unless NEW has been deleted: OLD may then be in use again."""
    outdated: list[tuple[Route, End]]
    """The bindings that are still in 0.3.0's form, which breaks an export of definitions."""


async def read_records(api: Management, vhost: str) -> Records:
    lists = (api.bindings(vhost, source) for source in (REGISTRY, MIGRATED, RETIRED))
    entries, migrated, retired = await asyncio.gather(*lists)
    flags: dict[tuple[str, str], set[str]] = {}
    for route, _ in entries:
        ends = route.key, str(route.arguments.get("to"))
        flags.setdefault(ends, set()).update(route.arguments.keys() - {"to"})
    unfinished = []
    for (old, new), set_flags in flags.items():
        if await _is_closed(api, vhost, new):
            lock = await api.own_counts(vhost, helper_name(old, "lock"))
            unfinished.append(Unfinished(old, new, lock is not None, frozenset(set_flags)))
    retirements = [
        each
        for each in dict.fromkeys(_retirement(*binding) for binding in migrated + retired)
        if await api.own_counts(vhost, each.new) or await api.has_exchange(vhost, each.new)
    ]
    to_markers = [(route, end) for route, end in entries if end.name != REGISTRY]
    # Federation binds its own exchanges to the registry. Leave those bindings alone.
    outdated = [each for each in to_markers if "x-bound-from" not in each[0].arguments] + retired
    return Records(unfinished, retirements, outdated)


async def _is_closed(api: Management, vhost: str, name: str) -> bool:
    return bool(await read_note(api, vhost, name) or await read_note(api, vhost, f"{name}.0"))


async def read_note(api: Management, vhost: str, queue: str) -> str | None:
    """The note in the queue's CLOSED marker. None unless a migration has closed the queue."""
    found = await api.exchange(vhost, Marker.CLOSED.name_for(queue))
    return found.arguments.get(MARK) if found else None


def _retirement(route: Route, end: End) -> Retirement:
    noted = {key: value for key, value in route.arguments.items() if type(value) is int}
    counters = noted.get("published", 0), noted.get("finished", 0)
    return Retirement(end.name, route.key, noted.get("partitions"), *counters)


async def convert(gateway: Gateway, api: Management, outdated: list[tuple[Route, End]]) -> None:
    """Rewrite 0.3.0's bindings in the current form. Any that fail are left for a later run."""
    for route, end in outdated:
        with suppress(SacctlError):
            if route.source == RETIRED:
                await retire(gateway, _retirement(route, end))
            else:
                async with _registry(gateway, RELEASE_PATIENCE) as channel:
                    await _enter(channel, route.key, route.arguments)
            await api.unbind(gateway.vhost, end, route)


async def close(gateway: Gateway, old: str, new: Target, note: str) -> None:
    """Close NEW to workers, and enter the migration in the registry.

    The first queue's marker is set first and removed last, so it alone shows a migration.
    """
    async with gateway.channel() as channel:
        for name in map(Marker.CLOSED.name_for, new.queues):
            await channel.declare_exchange(
                name, "fanout", {MARK: note}, durable=True, internal=True
            )
    await flag(gateway, old, new)


async def flag(gateway: Gateway, old: str, new: Target, *flags: str) -> None:
    async with _registry(gateway) as channel:
        await _enter(channel, old, {"to": new.name} | dict.fromkeys(flags, True))


async def open_up(gateway: Gateway, new: Target) -> None:
    async with _registry(gateway):  # Deleting a marker of 0.3.0 deletes its registry entries too.
        for queue in reversed(new.queues):
            await remove_marker(gateway.link, Marker.CLOSED, queue)
    with suppress(SacctlError):  # Leftover entries are ignored once their marker is gone.
        await clear_entries(gateway, new.name)


async def tidy(gateway: Gateway, old: str, new: str) -> None:
    """Remove the entries of a run that was killed just after it had removed its markers."""
    with suppress(SacctlError):
        api = await gateway.api()
        if await api.bindings(gateway.vhost, REGISTRY):
            await lock_for_migration(gateway, [old, new])
            if not await _is_closed(api, gateway.vhost, new):
                await clear_entries(gateway, new)


async def clear_entries(gateway: Gateway, new: str) -> None:
    api = await gateway.api()
    for route, end in await api.bindings(gateway.vhost, REGISTRY):
        if route.arguments.get("to") == new:
            async with _registry(gateway):
                await api.unbind(gateway.vhost, end, route)


async def retire(gateway: Gateway, retirement: Retirement) -> None:
    noted = {"published": retirement.published, "finished": retirement.finished}
    noted |= {"partitions": retirement.partitions} if retirement.partitions else {}
    async with gateway.channel() as channel:
        await channel.declare_exchange(MIGRATED, "direct", durable=True)
        bind = channel.bind_exchange if retirement.partitions else channel.bind
        await bind(retirement.old, MIGRATED, retirement.new, noted | NOT_FEDERATED)


async def record_done(gateway: Gateway, done: Retirement) -> None:
    """Queues that were once migrated to OLD now count as NEW's predecessors too."""
    api, vhost = await gateway.api(), gateway.vhost
    earlier = [each for source in (MIGRATED, RETIRED) for each in await api.bindings(vhost, source)]
    wanted = [done] + [
        replace(_retirement(route, end), new=done.new)
        for route, end in earlier
        if route.key == done.old and end.name != done.new
    ]
    for each in wanted:
        await retire(gateway, each)
    superseded = {done.new, *(each.old for each in wanted)}
    for route, end in earlier:
        if end.name in superseded and _retirement(route, end) not in wanted:
            await api.unbind(vhost, end, route)


async def _enter(channel: Channel, old: str, arguments: dict[str, object]) -> None:
    await channel.declare_exchange(REGISTRY, "direct", durable=True, auto_delete=True)
    await channel.bind_exchange(REGISTRY, REGISTRY, old, arguments)


@asynccontextmanager
async def _registry(gateway: Gateway, patience: float = inf) -> AsyncIterator[Channel]:
    """Lock the registry, since it auto-deletes when empty: see `breaks_on_late_bindings`."""
    if not await acquire(gateway, REGISTRY_LOCK, patience):
        raise AnswerIsNo("another `sacctl migrate` is at work")
    try:
        async with gateway.channel() as channel:
            yield channel
    finally:
        with suppress(SacctlError):  # If this fails, the lock ends with the connection.
            async with gateway.channel() as channel:
                await channel.delete_queue(REGISTRY_LOCK)
