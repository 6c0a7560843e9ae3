"""The consuming half of a transfer. What it does not ack goes back in its order."""

import asyncio
from dataclasses import dataclass

from sacctl.base.errors import AnswerIsNo, CannotTell
from sacctl.base.unknown import Unknown
from sacctl.broker.intake import Intake
from sacctl.broker.link import Channel
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.identity import VISITOR_TAG
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.queues import Queue
from sacctl.rabbit.returns import LARGEST_PREFETCH

WIDE_WINDOW = 10_000
"""How many messages can be skipped. It also covers whatever an earlier run has returned."""
NARROW_WINDOW = 500
PATIENCE, MOST_SILENCES = 3.0, 6
ACKS_PASS_ON = 0.25


@dataclass(frozen=True)
class Backlog:
    """The messages that wait in a queue with no consumer."""

    behaviour: Behaviour
    waiting: int
    returned: int | None = None

    @property
    def name(self) -> str:
        return self.behaviour.queue.name

    @property
    def counts_returns(self) -> bool:
        return self.behaviour.delivery_limit is not None

    def window(self, most_taken: int | None) -> int:
        """The prefetch to use. `most_taken` is None if some messages may be skipped."""
        if not self.behaviour.may_be_quorum:
            return WIDE_WINDOW if most_taken is None else min(most_taken, NARROW_WINDOW)
        usual = min(self.waiting, NARROW_WINDOW) if self.counts_returns else WIDE_WINDOW
        return min(max(usual, self.returned or 0), LARGEST_PREFETCH)


class Source:
    def __init__(self, channel: Channel, backlog: Backlog, window: int) -> None:
        self.window, self.seen, self.acked = window, 0, 0
        self._channel, self._backlog = channel, backlog
        self._intake = Intake(channel)
        self._owed: list[int] = []
        self._is_subscribed = False

    @property
    def has_next(self) -> bool:
        return bool(self._intake.deliveries)

    async def subscribe(self) -> None:
        await self._channel.consume(
            self._backlog.name,
            self._intake.add,
            prefetch=self.window,
            consumer_tag=VISITOR_TAG,
            arguments=self._backlog.behaviour.without_timeout,
        )
        self._is_subscribed = True

    async def next(self) -> Delivery | None:
        """Stop after as many as were there at the start, as moved ones may come straight back."""
        if self.seen == self._backlog.waiting:
            return None
        name, was_empty = self._backlog.name, False
        for _ in range(MOST_SILENCES):
            if message := await self._intake.next(PATIENCE):
                self.seen += 1
                return message
            if was_empty:
                return None  # The rest has expired, or was purged.
            # The queue counts at least our consumer, unless its leader is slow or missing.
            counts = await self._channel.counts(name)
            was_empty = (
                not isinstance(counts, Unknown) and not counts.ready and counts.consumers > 0
            )
        if not self.seen and self._backlog.behaviour.queue.is_sac:
            raise taken(name)
        raise CannotTell(f"'{name}' has stopped delivering", "See `sacctl status`, and try again.")

    def ack(self, tags: list[int]) -> None:
        """Under a delivery limit, hold the last acks back: each would fetch a newer message."""
        self._owed += tags
        count = len(self._owed)
        if self._backlog.counts_returns and self._is_subscribed:
            count = max(0, min(count, self._backlog.waiting - self.window - self.acked))
        self._channel.ack_many((tag, False) for tag in self._owed[:count])
        self.acked += count
        del self._owed[:count]

    async def leave(self) -> None:
        channel, queue = self._channel, self._backlog.behaviour.queue
        channel.link.request_timeout = None  # Each answer queues behind the deliveries in flight.
        self._intake.discard_rest()
        has_all = self.acked + len(self._owed) == self._backlog.waiting
        # A cancel lets a SAC queue's standby overtake what we hold.
        may_cancel = has_all or not queue.is_sac
        if may_cancel:
            channel.cancel(VISITOR_TAG)
            await channel.counts(queue.name)
        self._is_subscribed = False
        self.ack([])
        if may_cancel:  # A second subscription would be given messages.
            await channel.counts(queue.name)
            await asyncio.sleep(ACKS_PASS_ON * self._backlog.behaviour.may_be_quorum)
            await channel.counts(queue.name)
        else:
            await confirm_acks(channel, queue, self.window)
        await channel.close()


async def confirm_acks(channel: Channel, queue: Queue, prefetch: int) -> None:
    """A quorum queue's channel drops the acks that it has not passed on when it closes."""
    await channel.counts(queue.name)
    if queue.type != "classic":
        async with channel.link.borrowed() as behind:
            await behind.commit_subscription(queue.name, VISITOR_TAG, prefetch)


def taken(queue: str) -> AnswerIsNo:
    return AnswerIsNo(f"another consumer is on '{queue}'", "Stop it, or let it finish.")
