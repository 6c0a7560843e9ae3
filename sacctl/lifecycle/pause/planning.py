"""Decide how each queue can be paused, and refuse where that could lose a message."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from math import inf

from sacctl.base.errors import AnswerIsNo, CannotTell, Unknown, known
from sacctl.base.text import Say
from sacctl.messages.safety import safe_prefetch
from sacctl.rabbit.hazards import at_limit, hazards, lift_delivery_limit
from sacctl.rabbit.markers import Pause, keeper_name
from sacctl.rabbit.queues import not_sac_error, refuse_stream
from sacctl.rabbit.statistics import Counts
from sacctl.roles.checks import Closing, casualties, require_held_survive
from sacctl.roles.preemption import acks_each_message, is_idle, obstacle_to_outranking
from sacctl.status.logic.observation import Observation
from sacctl.status.logic.pauses import deaf_consumers
from sacctl.status.survey import Survey

UNCHANGED = "Nothing was changed."


class Way(Enum):
    MARKER = "marker"
    """All consumers are workers, so the marker is enough. Every other way sets it too."""
    JOIN = "join"
    """There is no consumer, and we take the role before one comes."""
    OUTRANK = "outrank"
    DISCONNECT = "disconnect"


@dataclass(frozen=True)
class Request:
    reason: str | None
    duration: float | None
    force: bool
    command: tuple[str, ...]


@dataclass
class QueuePlan:
    seen: Observation
    way: Way
    prefetch: int = 1
    casualties: list[Closing] = field(default_factory=list)
    risks: list[str] = field(default_factory=list)
    """What only --force lets pass."""
    standing: Pause | None = None
    """A pause that is there already, and that does all that is asked."""

    @property
    def name(self) -> str:
        return self.seen.status.name

    @property
    def vhost(self) -> str:
        return self.seen.status.vhost

    @property
    def gist(self) -> object:
        return self.vhost, self.name, self.way, self.casualties, self.risks


def needs_role(seen: Observation) -> bool:
    """Whether the marker alone would not keep every consumer from working."""
    consumers = seen.status.consumers
    return not consumers or not all(each.worker_id for each in consumers)


async def plan_pause(survey: Survey, seen: Observation, request: Request, say: Say) -> QueuePlan:
    _require_known(seen)
    require_all_obey(seen)
    status, plan = seen.status, QueuePlan(seen, Way.MARKER)
    plan.standing = await _standing_pause(survey, seen, request)
    _accept(plan, request, _dangers_of_waiting(seen))
    if not needs_role(seen):
        return plan
    plan.way, why_not = Way.JOIN, None
    if status.consumers:
        plan.seen, why_not = await _watch_active(survey, seen, say)
        plan.way = Way.DISCONNECT if why_not else Way.OUTRANK
    if why_not and not request.force:
        raise AnswerIsNo(
            f"the consumers of '{plan.name}' can only be paused by disconnecting them, "
            f"because {why_not}",
            f"{UNCHANGED} --force closes their connections, and they wait once they are back.",
        )
    if plan.way is not Way.OUTRANK and seen.evidence.queue.auto_delete:
        cause = f"'{plan.name}' would be deleted, with its messages, when the pause ends"
        raise AnswerIsNo(cause, f"{UNCHANGED} An auto-delete queue goes with its last consumer.")
    _accept(plan, request, _dangers_of_returning(plan))
    if plan.way is Way.OUTRANK:
        plan.prefetch = max(1, seen.evidence.statistics.returned or 0)
    else:  # Without a count of returned messages, the claim finds their end by going round.
        plan.prefetch = safe_prefetch(plan.seen, 1, 1)
    if plan.way is Way.DISCONNECT:
        await require_held_survive(survey, seen, request.force)
        for consumer in (each for each in status.consumers if not each.answers):
            plan.casualties.append(await casualties(survey, seen, consumer))
    return plan


def _require_known(seen: Observation) -> None:
    status, evidence = seen.status, seen.evidence
    refuse_stream(evidence.queue)
    for failure in filter(None, [evidence.no_api, evidence.no_amqp]):
        raise type(failure)(failure.cause, UNCHANGED, *failure.advice)
    if status.state == "not-sac":
        raise not_sac_error(status.name, 0)
    if status.state == "no-active":
        raise AnswerIsNo(
            f"nobody is active on '{status.name}'", f"{UNCHANGED} See `sacctl status`."
        )
    if status.state == "unconfirmed" or status.unlisted != 0:
        why = status.waiting_for or "the API to list all of its consumers"
        cause = f"cannot tell who consumes '{status.name}': waiting for {why}"
        raise CannotTell(cause, f"{UNCHANGED} See `sacctl status`.")


def require_all_obey(seen: Observation) -> None:
    status = seen.likely
    for worker in (each for each in deaf_consumers(seen.evidence, status) if each.worker_id):
        cause = f"the worker {worker.name} is too old to obey a pause"
        raise AnswerIsNo(cause, "Nothing was paused. Upgrade it, or stop it.")
    for worker in (each for each in status.consumers if each.worker_id and not each.answers):
        why = f"cannot be asked ({status.not_asked})" if status.not_asked else "does not answer"
        cause = f"the worker {worker.name} {why}, so it may be at work on '{status.name}'"
        raise AnswerIsNo(cause, "Nothing was paused. See `sacctl status`.")


async def _standing_pause(survey: Survey, seen: Observation, request: Request) -> Pause | None:
    """Refuse to change another's pause. One whose process has died is ours to replace."""
    if isinstance(marker := seen.evidence.pause, Unknown):
        raise marker.error
    if (pause := seen.status.paused) is None:
        return None
    gateway, keeper = survey.amqp(seen.status.vhost).gateway, keeper_name(seen.status.name)
    counts = await gateway.counts(keeper) if await gateway.exists(keeper) else Counts(0, 0)
    is_abandoned = isinstance(counts, Counts) and not counts.consumers
    if is_abandoned and (pause.holds_role or needs_role(seen)):
        return None
    is_same = pause.until is None and request.duration is None and not request.command
    if is_abandoned and is_same:
        return pause
    raise AnswerIsNo(
        f"'{seen.status.name}' is already paused {pause.description}",
        f"{UNCHANGED} `sacctl resume` ends that pause.",
    )


