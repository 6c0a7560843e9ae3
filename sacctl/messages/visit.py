"""A *visit* makes us a queue's active consumer for a moment, so that we can read its head.

We subscribe as the last standby, and ask the workers to step aside. Afterwards, the workers and the
unacked messages are put back in their order.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass

from sacctl.base.errors import AnswerIsNo, BadUsage, CannotTell, WrongKind
from sacctl.base.text import Dialogue
from sacctl.broker.gateway import reaching
from sacctl.broker.link import Channel
from sacctl.broker.locks import counts_after_kill, only_one
from sacctl.broker.taking import Arrivals, keep_returns_in_order, subscribe_as_visitor
from sacctl.host.clock import monotonic, polling
from sacctl.messages import safety
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.protocol import VISITOR_TAG, Answer, Ask
from sacctl.rabbit.queues import HELD_SUFFIX
from sacctl.roles.checks import casualties, closing_lines, refuse_held_role, require_held_survive
from sacctl.roles.moves import owner_of, send_to_back
from sacctl.status.held_keys import hint_at_held_keys, refuse_held_queue
from sacctl.status.logic.observation import Observation
from sacctl.status.logic.status import BLOCKED, Consumer
from sacctl.status.logic.turnover import may_soon_go
from sacctl.status.survey import Survey, surveying

ROLE_PATIENCE = 10.0
"""How long to wait for a worker to finish its attempt, or for a crashing consumer to crash."""
_FORCED_PATIENCE = 2.0
_UNTOUCHED = "The queue is as it was."
_FRESH_COUNT = "waiting for a fresh count of the returned messages"
_NOBODY_MOVES = "no consumer can be asked to step aside"


@dataclass(frozen=True)
class VisitRequest(Dialogue):
    """What the user asks of `peek` or `park`."""

    broker: Broker
    name: str
    prefetch: int | None
    force: bool


@dataclass(frozen=True)
class Visit:
    request: VisitRequest
    observation: Observation
    prefetch: int
    count: int

    @property
    def force(self) -> bool:
        return self.request.force

    @property
    def queue(self) -> str:
        return self.observation.status.name

    @property
    def workers(self) -> list[Answer]:
        return [each for each in self.observation.evidence.answers or [] if each.seat(self.queue)]

    @property
    def owner(self) -> str | None:
        """The id of the worker that has the role."""
        active = self.observation.status.active
        return active.worker_id if active else owner_of(self.queue, self.workers)

    @property
    def active_workers(self) -> list[Answer]:
        return [each for each in self.workers if each.report.worker.id == self.owner]

    @property
    def patience(self) -> float:
        return _FORCED_PATIENCE if self.force else ROLE_PATIENCE

    @property
    def in_the_way(self) -> list[Consumer]:
        """The consumers that cannot be asked to step aside, with the active one last."""
        status = self.observation.status
        return [each for each in reversed(status.consumers) if not each.answers]

    @property
    def is_plain(self) -> bool:
        return not self.observation.evidence.queue.is_sac

    @property
    def has_consumers(self) -> bool:
        return _has_consumers(self.observation)

    @property
    def is_empty(self) -> bool:
        status = self.observation.status
        is_unused = self.is_plain or status.state == "no-consumers"
        return status.ready == 0 and (status.unacked == 0 or is_unused)

    def say_who_steps_aside(self) -> None:
        if aside := ", ".join(sorted(each.report.worker.name for each in self.workers)):
            self.request.say(f"These workers step aside, and then get their roles back: {aside}")


@dataclass
class Head:
    messages: list[Delivery]
    channel: Channel
    has_moved_on: bool = False
    """Whether a worker finished a message before it stepped aside."""
    is_acked: bool = False


@asynccontextmanager
async def planned(
    request: VisitRequest, count: int, to_park: bool
) -> AsyncIterator[tuple[Survey, Visit, list[str]]]:
    """Plan a visit. Yield the survey, the visit, and a hint about `--held` if keys are held."""
    broker, name = request.broker, request.name
    if name.endswith(HELD_SUFFIX):
        async with reaching(broker, "sacctl look") as gateway:
            await refuse_held_queue(gateway, name)
    async with surveying(broker, name, for_drain=True) as survey:
        try:
            queue = await _blocked_partition(survey, name)
        except BadUsage as error:
            partitions = [each.status.name for each in await survey.look(thorough=False)]
            error.advice += tuple(await hint_at_held_keys(broker, name, partitions))
            raise
        survey.select(queue)
        hint = await hint_at_held_keys(broker, queue, [queue])
        # Lock before looking. If another `park` took the head meanwhile, we could mistake an
        # identical message behind it for the one that failed.
        async with only_one(broker, queue) if to_park else nullcontext():
            yield survey, await plan_visit(survey, request, count, to_park), hint


async def _blocked_partition(survey: Survey, name: str) -> str:
    """The queue of that name, or the one partition of that group that is blocked."""
    observations = await survey.look(thorough=False)
    if observations[0].status.name == name:
        return name
    statuses = [each.status for each in await survey.settle(thorough=False)]
    blocked = [each.name for each in statuses if any(f.code in BLOCKED for f in each.findings)]
    if len(blocked) != 1:
        which = f"these are blocked: {', '.join(blocked[:8])}" if blocked else "none is blocked"
        example = (blocked or [statuses[0].name])[0]
        raise BadUsage(f"'{name}' is a group, and {which}", f"Name a partition, such as {example}.")
    return blocked[0]


async def plan_visit(survey: Survey, request: VisitRequest, count: int, to_park: bool) -> Visit:
    force, say = request.force, request.say
    (observation,) = await survey.look(thorough=False)
    evidence, status = observation.evidence, observation.status
    if to_park:
        safety.require_no_alarm(alarms(survey, observation), "nothing can be parked")
    elif evidence.queue.is_sac and _has_consumers(observation):
        safety.require_no_alarm(alarms(survey, observation), _NOBODY_MOVES)
    if evidence.statistics.is_down or not evidence.kind_is_known:
        raise CannotTell(f"cannot look at '{status.name}': waiting for {status.waiting_for}")
    if not evidence.queue.is_sac:
        return await _plan_plain_visit(survey, observation, request, count, to_park)
    safety.require_harmless(evidence.behaviour)
    if evidence.is_known_closed:  # If that is unknown, a visit still puts no message at risk.
        raise AnswerIsNo(
            f"'{status.name}' is closed by a migration",
            "Finish that migration first, by running its `sacctl migrate` command again.",
        )
    refuse_held_role(observation)
    if not force:
        _require_all_can_move(observation)
    if safety.needs_fresh_size(observation):
        say("waiting for the queue's present size in bytes")
        observation = await survey.after_next_report(status.name, with_size=True)
    elif not safety.knows_returns(observation) and evidence.statistics.rows is not None:
        say(_FRESH_COUNT)
        observation = await survey.after_next_report(status.name)
    elif status.unlisted or (force and not all(each.connection for each in status.consumers)):
        observation = await survey.once_listed()
    safety.require_survives_return(observation)
    if _has_consumers(observation):
        await require_held_survive(survey, observation, force)
    if not force:
        _require_all_can_move(observation)
    return Visit(
        request, observation, safety.safe_prefetch(observation, count, request.prefetch), count
    )


def _require_all_can_move(observation: Observation) -> None:
    """Refuse behind a consumer that cannot be asked, unless it may be about to crash anyway."""
    status, active = observation.status, observation.likely.active
    others = [each for each in observation.likely.consumers if not each.answers]
    if not (active and others) or status.ready == status.unacked == 0:
        return
    if active.worker_id or not may_soon_go(observation.evidence, active):
        what = "is the active consumer" if others[0] is active else "would become active first"
        raise AnswerIsNo(
            f"{others[0].label} {what}, and cannot be asked to step aside",
            f"{_UNTOUCHED} --force closes its connection.",
        )


async def _plan_plain_visit(
    survey: Survey, observation: Observation, request: VisitRequest, count: int, to_park: bool
) -> Visit:
    evidence, name, say = observation.evidence, observation.status.name, request.say
    if to_park:
        raise WrongKind(
            f"`park` needs a single-active-consumer queue, and '{name}' is not one",
            f"{_UNTOUCHED} `sacctl peek` shows a plain queue that nobody consumes.",
        )
    if evidence.live and evidence.live.consumers:
        async with reaching(survey.broker, "sacctl look") as gateway:
            safety.require_alone(name, (await counts_after_kill(gateway, name, say)).consumers)
        (observation,) = await survey.look(thorough=False)
        evidence = observation.evidence
    safety.require_harmless(evidence.behaviour)
    # If the broker does not count returned messages, `peek` finds out by cycling through them.
    if evidence.statistics.returned is not None and observation.status.ready != 0:
        say(_FRESH_COUNT)
        observation = await survey.after_next_report(name)
    return Visit(
        request, observation, safety.safe_prefetch(observation, count, request.prefetch), count
    )


def _has_consumers(observation: Observation) -> bool:
    """True unless the live count, or else the API's list, shows that there is none."""
    evidence = observation.evidence
    is_seated = any(each.seat(evidence.queue.name) for each in evidence.answers or [])
    live = evidence.live
    return is_seated or (live.consumers > 0 if live else evidence.statistics.rows != [])


