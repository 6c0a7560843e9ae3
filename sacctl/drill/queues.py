"""The drill's own queue, with the settings that were asked for, where the broker has them."""

import asyncio
import math
from dataclasses import replace
from typing import Any

from sacctl.base.durations import format_duration
from sacctl.base.errors import BadUsage, BrokerError, Conflict, WrongKind
from sacctl.broker import properties
from sacctl.broker.gateway import Gateway, reaching
from sacctl.drill.conduct import Declared
from sacctl.drill.plan import Setup
from sacctl.lifecycle.declare import Declaration, declare, declare_durable
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.queues import HASH_EXCHANGE, PARTITIONS, SAC, TYPE, Queue, target_of

EXPIRES_MS = 120_000
CONSUMER_TIMEOUT = "x-consumer-timeout"
_DEAD_LETTERS = "x-dead-letter-"
_DEFAULT_TICK = 60.0
_SHORTEN_TICK = "rabbitmqctl eval 'application:set_env(rabbit, channel_tick_interval, 100).'"


def setup_for(declared: Declared, setup: Setup) -> Setup:
    """Take the queue type from the consumer. If it gives none, --type stands for the vhost's."""
    kind = declared.arguments.get(TYPE, setup.type)
    if kind not in ("classic", "quorum"):
        cause = f"the consumer declares its queue with the type '{kind}'"
        raise WrongKind(cause, "A drill needs a classic or quorum queue.")
    if declared.arguments.get(SAC) is not True:
        raise WrongKind(
            f"the consumer declares its queue without {SAC}: true, so its instances would compete",
            "Add that argument to its declaration, as a boolean.",
            "RabbitMQ cannot add it to a queue that exists: see `sacctl migrate` for that one.",
        )
    if declared.exclusive:
        cause = "the consumer declares its queue as exclusive, so no standby could connect to it"
        raise WrongKind(cause, "Declare it as durable, and not exclusive.")
    if setup.type == "quorum" and kind != "quorum":
        cause = "the consumer declares a classic queue, and --type asks for quorum"
        raise BadUsage(cause, f"Leave out --type, or change the consumer's {TYPE}.")
    return replace(setup, type=kind)


async def declare_for_drill(
    broker: Broker, setup: Setup, name: str, declared: Declared | None
) -> None:
    expires = declared or not setup.app_defaults
    arguments: dict[str, Any] = {"x-expires": EXPIRES_MS} if expires else {}
    async with reaching(broker, "sacctl drill") as gateway:
        if timeout := setup.consumer_timeout:
            await _require_timeouts(gateway, Queue(name, gateway.vhost, setup.type), timeout)
            arguments[CONSUMER_TIMEOUT] = math.ceil(1000 * timeout)
        if declared:
            await _declare_as(declared, gateway, setup, name, arguments)
        elif setup.app_defaults:
            async with gateway.channel() as channel:
                arguments |= {SAC: True, TYPE: setup.type}
                await channel.declare_queue(name, arguments, durable=True)
        elif setup.mode == "sac":
            wanted = Declaration(name, setup.type, arguments, [], setup.partitions, True)
            await declare(broker, wanted)
        else:
            await declare_durable(gateway, name, setup.type, arguments)


async def _declare_as(
    declared: Declared, gateway: Gateway, setup: Setup, name: str, ours: dict[str, Any]
) -> None:
    """Declare as the consumer does, but without dead-lettering into the user's real queues."""
    theirs = {k: v for k, v in declared.arguments.items() if not str(k).startswith(_DEAD_LETTERS)}
    arguments, target = theirs | {TYPE: setup.type} | ours, target_of(name, setup.partitions)
    if target.is_group:
        arguments[PARTITIONS] = setup.partitions
    try:
        async with gateway.channel() as channel:
            for queue in target.queues:
                await channel.declare_queue(queue, arguments, durable=declared.durable)
                if target.is_group:
                    await channel.declare_exchange(
                        name, HASH_EXCHANGE, durable=True, auto_delete=True
                    )
                    await channel.bind(queue, name, "")
    except BrokerError as failure:
        # A broker that forbids transient queues answers one by ending the whole connection.
        if not isinstance(failure, Conflict) and "transient_nonexcl" not in failure.cause:
            raise
        raise BadUsage(
            f"RabbitMQ refuses the queue that the consumer declares: {failure.cause}",
            "Change its declaration. If that relies on the vhost's default type, give --type.",
        ) from None


async def _require_timeouts(gateway: Gateway, queue: Queue, timeout: float) -> None:
    if gateway.version < (3, 12):
        raise BadUsage(
            "a queue has a consumer timeout of its own only from RabbitMQ 3.12",
            "Leave out --consumer-timeout, and set the broker's consumer_timeout instead.",
            f"`sacctl sandbox --broker-config` takes that. Then also run: {_SHORTEN_TICK}",
        )
    if Behaviour(queue, gateway.version).consumer_timeout is None:
        cause = "from RabbitMQ 4.3, a classic queue has no consumer timeout"
        raise BadUsage(cause, "Give --type quorum.")
    is_checked_at_ticks = gateway.version < (4, 3) and timeout < _DEFAULT_TICK
    if is_checked_at_ticks and not await _times_out(gateway, f"{queue.name}.tick", timeout + 1):
        raise BadUsage(
            f"this broker would not notice a consumer timeout of {format_duration(timeout)}",
            "Before 4.3 it checks only at each channel_tick_interval, a minute by default.",
            f"To shorten that until the node restarts: {_SHORTEN_TICK}",
        )


async def _times_out(gateway: Gateway, queue: str, patience: float) -> bool:
    """Test for a timeout with a message that is overdue at once. No client can read the tick."""
    channel, lost = await gateway.link.channel(), asyncio.Event()
    channel.on_lost = lambda _: lost.set()
    await channel.declare_queue(queue, {TYPE: "classic", CONSUMER_TIMEOUT: 1}, exclusive=True)
    await channel.consume(queue, lambda _: None)
    channel.send(channel.frames("", queue, properties.encode(), b"", False))
    try:
        async with asyncio.timeout(patience + 2 * gateway.link.round_trip):
            await lost.wait()
    except TimeoutError:
        return False
    if channel.failure and not isinstance(channel.failure, Conflict):
        raise channel.failure
    return True
