"""For `--hold`: empties a `QUEUE.held` as a purge would, but so that it can be undone."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sacctl.base.errors import CannotTell
from sacctl.broker import held_format
from sacctl.broker.gateway import reaching
from sacctl.broker.link import Channel
from sacctl.broker.outbox import COPY_TIMEOUT, Outbox
from sacctl.broker.source import confirm_acks
from sacctl.drill.member import Testbed
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.queues import Queue, held_name, target_of
from sacctl.rabbit.returns import LARGEST_PREFETCH

PATIENCE = 60.0


class Purge:
    """No worker may run during either step."""

    def __init__(self, testbed: Testbed, queue: str) -> None:
        self._broker = testbed.broker
        self._held = Queue(held_name(queue), testbed.broker.vhost, testbed.setup.type)
        self._taken: list[Delivery] = []

    async def take(self) -> int:
        """Returns how many of the records were held messages."""
        async with self._reading() as (channel, self._taken):
            channel.ack_many((each.tag, False) for each in self._taken)
            for _ in range(2):  # The channel may keep acks back until earlier ones are committed.
                await confirm_acks(channel, self._held, LARGEST_PREFETCH)
        return sum(held_format.original_in(each) is not None for each in self._taken)

    async def undo(self) -> None:
        name = self._held.name
        async with reaching(self._broker, "sacctl drill") as gateway:
            outbox = Outbox(target_of(name, None), "", COPY_TIMEOUT)
            await outbox.open(gateway.link)
            for each in self._taken:
                outbox.send_copy("", name, each.wire_properties, each.body)
            await outbox.wait_for_room(0)
        async with self._reading():
            pass  # They were flagged as redelivered, by which the checker knows inherited copies.

    @asynccontextmanager
    async def _reading(self) -> AsyncIterator[tuple[Channel, list[Delivery]]]:
        name, records = self._held.name, list[Delivery]()
        async with reaching(self._broker, "sacctl drill") as gateway, gateway.channel() as channel:
            counts = await gateway.sure_counts(name, lambda counts: not counts.consumers, PATIENCE)
            await channel.consume(name, records.extend, LARGEST_PREFETCH)
            try:
                async with asyncio.timeout(PATIENCE):
                    while len(records) < max(counts.ready, 1):
                        await asyncio.sleep(0.01)
            except TimeoutError:
                raise CannotTell(f"'{name}' could not be read within {PATIENCE:g} s") from None
            yield channel, records