def alarms(survey: Survey, observation: Observation) -> list[str]:
    """Without the API, an alarm shows only on the connection that has asked the workers."""
    link = survey.amqp(observation.status.vhost).link
    blocked = [f"an alarm: {link.blocked}"] if link and link.blocked else []
    return observation.evidence.broker.alarms or blocked


@asynccontextmanager
async def taking_head(survey: Survey, visit: Visit, ask: bool) -> AsyncIterator[Head | None]:
    """Yield None if the queue is empty. What is not acked goes back in order.

    With `ask`, the user is asked even if the visit closes no connection.
    """
    if visit.is_empty:
        yield None
        return
    prefetch = f"a prefetch of {visit.prefetch}" if visit.prefetch else "an unlimited prefetch"
    plan = f"Plan: become the active consumer of '{visit.queue}' for a moment, with {prefetch}."
    visit.request.say(plan)
    if 0 < visit.prefetch < visit.count:
        visit.request.say(
            f"Only {visit.prefetch} can be taken without a risk to this queue's order."
        )
    visit.say_who_steps_aside()
    if visit.force and visit.in_the_way:
        await ask_to_close(survey, visit, visit.in_the_way)
    elif ask:
        await visit.request.ask_to_go_on()
    async with in_line(survey, visit) as (head, arrivals):
        if await _take_role(survey, visit, head.channel, arrivals):
            wanted = min(visit.count, visit.prefetch or visit.count)
            await arrivals.reaches(wanted, 0.2 + 2 * head.channel.link.round_trip)
            head.messages = arrivals.deliveries[: visit.count]
            head.has_moved_on = await _has_finished_more(survey, visit)
        yield head if head.messages else None


