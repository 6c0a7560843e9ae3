"""`Gateway`, through which commands reach the broker over AMQP and the management API.

A read that gets no answer never guesses: it raises, or it returns `Unknown`. This module also has
the ways to learn a queue's settings without the API, side connections, and queue declarations.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar

from msgspec.structs import replace

from sacctl.base.errors import (
    BrokerError,
    CannotTell,
    Conflict,
    Forbidden,
    Missing,
    OtherBroker,
    Unknown,
    Unreachable,
    known,
)
from sacctl.broker.link import HEARTBEAT, Channel, Link, connect, silent_leader
from sacctl.host.clock import polling
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.policies import with_policies
from sacctl.rabbit.queues import (
    QUORUM_ARGUMENTS,
    SAC,
    TYPE,
    Queue,
    Version,
    full_arguments,
    missing_error,
)
from sacctl.rabbit.statistics import Counts, Reports, Statistics

if TYPE_CHECKING:
    from sacctl.broker.management import Management


_DIFFERENCE = re.compile(
    r"inequivalent arg '([\w-]+)' for queue .* but current is "
    r"(?:none|(?:the value )?'(.*?)'(?: of type '(\w+)')?)$",
    re.DOTALL,
)
_MOST_ARGUMENTS = 30
T = TypeVar("T")
SHORT_PATIENCE, LONG_PATIENCE = 2.0, 15.0
"""Timeouts for one API request: the short one if we can fall back on AMQP, or else the long one."""
_LEADER_PATIENCE, _REPORT_PATIENCE = 10.0, 30.0


async def settings_by_redeclaring(link: Link, name: str) -> Queue | None:
    """None if the settings cannot be learnt. The queue must exist, or this could create it.

    A declare that differs from the queue is refused with the name and the real value of one
    argument. We adopt that value and declare again until all match, which changes nothing.
    """
    flags: dict[str, Any] = {"durable": True, "auto_delete": False}
    # Try quorum first. With relaxed checks, a quorum queue accepts any declare as classic.
    arguments: dict[str, Any] = {TYPE: "quorum", SAC: True}
    for _ in range(_MOST_ARGUMENTS):
        try:
            async with link.borrowed() as channel:
                await channel.counts(name)
                await channel.declare_queue(name, arguments, **flags)
        except Forbidden:
            return None
        except Conflict as conflict:
            found = _DIFFERENCE.match(conflict.cause)
            if not found:
                return None
            key, value = found[1], _value(found[2], found[3])
            if key in flags:
                flags[key] = value
            elif value is None:
                arguments.pop(key, None)
            else:
                arguments[key] = value
        else:
            kind = arguments.get(TYPE, "classic") if link.is_rabbitmq else None
            return Queue(
                name,
                link.vhost,
                kind,
                arguments,
                **flags,
                policy_is_known=False,
                is_read_over_amqp=True,
            )
    return None


async def type_by_subscribing(link: Link, name: str) -> str | None:
    """Needs only the read permission: the refusal of a stream argument names the queue's type."""
    if link.is_rabbitmq and link.version >= (3, 10):
        try:
            async with link.borrowed() as channel:
                await channel.consume(name, lambda _: None, arguments={"x-stream-offset": "next"})
        except Conflict as conflict:
            if found := re.search(r"of queue type rabbit_(classic|quorum)_queue$", conflict.cause):
                return found[1]
    return None


def _value(text: str | None, kind: str | None) -> Any:
    if text is None or kind == "longstr":
        return text
    if text in ("true", "false"):
        return text == "true"
    return int(text) if re.fullmatch(r"-?[0-9]+", text) else text


@asynccontextmanager
async def reaching(
    broker: Broker, purpose: str, heartbeat: int = HEARTBEAT
) -> AsyncIterator["Gateway"]:
    """A gateway with a connection of its own, which `purpose` names in the broker."""
    gateway = Gateway(broker)
    link = await gateway.connect(purpose, heartbeat)
    try:
        yield gateway
    finally:
        await link.close()


