"""Move a queue's messages to another. Each copy is confirmed before its original is acked."""

from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from sacctl.base.errors import AnswerIsNo, CannotTell, SacctlError, Unknown, known
from sacctl.base.text import Say
from sacctl.broker import properties
from sacctl.broker.copier import Copier
from sacctl.broker.gateway import LONG_PATIENCE, Gateway, reaching
from sacctl.broker.link import Link
from sacctl.broker.locate import check_bindings
from sacctl.broker.locks import RELEASE_PATIENCE, counts_after_kill, only_one
from sacctl.broker.markers import has_marker, remove_marker, set_marker
from sacctl.broker.outbox import Outbox
from sacctl.broker.properties import expires
from sacctl.broker.taking import Backlog, Source, taken
from sacctl.messages.safety import require_harmless
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.markers import Marker
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.queues import Target, refuse_stream, replay_name, target_of
from sacctl.rabbit.returns import returns_left
from sacctl.rabbit.routing import NOT_FEDERATED

MOST_UNCONFIRMED = 500
MOST_UNCONFIRMED_BYTES = 4 * 2**20
ACKS_AT_ONCE = 100
SLOW_HEARTBEAT = 60
"""Long, because the source's connection is not read while the goal is slow to confirm."""


@dataclass(frozen=True)
class Resend:
    """How a message is to be published again."""

    goal: Target
    """If this is a group, its exchange chooses the partition."""
    routing_key: str
    wire_properties: bytes


@dataclass
class TransferCounts:
    moved: int = 0
    passed: int = 0
    """How many messages were skipped."""
    is_cut_short: bool = False
    """Whether skipped messages filled the prefetch while others were still unseen."""
    on_change: Callable[["TransferCounts"], None] = field(default=lambda _: None, repr=False)


@dataclass(frozen=True)
class Transfer:
    backlog: Backlog
    goal: Target
    choose: Callable[[Delivery, str | None], Awaitable[Resend | None]]
    """Given a message and the user who would publish it, returns its copy, or None to skip it."""
    most: int
    may_pass: bool = False
    one_by_one: bool = False
    """Confirm and ack each message singly, so that a kill leaves at most one in both queues."""
    is_forced: bool = False
    """Send even if copies may expire, or a length limit cannot be read."""


async def find_backlog(gateway: Gateway, queue: str, say: Say) -> Backlog:
    counts = await counts_after_kill(gateway, queue, say)
    listed = await gateway.statistics((queue,), LONG_PATIENCE)
    if isinstance(listed, Unknown):
        settings, returned = known((await gateway.settings((queue,)))[0]), None
    else:
        settings, returned = listed[0].queue, listed[0].returned
    refuse_stream(settings)
    if counts.consumers:
        raise taken(queue)
    return Backlog(Behaviour(settings, gateway.version), counts.ready, returned)


async def require_may_take(gateway: Gateway, backlog: Backlog, takes_all: bool) -> None:
    """Refuse if giving messages back could harm them. See `carry_out` for the one exception."""
    behaviour, queue = backlog.behaviour, backlog.behaviour.queue
    if not (backlog.counts_returns and takes_all):
        require_harmless(behaviour)
        return
    if behaviour.visible_delivery_limit == 0 or behaviour.delays_returns:
        require_harmless(behaviour)
    if known(await has_marker(gateway, Marker.RETURNED, queue.name)):
        try:
            require_harmless(behaviour)
        except (AnswerIsNo, CannotTell) as refusal:
            marker = Marker.RETURNED.name_for(queue.name)
            raise AnswerIsNo(
                f"an earlier replay has returned messages to '{queue.name}': {refusal.cause}",
                f"Deleting the exchange '{marker}' allows one more run.",
                *refusal.advice,
            ) from None


async def carry_out(gateway: Gateway, transfer: Transfer, tally: TransferCounts) -> None:
    """Move the messages. `tally` is accurate even after a failure.

    Under a delivery limit, only a run that is to send all messages is allowed. It requeues nothing,
    unless it fails or meets another queue's dead letters, which no count shows beforehand. So it
    sets a marker that stops further runs, and removes that only if it has requeued nothing.
    """
    broker, backlog = gateway.broker, transfer.backlog
    if backlog.counts_returns:
        await set_marker(gateway.link, Marker.RETURNED, backlog.name)
    async with (
        only_one(broker, backlog.name, RELEASE_PATIENCE),
        Copier(broker, "sacctl transfer") as copier,
        reaching(broker, "sacctl transfer", SLOW_HEARTBEAT) as reading,
    ):
        window = backlog.window(None if transfer.may_pass else transfer.most)
        source = Source(await reading.link.channel(), backlog, window)
        sender = Sender(transfer, copier, await copier.outbox(transfer.goal))
        await _Pass(transfer, source, sender, copier.gateway.link, tally).run()
    if backlog.behaviour.may_be_quorum and not (backlog.counts_returns and tally.passed):
        await remove_marker(gateway.link, Marker.RETURNED, backlog.name)


