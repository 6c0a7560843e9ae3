"""Block until conditions hold, all at once."""

import asyncio
from dataclasses import dataclass
from time import monotonic

from sacctl.core.endpoints import Broker
from sacctl.core.errors import AnswerIsNo, Unreachable
from sacctl.core.evidence import TAG_LAG
from sacctl.core.queues import not_sac_error
from sacctl.core.text import counted
from sacctl.ops.survey import POLL, Seen, surveying


@dataclass(frozen=True)
class Conditions:
    active: str | None = None
    any_active: bool = False
    standbys: int | None = None
    drained: bool = False


class _Drain:
    """Tells an empty queue from statistics that only say so."""

    def __init__(self) -> None:
        self._empty_since: dict[str, float] = {}

    def unmet(self, seen: Seen) -> str | None:
        sighting, seat, now = seen.sighting, seen.reading.seat, monotonic()
        live, statistics, name = sighting.live, sighting.statistics, seen.status.name
        ready = live.ready if live else statistics.ready
        # A worker's word on what it holds is live. The statistics have to agree all the same,
        # since a consumer that has cancelled keeps its messages.
        by_worker = seat is not None and live is not None and live.consumers > 0
        unacked = (
            (seat.held or statistics.unacked or 0) if seat and by_worker else statistics.unacked
        )
        if ready != 0 or unacked != 0 or not statistics.has_majority:
            self._empty_since.pop(name, None)
            if ready or unacked:
                return f"{ready or 0:,} ready and {unacked or 0:,} unacked"
            return "no count of its messages"
        # Twice even for a worker, since a message may be on its way to it.
        if now - self._empty_since.setdefault(name, now) < (POLL if by_worker else TAG_LAG):
            return "counts that are too old to show that it is empty"
        return None


async def wait(broker: Broker, name: str, conditions: Conditions, timeout: float) -> None:
    deadline, drain = monotonic() + timeout, _Drain()
    unmet: list[str] | None = None
    async with surveying(broker, name) as survey:
        while True:
            try:
                seen = await survey.look()
            except Unreachable as failure:
                if unmet is None:
                    raise
                unmet, drain = [failure.cause], _Drain()
                survey.start_over()
            else:
                unmet = [line for each in seen for line in _unmet(each, conditions, drain)]
            if not unmet:
                return
            if monotonic() >= deadline:
                raise AnswerIsNo(f"timed out after {timeout:g} s", *unmet[:5])
            await asyncio.sleep(POLL)


def _unmet(seen: Seen, conditions: Conditions, drain: _Drain) -> list[str]:
    status, unmet = seen.status, []
    if conditions.drained and (reason := drain.unmet(seen)):
        unmet.append(f"has {reason}")
    if conditions.active is not None or conditions.any_active or conditions.standbys:
        if status.state == "not-sac":
            raise not_sac_error(status.name, 0)
        standbys = status.live_standbys
        if status.active is None:
            unmet.append(f"has no confirmed active consumer ({status.state})")
        elif conditions.active not in (None, status.active.name):
            unmet.append(f"has {status.active.name} active")
        elif standbys < (conditions.standbys or 0):
            unmet.append(f"has {counted(standbys, 'standby')}")
    return [f"'{status.name}' {reason}" for reason in unmet]
