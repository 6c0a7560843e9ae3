"""Move the active role of one queue to a standby, and confirm who took it.

Other commands that move a role share its checks for held messages and closed connections.
"""

from contextlib import nullcontext, suppress
from dataclasses import dataclass, field

from sacctl.base.errors import AnswerIsNo, CannotTell, Refused, Unknown
from sacctl.base.text import Say, counted
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.findings import restart_queue
from sacctl.rabbit.held_records import losing_settings
from sacctl.rabbit.protocol import VISITOR_TAG, Answer
from sacctl.rabbit.queues import held_name, not_sac_error
from sacctl.rabbit.statistics import ROW_LAG
from sacctl.roles.moves import send_to_back
from sacctl.roles.preemption import can_pause, paused
from sacctl.status.logic.held import holders
from sacctl.status.logic.observation import Observation
from sacctl.status.logic.status import Consumer, Status
from sacctl.status.survey import PATIENCE, Survey

REJOIN_TIMEOUT = 10.0
PAUSE_TIMEOUT = 10.0
MESSAGE_TIMEOUT = 60.0
_UNCHANGED = "Nothing was changed."


@dataclass
class HandoverPlan:
    seen: Observation
    active: Consumer
    successor: Consumer | None
    by_force: bool
    """True if the active consumer cannot be asked, so that its connection has to be closed."""
    casualties: list[str] = field(default_factory=list)
    """What else a forced close would end."""
    passed_over: list[Consumer] = field(default_factory=list)
    """Standbys without `--hold`, while keys are held. They go to the back first."""

    @property
    def is_gentle(self) -> bool:
        """Whether the active consumer can be made to finish its messages before it is closed."""
        return self.by_force and can_pause(self.seen)

    def answer_of(self, consumer: Consumer) -> Answer:
        answers = self.seen.evidence.answers or []
        return next(answer for answer in answers if answer.report.worker.id == consumer.worker_id)


async def plan_handover(
    survey: Survey, seen: Observation, to: str | None, force: bool, leaver: str | None = None
) -> HandoverPlan | None:
    """Check that a handover is safe. None if `to` is active already."""
    if _may_have_unlisted(seen, to, force):
        async for (seen,) in survey.looks(ROW_LAG + 1):
            if seen.settled and not _may_have_unlisted(seen, to, force):
                break
        if not seen.settled:
            (seen,) = await survey.settle()
    status = seen.status
    for limit in (each for each in status.findings if each.code == "at-delivery-limit"):
        raise AnswerIsNo(f"on '{status.name}', {limit.message}", f"{_UNCHANGED} First: {limit.fix}")
    active = _active(seen, force)
    if to and active.is_called(to) and not any(other.is_called(to) for other in status.standbys):
        return None
    standbys = [other for other in status.standbys if other is not active]
    if active.has_no_channel:
        raise AnswerIsNo(
            f"{active.label} cannot be asked to step aside, and --force cannot close it, as "
            "RabbitMQ does not show which connection such a consumer is on",
            f"{_UNCHANGED} Restart that process, or close its connection in the management UI.",
        )
    if all(standby.answers is False for standby in standbys):
        cause = f"'{status.name}' has no live standby to take over"
        cause += ", as far as can be seen without the API's statistics" * (status.unlisted is None)
        how = "one with `sacctl consume --standby`" if active.worker_id else "another consumer"
        raise AnswerIsNo(cause, f"{_UNCHANGED} Start {how}.")
    silent = [standby.name for standby in standbys if standby.answers is False]
    if silent and not force:
        cause = f"the standby {silent[0]} does not answer, and may be the next to become active"
        raise AnswerIsNo(cause, f"{_UNCHANGED} Restart it, or give --force to risk that.")
    successor = _successor(status, standbys, to) if to is not None else None
    plan = HandoverPlan(seen, active, successor, not active.answers or bool(seen.role.holder))
    if needs_hold_worker(seen):
        plan.passed_over = _without_hold(plan, standbys)
    await require_held_survive(survey, seen, force)
    if plan.by_force and not force:
        why = "does not answer" if active.worker_id else "is not a sacctl worker"
        if status.not_asked and active.worker_id:
            why = f"cannot be asked ({status.not_asked})"
        raise AnswerIsNo(
            f"{active.label} {why}, so it cannot step aside by itself",
            f"{_UNCHANGED} --force closes its connection instead.",
        )
    if force and (plan.by_force or active.connection):
        plan.casualties = await casualties(survey, seen, active)
    if leaver is not None and not active.is_called(leaver):
        raise AnswerIsNo(f"{active.label} is active, not {leaver}", _UNCHANGED)
    return plan


