"""What a name stands for: a queue, or a group.

A group is an exchange NAME with the queues NAME.0 and up. Each has their count as an argument.
"""

from contextlib import suppress

from sacctl.base.errors import Forbidden, Unknown, WrongKind
from sacctl.broker.gateway import Gateway
from sacctl.rabbit.queues import MOST_PARTITIONS, Target, missing_error, stream_error, target_of

_RESTORING = "`sacctl status` shows how to restore the group."


async def count_partitions(gateway: Gateway, name: str, may_use_api: bool = True) -> int:
    """How many partitions the group was made with, or 0 if there is no such group."""
    try:
        if len(name.encode()) > 250 or not await gateway.has_exchange(name):
            return 0
    except Forbidden:
        return 0
    if may_use_api:
        declared = await gateway.ask(lambda api: api.partitions(gateway.vhost, name))
        if not isinstance(declared, Unknown):
            return declared
    return await _count_by_name(gateway, name)


async def _count_by_name(gateway: Gateway, name: str) -> int:
    """AMQP cannot list queues, so try each name. To detect a gap, go on to twice the count."""
    found = 0
    with suppress(Forbidden):  # Queues that this user may not see are not counted.
        while found < MOST_PARTITIONS and await gateway.exists(f"{name}.{found}"):
            found += 1
        for later in range(found + 1, min(2 * found + 2, MOST_PARTITIONS)):
            if await gateway.exists(f"{name}.{later}"):
                raise WrongKind(f"the partition '{name}.{found}' is missing", _RESTORING)
    return found


async def find_target(gateway: Gateway, name: str) -> Target:
    try:
        is_queue = await gateway.exists(name)
    except Forbidden:
        is_queue = True  # 4.3 hides a queue from a user who may do no more than publish to it.
    if is_queue:
        return target_of(name, None)
    target, vhost = target_of(name, await count_partitions(gateway, name)), gateway.vhost
    if not target.queues:
        streams = await gateway.ask(lambda api: api.super_stream(vhost, name))
        if not isinstance(streams, Unknown) and streams:
            raise stream_error(name, "super stream")
        listed = await gateway.ask(lambda api: api.queues(vhost, False))
        others = [] if isinstance(listed, Unknown) else listed
        raise missing_error(name, vhost, {topic for each in others for topic in each.queue.topics})
    for queue in target.queues:
        if not await gateway.exists(queue):
            raise WrongKind(f"the partition '{queue}' is missing", _RESTORING)
    return target


async def check_bindings(gateway: Gateway, group: Target) -> Unknown | None:
    """The exchange hashes over whatever is bound to it. Only the API can say what that is."""
    bound = await gateway.ask(lambda api: api.bound_to(gateway.vhost, group.name))
    if isinstance(bound, Unknown):
        return bound
    if sorted(bound) != sorted(group.queues):
        cause = f"'{group.name}' is not bound to exactly its partitions, so keys would move"
        raise WrongKind(cause, _RESTORING)
    return None
