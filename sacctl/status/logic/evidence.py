"""All that was learnt about one queue in one look."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sacctl.base.errors import BrokerError, CannotTell, SilentLeader, Unknown
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.migration import Migrations
from sacctl.rabbit.protocol import Answer, Identity, Report
from sacctl.rabbit.queues import Queue, Version
from sacctl.rabbit.statistics import Connection, Counts, Series, Statistics

NOT_COUNTED = Unknown(CannotTell("the queue could not be counted"))


@dataclass(frozen=True)
class BrokerFacts:
    """What is known of the broker as a whole. None is "not known"."""

    version: Version
    alarms: list[str] | None = None
    keeps_rates: bool | None = None
    uses_khepri: bool | None = None


@dataclass(frozen=True)
class HeldQueueFacts:
    """What the broker shows of a queue's `QUEUE.held`. None is "not known"."""

    exists: bool | None = None
    is_marked: bool | None = None
    statistics: Statistics | None = None
    counts: Counts | Unknown = NOT_COUNTED


NO_HELD_QUEUE = HeldQueueFacts(exists=False)
_NO_MIGRATIONS = Migrations()


@dataclass(frozen=True)
class Evidence:
    statistics: Statistics
    broker: BrokerFacts
    counts: Counts | Unknown = NOT_COUNTED
    askable: list[Identity] = field(default_factory=list)
    """The workers that the API shows can be asked about this queue."""
    answers: list[Answer] | None = None
    """The workers' answers, or None if the workers could not be asked."""
    not_asked: str | None = None
    no_amqp: BrokerError | None = None
    no_api: BrokerError | None = None
    """Why the API failed. `statistics` then has only what AMQP shows of the settings."""
    kind_is_known: bool = True
    """False if no source could show whether this is a SAC queue."""
    bound: list[str] | None = None
    """The queues that the group's exchange hashes over, if this queue is a partition."""
    migrations: Migrations | Unknown = _NO_MIGRATIONS
    parked: int | None = None
    held_queue: HeldQueueFacts = NO_HELD_QUEUE
    connections: Mapping[str, Connection] = field(default_factory=dict)
    closings: Series | None = None
    """The broker's count of closed connections, read only where consumers may keep dying."""
    consumer_group: str | None = None
    """Set where the evidence is of one group of a stream."""
    is_named: bool = True
    """Whether the user asked for this queue by name."""
    unread: tuple[str, ...] = ()
    """What else the API did not give, and why."""
    looked: float = 0.0
    """Seconds from the start of the survey to the start of this look."""
    watched: float = 0.0
    """Seconds from the start of the survey to when the workers were asked."""
    time: float | None = None
    """When this look was taken, by the wall clock."""

    @property
    def key(self) -> tuple[str, str, str | None]:
        return self.queue.vhost, self.queue.name, self.consumer_group

    @property
    def queue(self) -> Queue:
        return self.statistics.queue

    @property
    def reports(self) -> list[Report]:
        return [answer.report for answer in self.answers or []]

    @property
    def behaviour(self) -> Behaviour:
        return Behaviour(self.queue, self.broker.version)

    @property
    def known_migrations(self) -> Migrations:
        """Treats unreadable records as none. Use it only for reports, never to decide an action."""
        return _NO_MIGRATIONS if isinstance(self.migrations, Unknown) else self.migrations

    @property
    def is_known_closed(self) -> bool:
        """Whether this is the new queue of an unfinished migration, whose workers have to wait."""
        unfinished = self.known_migrations.unfinished
        return unfinished is not None and unfinished.new in self.queue.topics

    @property
    def needs_consumer(self) -> bool:
        is_retired = (
            self.known_migrations.successor is not None
            and self.live is not None
            and not self.live.ready
        )
        return not (
            self.is_known_closed or is_retired or self.queue.is_for_parked or self.queue.holds_for
        )

    @property
    def leader_is_silent(self) -> bool:
        counts = self.counts
        if not self.behaviour.may_be_quorum:
            return False
        if isinstance(counts, Unknown):
            return isinstance(counts.error, SilentLeader)
        # With no leader, zero counts come at once. Only the API can tell that from an empty queue.
        return counts.is_blank and (self.no_api is not None or self.statistics.leader_is_down)

    @property
    def live(self) -> Counts | None:
        """The live counts, unless they are only the zeros that stand in for a silent leader."""
        if self.leader_is_silent:
            return None
        if isinstance(self.counts, Unknown):  # A classic queue's zeros are real, even if late.
            return Counts(0, 0) if isinstance(self.counts.error, SilentLeader) else None
        return self.counts

    @property
    def counts_standbys(self) -> bool:
        """Whether we would see a standby that is not a sacctl worker."""
        is_counted = self.queue.type == "classic" and self.live is not None
        return is_counted or self.statistics.rows is not None
