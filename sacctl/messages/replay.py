"""Send parked messages and dead letters back to the tail of the queue that they came from."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sacctl.base.errors import AnswerIsNo, BadUsage, CannotTell, Missing, Unknown
from sacctl.base.text import Dialogue, Say, counted, shell_line, shorten
from sacctl.broker import properties
from sacctl.broker.gateway import Gateway, reaching
from sacctl.broker.locate import find_target
from sacctl.broker.taking import Backlog
from sacctl.messages.ownership import PARKED, Ownership
from sacctl.messages.transfer import (
    Resend,
    Transfer,
    TransferCounts,
    carry_out,
    find_backlog,
    require_may_take,
)
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.fields import key_of
from sacctl.rabbit.findings import Finding, command
from sacctl.rabbit.messages import Delivery, short_text
from sacctl.rabbit.origins import Origin, stale_headers
from sacctl.rabbit.queues import PARKED_SUFFIX, Target, parked_name, target_of
from sacctl.rabbit.statistics import TAG_LAG
from sacctl.status.held_keys import refuse_held_queue
from sacctl.status.logic.evidence import Evidence
from sacctl.status.logic.observation import Observation
from sacctl.status.logic.status import BLOCKED
from sacctl.status.survey import surveying

_HALTED = *BLOCKED, "at-delivery-limit"
_OR_FORCE = "--force sends them all the same."


@dataclass(frozen=True)
class ReplayRequest:
    queue: str
    source: str | None = None
    """A dead-letter or error queue. Without one, the queue's parked messages are meant."""
    died_on: tuple[str, ...] = ()
    count: int | None = None
    identities: tuple[str, ...] = ()
    dry_run: bool = False
    force: bool = False
    unknown_origin: bool = False

    @property
    def takes_all_dead_letters(self) -> bool:
        is_partial = self.count is not None or self.identities or self.dry_run
        return self.source is not None and not is_partial

    def most(self, waiting: int) -> int:
        return min(waiting, len(self.identities) or self.count or waiting)


class Fate(NamedTuple):
    """Where and why some messages died, and whether they are the target's."""

    queue: str | None
    reason: str | None
    is_wrapped: bool
    goes: bool


@dataclass
class ReplayPlan:
    request: ReplayRequest
    target: Target
    observations: dict[str, Observation]
    """One for each of the target's queues, by name."""
    backlogs: list[tuple[Backlog, Target]] = field(default_factory=list)
    """The non-empty sources, each with its default destination."""
    origins: Counter[Fate] = field(default_factory=Counter)
    """Where and why the messages seen so far died."""
    found: set[str] = field(default_factory=set)
    """Those of the request's ids that have been sent."""
    kept_back: Counter[tuple[str, str]] = field(default_factory=Counter)
    """How many messages stay because of a held key, by their queue and the reason."""

    @property
    def waiting(self) -> int:
        return sum(backlog.waiting for backlog, _ in self.backlogs)

    @property
    def evidence(self) -> Evidence:
        return self.observations[self.target.queues[0]].evidence

    @property
    def has_held_keys(self) -> bool:
        return any(each.status.held for each in self.observations.values())

    @property
    def own_names(self) -> set[str]:
        """A message that died on one of these queues belongs to the target."""
        return {self.target.name, *self.target.queues, *self.former_queues, *self.request.died_on}

    @property
    def former_queues(self) -> list[str]:
        """The queues that the target was migrated from, and that still exist."""
        return [name for old in self.evidence.known_migrations.predecessors for name in old.queues]


async def make_plan(broker: Broker, request: ReplayRequest, say: Say) -> ReplayPlan:
    async with reaching(broker, "sacctl replay") as gateway:
        for name in filter(None, (request.queue, request.source)):
            await refuse_held_queue(gateway, name)
        try:
            target = await find_target(gateway, request.queue)
        except Missing as missing:
            if request.source:
                option = shell_line(f"--died-on={request.queue}")
                missing.advice += (f"To send its dead letters to another queue, add {option}.",)
            raise
        if request.source in (target.name, *target.queues):
            raise BadUsage("--from names the queue itself", "Give its dead-letter or error queue.")
        async with surveying(broker, target.name) as survey:
            observations = {each.status.name: each for each in await survey.look(thorough=False)}
        plan = ReplayPlan(request, target, observations)
        first = observations[target.queues[0]]
        _require_in_use(first.evidence, request)
        for name, goal in _sources(plan):
            try:
                backlog = await find_backlog(gateway, name, say)
            except Missing:
                if request.source:
                    raise Missing(f"there is no queue '{name}'", "Check --from.") from None
                continue
            if backlog.waiting:
                await require_may_take(gateway, backlog, request.takes_all_dead_letters)
                plan.backlogs.append((backlog, goal))
    if not plan.backlogs and not request.source:
        _require_no_dead_letters(first)
    if not request.force:
        await _require_goals_ready(broker, plan, say)
    return plan


