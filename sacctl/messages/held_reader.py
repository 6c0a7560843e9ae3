"""An operator's subscription to `QUEUE.held`. What it does not ack goes back as it was."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from sacctl.base.errors import AnswerIsNo, SacctlError
from sacctl.broker import held_format
from sacctl.broker.gateway import reaching
from sacctl.broker.link import Channel
from sacctl.broker.markers import remove_marker
from sacctl.broker.outbox import Outbox
from sacctl.broker.source import confirm_acks
from sacctl.messages.held_contents import Contents
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.held_records import Probe
from sacctl.rabbit.identity import VISITOR_TAG
from sacctl.rabbit.markers import Marker
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.queues import target_of
from sacctl.rabbit.returns import LARGEST_PREFETCH

CONFIRM_PATIENCE = 10.0
"""Shorter than `COPY_TIMEOUT`, since the workers wait meanwhile."""
SILENCE = 0.5


@asynccontextmanager
async def reading(broker: Broker, held: Behaviour, key: str) -> AsyncIterator["Reader"]:
    name = held.queue.name
    # Probes have their own connection, as an alarm that blocks it must not hold up our leaving.
    async with reaching(broker, "sacctl probe") as out, reaching(broker, "sacctl look") as gateway:
        outbox = Outbox(target_of(name, None), "", CONFIRM_PATIENCE)
        await outbox.open(out.link)
        reader = Reader(channel := await gateway.link.channel(), outbox, held, key)
        await channel.consume(
            name,
            reader.take,
            prefetch=LARGEST_PREFETCH,
            consumer_tag=VISITOR_TAG,
            arguments=held.without_timeout,
        )
        await channel.counts(name)  # Answered once the subscription is committed.
        try:
            yield reader
        finally:
            with suppress(SacctlError):  # The next reader clears away what this leaves.
                await reader.confirm_acks()
            await channel.close()


class Reader:
    def __init__(self, channel: Channel, outbox: Outbox, held: Behaviour, key: str) -> None:
        self.contents = Contents(key)
        self._channel, self._outbox, self._queue = channel, outbox, held.queue
        self._author = f"visitor-{secrets.token_hex(4)}"
        self._serial = self._returned_serial = self._end_serial = 0
        self._has_acked = self._has_loss = False
        self._failure: SacctlError | None = None
        self._changed = asyncio.Event()

    def take(self, deliveries: list[Delivery]) -> None:
        self._changed.set()
        try:
            arrivals = held_format.decode(deliveries, self._queue.name)
        except SacctlError as failure:
            self._failure = failure
            return
        for each in arrivals:
            if isinstance(probe := each.content, Probe):
                self._ack([each.tag])
                if probe.author == self._author and each.redelivered:
                    self._returned_serial = max(self._returned_serial, probe.serial)
                elif probe.author == self._author:
                    self._end_serial = probe.serial
            elif not self._end_serial:  # What a replaced worker sends late does not count.
                self.contents.add(each)

    async def probe(self) -> bool:
        """Whether we have the role and have read the whole queue.

        The probe also makes an idle worker give up the role.
        """
        await self._send_probe()
        wire = self._channel.link.wire
        while not (self._end_serial or self._failure or self._returned_serial == self._serial):
            self._changed.clear()
            reads = wire.partial_reads
            with suppress(TimeoutError):
                async with asyncio.timeout(SILENCE + 2 * self._channel.link.round_trip):
                    await self._changed.wait()
            if not self._changed.is_set() and reads == wire.partial_reads:
                break
        await self.require_subscribed()
        return self._end_serial > 0

    async def require_subscribed(self) -> None:
        await self._channel.counts(self._queue.name)
        if self._failure:
            raise self._failure
        if self._channel.is_cancelled:
            raise AnswerIsNo(f"the broker has taken '{self._queue.name}' back", "Try again.")

    async def remove(self, tag: int) -> None:
        self._has_loss = self.contents.sorted().loss is not None
        self._ack([tag])
        self.contents.remove(tag)
        await self._settle()

    async def tidy(self, queue: str) -> None:
        """Clear up if no key is held. Commits go last, as a mark without one shows a loss."""
        found = self.contents.sorted()
        if found.counted or found.uncounted or self._has_loss:
            return  # A worker can tell what these are.
        await remove_marker(self._channel.link, Marker.HELD, queue)
        self._ack([tag for tag, _ in found.anchors + found.commits])

    async def confirm_acks(self) -> None:
        if self._has_acked:
            self._has_acked = False
            # The channel may be keeping acks back until its earlier ones are committed.
            for _ in range(2):
                await confirm_acks(self._channel, self._queue, LARGEST_PREFETCH)

    async def _settle(self) -> None:
        """Make the acks durable, or their messages could come back after later ones."""
        await self.confirm_acks()
        if self._queue.type != "quorum":  # A classic queue stores acks with its next confirm.
            await self._send_probe()
            await self.require_subscribed()

    async def _send_probe(self) -> None:
        self._serial += 1
        message = held_format.encode(Probe(self._author, self._serial, has_messages=True))
        await self._outbox.wait_for(self._outbox.send_copy("", self._queue.name, *message))

    def _ack(self, tags: list[int]) -> None:
        self._has_acked = True
        self._channel.ack_many((tag, False) for tag in tags)
