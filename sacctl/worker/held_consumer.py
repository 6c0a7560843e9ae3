"""The worker's use of `QUEUE.held`, where `--hold` keeps copies of the held keys' messages.

`HeldConsumer` reads and acks the copies. `HeldQueues` writes them, checks that queue's settings,
and keeps the mark that tells other workers that a queue has held keys.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from sacctl.base.errors import (
    BadUsage,
    CannotTell,
    Forbidden,
    Missing,
    SacctlError,
    Unknown,
    Unreachable,
)
from sacctl.base.text import Say, warning
from sacctl.broker import held_format
from sacctl.broker.control_exchange import Asker
from sacctl.broker.copier import Copier, declare_held
from sacctl.broker.gateway import Gateway, SideConnection
from sacctl.broker.link import Channel, Link
from sacctl.broker.markers import has_marker, remove_marker, set_marker
from sacctl.host.clock import polling
from sacctl.host.loop import start, together
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.fields import LARGEST_BUILT
from sacctl.rabbit.held_records import Arrival, Copy, losing_settings, stored_key
from sacctl.rabbit.markers import Marker
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.protocol import Ask
from sacctl.rabbit.queues import Queue, check_name, held_name
from sacctl.rabbit.returns import LARGEST_PREFETCH
from sacctl.rabbit.statistics import Statistics
from sacctl.worker.acks import Acks
from sacctl.worker.key_reader import KeyReader
from sacctl.worker.logic import actions, events
from sacctl.worker.logic.actions import Ack, Subscribe
from sacctl.worker.logic.events import Event
from sacctl.worker.logic.options import Options

LEADER_PATIENCE = 10.0
"""How long to retry while `QUEUE.held` is being deleted or has no leader.
We do not give up at once, as we may have the only copies of its messages."""
WATCH_INTERVAL = 2.0
"""How often to check that a quorum queue still exists. Two checks must agree, as deliveries lag."""


@dataclass(frozen=True)
class Shared:
    """What all of a worker's consumers share."""

    options: Options
    keys: KeyReader
    spare: SideConnection
    report: Callable[[Event], None]


