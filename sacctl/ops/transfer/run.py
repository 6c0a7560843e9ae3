"""One pass over a backlog. Each copy is confirmed before its original is acked."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from sacctl.broker import properties
from sacctl.broker.link import Link, connected
from sacctl.core.behaviour import Behaviour
from sacctl.core.endpoints import Broker
from sacctl.core.errors import CannotTell, SacctlError
from sacctl.core.messages import Delivery
from sacctl.core.queues import Target, refuse_stream, target_of
from sacctl.core.text import Say
from sacctl.core.working.headroom import returns_left
from sacctl.ops.locate import ONLY_API_PATIENCE, settings_of, statistics_of
from sacctl.ops.locks import RELEASE_PATIENCE, counts_after_kill, only_one
from sacctl.ops.transfer.sender import Copy, Sender
from sacctl.ops.transfer.source import Backlog, Source, taken

SLOW_HEARTBEAT = 60
"""Long, because the source's connection is not read while the goal is slow to confirm."""
ACKS_AT_ONCE = 100

Choose = Callable[[Delivery, str | None], Copy | None]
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
    trusts_unknown: bool = False


async def find_backlog(broker: Broker, link: Link, queue: str, say: Say) -> Backlog:
    counts = await counts_after_kill(broker, link, queue, say)
    statistics = await statistics_of(broker, link, (queue,), ONLY_API_PATIENCE)
    (settings,) = [each.queue for each in statistics] or await settings_of(broker, link, (queue,))
    if settings is None or counts.tells_nothing:
        cause = f"cannot tell what kind of queue '{queue}' is, or what it holds"
        raise CannotTell(cause, "Nothing was moved. See `sacctl status`.")
    refuse_stream(settings)
    if counts.consumers:
        raise taken(queue)
    returned = statistics[0].returned if statistics else None
    return Backlog(Behaviour(settings, link.version), counts.ready, returned)


async def carry_out(broker: Broker, transfer: Transfer, tally: Tally) -> None:
    """`tally` is accurate even after a failure."""
    backlog = transfer.backlog
    # Publishing has its own connection, as an alarm that blocks it must not hold up acks.
    async with (
        only_one(broker, backlog.name, RELEASE_PATIENCE),
        connected(broker, "sacctl transfer") as out,
        connected(broker, "sacctl transfer", SLOW_HEARTBEAT) as link,
    ):
        window = backlog.window(None if transfer.may_pass else transfer.most)
        source = Source(await link.channel(), backlog, window)
        sender = Sender(broker, out, transfer.goal, transfer.one_by_one, transfer.trusts_unknown)
        await sender.open()
        await _Pass(transfer, source, sender, out, tally).run()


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
            copy = transfer.choose(message, self._out.user)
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
