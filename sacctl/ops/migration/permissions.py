"""Which permissions a migration lacks. The broker checks them even for a void request."""

import secrets
from collections.abc import Awaitable, Callable

from sacctl.broker.link import Channel, Link
from sacctl.core.errors import Forbidden, Missing, Refused
from sacctl.core.migration import REGISTRY, Route, helper_name
from sacctl.core.queues import Target


async def missing_permissions(
    link: Link, old: Target, new: Target, routes: list[Route]
) -> list[str]:
    switch, ahead = helper_name(old.name, "switch"), helper_name(old.name, "ahead")
    locks = helper_name(old.name, "lock"), helper_name(new.name, "lock")
    queues = {new.queues[0], new.queues[-1]}
    sources = sorted({route.source for route in routes})
    pairs = [(end, source) for end in (old.name, switch, new.name) for source in sources]
    pairs += (old.name, switch), (ahead, switch), (new.name, ahead), (new.queues[0], REGISTRY)
    pairs += [(queue, new.name) for queue in queues if new.is_group]
    missing = []

    async def refusal(request: Callable[[Channel], Awaitable[None]]) -> str | None:
        try:
            async with link.borrowed() as channel:
                await request(channel)
        except Forbidden as error:
            return error.cause
        except (Refused, Missing):
            pass
        return None

    for name in sorted({new.name, *queues, switch, ahead, REGISTRY, *locks}):
        invalid = {"x-message-ttl": -1}
        if await refusal(lambda c: c.declare_queue(name, invalid, durable=True)):  # noqa: B023
            missing.append(f"configure on '{name}'")
    for end, source in pairs:
        no_such_key = secrets.token_hex(8)
        if cause := await refusal(lambda c: c.unbind(end, source, no_such_key)):  # noqa: B023
            is_write = "to queue '" in cause
            missing.append(f"write on '{end}'" if is_write else f"read on '{source}'")
    return list(dict.fromkeys(missing))
