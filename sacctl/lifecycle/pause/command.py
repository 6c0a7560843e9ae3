"""Runs the COMMAND of a pause, which may go on only while the broker confirms our roles."""

import asyncio
import os
import secrets
import signal
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf

from sacctl.base.errors import BadUsage, SacctlError, Silent, known
from sacctl.base.text import Say
from sacctl.broker.link import HEARTBEAT
from sacctl.host.clock import clock, unix_time
from sacctl.host.loop import start, within
from sacctl.host.processes import Child, Processes, ProcessGroup
from sacctl.rabbit.protocol import Identity
from sacctl.roles.preemption import Claim

STOP_PATIENCE = 10.0
"""How long COMMAND gets after SIGTERM, while the pause still holds."""
_PROOFS_PER_TERM = 5


async def run_under_lease(
    words: tuple[str, ...],
    claims: list[Claim],
    until: float | None,
    ending: Callable[[], Awaitable[bool]],
    on_lapse: Callable[[SacctlError], None],
    say: Say,
) -> int | None:
    """Return its exit code, or None if it had to be stopped. `ending` waits for the pause's end."""
    processes = Processes(say=say)
    lease = _Lease(processes, claims, inf if until is None else clock() + until - unix_time())
    group = ProcessGroup(processes)
    await lease.renew()
    renewing = start(lease.keep(on_lapse))
    try:
        child = group.spawn(words, os.environ, {})
    except OSError as error:
        raise BadUsage(f"cannot start '{words[0]}': {error.strerror}") from None
    waits = [asyncio.ensure_future(child.wait()), asyncio.ensure_future(ending())]
    try:
        with _terminal_for(child):
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        if child.status is None or (child.status == -signal.SIGKILL and lease.has_lapsed):
            if lease.has_lapsed and clock() < lease.end:
                on_lapse(lease.silence)
            return None
        processes.dismiss_guardian()  # What it has left running, such as a service, may stay.
        return child.status if child.status >= 0 else 128 - child.status
    finally:
        if child.status is None:
            if not (lease.has_lapsed or any(each.is_lost for each in claims)):
                group.signal(signal.SIGTERM)
                await within(STOP_PATIENCE, child.wait())
            await processes.close()
        for task in renewing, *waits:
            task.cancel()


class _Lease:
    """The guardian kills COMMAND when this runs out, even if we are frozen or killed."""

    def __init__(self, processes: Processes, claims: list[Claim], end: float) -> None:
        self._processes, self._claims, self.end, self._expires = processes, claims, end, end
        terms = (each.seen.evidence.behaviour.lease_term(HEARTBEAT) for each in claims)
        self._term = min(terms, default=inf)
        self._tag = Identity("pause", "", os.getpid(), secrets.token_hex(4)).proof_tag

    @property
    def has_lapsed(self) -> bool:
        return clock() >= self._expires

    @property
    def silence(self) -> Silent:
        return Silent(f"the broker has not confirmed it for {self._term:g} s")

    async def renew(self) -> None:
        asked = clock()
        await asyncio.gather(*map(self._prove, self._claims))
        self._expires = min(self.end, asked + self._term)
        if self._expires < inf:
            self._processes.kill_at(self._expires)

    async def keep(self, on_lapse: Callable[[SacctlError], None]) -> None:
        while self._claims and clock() < self.end:
            await asyncio.sleep(self._term / _PROOFS_PER_TERM)
            if self.has_lapsed and clock() < self.end:
                on_lapse(self.silence)
                return
            with suppress(SacctlError):  # Without a proof, the lease is just not renewed.
                await within(self._expires - clock(), self.renew())

    async def _prove(self, claim: Claim) -> None:
        """A classic queue answers a passive declare itself. A quorum queue has to commit."""
        queue, behaviour = claim.seen.status.name, claim.seen.evidence.behaviour
        async with claim.channel.link.borrowed() as channel:
            # A leaderless queue counts 0 consumers, and subscribing would end the connection.
            if not known(await channel.counts(queue)).consumers:
                raise self.silence
            if behaviour.may_be_quorum:
                await channel.commit_subscription(queue, self._tag, claim.prefetch)


@contextmanager
def _terminal_for(child: Child) -> Iterator[None]:
    """COMMAND has a process group of its own, which could not read our terminal."""
    ours, before = os.getpgrp(), signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    was_ours = False
    with suppress(OSError):
        if was_ours := os.tcgetpgrp(0) == ours:
            os.tcsetpgrp(0, theirs := os.getpgid(child.pid))
            os.killpg(theirs, signal.SIGCONT)
    try:
        yield
    finally:
        if was_ours:
            with suppress(OSError):
                os.tcsetpgrp(0, ours)
        signal.signal(signal.SIGTTOU, before)
