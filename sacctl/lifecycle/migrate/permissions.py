"""Which permissions a migration lacks. The broker checks them even for a request with no effect."""

from collections.abc import Awaitable, Callable
from functools import partial

from sacctl.base.errors import Forbidden, Missing, Refused
from sacctl.broker.gateway import Gateway
from sacctl.broker.link import Channel
from sacctl.rabbit.migration import MIGRATED, REGISTRY, REGISTRY_LOCK, helper_name
from sacctl.rabbit.queues import Target
from sacctl.rabbit.routing import Route

_INVALID = {"x-message-ttl": -1}


async def missing_permissions(
    gateway: Gateway,
    old: Target,
    new: Target,
    routes: list[Route],
    dead_letter_exchange: str | None,
) -> list[str]:
    helpers = [helper_name(old.name, role) for role in ("switch", "ahead", "lock")]
    helpers += helper_name(new.name, "lock"), REGISTRY, REGISTRY_LOCK, MIGRATED
    nothing = helper_name(old.name, "nothing")
    ends = sorted({new.name, new.queues[0], new.queues[-1]})
    written = [*ends, old.name, *helpers]
    written += [] if dead_letter_exchange is None else [dead_letter_exchange or "amq.default"]
    read = [Route(name, "") for name in (*helpers, *[new.name] * new.is_group)] + routes

    async def refusal(request: Callable[[Channel], Awaitable[None]]) -> str | None:
        try:
            async with gateway.channel() as channel:
                await request(channel)
        except Forbidden as error:
            return error.cause
        except (Refused, Missing):
            pass
        return None

    def unbinding(end: str, route: Route) -> Callable[[Channel], Awaitable[None]]:
        return partial(Channel.unbind, queue=end, exchange=route.source, key=route.key)

    missing = []
    for name in *ends, *helpers:
        declare = partial(Channel.declare_queue, queue=name, arguments=_INVALID, durable=True)
        missing += [f"configure on '{name}'"] * bool(await refusal(declare))
    # One end of each binding does not exist, so none is removed. The broker checks write first.
    for name in written:
        cause = await refusal(unbinding(name, Route(nothing, "")))
        missing += [f"write on '{name}'"] * ("to queue '" in (cause or ""))
    for route in read:
        cause = await refusal(unbinding(nothing, route)) or ""
        if "to topic '" in cause:
            missing.append(f"read on the topic '{route.key}' of '{route.source}'")
        elif "to exchange '" in cause:
            missing.append(f"read on '{route.source}'")
    return list(dict.fromkeys(missing))
