"""Take a queue's role without disconnecting its consumer, which first acks all that it holds.

On a 4.x quorum queue, subscribing with a higher priority stops further deliveries to it. But on
4.3, if it then leaves with a message unacked, it stays in line as a ghost, and the queue has no
active consumer, even once we have left. So we outrank only a consumer that is seen to ack each
message or to hold none, and do not give up on it.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from itertools import pairwise
from math import gcd, inf

from sacctl.base.durations import format_duration
from sacctl.base.errors import AnswerIsNo, BadUsage, Forbidden, Unknown
from sacctl.base.text import Say
from sacctl.broker.gateway import Gateway, reaching, type_by_subscribing
from sacctl.broker.link import Channel, Link
from sacctl.broker.taking import Arrivals, keep_returns_in_order, subscribe_as_visitor
from sacctl.host.clock import monotonic
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.findings import restart_queue
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.queues import MOST_PARTITIONS
from sacctl.rabbit.statistics import SAMPLE_INTERVAL, TAG_LAG, TWO_REPORTS
from sacctl.status.logic.evidence import Evidence
from sacctl.status.logic.observation import Observation
from sacctl.status.logic.progress import is_redelivering, stalled_for
from sacctl.status.logic.status import BLOCKED, Consumer
from sacctl.status.survey import Survey

_FIRST_ACK_PATIENCE = 2.0
"""How long to watch a consumer of which the statistics show no ack."""
_SINGLE_ACKS, _LONGEST_WATCH = 3, 30.0
_RECENT_SAMPLES = 6


async def obstacle_to_outranking(survey: Survey, seen: Observation) -> str | None:
    """Why this queue's active consumer cannot be outranked, whatever its acks are like."""
    evidence, active, amqp = seen.evidence, seen.status.active, survey.amqp(seen.status.vhost)
    if not evidence.behaviour.has_priorities:
        return "only a quorum queue on RabbitMQ 4.x can stop delivering to a consumer"
    if evidence.statistics.down_nodes:
        return "a node of the queue is down"
    if evidence.behaviour.delivery_limit == 0:
        return "the queue drops a message at its first return"
    if active and active.auto_ack:
        return "it uses automatic acks"
    if active is None or any(each.code in BLOCKED for each in seen.status.findings):
        return "it gets no further with the messages that it holds"
    if amqp.link is None:
        return f"that needs AMQP, and {amqp.obstacle}"
    try:
        await type_by_subscribing(amqp.link, seen.status.name)
    except Forbidden:
        return "that needs the read permission on the queue"
    return None


def is_idle(seen: Observation) -> bool:
    """Whether nothing is known to wait or to be unacked, and nothing was acked lately."""
    return not (seen.status.ready or seen.status.unacked or _acks_lately(seen.evidence))


async def acks_each_message(survey: Survey, seen: Observation, say: Say) -> bool:
    """A consumer that acks in batches would wait for more messages, and one that hangs for ever."""
    evidence, status, active = seen.evidence, seen.status, seen.status.active
    assert active is not None
    if is_redelivering(evidence) or (stalled_for(evidence) or 0) >= TWO_REPORTS:
        return False
    by_history = _acks_lately(evidence) and _history_shows_single_acks(evidence, active)
    if not status.ready and not (by_history and _may_have_just_hung(evidence)):
        return by_history
    say(f"watching whether {active.process_label} acks each message")
    gateway, falls = survey.amqp(status.vhost).gateway, list[int]()
    if not status.ready:
        report = await gateway.next_report(status.name)
        if isinstance(report, Unknown) or report.unacked is None:
            return False
        if not report.ready:
            return (report.finished or 0) - (evidence.statistics.finished or 0) >= report.unacked
    began = monotonic()
    pace = 1 / status.ack_rate if status.ack_rate else SAMPLE_INTERVAL
    while True:
        falls += await _falls(gateway, status.name)
        if (falls and by_history) or falls.count(1) >= max(_SINGLE_ACKS, len(falls) / 4):
            return True
        is_moving = falls or _acks_lately(evidence)
        patience = _FIRST_ACK_PATIENCE + bool(is_moving) * (_SINGLE_ACKS + 1) * pace
        if len(falls) > 4 * _SINGLE_ACKS or monotonic() - began > min(patience, _LONGEST_WATCH):
            return False


def _acks_lately(evidence: Evidence) -> bool:
    changes = evidence.statistics.trends.acks.changes
    return bool(changes) and evidence.broker_time - changes[-1][0] <= TAG_LAG


def _may_have_just_hung(evidence: Evidence) -> bool:
    """Whether it holds more than it has acked in the latest interval."""
    at, acked = evidence.statistics.trends.acks.changes[-1]
    is_latest = evidence.broker_time - at <= SAMPLE_INTERVAL
    return (evidence.statistics.unacked or 0) > acked * is_latest


def _history_shows_single_acks(evidence: Evidence, active: Consumer) -> bool:
    """Acks in batches of one size would make every rise of the counter a multiple of that size."""
    trends = evidence.statistics.trends
    rises = [step for _, step in trends.acks.changes[-_RECENT_SAMPLES:]]
    takes_one = all(n <= 1 for _, n in trends.unacked.samples[-_RECENT_SAMPLES:])
    return len(rises) >= 2 and (active.prefetch == 1 or takes_one or gcd(*rises) == 1)


async def _falls(gateway: Gateway, queue: str) -> list[int]:
    """By how much the backlog fell each time, in a quarter of a second of quick counts."""
    until, counts = monotonic() + 0.25, list[int]()
    async with gateway.channel() as channel:
        while monotonic() < until:
            if not isinstance(live := await channel.counts(queue), Unknown):
                counts.append(live.ready)
            await asyncio.sleep(0.001)
    return [before - after for before, after in pairwise(counts) if after < before]