class HeldConsumer:
    def __init__(
        self, link: Link, wanted: Subscribe, shared: Shared, on_lost: Callable[[SacctlError], None]
    ) -> None:
        self._link, self._tag, self._behaviour = link, wanted.tag, wanted.behaviour
        self._options, self._keys, self._report = shared.options, shared.keys, shared.report
        self._spare, self._on_lost = shared.spare, on_lost
        self._queue = held_name(wanted.behaviour.queue.name)
        self._home = held_format.home_of(link.cluster, link.vhost, self._queue)
        self._channel: Channel | None = None
        self._unreported: deque[tuple[list[Arrival], list[tuple[Copy, str | None]]]] = deque()
        """Batches of arrivals. Each lists the copies whose keys are reread, with the stored key."""

    async def subscribe(self) -> None:
        self._has_acked, self._unacked = False, 0
        await declare_held(Gateway.over(self._link), self._behaviour.queue)
        self._channel = channel = await self._link.channel()
        self._acks = Acks(channel, LARGEST_PREFETCH)
        self._deliveries = self._expected = 0
        try:
            await channel.consume(
                self._queue,
                self._on_deliveries,
                prefetch=LARGEST_PREFETCH,
                consumer_tag=self._tag,
                arguments=self._behaviour.without_timeout,
            )
        except Missing as failure:
            raise Unreachable(failure.cause) from None
        channel.on_lost = self._lose
        if channel.failure or channel.is_cancelled:
            raise Unreachable(f"'{self._queue}' has been deleted")
        if self._behaviour.may_be_quorum:
            start(self._watch(channel))

    async def rejoin(self) -> None:
        async for _ in polling(LEADER_PATIENCE, 0.2):
            if self._channel:
                await self._channel.close()
            try:
                if self._behaviour.may_be_quorum:  # Try subscribing on the spare connection first.
                    await declare_held(Gateway.over(self._link), self._behaviour.queue)
                    await self._commit_subscription()
                await self.subscribe()
            except SacctlError as error:
                failure = error
            else:
                return self._report(events.HeldRejoined(self._tag))
            if self._link.failure:
                break
        return self._on_lost(Unreachable(failure.cause))

    async def _commit_subscription(self) -> None:
        """Return once a majority of a quorum queue has applied all that was sent to it before.

        This uses a spare connection, since RabbitMQ closes the connection if the queue is being
        deleted or declared. Losing ours would lose the only copies of the held messages.
        """
        async with (await self._spare.connected(self._link.index)).borrowed() as channel:
            tag = self._options.identity.proof_tag
            await channel.commit_subscription(self._queue, tag, LARGEST_PREFETCH)

    def ack(self, tags: list[int]) -> None:
        self._has_acked, self._unacked = True, self._unacked - len(tags)
        self._acks.note_unacked(self._unacked)
        self._acks.add(Ack(self._tag, tags[0], len(tags), False, False, tags[1:]))

    async def settle(self) -> None:
        channel = self._channel
        assert channel
        self._has_acked = False
        self._acks.flush()
        async for _ in polling(LEADER_PATIENCE, 0.1):
            try:
                await channel.counts(self._queue)
                # Twice, as the channel may delay acks until its earlier ones are committed.
                for _ in range(2 * self._behaviour.may_be_quorum):
                    await self._commit_subscription()
            except SacctlError as error:
                failure = error
            else:
                return
            if channel.is_cancelled or isinstance(failure, Missing):
                return  # Nothing comes back from a queue that has been deleted.
            if channel.failure:
                break
        raise failure

    async def follow(self, write: Awaitable[bool], messages: int) -> None:
        """Await `write`. If it returns True, `_watch` expects that many more deliveries."""
        channel, wanted = self._channel, self._deliveries + messages
        if await write and channel is self._channel:
            self._expected = wanted

    async def _watch(self, channel: Channel) -> None:
        """Poll a quorum queue, as it sends no cancel if it is deleted while it has no leader.

        If it is missing, asking closes the channel. If it has been redeclared, it has messages
        and no consumer, or it does not deliver what we wrote.
        """
        doubted_at = None
        while True:
            await asyncio.sleep(WATCH_INTERVAL)
            if not channel.on_lost:
                return None
            try:
                # The answer arrives after any deliveries that are already on their way.
                counts = await channel.counts(self._queue)
            except SacctlError:
                return None  # The channel has closed, and `_lose` has reported it.
            if isinstance(counts, Unknown) or counts.is_blank:
                doubted_at = None  # It may have no leader.
            elif counts.consumers and self._deliveries >= self._expected:
                doubted_at = None
            elif doubted_at == self._deliveries:
                return channel.take_as_cancelled()
            else:
                doubted_at = self._deliveries

    def stop_receiving(self) -> None:
        self._unreported.clear()
        if channel := self._channel:
            channel.on_lost = None
            channel.take_as_cancelled()

    async def leave(self) -> None:
        if channel := self._channel:
            if self._has_acked and not (channel.failure or channel.is_cancelled):
                with suppress(SacctlError):
                    await self.settle()
            await channel.close()

    def _on_deliveries(self, deliveries: list[Delivery]) -> None:
        self._unacked += len(deliveries)
        self._deliveries += len(deliveries)
        if self._link.version < (4, 3):
            self._acks.pause_timeout(True)
        try:
            arrivals = held_format.decode(deliveries, self._queue, self._home)
        except SacctlError as failure:
            self._on_lost(failure)
            return
        copies = (each.content for each in arrivals if isinstance(each.content, Copy))
        reread = [(c, c.message.key) for c in copies if c.key_fields != self._options.key]
        self._unreported.append((arrivals, reread))
        self._keys.read([copy.message for copy, _ in reread], self._report_arrivals)
        self._report_arrivals()

    def _report_arrivals(self) -> None:
        while self._unreported:
            arrivals, reread = self._unreported[0]
            if reread and reread[-1][0].message.key_is_unread:
                return
            self._unreported.popleft()
            for copy, key in reread:
                if copy.message.key is None and len(copy.message.body) > LARGEST_BUILT:
                    copy.message.key = key  # 0.3.0 read keys from bodies that are too large now.
                if copy.key_fields is None and stored_key(copy.message.key) == stored_key(key):
                    copy.key_fields = self._options.key
            self._report(events.HeldArrived(self._tag, arrivals))

    def _lose(self, failure: SacctlError) -> None:
        channel = self._channel
        assert channel
        self._unreported.clear()
        if not self._link.failure and (channel.is_cancelled or isinstance(failure, Missing)):
            channel.on_lost = None
            self._report(events.HeldCancelled(self._tag))
        else:
            self._on_lost(failure)


