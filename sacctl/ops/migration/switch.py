"""Move one end's bindings to the other, so that every message goes to exactly one of them.

Each step is idempotent, and traffic keeps flowing after each.
"""

import asyncio

from sacctl.broker.link import Link
from sacctl.broker.management import Management
from sacctl.core.errors import AnswerIsNo
from sacctl.core.migration import End, Route, Routes, helper_name
from sacctl.core.queues import Target
from sacctl.ops.migration.plan import end_of, read_routes

SETTLING = 0.5
"""The pause between steps. Routing reads each exchange in turn, and must not span two steps."""


class Switch:
    def __init__(self, link: Link, api: Management, old: Target, new: Target) -> None:
        self._link, self._api, self._targets = link, api, (old, new)
        self._old, self._new = end_of(old), end_of(new)
        self._switch = End(helper_name(old.name, "switch"), True)
        self._ahead = End(helper_name(old.name, "ahead"), True)

    async def divert(self) -> None:
        """Rebind until all of the old end's traffic comes through the switch exchange."""
        ahead, switch, routes = self._ahead.name, self._switch.name, await self.settled()
        async with self._link.borrowed() as channel:
            await channel.declare_exchange(ahead, "fanout", durable=True, internal=True)
            await self._bind(self._new, [Route(ahead, "")])
            alternate = {"alternate-exchange": ahead}
            await channel.declare_exchange(switch, "fanout", alternate, durable=True, internal=True)
        await self._bind(self._old, [Route(switch, "")])
        for _ in range(3):
            if not (routes := await self._move(routes.old, self._old, self._switch)).old:
                return
        raise AnswerIsNo(
            f"'{self._old.name}' keeps being bound again, to {routes.old[0]}",
            "It still gets all traffic. Stop its application from binding it, and run this again.",
        )

    async def flip(self) -> None:
        """The one step that moves all traffic."""
        await self._unbind(self._old, [Route(self._switch.name, "")])

    async def tidy_up(self) -> None:
        """After the flip, move the switch's bindings to the new end, and remove the helpers."""
        await self._dissolve_into(self._new)

    async def undo(self) -> None:
        """Instead of the flip, give the old end its bindings back, and remove the helpers."""
        await self._dissolve_into(self._old)

    async def remove_helpers(self) -> None:
        async with self._link.borrowed() as channel:
            for helper in self._switch, self._ahead:
                await channel.delete_exchange(helper.name)

    async def settled(self) -> Routes:
        await asyncio.sleep(SETTLING)
        return await read_routes(self._api, self._link.vhost, *self._targets)

    async def _dissolve_into(self, end: End) -> None:
        if routes := (await self.settled()).switch:
            await self._move(routes, self._switch, end)
        await self.remove_helpers()

    async def _move(self, routes: list[Route], source: End, goal: End) -> Routes:
        await self._bind(goal, routes)
        await self.settled()
        await self._unbind(source, routes)
        return await self.settled()

    async def _bind(self, end: End, routes: list[Route]) -> None:
        async with self._link.borrowed() as channel:
            bind = channel.bind_exchange if end.is_exchange else channel.bind
            for route in routes:
                await bind(end.name, route.source, route.key, route.arguments)

    async def _unbind(self, end: End, routes: list[Route]) -> None:
        async with self._link.borrowed() as channel:
            unbind = channel.unbind_exchange if end.is_exchange else channel.unbind
            for route in routes:
                if route.arguments:  # AMQP wants their exact types, which the API does not show.
                    await channel.set_prefetch(1)  # Shows that we still have the lock.
                    await self._api.unbind(self._link.vhost, end, route)
                else:
                    await unbind(end.name, route.source, route.key)
