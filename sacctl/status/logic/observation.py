"""Turns evidence into a status, and decides when it has been stable for long enough to trust."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from sacctl.base.durations import format_duration
from sacctl.base.errors import Unknown
from sacctl.rabbit.statistics import ROW_LAG, TAG_LAG
from sacctl.status.logic.evidence import Evidence
from sacctl.status.logic.findings import diagnose
from sacctl.status.logic.groups import by_group, group_findings, total
from sacctl.status.logic.held import held_of, may_be_told_soon
from sacctl.status.logic.limits import Limits
from sacctl.status.logic.line import (
    Candidate,
    line_of,
    may_have_gone,
    surely_next,
    survivor,
)
from sacctl.status.logic.pauses import pause_of
from sacctl.status.logic.progress import oldest_age, standstill
from sacctl.status.logic.role import (
    Role,
    StreamGroups,
    role_if_down,
    role_of,
    stream_role,
    unlisted,
)
from sacctl.status.logic.status import Consumer, Status
from sacctl.status.logic.turnover import Churn, Turnover, is_hidden, requeues


class Observation(Struct, frozen=True):
    evidence: Evidence
    role: Role
    status: Status
    likely: Status
    """What the status will be if nothing changes while it is waited for."""
    waiting_for: str | None
    """Why another look is called for."""
    due: float | None = None
    """When the answer can be trusted if it does not change, on the clock of `Evidence.looked`."""
    may_flap: bool = False
    """Whether further looks could show that the queue's consumers keep dying."""

    @property
    def settled(self) -> bool:
        return self.waiting_for is None

    @property
    def may_be_our_doing(self) -> bool:
        """Whether it has a finding that sacctl's own commands can cause."""
        by_redeliveries = {"crash-loop", "flapping"}
        if not (self.likely.active and self.likely.active.worker_id):
            by_redeliveries |= {"retrying", "stuck", "long-unacked"}
        return any(each.code in by_redeliveries for each in self.likely.findings)


class _Memory:
    """What earlier looks have shown of one queue."""

    def __init__(self) -> None:
        self.turnover = Turnover()
        self._seen: dict[str, tuple[object, float]] = {}

    def since(self, what: str, value: object, now: float) -> float:
        """Note the present value of `what`, and return when it last changed."""
        if what not in self._seen or self._seen[what][0] != value:
            self._seen[what] = value, now
        return self._seen[what][1]