async def confirm_plan(
    broker: Broker,
    plan: ReplayPlan,
    describe_origins: Callable[[ReplayPlan], Iterable[str]],
    user: Dialogue,
) -> None:
    """Ask the user, and then repeat the plan's checks, since the answer may have taken long."""
    # Under a delivery limit, reading the dead letters first would use up one of their returns.
    if plan.request.source and not plan.backlogs[0][0].counts_returns:
        await replay(broker, plan, TransferCounts(), only_look=True)
        for line in describe_origins(plan):
            user.say(line)
    await user.ask_to_go_on()
    plan.observations = (await make_plan(broker, plan.request, user.say)).observations


async def replay(
    broker: Broker, plan: ReplayPlan, tally: TransferCounts, only_look: bool = False
) -> None:
    """With `only_look` it moves nothing, and only fills in the plan's origins."""
    request = plan.request
    plan.origins.clear()
    async with reaching(broker, "sacctl replay") as gateway:
        for backlog, goal in plan.backlogs:
            if not (most := request.most(plan.waiting) - tally.moved):
                return
            transfer = Transfer(
                backlog,
                plan.target,
                _Choice(gateway, plan, goal, backlog.name, only_look),
                most,
                may_pass=bool(plan.has_held_keys or request.source or request.identities),
                one_by_one=request.source is None,
                is_forced=request.force,
            )
            await carry_out(gateway, transfer, tally)


def require_none_kept_back(plan: ReplayPlan) -> None:
    if not plan.kept_back:
        return
    request, queue = plan.request, plan.evidence.queue
    source, why = next(iter(plan.kept_back))
    count = sum(n for (name, _), n in plan.kept_back.items() if name == source)
    way = [
        "If the held messages wait for a parked one, handle that where it is. They then follow:",
        f"{command('consume', queue, name=source)} -- YOUR-HANDLER",
    ]
    if request.source is not None:
        way = [
            "If the held messages wait for it, park each of them with the command below. Then run "
            "this again, and then replay the parked ones.",
            command("park", queue, "--held", "KEY", name=request.queue),
        ]
    raise AnswerIsNo(
        f"{counted(count, 'message')} would go behind later ones of the same key: {why}",
        f"{'It stays' if count == 1 else 'They stay'} in '{source}'. {_OR_FORCE}",
        *way,
    )


def _require_in_use(evidence: Evidence, request: ReplayRequest) -> None:
    if isinstance(evidence.migrations, Unknown):
        if not request.force:
            raise CannotTell(
                f"cannot tell whether '{request.queue}' is in use: {evidence.migrations.cause}",
                f"Nothing was replayed. Check --api. {_OR_FORCE}",
            )
    elif (successor := evidence.migrations.successor) is not None:
        source = [f"--from={request.source}"] if request.source else []
        raise AnswerIsNo(
            f"'{request.queue}' has been migrated to '{successor}'",
            "Nothing was replayed. To send its messages there:",
            command("replay", evidence.queue, *source, name=successor),
        )


async def _require_goals_ready(broker: Broker, plan: ReplayPlan, say: Say) -> None:
    """Give a blockage time to clear, as it still shows just after the bad head is parked."""
    goals = {queue for _, goal in plan.backlogs for queue in goal.queues}
    if any(_blockage(plan.observations[queue]) for queue in goals):
        say(f"waiting to see whether '{plan.target.name}' stays blocked")
        async with surveying(broker, plan.target.name) as survey:
            async for seen in survey.looks(TAG_LAG + 2, thorough=False, pause=0.5):
                plan.observations = {each.status.name: each for each in seen}
                if not any(_blockage(plan.observations[queue]) for queue in goals):
                    break
    for queue in goals:
        _require_ready(plan.observations[queue], plan.request)


def _blockage(seen: Observation) -> Finding | None:
    return next((each for each in seen.status.findings if each.code in _HALTED), None)


def _require_ready(seen: Observation, request: ReplayRequest) -> None:
    status, evidence = seen.status, seen.evidence
    if finding := _blockage(seen):
        way = ["Mend that first: see `sacctl status`."]
        if request.source is None:
            in_place = command("consume", evidence.queue, name=parked_name(status.name))
            way = ["If its head waits for a parked message, handle that one where it is:"]
            way += [f"{in_place} -- YOUR-HANDLER"]
        raise AnswerIsNo(
            f"'{status.name}' is blocked, so they would wait behind its head: {finding.message}",
            f"Nothing was replayed. {_OR_FORCE}",
            *way,
        )
    is_consumed = evidence.live is not None and evidence.live.consumers > 0
    for finding in status.findings:
        if finding.code in ("message-ttl", "queue-expires") and not is_consumed:
            raise AnswerIsNo(
                f"nobody consumes '{status.name}', and {finding.message}",
                f"Nothing was replayed. Start a consumer first. {_OR_FORCE}",
            )


