"""The marker that keeps workers off a queue whose messages are close to its delivery limit."""

from contextlib import suppress

from sacctl.base.errors import Conflict, Forbidden
from sacctl.base.text import Say
from sacctl.base.unknown import Unknown
from sacctl.broker.gateway import Gateway
from sacctl.broker.link import Link
from sacctl.broker.markers import arguments_of, has_marker, remove_marker, set_marker
from sacctl.rabbit.markers import Marker
from sacctl.worker.logic.events import LimitMark

_LIMIT, _LEFT = "x-sacctl-delivery-limit", "x-sacctl-returns-left"


async def read_mark(gateway: Gateway, queue: str) -> LimitMark | None:
    """None if there is no mark, or it cannot be seen: a reserve of returns covers that."""
    if await has_marker(gateway, Marker.NEAR_LIMIT, queue) is not True:
        return None
    notes = await arguments_of(gateway, Marker.NEAR_LIMIT, queue)
    numbers = (None if isinstance(notes, Unknown) else notes.get(key) for key in (_LIMIT, _LEFT))
    return LimitMark(*(each if type(each) is int else None for each in numbers))


async def set_mark(link: Link, queue: str, mark: LimitMark) -> None:
    with suppress(Conflict):
        notes = {_LIMIT: mark.limit, _LEFT: mark.returns_left}
        await set_marker(link, Marker.NEAR_LIMIT, queue, notes)


async def remove_mark(link: Link, queue: str) -> None:
    """If this user may not remove the mark, that is left to the workers."""
    with suppress(Forbidden):
        await remove_marker(link, Marker.NEAR_LIMIT, queue)


async def allow_one_more_try(gateway: Gateway, queue: str, say: Say) -> None:
    """Let workers onto a marked queue again, unless their next exit would drop a message."""
    if (mark := await read_mark(gateway, queue)) is None:
        return
    if mark.returns_left is not None and mark.returns_left > 0:
        say(f"letting the workers of '{queue}' try again, though its delivery limit is near")
        await remove_mark(gateway.link, queue)
    else:
        name = Marker.NEAR_LIMIT.name_for(queue)
        say(
            f"warning: workers keep off '{queue}', as one more return would drop a message. When "
            f"they can surely handle or park it, delete the exchange '{name}'."
        )
