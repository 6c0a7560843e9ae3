"""Whether a queue's consumers keep dying and coming back, which a deploy does only once.

RabbitMQ keeps no history of a queue's consumers. But it does count, for ten minutes, when the queue
redelivered and when any connection closed, and it knows since when each consumer is connected.
"""

from itertools import pairwise

from msgspec import Struct

from sacctl.base.durations import format_duration
from sacctl.rabbit.protocol import OUR_TAGS
from sacctl.rabbit.statistics import LONGEST_HISTORY, SAMPLE_INTERVAL
from sacctl.status.logic.evidence import Evidence
from sacctl.status.logic.line import Candidate
from sacctl.status.logic.progress import LONGEST_PAUSE
from sacctl.status.logic.status import Consumer

_FEWEST_DEATHS = 5
_FEWEST_INFERRED = 8
"""Deaths inferred from statistics need more, as we do not know how many consumers were deployed."""
_JUST_CONNECTED = 45.0
_WATCH_FOR = 12.0
"""How long a single look goes on when only watching can tell a crash from a deploy."""
_LEAST_CALM = 30.0


class Churn(Struct, frozen=True):
    """Why messages keep coming back, if they do."""

    flapping: str | None
    requeues: list[float]


class Turnover:
    """Follows one queue's consumers as they come and go over successive looks."""

    def __init__(self) -> None:
        self._joined: dict[str, float | None] | None = None
        """When each consumer came, if that is known."""
        self._went: list[tuple[float, bool]] = []
        """When each short-lived consumer went, and whether all had only just been replaced."""
        self._were_all_new = False
        self._sizes: dict[int, float] = {}
        """For each number of consumers, when the queue last had that many."""

    def note(self, evidence: Evidence, line: list[Candidate]) -> None:
        if evidence.statistics.rows is None:
            return
        now, before, joined = evidence.looked, self._joined, dict[str, float | None]()
        for each in _regulars(line):
            if identity := each.consumer.identity:
                age = _age(each, evidence)
                seen_coming = None if before is None else before.get(identity, now)
                joined[identity] = seen_coming if age is None else now - age
        self._went = [each for each in self._went if now - each[0] < LONGEST_HISTORY]
        self._went += [
            (now, self._were_all_new)
            for identity, since in (before or {}).items()
            if identity not in joined and since is not None and now - since < LONGEST_HISTORY
        ]
        self._sizes = {size: at for size, at in self._sizes.items() if now - at < LONGEST_HISTORY}
        self._sizes[len(joined)] = now
        self._joined = joined
        if joined:
            closings = len(evidence.closings.changes) if evidence.closings else 0
            closes_often = closings >= _beyond_deploys(len(line))
            self._were_all_new = closes_often and _were_just_replaced(evidence, line)

    def sign(self, evidence: Evidence, line: list[Candidate]) -> str | None:
        """Describe the evidence that consumers keep dying, or return None if there is none."""
        deaths = [
            each for each in self._went if not evidence.was_planned(evidence.looked - each[0])
        ]
        went, enough = [at for at, _ in deaths], _beyond_deploys(max(self._sizes, default=0))
        is_often = len(went) >= enough or sum(x for _, x in deaths) >= 2
        if is_often and _goes_on(went, evidence.looked):
            span = format_duration(max(1, evidence.looked - went[0]))
            return f"{len(went)} have gone in the last {span}, each soon after it had connected"
        takeovers = _takeovers(evidence, line)
        if evidence.closings is None or not takeovers:
            return None
        closings = [at for at, _ in evidence.closings.changes]
        both = [at for at in takeovers if any(abs(at - c) <= SAMPLE_INTERVAL for c in closings)]
        if len(both) < max(enough, _FEWEST_INFERRED):
            return None
        span = format_duration(evidence.broker_time - both[0])
        return (
            f"{len(both)} times in the last {span}, a connection closed and messages were "
            "redelivered, and none of the present consumers is that old"
        )

    def is_worth_watching(self, evidence: Evidence) -> bool:
        """Only watching shows a consumer that dies with nothing unacked, as it leaves no trace."""
        return self._were_all_new and evidence.looked < _WATCH_FOR


