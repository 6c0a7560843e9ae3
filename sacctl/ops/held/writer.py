"""Making `QUEUE.held`, and publishing to it."""

import asyncio
from collections.abc import Sequence

from sacctl.broker import held_format
from sacctl.broker.gateway import Gateway
from sacctl.broker.link import Link
from sacctl.broker.outbox import COPY_TIMEOUT, Outbox
from sacctl.core.behaviour import Behaviour
from sacctl.core.endpoints import Broker
from sacctl.core.errors import AnswerIsNo, Conflict, WrongKind
from sacctl.core.holding import Commit, Copy, Probe, losing_setting
from sacctl.core.queues import HOLDS_KEYS, SAC, Queue, held_name, target_of
from sacctl.core.text import Say
from sacctl.host.loop import start
from sacctl.ops.declare import declare_durable
from sacctl.ops.room import Room

API_PATIENCE = 0.25
_ARGUMENTS = {SAC: True, HOLDS_KEYS: True, "x-overflow": "reject-publish"}


async def declare_held(gateway: Gateway, queue: Queue) -> None:
    """`QUEUE.held` gets the main queue's type, so that a message is as safe there as it was."""
    try:
        await declare_durable(gateway, held_name(queue.name), queue.type, _ARGUMENTS)
    except Conflict:
        raise not_ours_error(queue.name) from None


def not_ours_error(queue: str) -> WrongKind:
    return WrongKind(
        f"--hold needs the name '{held_name(queue)}', which another kind of queue has",
        "Nothing was changed. If that queue is no longer needed, empty it and delete it.",
    )


class _Settings:
    """Caches the settings of `QUEUE.held`, so that a slow API does not hold up the copies."""

    def __init__(self, room: Room) -> None:
        self._room = room
        self._known: Behaviour | None = None
        self._reading: asyncio.Task[None] | None = None

    async def latest(self) -> Behaviour:
        if self._reading is None or self._reading.done():
            self._reading = start(self._read())
            await asyncio.wait([self._reading], timeout=API_PATIENCE)
        if self._known is None:
            await asyncio.shield(self._reading)
        assert self._known
        return self._known

    async def _read(self) -> None:
        self._known = await self._room.behaviour()


class HeldWriter:
    """Writes to all queues over one connection of its own, since an alarm may block it."""

    def __init__(self, broker: Broker, by: str, on_alarm: Say | None = None) -> None:
        """With `on_alarm`, an alarm is waited out."""
        self._by, self._on_alarm = by, on_alarm
        self._gateway = Gateway(broker)
        self._link: Link | None = None
        self._outboxes: dict[str, Outbox] = {}
        self._settings: dict[str, _Settings] = {}
        self._preparing = asyncio.Lock()

    async def write(self, queue: str, contents: Sequence[Copy | Commit | Probe], node: int) -> None:
        """Returns once the broker has confirmed all of `contents`."""
        name = held_name(queue)
        async with self._preparing:
            link = await self._unblocked_link(node)
            outbox = await self._outbox(link, name)
            settings = self._settings.setdefault(name, _Settings(Room(self._gateway, name)))
        is_probe = isinstance(contents[0], Probe)
        if not is_probe and (finding := losing_setting(await settings.latest())):
            raise AnswerIsNo(f"{finding.message}. To lift that: {finding.fix}")
        messages = [held_format.encode(each) for each in contents]
        if max(len(properties) for properties, _ in messages) > link.wire.room_for_properties:
            raise AnswerIsNo("a message's headers are too large for a copy of it to fit in a frame")
        for properties, body in messages:
            number = outbox.send_copy("", name, properties, body)
        await outbox.wait_for(number)

    async def close(self) -> None:
        link, self._link = self._link, None
        if link:
            await link.close()

    async def _unblocked_link(self, node: int) -> Link:
        while self._link and self._link.blocked and not self._link.failure:
            await asyncio.sleep(0.1)
        if self._link is None or self._link.failure:
            self._outboxes, self._settings = {}, {}
            self._link = await self._gateway.connect(f"sacctl holding for {self._by}", first=node)
        return self._link

    async def _outbox(self, link: Link, name: str) -> Outbox:
        if (outbox := self._outboxes.get(name)) and outbox.failure:
            await self._outboxes.pop(name).close()
        if name not in self._outboxes:
            outbox = Outbox(target_of(name, None), "", COPY_TIMEOUT, self._on_alarm)
            await outbox.open(link)
            self._outboxes[name] = outbox
        return self._outboxes[name]
