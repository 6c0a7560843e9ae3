"""What other commands have to know of held keys, and can learn without disturbing a worker."""

from collections.abc import Iterable

from sacctl.broker.link import Link
from sacctl.core.endpoints import Broker
from sacctl.core.errors import WrongKind
from sacctl.core.observing.fixes import command
from sacctl.core.queues import HELD_SUFFIX, Queue
from sacctl.ops.held.mark import has_held_mark
from sacctl.ops.locate import statistics_of


async def with_held_keys(broker: Broker, link: Link, queues: Iterable[str]) -> list[str]:
    return [queue for queue in queues if await has_held_mark(broker, link, queue)]


async def refuse_held_queue(broker: Broker, link: Link, name: str) -> None:
    """Refuse a `QUEUE.held`. The API identifies one; without it, the mark shows one in use."""
    if not name.endswith(HELD_SUFFIX):
        return
    queue = name.removesuffix(HELD_SUFFIX)
    listed = await statistics_of(broker, link, (name,))
    if listed[0].queue.holds_for if listed else await has_held_mark(broker, link, queue):
        raise WrongKind(
            f"'{name}' has the held keys of '{queue}', and is not to be used directly",
            f"Nothing was changed. Name '{queue}' instead. Its workers with --hold resume them.",
            *ways_to_held(Queue(queue, broker.vhost)),
        )


def ways_to_held(queue: Queue) -> list[str]:
    return [
        "To see a held key's first message, or to skip it:",
        *(f"  {command(verb, queue, '--held', 'KEY')}" for verb in ("peek", "park")),
    ]
