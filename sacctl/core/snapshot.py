"""What was seen of a queue, and the status that is made of it."""

from dataclasses import dataclass, field
from typing import Literal

import msgspec

from sacctl.core.behaviour import Behaviour
from sacctl.core.control import Answer, InHand
from sacctl.core.identity import Identity
from sacctl.core.queues import Queue, Version

State = Literal["active", "no-consumers", "no-active", "unconfirmed", "not-sac"]
Severity = Literal["note", "warning", "critical"]
SEVERITIES: tuple[Severity, ...] = ("note", "warning", "critical")


@dataclass(frozen=True)
class Row:
    """A consumer as the management API lists it."""

    tag: str
    flagged: bool = False
    prefetch: int | None = None
    priority: int = 0
    auto_ack: bool = False
    peer_host: str | None = None
    peer: str | None = None
    connection: str | None = None


Samples = list[tuple[float, int]]
"""Times in seconds and values, oldest first."""


@dataclass(frozen=True)
class Statistics:
    """The management API's lagging view of a queue. None is "not known"."""

    queue: Queue
    rows: list[Row] | None = None
    active_tag: str | None = None
    consumers: int | None = None
    ready: int | None = None
    unacked: int | None = None
    returned: int | None = None
    """The length of a quorum queue's list of returned messages."""
    publish_rate: float | None = None
    ack_rate: float | None = None
    redeliver_rate: float | None = None
    growth_rate: float | None = None
    has_majority: bool = True
    shows_policy: bool = True
    """Not in a queue's first seconds, nor on some versions with statistics off."""
    ready_samples: Samples = field(default_factory=list)
    unacked_samples: Samples = field(default_factory=list)
    ack_samples: Samples = field(default_factory=list)


@dataclass(frozen=True)
class Counts:
    """A passive declare's live answer. On a quorum queue it counts only the active consumer."""

    ready: int
    consumers: int


@dataclass(frozen=True)
class Sighting:
    """All the evidence about one queue at one moment."""

    statistics: Statistics
    version: Version
    live: Counts | None = None
    roll: list[Identity] = field(default_factory=list)
    """The workers that listen for questions about this queue."""
    answers: list[Answer] | None = None
    """None if they could not be asked."""
    alarms: list[str] = field(default_factory=list)
    watched: float = 0.0
    """For how long the question has been open."""

    @property
    def queue(self) -> Queue:
        return self.statistics.queue

    @property
    def can_preempt(self) -> bool:
        return Behaviour(self.queue, self.version).has_priorities


class Consumer(msgspec.Struct):
    name: str
    tag: str
    host: str | None
    pid: int | None
    peer: str | None
    prefetch: int | None
    priority: int = 0
    auto_ack: bool = False
    connection: str | None = None
    worker_id: str | None = None
    """Set for a sacctl worker."""
    answers: bool | None = None
    """None unless it is a sacctl worker and was asked."""
    in_hand: InHand | None = None


class Finding(msgspec.Struct):
    code: str
    severity: Severity
    message: str
    fix: str


class Status(msgspec.Struct):
    name: str
    vhost: str
    type: str | None
    state: State
    ready: int | None = None
    unacked: int | None = None
    active: Consumer | None = None
    standbys: list[Consumer] = []
    """Every known consumer that is not shown to be active."""
    findings: list[Finding] = []
    next: str | None = None
    unlisted: int = 0
    """Consumers that the broker counts, but that no source names yet."""
    evidence: list[str] = []
    waiting_for: str | None = None
    not_asked: str | None = None
    """Why the queue's workers could not be asked."""
    group: str | None = None
    publish_rate: float | None = None
    ack_rate: float | None = None

    @property
    def consumers(self) -> list[Consumer]:
        return [self.active, *self.standbys] if self.active else self.standbys

    @property
    def live_standbys(self) -> int:
        return sum(standby.answers is not False for standby in self.standbys) + self.unlisted

    @property
    def gravity(self) -> int:
        """0 with nothing worse than a note, 1 with a warning, 2 with a critical finding."""
        return max((SEVERITIES.index(finding.severity) for finding in self.findings), default=0)


class Share(msgspec.Struct):
    """What one consumer holds of a group."""

    name: str
    host: str | None
    partitions: list[str]
    ready: int | None


class Group(msgspec.Struct):
    name: str
    vhost: str
    partitions: int
    ready: int | None
    skew: float | None
    """The largest partition's backlog over the mean."""
    workers: list[Share]


def groups_of(statuses: list[Status]) -> list[Group]:
    members: dict[tuple[str, str], list[Status]] = {}
    for status in statuses:
        if status.group is not None:
            members.setdefault((status.group, status.vhost), []).append(status)
    return [_group(name, vhost, parts) for (name, vhost), parts in members.items()]


def _group(name: str, vhost: str, partitions: list[Status]) -> Group:
    def backlog(statuses: list[Status]) -> int | None:
        counts = [status.ready for status in statuses if status.ready is not None]
        return sum(counts) if len(counts) == len(statuses) else None

    held: dict[str, tuple[Consumer, list[Status]]] = {}
    for status in partitions:
        for consumer in status.consumers:
            _, queues = held.setdefault(consumer.worker_id or consumer.tag, (consumer, []))
            if consumer is status.active:
                queues.append(status)
    shares = [
        Share(consumer.name, consumer.host, [status.name for status in queues], backlog(queues))
        for consumer, queues in held.values()
    ]
    ready = backlog(partitions)
    largest = max(status.ready or 0 for status in partitions)
    skew = round(largest * len(partitions) / ready, 2) if ready else None
    return Group(name, vhost, len(partitions), ready, skew, sorted(shares, key=lambda s: s.name))


def worst_first(statuses: list[Status]) -> list[Status]:
    return sorted(statuses, key=lambda s: (-s.gravity, s.state != "unconfirmed", s.vhost, s.name))


def document_of(statuses: list[Status]) -> dict[str, object]:
    """The shape of `status --json`."""
    groups = groups_of(statuses)
    return {"queues": statuses} | ({"groups": groups} if groups else {})
