"""A queue's counts, consumers and trends, as the broker reports them. None means "not known"."""

from functools import cached_property
from itertools import pairwise
from typing import Literal

from msgspec import Struct

from sacctl.rabbit.queues import Queue

TAG_LAG = 10.5
"""The API shows a quorum queue's counts and its active consumer after at most this long."""
ROW_LAG = 5.5
"""A new consumer is listed after at most this long, whatever `collect_statistics_interval` is."""
SAMPLE_INTERVAL = 5
TWO_REPORTS = 12.0
"""How long a change takes to show: the queue reports it, and then the API collects that report."""
LONGEST_HISTORY = 600
"""The API keeps its 5 s samples for this long."""

Channelless = Literal["amqp-1.0", "local-shovel"]
"""The kinds of consumer whose rows never name a connection."""


class Connection(Struct, frozen=True):
    name: str | None = None
    """The name that the application has given the connection."""
    since: float | None = None
    """When the connection was opened, by the broker's clock."""
    user: str | None = None


class ChannelLoad(Struct, frozen=True):
    """What a channel last reported of itself, for all its queues together."""

    consumers: int
    unacked: int
    is_quiet: bool = False
    """Whether it has had deliveries, and none in the last few reports."""


class Position(Struct, frozen=True):
    """How far a stream has been sent to a consumer."""

    offset: int
    lag: int


class Row(Struct, frozen=True):
    """A consumer as the management API lists it."""

    tag: str
    flagged: bool = False
    prefetch: int | None = None
    priority: int = 0
    auto_ack: bool = False
    peer_host: str | None = None
    peer: str | None = None
    connection: str | None = None
    channel: str | None = None
    """RabbitMQ counts deliveries and acks only for a consumer that has a channel."""
    kind: Channelless | None = None
    consumer_group: str | None = None
    is_of_super_stream: bool = False
    position: Position | None = None


class Series(Struct, frozen=True, dict=True):
    """Samples of one figure, oldest first.

    Samples repeat the queue's last report until the next one. That can take minutes, depending on
    `collect_statistics_interval`, which the API does not show. So only a change proves a report.
    """

    samples: list[tuple[float, int]] = []

    @cached_property
    def changes(self) -> list[tuple[float, int]]:
        """The time and the size of each change."""
        return [(at, new - old) for (_, old), (at, new) in pairwise(self.samples) if new != old]

    @property
    def last(self) -> int | None:
        return self.samples[-1][1] if self.samples else None

    @property
    def is_still_changing(self) -> bool:
        """Whether the next change, at the pace of the last two, is not yet overdue."""
        times = [at for at, _ in self.changes[-2:]]
        return len(times) == 2 and self.samples[-1][0] <= 2 * times[1] - times[0] + SAMPLE_INTERVAL

    @property
    def rate(self) -> float | None:
        changes = self.changes
        if not self.samples or len(changes) == 1:
            return None
        if not self.is_still_changing:
            return 0.0
        (before, _), (at, step) = changes[-2:]
        return round(step / (at - before), 2) if step > 0 else None


class Trends(Struct, frozen=True):
    lengths: Series = Series()
    ready: Series = Series()
    unacked: Series = Series()
    publishes: Series = Series()
    acks: Series = Series()
    deliveries: Series = Series()
    redeliveries: Series = Series()
    revisions: Series = Series()


class Statistics(Struct, frozen=True):
    """The management API's view, of unknown age."""

    queue: Queue
    rows: list[Row] | None = None
    active_tag: str | None = None
    consumers: int | None = None
    ready: int | None = None
    unacked: int | None = None
    size: int | None = None
    """The size of all the queue's messages, in bytes."""
    head_timestamp: int | None = None
    """The `timestamp` property of a classic queue's oldest message."""
    withheld: int | None = None
    """Messages neither ready nor unacked: delayed after a return, or awaiting dead-lettering."""
    counts_are_live: bool = False
    revision: int | None = None
    """A number that grows whenever the queue reports its counts.

    It is None when `trends` were requested, as it could then belong to the previous report.
    """
    is_idle: bool = False
    """A classic queue reports once more as it falls idle."""
    returned: int | None = None
    """The length of a quorum queue's list of returned messages."""
    published: int | None = None
    finished: int | None = None
    """How many messages were acked, or delivered with automatic acks."""
    publish_rate: float | None = None
    ack_rate: float | None = None
    growth_rate: float | None = None
    trends: Trends = Trends()
    has_majority: bool = True
    leader_is_down: bool = False
    down_nodes: tuple[str, ...] = ()
    policy_names: tuple[str | None, str | None] | None = None
    """The names of the policy and the operator policy. None in a queue's first seconds."""

    @property
    def has_consumer_without_counters(self) -> bool:
        """Whether an AMQP 1.0 or MQTT consumer is there. A classic queue may list a dead one."""
        rows = self.rows or []
        with_channel = sum(row.channel is not None for row in rows)
        there = len(rows) if self.consumers is None else min(len(rows), self.consumers)
        return with_channel < there

    @property
    def listed(self) -> int:
        """The ready and unacked messages, as far as they are reported."""
        return (self.ready or 0) + (self.unacked or 0)

    def size_at(self, count: int | None) -> int | None:
        """Estimate the size in bytes, for a count of messages that may be newer than ours."""
        if count == 0:
            return 0
        if self.size is None or count is None or not self.listed:
            return None
        return self.size * max(count, self.listed) // self.listed

    @property
    def is_down(self) -> bool:
        return not self.has_majority or (self.queue.type != "quorum" and bool(self.down_nodes))


class Counts(Struct, frozen=True):
    """A passive declare's live answer. On a quorum queue it counts only the active consumer."""

    ready: int
    consumers: int

    @property
    def is_blank(self) -> bool:
        return not self.ready and not self.consumers


class Reports:
    """Tells when a queue's figures are newer than the first call of `note`.

    The API does not say how old its figures are, but each report has a higher revision.
    """

    def __init__(self) -> None:
        self._revision: int | None = None
        self._rises = 0

    def note(self, revision: int | None) -> None:
        if revision is None:
            return
        if self._revision is not None and revision != self._revision:
            # A lower revision means that the API has dropped a former leader's figures.
            self._rises = self._rises + 1 if revision > self._revision else 0
        self._revision = revision

    @property
    def has_fresh_counts(self) -> bool:
        """The first rise can be an earlier report that the API had not collected yet."""
        return self._rises >= 2

    @property
    def has_all_figures(self) -> bool:
        """The API collects the size and the counters separately, so they can be one report late."""
        return self._rises >= 3