def _sources(plan: ReplayPlan) -> list[tuple[str, Target]]:
    """What was parked before a migration is older, and so goes first."""
    target = plan.target
    if plan.request.source:
        return [(plan.request.source, target)]
    former = [(parked_name(name), target) for name in plan.former_queues]
    return former + [(parked_name(name), target_of(name, None)) for name in target.queues]


def _require_no_dead_letters(seen: Observation) -> None:
    status, live = seen.status, seen.evidence.live
    if status.state == "not-sac" and live and live.ready and not live.consumers:
        raise BadUsage(
            f"nothing is parked for '{status.name}', but it holds {counted(live.ready, 'message')}",
            "If those are dead letters, name the queue that they are to go back to:",
            command("replay", seen.evidence.queue, f"--from={status.name}", name="QUEUE"),
        )


class _Choice:
    """Decides whether each message is sent back, and records its origin in the plan."""

    def __init__(
        self, gateway: Gateway, plan: ReplayPlan, usual_goal: Target, source: str, only_look: bool
    ) -> None:
        self._plan, self._usual_goal = plan, usual_goal
        self._source, self._only_look, self._own_names = source, only_look, plan.own_names
        self._ownership = Ownership(gateway, source, plan.target)

    async def __call__(self, delivery: Delivery, user: str | None) -> Resend | None:
        plan, request = self._plan, self._plan.request
        origin, message = await self._trace(delivery)
        asked = (each for each in request.identities if each not in plan.found)
        named = next(
            (each for each in asked if message.is_called(each) or delivery.is_called(each)), None
        )
        if origin.queue is None:
            may_be_ours = not (origin.candidates and origin.candidates.isdisjoint(self._own_names))
            goes = (request.unknown_origin and may_be_ours) or named is not None
        else:
            goes = origin.queue in self._own_names
        goes = goes and not origin.is_wrapped and (named is not None or not request.identities)
        plan.origins[Fate(origin.queue, origin.reason, origin.is_wrapped, goes)] += 1
        if self._only_look or not goes:
            return None
        copy = self._copy(origin, message, user)
        if not request.force and (why := self._why_it_stays(message, copy)):
            plan.kept_back[self._source, why] += 1
            return None
        plan.found.update(filter(None, [named]))
        return copy

    async def _trace(self, delivery: Delivery) -> tuple[Origin, Delivery]:
        if self._plan.request.source is None:  # Every parked message belongs to its queue.
            key = short_text(delivery.headers.get(f"{properties.NOTE}routing-key"))
            return Origin(self._source.removesuffix(PARKED_SUFFIX), PARKED, key), delivery
        if self._source in self._plan.former_queues:
            return Origin(self._source, "sent by name", None), delivery
        return await self._ownership.trace(delivery)

    def _copy(self, origin: Origin, message: Delivery, user: str | None) -> Resend:
        goal, wire = self._usual_goal, message.wire_properties
        if origin.queue in self._plan.observations:
            goal = target_of(origin.queue, None)
        if origin.reason == PARKED:
            wire = properties.as_before_parking(wire, user)
        if origin.reason != PARKED or not self._source.endswith(PARKED_SUFFIX):
            wire = properties.as_before_dying(wire, user, stale_headers(message))
        key = message.routing_key if origin.routing_key is None else origin.routing_key
        return Resend(goal, key, wire)

    def _why_it_stays(self, message: Delivery, copy: Resend) -> str | None:
        """Look for the copy's key among the held keys of every queue that it may reach."""
        goals = (self._plan.observations[queue] for queue in copy.goal.queues)
        if not (with_held := [each for each in goals if each.status.held]):
            return None
        headers, others = properties.decode(copy.wire_properties)
        sent = replace(message, routing_key=copy.routing_key, headers=headers, properties=others)
        return next(filter(None, (_why_behind_held(each, sent) for each in with_held)), None)


def _why_behind_held(seen: Observation, message: Delivery) -> str | None:
    """Why this message might end up behind later messages of its key that are held, or None."""
    name, held = seen.status.name, seen.status.held
    if held is None:
        return None
    reports = [each.report for each in seen.evidence.answers or [] if each.seat(name)]
    fields = {each.key for each in reports if each.holds and each.key}
    # A comma joins several fields, but may also be in the name of one.
    readings = [names for each in fields for names in ([each], each.split(","))]
    keys = {key for names in readings if (key := key_of(message, *names)) is not None}
    listed = {each.key for each in held.keys}
    if found := sorted(key for key in map(shorten, keys) if key in listed):
        return f"the key '{found[0]}' is held on '{name}'"
    if fields and held.is_whole:
        return None
    return f"its key may be held on '{name}', as no worker says which keys are, or not all of them"