def _without_hold(plan: HandoverPlan, standbys: list[Consumer]) -> list[Consumer]:
    """The standbys that must move back, so that the successor is a worker with --hold."""
    answers, name = plan.seen.evidence.answers or [], plan.seen.status.name
    holds = {each.report.worker.id: each.report.holds for each in answers}
    others = [each for each in standbys if not holds.get(each.worker_id or "")]
    # `plan_handover` has already decided whether to risk a silent worker.
    immovable = [each for each in others if not each.worker_id]
    if plan.successor in others or immovable or len(others) == len(standbys):
        unfit = plan.successor if plan.successor in others else (immovable or others)[0]
        assert unfit is not None
        raise AnswerIsNo(
            f"keys of '{name}' are held, and {unfit.label} is not known to be a worker with --hold",
            f"{_UNCHANGED} Stop it, and have a standby that runs with --key FIELD --hold.",
        )
    return [each for each in others if each.answers]


async def still_valid(
    survey: Survey, plan: HandoverPlan, to: str | None, force: bool
) -> HandoverPlan:
    """Plan again after the user has answered, and refuse if what they agreed to has changed."""
    survey.start_over()
    (seen,) = await survey.settle()
    fresh = await plan_handover(survey, seen, to, force)
    if not (fresh and _is_same(fresh.active, plan.active) and fresh.casualties == plan.casualties):
        raise AnswerIsNo("the queue's consumers have changed meanwhile", f"{_UNCHANGED} Try again.")
    return fresh


def _is_same(one: Consumer, other: Consumer) -> bool:
    """A worker has a new tag for each subscription, but other consumers may share a tag."""
    return (one.tag, one.identity) == (other.tag, other.identity)


def _may_have_unlisted(seen: Observation, to: str | None, force: bool) -> bool:
    """Whether the API may not yet list a consumer that the plan depends on."""
    status, answers = seen.status, seen.evidence.answers or []
    if not status.active or status.active.has_no_channel or seen.evidence.statistics.rows is None:
        return False
    if status.unlisted or (force and status.active.connection is None):
        return True
    if status.type != "quorum":
        return False
    # A quorum queue does not count its standbys, so we rely on the API's list. Once `to` has had
    # time to be listed, so has every standby ahead of it.
    seats = [a.seat(status.name) for a in answers if a.report.worker.name == to]
    return not status.standbys or any(seat and seat.confirmed_ago < ROW_LAG for seat in seats)


def _active(seen: Observation, force: bool) -> Consumer:
    status = seen.status
    if status.state == "not-sac":
        raise not_sac_error(status.name, 0)
    if status.active:
        return status.active
    if force and seen.role.holder:
        return seen.role.holder.consumer
    if status.state == "unconfirmed":
        cause = f"cannot tell who is active on '{status.name}': waiting for {status.waiting_for}"
        raise CannotTell(cause, f"{_UNCHANGED} See `sacctl status`.")
    raise AnswerIsNo(f"nobody is active on '{status.name}'", f"{_UNCHANGED} See `sacctl status`.")


def _successor(status: Status, standbys: list[Consumer], to: str) -> Consumer:
    named = [standby for standby in standbys if standby.is_called(to)]
    if len(named) != 1:
        known = ", ".join(standby.label for standby in standbys)
        cause = f"{len(named) or 'no'} standbys of '{status.name}' are named '{to}'"
        raise AnswerIsNo(cause, f"{_UNCHANGED} The standbys are: {known}")
    if named[0].answers is False:
        raise AnswerIsNo(f"{to} does not answer", f"{_UNCHANGED} Restart it first.")
    immovable = [other.label for other in standbys if other is not named[0] and not other.answers]
    if immovable or status.unlisted != 0:
        who = immovable[0] if immovable else "a consumer that the API does not list"
        raise AnswerIsNo(
            f"{who} may be ahead of {to}, and cannot be asked to step back",
            f"{_UNCHANGED} Stop that consumer, or hand over without --to.",
        )
    return named[0]


async def casualties(survey: Survey, seen: Observation, consumer: Consumer) -> list[str]:
    """Describe the channels and other consumers that closing this connection would end."""
    management, status, connection = survey.management, seen.status, consumer.connection
    if no_api := seen.evidence.no_api:
        cause = f"only the API can close a connection, and {no_api.cause}"
        raise type(no_api)(cause, _UNCHANGED, *no_api.advice)
    if connection is None:
        cause = f"the API does not show the connection of {consumer.label}"
        cause += ", as it never does for such a consumer" * consumer.has_no_channel
        raise CannotTell(cause, f"{_UNCHANGED} Stop that process on its host.")
    name = consumer.connection_name
    channels = counted(await management.channels_on(connection), "channel")
    lines = [f"the connection {connection}{f' ({name})' if name else ''}, with {channels}"]
    others = await management.consumers_on(status.vhost, connection)
    with suppress(ValueError):  # Once only: another of its channels may use the same tag.
        others.remove((status.name, consumer.tag))
    return lines + [f"its consumer '{tag}' on the queue '{queue}'" for queue, tag in sorted(others)]


