"""Setting, finding and removing markers."""

from contextlib import suppress
from typing import Any

from sacctl.base.errors import CannotTell, Conflict, Forbidden, Missing, SacctlError, Unknown
from sacctl.base.text import Say
from sacctl.broker.gateway import LONG_PATIENCE, SHORT_PATIENCE, Gateway
from sacctl.broker.link import Link
from sacctl.host.clock import unix_time
from sacctl.rabbit.behaviour import passive_declare_needs_configure
from sacctl.rabbit.markers import LimitMark, Marker, Pause, note_prefix
from sacctl.rabbit.migration import MARK
from sacctl.rabbit.queues import TYPE
from sacctl.rabbit.statistics import LONGEST_HISTORY, SAMPLE_INTERVAL

_LIMIT, _LEFT = "x-sacctl-delivery-limit", "x-sacctl-returns-left"


async def has_marker(gateway: Gateway, marker: Marker, queue: str) -> bool | Unknown:
    name = marker.name_for(queue)
    try:
        return await gateway.has_exchange(name)
    except Forbidden:  # From RabbitMQ 4.2.6 on, looking needs a permission.
        found = await gateway.ask(lambda api: api.has_exchange(gateway.vhost, name))
    if isinstance(found, Unknown):
        cause = f"the user may not read '{name}', and the management API does not answer"
        return Unknown(CannotTell(cause, r"Check --api, or grant read on ^sacctl\."))
    return found


async def _arguments_of(
    gateway: Gateway, marker: Marker, queue: str, patience: float = SHORT_PATIENCE
) -> dict[str, Any] | Unknown:
    """The marker's arguments, which only the API shows. Empty if the marker is not there."""
    name = marker.name_for(queue)
    found = await gateway.ask(lambda api: api.exchange(gateway.vhost, name), patience)
    return found if isinstance(found, Unknown) else found.arguments if found else {}


async def set_marker(
    link: Link, marker: Marker, queue: str, notes: dict[str, Any] | None = None
) -> None:
    arguments = {"x-sacctl-queue": queue} | (notes or {})
    async with link.borrowed() as channel:
        name = marker.name_for(queue)
        await channel.declare_exchange(name, "fanout", arguments, durable=True, internal=True)


async def remove_marker(link: Link, marker: Marker, queue: str) -> None:
    with suppress(Missing):
        async with link.borrowed() as channel:
            await channel.delete_exchange(marker.name_for(queue))


async def note_own_act(link: Link, queue: str) -> None:
    """Keep `status` from taking what we do now for a crash. It is no reason to fail a command."""
    name = f"{note_prefix(queue)}{unix_time() // SAMPLE_INTERVAL * SAMPLE_INTERVAL:.0f}"
    arguments = {
        TYPE: "classic",
        "x-expires": LONGEST_HISTORY * 1000,
        "x-internal-purpose": "sacctl",
    }
    with suppress(SacctlError):
        async with link.borrowed() as channel:
            await channel.declare_queue(name, arguments, durable=True)


async def markers_of(gateway: Gateway, queue: str) -> list[Marker] | Unknown:
    """A queue's markers, except CLOSED: an exchange with that name may be an application's."""
    found: list[Marker] = []
    for marker in (each for each in Marker if each is not Marker.CLOSED):
        if isinstance(is_there := await has_marker(gateway, marker, queue), Unknown):
            return is_there
        found += [marker] * is_there
    return found


async def read_pause(gateway: Gateway, queue: str) -> Pause | Unknown | None:
    notes = await _arguments_of(gateway, Marker.PAUSED, queue)
    return notes if isinstance(notes, Unknown) else Pause.of_marker(notes) if notes else None


async def read_mark(gateway: Gateway, queue: str) -> LimitMark | None:
    """The NEAR_LIMIT mark. None if absent or unreadable, which `returns.reserve` allows for."""
    if await has_marker(gateway, Marker.NEAR_LIMIT, queue) is not True:
        return None
    notes = await _arguments_of(gateway, Marker.NEAR_LIMIT, queue)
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


async def may_be_closed(gateway: Gateway, queue: str) -> bool:
    """Whether an exchange has the queue's name, as the marker does. An application's may too."""
    try:
        return await gateway.has_exchange(Marker.CLOSED.name_for(queue))
    except Forbidden:
        if passive_declare_needs_configure(gateway.version):
            raise
        return False  # Then the user may not read the queue either.


async def is_closed(gateway: Gateway, queue: str) -> bool | Unknown:
    if not await may_be_closed(gateway, queue):
        return False
    notes = await _arguments_of(gateway, Marker.CLOSED, queue, LONG_PATIENCE)
    if isinstance(notes, Unknown):
        cause = f"an exchange has the name of '{queue}', so a migration may have closed that queue"
        advice = "Only the management API can tell. If there is none, give --assume-sac."
        return Unknown(CannotTell(cause, advice))
    return MARK in notes
