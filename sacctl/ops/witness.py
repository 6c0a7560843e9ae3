"""Live evidence over AMQP: the workers' own answers, and a queue's counts."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress

from sacctl.broker.control import Asker
from sacctl.broker.link import Link, connect
from sacctl.core.control import Answer, Ask
from sacctl.core.endpoints import Broker
from sacctl.core.errors import BrokerError, Forbidden, SacctlError, Unreachable
from sacctl.core.identity import Identity
from sacctl.core.snapshot import Counts

ANSWER_TIMEOUT = 0.6
PATIENCE = 3.0
"""The API is the fallback, so a broker that is slow over AMQP is not waited for."""
_PARALLEL_CHANNELS = 8


class Witness:
    """Serves one vhost. Where it cannot help it returns nothing, and `obstacle` says why."""

    def __init__(self, broker: Broker) -> None:
        self.obstacle: str | None = None
        self.asker: Asker | None = None
        self._broker = broker
        self._link: Link | None = None
        self._may_connect = self._may_ask = self._may_count = True

    async def connect(self) -> None:
        if self._may_connect and (self._link is None or self._link.failure):
            self._link = self.asker = None
            try:
                async with asyncio.timeout(PATIENCE):
                    self._link = await connect(self._broker, "sacctl status")
            except (BrokerError, TimeoutError) as error:
                self.obstacle = str(error) or "AMQP does not answer"
                self._may_connect = False

    def try_again(self) -> None:
        self._may_connect = True

    async def require_cluster(self, cluster: str) -> None:
        if self._link and self._link.cluster != cluster:
            await self.close()
            self._link, self._may_connect = None, False
            self.obstacle = "--url and --api lead to different brokers"

    async def ask(self, roll: Mapping[str, list[Identity]]) -> list[Answer] | None:
        """The answers of the workers on the roll, or None if they cannot be asked."""
        expected = {worker.id for workers in roll.values() for worker in workers}
        if not expected:
            return []
        if not self._link or not self._may_ask:
            return None
        try:
            if not self.asker or not self.asker.usable:
                async with asyncio.timeout(PATIENCE):
                    self.asker = await Asker.open(self._link)
            timeout = ANSWER_TIMEOUT + len(expected) / 1000
            answers = await self.asker.ask(roll, Ask(), expected, timeout)
        except (SacctlError, TimeoutError) as error:
            self.obstacle = str(error) or "the broker does not take the question"
            self._may_ask = not isinstance(error, Forbidden)
            self.asker = None
            return None
        if self.asker.usable:
            return answers
        self.obstacle = "the broker does not pass questions on"
        return None

    async def counts(self, queues: Iterable[str]) -> dict[str, Counts]:
        link, remaining = self._link, iter(queues)
        counts: dict[str, Counts] = {}
        if not link or not self._may_count:
            return counts

        async def count_some() -> None:
            channel = None
            for queue in remaining:
                with suppress(SacctlError):
                    if channel is None or channel.failure:
                        channel = await link.channel()
                    counts[queue] = await channel.counts(queue)
            if channel:
                await channel.close()

        try:
            async with asyncio.timeout(PATIENCE):
                await asyncio.gather(*(count_some() for _ in range(_PARALLEL_CHANNELS)))
        except TimeoutError:
            link.abort(Unreachable("the broker is slow to count"))
            self._may_connect = False
        self._may_count = bool(counts) or link.failure is not None
        return counts

    async def close(self) -> None:
        if self._link:
            await self._link.close()
