"""Which queues get a queue's dead letters, from the broker or from a framework."""

from collections.abc import Collection

from msgspec import Struct

from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.migration import is_ours
from sacctl.rabbit.routing import DLK, DLX, End, Topology
from sacctl.rabbit.statistics import Statistics

ERROR_SUFFIXES = "_error", "_skipped"
"""MassTransit moves messages to these queues itself, and gives them the queue's own arguments."""


class DeadLetters(Struct, frozen=True):
    sources: tuple[str, ...] = ()
    """The queues whose dead letters come to this one."""
    queues: tuple[Statistics, ...] | None = ()
    """The queues that this one's dead letters go to. None if that is not known."""


def keys_of(queue: str, dead_letter_exchange: str, topology: Topology) -> set[str]:
    """The keys that the queue's messages may have. Only a direct exchange narrows them down."""
    routes = [route for route in topology.routes_to(End(queue, False)) if not is_ours(route)]
    kinds = (topology.exchanges.get(route.source) for route in routes)
    is_any = any(kind is None or kind.type != "direct" for kind in kinds)
    others = topology.keys_into(dead_letter_exchange) if is_any else set()
    return {queue, *(route.key for route in routes), *others}


def destinations(behaviour: Behaviour, topology: Topology) -> set[str]:
    """The other queues that the broker may send this queue's dead letters to."""
    name, exchange, key = behaviour.queue.name, behaviour.setting(DLX), behaviour.setting(DLK)
    if exchange is None:
        return set()
    keys = {key} if key is not None else keys_of(name, exchange, topology)
    return {queue for each in keys for queue in topology.reach(exchange, each).possible} - {name}


def error_queues(name: str, existing: Collection[str]) -> set[str]:
    return {name + suffix for suffix in ERROR_SUFFIXES if name + suffix in existing}
