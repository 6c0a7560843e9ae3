"""The publishing half of a transfer."""

from dataclasses import dataclass

from sacctl.base.errors import AnswerIsNo
from sacctl.base.unknown import Unknown
from sacctl.broker.gateway import Gateway
from sacctl.broker.locate import check_bindings
from sacctl.broker.outbox import COPY_TIMEOUT, Outbox
from sacctl.broker.properties import expires
from sacctl.broker.room import Room
from sacctl.rabbit.queues import Target, replay_name
from sacctl.rabbit.routing import NOT_FEDERATED

MOST_UNCONFIRMED, MOST_UNCONFIRMED_BYTES = 500, 4 * 2**20


@dataclass(frozen=True)
class Copy:
    """How a message is to be published again."""

    goal: Target
    """If this is a group, its exchange chooses the partition."""
    routing_key: str
    wire_properties: bytes


class Sender:
    def __init__(self, gateway: Gateway, goal: Target, one_by_one: bool, is_forced: bool) -> None:
        """With `is_forced`, copies may expire, and a policy that cannot be read limits nothing."""
        self._gateway, self._one_by_one, self._is_forced = gateway, one_by_one, is_forced
        self._consumed: set[str] = set()
        self._outbox = Outbox(goal, "", COPY_TIMEOUT)
        self._rooms: dict[str, Room] = {}
        self._exchanges: dict[str, str] = {}
        self._unconfirmed_bytes = 0

    @property
    def confirmed(self) -> int:
        """How many copies the broker has confirmed, up to the first gap."""
        return self._outbox.ledger.confirmed

    async def open(self) -> None:
        await self._outbox.open(self._gateway.link)

    async def send(self, copy: Copy, body: bytes) -> None:
        exchange = self._exchanges.get(copy.goal.name) or await self._open_way(copy.goal)
        for queue in copy.goal.queues:
            room = self._rooms.get(queue) or Room(self._gateway, queue)
            self._rooms[queue] = room
            if not (self._is_forced or queue in self._consumed) and expires(copy.wire_properties):
                await self._require_consumed(queue)
            # A full queue could refuse one copy and take the next, or be counted too early.
            if await room.is_limited():
                await self.flush()
                if not self._is_forced:
                    await room.require_known("--force sends them all the same.")
                await room.take(len(body) + len(copy.wire_properties))
        self._outbox.send_copy(exchange, copy.routing_key, copy.wire_properties, body)
        self._unconfirmed_bytes += len(body)
        if self._one_by_one or self._unconfirmed_bytes > MOST_UNCONFIRMED_BYTES:
            await self.flush()
        elif self._outbox.failure or self._outbox.ledger.pending >= MOST_UNCONFIRMED:
            await self._outbox.wait_for_room(MOST_UNCONFIRMED // 2)

    async def flush(self) -> None:
        await self._outbox.wait_for_room(0)
        self._unconfirmed_bytes = 0

    async def _require_consumed(self, queue: str) -> None:
        if not (await self._gateway.sure_counts(queue)).consumers:
            cause = f"a message has an expiration, and nobody consumes '{queue}'"
            raise AnswerIsNo(cause, "Start a consumer first. --force sends them all the same.")
        self._consumed.add(queue)

    async def _open_way(self, goal: Target) -> str:
        """The exchange to publish to: a group's own, or a fanout bound to the single queue.

        A fanout keeps the routing key, ignores a CC header, and reaches no other queue. It lasts
        as long as the queue, since the messages name it when they die again.
        """
        exchange = self._exchanges[goal.name] = (
            goal.name if goal.is_group else replay_name(goal.name)
        )
        if goal.is_group:
            if (
                isinstance(doubt := await check_bindings(self._gateway, goal), Unknown)
                and not self._is_forced
            ):
                raise doubt.error
        else:
            async with self._gateway.channel() as channel:
                await channel.declare_exchange(exchange, "fanout", durable=True, auto_delete=True)
                await channel.bind(goal.name, exchange, "", NOT_FEDERATED)
        return exchange
