"""How a worker learns that a migration has closed its queue."""

from sacctl.base.errors import CannotTell, Forbidden
from sacctl.base.unknown import Unknown
from sacctl.broker.gateway import LONG_PATIENCE, Gateway
from sacctl.broker.markers import arguments_of
from sacctl.rabbit.behaviour import passive_declare_needs_configure
from sacctl.rabbit.markers import Marker
from sacctl.rabbit.migration import MARK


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
    notes = await arguments_of(gateway, Marker.CLOSED, queue, LONG_PATIENCE)
    if isinstance(notes, Unknown):
        cause = f"an exchange has the name of '{queue}', so a migration may have closed that queue"
        advice = "Only the management API can tell. If there is none, give --assume-sac."
        return Unknown(CannotTell(cause, advice))
    return MARK in notes
