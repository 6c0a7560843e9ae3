"""Send parked messages back to the tail of the queue that they came from."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from sacctl.broker import properties
from sacctl.broker.arrivals import Arrivals
from sacctl.broker.link import Channel, Link, connected
from sacctl.broker.outbox import Outbox
from sacctl.core.behaviour import Behaviour
from sacctl.core.endpoints import Broker
from sacctl.core.errors import AnswerIsNo, CannotTell, Missing, SacctlError
from sacctl.core.identity import VISITOR_TAG
from sacctl.core.messages import Delivery
from sacctl.core.observing.statistics import Statistics
from sacctl.core.queues import Queue, parked_name, target_of
from sacctl.core.visits import require_harmless, require_keeps
from sacctl.ops.blocked.parked_queue import CONFIRM_TIMEOUT
from sacctl.ops.locate import find_target, settings_of, statistics_of

WINDOW = 2000
"""Always the same, so that it covers whatever an earlier run has returned to a quorum queue."""
PATIENCE = 3.0


@dataclass(frozen=True)
class Lot:
    """A queue's parked messages."""

    queue: str
    settings: Queue
    waiting: int


async def find_lots(broker: Broker, name: str) -> list[Lot]:
    """Those that are not empty."""
    lots = []
    async with connected(broker, "sacctl replay") as link:
        for queue in (await find_target(broker, link, name)).queues:
            lot = parked_name(queue)
            try:
                counts = await link.counts(lot)
            except Missing:
                continue
            (settings,) = await settings_of(broker, link, (lot,))
            if settings is None or counts.tells_nothing:
                cause = f"cannot tell what kind of queue '{lot}' is, or what it holds"
                raise CannotTell(cause, "Nothing was replayed. See `sacctl status`.")
            if counts.consumers:
                raise _taken(lot)
            if counts.ready:
                require_harmless(Behaviour(settings, link.version))
                lots.append(Lot(queue, settings, counts.ready))
    return lots


async def replay(
    broker: Broker, lot: Lot, most: int, message_id: str | None, on_each: Callable[[Delivery], None]
) -> None:
    """Each is confirmed on its queue before it is acked on the lot, and before the next is sent."""
    name = lot.settings.name
    # Publishing has its own connection, as an alarm that blocks it must not hold up acks.
    async with (
        connected(broker, "sacctl replay") as link,
        connected(broker, "sacctl replay") as out,
    ):
        channel, arrivals = await link.channel(), Arrivals(link)
        await channel.set_prefetch(WINDOW)
        arguments = Behaviour(lot.settings, link.version).without_timeout
        await channel.consume(name, arrivals.add, consumer_tag=VISITOR_TAG, arguments=arguments)
        if not await arrivals.reaches(1, PATIENCE):
            raise channel.failure or _taken(name)
        # Only now that we are the lot's active consumer is its exchange ours alone.
        exchange = await _open_way(out, lot.queue)
        try:
            outbox = Outbox(target_of(lot.queue, None), "", CONFIRM_TIMEOUT)
            await outbox.open(out)
            goals, sent = await statistics_of(broker, out, (lot.queue,)), 0
            # No more than were there, since a worker may park them again at once.
            for _ in range(min(lot.waiting, WINDOW) if message_id is not None else lot.waiting):
                if not most or not await arrivals.reaches(1, PATIENCE):
                    break
                message = arrivals.deliveries.pop(0)
                if channel.failure:
                    raise channel.failure
                if message_id in (None, message.properties.get("message_id")):
                    sent += len(message.body)
                    await _require_room(out, goals, sent)
                    await _send_back(outbox, out, exchange, lot.queue, message)
                    channel.ack(message.tag)
                    on_each(message)
                    most -= 1
            await confirm_acks(channel, lot.settings, WINDOW)
        finally:
            with suppress(SacctlError):
                if not out.blocked:
                    async with out.borrowed() as own:
                        await own.delete_exchange(exchange)
                await channel.counts(name)


async def _require_room(link: Link, goals: list[Statistics], added: int) -> None:
    for goal in goals:
        if (behaviour := Behaviour(goal.queue, link.version)).drops_head is True:
            ready = (await link.counts(goal.queue.name)).ready
            require_keeps(behaviour, ready, (goal.size or 0) + added, for_long=False)


async def confirm_acks(channel: Channel, queue: Queue, prefetch: int) -> None:
    """A quorum queue's channel drops the acks that it has not passed on when it closes."""
    await channel.counts(queue.name)
    if queue.type != "classic":
        async with channel.link.borrowed() as behind:
            await behind.commit_subscription(queue.name, VISITOR_TAG, prefetch)


async def _open_way(link: Link, queue: str) -> str:
    """A fanout keeps the routing key, and ignores a CC header.

    Its name is always the same, so that the next run removes one that a kill has left.
    """
    exchange = f"sacctl.replay.{hashlib.sha256(queue.encode()).hexdigest()[:16]}"
    async with link.borrowed() as channel:
        await channel.declare_exchange(exchange, "fanout", durable=True, auto_delete=True)
        await channel.bind(queue, exchange, "")
    return exchange


async def _send_back(outbox: Outbox, link: Link, via: str, queue: str, message: Delivery) -> None:
    key = message.headers.get(f"{properties.NOTE}routing-key")
    user = link.node.login.username if link.node.login else None
    original = properties.as_before_parking(message.wire_properties, user)
    fits = isinstance(key, str) and len(key.encode()) <= 255
    outbox.send_copy(via, str(key) if fits else queue, original, message.body)
    await outbox.wait_for_room(0)


def _taken(lot: str) -> AnswerIsNo:
    return AnswerIsNo(f"another consumer is on '{lot}'", "Stop it, or let it finish.")
