"""The course of `handover` as its user sees it: one plan, one question, and the result."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import cache

from sacctl.base.errors import AnswerIsNo, BadUsage
from sacctl.base.text import Dialogue, counted, listed_briefly, shell_line
from sacctl.cli.options import at_most_one
from sacctl.cli.rebalance import move_lines
from sacctl.cli.terminal import may_go_on, telling
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.findings import restart_queue
from sacctl.rabbit.protocol import Answer
from sacctl.rabbit.queues import Selection
from sacctl.roles import rebalance
from sacctl.roles.checks import closing_lines
from sacctl.roles.drain import roles_on
from sacctl.roles.handover import MESSAGE_TIMEOUT, hand_over
from sacctl.roles.handover_plan import UNCHANGED, HandoverPlan, Wish, once_all_listed, plan_handover
from sacctl.roles.moves import Move
from sacctl.roles.preemption import require_few_claims, risk_of_outranking, time_to_finish
from sacctl.status.logic.observation import Observation
from sacctl.status.logic.status import Status
from sacctl.status.survey import Survey, surveying


@dataclass(frozen=True)
class _Emptying:
    survey: Survey
    group: str
    leavers: list[Answer]
    moves: list[Move]


@dataclass(frozen=True)
class Handover:
    broker: Broker
    wish: Wish
    timeout: float | None
    user: Dialogue
    tell: Callable[..., None]
    """Takes the lines of the plan and of the result."""

    async def run(self, selection: Selection, dry_run: bool) -> dict[str, object]:
        """Return the document for `--json`."""
        wish, after = self.wish, list[Status]()
        async with AsyncExitStack() as stack:
            what = selection if wish.host else selection.names[0]
            survey = await stack.enter_async_context(surveying(self.broker, what))
            survey.needs_proof = False
            seen = await self._look(survey)
            queues, groups = self._roles(seen, selection)
            plans = await self._plan(survey, queues)
            emptyings = [await self._plan_emptying(stack, *each) for each in groups]
            self.tell(*self._plan_lines(plans), *(n for e in emptyings for n in _emptying_lines(e)))
            if (plans or emptyings) and await may_go_on(self.user, dry_run, self.tell):
                if self.user.confirm and plans:
                    plans = await self._still_valid(survey, selection, plans)
                if plans:
                    after += await hand_over(survey, plans, wish, self.timeout, self.user.say)
                for each in emptyings:
                    patience = self.timeout or MESSAGE_TIMEOUT
                    after += await rebalance.empty(each.survey, each.group, each.leavers, patience)
                self.tell(*map(_result_line, after))
        closed = {connection for each in plans if each.by_force for connection in each.casualties}
        moved = _documents(plans, emptyings, after)
        return {"dry_run": dry_run, "queues": list(moved), "closed": sorted(closed)}

    async def _look(self, survey: Survey) -> list[Observation]:
        seen = await survey.settle(on_wait=telling())
        for missing in survey.missing:
            raise missing
        is_group = not self.wish.host and len(seen) > 1
        return seen if is_group else await once_all_listed(survey, seen, self.wish, self.user.say)

    def _roles(
        self, seen: list[Observation], selection: Selection
    ) -> tuple[list[Observation], list[tuple[str, str]]]:
        """The queues whose roles move one by one, and the groups in which workers are emptied."""
        wish = self.wish
        if wish.host:
            roles = roles_on(wish.host, seen)
            if not (roles.queues or roles.groups):
                others = (
                    f" The roles are on {listed_briefly(roles.other_hosts, 8)}."
                    if roles.other_hosts
                    else ""
                )
                self.tell(f"{wish.host} has no role on {counted(len(seen), 'queue')}.{others}")
            return roles.queues, roles.groups
        if seen[0].status.name == (name := selection.names[0]):
            return seen, []
        if wish.leaver is None:
            raise BadUsage(
                f"'{name}' is a group, so say what to move",
                f"Give --from WORKER to empty a worker, or name one partition, such as {name}.0.",
            )
        at_most_one(**{"from": True, "to": wish.to, "force": wish.force})
        return [], [(self.broker.vhost, name)]

    async def _plan(self, survey: Survey, queues: list[Observation]) -> list[HandoverPlan]:
        say_once = cache(self.user.say)
        planning = (plan_handover(survey, each, self.wish, say_once) for each in queues)
        if None in (plans := await asyncio.gather(*planning)):
            self.tell(f"{self.wish.to} is active already.")
        require_few_claims(sum(each.is_gentle for each in plans if each))
        return list(filter(None, plans))

    async def _plan_emptying(self, stack: AsyncExitStack, vhost: str, group: str) -> _Emptying:
        survey = await stack.enter_async_context(
            surveying(replace(self.broker, vhost=vhost), group)
        )
        survey.needs_proof = False
        planned = await rebalance.plan_emptying(survey, group, self.wish.leaver, self.wish.host)
        return _Emptying(survey, group, *planned)

    async def _still_valid(
        self, survey: Survey, selection: Selection, plans: list[HandoverPlan]
    ) -> list[HandoverPlan]:
        """Plan again after the user has answered, and refuse if what they agreed to has changed."""
        survey.start_over()
        fresh = await self._plan(survey, self._roles(await self._look(survey), selection)[0])
        if [each.gist for each in fresh] != [each.gist for each in plans]:
            raise AnswerIsNo("the consumers have changed meanwhile", f"{UNCHANGED} Try again.")
        return fresh

    def _plan_lines(self, plans: list[HandoverPlan]) -> Iterator[str]:
        if self.wish.host and plans:
            yield f"Plan: move {counted(len(plans), 'role')} off {self.wish.host}."
        for plan in plans:
            start = f"  {plan.seen.status.name}:" if self.wish.host else "Plan:"
            yield " ".join([start, *_steps(plan)])
        if closings := [(each.seen, c) for each in plans for c in each.casualties.values()]:
            patience = self.timeout or MESSAGE_TIMEOUT
            is_certain = any(each.by_force for each in plans)
            yield "That closes:" if is_certain else f"After {patience:g} s, --force closes:"
            yield from closing_lines(closings)
            yield "Its process is not stopped, and may still finish a message that it holds."
        yield from risk_of_outranking([each.seen for each in plans if each.is_gentle])


def _steps(plan: HandoverPlan) -> Iterator[str]:
    successor = plan.successor.label if plan.successor else "the next in line"
    how = "be disconnected" if plan.by_force else "finish its message and rejoin at the back"
    how = "finish what it holds and be disconnected" if plan.is_gentle else how
    yield f"{plan.active.label} will {how}, and {successor} will take over."
    if plan.is_gentle:
        yield time_to_finish(plan.seen)
    elif plan.why_abrupt:
        yield f"It cannot finish first, because {plan.why_abrupt}."
    if plan.seen.role.holder and plan.seen.evidence.behaviour.leaves_ghosts:
        yield "As it was outranked, that can leave the queue with no active consumer."
        yield f"To free the queue then: {restart_queue(plan.seen.evidence.queue)}"


def _emptying_lines(emptying: _Emptying) -> Iterator[str]:
    yield from move_lines("Plan", emptying.moves)
    for name in (each.report.worker.name for each in emptying.leavers):
        yield f"{name} will then take partitions only if no other worker can."
        option = shell_line("--include", name)
        yield f"To bring it back, restart it, or run `sacctl rebalance` with {option}."


def _result_line(status: Status) -> str:
    return f"{status.name}: {status.active and status.active.label} is active."


def _documents(
    plans: list[HandoverPlan], emptyings: list[_Emptying], after: list[Status]
) -> Iterator[dict[str, object]]:
    moves = [
        (
            each.seen.status.vhost,
            each.seen.status.name,
            each.active.name,
            each.successor and each.successor.name,
        )
        for each in plans
    ]
    moves += [
        (
            each.survey.broker.vhost,
            m.queue,
            m.source.report.worker.name if m.source else "",
            m.successor.report.worker.name,
        )
        for each in emptyings
        for m in each.moves
    ]
    actives = {(each.vhost, each.name): each.active for each in after}
    for vhost, name, old, planned in moves:
        active = actives.get((vhost, name))
        names = {"from": old or None, "to": active.name if active else planned}
        yield {"name": name, "vhost": vhost, **names, "active": active}
