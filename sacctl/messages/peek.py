"""`peek`: read the first messages of a SAC queue, or of a plain one that nobody consumes."""

from contextlib import nullcontext
from dataclasses import replace
from hashlib import sha256

from sacctl.base.errors import advising, known
from sacctl.base.text import counted
from sacctl.broker.gateway import Gateway, reaching
from sacctl.broker.link import Link
from sacctl.broker.locks import only_one
from sacctl.broker.taking import Arrivals, subscribe_as_visitor
from sacctl.messages.safety import require_alone
from sacctl.messages.visit import Visit, VisitRequest, planned, taking_head
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.returns import Lap, times_returned

_DELIVERY_PATIENCE = 10.0
_OUT_OF_ORDER = "Nothing is lost, but its returned messages may be out of order now."


async def peek_at_head(
    request: VisitRequest, count: int
) -> tuple[Visit, list[Delivery], list[str]]:
    """Return the visit, the messages, and a hint about `--held` if keys are held."""
    async with planned(request, count, to_park=False) as (survey, visit, hint):
        if visit.is_plain:
            return visit, await _read_plain_queue(visit), hint
        async with taking_head(survey, visit, ask=True) as head:
            return visit, head.messages if head else [], hint


async def _read_plain_queue(visit: Visit) -> list[Delivery]:
    if visit.is_empty and visit.observation.evidence.live:
        return []
    most = counted(visit.prefetch, "message") if visit.prefetch else "all messages"
    plan = f"Plan: take up to {most} from '{visit.queue}', and give them back in their order."
    visit.request.say(plan)
    await visit.request.ask_to_go_on()
    broker, behaviour = visit.request.broker, visit.observation.evidence.behaviour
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
        unacked = taken.deliveries
        is_partial = 0 < visit.prefetch <= len(unacked) < before.ready
        if behaviour.may_be_quorum and is_partial and times_returned(unacked[-1]) is not None:
            await _go_round(gateway, behaviour, unacked)
        return taken.whole


async def _go_round(gateway: Gateway, behaviour: Behaviour, unacked: list[Delivery]) -> None:
    """Cycle through a quorum queue's returned messages, to put them back in their order.

    Each step closes before the next subscribes, or a plain queue would serve both at once.
    """
    lap, queue = Lap(unacked, is_alone=True), behaviour.queue.name
    with advising(_OUT_OF_ORDER):
        while lap.wanted:
            counts = await gateway.sure_counts(queue, lambda counts: not counts.consumers)
            require_alone(queue, counts.consumers)
            taken = await _take_and_return(gateway, behaviour, lap.wanted, counts.ready)
            if len(taken.deliveries) < lap.wanted:  # The rest has expired.
                return
            lap.take(taken.deliveries)


class _Taken(Arrivals):
    """Keeps only the bodies to be shown, and digests of the rest, which can be very many."""

    def __init__(self, link: Link, shown: int) -> None:
        super().__init__(link)
        self.whole: list[Delivery] = []
        self._shown = shown

    def add(self, deliveries: list[Delivery]) -> None:
        self.whole += deliveries[: self._shown - len(self.whole)]
        super().add([replace(each, body=sha256(each.body).digest()) for each in deliveries])


async def _take_and_return(
    gateway: Gateway, behaviour: Behaviour, prefetch: int, ready: int, shown: int = 0
) -> _Taken:
    queue, arrivals = behaviour.queue.name, _Taken(gateway.link, shown)
    async with gateway.channel() as channel:
        await subscribe_as_visitor(channel, behaviour, arrivals.add, prefetch)
        require_alone(queue, known(await channel.counts(queue)).consumers - 1)
        # Fewer come only if some have expired since they were counted.
        await arrivals.reaches(min(prefetch or ready, ready), _DELIVERY_PATIENCE)
        if channel.failure:
            raise channel.failure
    return arrivals
