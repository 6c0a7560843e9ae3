"""Consuming a queue so that the messages which we do not ack go back in their order.

`Source` reads a backlog for a command. `go_round` restores the order of a quorum queue's returned
messages, as `rabbit.returns` explains.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from sacctl.base.errors import AnswerIsNo, CannotTell, Unknown
from sacctl.broker.link import Channel, Link
from sacctl.broker.markers import note_own_act
from sacctl.broker.wire import Receiver
from sacctl.host.clock import clock
from sacctl.host.loop import within
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.protocol import VISITOR_TAG
from sacctl.rabbit.queues import Queue
from sacctl.rabbit.returns import LARGEST_PREFETCH, Circuit, Lap, plan_circuit, times_returned

_MOST_BUFFERED_BYTES = 4 * 2**20
_MESSAGE_OVERHEAD = 2000
"""Roughly the bytes that a decoded message takes beyond its content, so tiny ones count too."""
_PATIENCE_IN_LINE, _PATIENCE_WITH_ROLE = 0.5, 2.0
"""The first wait is short, because a new subscription that is behind a standby gets nothing."""
_STANDBY_PAUSE = 0.2
_WIDE_WINDOW = 10_000
"""This prefetch caps how many messages can be skipped. It also covers an earlier run's returns."""
_NARROW_WINDOW = 500
_DELIVERY_PATIENCE, _MOST_SILENCES = 3.0, 6
_ACK_FLUSH_PAUSE = 0.25


class Arrivals:
    def __init__(self, link: Link) -> None:
        self.deliveries: list[Delivery] = []
        self._link = link
        self._grown = asyncio.Event()

    def add(self, deliveries: list[Delivery]) -> None:
        self.deliveries += deliveries
        self._grown.set()

    async def reaches(self, size: int, patience: float) -> bool:
        """Wait for `size` deliveries. False once nothing has arrived for `patience` seconds."""
        while len(self.deliveries) < size:
            before = len(self.deliveries), self._link.wire.partial_reads
            self._grown.clear()
            await within(patience, self._grown.wait())
            if before == (len(self.deliveries), self._link.wire.partial_reads):
                return False
        return True


