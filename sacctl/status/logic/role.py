"""Decides who is active on a queue or in a stream's group, from late and conflicting evidence."""

from msgspec import Struct
from msgspec.structs import replace

from sacctl.rabbit.markers import Pause
from sacctl.rabbit.protocol import PAUSE_TAG
from sacctl.rabbit.statistics import ROW_LAG, TAG_LAG
from sacctl.status.logic.evidence import Evidence
from sacctl.status.logic.line import Candidate, surely_first
from sacctl.status.logic.progress import standstill
from sacctl.status.logic.status import QueueState

_AN_ACTIVE_ONE = "the API to show an active consumer"
_JUST_NOW = 0.04
_NEW_CONSUMER = "the API to list any new consumer"
_GROUP_KEPT = 3600.0
"""RabbitMQ forgets a group with its last consumer. A long watch reports it for this long."""


class Role(Struct, frozen=True):
    """Who is active, and how long to keep looking before that answer can be trusted."""

    state: QueueState = "unconfirmed"
    source: str | None = None
    active: Candidate | None = None
    waiting_for: str | None = None
    watch_for: float = 0.0
    """How long to go on after the first look, so that the API lists a consumer that just joined."""
    stable_for: float = 0.0
    """How long this answer has to stay the same, so that a wrong one has time to change."""
    is_final: bool = False
    """Whether it is pointless to look again for a confirmation."""
    preempted_by: Candidate | None = None
    holder: Candidate | None = None
    """During a pre-emption, the consumer whose acks are awaited."""
    is_wedged: bool = False
    """Whether messages are seen to wait for a consumer that has gone."""


def role_if_down(evidence: Evidence) -> Role | None:
    statistics = evidence.statistics
    if not statistics.has_majority:
        return Role(waiting_for="a majority of the queue's nodes", is_final=True)
    if statistics.is_down:
        return Role(waiting_for=f"the node {statistics.down_nodes[0]}", is_final=True)
    return None


def role_of(evidence: Evidence, line: list[Candidate]) -> Role:
    if not evidence.kind_is_known:
        return Role(waiting_for="the API to show whether it is a SAC queue", is_final=True)
    if not evidence.queue.is_sac:
        return Role("not-sac", "arguments")
    if evidence.leader_is_silent and not any(each.flows_within(_JUST_NOW) for each in line):
        is_final = bool(evidence.no_api) and not line
        return Role(waiting_for="an answer from the queue's leader", is_final=is_final)
    return _of_occupied(evidence, line) if line else _of_empty(evidence)


def unlisted(evidence: Evidence, line: list[Candidate]) -> int:
    return max(0, evidence.live.consumers - len(line)) if evidence.live else 0


def _of_empty(evidence: Evidence) -> Role:
    statistics, live = evidence.statistics, evidence.live
    if live and not live.consumers:
        if evidence.askable:
            why = "a worker that is about to subscribe"
            return Role("no-consumers", "live count", waiting_for=why, stable_for=ROW_LAG)
        return Role("no-consumers", "live count")
    if live or statistics.rows is None or statistics.consumers != 0 or statistics.ready is None:
        return Role(waiting_for=_listing(evidence), is_final=bool(evidence.no_api))
    return Role("no-consumers", "statistics", waiting_for=_NEW_CONSUMER, watch_for=ROW_LAG)


def _listing(evidence: Evidence) -> str:
    if evidence.statistics.rows is not None:
        return "the API to list the queue's consumers"
    why = "the API does not help" if evidence.no_api else "the broker's statistics are off"
    return f"a sacctl worker to get a message, as {why}"


