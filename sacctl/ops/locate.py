"""What a name stands for, and the settings of its queues."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from sacctl.broker.link import Link
from sacctl.broker.redeclare import settings_by_redeclaring
from sacctl.core.endpoints import Broker
from sacctl.core.errors import BrokerError, Forbidden, Missing, WrongKind
from sacctl.core.observing.statistics import Statistics
from sacctl.core.policies import with_policies
from sacctl.core.queues import (
    MOST_PARTITIONS,
    Queue,
    Target,
    missing_error,
    stream_error,
    target_of,
)

if TYPE_CHECKING:
    from sacctl.broker.management import Management

T = TypeVar("T")
_RESTORING = "`sacctl status` shows how to restore the group."
API_PATIENCE = 2.0
"""Where AMQP can do the job too, a silent API is not waited for long."""
ONLY_API_PATIENCE = 15.0


async def exists(link: Link, queue: str) -> bool:
    try:
        await link.counts(queue)
    except Missing:
        return False
    return True


async def has_exchange(link: Link, name: str) -> bool:
    try:
        async with link.asking_about(name) as channel:
            await channel.declare_exchange(name, "direct", passive=True)
    except Missing:
        return False
    return True


async def count_partitions(broker: Broker, link: Link, name: str) -> int:
    """How many partitions the group was made with, or 0 if there is no such group."""
    if not await _may_be_group(link, name):
        return 0
    declared = await by_api(broker, link, lambda api: api.partitions(broker.vhost, name))
    return declared or await count_partitions_by_amqp(link, name)


async def count_partitions_by_amqp(link: Link, name: str) -> int:
    """Count up to the first missing partition, since AMQP cannot list queues."""
    if not await _may_be_group(link, name):
        return 0
    found = 0
    with suppress(Forbidden):  # Then it is no group of this user's.
        while found < MOST_PARTITIONS and await exists(link, f"{name}.{found}"):
            found += 1
    return found


async def _may_be_group(link: Link, name: str) -> bool:
    try:
        return len(name.encode()) <= 250 and await has_exchange(link, name)
    except Forbidden:
        return False


async def find_target(broker: Broker, link: Link, name: str) -> Target:
    try:
        is_queue = await exists(link, name)
    except Forbidden:
        is_queue = True  # 4.3 hides a queue from a user who may do no more than publish to it.
    if is_queue:
        return target_of(name, None)
    target = target_of(name, await count_partitions(broker, link, name))
    if not target.queues:
        if await by_api(broker, link, lambda api: api.super_stream(broker.vhost, name)):
            raise stream_error(name, "super stream")
        listed = await by_api(broker, link, lambda api: api.queues(broker.vhost, False))
        known = {topic for each in listed or [] for topic in each.queue.topics}
        raise missing_error(name, link.vhost, known)
    for queue in target.queues:
        if not await exists(link, queue):
            raise WrongKind(f"the partition '{queue}' is missing", _RESTORING)
    return target


async def require_bindings(broker: Broker, link: Link, group: Target) -> None:
    """The exchange hashes over whatever is bound to it. Only the API can say what that is."""
    bound = await by_api(broker, link, lambda api: api.bindings_from(broker.vhost, group.name))
    if bound is not None and sorted(name for name, _ in bound) != sorted(group.queues):
        cause = f"'{group.name}' is not bound to exactly its partitions, so keys would move"
        raise WrongKind(cause, _RESTORING)


async def statistics_of(
    broker: Broker, link: Link, names: tuple[str, ...], patience: float = API_PATIENCE
) -> list[Statistics]:
    """The API's statistics for all of these queues, or an empty list if it lacks any."""

    async def ask(api: "Management") -> list[Statistics]:
        found = [each for name in names if (each := await api.queue(broker.vhost, name))]
        if len(found) < len(names):
            return []
        try:
            lists = await api.policies(broker.vhost)
        except BrokerError:
            return found
        return [
            replace(each, queue=with_policies(each.queue, link.version, lists, each.policy_names))
            for each in found
        ]

    return await by_api(broker, link, ask, patience) or []


async def settings_of(broker: Broker, link: Link, names: tuple[str, ...]) -> list[Queue | None]:
    """Each queue's settings, from the API or else over AMQP. None where neither can tell."""
    if statistics := await statistics_of(broker, link, names):
        return [each.queue for each in statistics]
    return [await settings_by_redeclaring(link, name) for name in names]


async def by_api(
    broker: Broker,
    link: Link,
    ask: "Callable[[Management], Awaitable[T]]",
    patience: float = API_PATIENCE,
) -> T | None:
    """Run `ask` on the API. None if the API is down, refuses, or is another broker's."""

    async def fetch() -> T | None:
        from sacctl.broker.management import Management

        management = Management(broker, patience + 8 * link.round_trip)
        overview = await management.overview()
        is_ours = await management.serves(overview, link.cluster, link.vhost, link.mark)
        return await ask(management) if is_ours else None

    try:
        return await fetch()
    except BrokerError:
        return None
