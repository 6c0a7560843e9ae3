"""The mark that says that a queue may have held messages.

It is an exchange with no bindings. Unlike a count it is exact, and checking it publishes nothing.
"""

from sacctl.broker.link import Link
from sacctl.core.endpoints import Broker
from sacctl.core.errors import CannotTell, Forbidden
from sacctl.core.holding import held_mark_name
from sacctl.ops.locate import by_api, has_exchange


async def has_held_mark(broker: Broker, link: Link, queue: str) -> bool:
    name = held_mark_name(queue)
    try:
        return await has_exchange(link, name)
    except Forbidden:  # From RabbitMQ 4.2.6 on, looking needs a permission.
        found = await by_api(broker, link, lambda api: api.has_exchange(broker.vhost, name))
    if found is None:
        raise CannotTell(
            f"the user may not read '{name}', and the management API does not answer",
            r"Check --api, or grant read on ^sacctl\.",
        )
    return found


async def set_held_mark(link: Link, queue: str, is_marked: bool) -> None:
    name, arguments = held_mark_name(queue), {"x-sacctl-queue": queue}
    async with link.borrowed() as channel:
        if is_marked:
            await channel.declare_exchange(name, "fanout", arguments, durable=True, internal=True)
        else:
            await channel.delete_exchange(name)
