"""All that was learnt about one queue in one look."""

from collections.abc import Mapping

from msgspec import Struct

from sacctl.base.errors import BrokerError, CannotTell, SilentLeader, Unknown
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.dead_letters import DeadLetters
from sacctl.rabbit.markers import Pause
from sacctl.rabbit.migration import Migrations
from sacctl.rabbit.protocol import Answer, Identity, Report
from sacctl.rabbit.queues import Queue, Version
from sacctl.rabbit.statistics import (
    SAMPLE_INTERVAL,
    ChannelLoad,
    Connection,
    Counts,
    Series,
    Statistics,
)

_EXPLAINED_FOR = 20.0
"""How long after a planned change its last trace can reach the statistics."""
NOT_COUNTED = Unknown(CannotTell("the queue could not be counted"))


class BrokerFacts(Struct, frozen=True):
    """What is known of the broker as a whole. None is "not known"."""

    version: Version
    alarms: list[str] | None = None
    keeps_rates: bool | None = None
    uses_khepri: bool | None = None


class HeldQueueFacts(Struct, frozen=True):
    """What the broker shows of a queue's `QUEUE.held`. None is "not known"."""

    exists: bool | None = None
    is_marked: bool | None = None
    statistics: Statistics | None = None
    counts: Counts | Unknown = NOT_COUNTED


NO_HELD_QUEUE = HeldQueueFacts(exists=False)
_NO_MIGRATIONS, _NO_DEAD_LETTERS = Migrations(), DeadLetters()


class Evidence(Struct, frozen=True):
    statistics: Statistics
    broker: BrokerFacts
    counts: Counts | Unknown = NOT_COUNTED
    askable: list[Identity] = []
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
    connections: Mapping[str, Connection] = {}
    closings: Series | None = None
    """The broker's count of closed connections, read only where consumers may keep dying."""
    channels: Mapping[str, ChannelLoad] = {}
    """By name, the channels of those consumers whose rows leave a question open."""
    own_acts: tuple[float, ...] = ()
    """How long ago commands took messages or moved the role. Read only to explain a finding."""
    dead_letters: DeadLetters = _NO_DEAD_LETTERS
    pause: Pause | Unknown | None = None
    """What the marker of a pause says, even if its time is up."""
    needs_proof: bool = False
    """Whether a step that takes or destroys messages depends on the answer."""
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
        is_store = self.queue.is_for_parked or self.queue.holds_for or self.is_for_dead_letters
        return not (self.is_known_closed or is_retired or is_store)

    @property
    def is_for_dead_letters(self) -> bool:
        """A SAC queue that has consumers is judged like any other, whatever feeds it."""
        is_served = self.statistics.rows or (self.live and self.live.consumers)
        return bool(self.dead_letters.sources) and not (self.queue.is_sac and is_served)

    @property
    def broker_time(self) -> float:
        """The time of the broker's last sample, so that our own clock need not agree with it."""
        samples = self.statistics.trends.lengths.samples
        return samples[-1][0] if samples else 0.0

    def was_planned(self, age: float) -> bool:
        """Whether a command, or a worker that was told to stop, explains a sign of this age."""
        planned = [*self.own_acts, *(age for each in self.reports for age in each.departures)]
        return any(-_EXPLAINED_FOR <= age - each <= 2 * SAMPLE_INTERVAL for each in planned)

    @property
    def unplanned_redeliveries(self) -> list[tuple[float, int]]:
        """The time and the number of each report's redeliveries."""
        changes, now = self.statistics.trends.redeliveries.changes, self.broker_time
        return [(at, n) for at, n in changes if n > 0 and not self.was_planned(now - at)]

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
