"""How the old ends of finished migrations are doing."""

from collections.abc import Iterable

from sacctl.broker.management import Management
from sacctl.rabbit.migration import Predecessor, Retirement, is_ours
from sacctl.rabbit.queues import PARKED_SUFFIX, target_of
from sacctl.rabbit.routing import End
from sacctl.status.logic.groups import total


async def read_predecessors(
    api: Management, vhost: str, retirements: Iterable[Retirement]
) -> list[Predecessor]:
    found, traffic = [], await api.traffic(vhost)
    for each in retirements:
        old = target_of(each.old, each.partitions)
        routes = await api.routes_to(vhost, End(old.name, old.is_group))
        queues = [traffic[name] for name in old.queues if name in traffic]
        lots = filter(None, (traffic.get(name + PARKED_SUFFIX) for name in old.queues))
        # A counter is absent until it has counted.
        published = _growth(each.published, sum(queue.published or 0 for queue in queues))
        finished = _growth(each.finished, sum(queue.finished or 0 for queue in queues))
        holds = total([count for queue in queues for count in (queue.ready, queue.unacked)])
        found.append(
            Predecessor(
                each,
                [route for route in routes if not is_ours(route)],
                holds,
                None if holds is None else max(published, finished),
                total([lot.ready for lot in lots]),
            )
        )
    return found


def _growth(before: int, now: int) -> int:
    """A counter starts again when its node does."""
    return now - before if now >= before else now
