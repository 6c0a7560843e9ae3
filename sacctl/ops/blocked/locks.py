"""Keeps two commands from working on the head of one queue at once."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from hashlib import sha256

from sacctl.broker.link import connected
from sacctl.core.endpoints import Broker
from sacctl.core.errors import AnswerIsNo, Forbidden, Refused
from sacctl.core.queues import PARKED_SUFFIX, TYPE


@asynccontextmanager
async def only_one(broker: Broker, verb: str, queue: str) -> AsyncIterator[None]:
    """The lock is an exclusive queue, so it ends with its holder's connection, also at a kill.

    Its name ends as a parked queue's does, so that whoever may park may also lock. A user who may
    only read goes on without it.
    """
    name = f"sacctl.lock.{sha256(queue.encode()).hexdigest()[:16]}{PARKED_SUFFIX}"
    async with connected(broker, f"sacctl {verb}") as link:
        try:
            async with link.borrowed() as channel:
                await channel.declare_queue(name, {TYPE: "classic"}, exclusive=True)
        except Forbidden:
            pass
        except Refused as refusal:
            if "locked queue" not in refusal.cause:
                raise
            cause = f"another `sacctl {verb}` is at work on '{queue}'"
            raise AnswerIsNo(cause, "This one changed nothing. Let that one finish.") from None
        yield
