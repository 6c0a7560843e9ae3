"""The exchange of the control channel, over which workers are asked things and talk to each other.

Each client binds a temporary queue. Where that is safe, the exchange goes with the last client.
No client may share its connection with a queue's consumer, since an alarm blocks publishers.

A vhost's policies match these queues and exchanges too. Arguments outrank policies, so each setting
that could refuse our messages, or send them to a user's queue, has an argument against it.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Final

import msgspec

from sacctl.base.errors import Conflict, Missing, Unreachable
from sacctl.broker import properties
from sacctl.broker.link import Channel, Link
from sacctl.broker.wire import Receiver
from sacctl.rabbit.behaviour import breaks_on_late_bindings
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.protocol import EXCHANGE, LARGEST_MESSAGE
from sacctl.rabbit.queues import TYPE

QUEUE_ARGUMENTS: Final[dict[str, Any]] = {
    TYPE: "classic",
    "x-max-length": 5000,
    "x-overflow": "drop-head",
    "x-dead-letter-exchange": f"{EXCHANGE}.nowhere",
    "x-internal-purpose": "sacctl",  # Federation passes over a queue that has this.
}
LEFTOVER_LIFE = 3600
"""In seconds. An import makes all queues before any binding, and fails if one expires between."""
_SINK = f"{EXCHANGE}.sink"
_DEAD_END = "sacctl.keep"
"""The key of a binding that leads to no queue.

Every message has this key too, so none is ever unroutable and given to an alternate exchange. The
exchange itself can have no argument against that, as earlier releases declare it with none.
"""
_MALFORMED = msgspec.DecodeError, UnicodeDecodeError, RecursionError


async def open_temporary_queue(
    link: Link, name: str, receive: Receiver, arguments: dict[str, Any] = QUEUE_ARGUMENTS
) -> Channel:
    """Declare a queue that may be bound, and consume it. It goes with the channel that is returned.

    An export of definitions keeps an exclusive queue's bindings without the queue, and 4.3 refuses
    a transient one. So it is durable, and a crash or an import leaves it behind with no consumer.
    """

    async def open_with(*locators: str) -> Channel:
        channel = await link.channel()
        own = dict.fromkeys(locators, "client-local") | {"x-expires": LEFTOVER_LIFE * 1000}
        # The dead-letter argument needs read permission, so a refused consumer leaves no queue.
        async with channel.pipelined():
            await channel.declare_queue(name, own | arguments, durable=True, auto_delete=True)
            await channel.consume(name, receive, auto_ack=True, exclusive=True)
        return channel

    # Classic queues accept the newer argument only once the cluster has 4.0's feature flag.
    if link.version >= (4,):
        with suppress(Conflict):
            return await open_with("x-queue-leader-locator")
    # 4.3 cannot import the older one, so it is used only where a queue outlasts its lost node.
    return await (open_with("x-queue-master-locator") if link.version >= (3, 11) else open_with())


async def unbind(link: Link, queue: str, keys: Iterable[str]) -> None:
    channel = await link.channel()
    # Before 3.11, the broker refuses this for a queue on a dead node, and routes nothing to it.
    with suppress(Missing, Unreachable):
        for key in keys:
            await channel.unbind(queue, EXCHANGE, key)
    await channel.close()
    if link.failure:
        raise link.failure


class Binder:
    """Binds queues on a channel of its own, since a binding that fails closes its channel."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    @classmethod
    async def open(cls, link: Link) -> "Binder":
        return cls(await link.channel())

    async def bind(self, bindings: list[tuple[str, str]]) -> None:
        """Each binding is a queue and a routing key."""
        while True:
            try:
                return await self._bind(self._channel, bindings)
            except Missing as missing:
                # An exchange may go with its last user, just after we have declared it.
                if not missing.cause.startswith("no exchange"):
                    raise Unreachable(missing.cause) from None
                self._channel = await self._channel.link.channel()

    async def close(self) -> None:
        await self._channel.close()

    @staticmethod
    async def _bind(channel: Channel, bindings: list[tuple[str, str]]) -> None:
        async with channel.pipelined():
            await channel.declare_exchange(EXCHANGE, "direct", auto_delete=True)
            if breaks_on_late_bindings(channel.link.version):
                # Being bound to itself also keeps the exchange from ever going.
                await channel.bind_exchange(EXCHANGE, EXCHANGE, _DEAD_END)
            else:
                # The sink goes with the last queue, and the exchange with the sink.
                own_alternate = {"alternate-exchange": _SINK}
                await channel.declare_exchange(_SINK, "direct", own_alternate, auto_delete=True)
                await channel.bind(bindings[0][0], _SINK, bindings[0][0])
                await channel.bind_exchange(_SINK, EXCHANGE, _DEAD_END)
            for queue, key in bindings:
                await channel.bind(queue, EXCHANGE, key)


def publish(
    channel: Channel, topics: Iterable[str], message: object, mandatory: bool = False, **props: str
) -> None:
    """The broker returns a `mandatory` message if no queue is bound to its topic."""
    wire = properties.encode(headers={"BCC": [_DEAD_END]}, **props)
    body = msgspec.json.encode(message)
    for topic in topics:
        channel.send(channel.frames(EXCHANGE, topic, wire, body, mandatory))


def decode(decoder: "msgspec.json.Decoder[Any]", delivery: Delivery) -> Any:
    """None if a message is oversized, malformed, or federated from another broker's workers."""
    if len(delivery.body) > LARGEST_MESSAGE or "x-received-from" in delivery.headers:
        return None
    try:
        return decoder.decode(delivery.body)
    except _MALFORMED:
        return None
