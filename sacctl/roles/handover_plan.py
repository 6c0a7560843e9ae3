"""Decide how one queue's role can move, and refuse what is not safe before anything changes."""

from dataclasses import dataclass, field

from sacctl.base.errors import AnswerIsNo, CannotTell
from sacctl.base.text import Say
from sacctl.rabbit.protocol import Answer, Ask, address_of, first_in_line
from sacctl.rabbit.queues import not_sac_error
from sacctl.rabbit.statistics import ROW_LAG
from sacctl.roles.checks import (
    Closing,
    casualties,
    needs_hold_worker,
    refuse_held_role,
    require_held_survive,
)
from sacctl.roles.preemption import acks_each_message, is_idle, obstacle_to_outranking
from sacctl.status.logic.line import rank_of
from sacctl.status.logic.observation import Observation
from sacctl.status.logic.status import Consumer, Status
from sacctl.status.survey import Survey

UNCHANGED = "Nothing was changed."
_SERVICE_PATIENCE = 3.0


@dataclass(frozen=True)
class Wish:
    """What the user asks of `handover`."""

    to: str | None = None
    leaver: str | None = None
    host: str | None = None
    """No consumer on this host may be left with the role."""
    force: bool = False


@dataclass
class HandoverPlan:
    seen: Observation
    active: Consumer
    by_force: bool
    """True if the active consumer cannot be asked, so that its connection has to be closed."""
    successor: Consumer | None = None
    """None if no source shows which of several standbys is next."""
    passed_over: list[Consumer] = field(default_factory=list)
    """The standbys that must not get the role. They go to the back first, or are closed."""
    casualties: dict[str, Closing] = field(default_factory=dict)
    """For each connection that may be closed, what that would end."""
    is_gentle: bool = False
    """Whether the active consumer finishes its messages before it is closed."""
    why_abrupt: str | None = None

    def answer_of(self, consumer: Consumer) -> Answer:
        answers = self.seen.evidence.answers or []
        return next(answer for answer in answers if answer.report.worker.id == consumer.worker_id)

    @property
    def gist(self) -> object:
        """What the user agrees to. A worker has a new tag for each subscription."""
        return self.seen.status.key, self.active.tag, self.active.identity, self.casualties


async def once_all_listed(
    survey: Survey, seen: list[Observation], wish: Wish, say: Say
) -> list[Observation]:
    """Look again while the API may not yet list a consumer that a plan depends on."""

    def is_early(each: Observation) -> bool:
        return _may_have_unlisted(each, wish) and not _lacks_force(each, wish)

    if any(map(is_early, seen)):
        say("waiting for the API to list any consumer that has just joined")
        async for seen in survey.looks(ROW_LAG + 1):
            if all(each.settled and not is_early(each) for each in seen):
                return seen
        return await survey.settle()
    return seen


async def plan_handover(
    survey: Survey, seen: Observation, wish: Wish, say: Say
) -> HandoverPlan | None:
    """Check that a handover is safe. None if `wish.to` is active already."""
    status, to, force = seen.status, wish.to, wish.force
    for limit in (each for each in status.findings if each.code == "at-delivery-limit"):
        raise AnswerIsNo(f"on '{status.name}', {limit.message}", f"{UNCHANGED} First: {limit.fix}")
    refuse_held_role(seen)
    active = _active(seen, force)
    if to and active.is_called(to) and not any(other.is_called(to) for other in status.standbys):
        return None
    if wish.leaver is not None and not active.is_called(wish.leaver):
        raise AnswerIsNo(f"{active.label} is active, not {wish.leaver}", UNCHANGED)
    if active.has_no_channel:
        raise AnswerIsNo(
            f"{active.label} cannot be asked to step aside, and --force cannot close it, as "
            "RabbitMQ does not show which connection such a consumer is on",
            f"{UNCHANGED} Restart that process, or close its connection in the management UI.",
        )
    if _lacks_force(seen, wish):
        why = "does not answer" if active.worker_id else "is not a sacctl worker"
        if status.not_asked and active.worker_id:
            why = f"cannot be asked ({status.not_asked})"
        raise AnswerIsNo(
            f"{active.label} {why}, so it cannot step aside by itself",
            f"{UNCHANGED} --force closes its connection instead.",
        )
    plan = HandoverPlan(seen, active, not active.answers or bool(seen.role.holder))
    await _choose_successor(survey, plan, wish)
    await require_held_survive(survey, seen, force)
    closed = [each for each in plan.passed_over if not each.answers]
    for each in *closed, *[active] * bool(force and (plan.by_force or active.connection)):
        plan.casualties[each.connection or ""] = await casualties(survey, seen, each)
    if plan.by_force and not (active.worker_id or is_idle(seen)):
        plan.why_abrupt = await obstacle_to_outranking(survey, seen)
        plan.is_gentle = not plan.why_abrupt and await acks_each_message(survey, seen, say)
        if not (plan.is_gentle or plan.why_abrupt):
            plan.why_abrupt = "it is not seen to ack each message"
    return plan