class Observer:
    def __init__(self, limits: Limits, streams: StreamGroups | None = None) -> None:
        self._limits, self._streams = limits, streams or StreamGroups()
        self._memories: dict[tuple[str, str, str | None], _Memory] = {}

    def observe(self, looks: list[Evidence], thorough: bool) -> list[Observation]:
        """Unless `thorough`, name an active consumer without waiting for others to be listed."""
        looks = self._streams.split(looks)
        self._memories = {each.key: self._memories.get(each.key) or _Memory() for each in looks}
        observations = [self._observe(each, self._memories[each.key], thorough) for each in looks]
        places = {each.status.key: n for n, each in enumerate(observations)}
        for partitions in by_group([each.status for each in observations if each.status.group]):
            place = places[partitions[0].key]
            first = observations[place]
            found = [*group_findings(first.evidence, partitions), *first.status.findings]
            status = replace(
                first.status, findings=self._limits.ranked(found, first.evidence.queue)
            )
            observations[place] = replace(first, status=status)
        return observations

    def _observe(self, evidence: Evidence, memory: _Memory, thorough: bool) -> Observation:
        listed, now = line_of(evidence), evidence.looked
        line, role, trusted_at = _line_and_role(evidence, listed, memory)
        memory.turnover.note(evidence, listed)
        churn = Churn(memory.turnover.sign(evidence, listed), requeues(evidence, listed))
        answer = (
            role.state,
            role.active and (role.active.consumer.tag, role.active.consumer.identity),
            role.preempted_by is not None,
            [(each.consumer.tag, each.consumer.priority) for each in line],
        )
        since = memory.since("answer", answer, now)
        likely = status = self._status(evidence, line, role, churn)
        if trusted_at is not None and role.active is None:
            likely = self._status(evidence, listed, role_of(evidence, listed), churn)
        watch_for = role.watch_for if thorough or role.active is None else 0.0
        if now < (due := max(since + role.stable_for, watch_for)):
            role, trusted_at = Role(waiting_for=role.waiting_for), due
            status = self._status(evidence, line, role, churn)
        if status.state == "unconfirmed":
            status = replace(status, likely=likely.active)
        waiting_for = None if role.is_final else status.waiting_for
        if role.active and evidence.queue.is_stream and self._limits.minds("stuck", evidence.queue):
            doubt, is_early = self._doubt_of_stream(role.active, memory, now)
            status = replace(status, doubt=doubt)
            if is_early:
                waiting_for = "the next report, to see whether its lagging consumer moves"
        # By the statistics alone, a consumer that has just taken over looks as stuck as the last.
        others = [each for each in status.findings if each.code not in ("stuck", "long-unacked")]
        by_statistics = status.active is not None and not _reports_messages(status.active, evidence)
        if thorough and by_statistics and others != status.findings and now < since + TAG_LAG:
            waiting_for = "the statistics to show whether the active consumer is stuck"
            unknown = [*status.unknown, "whether the active consumer is stuck: it is too early"]
            likely = status = replace(status, findings=others, unknown=unknown)
            trusted_at = since + TAG_LAG
        if waiting_for is None and may_be_told_soon(evidence, status.held):
            waiting_for = "a worker to report which keys are held"
        may_flap = not churn.flapping and memory.turnover.is_worth_watching(evidence)
        may_flap = may_flap and self._limits.minds("flapping", evidence.queue)
        if may_flap:
            unknown = [
                *status.unknown,
                "whether its consumers keep restarting: all of them are new",
            ]
            status = replace(status, unknown=unknown)
        return Observation(evidence, role, status, likely, waiting_for, trusted_at, may_flap)

    def _doubt_of_stream(
        self, active: Candidate, memory: _Memory, now: float
    ) -> tuple[str | None, bool]:
        """Why the group cannot be called healthy, and whether its next report could change that."""
        if (position := active.position) is None:
            return "its lag cannot be seen, so its consumer may hang", False
        standing = active.consumer.identity, position.offset, bool(position.lag)
        since = memory.since("position", standing, now)
        has_moved = since > memory.since("reader", active.consumer.identity, now)
        if not position.lag or (has_moved and now - since < self._limits.stuck_after):
            return None, False
        doubt = f"its consumer lags by {position.lag:,}, and has not been seen to get a message"
        doubt += f" for {format_duration(now - since)}" * (now - since >= 1)
        return doubt, not has_moved and now - since < TAG_LAG

    def _status(
        self, evidence: Evidence, line: list[Candidate], role: Role, churn: Churn
    ) -> Status:
        queue, statistics = evidence.queue, evidence.statistics
        is_plain = role.state == "not-sac"
        waiting = [] if is_plain else [each for each in line if each is not role.active]
        others = 0 if is_plain else unlisted(evidence, line)
        successor = surely_next(waiting, evidence.behaviour) if role.active and not others else None
        ready, unacked = _backlog(evidence, role)
        active = role.active.consumer if role.active else None
        seat = role.active.seat if role.active else None
        held = held_of(evidence, active)
        held_doubts = [f"whether messages are held: {held.doubt}"] if held and held.doubt else []
        if held and not held.doubt and successor and successor.consumer.holds is False:
            successor = None  # Without --hold it would give up the role at once.
        dead, limit = evidence.dead_letters.queues, evidence.behaviour.delivery_limit
        status = Status(
            name=queue.name,
            vhost=queue.vhost,
            type=queue.type,
            state=role.state,
            ready=ready,
            unacked=unacked,
            active=active,
            standbys=[each.consumer for each in waiting],
            next=successor.consumer.name if successor else None,
            unlisted=others if is_plain or evidence.counts_standbys else None,
            evidence=[role.source] if role.source else [],
            waiting_for=role.waiting_for if role.state == "unconfirmed" else None,
            not_asked=evidence.not_asked,
            unknown=[*_unknown(evidence, role, line), *held_doubts],
            parked=evidence.parked,
            group=queue.group,
            publish_rate=statistics.publish_rate,
            ack_rate=statistics.ack_rate,
            doubt=_doubt(evidence, role, ready, unacked, self._limits),
            oldest_age=0.0 if ready == unacked == 0 else oldest_age(evidence, seat),
            consumer_group=evidence.consumer_group,
            lag=role.active.position.lag if role.active and role.active.position else None,
            held=held,
            holds_for=queue.holds_for,
            paused=pause_of(evidence),
            as_of=_as_of(evidence, role),
            counts_as_of=_counts_as_of(evidence, role),
            dead_letters=total([each.ready for each in dead]) if dead else None,
            dead_letter_queues=None if dead is None else [each.queue.name for each in dead],
            delivery_limit=limit if isinstance(limit, int) else None,
        )
        findings = diagnose(evidence, role, status, churn, self._limits)
        return replace(status, findings=findings)


def _line_and_role(
    evidence: Evidence, line: list[Candidate], memory: _Memory
) -> tuple[list[Candidate], Role, float | None]:
    """Return the line, the role, and when the rows that are left out for now can be trusted.

    Once newcomers are listed, the consumer count exposes a row that has outlived its consumer.
    """
    if evidence.queue.is_stream:
        return line, role_if_down(evidence) or stream_role(evidence, line), None
    live, trusted_at = evidence.live, None
    counted = live.consumers if live else evidence.statistics.consumers
    doubted = [each for each in line if may_have_gone(each, evidence)]
    doubts = sorted(each.consumer.tag for each in doubted), counted
    listed_at = memory.since("doubts", doubts, evidence.looked) + ROW_LAG
    is_too_long, is_early = counted is not None and len(line) > counted, evidence.looked < listed_at
    if doubted and (is_too_long or is_early):
        kept = [] if is_early or not live else survivor(doubted, line, live.consumers)
        line = [each for each in line if each not in doubted or each in kept]
        trusted_at = None if is_too_long else listed_at
        if not (is_too_long or live):
            why = f"the API to show whether {doubted[0].consumer.label} is still connected"
            return line, Role(waiting_for=why), trusted_at
    return line, role_if_down(evidence) or role_of(evidence, line), trusted_at