def _of_occupied(evidence: Evidence, line: list[Candidate]) -> Role:
    holders = [each for each in line if each.consumer.tag == PAUSE_TAG and each.has_connection]
    is_marked = isinstance(evidence.pause, Pause) and evidence.pause.holds_role
    if is_marked and len(holders) == 1:  # `pause` sets the marker only once it has the role.
        return Role("active", "statistics", holders[0])
    proven = _by_workers(evidence, line)
    role = Role("active", "workers", proven) if proven else _by_statistics(evidence, line)
    if (active := role.active) is None:
        return role
    can_preempt = evidence.behaviour.has_priorities
    rival = max(line, key=lambda candidate: candidate.consumer.priority)
    if can_preempt and rival.consumer.priority > active.consumer.priority:
        why = f"{rival.consumer.label} to pre-empt"
        return Role(
            waiting_for=why, stable_for=TAG_LAG, is_final=True, preempted_by=rival, holder=active
        )
    listed = {candidate.consumer.worker_id for candidate in line}
    unheard = evidence.answers is None and any(w.id not in listed for w in evidence.askable)
    # A newcomer may have pre-empted it. Only priorities in line make that likely enough to wait.
    unheard |= is_marked
    has_ranks = evidence.needs_proof or any(each.consumer.priority for each in line)
    is_bare = not (active.has_connection or active.consumer.has_no_channel)
    if (
        evidence.statistics.rows is not None
        and not active.flows_within(evidence.watched)
        and ((can_preempt and (has_ranks or is_bare)) or unlisted(evidence, line) or unheard)
    ):
        return replace(role, watch_for=ROW_LAG, waiting_for=role.waiting_for or _NEW_CONSUMER)
    return role


def _by_workers(evidence: Evidence, line: list[Candidate]) -> Candidate | None:
    """A delivery proves the role until the subscription ends, unless it can be pre-empted."""
    proven = [candidate for candidate in line if candidate.flows_within(evidence.watched)]
    if not proven and not evidence.behaviour.has_priorities:
        disputed = any(candidate.flagged and not candidate.served for candidate in line)
        proven = [candidate for candidate in line if candidate.served and not disputed]
    if not proven and _is_whole(evidence, line):
        return surely_first(line)
    return proven[0] if len(proven) == 1 else None


def _is_whole(evidence: Evidence, line: list[Candidate]) -> bool:
    """Whether `line` has every consumer. Only a classic queue shows that, as it counts standbys."""
    live = evidence.live
    return evidence.queue.type == "classic" and live is not None and live.consumers == len(line)


def _by_statistics(evidence: Evidence, line: list[Candidate]) -> Role:
    """Trust a row's active flag only if the queue's active tag, or the live count, agrees."""
    tag, can_preempt = evidence.statistics.active_tag, evidence.behaviour.has_priorities
    if evidence.statistics.rows is None:
        return Role(waiting_for=_listing(evidence))
    flagged = [candidate for candidate in line if candidate.flagged]
    agreed = [candidate for candidate in flagged if candidate.consumer.tag == tag]
    if len(flagged) == 1 and _is_whole(evidence, line):
        agreed = flagged  # A classic queue's tag is as late as its statistics, and a flag is not.
    if can_preempt and len(agreed) > 1:
        # On 4.0 a pre-empted consumer keeps its flag for good.
        top = max(candidate.consumer.priority for candidate in agreed)
        agreed = [candidate for candidate in agreed if candidate.consumer.priority == top]
    nobody_counted = evidence.live is not None and not evidence.live.consumers
    rival_at_work = any(each.flows_within(evidence.watched) and each not in agreed for each in line)
    has_ranks = can_preempt and len({candidate.consumer.priority for candidate in line}) > 1
    if len(agreed) == 1 and _may_be_ghost(evidence, agreed[0]):
        return _behind_ghost(evidence, agreed[0].consumer.label, ROW_LAG)
    if len(agreed) == 1 and not nobody_counted and not rival_at_work:
        if len(flagged) > 1 or has_ranks:
            why = (
                "the API to list any consumer with a higher priority, "
                "which may have pre-empted this one"
            )
            return Role("active", "statistics", agreed[0], why, stable_for=TAG_LAG)
        return Role("active", "statistics", agreed[0])
    tagged = any(candidate.consumer.tag == tag for candidate in line)
    # On 4.0, a pre-empted consumer that nacks its last message leaves the role with nobody.
    holder = flagged[0] if len(flagged) == 1 and has_ranks and nobody_counted else None
    if (flagged and not holder) or tagged or rival_at_work or unlisted(evidence, line):
        return Role(waiting_for="the API's statistics to agree on the active consumer")
    is_unexplained = not (holder or evidence.statistics.down_nodes)
    if tag and is_unexplained and evidence.behaviour.leaves_ghosts:  # Its row goes within minutes.
        return _behind_ghost(evidence, tag, TAG_LAG)
    return Role(
        "no-active", "statistics", waiting_for=_AN_ACTIVE_ONE, stable_for=TAG_LAG, holder=holder
    )


