"""Keeps a worker's lease on its connection, and gives the connection up when the lease runs out."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from sacctl.broker.link import Channel, Link
from sacctl.core.errors import SacctlError, Silent
from sacctl.core.lease import Lease
from sacctl.host.loop import start

TICK = 0.1
PINGS_PER_TERM = 6


class Fence:
    """Hearing from the broker proves nothing: only a round trip shows that it still hears us."""

    _channel: Channel

    def __init__(
        self,
        link: Link,
        term: float,
        is_working: Callable[[], bool],
        on_renewed: Callable[[float], None],
    ) -> None:
        self.lease = Lease(term, monotonic())
        self._link = link
        self._is_working = is_working
        self._on_renewed = on_renewed
        self._pinging = False

    async def open(self) -> None:
        self._channel = await self._link.channel()
        await self.ping()
        self._tick()

    async def ping(self) -> None:
        sent = monotonic()
        await self._channel.set_prefetch(1, timeout=None)
        self.lease.tick(monotonic())
        self.lease.renew(sent)
        self._on_renewed(self.lease.expires)

    def holds(self) -> bool:
        """False, with the connection given up, if a standby may have been promoted."""
        now, term = monotonic(), self.lease.term
        # With no handler at work, a large message that delays the ping is no reason to leave.
        if now >= self.lease.expires and (
            self._is_working() or now - self._link.wire.last_heard > term
        ):
            self._link.abort(Silent(f"no word from {self._link.node} for {term:g} s"))
        return not self._link.failure

    def _tick(self) -> None:
        now, lease = monotonic(), self.lease
        if not self.holds():
            return
        lease.tick(now)
        due = lease.expires - now < lease.term * (1 - 1 / PINGS_PER_TERM)
        if (due or lease.in_doubt) and not self._pinging:
            self._pinging = True
            start(self._ping_quietly())
        asyncio.get_running_loop().call_later(TICK, self._tick)

    async def _ping_quietly(self) -> None:
        with suppress(SacctlError):  # The link has told everyone.
            await self.ping()
        self._pinging = False
