"""The mark that keeps workers off a queue whose messages are close to its delivery limit.

It is an exchange with no bindings, since that outlasts workers and nodes, and no policy expires it.
"""

from contextlib import suppress

from sacctl.broker.link import Link
from sacctl.core.endpoints import Broker
from sacctl.core.errors import Conflict, Forbidden, Missing
from sacctl.core.protocol import limit_mark_name
from sacctl.core.text import Say
from sacctl.core.working.events import LimitMark
from sacctl.ops.locate import by_api, has_exchange

_QUEUE, _LIMIT, _LEFT = "x-sacctl-queue", "x-sacctl-delivery-limit", "x-sacctl-returns-left"


async def read_mark(broker: Broker, link: Link, queue: str) -> LimitMark | None:
    """None if there is no mark, or the user may not look: a reserve of returns covers that."""
    name = limit_mark_name(queue)
    try:
        if not await has_exchange(link, name):
            return None
    except Forbidden:
        return None
    found = await by_api(broker, link, lambda api: api.exchange(broker.vhost, name))
    numbers = (found.arguments.get(key) if found else None for key in (_LIMIT, _LEFT))
    return LimitMark(*(each if type(each) is int else None for each in numbers))


async def set_mark(link: Link, queue: str, mark: LimitMark) -> None:
    with suppress(Conflict):
        async with link.borrowed() as channel:
            arguments = {_QUEUE: queue, _LIMIT: mark.limit, _LEFT: mark.returns_left}
            name = limit_mark_name(queue)
            await channel.declare_exchange(name, "fanout", arguments, durable=True, internal=True)


async def remove_mark(link: Link, queue: str) -> None:
    """If this user may not remove the mark, that is left to the workers."""
    with suppress(Missing, Forbidden):
        async with link.borrowed() as channel:
            await channel.delete_exchange(limit_mark_name(queue))


async def allow_one_more_try(broker: Broker, link: Link, queue: str, say: Say) -> None:
    """Let workers onto a marked queue again, unless their next exit would drop a message."""
    if (mark := await read_mark(broker, link, queue)) is None:
        return
    if mark.returns_left is not None and mark.returns_left > 0:
        say(f"letting the workers of '{queue}' try again, though its delivery limit is near")
        await remove_mark(link, queue)
    else:
        say(
            f"warning: workers keep off '{queue}', as one more return would drop a message. When "
            f"they can surely handle or park it, delete the exchange '{limit_mark_name(queue)}'."
        )