def _lacks_force(seen: Observation, wish: Wish) -> bool:
    active = seen.status.active
    return active is not None and not (
        active.answers or wish.force or (wish.to and active.is_called(wish.to))
    )


async def _choose_successor(survey: Survey, plan: HandoverPlan, wish: Wish) -> None:
    status, behaviour = plan.seen.status, plan.seen.evidence.behaviour
    standbys = [each for each in status.regulars if each is not plan.active and not each.timed_out]
    elsewhere = [each for each in standbys if not (wish.host and each.is_on(wish.host))]
    if all(each.answers is False for each in elsewhere):
        where = " on another host" * bool(wish.host)
        cause = f"'{status.name}' has no live standby{where} to take over"
        cause += ", as far as can be seen without the API's statistics" * (status.unlisted is None)
        how = "one with `sacctl consume --standby`" if plan.active.worker_id else "another consumer"
        raise AnswerIsNo(cause, f"{UNCHANGED} Start {how}{where}.")
    silent = [each.name for each in standbys if each.answers is False]
    if silent and not wish.force:
        cause = f"the standby {silent[0]} does not answer, and may be the next to become active"
        raise AnswerIsNo(cause, f"{UNCHANGED} Restart it, or give --force to risk that.")
    wanted = [_named(status, standbys, wish.to)] if wish.to is not None else elsewhere
    if needs_hold_worker(plan.seen):
        wanted = _with_hold(plan, wanted)
    troubles = await _troubles(survey, plan, wanted)
    if len(troubles) == len(wanted) and not wish.force:
        cause = (
            f"the standby {wanted[0].label} cannot take messages: {troubles[wanted[0].worker_id]}"
        )
        raise AnswerIsNo(cause, f"{UNCHANGED} Mend it, or give --force to hand over all the same.")
    wanted = [each for each in wanted if each.worker_id not in troubles] or wanted
    others = [each for each in standbys if each not in wanted]
    plan.passed_over = [c for c in others if c.answers or (wish.host and c.is_on(wish.host))]
    best = max(rank_of(each, behaviour) for each in wanted)
    for other in plan.passed_over:
        if other.answers and rank_of(other, behaviour) > best:
            raise AnswerIsNo(
                f"{other.label} would take '{status.name}' over, as its prefetch is larger",
                f"{UNCHANGED} Stop it, or restart it with the others' prefetch.",
            )
        if not (other.answers or wish.force):
            cause = f"{other.label} is on that host too, and may be next on '{status.name}'"
            raise AnswerIsNo(cause, f"{UNCHANGED} --force closes its connection.")
    plan.successor = _first_of(plan, [c for c in wanted if rank_of(c, behaviour) == best])