def needs_closings(evidence: Evidence, line: list[Candidate]) -> bool:
    """Whether it is worth asking the broker when its connections closed."""
    return _were_just_replaced(evidence, line) or bool(_takeovers(evidence, line))


def may_soon_go(evidence: Evidence, consumer: Consumer) -> bool:
    """Whether it may be in a crash loop: the queue has redelivered, and it is not known to last."""
    age = _age(Candidate(consumer), evidence)
    has_redelivered = bool(_redeliveries(evidence))
    return consumer.connection is None or (has_redelivered and (age or 0) < _JUST_CONNECTED)


def is_hidden(evidence: Evidence, line: list[Candidate]) -> bool:
    """Whether the queue keeps redelivering, and its consumers' ages cannot be read."""
    ages = (_age(each, evidence) for each in _regulars(line) if each.has_connection)
    return len(_redeliveries(evidence)) >= _FEWEST_INFERRED and None in ages


def _were_just_replaced(evidence: Evidence, line: list[Candidate]) -> bool:
    """Whether all consumers are new, while the queue is not."""
    oldest, reports = _oldest(evidence, line), evidence.statistics.trends.revisions.changes
    if oldest is None or oldest > _JUST_CONNECTED or not reports:
        return False
    return evidence.broker_time - reports[0][0] > oldest + _LEAST_CALM


def _takeovers(evidence: Evidence, line: list[Candidate]) -> list[float]:
    """When the queue redelivered, if a failover can have been the cause each time."""
    times = _redeliveries(evidence)
    is_possible = len(times) >= _FEWEST_INFERRED and _oldest(evidence, line) is not None
    return times if is_possible and not requeues(evidence, line) else []


def requeues(evidence: Evidence, line: list[Candidate]) -> list[float]:
    """When the queue redelivered, if it still does so more often than failovers can explain.

    A consumer that is still here can only have seen those ahead of it go.
    """
    times = _redeliveries(evidence)
    if (oldest := _oldest(evidence, line)) is None:
        return times if len(times) >= _FEWEST_INFERRED else []
    since = [at for at in times if at > evidence.broker_time - oldest + SAMPLE_INTERVAL]
    return since if len(since) > len(line) + 1 else []


def _redeliveries(evidence: Evidence) -> list[float]:
    """When the queue redelivered, unless that has stopped."""
    times = [at for at, _ in evidence.unplanned_redeliveries]
    return times if times and _goes_on(times, evidence.broker_time) else []


def _beyond_deploys(consumers: int) -> int:
    """More failovers than a rolling deploy and its rollback cause."""
    return max(_FEWEST_DEATHS, 2 * consumers + 1)


def _goes_on(times: list[float], now: float) -> bool:
    """Whether the next of these events is not yet overdue, allowing for pauses that double."""
    longest = max((later - earlier for earlier, later in pairwise(times[-4:])), default=0)
    return now - times[-1] <= min(max(_LEAST_CALM, 2.5 * longest), LONGEST_PAUSE)


def _regulars(line: list[Candidate]) -> list[Candidate]:
    return [each for each in line if each.consumer.tag not in OUR_TAGS]


def _oldest(evidence: Evidence, line: list[Candidate]) -> float | None:
    """For how long the oldest consumer has been connected. A row with no connection is new."""
    if any(each.consumer.has_no_channel for each in line):
        return None
    ages = [_age(each, evidence) for each in _regulars(line) if each.has_connection]
    return None if None in ages else max(filter(None, ages), default=0.0 if ages else None)


def _age(candidate: Candidate, evidence: Evidence) -> float | None:
    if candidate.answer:
        return candidate.answer.report.connected_ago
    connection = evidence.connections.get(candidate.consumer.connection or "")
    if connection is None or connection.since is None or not evidence.broker_time:
        return None
    return max(0.0, evidence.broker_time - connection.since)