class Sender:
    def __init__(self, transfer: Transfer, copier: Copier, outbox: Outbox) -> None:
        self._copier, self._gateway, self._outbox = copier, copier.gateway, outbox
        self._one_by_one, self._is_forced = transfer.one_by_one, transfer.is_forced
        self._consumed: set[str] = set()
        self._exchanges: dict[str, str] = {}
        self._unconfirmed_bytes = 0

    @property
    def confirmed(self) -> int:
        """How many copies the broker has confirmed, up to the first gap."""
        return self._outbox.ledger.confirmed

    async def send(self, copy: Resend, body: bytes) -> None:
        exchange = self._exchanges.get(copy.goal.name) or await self._open_way(copy.goal)
        for queue in copy.goal.queues:
            room = self._copier.room(queue)
            if not (self._is_forced or queue in self._consumed) and expires(copy.wire_properties):
                await self._require_consumed(queue)
            # Under a length limit, wait for each confirm. A full queue could otherwise refuse one
            # copy and take the next, and its count would miss the copies in flight.
            if await room.is_limited():
                await self.flush()
                if not self._is_forced:
                    await room.require_known("--force sends them all the same.")
                await room.take(len(body) + len(copy.wire_properties))
        self._outbox.send_copy(exchange, copy.routing_key, copy.wire_properties, body)
        self._unconfirmed_bytes += len(body)
        if self._one_by_one or self._unconfirmed_bytes > MOST_UNCONFIRMED_BYTES:
            await self.flush()
        elif self._outbox.failure or self._outbox.ledger.pending >= MOST_UNCONFIRMED:
            await self._outbox.wait_for_room(MOST_UNCONFIRMED // 2)

    async def flush(self) -> None:
        await self._outbox.wait_for_room(0)
        self._unconfirmed_bytes = 0

    async def _require_consumed(self, queue: str) -> None:
        if not (await self._gateway.sure_counts(queue)).consumers:
            cause = f"a message has an expiration, and nobody consumes '{queue}'"
            raise AnswerIsNo(cause, "Start a consumer first. --force sends them all the same.")
        self._consumed.add(queue)

    async def _open_way(self, goal: Target) -> str:
        """Return the exchange to publish to: a group's own, or a fanout bound to the single queue.

        A fanout keeps the routing key, ignores a CC header, and reaches no other queue. It lasts as
        long as the queue, since a message that is dead-lettered again names it in x-death.
        """
        exchange = goal.name if goal.is_group else replay_name(goal.name)
        self._exchanges[goal.name] = exchange
        if goal.is_group:
            bindings = await check_bindings(self._gateway, goal)
            if not self._is_forced:
                known(bindings)
        else:
            async with self._gateway.channel() as channel:
                await channel.declare_exchange(exchange, "fanout", durable=True, auto_delete=True)
                await channel.bind(goal.name, exchange, "", NOT_FEDERATED)
        return exchange


class _Pass:
    def __init__(
        self, transfer: Transfer, source: Source, sender: Sender, out: Link, tally: TransferCounts
    ) -> None:
        self._transfer, self._source, self._sender, self._out = transfer, source, sender, out
        self._tally = tally
        self._unacked: deque[tuple[int, bool]] = deque()
        """For each copy, its original's tag, and whether it went to the goal."""
        self._settled = 0

    async def run(self) -> None:
        await self._source.subscribe()
        try:
            await self._take_all()
        except BaseException:
            # Also on Ctrl-C, so that what has been copied does not stay behind as well.
            with suppress(SacctlError):
                await self._finish()
            raise
        await self._finish()

    async def _take_all(self) -> None:
        transfer, source, chosen, passed = self._transfer, self._source, 0, 0
        while chosen < transfer.most and passed < source.window:
            if not source.has_next:
                await self._sender.flush()
                self._ack_confirmed()
            if (message := await source.next()) is None:
                return
            copy = await transfer.choose(message, self._out.user)
            if copy:
                chosen += 1
            else:
                self._tally.passed += 1
            if sent := copy or self._rescue(message):
                self._unacked.append((message.tag, copy is not None))
                await self._sender.send(sent, message.body)
            else:
                passed += 1
            if transfer.one_by_one or source.seen % ACKS_AT_ONCE == 0:
                self._ack_confirmed()
        self._tally.is_cut_short = chosen < transfer.most and source.seen < transfer.backlog.waiting

    def _rescue(self, message: Delivery) -> Resend | None:
        """If requeueing a skipped message would drop it, copy it to its own queue's tail."""
        backlog = self._transfer.backlog
        if (returns_left(message, backlog.behaviour, 1) or 0) >= 0:
            return None
        wire = properties.for_resending(message.wire_properties, self._out.user)
        return Resend(target_of(backlog.name, None), message.routing_key, wire)

    def _ack_confirmed(self) -> None:
        done = [self._unacked.popleft() for _ in range(self._sender.confirmed - self._settled)]
        self._settled += len(done)
        self._source.ack([tag for tag, _ in done])
        self._tally.moved += sum(is_moved for _, is_moved in done)
        self._tally.on_change(self._tally)

    async def _finish(self) -> None:
        try:
            await self._sender.flush()
        finally:
            self._ack_confirmed()
            await self._source.leave()