def time_to_finish(seen: Observation) -> str:
    """For a plan: how long the active consumer needs to ack what it holds."""
    status, active = seen.status, seen.status.active
    held = (active.prefetch if active and status.ready else None) or status.unacked
    if held == 0:
        return "It held nothing at the broker's last report."
    if held is None or not status.ack_rate:
        return "How long that takes is not known, as the broker has no ack rate for it yet."
    return f"That takes about {format_duration(max(1, held / status.ack_rate))}."


def risk_of_outranking(seen: list[Observation]) -> list[str]:
    """For a plan or an interrupt: what can go wrong until those consumers have finished."""
    if not (at_risk := [each for each in seen if each.evidence.behaviour.leaves_ghosts]):
        return []
    lines = ["If it dies before it has acked all that it holds, no consumer becomes active."]
    if len(at_risk) > 1:
        return [*lines, "`sacctl status` then prints the command that frees that queue."]
    return [*lines, f"To free the queue then: {restart_queue(at_risk[0].evidence.queue)}"]


def require_few_claims(count: int) -> None:
    """Each takes a channel of its own, and has to be watched."""
    if count > MOST_PARTITIONS:
        raise BadUsage(
            f"one command can hold {MOST_PARTITIONS} queues, and this one would hold {count:,}",
            "Nothing was changed. Select fewer at a time, with --match.",
        )


class Claim:
    """Our own subscription on a queue. It acks nothing, and leaves the queue in its order."""

    channel: Channel

    def __init__(self, seen: Observation, tag: str, prefetch: int, priority: int) -> None:
        self.seen, self.has_role, self.prefetch = seen, False, prefetch
        self._tag, self._priority = tag, priority
        self._deserted: float | None = None

    @property
    def outranks(self) -> bool:
        active = self.seen.status.active
        return active is not None and self._priority > active.priority

    @property
    def is_lost(self) -> bool:
        return self.channel.failure is not None or self.channel.is_cancelled

    async def join(self, link: Link) -> None:
        self.channel, self._arrivals = await link.channel(), Arrivals(link)
        behaviour = self.seen.evidence.behaviour
        how = self._receive, self.prefetch, self._priority, self._tag
        await subscribe_as_visitor(self.channel, behaviour, *how)
        await self.channel.counts(self.seen.status.name)  # The reply follows the commit.

    def _receive(self, deliveries: list[Delivery]) -> None:
        self._arrivals.add(deliveries)
        if not self.seen.evidence.behaviour.queue_keeps_timeout:
            self.channel.pause_timeout()

    def note(self, now: Observation) -> None:
        """A delivery shows that we are active or, on an empty queue, the API does."""
        if self.channel.failure:
            raise self.channel.failure
        rows, old = now.evidence.statistics.rows or [], self.seen.status.active
        is_flagged = any(row.tag == self._tag and row.flagged for row in rows)
        self.has_role |= is_flagged or bool(self._arrivals.deliveries)
        if self.has_role or not (old and self.outranks and now.evidence.behaviour.leaves_ghosts):
            return
        if now.evidence.no_api or any(row.connection == old.connection for row in rows):
            self._deserted = None
        elif monotonic() - (since := self._deserted or monotonic()) > TAG_LAG:
            raise AnswerIsNo(
                f"{old.label} has gone with a message unacked, "
                f"so '{now.status.name}' has no active consumer",
                f"To free the queue: {restart_queue(now.evidence.queue)}",
            )
        else:
            self._deserted = since

    async def leave(self) -> None:
        behaviour = self.seen.evidence.behaviour
        await keep_returns_in_order(self.channel, behaviour, self._arrivals, self.prefetch)
        await self.channel.close()


@asynccontextmanager
async def claiming(
    broker: Broker, purpose: str, claims: list[Claim], say: Say
) -> AsyncIterator[None]:
    """Join with each claim, on one connection for each vhost, and leave after the block."""
    async with AsyncExitStack() as stack:
        links: dict[str, Link] = {}
        for vhost in {each.seen.status.vhost for each in claims}:
            gateway = reaching(replace(broker, vhost=vhost), purpose)
            links[vhost] = (await stack.enter_async_context(gateway)).link
        try:
            for claim in claims:
                await claim.join(links[claim.seen.status.vhost])
                stack.push_async_callback(claim.leave)
            yield
        except asyncio.CancelledError:
            if unfinished := [each.seen for each in claims if each.outranks and not each.has_role]:
                say("The active consumer gets no messages until it has acked all that it holds.")
                for line in risk_of_outranking(unfinished):
                    say(line)
            raise


async def until_roles(
    survey: Survey, claims: list[Claim], patience: float | None, say: Say
) -> list[Claim]:
    """Wait for each claim's role. Return those that do not have it in time, or never will."""
    waiting, told = claims, set[Claim]()
    async for looks in survey.looks(inf if patience is None else patience, thorough=False):
        by_key = {each.status.key: each for each in looks}
        for claim in waiting:
            claim.note(now := by_key.get(claim.seen.status.key, claim.seen))
            seconds = stalled_for(now.evidence) or 0
            if seconds >= TWO_REPORTS and not claim.has_role and claim not in told:
                told.add(claim)
                say(
                    f"the active consumer of '{now.status.name}' has acked nothing for "
                    f"{format_duration(seconds)}, and may hang: see `sacctl status`"
                )
        # On 4.0, a consumer that nacks its last message leaves the role with nobody.
        stalled = {key for key, each in by_key.items() if each.status.state == "no-active"}
        waiting = [c for c in waiting if not (c.has_role or c.seen.status.key in stalled)]
        if not waiting:
            break
    return [each for each in claims if not each.has_role]
