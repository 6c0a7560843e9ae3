"""Decides who is active, from evidence that lags and can contradict itself."""

from dataclasses import dataclass

from sacctl.core.control import Answer, Seat, first_in_line
from sacctl.core.identity import parse_identity
from sacctl.core.snapshot import Consumer, Row, Sighting, State, Status

ROW_LAG = 5.5
"""A new consumer is in the API after at most this long, at RabbitMQ's default interval."""
TAG_LAG = 10.5
"""The same for counts, and for the queue's own word on who is active."""
FLOWING = 0.04
"""Less than sacctl takes to start, so a delivery this recent is younger than the question."""


@dataclass
class Reading:
    """A status, and how long to look before it can be trusted."""

    status: Status
    watch_for: float = 0.0
    """Since the first look: time for a consumer that joined just before it to be listed."""
    hold_for: float = 0.0
    """Since this answer was first seen: time for a wrong answer to change."""
    why_wait: str = ""
    seat: Seat | None = None
    """The active consumer's own account, if it gave one."""
    preempted_by: Consumer | None = None
    holder: Consumer | None = None
    """During a pre-emption, the consumer whose acks are awaited."""


@dataclass
class _Candidate:
    consumer: Consumer
    row: Row | None = None
    answer: Answer | None = None
    seat: Seat | None = None

    @property
    def flagged(self) -> bool:
        return self.row is not None and self.row.flagged

    @property
    def served(self) -> bool:
        return self.seat is not None and self.seat.delivered_ago is not None

    def flows_within(self, seconds: float) -> bool:
        seat = self.seat
        if seat is None or seat.delivered_ago is None:
            return False
        return seat.held > 0 or seat.delivered_ago < min(FLOWING + seconds, ROW_LAG)


def read(seen: Sighting) -> Reading:
    queue, statistics = seen.queue, seen.statistics
    candidates = _candidates(seen)
    status = Status(
        name=queue.name,
        vhost=queue.vhost,
        type=queue.type,
        state="unconfirmed",
        ready=seen.live.ready if seen.live else statistics.ready,
        unacked=statistics.unacked,
        standbys=[candidate.consumer for candidate in candidates],
        unlisted=max(0, seen.live.consumers - len(candidates)) if seen.live else 0,
        group=queue.group,
        publish_rate=statistics.publish_rate,
        ack_rate=statistics.ack_rate,
    )
    reading = Reading(status)
    if not queue.is_sac:
        status.standbys, status.unlisted = [], 0
        _conclude(reading, "not-sac", "arguments")
    elif not statistics.has_majority:
        status.ready, status.waiting_for = None, "a majority of the queue's nodes"
    elif not candidates:
        _read_empty(seen, reading)
    else:
        _read_occupied(seen, candidates, reading)
    return reading


def _candidates(seen: Sighting) -> list[_Candidate]:
    """The API's rows, corrected by what the workers say of themselves."""
    answers = {answer.report.worker.id: answer for answer in seen.answers or []}
    listening = {worker.id for worker in seen.roll}
    rows = seen.statistics.rows
    candidates = []
    for row in rows or []:
        worker = parse_identity(row.tag)
        if worker and worker.id in answers:
            continue
        consumer = _consumer(row)
        if worker and worker.id in listening and seen.answers is not None:
            consumer.answers = False
        candidates.append(_Candidate(consumer, row))
    for answer in answers.values():
        if seat := answer.seat(seen.queue.name):
            listed = next((row for row in rows or [] if row.tag == seat.tag), None)
            consumer = _consumer(listed or Row(seat.tag))
            consumer.peer = consumer.peer or answer.report.peer
            consumer.prefetch = answer.report.prefetch
            consumer.answers, consumer.in_hand = True, seat.in_hand
            candidates.append(_Candidate(consumer, listed, answer, seat))
    if rows is None and seen.answers is not None:
        for worker in seen.roll:
            if worker.id not in answers:
                consumer = _consumer(Row(worker.label))
                consumer.answers = False
                candidates.append(_Candidate(consumer))
    return sorted(candidates, key=lambda candidate: candidate.consumer.name)


def _consumer(row: Row) -> Consumer:
    worker = parse_identity(row.tag)
    return Consumer(
        name=worker.name if worker else row.tag,
        tag=row.tag,
        host=worker.host if worker else row.peer_host,
        pid=worker.pid if worker else None,
        peer=row.peer,
        prefetch=row.prefetch,
        priority=row.priority,
        auto_ack=row.auto_ack,
        connection=row.connection,
        worker_id=worker.id if worker else None,
    )


def _read_empty(seen: Sighting, reading: Reading) -> None:
    statistics, status = seen.statistics, reading.status
    if seen.live and seen.live.consumers:
        status.waiting_for = _listing(seen)
    elif seen.live:
        _conclude(reading, "no-consumers", "live count")
        status.unacked = statistics.unacked if statistics.unacked == 0 else None
        if seen.roll:
            reading.hold_for, reading.why_wait = ROW_LAG, "a worker that is about to subscribe"
    elif statistics.rows is None or statistics.consumers != 0 or statistics.ready is None:
        status.waiting_for = _listing(seen)
    else:
        _conclude(reading, "no-consumers", "statistics")
        reading.watch_for, reading.why_wait = ROW_LAG, "the API to list any new consumer"


