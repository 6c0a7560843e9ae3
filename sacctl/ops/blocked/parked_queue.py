"""Copying a message to `QUEUE.parked`."""

import time

from sacctl.broker import properties
from sacctl.broker.link import connected
from sacctl.broker.outbox import Outbox
from sacctl.core.behaviour import Behaviour
from sacctl.core.endpoints import Broker
from sacctl.core.looking import require_keeps
from sacctl.core.messages import Delivery
from sacctl.core.queues import SAC, Queue, parked_name, target_of
from sacctl.ops.declare import declare_durable
from sacctl.ops.locate import exists, statistics_of

CONFIRM_TIMEOUT = 30.0


async def copy_to_parked(
    broker: Broker, queue: Queue, delivery: Delivery, by: str, reason: str, attempts: int | None
) -> None:
    """Returns once the copy is confirmed. It has its own connection, which an alarm may block."""
    lot = parked_name(queue.name)
    # Those that say where it belongs come first, in case there is no room for all.
    notes = {
        "routing-key": delivery.routing_key,
        "from": queue.name,
        "exchange": delivery.exchange,
        "reason": reason,
        "attempts": attempts,
        "by": by,
        "at": int(time.time()),
    }
    async with connected(broker, f"sacctl parking for {by}") as link:
        if not await exists(link, lot):
            await declare_durable(link, lot, queue.type, {SAC: True})
        for statistics in await statistics_of(broker, link, (lot,)):  # A policy may match it too.
            ready = (await link.counts(lot)).ready
            size = (statistics.size or 0) + len(delivery.body)
            require_keeps(Behaviour(statistics.queue, link.version), ready, size, for_long=True)
        outbox = Outbox(target_of(lot, None), "", CONFIRM_TIMEOUT)
        await outbox.open(link)
        known = {name: note for name, note in notes.items() if note is not None}
        copy = properties.for_parking(
            delivery.wire_properties, known, link.wire.room_for_properties
        )
        outbox.send_copy("", lot, copy, delivery.body)
        await outbox.wait_for_room(0)