def _first_of(plan: HandoverPlan, equals: list[Consumer]) -> Consumer | None:
    if plan.seen.status.unlisted != 0 or not (len(equals) == 1 or all(c.answers for c in equals)):
        return None
    if len(equals) == 1:
        return equals[0]
    answers, name = map(plan.answer_of, equals), plan.seen.status.name
    first = first_in_line([(each, seat) for each in answers if (seat := each.seat(name))])
    return next((each for each in equals if plan.answer_of(each) is first), None)


async def _troubles(
    survey: Survey, plan: HandoverPlan, standbys: list[Consumer]
) -> dict[str | None, str]:
    """By worker id, why some cannot work. A standby has yet to notice a frozen service."""
    found = {each.worker_id: each.trouble for each in standbys if each.trouble}

    def service(worker: Consumer) -> tuple[str | None, str] | None:
        address = worker.answers and plan.answer_of(worker).report.service
        return (worker.host, address) if address else None

    # The active worker's own service may just be busy with its message.
    untried = {
        each.worker_id or ""
        for each in standbys
        if service(each) not in (None, service(plan.active)) and not each.trouble
    }
    if untried and (asker := survey.amqp(plan.seen.status.vhost).asker):
        topics, patience = map(address_of, untried), asker.patience(_SERVICE_PATIENCE)
        for answer in await asker.ask(topics, Ask(tries_service=True), untried, patience):
            if trouble := answer.report.trouble:
                found[answer.report.worker.id] = trouble
    return found


def _with_hold(plan: HandoverPlan, wanted: list[Consumer]) -> list[Consumer]:
    """While keys are held, the successor has to be a worker with --hold."""
    status = plan.seen.status
    # `_choose_successor` has already decided whether to risk a silent worker.
    immovable = [each for each in status.standbys if not each.worker_id]
    if (fit := [each for each in wanted if each.holds]) and not immovable:
        return fit
    raise AnswerIsNo(
        f"keys of '{status.name}' are held, and {(immovable or wanted)[0].label} is not known to "
        "be a worker with --hold",
        f"{UNCHANGED} Stop it, and have a standby that runs with --key FIELD --hold.",
    )


def _may_have_unlisted(seen: Observation, wish: Wish) -> bool:
    """Whether the API may not yet list a consumer that the plan depends on."""
    status, answers = seen.status, seen.evidence.answers or []
    if not status.active or status.active.has_no_channel or seen.evidence.statistics.rows is None:
        return False
    if wish.host and not status.active.is_on(wish.host):
        return False
    if status.unlisted or (wish.force and status.active.connection is None):
        return True
    if status.type != "quorum":
        return False
    # A quorum queue does not count its standbys, so we rely on the API's list. Once `to` has had
    # time to be listed, so has every standby ahead of it.
    seats = [a.seat(status.name) for a in answers if a.report.worker.name == wish.to]
    standbys = [each for each in status.standbys if not (wish.host and each.is_on(wish.host))]
    return not standbys or any(seat and seat.confirmed_ago < ROW_LAG for seat in seats)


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
        raise CannotTell(cause, f"{UNCHANGED} See `sacctl status`.")
    raise AnswerIsNo(f"nobody is active on '{status.name}'", f"{UNCHANGED} See `sacctl status`.")


def _named(status: Status, standbys: list[Consumer], to: str) -> Consumer:
    named = [standby for standby in standbys if standby.is_called(to)]
    if len(named) != 1:
        known = ", ".join(standby.label for standby in standbys)
        cause = f"{len(named) or 'no'} standbys of '{status.name}' are named '{to}'"
        raise AnswerIsNo(cause, f"{UNCHANGED} The standbys are: {known}")
    if named[0].answers is False:
        raise AnswerIsNo(f"{to} does not answer", f"{UNCHANGED} Restart it first.")
    immovable = [other.label for other in standbys if other is not named[0] and not other.answers]
    if immovable or status.unlisted != 0:
        who = immovable[0] if immovable else "a consumer that the API does not list"
        raise AnswerIsNo(
            f"{who} may be ahead of {to}, and cannot be asked to step back",
            f"{UNCHANGED} Stop that consumer, or hand over without --to.",
        )
    return named[0]
