"""What a name stands for, and the settings of its queues."""

from contextlib import suppress

from sacctl.broker.link import Link
from sacctl.broker.probe import probe_queue
from sacctl.core.endpoints import Broker
from sacctl.core.errors import BrokerError, Forbidden, Missing, WrongKind
from sacctl.core.queues import MOST_PARTITIONS, PARTITIONS, Queue, Target, missing_error, target_of
from sacctl.core.snapshot import Statistics
from sacctl.host.loop import in_thread

API_PATIENCE = 2.0
"""Where AMQP can do the job too, a silent API is not waited for long."""


async def exists(link: Link, queue: str) -> bool:
    try:
        await link.counts(queue)
    except Missing:
        return False
    return True


async def count_partitions(link: Link, name: str) -> int:
    """How many partitions the group has, or 0 if there is no such group."""
    if len(name.encode()) > 250:
        return 0
    try:
        async with link.borrowed() as channel:
            await channel.declare_exchange(name, "direct", passive=True)
    except (Missing, Forbidden):
        return 0
    count = 0
    async with link.borrowed() as channel:
        try:
            while count < MOST_PARTITIONS:
                await channel.counts(f"{name}.{count}")
                count += 1
        except Missing:
            pass
    return count


async def declared_partitions(broker: Broker, link: Link, name: str, found: int) -> int:
    """How many the group was made with, as far as that can be read."""
    (first,) = await settings_of(broker, link, (f"{name}.0",))
    return int(first.arguments.get(PARTITIONS, found)) if first else found


async def find_target(broker: Broker, link: Link, name: str) -> Target:
    # 4.3 hides a queue from a user with no permission on it, who may still publish to it.
    with suppress(Forbidden):
        if not await exists(link, name):
            return await _find_group(broker, link, name)
    return target_of(name, None)


async def _find_group(broker: Broker, link: Link, name: str) -> Target:
    found = await count_partitions(link, name)
    if not found:
        raise missing_error(name, link.vhost)
    if await declared_partitions(broker, link, name, found) > found:
        raise WrongKind(
            f"the partition '{name}.{found}' is missing, so keys would move to other queues",
            "`sacctl status` shows how to restore it.",
        )
    return target_of(name, found)


async def statistics_of(broker: Broker, link: Link, names: tuple[str, ...]) -> list[Statistics]:
    """The API's word on these queues. Empty if it is down, refuses, or is another broker's."""

    def fetch() -> list[Statistics]:
        from sacctl.broker.management import Management

        management = Management(broker, API_PATIENCE)
        if management.overview().cluster != link.cluster:
            return []
        found = [management.queue(broker.vhost, name) for name in names]
        return [statistics for statistics in found if statistics] if all(found) else []

    try:
        return await in_thread(fetch)
    except BrokerError:
        return []


async def settings_of(broker: Broker, link: Link, names: tuple[str, ...]) -> list[Queue | None]:
    """By the API or, failing that, over AMQP. None where neither can tell."""
    if statistics := await statistics_of(broker, link, names):
        return [each.queue for each in statistics]
    return [await probe_queue(link, name) for name in names]
