"""Guards the delivery limit of a queue when a run is to send back all of its messages.

Such a run requeues nothing, unless it fails or meets another queue's dead letters, which no count
shows beforehand. So it sets a mark, and removes it only if it has requeued nothing. That mark
keeps further runs from using up the limit.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sacctl.broker.link import Link, connected
from sacctl.core.behaviour import Behaviour
from sacctl.core.endpoints import Broker
from sacctl.core.errors import AnswerIsNo, CannotTell
from sacctl.core.queues import replay_name
from sacctl.core.visits import require_harmless
from sacctl.ops.locate import has_exchange
from sacctl.ops.transfer.run import Tally
from sacctl.ops.transfer.source import Backlog


def _mark(queue: str) -> str:
    return f"{replay_name(queue)}.returned"


async def require_may_take(link: Link, backlog: Backlog, takes_all: bool) -> None:
    if backlog.counts_returns and takes_all:
        await _require_one_return(link, backlog.behaviour)
    else:
        require_harmless(backlog.behaviour)


async def _require_one_return(link: Link, behaviour: Behaviour) -> None:
    queue = behaviour.queue
    if behaviour.visible_delivery_limit == 0 or behaviour.delays_returns:
        require_harmless(behaviour)
    if await has_exchange(link, _mark(queue.name)):
        try:
            require_harmless(behaviour)
        except (AnswerIsNo, CannotTell) as refusal:
            raise AnswerIsNo(
                f"an earlier replay has returned messages to '{queue.name}': {refusal.cause}",
                f"Deleting the exchange '{_mark(queue.name)}' allows one more run.",
                *refusal.advice,
            ) from None


@asynccontextmanager
async def allowing_one_return(
    broker: Broker, backlog: Backlog, tally: Tally
) -> AsyncIterator[None]:
    if not backlog.behaviour.may_be_quorum:
        yield
        return
    async with connected(broker, "sacctl replay") as link, link.borrowed() as channel:
        mark = _mark(backlog.name)
        if backlog.counts_returns:
            await channel.declare_exchange(mark, "fanout", durable=True, internal=True)
        yield
        if not (backlog.counts_returns and tally.passed):
            await channel.delete_exchange(mark)
