"""Declares the drill's own queue, and lifts its delivery limit if the workers stop at it."""

import asyncio
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sacctl.base.durations import format_duration
from sacctl.base.errors import BadUsage, BrokerError, CannotTell, Conflict, Unknown, WrongKind
from sacctl.broker import properties
from sacctl.broker.gateway import Gateway, declare_durable, reaching
from sacctl.drill.conduct import TheirDeclaration
from sacctl.drill.crew import Crew
from sacctl.drill.member import Testbed
from sacctl.drill.plan import Setup
from sacctl.host.loop import within
from sacctl.lifecycle.declare import Declaration, declare
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.policies import copies
from sacctl.rabbit.queues import (
    HASH_EXCHANGE,
    PARTITIONS,
    SAC,
    TYPE,
    Queue,
    target_of,
)
from sacctl.status.logic.evidence import Evidence

EXPIRES_MS = 120_000
CONSUMER_TIMEOUT = "x-consumer-timeout"
_DEAD_LETTERS = "x-dead-letter-"
_DEFAULT_TICK = 60.0
_SHORTEN_TICK = "rabbitmqctl eval 'application:set_env(rabbit, channel_tick_interval, 100).'"
RETURNS_IN_A_ROUND = 10
"""An upper bound on what one round's fault, peek and handovers add to a message's returns."""
_EMPTY_COUNTS, _BETWEEN_COUNTS = 6, 0.5
"""Workers have stopped if this many counts in a row show no consumer. A resubscribe is quicker."""


def setup_for(declared: TheirDeclaration, setup: Setup) -> Setup:
    """Take the queue type from the consumer. If it names none, --type acts as the default."""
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
    broker: Broker, setup: Setup, name: str, declared: TheirDeclaration | None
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
    declared: TheirDeclaration, gateway: Gateway, setup: Setup, name: str, ours: dict[str, Any]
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
    """Probe with a message that times out at once, as no client can read the tick interval."""
    channel, lost = await gateway.link.channel(), asyncio.Event()
    channel.on_lost = lambda _: lost.set()
    await channel.declare_queue(queue, {TYPE: "classic", CONSUMER_TIMEOUT: 1}, exclusive=True)
    await channel.consume(queue, lambda _: None)
    channel.send(channel.frames("", queue, properties.encode(), b"", False))
    if not await within(patience + 2 * gateway.link.round_trip, lost.wait()):
        return False
    if channel.failure and not isinstance(channel.failure, Conflict):
        raise channel.failure
    return True


class LimitLifter:
    """Lifts the delivery limit by policy, once workers unsubscribe because a message nears it."""

    def __init__(self, testbed: Testbed, crew: Crew, evidence: Evidence) -> None:
        limit = evidence.behaviour.delivery_limit if testbed.setup.app_defaults else None
        if testbed.declared:
            limit = evidence.behaviour.visible_delivery_limit
        if isinstance(limit, Unknown):
            raise BadUsage(
                "--app-defaults needs the queue's delivery limit, and its policy cannot be read",
                "Check --api, and that the user has the management tag.",
            )
        # A consumer's own queue is drilled as it is: what its limit drops is a real loss.
        if limit is not None and limit < RETURNS_IN_A_ROUND and not testbed.declared:
            raise BadUsage(
                f"a policy sets a delivery limit of {limit}, which the drill's faults could use up",
                f"Drill in a vhost where it is {RETURNS_IN_A_ROUND} or more.",
            )
        self.returns = limit
        """How many returns a message survives. None if there is no limit, or it was lifted."""
        self.is_lifted = self._may_have_policy = False
        self.failure: CannotTell | None = None
        """If set, the workers have stopped for good, so all that is unhandled must be queued."""
        self._testbed, self._crew, self._queue = testbed, crew, evidence.queue

    async def lift_when_workers_stop(self) -> None:
        while self.returns is not None and not (self.failure or self._testbed.setup.worker):
            await asyncio.sleep(_BETWEEN_COUNTS)
            if self._crew.recent_returns >= self.returns / 2 and await self._is_line_empty():
                await self._lift()

    async def remove_policy(self) -> None:
        if self._may_have_policy:
            delete = self._testbed.survey.management.delete_policy
            with suppress(BrokerError):  # A leftover policy matches no other queue.
                await delete(self._queue.vhost, self._queue.name)

    async def _is_line_empty(self) -> bool:
        with suppress(BrokerError):
            async with reaching(self._testbed.broker, "sacctl drill") as gateway:
                for _ in range(_EMPTY_COUNTS):
                    await asyncio.sleep(_BETWEEN_COUNTS)
                    counts = await gateway.sure_counts(self._queue.name)
                    if counts.consumers or not counts.ready:
                        return False
                return True
        return False

    async def _lift(self) -> None:
        ((policy, _),) = copies([(Behaviour(self._queue, ()), ["delivery-limit"], False)])
        self._may_have_policy = True
        try:
            put = self._testbed.survey.management.set_policy
            await put(self._queue.vhost, replace(policy, name=self._queue.name))
        except BrokerError as error:
            cause = "the workers stopped short of the delivery limit, and no policy could lift it"
            self.failure = CannotTell(f"{cause} ({error.cause})")
        else:
            self.returns, self.is_lifted = None, True
