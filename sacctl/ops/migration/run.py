"""A migration from its plan to the opening of NEW."""

from collections import defaultdict
from collections.abc import Callable
from math import inf
from time import monotonic

import msgspec

from sacctl.broker.link import Link
from sacctl.broker.management import Management
from sacctl.core.endpoints import Broker
from sacctl.core.errors import AnswerIsNo, Missing, SacctlError
from sacctl.core.observing.drain import Drain
from sacctl.core.observing.groups import total
from sacctl.core.observing.observation import Observation
from sacctl.core.observing.role import TAG_LAG
from sacctl.core.text import Say
from sacctl.host.loop import in_thread
from sacctl.ops.declare import declare
from sacctl.ops.limit_marks import allow_one_more_try
from sacctl.ops.locate import exists
from sacctl.ops.migration import marks
from sacctl.ops.migration.plan import Plan, read_routes, require_unconsumed
from sacctl.ops.migration.switch import Switch, remove_helpers
from sacctl.ops.survey.survey import surveying

POLL = 0.3
OnProgress = Callable[[int | None], None]
"""Is given how many messages OLD still has."""


async def migrate(
    broker: Broker,
    link: Link,
    api: Management,
    plan: Plan,
    timeout: float | None,
    say: Say,
    on_progress: OnProgress,
) -> None:
    """`link` holds the locks."""
    deadline = inf if timeout is None else monotonic() + timeout
    if plan.is_resumed:
        await _require_both_ends(link, plan, say)
    elif not plan.note.declares:
        await require_unconsumed(link, plan.new, must_be_empty=True)
    await marks.close(link, plan.old.name, plan.new, msgspec.json.encode(plan.note).decode())
    if plan.note.declares or not await exists(link, plan.new.queues[0]):
        try:
            await declare(broker, plan.declaration)
        except SacctlError:
            is_untouched = not (link.failure or plan.routes.switch)
            if is_untouched and not await exists(link, plan.new.queues[0]):
                await marks.open_up(link, plan.new)  # So that other arguments can be tried.
            raise
    say(f"'{plan.new.name}' is there, and closed: sacctl workers may start on it, and will wait")
    await require_unconsumed(link, plan.new, must_be_empty=False)
    await Switch(link, api, plan).run(say)
    for queue in plan.old.queues:  # Workers that keep off it for its delivery limit must drain it.
        await allow_one_more_try(broker, link, queue, say)
    try:
        await _drain(broker, link, plan, deadline, say, on_progress)
    except Missing:
        if any([await exists(link, queue) for queue in plan.old.queues]):
            raise
        say(f"'{plan.old.name}' is gone")
    await marks.open_up(link, plan.new)


async def _require_both_ends(link: Link, plan: Plan, say: Say) -> None:
    """Somebody may have changed them since the last run."""
    old, new, routes = plan.old, plan.new, plan.routes
    if routes.new and routes.switch_leads_to_old:
        raise AnswerIsNo(
            f"'{new.name}' was bound too early, to {routes.new[0]}, so messages go to both queues",
            "Remove that binding, purge the new queue, and run this again.",
        )
    gone = [each.name for each in (old, new) if not await exists(link, each.queues[0])]
    if gone and not routes.moving:
        await remove_helpers(link, old.name)
        await marks.open_up(link, new)
        raise AnswerIsNo(
            f"'{gone[0]}' was deleted during the migration, with its messages and the bindings",
            "The migration is cleared away. Bind a queue again with `sacctl declare --bind`.",
        )
    if new.name in gone and routes.have_switched:
        say(f"warning: '{new.name}' was deleted during the migration, and its messages are lost")


async def _drain(
    broker: Broker,
    link: Link,
    plan: Plan,
    deadline: float,
    say: Say,
    on_progress: OnProgress,
) -> None:
    old, inflow, drains = plan.old.name, _Inflow(), defaultdict[str, Drain](Drain)
    told: set[str] = set()
    async with surveying(broker, old, for_drain=True) as survey:
        async for observations in survey.looks(deadline - monotonic(), thorough=False, pause=POLL):
            await require_unconsumed(link, plan.new, must_be_empty=False)
            await _require_unbound(survey.management, link, plan, observations)
            on_progress(
                total([n for o in observations for n in (o.status.ready, o.status.unacked)])
            )
            unmet = [
                f"'{each.status.name}' has {reason}"
                for each in observations
                if (reason := drains[each.status.name].unmet(each))
            ]
            is_quiet = inflow.is_quiet(observations)
            if not unmet and is_quiet:
                return
            for problem in _problems(plan, observations, inflow):
                unmet.insert(0, problem)
                if problem not in told:
                    told.add(problem)
                    say(problem)
            survey.try_again()
    why = unmet[0] if unmet else f"'{old}' has not been seen to be quiet for long enough"
    raise AnswerIsNo(
        f"timed out: {why}",
        f"New messages wait in '{plan.new.name}'. Run the same command to go on.",
    )


def _problems(plan: Plan, observations: list[Observation], inflow: "_Inflow") -> list[str]:
    old, problems = plan.old.name, []
    if inflow.goes_on:
        problems.append(f"'{old}' still receives: a publisher names it, and has to be moved")
    if any(f.code == "at-delivery-limit" for each in observations for f in each.status.findings):
        problems.append(f"'{old}' is at its delivery limit, so workers that start stay out")
    elif any(
        each.status.ready and (live := each.evidence.live) and not live.consumers
        for each in observations
    ):
        problems.append(f"nobody consumes '{old}': start its consumers, so that it drains")
    return problems


async def _require_unbound(
    api: Management, link: Link, plan: Plan, observations: list[Observation]
) -> None:
    if any(each.evidence.no_api for each in observations):
        return  # Then nothing counts as drained either.
    if again := (await in_thread(read_routes, api, link.vhost, plan.old, plan.new)).old:
        raise AnswerIsNo(
            f"'{plan.old.name}' was bound again, to {again[0]}, so messages go to both queues",
            f"'{plan.new.name}' stays closed. Remove that binding, and run this again.",
            "Its consumers will get those messages a second time, and so have to skip them.",
        )


class _Inflow:
    """Whether OLD still receives. A fast consumer keeps it empty, so its counts do not tell."""

    def __init__(self) -> None:
        self._began = self._changed = monotonic()
        self._published: object = None

    def is_quiet(self, observations: list[Observation]) -> bool:
        published = [each.evidence.statistics.published for each in observations]
        if self._published not in (None, published):
            self._changed = monotonic()
        self._published = published
        return monotonic() - self._changed > TAG_LAG

    @property
    def goes_on(self) -> bool:
        """Later than a report of what came before the switch would."""
        return self._changed - self._began > TAG_LAG + 2
