"""Whether a queue can take a message without pushing its oldest one out."""

import asyncio
from dataclasses import replace
from math import inf

from sacctl.broker.link import Link
from sacctl.core.behaviour import UNKNOWN, Behaviour
from sacctl.core.endpoints import Broker
from sacctl.core.errors import CannotTell
from sacctl.core.observing.role import TAG_LAG
from sacctl.core.observing.statistics import SIZE_LAG, Statistics
from sacctl.core.queues import Queue
from sacctl.core.visits import require_keeps
from sacctl.host.clock import monotonic
from sacctl.ops.locate import statistics_of

SETTINGS_LAST = 5.0
"""How long a queue's settings are cached. The broker's statistics lag by as much anyway."""
POLL = 0.25


class Room:
    """A queue's count is live, but its size in bytes shows only in statistics, which lag."""

    def __init__(self, broker: Broker, link: Link, queue: str) -> None:
        self._broker, self._link, self._queue = broker, link, queue
        self._statistics = Statistics(Queue(queue, link.vhost, policy_is_known=False))
        self._read_at = -inf
        self._most_ready, self._most_bytes = 0, 0
        """Upper bounds: what the queue was last known to hold, plus all that we sent since."""
        self._listed_since = inf
        """Since when the statistics have shown their present count."""

    async def behaviour(self) -> Behaviour:
        if monotonic() - self._read_at > SETTINGS_LAST:
            await self._read()
        return Behaviour(self._statistics.queue, self._link.version)

    def forget_settings(self) -> None:
        """Call this after a refusal, since the user may mend the settings at any moment."""
        self._read_at = -inf

    async def is_limited(self) -> bool:
        """Whether the queue may refuse a message, or drop one to make room."""
        queue = (await self.behaviour()).queue
        limits = queue.values_of("max-length") + queue.values_of("max-length-bytes")
        return bool(limits) or not queue.policy_is_known

    async def require_known(self) -> None:
        """Refuse if an unreadable policy may limit the queue, unless the queue is empty."""
        deadline = monotonic() + TAG_LAG
        while (await self.behaviour()).drops_head is UNKNOWN and await self._ready() != 0:
            if monotonic() > deadline:
                raise CannotTell(
                    f"cannot tell whether a policy limits the length of '{self._queue}'",
                    "Check --api and the user's management tag, or give --force to risk that.",
                )
            await self._read_again()

    async def take(self, size: int) -> None:
        """Raises unless that many bytes fit. All earlier messages must have been confirmed."""
        behaviour = await self.behaviour()
        visible = replace(behaviour, queue=replace(behaviour.queue, policy_is_known=True))
        if visible.drops_head:
            ready, held = await self._contents(visible.setting("max-length-bytes") is not None)
            held = None if held is None else held + size
            if visible.is_nearly_full(ready, held):
                self.forget_settings()
                require_keeps(visible, ready, held, for_long=False)
        self._most_ready, self._most_bytes = self._most_ready + 1, self._most_bytes + size

    async def _contents(self, needs_size: bool) -> tuple[int | None, int | None]:
        """How many messages are ready, and at most how many bytes they have."""
        deadline = monotonic() + TAG_LAG + SIZE_LAG
        while True:
            ready, statistics = await self._ready(), self._statistics
            size = statistics.size if self._read_at - self._listed_since >= SIZE_LAG else None
            if ready == 0:
                self._most_ready, self._most_bytes = 0, 0
            elif ready is not None and ready == statistics.ready and size is not None:
                self._most_ready, self._most_bytes = ready, size
            if ready is not None and ready <= self._most_ready:
                return ready, self._most_bytes
            if not needs_size or monotonic() > deadline:
                return ready, None
            await self._read_again()

    async def _ready(self) -> int | None:
        counts = await self._link.counts(self._queue)
        return None if counts.tells_nothing else counts.ready

    async def _read(self) -> None:
        for found in await statistics_of(self._broker, self._link, (self._queue,)):
            if found.ready != self._statistics.ready:
                self._listed_since = monotonic()
            self._statistics = found
        self._read_at = monotonic()

    async def _read_again(self) -> None:
        await asyncio.sleep(POLL)
        await self._read()
