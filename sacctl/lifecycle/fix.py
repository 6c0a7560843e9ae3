"""`fix`: apply the findings' fixes that are policies, through the management API."""

import asyncio
import json
from collections.abc import Collection
from dataclasses import dataclass

from sacctl.base.errors import AnswerIsNo, CannotTell, Forbidden, advising
from sacctl.base.text import shell_line
from sacctl.broker.management import Management
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.findings import Code, Finding, PolicyFix
from sacctl.rabbit.hazards import hazards
from sacctl.rabbit.policies import copies, with_policies
from sacctl.rabbit.queues import Policy, Queue, Selection, missing_error, refuse_stream
from sacctl.rabbit.statistics import Statistics
from sacctl.status.api_source import FEW_NAMES
from sacctl.status.logic.limits import Limits

FIXABLE: tuple[Code, ...] = (
    *("delivery-limit", "at-delivery-limit", "message-ttl", "queue-expires", "length-limit"),
    *("delayed-retry", "stale-policy", "held-unsafe"),
)
_UNCHANGED = "Nothing was changed."


@dataclass(frozen=True)
class Case:
    """One queue, and those of its findings that the user wants gone."""

    behaviour: Behaviour
    findings: list[Finding]

    @property
    def queue(self) -> Queue:
        return self.behaviour.queue

    @property
    def fixable(self) -> list[Finding]:
        return [each for each in self.findings if isinstance(each.fix, PolicyFix)]

    @property
    def left(self) -> list[Finding]:
        return [each for each in self.findings if not isinstance(each.fix, PolicyFix)]

    @property
    def settings(self) -> list[str | None]:
        return [each.fix.setting for each in self.findings if isinstance(each.fix, PolicyFix)]

    @property
    def stops_dead_lettering(self) -> bool:
        by_settings = {"delivery-limit", "message-ttl", "overflow"}.intersection(self.settings)
        return bool(by_settings) and self.behaviour.setting("dead-letter-exchange") is not None


@dataclass(frozen=True)
class Plan:
    selected: int
    cases: list[Case]

    @property
    def policies(self) -> list[tuple[Policy, list[Queue]]]:
        changes = (
            (each.behaviour, [*filter(None, each.settings)], None in each.settings)
            for each in self.cases
            if each.settings
        )
        return list(copies(changes))


class Fixer:
    def __init__(
        self,
        api: Management,
        vhost: str,
        selection: Selection,
        only: Collection[str],
        limits: Limits,
    ) -> None:
        self._api, self._vhost, self._selection, self._limits = api, vhost, selection, limits
        self._codes = {code.removeprefix("at-") for code in only or ["delivery-limit"]}

    async def plan(self) -> Plan:
        behaviours = await self._read()
        cases = [Case(each, self._wanted(each)) for each in behaviours]
        plan = Plan(len(cases), [each for each in cases if each.findings])
        if plan.policies and not await self._api.has_tag("policymaker"):
            raise Forbidden(
                "setting a policy needs the policymaker tag",
                f"{_UNCHANGED} Log in as a user who has it, or run this on a node of the broker:",
                *(_with_rabbitmqctl(policy, queues[0].vhost) for policy, queues in plan.policies),
            )
        return plan

    async def require_same(self, plan: Plan) -> None:
        """A copy that was planned before the question could hide a policy set during it."""
        if (await self.plan()).policies != plan.policies:
            raise AnswerIsNo(
                "the queues' policies have changed meanwhile", f"{_UNCHANGED} Try again."
            )

    async def apply(self, plan: Plan) -> None:
        with advising("Some queues may have their policy already. Run this again for the rest."):
            for policy, queues in plan.policies:
                await self._api.set_policy(queues[0].vhost, policy)
            planned = {(c.queue.vhost, c.queue.name, f.code) for c in plan.cases for f in c.fixable}
            for case in (await self.plan()).cases:
                for finding in case.findings:
                    if (case.queue.vhost, case.queue.name, finding.code) in planned:
                        raise AnswerIsNo(
                            f"on '{case.queue.name}', it is still so that {finding.message}"
                        )

    def _wanted(self, behaviour: Behaviour) -> list[Finding]:
        queue = behaviour.queue
        if not queue.policy_is_known:
            cause = f"cannot tell which policy applies to '{queue.name}'"
            raise CannotTell(
                cause, f"{_UNCHANGED} A new queue's shows in a few seconds: try again."
            )
        wants_all = queue.holds_for and "held-unsafe" in self._codes
        found = (each for each in hazards(behaviour) if wants_all or each.code in self._codes)
        return self._limits.ranked(found, queue)

    async def _read(self) -> list[Behaviour]:
        api = self._api
        overview, listed = await asyncio.gather(api.overview(), self._selected())
        vhosts = sorted({each.queue.vhost for each in listed})
        lists = dict(zip(vhosts, await asyncio.gather(*map(api.policies, vhosts)), strict=True))
        version = overview.version
        return [
            Behaviour(
                with_policies(s.queue, version, lists[s.queue.vhost], s.policy_names), version
            )
            for s in sorted(listed, key=lambda s: (s.queue.vhost, s.queue.name))
        ]

    async def _selected(self) -> list[Statistics]:
        api, selection, with_held = self._api, self._selection, "held-unsafe" in self._codes
        found: list[Statistics] = []
        if not (selection.needs_list or with_held) and len(selection.names) <= FEW_NAMES:
            asking = (api.queue(self._vhost, name) for name in selection.names)
            found = list(filter(None, await asyncio.gather(*asking)))
        if not found or len(found) < len(selection.names):
            listed = await api.queues(None if selection.all_vhosts else self._vhost)
            known = {topic for each in listed for topic in each.queue.topics}
            for name in (name for name in selection.names if name not in known):
                raise missing_error(name, self._vhost, known)
            chosen = {(s.queue.vhost, s.queue.name) for s in listed if self._is_selected(s.queue)}
            found = [
                each
                for each in listed
                if (each.queue.vhost, each.queue.name) in chosen
                or (with_held and (each.queue.vhost, each.queue.holds_for) in chosen)
            ]
        for each in found:
            refuse_stream(each.queue)
        return found

    def _is_selected(self, queue: Queue) -> bool:
        is_named = any(topic in self._selection.names for topic in queue.topics)
        is_listed = queue.is_sac and not queue.holds_for and self._selection.has_name_of(queue)
        return is_named or is_listed


def _with_rabbitmqctl(policy: Policy, vhost: str) -> str:
    options = "-p", vhost, "--apply-to", "queues", "--priority", str(policy.priority)
    words = policy.name, policy.pattern, json.dumps(policy.definition)
    return shell_line("rabbitmqctl", "set_policy", *options, *words)