async def _watch_active(
    survey: Survey, seen: Observation, say: Say
) -> tuple[Observation, str | None]:
    """The latest observation, and why the active consumer cannot be outranked."""
    active, name = seen.status.active, seen.status.name
    assert active is not None
    if obstacle := await obstacle_to_outranking(survey, seen):
        return seen, obstacle
    if active.answers:
        is_failing = active.in_hand and (active.in_hand.last_error or active.in_hand.failing)
        return seen, f"{active.name} is failing on a message" if is_failing else None
    if (seen.status.ready or not is_idle(seen)) and await acks_each_message(survey, seen, say):
        return seen, None
    if not seen.status.ready:
        say(f"waiting for a new report, to see whether {active.process_label} holds a message")
        report = known(await survey.amqp(seen.status.vhost).gateway.next_report(name))
        has_acked = (report.finished or 0) > (seen.evidence.statistics.finished or 0)
        if report.unacked == 0 or (has_acked and active.prefetch == 1):
            return seen, None
    return seen, f"{active.label} is not seen to ack each message"


def _dangers_of_waiting(seen: Observation) -> Iterator[tuple[str, str]]:
    """Each danger, and the way to remove it."""
    status, behaviour = seen.status, seen.evidence.behaviour
    if not behaviour.queue.policy_is_known:
        yield "its policy cannot be read, and may drop messages that wait", "see `sacctl status`"
    for finding in hazards(behaviour):
        if finding.code in ("message-ttl", "length-limit"):
            yield finding.message, finding.fix
    if status.active and status.active.in_hand and status.active.in_hand.expires:
        yield "its messages have an expiration", "publish them without one"
    for each in (each for each in status.consumers if each.auto_ack):
        danger = f"{each.label} uses automatic acks, so nothing shows when its work has stopped"
        yield danger, "turn automatic acks off"


def _dangers_of_returning(plan: QueuePlan) -> Iterator[tuple[str, str]]:
    """Holding the role means taking the first message, and giving it back at the end."""
    status, evidence = plan.seen.status, plan.seen.evidence
    behaviour, returned = evidence.behaviour, evidence.statistics.returned
    if behaviour.delays_returns and behaviour.setting("delayed-retry-type") != "returned":
        danger = "delayed retry would let later messages overtake the first"
        yield danger, next(each.fix for each in hazards(behaviour) if each.code == "delayed-retry")
    if isinstance(limit := behaviour.delivery_limit, int):
        acked_first = (status.active.prefetch or inf) if status.active else 0
        may_be_near = status.ready != 0 and (returned is None or returned > acked_first)
        if limit == 0 or (may_be_near and not (plan.way is Way.OUTRANK and returned is None)):
            danger = (
                f"its first message may have been returned before, and {at_limit(behaviour, limit)}"
            )
            yield danger, lift_delivery_limit(behaviour)


def _accept(plan: QueuePlan, request: Request, dangers: Iterator[tuple[str, str]]) -> None:
    for danger, way_out in dangers:
        if not request.force:
            raise AnswerIsNo(
                f"a pause of '{plan.name}' is not safe: {danger}",
                f"{UNCHANGED} Give --force to risk that, or first: {way_out}",
            )
        plan.risks.append(danger)
