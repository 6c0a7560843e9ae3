"""Guards the delivery limit of a queue when a run is to send back all of its messages.

Such a run requeues nothing, unless it fails or meets another queue's dead letters, which no count
shows beforehand. So it sets a mark, and removes it only if it has requeued nothing. That mark
keeps further runs from using up the limit.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sacctl.base.errors import AnswerIsNo, CannotTell
from sacctl.base.unknown import known
from sacctl.broker.gateway import Gateway
from sacctl.broker.markers import has_marker, remove_marker, set_marker
from sacctl.broker.source import Backlog
from sacctl.messages.safety import require_harmless
from sacctl.messages.transfer import Tally
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.markers import Marker


async def require_may_take(gateway: Gateway, backlog: Backlog, takes_all: bool) -> None:
    if backlog.counts_returns and takes_all:
        await _require_one_return(gateway, backlog.behaviour)
    else:
        require_harmless(backlog.behaviour)


async def _require_one_return(gateway: Gateway, behaviour: Behaviour) -> None:
    queue = behaviour.queue
    if behaviour.visible_delivery_limit == 0 or behaviour.delays_returns:
        require_harmless(behaviour)
    if known(await has_marker(gateway, Marker.RETURNED, queue.name)):
        try:
            require_harmless(behaviour)
        except (AnswerIsNo, CannotTell) as refusal:
            marker = Marker.RETURNED.name_for(queue.name)
            raise AnswerIsNo(
                f"an earlier replay has returned messages to '{queue.name}': {refusal.cause}",
                f"Deleting the exchange '{marker}' allows one more run.",
                *refusal.advice,
            ) from None


@asynccontextmanager
async def allowing_one_return(
    gateway: Gateway, backlog: Backlog, tally: Tally
) -> AsyncIterator[None]:
    if backlog.counts_returns:
        await set_marker(gateway.link, Marker.RETURNED, backlog.name)
    yield
    if backlog.behaviour.may_be_quorum and not (backlog.counts_returns and tally.passed):
        await remove_marker(gateway.link, Marker.RETURNED, backlog.name)
