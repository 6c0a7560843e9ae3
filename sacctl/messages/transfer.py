"""One pass over a backlog. Each copy is confirmed before its original is acked."""

from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from sacctl.base.errors import SacctlError
from sacctl.base.text import Say
from sacctl.base.unknown import Unknown, known
from sacctl.broker import properties
from sacctl.broker.gateway import LONG_PATIENCE, Gateway, reaching
from sacctl.broker.link import Link
from sacctl.broker.locks import RELEASE_PATIENCE, counts_after_kill, only_one
from sacctl.broker.sender import Copy, Sender
from sacctl.broker.source import Backlog, Source, taken
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.headroom import returns_left
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.queues import Target, refuse_stream, target_of

SLOW_HEARTBEAT = 60
"""Long, because the source's connection is not read while the goal is slow to confirm."""
ACKS_AT_ONCE = 100

Choose = Callable[[Delivery, str | None], Awaitable[Copy | None]]
"""Given a message and the user who would publish it, returns its copy, or None to skip it."""


@dataclass
class Tally:
    moved: int = 0
    passed: int = 0
    is_cut_short: bool = False
    """Whether skipped messages filled the prefetch while others were still unseen."""
    on_change: Callable[["Tally"], None] = field(default=lambda _: None, repr=False)


@dataclass(frozen=True)
class Transfer:
    backlog: Backlog
    goal: Target
    choose: Choose
    most: int
    may_pass: bool = False
    one_by_one: bool = False
    """Confirm and ack each message singly, so that a kill leaves at most one in both queues."""
    is_forced: bool = False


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


async def carry_out(broker: Broker, transfer: Transfer, tally: Tally) -> None:
    """`tally` is accurate even after a failure."""
    backlog = transfer.backlog
    # Publishing has its own connection, as an alarm that blocks it must not hold up acks.
    async with (
        only_one(broker, backlog.name, RELEASE_PATIENCE),
        reaching(broker, "sacctl transfer") as out,
        reaching(broker, "sacctl transfer", SLOW_HEARTBEAT) as gateway,
    ):
        window = backlog.window(None if transfer.may_pass else transfer.most)
        source = Source(await gateway.link.channel(), backlog, window)
        sender = Sender(out, transfer.goal, transfer.one_by_one, transfer.is_forced)
        await sender.open()
        await _Pass(transfer, source, sender, out.link, tally).run()


class _Pass:
    def __init__(
        self, transfer: Transfer, source: Source, sender: Sender, out: Link, tally: Tally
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
            chosen, self._tally.passed = chosen + bool(copy), self._tally.passed + (not copy)
            if sent := copy or self._rescue(message):
                self._unacked.append((message.tag, copy is not None))
                await self._sender.send(sent, message.body)
            else:
                passed += 1
            if transfer.one_by_one or source.seen % ACKS_AT_ONCE == 0:
                self._ack_confirmed()
        self._tally.is_cut_short = chosen < transfer.most and source.seen < transfer.backlog.waiting

    def _rescue(self, message: Delivery) -> Copy | None:
        """If requeueing a skipped message would drop it, copy it to its own queue's tail."""
        backlog = self._transfer.backlog
        if (returns_left(message, backlog.behaviour, 1) or 0) >= 0:
            return None
        wire = properties.for_resending(message.wire_properties, self._out.user)
        return Copy(target_of(backlog.name, None), message.routing_key, wire)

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
