"""Read the first messages of a plain queue that nobody consumes, and leave it in its order."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from hashlib import sha256

from sacctl.base.errors import SacctlError, known
from sacctl.broker.gateway import Gateway, reaching
from sacctl.broker.link import Link
from sacctl.broker.locks import only_one
from sacctl.broker.taking import Arrivals
from sacctl.messages.safety import require_alone
from sacctl.messages.visit import Visit
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.identity import VISITOR_TAG
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.returns import LARGEST_PREFETCH, Lap, times_returned

PATIENCE = 10.0
_OUT_OF_ORDER = "Nothing is lost, but its returned messages may be out of order now."


class GrowingLap(Lap):
    """A lap whose steps grow to the list's known length, as there is no other consumer.

    A small `peek` thus goes round a long list of returns in a few steps, without lengthening it.
    """

    def take(self, deliveries: Iterable[Delivery]) -> None:
        super().take(deliveries)
        if self.wanted:
            rest = self._passed if self.length is None else -self._passed % self.length
            self.wanted = min(rest, LARGEST_PREFETCH)


class _Taken(Arrivals):
    """The list of returned messages can be long, so a digest stands in for each body."""

    def __init__(self, link: Link, shown: int) -> None:
        super().__init__(link)
        self.whole: list[Delivery] = []
        self._shown = shown

    def add(self, deliveries: list[Delivery]) -> None:
        self.whole += deliveries[: self._shown - len(self.whole)]
        super().add([replace(each, body=sha256(each.body).digest()) for each in deliveries])


async def read_head(broker: Broker, visit: Visit) -> list[Delivery]:
    behaviour = visit.observation.evidence.behaviour
    # A classic queue puts each message back in its place, whoever else has taken some.
    lock = only_one(broker, visit.queue) if behaviour.may_be_quorum else nullcontext()
    async with lock, reaching(broker, "sacctl look") as gateway:
        before = await gateway.sure_counts(visit.queue)
        require_alone(visit.queue, before.consumers)
        if not before.ready:
            return []
        taken = await _take_and_return(
            gateway, behaviour, visit.prefetch, before.ready, visit.count
        )
        held = taken.deliveries
        is_partial = 0 < visit.prefetch <= len(held) < before.ready
        if behaviour.may_be_quorum and is_partial and times_returned(held[-1]) is not None:
            await _go_round(gateway, behaviour, held)
        return taken.whole


async def _go_round(gateway: Gateway, behaviour: Behaviour, held: list[Delivery]) -> None:
    """Each step closes before the next subscribes, or a plain queue would serve both at once."""
    lap, queue = GrowingLap(held), behaviour.queue.name
    try:
        while lap.wanted:
            counts = await gateway.sure_counts(queue, lambda counts: not counts.consumers)
            require_alone(queue, counts.consumers)
            taken = (
                await _take_and_return(gateway, behaviour, lap.wanted, counts.ready)
            ).deliveries
            if len(taken) < lap.wanted:  # The rest has expired.
                return
            lap.take(taken)
    except SacctlError as error:
        error.advice = (_OUT_OF_ORDER, *error.advice)
        raise


async def _take_and_return(
    gateway: Gateway, behaviour: Behaviour, prefetch: int, ready: int, shown: int = 0
) -> _Taken:
    queue, arrivals = behaviour.queue.name, _Taken(gateway.link, shown)
    async with gateway.channel() as channel:
        arguments = behaviour.without_timeout
        await channel.consume(
            queue, arrivals.add, prefetch, consumer_tag=VISITOR_TAG, arguments=arguments
        )
        require_alone(queue, known(await channel.counts(queue)).consumers - 1)
        # Fewer come only if some have expired since they were counted.
        await arrivals.reaches(min(prefetch or ready, ready), PATIENCE)
        if channel.failure:
            raise channel.failure
    return arrivals
