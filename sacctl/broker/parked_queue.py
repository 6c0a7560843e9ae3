"""Copying messages to `QUEUE.parked`."""

import asyncio
from dataclasses import dataclass

from sacctl.base.text import Say
from sacctl.broker import properties
from sacctl.broker.gateway import Gateway, declare_durable
from sacctl.broker.link import Link
from sacctl.broker.outbox import COPY_TIMEOUT, Outbox
from sacctl.broker.room import Room
from sacctl.host.clock import unix_time
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.hazards import require_keeps
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.queues import SAC, Queue, parked_name, target_of


@dataclass
class _ParkedQueue:
    outbox: Outbox
    room: Room


class Parking:
    """Sends all copies over one connection of its own, since an alarm may block it."""

    def __init__(self, broker: Broker, by: str, on_alarm: Say | None = None) -> None:
        """With `on_alarm`, an alarm is waited out, since an abandoned copy could still arrive."""
        self._by, self._on_alarm = by, on_alarm
        self._gateway = Gateway(broker)
        self._link: Link | None = None
        self._queues: dict[str, _ParkedQueue] = {}
        self._preparing = asyncio.Lock()

    async def copy(
        self, queue: Queue, delivery: Delivery, reason: str, attempts: int | None, node: int = 0
    ) -> None:
        """Returns once the copy is confirmed."""
        name = parked_name(queue.name)
        # The notes that a replay needs to route it come first, in case not all of them fit.
        notes = {
            "routing-key": delivery.routing_key,
            "from": queue.name,
            "exchange": delivery.exchange,
            "reason": reason,
            "attempts": attempts,
            "by": self._by,
            "at": int(unix_time()),
        }
        known = {note: value for note, value in notes.items() if value is not None}
        async with self._preparing:
            link = await self._unblocked_link(node)
            size = len(delivery.body) + len(delivery.wire_properties)
            parked = await self._with_room(name, queue, size)
            room = link.wire.room_for_properties
            copy = properties.for_parking(delivery.wire_properties, known, room)
            number = parked.outbox.send_copy("", name, copy, delivery.body)
        await parked.outbox.wait_for(number)

    async def close(self) -> None:
        link, self._link = self._link, None
        if link:
            await link.close()

    async def _unblocked_link(self, node: int) -> Link:
        """Wait out an alarm: a request would time out, and fail the unconfirmed copies too."""
        while self._link and self._link.blocked and not self._link.failure:
            await asyncio.sleep(0.1)
        if self._link is None or self._link.failure:
            self._queues.clear()
            self._link = await self._gateway.connect(f"sacctl parking for {self._by}", first=node)
        return self._link

    async def _with_room(self, name: str, origin: Queue, size: int) -> _ParkedQueue:
        gateway, parked = self._gateway, self._queues.get(name)
        if parked is None or parked.outbox.failure:
            if parked:
                await self._queues.pop(name).outbox.close()
            if not await gateway.exists(name):
                await declare_durable(gateway, name, origin.type, {SAC: True})
            outbox = Outbox(target_of(name, None), "", COPY_TIMEOUT, self._on_alarm)
            await outbox.open(gateway.link)
            parked = self._queues[name] = _ParkedQueue(outbox, Room(gateway, name))
        if origin.policy_is_known and not self._on_alarm:  # A worker parks without the API too.
            await parked.room.require_known("Nothing was parked.")
        behaviour = await parked.room.behaviour()  # A policy may apply to the parked queue.
        if behaviour.setting("message-ttl") is not None or behaviour.setting("expires") is not None:
            parked.room.forget_settings()
            require_keeps(behaviour, 0, 0, for_long=True)
        if behaviour.drops_head is True:
            await parked.outbox.wait_for_room(0)
            await parked.room.take(size)
        return parked
