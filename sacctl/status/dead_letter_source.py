"""Finds each queue's dead-letter queues, and which queues are themselves one."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Mapping
from math import inf

from sacctl.broker.management import Management
from sacctl.host.clock import monotonic
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.dead_letters import DeadLetters, destinations, error_queues
from sacctl.rabbit.routing import DLX, Topology
from sacctl.rabbit.statistics import Statistics

_TOPOLOGY_KEPT = 30.0
"""A vhost's bindings are slow to list and seldom change, so a long watch reuses them."""


def may_be_store(statistics: Statistics) -> bool:
    """Whether it would change the verdict if this queue turned out to be for dead letters."""
    queue = statistics.queue
    return not queue.is_stream and not (queue.is_sac and (statistics.rows or statistics.consumers))


class DeadLetterSource:
    def __init__(self, api: Management) -> None:
        self._api = api
        self._topologies: dict[str, tuple[float, Topology]] = {}

    async def find(
        self,
        vhost: str,
        wanted: Iterable[Statistics],
        known: Mapping[str, tuple[Statistics, Behaviour]],
    ) -> dict[str, DeadLetters]:
        """`known` has the wanted queues, and each other one that may feed them or be fed."""
        topology, sources, targets = Topology({}, []), defaultdict[str, list[str]](list), {}
        if any(behaviour.setting(DLX) for _, behaviour in known.values()):
            topology = await self._topology(vhost)
        for name, (statistics, behaviour) in known.items():
            by_framework = error_queues(name, known)
            targets[name] = sorted(destinations(behaviour, topology) | by_framework)
            for target in targets[name]:
                # A delay or retry queue has no consumer, and feeds a queue that needs one.
                is_plain = target in known and not known[target][0].queue.is_sac
                is_worked = statistics.consumers or (is_plain and statistics.queue.is_sac)
                sources[target] += [name] * bool(is_worked or target in by_framework)
        names = [each.queue.name for each in wanted]
        others = sorted({target for name in names for target in targets[name]} - known.keys())
        read = await asyncio.gather(*(self._api.queue(vhost, name) for name in others))
        found = {n: s for n, (s, _) in known.items()} | {s.queue.name: s for s in read if s}
        return {
            name: DeadLetters(
                tuple(sorted(sources[name])), tuple(found[t] for t in targets[name] if t in found)
            )
            for name in names
        }

    async def _topology(self, vhost: str) -> Topology:
        if self._topologies.get(vhost, (-inf,))[0] < monotonic() - _TOPOLOGY_KEPT:
            self._topologies[vhost] = monotonic(), await self._api.topology(vhost)
        return self._topologies[vhost][1]