class HeldQueues:
    def __init__(
        self, broker: Broker, options: Options, report: Callable[[Event], None], say: Say
    ) -> None:
        self._options, self._report, self._say = options, report, say
        purpose = f"sacctl holding for {options.identity.name}"
        self._writer = Copier(
            broker, purpose, lambda why: say(warning(f"cannot hold keys yet: {why}"))
        )
        self._in_order = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._gateway: Gateway | None = None
        self._has_warned = False

    async def mark(
        self, link: Link, queue: Queue, action: actions.ReadHeldMark | actions.SetHeldMark
    ) -> None:
        async with self._in_order[queue.name]:
            try:
                if isinstance(action, actions.SetHeldMark):
                    change = set_marker if action.is_marked else remove_marker
                    await change(link, Marker.HELD, queue.name)
                    answer = events.HeldMark(action.tag, action.is_marked)
                else:
                    answer = events.HeldMark(action.tag, await self._is_marked(link, queue))
            except SacctlError as failure:
                advice = failure.advice if isinstance(action, actions.ReadHeldMark) else ()
                answer = events.HeldMark(action.tag, None, ". ".join([failure.cause, *advice]))
            if not link.failure:
                self._report(answer)

    async def write(self, link: Link, queue: Queue, action: actions.WriteHeld) -> bool:
        """True if the contents are in the queue, and should be delivered to this worker."""
        try:
            await self._writer.hold(queue.name, action.contents, link.index, not action.is_active)
        except SacctlError as failure:
            self._report(events.HeldWritten(action.tag, failure.cause))
            return False
        self._report(events.HeldWritten(action.tag, None))
        return action.is_active

    async def look(
        self, link: Link, queue: Queue, action: actions.LookForHeldKeys, asker: Asker | None
    ) -> None:
        if action.after:
            await asyncio.sleep(action.after)
        seen = events.HeldKeysSeen(action.tag, action.asked, None)
        try:
            found = await together(self._is_marked(link, queue), self._has_copies(link, queue))
            seen.is_held = any(found)
        except SacctlError as failure:
            seen.cause = ". ".join([failure.cause, *failure.advice])
        if seen.is_held and self._options.hold and asker and asker.usable:
            for answer in await asker.ask(queue.topics, Ask(), None, asker.patience(0.3)):
                seat = answer.seat(queue.name)
                if seat and seat.held_keys and seat.held_keys.keys:
                    seen.key = answer.report.key
        if not link.failure:
            self._report(seen)

    async def inspect(self, link: Link, queue: Queue, action: actions.InspectHeld) -> None:
        found = await self._gateway_over(link).statistics((held_name(queue.name), queue.name))
        if isinstance(found, Unknown) or not found[0].queue.policy_is_known:
            cause = found.cause if isinstance(found, Unknown) else "its policy is not known yet"
            risk = f"without the management API, a policy could drop messages unseen ({cause})"
            self._report(events.HeldInspected(action.tag, risk, may_limit=True, is_known=False))
            return
        held, main = (Behaviour(each.queue, link.version) for each in found)
        risks = (
            f"{each.message}. To lift that: {each.fix}" for each in losing_settings(held, main)
        )
        has_limit = held.delivery_limit is not None
        has_ttl = held.setting("message-ttl") is not None
        self._report(events.HeldInspected(action.tag, next(risks, None), has_limit, has_ttl))

    async def close(self) -> None:
        await self._writer.close()

    def _gateway_over(self, link: Link) -> Gateway:
        if self._gateway is None or self._gateway.link is not link:
            self._gateway = Gateway.over(link)
        return self._gateway

    async def _has_copies(self, link: Link, queue: Queue) -> bool:
        """Whether copies wait in `QUEUE.held`. That reveals held keys if the mark was deleted."""
        gateway, name = self._gateway_over(link), held_name(queue.name)
        try:
            counts = await gateway.counts(check_name(name))
        except (BadUsage, Missing):
            return False
        except Forbidden:
            counts = Unknown(CannotTell(f"the user may not read '{name}'"))
        # A copy is followed by a commit, so a lone message is only a leftover probe or commit.
        if not isinstance(counts, Unknown) and counts.ready < 2:
            return False
        listed = await gateway.ask(lambda api: api.own_counts(link.vhost, name))
        if not (isinstance(listed, Statistics) and listed.queue.holds_for):
            return False
        return not isinstance(counts, Unknown) or (listed.ready or 0) >= 2

    async def _is_marked(self, link: Link, queue: Queue) -> bool:
        is_marked = await has_marker(self._gateway_over(link), Marker.HELD, queue.name)
        if not isinstance(is_marked, Unknown):
            return is_marked
        # A worker that is set up to do without the API would otherwise wait for ever.
        if self._options.hold or not (self._options.assume_sac or queue.is_read_over_amqp):
            raise is_marked.error
        if not self._has_warned:
            self._has_warned = True
            self._say(warning(f"this worker would not notice held keys: {is_marked.cause}"))
        return False