class Intake(Arrivals):
    """Pauses reading while too much is buffered, so it needs a connection of its own."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel.link)
        self._channel, self._transport = channel, channel.link.wire.transport
        self._bytes = 0

    def add(self, deliveries: list[Delivery]) -> None:
        super().add(deliveries)
        self._bytes += sum(map(_weight, deliveries))
        if self._bytes > _MOST_BUFFERED_BYTES:
            self._transport.pause_reading()

    async def next(self, patience: float) -> Delivery | None:
        """The next delivery, or None once nothing at all has arrived for `patience` seconds."""
        has_come = await self.reaches(1, patience)
        # The queue has taken our deliveries back, so copying one now would duplicate it.
        if self._channel.failure:
            raise self._channel.failure
        if not has_come:
            return None
        delivery = self.deliveries.pop(0)
        self._bytes -= _weight(delivery)
        if self._bytes <= _MOST_BUFFERED_BYTES:
            self._transport.resume_reading()
        return delivery

    def discard_rest(self) -> None:
        self._channel.receive(lambda _: None)
        self.deliveries.clear()
        self._transport.resume_reading()


def _weight(delivery: Delivery) -> int:
    return len(delivery.body) + 2 * len(delivery.wire_properties) + _MESSAGE_OVERHEAD


async def go_round(
    channel: Channel,
    queue: str,
    tag: str,
    circuit: Circuit,
    on_step: Callable[[float], None] = lambda _: None,
    on_longer: Callable[[int], None] | None = None,
    may_stay: bool = False,
) -> list[Delivery] | None:
    """Rotate the list of returned messages until we have its end, and then close `channel`.

    At the start, the circuit's messages must be unacked on `channel`. With `may_stay`, if nacks
    show that they are the whole list, the channel stays open and we return their new deliveries.

    `on_step` gets the start time of each step that the queue has committed. `on_longer` gets the
    list's length if that is more than we had unacked, and standbys then have a moment to act on it.

    New subscriptions get `tag`, and no `x-priority`: on 4.3, a consumer that closes while it is
    being pre-empted stays registered, and blocks the queue.
    """
    link, lap, unacked = channel.link, Lap(circuit.unacked), deque(circuit.unacked)
    patience = _PATIENCE_WITH_ROLE if circuit.by_nack else _PATIENCE_IN_LINE
    stays = False
    try:
        while lap.wanted:
            asked, arrivals = clock(), Arrivals(link)
            if circuit.by_nack:
                channel.receive(arrivals.add)
                channel.give_back([unacked.popleft() for _ in range(lap.wanted)][-1].tag)
            else:
                leaving, channel = channel, await link.channel()
                channel.receive(arrivals.add)
                try:  # The new subscription is in line before the old one leaves.
                    await channel.commit_subscription(queue, tag, lap.wanted)
                finally:
                    await leaving.close()
                on_step(asked)
            if not await arrivals.reaches(lap.wanted, patience + 2 * link.round_trip):
                break
            on_step(asked)
            unacked += arrivals.deliveries if circuit.by_nack else ()
            lap.take(arrivals.deliveries)
        if on_longer and lap.length and lap.length > len(circuit.unacked):
            on_longer(lap.length)
            await let_standbys_move(link)
        if may_stay and circuit.by_nack and lap.length == len(circuit.unacked):
            before = [each.fingerprint for each in circuit.unacked]
            stays = [each.fingerprint for each in unacked] == before
    finally:
        if not stays:
            await channel.close()
    return list(unacked) if stays else None


async def keep_returns_in_order(
    channel: Channel, behaviour: Behaviour, arrivals: Arrivals, prefetch: int, acked: int = 0
) -> None:
    """Cycle through the returned messages if there may be more of them than we have taken.

    A quorum queue would otherwise put ours behind the rest. See `rabbit.returns`.
    """
    if channel.failure or not (arrivals.deliveries and prefetch and behaviour.may_be_quorum):
        return
    unacked, queue = arrivals.deliveries, behaviour.queue.name
    if unacked[acked:] and times_returned(unacked[-1]) is None:
        return
    is_full = await arrivals.reaches(prefetch + acked, 0.3 + 2 * channel.link.round_trip)
    may_be_more = is_full and times_returned(unacked[-1]) is not None
    circuit = plan_circuit(unacked[acked:], behaviour) if may_be_more else None
    if circuit and (isinstance(live := await channel.counts(queue), Unknown) or live.ready):
        await go_round(channel, queue, VISITOR_TAG, circuit)


async def let_standbys_move(link: Link) -> None:
    """Stay active for a moment, so that standbys can unsubscribe or resubscribe after a notice."""
    await asyncio.sleep(_STANDBY_PAUSE + 8 * link.round_trip)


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
            return _WIDE_WINDOW if most_taken is None else min(most_taken, _NARROW_WINDOW)
        usual = min(self.waiting, _NARROW_WINDOW) if self.counts_returns else _WIDE_WINDOW
        return min(max(usual, self.returned or 0), LARGEST_PREFETCH)


class Source:
    """A command's subscription, which reads a backlog in order and acks what has been moved."""

    def __init__(self, channel: Channel, backlog: Backlog, window: int) -> None:
        self.window, self.seen, self.acked = window, 0, 0
        self._channel, self._backlog = channel, backlog
        self._intake = Intake(channel)
        self._unsent_acks: list[int] = []
        self._is_subscribed = False

    @property
    def has_next(self) -> bool:
        return bool(self._intake.deliveries)

    async def subscribe(self) -> None:
        behaviour = self._backlog.behaviour
        await subscribe_as_visitor(self._channel, behaviour, self._intake.add, self.window)
        self._is_subscribed = True

    async def next(self) -> Delivery | None:
        """The next message. Stop at the initial count, as moved messages may come straight back."""
        if self.seen == self._backlog.waiting:
            return None
        name, was_empty = self._backlog.name, False
        for _ in range(_MOST_SILENCES):
            if message := await self._intake.next(_DELIVERY_PATIENCE):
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
        """Under a delivery limit, delay the last acks, as each would fetch a newer message."""
        self._unsent_acks += tags
        count = len(self._unsent_acks)
        if self._backlog.counts_returns and self._is_subscribed:
            count = max(0, min(count, self._backlog.waiting - self.window - self.acked))
        self._channel.ack_many((tag, False) for tag in self._unsent_acks[:count])
        self.acked += count
        del self._unsent_acks[:count]

    async def leave(self) -> None:
        channel, queue = self._channel, self._backlog.behaviour.queue
        channel.link.request_timeout = None  # Each answer queues behind the deliveries in flight.
        self._intake.discard_rest()
        has_all = self.acked + len(self._unsent_acks) == self._backlog.waiting
        # A cancel lets a SAC queue's standby overtake our unacked messages.
        may_cancel = has_all or not queue.is_sac
        if may_cancel:
            channel.cancel(VISITOR_TAG)
            await channel.counts(queue.name)
        self._is_subscribed = False
        self.ack([])
        if may_cancel:  # `confirm_acks` would subscribe, and could now be given messages.
            await channel.counts(queue.name)
            await asyncio.sleep(_ACK_FLUSH_PAUSE * self._backlog.behaviour.may_be_quorum)
            await channel.counts(queue.name)
        else:
            await confirm_acks(channel, queue, self.window)
        await channel.close()


async def subscribe_as_visitor(
    channel: Channel,
    behaviour: Behaviour,
    receiver: Receiver,
    prefetch: int,
    priority: int = 0,
    tag: str = VISITOR_TAG,
) -> None:
    """Subscribe for a command. Its tag tells `status` that this is no consumer of the user's."""
    arguments = behaviour.without_timeout | ({"x-priority": priority} if priority else {})
    queue = behaviour.queue.name
    if behaviour.queue.is_sac:
        await note_own_act(channel.link, queue)
    await channel.consume(queue, receiver, prefetch, consumer_tag=tag, arguments=arguments)


async def confirm_acks(channel: Channel, queue: Queue, prefetch: int) -> None:
    """Wait until the queue has our acks. A quorum queue's channel may drop them on close."""
    await channel.counts(queue.name)
    if queue.type != "classic":
        async with channel.link.borrowed() as behind:
            await behind.commit_subscription(queue.name, VISITOR_TAG, prefetch)


def taken(queue: str) -> AnswerIsNo:
    return AnswerIsNo(f"another consumer is on '{queue}'", "Stop it, or let it finish.")
