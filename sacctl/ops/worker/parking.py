"""Copying a message that keeps failing to `QUEUE.parked`."""

import time

from sacctl.broker import properties
from sacctl.broker.link import connected
from sacctl.broker.outbox import Outbox
from sacctl.core.endpoints import Broker
from sacctl.core.identity import Identity
from sacctl.core.queues import SAC, Queue, parked_name, target_of
from sacctl.core.turn import Failure
from sacctl.ops.declare import declare_durable
from sacctl.ops.locate import exists

CONFIRM_TIMEOUT = 30.0


async def park(broker: Broker, worker: Identity, queue: Queue, failure: Failure) -> None:
    """Returns once the copy is confirmed. It has its own connection, which an alarm may block."""
    delivery, lot = failure.delivery, parked_name(queue.name)
    notes = {
        "sacctl-parked-reason": failure.reason,
        "sacctl-parked-attempts": failure.attempt,
        "sacctl-parked-from": queue.name,
        "sacctl-parked-by": worker.name,
        "sacctl-parked-at": int(time.time()),
        "sacctl-parked-exchange": delivery.exchange,
        "sacctl-parked-routing-key": delivery.routing_key,
    }
    async with connected(broker, f"{worker.label} parking") as link:
        if not await exists(link, lot):
            await declare_durable(link, lot, queue.type, {SAC: True})
        outbox = Outbox(target_of(lot, None), worker.id, CONFIRM_TIMEOUT)
        await outbox.open(link)
        outbox.send_copy(properties.for_parking(delivery.wire_properties, notes), delivery.body)
        await outbox.wait_for_room(0)
