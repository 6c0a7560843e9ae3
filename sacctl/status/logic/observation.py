"""Turns evidence into a status, and decides when it has been stable for long enough to trust."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from msgspec import structs

from sacctl.base.durations import format_duration
from sacctl.base.errors import Unknown
from sacctl.rabbit.statistics import ROW_LAG, TAG_LAG
from sacctl.status.logic.evidence import Evidence
from sacctl.status.logic.findings import diagnose
from sacctl.status.logic.groups import by_group, group_findings
from sacctl.status.logic.held import held_of, may_be_told_soon
from sacctl.status.logic.limits import Limits
from sacctl.status.logic.line import Candidate, line_of, may_have_gone, surely_first, survivor
from sacctl.status.logic.progress import oldest_age, standstill
from sacctl.status.logic.role import (
    Role,
    StreamGroups,
    role_if_down,
    role_of,
    stream_role,
    unlisted,
)
from sacctl.status.logic.status import Status
from sacctl.status.logic.turnover import Turnover, is_hidden


@dataclass(frozen=True)
class Observation:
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
            status = structs.replace(
                first.status, findings=self._limits.ranked(found, first.evidence.queue)
            )
            observations[place] = replace(first, status=status)
        return observations

    def _observe(self, evidence: Evidence, memory: _Memory, thorough: bool) -> Observation:
        listed, now = line_of(evidence), evidence.looked
        line, role, trusted_at = _line_and_role(evidence, listed, memory)
        memory.turnover.note(evidence, listed)
        flapping = memory.turnover.sign(evidence, listed)
        answer = (
            role.state,
            role.active and (role.active.consumer.tag, role.active.consumer.identity),
            role.preempted_by is not None,
            [(each.consumer.tag, each.consumer.priority) for each in line],
        )
        since = memory.since("answer", answer, now)
        likely = status = self._status(evidence, line, role, flapping)
        if trusted_at is not None and role.active is None:
            likely = self._status(evidence, listed, role_of(evidence, listed), flapping)
        watch_for = role.watch_for if thorough or role.active is None else 0.0
        if now < (due := max(since + role.stable_for, watch_for)):
            role, trusted_at = Role(waiting_for=role.waiting_for), due
            status = self._status(evidence, line, role, flapping)
        if status.state == "unconfirmed":
            status = structs.replace(status, likely=likely.active)
        if role.active and (position := role.active.position):
            standing = role.active.consumer.identity, position.offset, bool(position.lag)
            seconds = now - memory.since("position", standing, now)
            if (
                position.lag
                and seconds >= self._limits.stuck_after
                and self._limits.minds("stuck", evidence.queue)
            ):
                doubt = f"its lagging consumer has been sent nothing for {format_duration(seconds)}"
                status = structs.replace(status, doubt=doubt)
        waiting_for = None if role.is_final else status.waiting_for
        # By the statistics alone, a consumer that has just taken over looks as stuck as the last.
        others = [each for each in status.findings if each.code not in ("stuck", "long-unacked")]
        by_statistics = status.active is not None and not status.active.answers
        if thorough and by_statistics and others != status.findings and now < since + TAG_LAG:
            waiting_for = "the statistics to show whether the active consumer is stuck"
            unknown = [*status.unknown, "whether the active consumer is stuck: it is too early"]
            likely = status = structs.replace(status, findings=others, unknown=unknown)
            trusted_at = since + TAG_LAG
        if waiting_for is None and may_be_told_soon(evidence, status.held):
            waiting_for = "a worker to report which keys are held"
        may_flap = not flapping and memory.turnover.is_worth_watching(evidence)
        may_flap = may_flap and self._limits.minds("flapping", evidence.queue)
        return Observation(evidence, role, status, likely, waiting_for, trusted_at, may_flap)

    def _status(
        self, evidence: Evidence, line: list[Candidate], role: Role, flapping: str | None
    ) -> Status:
        queue, statistics = evidence.queue, evidence.statistics
        is_plain = role.state == "not-sac"
        waiting = [] if is_plain else [each for each in line if each is not role.active]
        others = 0 if is_plain else unlisted(evidence, line)
        successor = surely_first(waiting) if role.active and not others else None
        ready, unacked = _backlog(evidence, role)
        active = role.active.consumer if role.active else None
        seat = role.active.seat if role.active else None
        held = held_of(evidence, active)
        held_doubts = [f"whether messages are held: {held.doubt}"] if held and held.doubt else []
        if held and not held.doubt and successor and successor.consumer.holds is False:
            successor = None  # Without --hold it would give up the role at once.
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
        )
        findings = diagnose(evidence, role, status, flapping, self._limits)
        return structs.replace(status, findings=findings)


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
    if not evidence.queue.policy_is_known and not evidence.unread:
        yield "its policy: sacctl cannot tell which one matches"
    if isinstance(evidence.queue.original, Unknown):
        yield "whether sacctl's copy of its policy is up to date: it cannot tell the original"
    if evidence.statistics.rows is None and not evidence.statistics.is_down:
        yield "other libraries' consumers: the broker's statistics are off"
    elif role.active and evidence.queue.is_stream:
        if role.active.position is None:
            yield "the lag: it needs rabbitmq_stream_management, and the monitoring tag"
        elif role.active.position.lag:
            yield "whether the active consumer is stuck: only a long watch of its lag shows that"
    elif active and _has_no_counters(evidence, role):
        yield "whether the active consumer is stuck: RabbitMQ does not count its acks"
        if active.has_no_channel:
            yield "which process is active, and whether it restarts: its connection is not shown"
    elif active and not active.answers and evidence.broker.keeps_rates is False:
        yield "whether the active consumer is stuck: the broker keeps no rates"
