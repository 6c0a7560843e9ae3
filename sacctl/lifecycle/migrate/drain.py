"""The wait after the switch, until OLD is empty and nothing reaches it any more."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from sacctl.base.errors import AnswerIsNo
from sacctl.base.text import Say
from sacctl.broker import migrations
from sacctl.broker.gateway import Gateway
from sacctl.host.clock import monotonic
from sacctl.lifecycle.migrate.checks import require_unconsumed, way_to_release
from sacctl.lifecycle.migrate.plan import MigrationPlan, read_routes
from sacctl.lifecycle.migrate.tap import Tap
from sacctl.rabbit.migration import COPIES, Routes
from sacctl.rabbit.statistics import TAG_LAG
from sacctl.status.logic.emptiness import Emptiness, Empty
from sacctl.status.logic.groups import total
from sacctl.status.logic.observation import Observation
from sacctl.status.survey import surveying

POLL = 0.3
LATE_REPORT = TAG_LAG + 2
"""Statistics lag, so only a counter change this long after a moment proves later traffic."""
OnProgress = Callable[[int, int], None]
"""Called with how many of OLD's messages are done, and the most that it has been seen to have."""


class Draining:
    """A fast consumer keeps OLD empty under traffic, so its counters must stop rising too."""

    def __init__(
        self, gateway: Gateway, plan: MigrationPlan, tap: Tap | None, force: bool, say: Say
    ) -> None:
        self._gateway, self._plan, self._tap = gateway, plan, tap
        self._force, self._say = force, say
        self._emptiness = defaultdict[str, Emptiness](Emptiness)
        self._has_received = False
        self._began = self._last_activity = monotonic()
        self._first_empty: float | None = None
        self._counters: tuple[object, object] | None = None
        self._still_receives = False
        self._unwatchable_since: float | None = None

    async def run(self, deadline: float, on_progress: OnProgress) -> None:
        old, told = self._plan.old.name, set[str]()
        most = 0
        async with surveying(self._gateway.broker, old, for_drain=True) as survey:
            async for seen in survey.looks(deadline - monotonic(), thorough=False, pause=POLL):
                await require_unconsumed(self._gateway, self._plan.new, must_be_empty=False)
                # Without the API no queue is judged empty, so this check can wait for it.
                if not any(each.evidence.no_api for each in seen):
                    await self._require_routes()
                left = total([n for o in seen for n in (o.status.ready, o.status.unacked)])
                if left is not None:
                    most = max(most, left)
                    on_progress(most - left, most)
                verdicts = [self._emptiness[each.status.name].judge(each) for each in seen]
                unmet = [each.cause for each in verdicts if not isinstance(each, Empty)]
                self._note(seen, is_empty=not unmet)
                if self._tap:
                    await self._tap.end_once_reported(self._plan, self._say)
                if not unmet and monotonic() - self._last_activity > TAG_LAG:
                    return self._warn_if_unwatched()
                for problem in self._problems(seen):
                    unmet.insert(0, problem)
                    if problem not in told:
                        told.add(problem)
                        self._say(problem)
                survey.try_again()
        why = unmet[0] if unmet else f"'{old}' has not been seen to be quiet for long enough"
        raise AnswerIsNo(
            f"timed out: {why}",
            f"New messages wait in '{self._plan.new.name}'. Run the same command to go on.",
            f"To go back instead: {self._plan.abort_command}",
        )

    def _warn_if_unwatched(self) -> None:
        if self._has_received and not self._tap:
            what = f"messages sent to '{self._plan.old.name}' by name just after the switch"
            self._plan.unchecked.append(f"{what}, as its traffic was not watched")
            self._say(f"warning: could not check for {self._plan.unchecked[-1]}")

    def _note(self, seen: list[Observation], is_empty: bool) -> None:
        now, statistics = monotonic(), [each.evidence.statistics for each in seen]
        counters = [s.published or 0 for s in statistics], [s.finished or 0 for s in statistics]
        if is_empty and self._first_empty is None:
            self._first_empty = now
        if self._counters and counters != self._counters:
            has_received = counters[0] != self._counters[0]
            quiet_since = self._began if has_received else self._first_empty
            self._still_receives |= quiet_since is not None and now - quiet_since > LATE_REPORT
            self._has_received |= has_received
            self._last_activity = now
        self._counters = counters
        if not self._force and any(each.has_consumer_without_counters for each in statistics):
            self._last_activity, self._unwatchable_since = now, self._unwatchable_since or now
        else:
            self._unwatchable_since = None

    def _problems(self, seen: list[Observation]) -> Iterator[str]:
        old, since = self._plan.old.name, self._unwatchable_since
        for queue in (each.status.name for each in seen if each.status.is_holding):
            closed = f"has held messages, so '{self._plan.new.name}' stays closed."
            yield f"'{queue}' {closed} {way_to_release(self._plan.vhost, queue)}"
        if self._still_receives:
            yield (
                f"'{old}' still receives: a publisher names it, and has to be moved. To go back "
                f"instead, end this and run: {self._plan.abort_command}"
            )
        if self._first_empty and since and monotonic() - since > LATE_REPORT:
            yield (
                f"'{old}' is empty, but an AMQP 1.0 consumer hides whether it still receives: "
                "stop its consumers"
            )
        if any(f.code == "at-delivery-limit" for each in seen for f in each.status.findings):
            yield f"'{old}' is at its delivery limit, so workers that start stay out"
        elif any(o.status.ready and (live := o.evidence.live) and not live.consumers for o in seen):
            yield f"nobody consumes '{old}': start its consumers, so that it drains"

    async def _require_routes(self) -> None:
        gateway, plan = self._gateway, self._plan
        routes = await read_routes(gateway, plan.old, plan.new)
        if routes.old:
            await migrations.flag(gateway, plan.old.name, plan.new, COPIES)
            raise AnswerIsNo(
                f"'{plan.old.name}' was bound again, to {routes.old[0]}, so messages go to both",
                f"'{plan.new.name}' stays closed. Remove that binding, and run this again.",
                "Its consumers will get those messages a second time, and so have to skip them.",
                f"To go back instead: {plan.abort_command}",
            )
        require_new_bound(plan, routes, self._force)


def require_new_bound(plan: MigrationPlan, routes: Routes, force: bool) -> None:
    """Refuse if NEW has lost a binding, as when a restart removes a transient exchange."""
    lost = sorted(set(plan.note.sources) - {route.source for route in routes.new})
    if not routes.new or (lost and not force):
        source = f" to '{lost[0]}'" if lost else ""
        raise AnswerIsNo(
            f"'{plan.new.name}' has lost its binding{source}, so it stays closed",
            "A restart of the broker removes an exchange that is not durable, with its bindings.",
            f"Declare that exchange, bind '{plan.new.name}' to it, and run this again.",
            f"To go back instead: {plan.abort_command}",
        )
