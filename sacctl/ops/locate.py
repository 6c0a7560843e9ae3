"""What a name stands for, and the settings of its queues."""

from sacctl.broker.link import Link
from sacctl.broker.probe import probe_queue
from sacctl.core.endpoints import Broker
from sacctl.core.errors import BrokerError, Forbidden, Missing
from sacctl.core.queues import MOST_PARTITIONS, Queue, Target, missing_error, target_of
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


async def find_target(link: Link, name: str) -> Target:
    if await exists(link, name):
        return target_of(name, None)
    if partitions := await count_partitions(link, name):
        return target_of(name, partitions)
    raise missing_error(name, link.vhost)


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
