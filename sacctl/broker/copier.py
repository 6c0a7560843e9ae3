"""Publishing copies of messages: to `QUEUE.parked`, to `QUEUE.held`, or back to their queue."""

import asyncio
from collections.abc import Sequence

from sacctl.base.errors import Conflict, Refused, WrongKind
from sacctl.base.text import Say
from sacctl.broker import held_format, properties
from sacctl.broker.gateway import Gateway, SideConnection, declare_durable
from sacctl.broker.outbox import COPY_TIMEOUT, Outbox
from sacctl.broker.room import Room
from sacctl.host.clock import unix_time
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.hazards import require_keeps
from sacctl.rabbit.held_records import Commit, Copy, Probe, size_of
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.queues import HOLDS_KEYS, SAC, Queue, Target, held_name, parked_name, target_of

_ALARM_CHECK_INTERVAL = 0.5
COPIES_AT_ONCE = 1000
"""We wait for confirms after this many, so that a long rewrite lets the loop renew the lease."""


class Copier(SideConnection):
    """Publishes on a connection of its own, so that a broker alarm does not block our acks."""

    def __init__(self, broker: Broker, purpose: str, on_alarm: Say | None = None) -> None:
        """With `on_alarm`, an alarm is waited out, since an abandoned copy could still arrive."""
        super().__init__(broker, purpose)
        self._on_alarm = on_alarm
        self._outboxes: dict[str, Outbox] = {}
        self._rooms: dict[str, Room] = {}
        self._in_order = asyncio.Lock()

    async def outbox(self, goal: Target, node: int = 0, anew: bool = False) -> Outbox:
        link = await self.connected(node)
        if (outbox := self._outboxes.get(goal.name)) and (anew or outbox.failure):
            self._rooms.pop(goal.name, None)
            await self._outboxes.pop(goal.name).close()
        if goal.name not in self._outboxes:
            outbox = Outbox(goal, "", COPY_TIMEOUT, self._on_alarm)
            self._outboxes[goal.name] = await outbox.open(link)
        return self._outboxes[goal.name]

    def room(self, queue: str) -> Room:
        return self._rooms.get(queue) or self._rooms.setdefault(queue, Room(self.gateway, queue))

    async def park(
        self, queue: Queue, message: Delivery, by: str, reason: str, attempts: int | None, node: int
    ) -> None:
        """Copy a message to `QUEUE.parked`, and wait for the broker's confirm."""
        name = parked_name(queue.name)
        # The notes that a replay needs to route it come first, in case not all of them fit.
        notes = {
            "routing-key": message.routing_key,
            "from": queue.name,
            "exchange": message.exchange,
            "reason": reason,
            "attempts": attempts,
            "by": by,
            "at": int(unix_time()),
        }
        known = {note: value for note, value in notes.items() if value is not None}
        async with self._in_order:
            outbox = await self.outbox(target_of(name, None), node)
            if not outbox.ledger.sent and not await self.gateway.exists(name):
                await declare_durable(self.gateway, name, queue.type, {SAC: True})
            await self._require_room(queue, outbox, size_of(message))
            room = self.gateway.link.wire.room_for_properties
            copy = properties.for_parking(message.wire_properties, known, room)
            number = outbox.send_copy("", name, copy, message.body)
        await outbox.wait_for(number)

    async def _require_room(self, queue: Queue, outbox: Outbox, size: int) -> None:
        room = self.room(parked_name(queue.name))
        if queue.policy_is_known and not self._on_alarm:  # A worker parks without the API too.
            await room.require_known("Nothing was parked.")
        behaviour = await room.behaviour()  # A policy may apply to the parked queue.
        if behaviour.setting("message-ttl") is not None or behaviour.setting("expires") is not None:
            room.forget_settings()
            require_keeps(behaviour, 0, 0, for_long=True)
        if behaviour.drops_head is True:
            await outbox.wait_for_room(0)
            await room.take(size)

    async def hold(
        self, queue: str, contents: Sequence[Copy | Commit | Probe], node: int, may_wait: bool
    ) -> None:
        """Write to `QUEUE.held`, and wait for the broker's confirms.

        Unless `may_wait` is set, this fails during an alarm. Messages cannot be handled while they
        are being moved, and handling them may be what ends the alarm.
        """
        writing = asyncio.ensure_future(self._hold(held_name(queue), contents, node))
        try:
            while not (await asyncio.wait([writing], timeout=_ALARM_CHECK_INTERVAL))[0]:
                if self.blocked and not may_wait:
                    raise Refused(f"the broker blocks publishers: {self.blocked}")
        finally:
            writing.cancel()
        writing.result()

    async def _hold(self, name: str, contents: Sequence[Copy | Commit | Probe], node: int) -> None:
        async with self._in_order:
            # A channel that wrote to a queue which was deleted by force gets no more confirms.
            outbox = await self.outbox(target_of(name, None), node, isinstance(contents[0], Probe))
        home = held_format.home_of(self.gateway.link.cluster, self.gateway.vhost, name)
        for count, each in enumerate(contents, 1):
            number = outbox.send_copy("", name, *held_format.encode(each, home))
            if count % COPIES_AT_ONCE == 0:
                await outbox.wait_for(number)
        await outbox.wait_for(number)


async def declare_held(gateway: Gateway, queue: Queue) -> None:
    """`QUEUE.held` gets the main queue's type, so that a message is as safe there as it was."""
    arguments = {SAC: True, HOLDS_KEYS: True, "x-overflow": "reject-publish"}
    try:
        await declare_durable(gateway, held_name(queue.name), queue.type, arguments)
    except Conflict:
        raise not_ours_error(queue.name) from None


def not_ours_error(queue: str) -> WrongKind:
    return WrongKind(
        f"--hold needs the name '{held_name(queue)}', which another kind of queue has",
        "Nothing was changed. If that queue is no longer needed, empty it and delete it.",
    )
