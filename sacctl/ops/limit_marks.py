"""The mark that keeps workers off a queue whose messages are close to its delivery limit.

It is an exchange with no bindings, since that outlasts workers and nodes, and no policy expires it.
"""

from contextlib import suppress

from sacctl.broker.link import Link
from sacctl.core.endpoints import Broker
from sacctl.core.errors import Conflict, Forbidden, Missing
from sacctl.core.protocol import limit_mark_name
from sacctl.core.working.events import LimitMark
from sacctl.ops.locate import by_api, has_exchange

_QUEUE, _LIMIT = "x-sacctl-queue", "x-sacctl-delivery-limit"


async def read_mark(broker: Broker, link: Link, queue: str) -> LimitMark | None:
    """None also for a user who may not look, for whom the reserve of returns is kept."""
    name = limit_mark_name(queue)
    try:
        if not await has_exchange(link, name):
            return None
    except Forbidden:
        return None
    found = await by_api(broker, link, lambda api: api.exchange(broker.vhost, name))
    limit = found.arguments.get(_LIMIT) if found else None
    return LimitMark(limit if type(limit) is int else None)


async def set_mark(link: Link, queue: str, limit: int) -> None:
    with suppress(Conflict):
        async with link.borrowed() as channel:
            arguments = {_QUEUE: queue, _LIMIT: limit}
            name = limit_mark_name(queue)
            await channel.declare_exchange(name, "fanout", arguments, durable=True, internal=True)


async def remove_mark(link: Link, queue: str) -> None:
    """A user who may not remove it leaves that to the workers."""
    with suppress(Missing, Forbidden):
        async with link.borrowed() as channel:
            await channel.delete_exchange(limit_mark_name(queue))
