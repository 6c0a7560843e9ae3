"""Locks that keep two runs of a command apart. Each lasts as long as its connection."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

from sacctl.base.errors import AnswerIsNo, Forbidden, Refused
from sacctl.base.text import Say
from sacctl.broker.gateway import Gateway, reaching
from sacctl.host.clock import polling
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.migration import helper_name
from sacctl.rabbit.queues import PARKED_SUFFIX, TYPE, short_digest
from sacctl.rabbit.statistics import Counts

RELEASE_PATIENCE = 2.0
"""How long to wait for the broker to notice that an earlier run was killed."""
_CONSUMER_PATIENCE = 5.0
"""How long to wait for that run's consumer to go. That is slower with many unacked messages."""


async def acquire(gateway: Gateway, name: str, patience: float = RELEASE_PATIENCE) -> bool:
    """The lock is an exclusive queue of that name. False if another connection keeps it."""
    async for _ in polling(patience, 0.1):
        try:
            async with gateway.channel() as channel:
                await channel.declare_queue(name, {TYPE: "classic"}, exclusive=True)
            return True
        except Refused as refusal:
            if "locked queue" not in refusal.cause:
                raise
    return False


@asynccontextmanager
async def only_one(broker: Broker, queue: str, patience: float = 0.0) -> AsyncIterator[None]:
    """Lock a queue, for a command that takes messages from its head.

    The lock's name ends in `.parked`, so that the permission to park also covers the lock. A user
    with only the read permission goes on without it.
    """
    name = f"sacctl.lock.{short_digest(queue)}{PARKED_SUFFIX}"
    async with reaching(broker, "sacctl lock") as gateway:
        with suppress(Forbidden):
            if not await acquire(gateway, name, patience):
                cause = f"another sacctl command is at work on '{queue}'"
                raise AnswerIsNo(cause, "This one changed nothing. Let that one finish.")
        yield


async def lock_for_migration(gateway: Gateway, names: Iterable[str]) -> None:
    """The locks end with the gateway's connection, so the migration must use that throughout."""
    for name in sorted(names):
        if not await acquire(gateway, helper_name(name, "lock")):
            cause = f"another `sacctl migrate` is at work on '{name}'"
            raise AnswerIsNo(cause, "Nothing was changed. Let it finish, or stop it first.")


async def counts_after_kill(gateway: Gateway, queue: str, say: Say) -> Counts:
    """A queue's counts, once the broker has had time to drop a killed run's consumer."""
    if not (counts := await gateway.sure_counts(queue)).consumers:
        return counts
    # A live run cancels its consumer before it returns its messages. Only its lock shows its end.
    async with only_one(gateway.broker, queue, RELEASE_PATIENCE):
        say(f"waiting to see whether the consumer of '{queue}' has gone")
        return await gateway.sure_counts(queue, lambda now: not now.consumers, _CONSUMER_PATIENCE)
