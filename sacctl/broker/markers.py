"""Setting, finding and removing markers."""

from contextlib import suppress
from typing import Any

from sacctl.base.errors import CannotTell, Forbidden, Missing
from sacctl.base.unknown import Unknown
from sacctl.broker.gateway import SHORT_PATIENCE, Gateway
from sacctl.broker.link import Link
from sacctl.rabbit.markers import Marker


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


async def arguments_of(
    gateway: Gateway, marker: Marker, queue: str, patience: float = SHORT_PATIENCE
) -> dict[str, Any] | Unknown:
    """What the marker notes, which only the API shows. Empty if the marker is not there."""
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


async def markers_of(gateway: Gateway, queue: str) -> list[Marker] | Unknown:
    """The markers that go with a queue. An exchange that has its name may be an application's."""
    found: list[Marker] = []
    for marker in (each for each in Marker if each is not Marker.CLOSED):
        if isinstance(is_there := await has_marker(gateway, marker, queue), Unknown):
            return is_there
        found += [marker] * is_there
    return found
