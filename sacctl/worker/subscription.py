"""One turn's channel: joining the line, proving the role, and the one way out."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from sacctl.broker.link import Channel, Link
from sacctl.core.clock import clock
from sacctl.core.errors import SacctlError
from sacctl.core.queues import NEVER_REACHED
from sacctl.core.text import Say
from sacctl.core.working import events
from sacctl.core.working.events import Event
from sacctl.core.working.returns import may_rotate
from sacctl.core.working.turn import Turn
from sacctl.host.loop import start, unless
from sacctl.worker.acks import Acks
from sacctl.worker.options import Options
from sacctl.worker.proofs import prove
from sacctl.worker.returns import rotate_back

MOST_OPEN_PROOFS = 32
PROOF_PATIENCE = 2.0


class Subscription:
    acks: Acks

    def __init__(
        self, link: Link, turn: Turn, options: Options, report: Callable[[Event], None], say: Say
    ) -> None:
        self.leaving = asyncio.Event()
        self._link, self._turn, self._options, self._report = link, turn, options, report
        self._say = say
        self._channel: Channel | None = None
        self._proofs: set[asyncio.Task[None]] = set()

    async def serve(self, preparation: Awaitable[None], admission: asyncio.Semaphore) -> None:
        try:
            await unless(self.leaving, preparation)
            async with admission:
                if not self.leaving.is_set():
                    await self._subscribe()
        except SacctlError as failure:
            self._on_lost(failure)
        await self.leaving.wait()
        if self._channel:
            with suppress(SacctlError):
                await self._hand_back(self._channel)
            await self._channel.close()

    def ask_for_proof(self, urgent: bool) -> None:
        if len(self._proofs) < MOST_OPEN_PROOFS:
            task = start(self._prove(urgent, lambda: not self.leaving.is_set()))
            self._proofs.add(task)
            task.add_done_callback(self._proofs.discard)

    async def _subscribe(self) -> None:
        turn, began = self._turn, clock()
        self._channel = channel = await self._link.channel()
        round_trip = clock() - began
        channel.on_lost = self._on_lost
        self.acks = Acks(channel, turn.prefetch)
        await channel.set_prefetch(turn.prefetch)
        has_own_timeout = turn.behaviour.own_timeout(turn.prefetch) is not None
        self._report(events.Subscribing(turn))
        asked = clock()
        await channel.consume(
            turn.queue,
            lambda deliveries: self._report(events.Delivered(turn, deliveries)),
            consumer_tag=turn.tag,
            arguments={"x-consumer-timeout": NEVER_REACHED} if has_own_timeout else {},
            exclusive=self._options.drill_mode == "exclusive",
        )
        if turn.behaviour.may_be_quorum:
            await channel.counts(turn.queue)  # Answered once the subscription is committed.
        self._report(events.Proved(turn, asked, round_trip))
        self._report(events.Subscribed(turn))

    async def _prove(self, urgent: bool, is_wanted: Callable[[], bool]) -> None:
        with suppress(SacctlError):  # Then it is still owed.
            tag = self._options.identity.proof_tag
            await prove(self._link, self._turn, tag, urgent, is_wanted, self._report)

    async def _hand_back(self, channel: Channel) -> None:
        """See to it that closing repeats nothing that is done, and reorders nothing that is not."""
        turn = self._turn
        self.acks.flush()
        if channel.failure or turn.confirmed is None:
            return
        if self._proofs:  # One that is in line would be promoted in our place.
            await asyncio.wait(self._proofs, timeout=PROOF_PATIENCE)
        if turn.last_ack is not None:
            channel.cancel_and_ack(turn.tag, turn.last_ack)
            await channel.counts(turn.queue)
            return
        if not (self.acks.any_sent or turn.may_hold_part_of_returns):
            return
        counts = await channel.counts(turn.queue)
        if not turn.behaviour.may_be_quorum:
            return
        if turn.among_returns or turn.behaviour.may_drop_acks(turn.prefetch):
            # After a commit the queue has applied our acks, and has sent what they made room for.
            await self._prove(False, lambda: True)
            counts = await channel.counts(turn.queue)
        # A slow leader counts nothing at all, not even us.
        if not turn.may_hold_part_of_returns or (counts.consumers and not counts.ready):
            return
        if may_rotate(turn.window.held.values(), turn.behaviour.delivery_limit):
            tag = self._options.identity.proof_tag
            await rotate_back(self._link, channel, turn, tag, self._report)
        else:
            self._say(
                f"warning: if more returned messages wait on '{turn.queue}', they now come before "
                f"the {turn.prefetch} that this worker held. Its delivery limit is near, or cannot "
                "be read, so moving them could have dropped some."
            )

    def _on_lost(self, failure: SacctlError) -> None:
        gone = self._link.failure
        self._report(events.Disconnected(gone.cause) if gone else events.Lost(self._turn, failure))
