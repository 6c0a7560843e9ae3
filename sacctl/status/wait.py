"""`wait`: block until a queue meets all the given conditions at the same time."""

from collections import defaultdict
from dataclasses import dataclass

from sacctl.base.errors import AnswerIsNo, OtherBroker, SacctlError, Unreachable, WrongKind
from sacctl.base.text import counted
from sacctl.broker.management import MaybeOtherBroker
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.queues import Selection, not_sac_error
from sacctl.status.logic.emptiness import Emptiness, Empty
from sacctl.status.logic.observation import Observation
from sacctl.status.survey import surveying


@dataclass(frozen=True)
class Conditions:
    active: str | None = None
    any_active: bool = False
    standbys: int | None = None
    drained: bool = False


async def wait(broker: Broker, name: str, conditions: Conditions, timeout: float) -> None:
    emptiness, unmet = defaultdict[str, Emptiness](Emptiness), list[str]()
    doubt: SacctlError | None = None
    async with surveying(broker, Selection((name,)), for_drain=conditions.drained) as survey:
        async for seen in survey.watch(timeout):
            if isinstance(seen, Unreachable):
                unmet, doubt = [seen.cause], None
                emptiness.clear()
            elif isinstance(seen, SacctlError):
                raise seen
            elif isinstance(other := seen[0].evidence.no_amqp, MaybeOtherBroker):
                doubt = other
                emptiness.clear()
            else:
                _require_sources(seen, needs_api=conditions.drained and not unmet)
                reasons = [
                    reason
                    for each in _concerned(seen, conditions)
                    for reason in _unmet(each, conditions, emptiness[each.status.name])
                ]
                if not reasons:
                    return
                unknown = [f"Not known: {what}" for what in seen[0].status.unknown]
                unmet, doubt = [*reasons[:5], *unknown], None
    raise doubt or AnswerIsNo(f"timed out after {timeout:g} s", *unmet)


def _require_sources(observations: list[Observation], needs_api: bool) -> None:
    if isinstance(other := observations[0].evidence.no_amqp, OtherBroker):
        raise other
    no_api = next(filter(None, (each.evidence.no_api for each in observations)), None)
    if no_api and needs_api:
        raise no_api  # Only the API counts unacked messages.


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


def _unmet(observation: Observation, conditions: Conditions, emptiness: Emptiness) -> list[str]:
    status, unmet = observation.status, []
    if conditions.drained and not isinstance(verdict := emptiness.judge(observation), Empty):
        unmet.append(verdict.cause)
    if conditions.active is not None or conditions.any_active or conditions.standbys is not None:
        if status.state == "not-sac" and status.type != "stream":
            raise not_sac_error(status.name, 0)
        standbys = status.live_standbys
        if status.active is None:
            unmet.append(f"'{status.title}' has no confirmed active consumer ({status.state})")
        elif status.has_only_a_pause:
            unmet.append(f"'{status.title}' is paused, and has no consumer")
        elif conditions.active is not None and not status.active.is_called(conditions.active):
            unmet.append(f"'{status.title}' has {status.active.label} active")
        elif standbys < (conditions.standbys or 0):
            unmet.append(f"'{status.title}' has {counted(standbys, 'standby')}")
    return unmet