async def ask_to_close(survey: Survey, visit: Visit, consumers: list[Consumer]) -> None:
    visit.request.say("This closes:")
    seen = visit.observation
    for line in closing_lines([(seen, await casualties(survey, seen, c)) for c in consumers]):
        visit.request.say(line)
    await visit.request.ask_to_go_on()


@asynccontextmanager
async def in_line(survey: Survey, visit: Visit) -> AsyncIterator[tuple[Head, Arrivals]]:
    """Subscribe at the back. On leaving, restore the order of workers and returned messages."""
    status = visit.observation.status
    async with reaching(survey.broker, "sacctl look") as gateway:
        channel, arrivals = await gateway.link.channel(), Arrivals(gateway.link)
        # Match the active consumer's priority: lower would never be next, and higher pre-empts.
        priority = status.active.priority if status.active else 0
        behaviour = visit.observation.evidence.behaviour
        await subscribe_as_visitor(channel, behaviour, arrivals.add, visit.prefetch, priority)
        await channel.counts(visit.queue)  # The reply comes once the subscription is committed.
        head = Head([], channel)
        try:
            yield head, arrivals
        finally:
            if visit.owner and not gateway.link.failure:
                await _put_first(survey, visit, visit.owner)
            await keep_returns_in_order(channel, behaviour, arrivals, visit.prefetch, head.is_acked)
            await channel.close()


async def _has_finished_more(survey: Survey, visit: Visit) -> bool:
    """Whether a worker has finished a message since the visit was planned."""
    asker, topics = (
        survey.amqp(visit.observation.status.vhost).asker,
        visit.observation.evidence.queue.topics,
    )
    before = {each.report.worker.id: each.report.finished for each in visit.workers}
    if not (asker and before):
        return False
    return any(
        each.report.finished.get(visit.queue)
        != before.get(each.report.worker.id, {}).get(visit.queue)
        for each in await asker.ask(topics, Ask(), before, asker.patience(1))
        if each.seat(visit.queue)
    )


async def clear_the_way(survey: Survey, visit: Visit) -> bool:
    """Move all workers behind us. False if, with --force, the active one has not moved in time."""
    standbys = [each for each in visit.workers if each.report.worker.id != visit.owner]
    await _to_back(survey, visit, standbys, ROLE_PATIENCE)
    if visit.force:
        await _close(survey, visit.in_the_way)
    if await _to_back(survey, visit, visit.active_workers, visit.patience):
        return True
    if not visit.force:
        safety.require_no_alarm(alarms(survey, visit.observation), _NOBODY_MOVES)
        name = visit.active_workers[0].report.worker.name
        raise AnswerIsNo(
            f"{name} has not finished its attempt after {visit.patience:g} s",
            "It will still step aside when it has. --force closes its connection instead.",
        )
    return False