class Gateway:
    def __init__(self, broker: Broker) -> None:
        self.broker, self.vhost = broker, broker.vhost
        self._link: Link | None = None
        self._apis: dict[float, Management] = {}
        self._api_is_ours = False

    @classmethod
    def over(cls, link: Link) -> "Gateway":
        """For the worker, which keeps its own connections."""
        gateway = cls(link.broker)
        gateway._link = link
        return gateway

    async def connect(self, purpose: str, heartbeat: int = HEARTBEAT, first: int = 0) -> Link:
        self._link, self._api_is_ours = await connect(self.broker, purpose, heartbeat, first), False
        return self._link

    @property
    def link(self) -> Link:
        if self._link is None:
            raise Unreachable("there is no connection to the broker")
        return self._link

    @property
    def version(self) -> Version:
        return self.link.version

    def channel(self) -> AbstractAsyncContextManager[Channel]:
        return self.link.borrowed()

    # Live reads over AMQP

    async def counts(self, queue: str) -> Counts | Unknown:
        async with self.link.asking_about(queue) as channel:
            return await channel.counts(queue)

    async def sure_counts(
        self,
        queue: str,
        until: Callable[[Counts], bool] = lambda _: True,
        patience: float = _LEADER_PATIENCE,
    ) -> Counts:
        """Poll for real counts that satisfy `until`. On a timeout, the last answer decides."""
        async for _ in polling(patience, 0.02):
            counts = await self.counts(queue)
            if not isinstance(counts, Unknown) and until(counts):
                break
        if known(counts).is_blank:  # A leaderless queue gives zeros at once, so check the API.
            found = await self.ask(lambda api: api.own_counts(self.vhost, queue))
            if isinstance(found, Statistics) and (found.leader_is_down or found.is_down):
                counts = silent_leader(queue)
        return known(counts)

    async def exists(self, queue: str) -> bool:
        try:
            await self.counts(queue)
        except Missing:
            return False
        return True

    async def has_exchange(self, name: str) -> bool:
        try:
            async with self.link.asking_about(name) as channel:
                await channel.declare_exchange(name, "direct", passive=True)
        except Missing:
            return False
        return True

    # The management API

    def management(self, patience: float) -> "Management":
        """The API, unchecked, so it may be another broker's. It is slow to import."""
        from sacctl.broker.management import Management

        if patience not in self._apis:
            distance = 8 * self._link.round_trip if self._link else 0.0
            self._apis[patience] = Management(self.broker, patience + distance)
        return self._apis[patience]

    async def api(self, patience: float = LONG_PATIENCE) -> "Management":
        """The API, once it is known to be of the broker that we are connected to."""
        api, link = self.management(patience), self.link
        if not self._api_is_ours:
            if not await api.serves(await api.overview(), link.cluster, link.vhost, link.mark):
                raise OtherBroker("--url and --api lead to different brokers", "Check both.")
            self._api_is_ours = True
        return api

    async def ask(
        self, question: "Callable[[Management], Awaitable[T]]", patience: float = SHORT_PATIENCE
    ) -> T | Unknown:
        """Ask the API, and return `Unknown` if that fails, for callers that can do without it."""
        try:
            return await question(await self.api(patience))
        except BrokerError as error:
            return Unknown(error)

    async def statistics(
        self, queues: tuple[str, ...], patience: float = SHORT_PATIENCE
    ) -> list[Statistics] | Unknown:
        """The API's figures for these queues, which may be stale, with their current policies."""

        async def read(api: "Management") -> list[Statistics] | Unknown:
            found = []
            for name in queues:
                if (each := await api.queue(self.vhost, name)) is None:
                    return Unknown(missing_error(name, self.vhost))
                found.append(each)
            lists = await self.ask(lambda api: api.policies(self.vhost), patience)
            if isinstance(lists, Unknown):
                return found
            return [
                replace(s, queue=with_policies(s.queue, self.version, lists, s.policy_names))
                for s in found
            ]

        return await self.ask(read, patience)

    async def settings(self, queues: tuple[str, ...]) -> list[Queue | Unknown]:
        """The queues' settings from the API, or else as far as AMQP shows them."""
        listed = await self.statistics(queues)
        if not isinstance(listed, Unknown):
            return [each.queue for each in listed]
        return [
            await settings_by_redeclaring(self.link, name)
            or Unknown(CannotTell(f"cannot read the settings of '{name}': {listed.cause}"))
            for name in queues
        ]

    async def next_report(self, queue: str, with_size: bool = False) -> Statistics | Unknown:
        """The queue's figures, from a report that it makes after this call."""
        reports = Reports()
        async for _ in polling(_REPORT_PATIENCE, 0.3):
            found = await self.ask(lambda api: api.queue(self.vhost, queue), LONG_PATIENCE)
            if isinstance(found, Unknown):
                return found
            if found is None or found.rows is None:
                break
            reports.note(found.revision)
            if reports.has_all_figures if with_size else reports.has_fresh_counts:
                return found
            if found.queue.type == "classic":  # It reports only after it has been used.
                await self.counts(queue)
        return Unknown(
            CannotTell(
                f"'{queue}' has not reported its present {'size' if with_size else 'counts'}",
                "That needs the broker's statistics, with a collect_statistics_interval of 10 s "
                "at most.",
            )
        )


class SideConnection:
    """A second connection, which is opened when it is needed, and again if it has failed."""

    def __init__(self, broker: Broker, purpose: str, heartbeat: int = HEARTBEAT) -> None:
        self.gateway = Gateway(broker)
        self._purpose, self._heartbeat, self._opening = purpose, heartbeat, asyncio.Lock()
        self._link: Link | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def blocked(self) -> str | None:
        return self._link.blocked if self._link and not self._link.failure else None

    async def connected(self, node: int) -> Link:
        """Wait for an alarm to end first: a request would time out, and abort pending copies."""
        async with self._opening:
            while self.blocked:
                await asyncio.sleep(0.1)
            if self._link is None or self._link.failure:
                self._link = await self.gateway.connect(self._purpose, self._heartbeat, node)
            return self._link

    async def close(self) -> None:
        link, self._link = self._link, None
        if link:
            await link.close()


async def declare_durable(
    gateway: Gateway, queue: str, kind: str | None, extra: dict[str, Any]
) -> dict[str, Any]:
    """Make a queue that never drops a returned message, and return the arguments it took."""
    if kind is None:
        # A new classic queue refuses a delivery limit, which shows the vhost's default type.
        with suppress(Conflict):
            return await declare_with(gateway, queue, QUORUM_ARGUMENTS | extra)
    return await declare_with(gateway, queue, full_arguments(kind, extra))


async def declare_with(gateway: Gateway, queue: str, arguments: dict[str, Any]) -> dict[str, Any]:
    async with gateway.channel() as channel:
        await channel.declare_queue(queue, arguments, durable=True)
    return arguments
