"""One subscription on the broker: its channel, its proofs, and how it leaves the queue.

A proof is a request whose answer shows that the queue can still hear us. It renews the lease.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from sacctl.base.errors import SacctlError, Unknown, Unreachable, known
from sacctl.broker.link import Channel, Link
from sacctl.broker.taking import go_round, let_standbys_move
from sacctl.host.clock import clock
from sacctl.host.loop import start
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.returns import Circuit
from sacctl.rabbit.statistics import Counts
from sacctl.worker.acks import Acks
from sacctl.worker.held_consumer import HeldConsumer, Shared
from sacctl.worker.logic import events
from sacctl.worker.logic.actions import Leave, Subscribe

MOST_OPEN_PROOFS = 32
PROOF_PATIENCE = 2.0


class QueueConsumer:
    acks: Acks

    def __init__(self, link: Link, wanted: Subscribe, shared: Shared) -> None:
        self._link, self._wanted = link, wanted
        self._options, self._keys, self._report = shared.options, shared.keys, shared.report
        self._tag, self._queue = wanted.tag, wanted.behaviour.queue.name
        self._channel: Channel | None = None
        self._proofs: set[asyncio.Task[None]] = set()
        self._is_leaving = self._is_going_round = False
        self._in_order = asyncio.Lock()
        """Subscribing, settling and leaving happen one after another."""
        self.held: HeldConsumer | None = None
        if shared.options.hold:
            self.held = HeldConsumer(link, wanted, shared, self._on_lost)

    async def subscribe(self, admission: asyncio.Semaphore) -> None:
        async with self._in_order, admission:
            try:
                if not self._is_leaving:
                    await self._subscribe()
            except SacctlError as failure:
                self._on_lost(failure)

    async def _subscribe(self) -> None:
        wanted, began = self._wanted, clock()
        self._channel = channel = await self._link.channel()
        round_trip = clock() - began
        channel.on_lost = self._on_lost
        self.acks = Acks(channel, wanted.prefetch)
        self._report(events.Subscribing(self._tag))
        if self.held:  # First, so that the active consumer is in line on `QUEUE.held` too.
            await self.held.subscribe()
        asked = clock()
        await channel.consume(
            self._queue,
            self._on_deliveries,
            prefetch=wanted.prefetch,
            consumer_tag=self._tag,
            arguments=wanted.behaviour.without_timeout if wanted.lifts_timeout else {},
        )
        if wanted.behaviour.may_be_quorum:
            await channel.counts(self._queue)  # Answered once the subscription is committed.
        self._report(events.Proved(self._tag, asked, round_trip))
        self._report(events.Subscribed(self._tag))

    def _on_deliveries(self, deliveries: list[Delivery]) -> None:
        self.acks.note_deliveries()
        if self._options.key:
            self._keys.read(deliveries, lambda: self._report(events.KeysRead(self._tag)))
        self._report(events.Delivered(self._tag, deliveries))

    def ask_for_proof(self, urgent: bool) -> None:
        if len(self._proofs) < MOST_OPEN_PROOFS:
            task = start(self._prove(urgent))
            self._proofs.add(task)
            task.add_done_callback(self._proofs.discard)

    async def _prove(self, urgent: bool, is_settling: bool = False) -> None:
        """Prove that our node can reach the queue. A partitioned node would answer a ping too.

        A classic queue answers a passive declare itself. On a quorum queue we subscribe a second
        time, behind ourselves, which a majority has to commit. That consumer has our prefetch and
        closes without a cancel, so if it became active it would act like a standby that leaves.
        """
        queue, began = self._queue, clock()
        with suppress(SacctlError):  # Without a proof, the lease is just not renewed.
            async with self._link.borrowed() as channel:
                asked = clock()
                round_trip = asked - began
                if not self._wanted.behaviour.may_be_quorum:
                    await channel.counts(queue)
                # A leaderless queue counts 0 consumers, and subscribing would end the connection.
                elif urgent or _has_consumer(await channel.counts(queue)):
                    if (self._is_leaving or self._is_going_round) and not is_settling:
                        return
                    asked, tag = clock(), self._options.identity.proof_tag
                    await channel.commit_subscription(queue, tag, self._wanted.prefetch)
                else:
                    return
                self._report(events.Proved(self._tag, asked, round_trip))

    async def count(self) -> None:
        assert self._channel
        with suppress(SacctlError):  # The channel reports its own failure.
            counts = await self._channel.counts(self._queue)
            if not _has_consumer(counts):  # The leader is slow, so do not ask again at once.
                await asyncio.sleep(0.1)
            self._report(events.Counted(self._tag, _may_have_more(counts)))

    async def go_round(self, circuit: Circuit, is_alone: Callable[[], Awaitable[bool]]) -> None:
        """Cycle through a quorum queue's returned messages, to restore their order."""
        async with self._in_order:
            if not (circuit.by_nack or await is_alone()):
                # Each step would resubscribe, so a standby would take over at the wrong message.
                self._report(events.WentRound(self._tag, list(circuit.unacked)))
                return
            self._is_going_round = True
            again, tag = None, self._options.identity.proof_tag
            with suppress(SacctlError):
                if channel := await self._quiet_channel():
                    steps = self._on_step, self._on_longer
                    again = await go_round(channel, self._queue, tag, circuit, *steps, True)
            self._is_going_round = again is None
            if again and self._channel:
                self._channel.receive(self._on_deliveries)
                self.acks.note_deliveries()
            self._report(events.WentRound(self._tag, again))

    async def settle(self, by_commit: bool) -> None:
        """Before leaving, wait until the queue has our acks, and report whether more may wait."""
        self._is_leaving = True
        async with self._in_order:
            more_may_wait = False
            with suppress(SacctlError):  # Closing is all that is left to do.
                if channel := await self._quiet_channel():
                    counts = await channel.counts(self._queue)
                    if by_commit:
                        await self._prove(urgent=False, is_settling=True)
                        counts = await channel.counts(self._queue)
                    more_may_wait = _may_have_more(counts)
            self._report(events.Settled(self._tag, more_may_wait))

    async def settle_held(self) -> None:
        assert self.held
        try:
            await self.held.settle()
        except SacctlError as failure:
            self._on_lost(Unreachable(failure.cause))
        else:
            self._report(events.HeldSettled(self._tag))

    async def rejoin_held(self) -> None:
        async with self._in_order:
            if self.held and not self._is_leaving:
                await self.held.rejoin()

    async def leave(self, how: Leave) -> None:
        self._is_leaving = True
        async with self._in_order:
            if how.after_standbys and not self._link.failure:
                await let_standbys_move(self._link)
            if self.held:
                await self.held.leave()
            with suppress(SacctlError):
                if channel := await self._quiet_channel():
                    await self._hand_back(channel, how)
            if self._channel:
                await self._channel.close()

    async def _quiet_channel(self) -> Channel | None:
        """Send all acks, and wait for open proofs, whose consumers could take over from us."""
        if self._channel is None or self._channel.failure:
            return None
        self.acks.flush()
        if self._proofs:
            await asyncio.wait(self._proofs, timeout=PROOF_PATIENCE)
        return self._channel

    async def _hand_back(self, channel: Channel, how: Leave) -> None:
        if how.last_ack is not None:
            channel.cancel_and_ack(self._tag, how.last_ack)
            await channel.counts(self._queue)
        elif how.circuit:
            tag = self._options.identity.proof_tag
            await go_round(channel, self._queue, tag, how.circuit, self._on_step, self._on_longer)

    def _on_longer(self, length: int) -> None:
        self._report(events.MoreWereReturned(self._tag, length))

    def _on_step(self, asked: float) -> None:
        self._report(events.Proved(self._tag, asked, self._link.round_trip))

    def _on_lost(self, failure: SacctlError) -> None:
        gone = self._link.failure
        self._report(events.Disconnected(gone.cause) if gone else events.Lost(self._tag, failure))


def _may_have_more(counts: Counts | Unknown) -> bool:
    """A queue whose leader is slow reports zeros, even for our own consumer."""
    return not _has_consumer(counts) or known(counts).ready > 0


def _has_consumer(counts: Counts | Unknown) -> bool:
    return not isinstance(counts, Unknown) and counts.consumers > 0
