"""Whether a queue can take a message without pushing its oldest one out."""

from math import inf

from msgspec.structs import replace

from sacctl.base.errors import CannotTell, Unknown, known
from sacctl.broker.gateway import Gateway
from sacctl.host.clock import monotonic, polling
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.hazards import require_keeps
from sacctl.rabbit.queues import Queue
from sacctl.rabbit.statistics import TAG_LAG, Counts, Statistics

_SETTINGS_LIFETIME = 5.0
"""How long a queue's settings are cached. The broker's statistics lag by as much anyway."""


class Room:
    """We count unacked messages too. A length limit ignores them, but only until they return."""

    def __init__(self, gateway: Gateway, queue: str) -> None:
        self._gateway, self._queue = gateway, queue
        self._listed = Statistics(Queue(queue, gateway.vhost, policy_is_known=False))
        self._read_at = -inf
        self._measured: Statistics | None = None
        self._sent = self._sent_bytes = 0
        """What we have sent since the queue was measured."""

    async def behaviour(self) -> Behaviour:
        if monotonic() - self._read_at > _SETTINGS_LIFETIME:
            listed = await self._gateway.statistics((self._queue,))
            self._listed = self._listed if isinstance(listed, Unknown) else listed[0]
            self._read_at = monotonic()
        return Behaviour(self._listed.queue, self._gateway.version)

    def forget_settings(self) -> None:
        """Call this after a refusal, since the user may change the settings at any moment."""
        self._read_at = -inf

    async def is_limited(self) -> bool:
        """Whether the queue may refuse a message, or drop one to make room."""
        queue = (await self.behaviour()).queue
        limits = queue.values_of("max-length") + queue.values_of("max-length-bytes")
        return bool(limits) or not queue.policy_is_known

    async def require_known(self, *advice: str) -> None:
        """Wait until the policy is known. If several may match, that takes the next statistics."""
        async for _ in polling(TAG_LAG, 1):
            if (await self.behaviour()).queue.policy_is_known:
                return
            self.forget_settings()
        raise CannotTell(
            f"cannot tell whether a policy limits the length or the life of '{self._queue}'",
            "Check --api and the user's management tag.",
            *advice,
        )

    async def take(self, size: int) -> None:
        """Count in a message of this size, or raise. All earlier ones must have been confirmed."""
        behaviour = await self.behaviour()
        visible = replace(behaviour, queue=replace(behaviour.queue, policy_is_known=True))
        if visible.drops_head is True:
            live = await self._gateway.sure_counts(self._queue)
            if visible.is_nearly_full(*self._contents(live, size)):
                self._measured = await self._measure(visible, live)
                self._sent = self._sent_bytes = 0
                contents = self._contents(await self._gateway.sure_counts(self._queue), size)
                if visible.is_nearly_full(*contents):
                    self.forget_settings()
                    require_keeps(visible, *contents, for_long=False)
        self._sent, self._sent_bytes = self._sent + 1, self._sent_bytes + size

    def _contents(self, live: Counts, size: int) -> tuple[int | None, int | None]:
        """Upper bounds for the queue's length now, and for its bytes with the next message."""
        if (measured := self._measured) is None or measured.unacked is None:
            return None, None
        count = max(measured.listed + self._sent, live.ready + measured.unacked)
        theirs = measured.size_at(count - self._sent)
        return count, None if theirs is None else theirs + self._sent_bytes + size

    async def _measure(self, behaviour: Behaviour, live: Counts) -> Statistics:
        gateway, needs_size = self._gateway, behaviour.setting("max-length-bytes") is not None
        if not (live.consumers or self._listed.unacked or (needs_size and live.ready)):
            return Statistics(behaviour.queue, ready=live.ready, unacked=0)
        if not (needs_size or behaviour.may_be_quorum):
            for each in await (await gateway.api()).own_counts_of_all(gateway.vhost):
                if each.queue.name == self._queue:
                    return each
        return known(await gateway.next_report(self._queue, needs_size))