def _behind_ghost(evidence: Evidence, name: str, lag: float) -> Role:
    """The API can lack a connection for other reasons, so messages have to be seen waiting."""
    if standstill(evidence) < TAG_LAG:
        return Role(waiting_for=f"the API to show the connection of {name}")
    return Role("no-active", "statistics", None, _AN_ACTIVE_ONE, stable_for=lag, is_wedged=True)


def _may_be_ghost(evidence: Evidence, candidate: Candidate) -> bool:
    """A ghost is a dead consumer that the queue keeps. Like a new one, it shows no connection."""
    should_have_one = not candidate.consumer.has_no_channel
    return evidence.behaviour.leaves_ghosts and should_have_one and not candidate.has_connection


class StreamGroups:
    """Remembers the groups seen so far, so that one whose consumers have all gone is reported."""

    def __init__(self) -> None:
        self._last_seen: dict[tuple[str, str], dict[str, float]] = {}

    def split(self, looks: list[Evidence]) -> list[Evidence]:
        """Give each group its own evidence, with only its own consumers."""
        latest = max((each.time or 0 for each in looks), default=0)
        self._last_seen = {
            stream: recent
            for stream, groups in self._last_seen.items()
            if (recent := {name: at for name, at in groups.items() if latest - at < _GROUP_KEPT})
        }
        split: list[Evidence] = []
        for evidence in looks:
            queue, rows, now = evidence.queue, evidence.statistics.rows or [], evidence.time or 0
            if not queue.is_stream:
                split.append(evidence)
                continue
            groups = self._last_seen.setdefault((queue.vhost, queue.name), {})
            groups |= {row.consumer_group: now for row in rows if row.consumer_group is not None}
            split += [_of_group(evidence, name) for name in sorted(groups)]
            if not groups and evidence.is_named:
                split.append(evidence)
        return split


def _of_group(evidence: Evidence, name: str) -> Evidence:
    rows = evidence.statistics.rows
    own = rows and [row for row in rows if row.consumer_group == name]
    return replace(evidence, statistics=replace(evidence.statistics, rows=own), consumer_group=name)


def stream_role(evidence: Evidence, line: list[Candidate]) -> Role:
    """Only the API's rows show a stream's consumers: no count or tag can confirm them."""
    rows = evidence.statistics.rows
    if rows is None:
        why = "the API does not help" if evidence.no_api else "the broker's statistics are off"
        return Role(waiting_for=f"a list of the stream's consumers, as {why}", is_final=True)
    if not line:
        return Role("no-consumers", "statistics", waiting_for=_NEW_CONSUMER, stable_for=ROW_LAG)
    if evidence.consumer_group is None:
        return Role("not-sac", "statistics", waiting_for=_NEW_CONSUMER, stable_for=ROW_LAG)
    flagged = [each for each in line if each.flagged]
    # A successor's flag is as late as its statistics, so a missing flag proves nothing.
    if len(flagged) != 1 or not flagged[0].has_connection:
        return Role(waiting_for="the API to show one active consumer")
    if any(row.is_of_super_stream for row in rows):
        why = "the roles to settle, as a super stream moves partitions to new consumers"
        return Role("active", "statistics", flagged[0], why, stable_for=TAG_LAG)
    return Role("active", "statistics", flagged[0])