def _as_of(evidence: Evidence, role: Role) -> float | None:
    if evidence.time is None or role.state == "unconfirmed":
        return None
    return round(evidence.time - ROW_LAG * (role.source == "statistics"), 1)


def _counts_as_of(evidence: Evidence, role: Role) -> float | None:
    """A quorum queue reports on a timer of its own. A classic queue's interval cannot be read."""
    has_own_count = role.active is not None and role.active.seat is not None
    is_live = evidence.statistics.counts_are_live or (evidence.live is not None and has_own_count)
    if evidence.time is None or not (is_live or evidence.queue.type == "quorum"):
        return None
    return round(evidence.time - TAG_LAG * (not is_live), 1)


def _reports_messages(active: Consumer, evidence: Evidence) -> bool:
    """Whether the consumer itself, or its channel's history, shows that the stall is its own."""
    load = evidence.channels.get(active.channel or "")
    by_channel = load and load.unacked and load.consumers == 1 and load.is_quiet
    return bool(active.answers or (by_channel and not evidence.was_planned(0)))


def _has_no_counters(evidence: Evidence, role: Role) -> bool:
    """Whether RabbitMQ counts neither deliveries nor acks for the active consumer."""
    active = role.active and role.active.consumer
    if not active or active.worker_id or evidence.queue.is_stream:
        return False
    return active.has_no_channel or (active.connection is not None and active.channel is None)


def _doubt(
    evidence: Evidence, role: Role, ready: int | None, unacked: int | None, limits: Limits
) -> str | None:
    if (
        not _has_no_counters(evidence, role)
        or ready == unacked == 0
        or not limits.minds("stuck", evidence.queue)
    ):
        return None
    if (seconds := standstill(evidence)) < limits.stuck_after:
        return None
    return (
        f"no message was seen to leave the queue for {format_duration(seconds)}, "
        "and RabbitMQ does not count this kind of consumer's acks"
    )


def _backlog(evidence: Evidence, role: Role) -> tuple[int | None, int | None]:
    statistics, seat = evidence.statistics, role.active and role.active.seat
    if evidence.queue.is_stream:  # A stream keeps its messages, so their number is no backlog.
        return None, None
    if statistics.is_down or evidence.leader_is_silent:
        return None, seat.unacked if seat else None
    ready = evidence.live.ready if evidence.live else statistics.ready
    unacked = statistics.unacked
    if statistics.counts_are_live:
        return ready, unacked
    # Once the statistics have caught up with an idle worker, they also count what a cancelled
    # consumer has left unacked.
    if seat and (seat.unacked or (seat.delivered_ago or 0) < TAG_LAG or not unacked):
        return ready, seat.unacked
    return ready, None if role.state == "no-consumers" and unacked else unacked


def _unknown(evidence: Evidence, role: Role, line: list[Candidate]) -> Iterator[str]:
    active = role.active and role.active.consumer
    if evidence.no_amqp:
        yield f"live counts: {evidence.no_amqp.cause}"
    if evidence.no_api:
        yield f"policies, alarms and other libraries' consumers: {evidence.no_api.cause}"
        return
    yield from evidence.unread
    if is_hidden(evidence, line):
        yield "whether its consumers keep restarting: seeing their ages needs the monitoring tag"
    if active and any(each.consumer.timed_out is None for each in line):
        yield "whether a standby has passed the consumer timeout: only its own channel shows that"
    if not evidence.queue.policy_is_known and not evidence.unread:
        yield "its policy: sacctl cannot tell which one matches"
    if isinstance(evidence.queue.original, Unknown):
        yield "whether sacctl's copy of its policy is up to date: it cannot tell the original"
    if evidence.statistics.rows is None and not evidence.statistics.is_down:
        yield "other libraries' consumers: the broker's statistics are off"
    elif role.active and evidence.queue.is_stream:
        if role.active.position is None:
            yield "the lag: it needs rabbitmq_stream_management, and the monitoring tag"
    elif active and _has_no_counters(evidence, role):
        yield "whether the active consumer is stuck: RabbitMQ does not count its acks"
        if active.has_no_channel:
            yield "which process is active, and whether it restarts: its connection is not shown"
    elif active and not active.answers and evidence.broker.keeps_rates is False:
        yield "whether the active consumer is stuck: the broker keeps no rates"