async def displace_workers(survey: Survey, visit: Visit) -> Consumer | None:
    """Move all workers behind us, without waiting for a delivery, since the queue may be idle.

    Return a worker whose connection was closed and that has not said that it stopped, if any.
    """
    consumers = visit.observation.status.consumers
    if not await clear_the_way(survey, visit):
        active = [each for each in consumers if each.worker_id == visit.owner]
        await ask_to_close(survey, visit, active)
        await _close(survey, active)
        if not await _to_back(survey, visit, visit.active_workers, ROLE_PATIENCE):
            return next(iter(active), None)
    return next((each for each in visit.in_the_way if visit.force and each.worker_id), None)


async def move_those_ahead(survey: Survey, visit: Visit, joined: float) -> None:
    """Send back any worker that another command moved ahead of us before we `joined`."""
    if asker := survey.amqp(visit.observation.status.vhost).asker:
        topics = visit.observation.evidence.queue.topics
        ids = {each.report.worker.id for each in visit.workers}
        answers = await asker.ask(topics, Ask(), ids or None, asker.patience(1))
        ahead = [a for a in answers if (seat := a.seat(visit.queue)) and a.joined(seat)[0] < joined]
        await _to_back(survey, visit, ahead, visit.patience)


async def _take_role(survey: Survey, visit: Visit, channel: Channel, arrivals: Arrivals) -> bool:
    """Wait until we are active and have a message. False if the queue turns out to be empty."""
    await clear_the_way(survey, visit)
    deadline, chances = monotonic() + ROLE_PATIENCE, 2 * len(visit.workers)
    while not await arrivals.reaches(1, 0.5):
        if channel.failure:
            raise channel.failure
        (now,) = await survey.look(thorough=False)
        ahead = now.role.active and now.role.active.consumer
        if ahead and ahead.tag == VISITOR_TAG:
            ahead = None
        if arrivals.deliveries:
            break
        if now.status.ready == 0 and now.status.unacked == 0 and not ahead:
            return False
        if ahead or monotonic() > deadline:
            safety.require_no_alarm(alarms(survey, now), _NOBODY_MOVES)
        if monotonic() > deadline:
            who = ahead.label if ahead else "another consumer"
            way = "See `sacctl status`." if visit.force else "--force closes its connection."
            raise AnswerIsNo(
                f"{who} is still the active consumer of '{visit.queue}'", f"{_UNTOUCHED} {way}"
            )
        if visit.force and ahead and ahead.connection:
            await ask_to_close(survey, visit, [ahead])
            await _close(survey, [ahead])
        elif ahead and ahead.answers and chances:
            # Another command has moved that worker in front of us meanwhile.
            again = [a for a in now.evidence.answers or [] if a.report.worker.id == ahead.worker_id]
            chances -= 1
            await _to_back(survey, visit, again, visit.patience)
    return True


async def _close(survey: Survey, consumers: list[Consumer]) -> None:
    for connection in dict.fromkeys(each.connection for each in consumers):
        if connection:
            await survey.management.close_connection(connection)


async def _to_back(survey: Survey, visit: Visit, workers: list[Answer], patience: float) -> bool:
    """Send the workers to the back one by one, so that they keep their order."""
    asker, topics = (
        survey.amqp(visit.observation.status.vhost).asker,
        visit.observation.evidence.queue.topics,
    )
    if asker is None:
        return not any(each.seat(visit.queue) for each in workers)
    for worker in await asker.in_line(topics, visit.queue, workers):
        if not await send_to_back(asker, topics, {visit.queue: [worker]}, patience):
            return False
    return True


async def _put_first(survey: Survey, visit: Visit, owner: str) -> None:
    """Send the other workers to the back, so that `owner` gets the role when we leave."""
    asker, topics = (
        survey.amqp(visit.observation.status.vhost).asker,
        visit.observation.evidence.queue.topics,
    )
    ids = {each.report.worker.id for each in visit.workers}
    if not asker or ids <= {owner}:
        return
    # After a forced close the owner has to reconnect. Otherwise, an absent owner has exited.
    async for _ in polling(ROLE_PATIENCE * visit.force, 0.1):
        answers = await asker.ask(topics, Ask(), ids, asker.patience(1))
        if any(each.report.worker.id == owner and each.seat(visit.queue) for each in answers):
            others = [each for each in answers if each.report.worker.id != owner]
            await _to_back(survey, visit, others, ROLE_PATIENCE)
            return
