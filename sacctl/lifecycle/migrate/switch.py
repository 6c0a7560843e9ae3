"""Move the bindings of one queue or group to another, so that each message reaches exactly one.

Each step is idempotent, and traffic keeps flowing after each. `rabbit.migration` explains how.
"""

import asyncio

from sacctl.base.errors import AnswerIsNo
from sacctl.broker.gateway import Gateway
from sacctl.lifecycle.migrate.plan import end_of, read_routes
from sacctl.rabbit.migration import Routes, helper_name
from sacctl.rabbit.queues import Target
from sacctl.rabbit.routing import NOT_FEDERATED, End, Route

SETTLING = 0.5
"""The pause between steps, so that the routing of one message never spans two of them."""


class Switch:
    def __init__(self, gateway: Gateway, old: Target, new: Target) -> None:
        self._gateway, self._targets = gateway, (old, new)
        self._old, self._new = end_of(old), end_of(new)
        self._switch = End(helper_name(old.name, "switch"), True)
        self._ahead = End(helper_name(old.name, "ahead"), True)

    async def divert(self) -> None:
        """Rebind until all of the old end's traffic comes through the switch exchange."""
        ahead, switch = self._ahead.name, self._switch.name
        routes = await self.settled()
        await self._declare(ahead, {})
        await self._bind(self._new, [Route(ahead, "", NOT_FEDERATED)])
        await self._declare(switch, {"alternate-exchange": ahead})
        await self._bind(self._old, [Route(switch, "", NOT_FEDERATED)])
        for _ in range(3):
            if not (routes := await self._move(routes.old, self._old, self._switch)).old:
                return
        raise AnswerIsNo(
            f"'{self._old.name}' keeps being bound again, to {routes.old[0]}",
            "It still gets all traffic. Stop its application from binding it, and run this again.",
        )

    async def flip(self) -> None:
        """Move all traffic at once: unbound, the switch routes to its alternate exchange."""
        # A switch that 0.3.0 began is bound with no arguments.
        await self._unbind(
            self._old, [Route(self._switch.name, "", each) for each in ({}, NOT_FEDERATED)]
        )

    async def tidy_up(self) -> None:
        """After the flip, move the switch's bindings to the new end, and remove the helpers."""
        await self._dissolve_into(self._new)

    async def undo(self) -> None:
        """Instead of the flip, give the old end its bindings back, and remove the helpers."""
        await self._dissolve_into(self._old)

    async def remove_helpers(self) -> None:
        async with self._gateway.channel() as channel:
            for helper in self._switch, self._ahead:
                await channel.delete_exchange(helper.name)

    async def settled(self) -> Routes:
        """Wait for the last step to take effect, and read the bindings."""
        await asyncio.sleep(SETTLING)
        return await read_routes(self._gateway, *self._targets)

    async def _declare(self, helper: str, arguments: dict[str, str]) -> None:
        """Keep an existing helper. Those of 0.3.0 are internal, so a redeclare would fail."""
        if not await self._gateway.has_exchange(helper):
            async with self._gateway.channel() as channel:
                await channel.declare_exchange(helper, "fanout", arguments, durable=True)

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
        async with self._gateway.channel() as channel:
            bind = channel.bind_exchange if end.is_exchange else channel.bind
            for route in routes:
                await bind(end.name, route.source, route.key, route.arguments)

    async def _unbind(self, end: End, routes: list[Route]) -> None:
        async with self._gateway.channel() as channel:
            unbind = channel.unbind_exchange if end.is_exchange else channel.unbind
            for route in routes:
                # An AMQP unbind needs the arguments' exact types, which the API does not show.
                if route.handle and route.arguments:
                    await channel.set_prefetch(1)  # Fails if our connection and lock are gone.
                    await (await self._gateway.api()).unbind(self._gateway.vhost, end, route)
                else:
                    await unbind(end.name, route.source, route.key, route.arguments)
