"""The drill's own queue, with the settings that were asked for, where the broker has them."""

import asyncio
import math
from typing import Any

from sacctl.broker import properties
from sacctl.broker.link import Link, connected
from sacctl.core.behaviour import Behaviour
from sacctl.core.durations import format_duration
from sacctl.core.endpoints import Broker
from sacctl.core.errors import BadUsage, Conflict
from sacctl.core.queues import SAC, TYPE, Queue
from sacctl.drill.plan import Setup
from sacctl.ops.declare import Declaration, declare, declare_durable

EXPIRES_MS = 120_000
CONSUMER_TIMEOUT = "x-consumer-timeout"
_DEFAULT_TICK = 60.0
_SHORTEN_TICK = "rabbitmqctl eval 'application:set_env(rabbit, channel_tick_interval, 100).'"


async def declare_for_drill(broker: Broker, setup: Setup, name: str) -> None:
    arguments: dict[str, Any] = {} if setup.app_defaults else {"x-expires": EXPIRES_MS}
    async with connected(broker, "sacctl drill") as link:
        if timeout := setup.consumer_timeout:
            await _require_timeouts(link, Queue(name, link.vhost, setup.type), timeout)
            arguments[CONSUMER_TIMEOUT] = math.ceil(1000 * timeout)
        if setup.app_defaults:
            async with link.borrowed() as channel:
                arguments |= {SAC: True, TYPE: setup.type}
                await channel.declare_queue(name, arguments, durable=True)
        elif setup.mode == "sac":
            wanted = Declaration(name, setup.type, arguments, [], setup.partitions, True)
            await declare(broker, wanted)
        else:
            await declare_durable(link, name, setup.type, arguments)


async def _require_timeouts(link: Link, queue: Queue, timeout: float) -> None:
    if link.version < (3, 12):
        raise BadUsage(
            "a queue has a consumer timeout of its own only from RabbitMQ 3.12",
            "Leave out --consumer-timeout, and set the broker's consumer_timeout instead.",
            f"`sacctl sandbox --broker-config` takes that. Then also run: {_SHORTEN_TICK}",
        )
    if Behaviour(queue, link.version).consumer_timeout is None:
        cause = "from RabbitMQ 4.3, a classic queue has no consumer timeout"
        raise BadUsage(cause, "Give --type quorum.")
    is_checked_at_ticks = link.version < (4, 3) and timeout < _DEFAULT_TICK
    if is_checked_at_ticks and not await _times_out(link, f"{queue.name}.tick", timeout + 1):
        raise BadUsage(
            f"this broker would not notice a consumer timeout of {format_duration(timeout)}",
            "Before 4.3 it checks only at each channel_tick_interval, a minute by default.",
            f"To shorten that until the node restarts: {_SHORTEN_TICK}",
        )


async def _times_out(link: Link, queue: str, patience: float) -> bool:
    """No client can read the interval, so hold a message that is overdue at once."""
    channel, lost = await link.channel(), asyncio.Event()
    channel.on_lost = lambda _: lost.set()
    await channel.declare_queue(queue, {TYPE: "classic", CONSUMER_TIMEOUT: 1}, exclusive=True)
    await channel.consume(queue, lambda _: None)
    channel.send(channel.frames("", queue, properties.encode(), b"", False))
    try:
        async with asyncio.timeout(patience + 2 * link.round_trip):
            await lost.wait()
    except TimeoutError:
        return False
    if channel.failure and not isinstance(channel.failure, Conflict):
        raise channel.failure
    return True