async def hand_over(survey: Survey, plan: HandoverPlan, patience: float | None, say: Say) -> Status:
    """Carry the plan out, and return the status that confirms the successor."""
    status, active, asker = plan.seen.status, plan.active, survey.amqp().asker
    try_again = f"{active.label} was not asked to step aside. Try again."
    timeout = patience or (PAUSE_TIMEOUT if plan.by_force else MESSAGE_TIMEOUT)

    async def to_back(consumers: list[Consumer], patience: float) -> bool:
        workers = {status.name: [plan.answer_of(consumer) for consumer in consumers]}
        topics = plan.seen.evidence.queue.topics
        return not consumers or bool(asker and await send_to_back(asker, topics, workers, patience))

    if successor := plan.successor:
        others = [c for c in status.consumers if c not in (successor, active)]
        in_line = await to_back(others, REJOIN_TIMEOUT)
        (now,) = await survey.look(thorough=False)
        if not in_line or not any(_is_same(successor, each) for each in now.status.consumers):
            cause = f"could not put {successor.label} first among the standbys"
            raise AnswerIsNo(f"{cause}, as they have changed", try_again)
    elif not await to_back(plan.passed_over, REJOIN_TIMEOUT):
        raise AnswerIsNo("a standby without --hold has not made way, and keys are held", try_again)
    if plan.by_force or not await to_back([active], timeout):
        if not plan.casualties or active.connection is None:
            raise AnswerIsNo(
                f"{active.label} has not finished its message after {timeout:g} s",
                "It will still step aside when it has. --force would close its connection.",
            )
        async with paused(survey, plan.seen, timeout, say) if plan.is_gentle else nullcontext():
            say(f"closing the connection of {active.label}")
            if not await survey.management.close_connection(active.connection):
                cause = f"the broker no longer has the connection of {active.label}"
                raise Refused(cause, "Try again.")
        if plan.seen.role.holder and plan.seen.evidence.behaviour.leaves_ghosts:
            say(
                "this broker keeps a pre-empted consumer in line, "
                "where it would leave the queue with no active consumer"
            )
            say(f"to remove it: {restart_queue(plan.seen.evidence.queue)}")
    return await _confirm(survey, plan)


async def _confirm(survey: Survey, plan: HandoverPlan) -> Status:
    old, wanted = plan.active, plan.successor
    survey.start_over()
    async for (seen,) in survey.looks(2 * PATIENCE):
        new = seen.status.active
        for halt in (each for each in seen.status.findings if each.code == "no-active"):
            raise AnswerIsNo(f"{old.label} has left, but {halt.message}", f"To mend it: {halt.fix}")
        # A consumer with the old tag and no known connection may still be the old one.
        is_new = new and (new.tag != old.tag or new.identity not in (None, old.identity))
        if new and is_new and new.tag != VISITOR_TAG:
            came_back = new.worker_id is not None and new.worker_id == old.worker_id
            if came_back or (wanted and new.label != wanted.label):
                cause = f"{new.label} is active {'again' if came_back else 'instead'}"
                raise AnswerIsNo(cause, "The expected successor has gone. See `sacctl status`.")
            return seen.status
    raise CannotTell(f"{old.label} has left, but no successor is confirmed", "See `sacctl status`.")


def needs_hold_worker(observation: Observation) -> bool:
    """Whether only a `--hold` worker may get the role.

    If it is uncertain that keys are held, this is true only if such a worker answers.
    """
    held, answers = observation.status.held, observation.evidence.answers or []
    return held is not None and (not held.doubt or any(each.report.holds for each in answers))


async def require_held_survive(survey: Survey, seen: Observation, force: bool) -> None:
    """Refuse to move a worker whose held messages could be dropped when it returns them."""
    if seen.status.held is None or seen.evidence.held_queue.exists is False:
        return
    name = held_name(seen.status.name)
    found = await survey.amqp().gateway.statistics((name,))
    if isinstance(found, Unknown) or not found[0].queue.policy_is_known:
        if force:
            return
        cause = f"cannot tell whether a policy would drop messages from '{name}'"
        raise CannotTell(cause, f"{_UNCHANGED} Check --api, or give --force to risk that.")
    held = Behaviour(found[0].queue, seen.evidence.broker.version)
    told = [keys for _, keys in holders(seen.evidence) if keys.keys]
    limit = held.visible_delivery_limit or 0
    can_return = bool(told) and all(k.returns is not None and k.returns < limit for k in told)
    for finding in losing_settings(held, seen.evidence.behaviour):
        if finding.code != "delivery-limit" or not can_return:
            cause = f"moving the role could lose held messages: on '{name}', {finding.message}"
            raise AnswerIsNo(cause, f"{_UNCHANGED} To lift that:", finding.fix)
    if any(keys.may_expire for keys in told):
        cause = f"messages in '{name}' still have the TTL under which they were written"
        raise AnswerIsNo(cause, f"{_UNCHANGED} The worker writes them again, so try in a moment.")
