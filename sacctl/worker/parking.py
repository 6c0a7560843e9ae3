"""Copying a message that keeps failing to `QUEUE.parked`."""

import time

from sacctl.broker import properties
from sacctl.broker.link import connected
from sacctl.broker.outbox import Outbox
from sacctl.core.endpoints import Broker
from sacctl.core.identity import Identity
from sacctl.core.queues import SAC, parked_name, target_of
from sacctl.core.working.orders import Park
from sacctl.ops.declare import declare_durable
from sacctl.ops.locate import exists

CONFIRM_TIMEOUT = 30.0


async def park(broker: Broker, worker: Identity, order: Park) -> None:
    """Returns once the copy is confirmed. It has its own connection, which an alarm may block."""
    delivery, queue = order.delivery, order.turn.behaviour.queue
    lot = parked_name(queue.name)
    # Those that say where it belongs come first, in case there is no room for all.
    notes = {
        "sacctl-parked-routing-key": delivery.routing_key,
        "sacctl-parked-from": queue.name,
        "sacctl-parked-exchange": delivery.exchange,
        "sacctl-parked-reason": order.reason,
        "sacctl-parked-attempts": order.attempts,
        "sacctl-parked-by": worker.name,
        "sacctl-parked-at": int(time.time()),
    }
    async with connected(broker, f"{worker.label} parking") as link:
        if not await exists(link, lot):
            await declare_durable(link, lot, queue.type, {SAC: True})
        outbox = Outbox(target_of(lot, None), worker.id, CONFIRM_TIMEOUT)
        await outbox.open(link)
        copy = properties.for_parking(
            delivery.wire_properties, notes, link.wire.room_for_properties
        )
        outbox.send_copy(copy, delivery.body)
        await outbox.wait_for_room(0)
