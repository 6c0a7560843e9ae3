"""Evidence in, a status out: the rule for when an answer has stood long enough."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from msgspec import structs

from sacctl.core.observing.evidence import Evidence
from sacctl.core.observing.findings import Limits, diagnose, ranked
from sacctl.core.observing.groups import by_group, group_findings
from sacctl.core.observing.line import ROW_LAG, Candidate, line_of, may_have_gone, surely_first
from sacctl.core.observing.role import TAG_LAG, Role, role_of, unlisted
from sacctl.core.observing.status import Status


@dataclass(frozen=True)
class Observation:
    evidence: Evidence
    role: Role
    status: Status
    likely: Status
    """What the status will be if nothing changes while it is waited for."""
    waiting_for: str | None
    """Why another look is called for."""

    @property
    def settled(self) -> bool:
        return self.waiting_for is None


class Observer:
    """Remembers since when each queue's answer has stood."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._seen: dict[tuple[str, str, str], tuple[object, float]] = {}

    def observe(self, looks: list[Evidence], thorough: bool) -> list[Observation]:
        """Unless `thorough`, do not allow for consumers that are not listed yet."""
        there = {(each.queue.vhost, each.queue.name) for each in looks}
        self._seen = {key: since for key, since in self._seen.items() if key[:2] in there}
        observations = [self._observe(evidence, thorough) for evidence in looks]
        places = {(each.status.vhost, each.status.name): n for n, each in enumerate(observations)}
        for partitions in by_group([each.status for each in observations if each.status.group]):
            place = places[partitions[0].vhost, partitions[0].name]
            first = observations[place]
            found = [*group_findings(first.evidence, partitions), *first.status.findings]
            status = structs.replace(first.status, findings=ranked(found, self._limits))
            observations[place] = replace(first, status=status)
        return observations

    def _observe(self, evidence: Evidence, thorough: bool) -> Observation:
        line, role = self._line_and_role(evidence)
        answer = (
            role.state,
            role.active and role.active.consumer.tag,
            role.preempted_by is not None,
            [(each.consumer.tag, each.consumer.priority) for each in line],
        )
        has_stood = self._unchanged_for(evidence, "answer", answer)
        likely = status = self._status(evidence, line, role)
        if has_stood < role.hold_for or (thorough and evidence.looked < role.watch_for):
            role = role.withheld()
            status = self._status(evidence, line, role)
        waiting_for = None if role.is_final else status.waiting_for
        # By the statistics alone, a consumer that has just taken over looks as stuck as the last.
        others = [each for each in status.findings if each.code != "stuck"]
        by_statistics = status.active is not None and not status.active.answers
        if thorough and by_statistics and others != status.findings and has_stood < TAG_LAG:
            waiting_for = "the statistics to show whether the active consumer is stuck"
            unknown = [*status.unknown, "whether the active consumer is stuck: it is too early"]
            likely = status = structs.replace(status, findings=others, unknown=unknown)
        return Observation(evidence, role, status, likely, waiting_for)

    def _line_and_role(self, evidence: Evidence) -> tuple[list[Candidate], Role]:
        """The count gives away a row that has outlived its consumer, once newcomers are listed."""
        line, live = line_of(evidence), evidence.live
        counted = live.consumers if live else evidence.statistics.consumers
        doubted = [each.consumer for each in line if may_have_gone(each, evidence)]
        waited = self._unchanged_for(evidence, "doubts", ([each.tag for each in doubted], counted))
        is_too_long = counted is not None and len(line) > counted
        if doubted and (is_too_long or waited < ROW_LAG):
            line = [each for each in line if not may_have_gone(each, evidence)]
            if not (is_too_long or live):
                why = f"the API to show whether {doubted[0].label} is still connected"
                return line, Role(waiting_for=why)
        return line, role_of(evidence, line)

    def _unchanged_for(self, evidence: Evidence, what: str, value: object) -> float:
        key = evidence.queue.vhost, evidence.queue.name, what
        if key not in self._seen or self._seen[key][0] != value:
            self._seen[key] = value, evidence.looked
        return evidence.looked - self._seen[key][1]

    def _status(self, evidence: Evidence, line: list[Candidate], role: Role) -> Status:
        queue, statistics = evidence.queue, evidence.statistics
        is_plain = role.state == "not-sac"
        waiting = [] if is_plain else [each for each in line if each is not role.active]
        others = 0 if is_plain else unlisted(evidence, line)
        successor = surely_first(waiting) if role.active and not others else None
        ready, unacked = _backlog(evidence, role)
        status = Status(
            name=queue.name,
            vhost=queue.vhost,
            type=queue.type,
            state=role.state,
            ready=ready,
            unacked=unacked,
            active=role.active.consumer if role.active else None,
            standbys=[each.consumer for each in waiting],
            next=successor.consumer.name if successor else None,
            unlisted=others if is_plain or evidence.counts_standbys else None,
            evidence=[role.source] if role.source else [],
            waiting_for=role.waiting_for if role.state == "unconfirmed" else None,
            not_asked=evidence.not_asked,
            unknown=list(_unknown(evidence, role)),
            parked=evidence.parked,
            group=queue.group,
            publish_rate=statistics.publish_rate,
            ack_rate=statistics.ack_rate,
        )
        return structs.replace(status, findings=diagnose(evidence, role, status, self._limits))


def _backlog(evidence: Evidence, role: Role) -> tuple[int | None, int | None]:
    statistics, seat = evidence.statistics, role.active and role.active.seat
    if statistics.is_down or evidence.leader_is_silent:
        return None, seat.held if seat else None
    ready = evidence.live.ready if evidence.live else statistics.ready
    unacked = statistics.unacked
    if statistics.counts_are_live:
        return ready, unacked
    # Once the statistics have caught up with an idle worker, they also count what a cancelled
    # consumer still holds.
    if seat and (seat.held or (seat.delivered_ago or 0) < TAG_LAG or not unacked):
        return ready, seat.held
    return ready, None if role.state == "no-consumers" and unacked else unacked


def _unknown(evidence: Evidence, role: Role) -> Iterator[str]:
    active = role.active and role.active.consumer
    if evidence.no_amqp:
        yield f"live counts: {evidence.no_amqp.cause}"
    if evidence.no_api:
        yield f"policies, alarms and other libraries' consumers: {evidence.no_api.cause}"
        return
    yield from evidence.unread
    if not evidence.queue.policy_is_known and not evidence.unread:
        yield "its policy: sacctl cannot tell which one matches"
    if evidence.statistics.rows is None and not evidence.statistics.is_down:
        yield "other libraries' consumers: the broker's statistics are off"
    elif active and not active.answers and evidence.broker.keeps_rates is False:
        yield "whether the active consumer is stuck: the broker keeps no rates"
