"""Checks and hints about held keys for other commands. None of them disturbs a worker."""

from collections.abc import Iterable

from sacctl.base.errors import Unknown, WrongKind, known
from sacctl.broker.gateway import Gateway, reaching
from sacctl.broker.markers import has_marker
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.findings import command
from sacctl.rabbit.markers import Marker
from sacctl.rabbit.queues import HELD_SUFFIX, Queue


async def with_held_keys(gateway: Gateway, queues: Iterable[str]) -> list[str] | Unknown:
    found = []
    for queue in queues:
        if isinstance(is_marked := await has_marker(gateway, Marker.HELD, queue), Unknown):
            return is_marked
        found += [queue] * is_marked
    return found


async def refuse_held_queue(gateway: Gateway, name: str) -> None:
    """Refuse a `QUEUE.held`, going by its arguments or, without the API, by QUEUE's held mark."""
    if not name.endswith(HELD_SUFFIX):
        return
    queue = name.removesuffix(HELD_SUFFIX)
    listed = await gateway.statistics((name,))
    if (
        known(await has_marker(gateway, Marker.HELD, queue))
        if isinstance(listed, Unknown)
        else listed[0].queue.holds_for
    ):
        raise WrongKind(
            f"'{name}' has the held keys of '{queue}', and is not to be used directly",
            f"Nothing was changed. Name '{queue}' instead. Its workers with --hold resume them.",
            *ways_to_held(Queue(queue, gateway.vhost)),
        )


async def hint_at_held_keys(broker: Broker, name: str, queues: list[str]) -> list[str]:
    async with reaching(broker, "sacctl look") as gateway:
        marked = await with_held_keys(gateway, queues)
    if isinstance(marked, Unknown) or not marked:  # It is only a hint.
        return []
    ways = ways_to_held(Queue(name, gateway.vhost))
    return [f"'{name}' also has held keys. To see those, give --held KEY.", *ways]


def ways_to_held(queue: Queue) -> list[str]:
    return [
        "To see a held key's first message, or to skip it:",
        *(f"  {command(verb, queue, '--held', 'KEY')}" for verb in ("peek", "park")),
    ]
