"""The exporter's history of each queue: failovers, who is active since when, and change events."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from sacctl.rabbit.findings import Severity
from sacctl.status.logic.observation import Observation
from sacctl.status.logic.status import UNSERVED, Consumer, QueueState, Status

LONGEST_DOUBT = 30.0
"""If no consumer was confirmed for longer than this, the time of the next takeover is unknown."""
GONE_KEPT = 600.0
"""A queue that reappears within this time keeps its count of failovers."""
_CONSUMER_FIELDS = "name", "identity", "host", "peer", "connection_name"

QueueKey = tuple[str, str, str | None]
Change = tuple[str, dict[str, object]]
_Subscription = tuple[str | None, str]


@dataclass(slots=True)
class Story:
    """What successive looks have shown of one queue, or of one group of a stream."""

    failovers: int = 0
    since: float | None = None
    """When the active consumer took over, if that was seen."""
    first_seen: float | None = None
    """When that consumer was first seen active. Both times are None while nobody is identified."""
    gone_at: float | None = None


@dataclass(frozen=True, slots=True)
class _Tenure:
    subscription: _Subscription
    label: str
    first_seen: float
    saw_start: bool


@dataclass(slots=True)
class _Queue:
    story: Story = field(default_factory=Story)
    tenure: _Tenure | None = None
    """The tenure of the last active consumer that could be identified."""
    is_interrupted: bool = False
    """Whether the role has since been vacant, or with a consumer that cannot be identified."""
    sure_at: float | None = None
    """When we last knew that this consumer was active, or that none was. None after a gap."""
    may_count: bool = False
    """Whether a change of consumer counts as a failover. It does not after a gap in the looks."""
    line: frozenset[_Subscription] = frozenset()
    revision: int | None = None
    has_reported: bool = False
    is_in_doubt: bool = False
    state: QueueState | None = None
    announced: _Subscription | None = None
    findings: dict[str, Severity] = field(default_factory=dict)

    def lose_sight(self) -> None:
        self.sure_at, self.may_count = None, False

    def follow(self, seen: Observation, now: float, was_cut_off: bool) -> Iterator[Change]:
        status, evidence, previous = seen.status, seen.evidence, self.tenure
        is_hidden = status.state == "unconfirmed" and (
            evidence.no_api is not None or evidence.statistics.is_down
        )
        if self._has_begun_again(seen, was_cut_off) or is_hidden:
            self.lose_sight()
        can_lose_role = evidence.behaviour.has_priorities or status.type == "stream"
        is_failover = self._follow_role(status, now, can_lose_role)
        self.story.failovers += is_failover
        if status.state != self.state:
            yield "state", {"previous": self.state}
        active = status.active
        if active and _subscription(active) != self.announced:
            details = {name: getattr(active, name) for name in _CONSUMER_FIELDS}
            details["previous"] = previous and previous.label
            yield "active", details | {"failover": is_failover, "since": self.story.since}
        self.state, self.announced = status.state, _subscription(active) if active else None
        yield from self._follow_findings(status)

    def _has_begun_again(self, seen: Observation, was_cut_off: bool) -> bool:
        """Whether the queue may have been made again, or its broker restarted, between two looks.

        Its statistics then start again, as they do under a new leader, and no subscription is left.
        """
        statistics, line_before = seen.evidence.statistics, self.line
        revision = statistics.trends.revisions.last
        has_reported = statistics.policy_names is not None
        went_back = revision is not None and revision < (self.revision or 0)
        is_fresh = went_back or (self.has_reported and not has_reported)
        self.revision, self.has_reported = revision or self.revision, has_reported
        self.line = frozenset(_subscription(c) for c in seen.status.consumers if c.identity)
        return (is_fresh or was_cut_off) and not self.line & line_before

    def _follow_role(self, status: Status, now: float, can_lose_role: bool) -> bool:
        """Note who is active, and return whether that is a failover."""
        active, before, story = status.active, self.tenure, self.story
        story.since = story.first_seen = None
        if status.state in UNSERVED:
            self.sure_at, self.is_interrupted = now, True
        if active is None or active.identity is None:
            self.is_interrupted |= active is not None and active.has_no_channel
            return False
        was_watched = self.sure_at is not None and now - self.sure_at <= LONGEST_DOUBT
        is_same = before is not None and before.subscription == _subscription(active)
        tenure = before
        # Without pre-emption a subscription stays active until it ends, even across a gap.
        if not (tenure and is_same) or self.is_interrupted or (can_lose_role and not was_watched):
            tenure = _Tenure(_subscription(active), active.label, now, was_watched)
        is_failover = before is not None and before.subscription[0] != active.identity
        is_failover &= self.may_count
        self.tenure, self.sure_at, self.may_count, self.is_interrupted = tenure, now, True, False
        story.first_seen = tenure.first_seen
        story.since = tenure.first_seen if tenure.saw_start else None
        return is_failover

    def _follow_findings(self, status: Status) -> Iterator[Change]:
        worst = {finding.code: finding for finding in reversed(status.findings)}
        if (status.doubt is not None) != self.is_in_doubt:
            self.is_in_doubt = not self.is_in_doubt
            yield "doubt", {"message": status.doubt}
        for code in sorted(self.findings.keys() - worst.keys()):
            yield "cleared", {"code": code}
        for code, finding in worst.items():
            if self.findings.get(code) != finding.severity:
                details = {"code": code, "severity": finding.severity, "message": finding.message}
                yield "finding", dict(details)
        self.findings = {code: finding.severity for code, finding in worst.items()}


class Chronicle:
    def __init__(self) -> None:
        self._queues = defaultdict[QueueKey, _Queue](_Queue)

    @property
    def stories(self) -> dict[QueueKey, Story]:
        return {key: q.story for key, q in self._queues.items() if q.story.gone_at is None}

    def lose_sight(self) -> None:
        """Note a gap in the looks. No failover is counted across it, and all is announced again."""
        for queue in self._queues.values():
            queue.lose_sight()
            queue.state = queue.announced = queue.story.since = queue.story.first_seen = None

    def record(
        self, look: list[Observation], now: float, was_cut_off: bool = False
    ) -> list[Change]:
        """Return what has changed. `was_cut_off`: our connection broke since the last look."""
        events = []
        for seen in look:
            status = seen.status
            queue = self._queues[status.key]
            queue.story.gone_at = None
            for event, details in queue.follow(seen, now, was_cut_off):
                role = {"state": status.state, "consumer": status.active and status.active.label}
                events.append((event, _about(status.key) | role | details))
        for key in sorted(self._queues.keys() - {seen.status.key for seen in look}, key=str):
            story = self._queues[key].story
            if story.gone_at is None:
                self._queues[key] = _Queue(Story(story.failovers, gone_at=now))
                events.append(("gone", _about(key)))
            elif now - story.gone_at > GONE_KEPT:
                del self._queues[key]
        return events


def _subscription(consumer: Consumer) -> _Subscription:
    """A worker keeps its identity when it subscribes again, but not its tag."""
    return consumer.identity, consumer.tag


def _about(key: QueueKey) -> dict[str, object]:
    vhost, queue, group = key
    return {"queue": queue, "vhost": vhost, **({} if group is None else {"consumer_group": group})}
