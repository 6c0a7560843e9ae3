"""Spread a group's partitions on demand, or take them all off one worker."""

from msgspec.structs import replace

from sacctl.base.errors import AnswerIsNo, CannotTell, Refused, WrongKind
from sacctl.broker.control_exchange import Asker
from sacctl.host.clock import monotonic
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.protocol import ASIDE, REGULAR, Answer, StepAside
from sacctl.rabbit.queues import Target
from sacctl.roles.checks import needs_hold_worker, require_held_survive
from sacctl.roles.moves import Move, carry_out, is_steady, members_of, plan
from sacctl.status.logic.observation import Observation
from sacctl.status.logic.status import Status
from sacctl.status.survey import Survey, surveying


async def rebalance(
    broker: Broker, name: str, include: str | None, dry_run: bool, timeout: float
) -> tuple[list[Answer], list[Move]]:
    """Return the group's workers, and the moves that were made, or in a dry run would be."""
    async with surveying(broker, name) as survey:
        if dry_run:
            target, members, _ = await _group_of(survey, name)
            if include is not None:
                members = _with_rank(members, _find_member(members, include), REGULAR)
            return members, plan(target, members)
        if include is not None:
            await _include(survey, name, include, timeout)
        moves = await _spread(survey, name, timeout)
        _, members, _ = await _group_of(survey, name)
        return members, moves


async def plan_emptying(
    survey: Survey, name: str, worker: str | None, host: str | None
) -> tuple[list[Answer], list[Move]]:
    """The worker of that name, or the workers on that host, and the moves that empty them."""
    seen = await survey.look(thorough=False)
    target, members, _ = _group_in(seen, survey, name)
    await _require_safe(survey, seen, members)
    on_host = {
        c.worker_id for each in seen for c in each.status.consumers if host and c.is_on(host)
    }
    leavers = [each for each in members if each.report.worker.id in on_host]
    leavers = leavers if worker is None else [_find_member(members, worker)]
    if all(member.report.rank >= ASIDE for member in members if member not in leavers):
        cause = f"no other worker would take the partitions of {worker or host}"
        raise AnswerIsNo(cause, "Nothing was changed. Start another worker first.")
    for leaver in leavers:
        members = _with_rank(members, leaver, ASIDE)
    return leavers, plan(target, members)


async def empty(survey: Survey, name: str, leavers: list[Answer], timeout: float) -> list[Status]:
    """Move all partitions off them. They stay as a last resort until restarted or included."""
    seen = await survey.look(thorough=False)
    _, members, asker = _group_in(seen, survey, name)
    await _require_safe(survey, seen, members)
    workers, advice = [each.report.worker for each in leavers], "See `sacctl status`."
    for worker in workers:
        if not await asker.step_aside([name], StepAside(worker.id, [], stay_aside=True), timeout):
            raise AnswerIsNo(f"{worker.name} did not answer", advice)
    await _spread(survey, name, timeout)
    statuses = [each.status for each in await survey.settle()]
    for status in statuses:
        if status.active is None:
            raise CannotTell(f"no successor is confirmed on '{status.name}'", advice)
        if any(status.active.worker_id == worker.id for worker in workers):
            raise AnswerIsNo(f"{status.active.name} still holds '{status.name}'", advice)
    return statuses


async def _include(survey: Survey, name: str, worker: str, timeout: float) -> None:
    _, members, asker = await _group_of(survey, name)
    order = StepAside(_find_member(members, worker).report.worker.id, [], come_back=True)
    answers = await asker.ask([name], order, [order.worker], timeout)
    if not answers or answers[0].report.rank == ASIDE:
        raise AnswerIsNo(f"{worker} still stands aside", "Restart it.")


async def _group_of(survey: Survey, name: str) -> tuple[Target, list[Answer], Asker]:
    return _group_in(await survey.look(thorough=False), survey, name)


def _group_in(
    seen: list[Observation], survey: Survey, name: str
) -> tuple[Target, list[Answer], Asker]:
    target = Target(name, tuple(each.status.name for each in seen))
    if not target.is_group:
        cause = f"'{name}' is a single queue, so it has no partitions to move"
        raise WrongKind(cause, "To move its active role, use `sacctl handover`.")
    answers, amqp = seen[0].evidence.answers, survey.amqp()
    if answers is None:
        cause = f"cannot ask the workers: {amqp.obstacle}"
        raise Refused(cause, "For the permissions that this needs, see: sacctl docs permissions")
    members = members_of(target, answers)
    if not members or amqp.asker is None:
        raise AnswerIsNo(
            f"no sacctl worker of '{name}' answers", "Start one with `sacctl consume`."
        )
    return target, members, amqp.asker


async def _spread(survey: Survey, name: str, timeout: float) -> list[Move]:
    """Move partitions until the plan is empty, and return the moves that were made."""
    deadline, made = monotonic() + timeout, list[Move]()
    async for seen in survey.looks(timeout, thorough=False):
        target, members, asker = _group_in(seen, survey, name)
        await _require_safe(survey, seen, members)
        leaving = any(seat.leaving for member in members for seat in member.report.seats)
        steady = is_steady(target, members)
        moves = plan(target, members) if steady else []
        if steady and not (moves or leaving):
            return made
        left = deadline - monotonic()
        if moves and left > 0 and await carry_out(asker, target, members, moves, left):
            made += moves
    raise AnswerIsNo(
        f"'{name}' is not balanced after {timeout:g} s",
        "A worker may still be on a long message. `sacctl status` shows which.",
    )


async def _require_safe(survey: Survey, seen: list[Observation], members: list[Answer]) -> None:
    """Refuse to risk held keys. A worker without --hold would stall on them, or overtake them."""
    held = [each.status.name for each in seen if needs_hold_worker(each)]
    others = [member.report.worker.name for member in members if not member.report.holds]
    if held and others:
        raise AnswerIsNo(
            f"keys of '{held[0]}' are held, and {others[0]} runs without --hold",
            "Restart it with --key FIELD --hold, or stop it, and run this again.",
        )
    for each in seen:
        await require_held_survive(survey, each, force=False)


def _find_member(members: list[Answer], name: str) -> Answer:
    named = [member for member in members if member.report.worker.name == name]
    if len(named) != 1:
        known = ", ".join(sorted(member.report.worker.name for member in members))
        cause = f"{len(named) or 'no'} workers that answer are named '{name}'"
        raise AnswerIsNo(cause, f"The workers are: {known}")
    return named[0]


def _with_rank(members: list[Answer], one: Answer, rank: int) -> list[Answer]:
    ranked = replace(one, report=replace(one.report, rank=rank))
    return [ranked if member is one else member for member in members]
