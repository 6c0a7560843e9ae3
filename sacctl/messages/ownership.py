"""Which queue a message in a dead-letter, error or parked queue belongs to."""

from dataclasses import replace

from sacctl.base.errors import Unknown
from sacctl.broker import held_format, properties
from sacctl.broker.gateway import LONG_PATIENCE, Gateway
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.messages import Delivery, all_deaths, short_text
from sacctl.rabbit.origins import Origin, origin_of, records_of
from sacctl.rabbit.queues import HELD_SUFFIX, PARKED_SUFFIX, Target
from sacctl.rabbit.routing import DLK, DLX, Topology

PARKED = "parked"
UNKNOWN_ORIGIN = Origin(None, None, None)


class Ownership:
    """Traces messages, and asks the API only if a message's headers do not name its queue."""

    def __init__(self, gateway: Gateway, source: str, target: Target) -> None:
        self._gateway, self._source, self._target = gateway, source, target
        self._topology: Topology | None = None
        self._settings: dict[str, Behaviour | None] = {}

    async def trace(self, message: Delivery) -> tuple[Origin, Delivery]:
        """Return the origin and the message. A copy from `QUEUE.held` is unwrapped."""
        if held_format.FORMAT in message.headers:
            return _of_held(message)
        if parked := self._of_parked(message):
            return parked, message
        origin = origin_of(message) or UNKNOWN_ORIGIN
        if origin.exchange is not None:
            origin = replace(origin, queue=await self._only_end(origin))
        elif (before := origin.rejected_before) and await self._leads_back(origin, before.queue):
            origin = Origin(before.queue, before.reason, before.routing_key)
        if origin.queue is None and not origin.is_wrapped:
            origin = await self._in_doubt(message, origin)
        return origin, message

    async def _in_doubt(self, message: Delivery, origin: Origin) -> Origin:
        """Decide between headers that name different queues, or else list the candidates.

        A framework's header and x-death agree if the message expired in a delay queue that leads to
        the queue that the framework names.
        """
        claims, deaths = records_of(message)
        if len(claims) == 1 and (claim := claims[0]) and deaths and deaths[0].reason == "expired":
            queue = await self._only_end(claim)
            if queue and await self._leads_back(deaths[0], queue):
                return replace(claim, queue=queue)
        named = [await self._ends(each) for each in (*claims, *deaths) if each]
        return replace(origin, candidates=frozenset().union(*named))

    def _of_parked(self, message: Delivery) -> Origin | None:
        """The origin of a parked message. It outranks x-death entries from earlier retries."""
        if (queue := short_text(message.headers.get(f"{properties.NOTE}from"))) is None:
            return None
        deaths = all_deaths(message.headers)
        if queue + PARKED_SUFFIX not in (self._source, deaths and deaths[0].queue):
            return None
        return Origin(
            queue, PARKED, short_text(message.headers.get(f"{properties.NOTE}routing-key"))
        )

    async def _ends(self, record: Origin) -> set[str]:
        if record.exchange is None:
            return set(filter(None, [record.queue]))
        return (await self._routing()).reach(record.exchange, record.routing_key or "").possible

    async def _only_end(self, record: Origin) -> str | None:
        queues = await self._ends(record)
        if len(queues) > 1 and queues <= set(self._target.queues):
            return self._target.name
        return queues.pop() if len(queues) == 1 else None

    async def _leads_back(self, expiry: Origin, queue: str) -> bool:
        """Whether the queue in which the message last expired sends it on to that one."""
        name = expiry.queue or ""
        if name not in self._settings:
            listed = await self._gateway.statistics((name,), LONG_PATIENCE)
            self._settings[name] = (
                None
                if isinstance(listed, Unknown)
                else Behaviour(listed[0].queue, self._gateway.version)
            )
        if (retry := self._settings[name]) is None or (exchange := retry.setting(DLX)) is None:
            return False
        key = retry.setting(DLK) or expiry.routing_key or ""
        return (await self._routing()).reach(exchange, key).possible == {queue}

    async def _routing(self) -> Topology:
        if self._topology is None:
            self._topology = await (await self._gateway.api()).topology(self._gateway.vhost)
        return self._topology


def _of_held(message: Delivery) -> tuple[Origin, Delivery]:
    deaths, original = all_deaths(message.headers), held_format.original_in(message)
    if not (deaths and deaths[0].queue.endswith(HELD_SUFFIX)):
        return replace(UNKNOWN_ORIGIN, is_wrapped=original is None), original or message
    if original is None:
        return Origin(deaths[0].queue, deaths[0].reason, None, is_wrapped=True), message
    queue = deaths[0].queue.removesuffix(HELD_SUFFIX)
    return Origin(queue, deaths[0].reason, original.routing_key), original
