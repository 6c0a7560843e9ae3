"""Making `QUEUE.held`, and publishing to it."""

import asyncio
from collections.abc import Sequence

from sacctl.base.errors import Conflict, Refused, WrongKind
from sacctl.base.text import Say
from sacctl.broker import held_format
from sacctl.broker.gateway import Gateway, declare_durable
from sacctl.broker.link import Link
from sacctl.broker.outbox import COPY_TIMEOUT, Outbox
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.held_records import Commit, Copy, Probe
from sacctl.rabbit.queues import HOLDS_KEYS, SAC, Queue, held_name, target_of

ALARM_PATIENCE = 0.5
COPIES_AT_ONCE = 1000
"""Writing all held messages again must not keep the loop from renewing the lease."""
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


class HeldWriter:
    """Writes to all queues over one connection of its own, since an alarm may block it."""

    def __init__(self, broker: Broker, by: str, on_alarm: Say) -> None:
        self._by, self._on_alarm = by, on_alarm
        self._gateway = Gateway(broker)
        self._link: Link | None = None
        self._outboxes: dict[str, Outbox] = {}
        self._preparing = asyncio.Lock()

    async def write(
        self, queue: str, contents: Sequence[Copy | Commit | Probe], node: int, may_wait: bool
    ) -> None:
        """Returns once the broker has confirmed all of `contents`.

        It fails under an alarm unless it `may_wait`, as messages that are being moved cannot be
        handled meanwhile, and handling them may be what ends the alarm.
        """
        writing = asyncio.ensure_future(self._write(held_name(queue), contents, node))
        try:
            while not (await asyncio.wait([writing], timeout=ALARM_PATIENCE))[0]:
                if self._link and self._link.blocked and not may_wait:
                    raise Refused(f"the broker blocks publishers: {self._link.blocked}")
        finally:
            writing.cancel()
        writing.result()

    async def _write(self, name: str, contents: Sequence[Copy | Commit | Probe], node: int) -> None:
        async with self._preparing:
            link = await self._unblocked_link(node)
            # A channel that wrote to a queue which was deleted by force gets no more confirms.
            outbox = await self._outbox(link, name, anew=isinstance(contents[0], Probe))
        home = held_format.home_of(link.cluster, link.vhost, name)
        for count, each in enumerate(contents, 1):
            number = outbox.send_copy("", name, *held_format.encode(each, home))
            if count % COPIES_AT_ONCE == 0:
                await outbox.wait_for(number)
        await outbox.wait_for(number)

    async def close(self) -> None:
        link, self._link = self._link, None
        if link:
            await link.close()

    async def _unblocked_link(self, node: int) -> Link:
        while self._link and self._link.blocked and not self._link.failure:
            await asyncio.sleep(0.1)
        if self._link is None or self._link.failure:
            self._outboxes = {}
            self._link = await self._gateway.connect(f"sacctl holding for {self._by}", first=node)
        return self._link

    async def _outbox(self, link: Link, name: str, anew: bool) -> Outbox:
        if (outbox := self._outboxes.get(name)) and (anew or outbox.failure):
            await self._outboxes.pop(name).close()
        if name not in self._outboxes:
            outbox = Outbox(target_of(name, None), "", COPY_TIMEOUT, self._on_alarm)
            await outbox.open(link)
            self._outboxes[name] = outbox
        return self._outboxes[name]