def _listing(seen: Sighting) -> str:
    if seen.statistics.rows is None:
        return "a sacctl worker to get a message, as the broker's statistics are off"
    return "the API to list the queue's consumers"


def _read_occupied(seen: Sighting, candidates: list[_Candidate], reading: Reading) -> None:
    status = reading.status
    active = _by_workers(seen, candidates)
    if active:
        _conclude(reading, "active", "workers")
    elif active := _by_statistics(seen, candidates, reading):
        _conclude(reading, "active", "statistics")
    else:
        return

    rival = max(candidates, key=lambda candidate: candidate.consumer.priority).consumer
    if seen.can_preempt and rival.priority > active.consumer.priority:
        status.state, status.waiting_for = "unconfirmed", f"{rival.name} to pre-empt"
        reading.preempted_by, reading.holder, reading.hold_for = rival, active.consumer, TAG_LAG
        reading.why_wait = status.waiting_for
        return

    status.active, reading.seat = active.consumer, active.seat
    others = [candidate for candidate in candidates if candidate is not active]
    status.standbys = [candidate.consumer for candidate in others]
    # Once the statistics have caught up with an idle worker, they also count what a cancelled
    # consumer still holds.
    if (seat := active.seat) and (
        seat.held or (seat.delivered_ago or 0) < TAG_LAG or not status.unacked
    ):
        status.unacked = seat.held
    seated = [(other.answer, other.seat) for other in others if other.answer and other.seat]
    if len(seated) == len(others) and not status.unlisted and (first := first_in_line(seated)):
        status.next = first.report.worker.name
    listed = {candidate.consumer.worker_id for candidate in candidates}
    unheard = seen.answers is None and any(worker.id not in listed for worker in seen.roll)
    can_be_listed = seen.statistics.rows is not None
    if (
        can_be_listed
        and not active.flows_within(seen.watched)
        and (seen.can_preempt or status.unlisted or unheard)
    ):
        reading.watch_for = ROW_LAG
        reading.why_wait = reading.why_wait or "the API to list any new consumer"


def _by_workers(seen: Sighting, candidates: list[_Candidate]) -> _Candidate | None:
    """A delivery proves the role until the subscription ends, unless it can be pre-empted."""
    proven = [candidate for candidate in candidates if candidate.flows_within(seen.watched)]
    if not proven and not seen.can_preempt:
        disputed = any(candidate.flagged and not candidate.served for candidate in candidates)
        proven = [candidate for candidate in candidates if candidate.served and not disputed]
    seated = [(each.answer, each.seat) for each in candidates if each.answer and each.seat]
    # A classic queue counts its standbys. If they all answer, the oldest one has the role.
    everyone = seen.queue.type == "classic" and seen.live and seen.live.consumers == len(seated)
    if not proven and everyone and (first := first_in_line(seated)):
        proven = [candidate for candidate in candidates if candidate.answer is first]
    return proven[0] if len(proven) == 1 else None


def _by_statistics(
    seen: Sighting, candidates: list[_Candidate], reading: Reading
) -> _Candidate | None:
    """Neither a row's flag nor the queue's tag is proof alone."""
    status, tag = reading.status, seen.statistics.active_tag
    if seen.statistics.rows is None:
        status.waiting_for = _listing(seen)
        return None
    flagged = [candidate for candidate in candidates if candidate.flagged]
    agreed = [candidate for candidate in flagged if candidate.consumer.tag == tag]
    if seen.can_preempt and len(agreed) > 1:
        # On 4.0 a pre-empted consumer keeps its flag for good.
        top = max(candidate.consumer.priority for candidate in agreed)
        agreed = [candidate for candidate in agreed if candidate.consumer.priority == top]
    nobody_counted = seen.live is not None and not seen.live.consumers
    rival_at_work = any(
        candidate.flows_within(seen.watched) and candidate not in agreed for candidate in candidates
    )
    if len(agreed) == 1 and not nobody_counted and not rival_at_work:
        priorities = {candidate.consumer.priority for candidate in candidates}
        if len(flagged) > 1 or (seen.can_preempt and len(priorities) > 1):
            reading.hold_for = TAG_LAG
            reading.why_wait = "the answer to hold, as a consumer may have been pre-empted"
        return agreed[0]
    why = "the API to agree with itself on the active consumer"
    tagged = any(candidate.consumer.tag == tag for candidate in candidates)
    if flagged or tagged or rival_at_work or status.unlisted:
        status.waiting_for = why
    else:
        _conclude(reading, "no-active", "statistics")
        reading.hold_for, reading.why_wait = TAG_LAG, "the API to show an active consumer"
    return None


def _conclude(reading: Reading, state: State, evidence: str) -> None:
    reading.status.state = state
    reading.status.evidence = [evidence]


def withhold(reading: Reading) -> None:
    """Take back an answer that has not stood long enough."""
    status = reading.status
    status.standbys = sorted(status.consumers, key=lambda consumer: consumer.name)
    status.state, status.active, status.next = "unconfirmed", None, None
    status.evidence, status.waiting_for = [], reading.why_wait
    reading.seat = reading.preempted_by = reading.holder = None
