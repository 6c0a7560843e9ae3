"""Block until conditions hold, all at once."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass

from sacctl.broker.management import MaybeOtherBroker
from sacctl.core.endpoints import Broker
from sacctl.core.errors import AnswerIsNo, OtherBroker, Unreachable, WrongKind
from sacctl.core.observing.drain import Drain
from sacctl.core.observing.observation import Observation
from sacctl.core.queues import Selection, not_sac_error
from sacctl.core.text import counted
from sacctl.host.clock import monotonic
from sacctl.ops.survey.survey import POLL, surveying


@dataclass(frozen=True)
class Conditions:
    active: str | None = None
    any_active: bool = False
    standbys: int | None = None
    drained: bool = False


async def wait(broker: Broker, name: str, conditions: Conditions, timeout: float) -> None:
    deadline, drains = monotonic() + timeout, defaultdict[str, Drain](Drain)
    unmet: list[str] | None = None
    async with surveying(broker, Selection((name,)), for_drain=conditions.drained) as survey:
        while unmet is None or monotonic() < deadline:
            try:
                async for observations in survey.looks(deadline - monotonic()):
                    other = observations[0].evidence.no_amqp
                    if isinstance(other, MaybeOtherBroker) and monotonic() < deadline:
                        drains.clear()
                        continue
                    _require_sources(observations, needs_api=conditions.drained and unmet is None)
                    unknown = [f"Not known: {what}" for what in observations[0].status.unknown]
                    unmet = [
                        f"'{each.status.title}' {reason}"
                        for each in _concerned(observations, conditions)
                        for reason in _unmet(each, conditions, drains[each.status.name])
                    ]
                    if not unmet:
                        return
                    survey.try_again()
            except Unreachable as failure:
                if unmet is None:
                    raise
                unmet, unknown = [failure.cause], []
                drains.clear()
                survey.start_over()
                await asyncio.sleep(POLL)
    raise AnswerIsNo(f"timed out after {timeout:g} s", *unmet[:5], *unknown)


def _require_sources(observations: list[Observation], needs_api: bool) -> None:
    if isinstance(other := observations[0].evidence.no_amqp, OtherBroker):
        raise other
    no_api = next(filter(None, (each.evidence.no_api for each in observations)), None)
    if no_api and needs_api:
        raise no_api  # Nothing else counts what is unacked.


def _concerned(observations: list[Observation], conditions: Conditions) -> list[Observation]:
    """On a stream, wait for a named consumer only in the groups that have one of that name."""
    if observations[0].status.type != "stream":
        return observations
    if conditions.drained:
        raise WrongKind(
            "--drained does not work on streams, which keep their messages and take no acks",
            "`sacctl check --max-backlog 0` shows whether each group has been sent everything.",
        )
    name = conditions.active or ""
    groups = {
        each.status.consumer_group
        for each in observations
        if any(consumer.is_called(name) for consumer in each.status.consumers)
    }
    return [each for each in observations if not groups or each.status.consumer_group in groups]


def _unmet(observation: Observation, conditions: Conditions, drain: Drain) -> list[str]:
    status, unmet = observation.status, []
    if conditions.drained and (reason := drain.unmet(observation)):
        unmet.append(f"has {reason}")
    if conditions.drained and (held := status.held):
        doubt = held.doubt and f"may have held messages: {held.doubt}"
        unmet.append(doubt or f"has {held.amount} held")
    if conditions.active is not None or conditions.any_active or conditions.standbys:
        if status.state == "not-sac" and status.type != "stream":
            raise not_sac_error(status.name, 0)
        standbys = status.live_standbys
        if status.active is None:
            unmet.append(f"has no confirmed active consumer ({status.state})")
        elif conditions.active is not None and not status.active.is_called(conditions.active):
            unmet.append(f"has {status.active.label} active")
        elif standbys < (conditions.standbys or 0):
            unmet.append(f"has {counted(standbys, 'standby')}")
    return unmet
