"""A subscription's second channel, on which it consumes `QUEUE.held`."""

from collections.abc import Callable
from contextlib import suppress

from sacctl.broker import held_format
from sacctl.broker.gateway import Gateway
from sacctl.broker.link import Channel, Link
from sacctl.core.errors import Missing, SacctlError, Unreachable
from sacctl.core.messages import Delivery
from sacctl.core.queues import held_name
from sacctl.core.working import events
from sacctl.core.working.actions import Ack, Subscribe
from sacctl.core.working.events import Event
from sacctl.core.working.returns import LARGEST_PREFETCH
from sacctl.ops.held.writer import declare_held
from sacctl.worker.acks import Acks


class HeldConsumer:
    def __init__(
        self,
        link: Link,
        wanted: Subscribe,
        proof_tag: str,
        report: Callable[[Event], None],
        on_lost: Callable[[SacctlError], None],
    ) -> None:
        self._link, self._tag, self._behaviour = link, wanted.tag, wanted.behaviour
        self._proof_tag, self._report, self._on_lost = proof_tag, report, on_lost
        self._queue = held_name(wanted.behaviour.queue.name)
        self._channel: Channel | None = None
        self._is_paused = self._has_acked = False
        self._unacked = 0

    async def subscribe(self) -> None:
        await declare_held(Gateway.over(self._link), self._behaviour.queue)
        self._channel = channel = await self._link.channel()
        channel.on_lost, self._acks = self._lose, Acks(channel, LARGEST_PREFETCH)
        arguments = self._behaviour.without_timeout
        try:
            await channel.consume(
                self._queue,
                self._on_deliveries,
                prefetch=LARGEST_PREFETCH,
                consumer_tag=self._tag,
                arguments=arguments,
            )
        except Missing as failure:
            raise Unreachable(failure.cause) from None

    def ack(self, tags: list[int]) -> None:
        self._has_acked, self._unacked = True, self._unacked - len(tags)
        self._acks.note_unacked(self._unacked)
        self._acks.add(Ack(self._tag, tags[0], len(tags), False, False, tags[1:]))

    async def settle(self) -> None:
        assert self._channel
        self._has_acked = False
        self._acks.flush()
        await self._channel.counts(self._queue)
        # Commit twice, as the channel may hold acks back until its earlier ones are committed.
        for _ in range(2 * self._behaviour.may_be_quorum):
            async with self._link.borrowed() as channel:
                await channel.commit_subscription(self._queue, self._proof_tag, LARGEST_PREFETCH)

    async def leave(self) -> None:
        if channel := self._channel:
            if self._has_acked and not (channel.failure or channel.is_cancelled):
                with suppress(SacctlError):
                    await self.settle()
            await channel.close()

    def _on_deliveries(self, deliveries: list[Delivery]) -> None:
        self._unacked += len(deliveries)
        if self._is_paused:
            self._acks.note_deliveries()
        elif self._link.version < (4, 3):
            self._is_paused = True
            self._acks.pause_timeout(True)
        try:
            arrivals = held_format.decode(deliveries, self._queue)
        except SacctlError as failure:
            self._on_lost(failure)
        else:
            self._report(events.HeldArrived(self._tag, arrivals))

    def _lose(self, failure: SacctlError) -> None:
        """Only a deleted main queue ends the worker. A deleted `QUEUE.held` is declared again."""
        self._on_lost(Unreachable(failure.cause) if isinstance(failure, Missing) else failure)
