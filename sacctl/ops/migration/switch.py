"""Move OLD's bindings to NEW, so that every message goes to exactly one of them.

Each step can be taken twice, and traffic flows after each.
"""

import asyncio

from sacctl.broker.link import Channel, Link
from sacctl.broker.management import Management
from sacctl.core.errors import AnswerIsNo
from sacctl.core.migration import End, Route, Routes, helper_name
from sacctl.core.text import Say
from sacctl.host.loop import in_thread
from sacctl.ops.migration.plan import (
    Plan,
    end_of,
    read_routes,
    require_all_nodes,
    require_unconsumed,
)

SETTLING = 0.5
"""A message is routed by one look at each exchange. No two steps may fall between its looks."""


async def remove_helpers(link: Link, old: str) -> None:
    async with link.borrowed() as channel:
        for role in "switch", "ahead":
            await channel.delete_exchange(helper_name(old, role))


class Switch:
    def __init__(self, link: Link, api: Management, plan: Plan) -> None:
        self._link, self._api, self._plan = link, api, plan
        self._old, self._new = end_of(plan.old), end_of(plan.new)
        self._switch = End(helper_name(plan.old.name, "switch"), True)
        self._ahead = End(helper_name(plan.old.name, "ahead"), True)

    async def run(self, say: Say) -> None:
        async with self._link.borrowed() as channel:
            routes = await self._settled()
            if not routes.have_switched:
                await self._divert(channel, routes)
                await self._unbind(channel, self._old, Route(self._switch.name, ""))
                say(f"switched: new messages go to '{self._new.name}'")
                routes = await self._settled()
            await self._tidy_up(channel, routes)

    async def _divert(self, channel: Channel, routes: Routes) -> None:
        """Until all of OLD's traffic comes through the switch."""
        ahead, switch = self._ahead.name, self._switch.name
        await channel.declare_exchange(ahead, "fanout", durable=True, internal=True)
        await self._bind(channel, self._new, Route(ahead, ""))
        alternate = {"alternate-exchange": ahead}
        await channel.declare_exchange(switch, "fanout", alternate, durable=True, internal=True)
        await self._bind(channel, self._old, Route(switch, ""))
        for _ in range(3):
            for route in routes.old:
                await self._bind(channel, self._switch, route)
            await self._settled()
            for route in routes.old:
                await self._unbind(channel, self._old, route)
            routes = await self._settled()
            if not routes.old:
                await require_unconsumed(self._link, self._plan.new, must_be_empty=False)
                return await in_thread(require_all_nodes, self._api, self._link.vhost)
        raise AnswerIsNo(
            f"'{self._old.name}' keeps being bound again, to {routes.old[0]}",
            "It still gets all traffic. Stop its application from binding it, and run this again.",
        )

    async def _tidy_up(self, channel: Channel, routes: Routes) -> None:
        if routes.switch:
            for route in routes.switch:
                await self._bind(channel, self._new, route)
            await self._settled()
            for route in routes.switch:
                await self._unbind(channel, self._switch, route)
            await self._settled()
        await remove_helpers(self._link, self._old.name)

    async def _settled(self) -> Routes:
        await asyncio.sleep(SETTLING)
        plan = self._plan
        return await in_thread(read_routes, self._api, self._link.vhost, plan.old, plan.new)

    async def _bind(self, channel: Channel, end: End, route: Route) -> None:
        bind = channel.bind_exchange if end.is_exchange else channel.bind
        await bind(end.name, route.source, route.key, route.arguments)

    async def _unbind(self, channel: Channel, end: End, route: Route) -> None:
        if route.arguments:  # AMQP wants their exact types, which the API does not show.
            await channel.set_prefetch(1)  # Shows that we still have the lock.
            await in_thread(self._api.unbind, self._link.vhost, end, route)
        else:
            unbind = channel.unbind_exchange if end.is_exchange else channel.unbind
            await unbind(end.name, route.source, route.key)
