"""Who is in line on a queue: the API's rows, corrected by what workers say of themselves."""

from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.protocol import (
    ASIDE,
    REGULAR,
    STANDBY,
    Answer,
    Seat,
    first_in_line,
    parse_identity,
)
from sacctl.rabbit.statistics import ROW_LAG, Position, Row
from sacctl.status.logic.evidence import Evidence
from sacctl.status.logic.status import Consumer

_UNLIMITED_CREDIT = 2000
"""The credit that a quorum queue gives a consumer with no prefetch limit."""
_STANDINGS: Final = {REGULAR: "regular", STANDBY: "standby", ASIDE: "aside"}


class Candidate(Struct, frozen=True, eq=False):
    consumer: Consumer
    flagged: bool = False
    """Whether the API's row says that this consumer is active."""
    answer: Answer | None = None
    seat: Seat | None = None
    position: Position | None = None

    @property
    def has_connection(self) -> bool:
        return self.answer is not None or self.consumer.connection is not None

    @property
    def served(self) -> bool:
        return self.seat is not None and self.seat.delivered_ago is not None

    def flows_within(self, seconds: float) -> bool:
        """Whether this worker has an unacked message, or got one in `seconds` (at most ROW_LAG)."""
        seat = self.seat
        if seat is None or seat.delivered_ago is None:
            return False
        return seat.unacked > 0 or seat.delivered_ago < min(seconds, ROW_LAG)


def line_of(evidence: Evidence) -> list[Candidate]:
    """The queue's consumers, sorted by name, as no source shows their order in line."""
    answers = {answer.report.worker.id: answer for answer in evidence.answers or []}
    asked = evidence.askable if evidence.answers is not None else []
    silent = {worker.id: worker for worker in asked if worker.id not in answers}
    rows = evidence.statistics.rows
    line = []
    for row in [Row(worker.label) for worker in silent.values()] if rows is None else rows:
        consumer = _consumer(row, evidence)
        if consumer.worker_id in silent:
            consumer = replace(consumer, answers=False)
        if consumer.worker_id not in answers:
            line.append(Candidate(consumer, row.flagged, position=row.position))
    for answer in answers.values():
        if seat := answer.seat(evidence.queue.name):
            row = next((row for row in rows or [] if row.tag == seat.tag), Row(seat.tag))
            consumer = replace(
                _consumer(row, evidence),
                peer=row.peer or answer.report.peer,
                prefetch=answer.report.prefetch,
                answers=True,
                in_hand=seat.in_hand,
                trouble=answer.report.trouble,
                holds=answer.report.holds,
                standing=_STANDINGS.get(answer.report.rank),
            )
            line.append(Candidate(consumer, row.flagged, answer, seat))
    return sorted(
        line, key=lambda candidate: (candidate.consumer.name, candidate.consumer.peer or "")
    )


def may_have_gone(candidate: Candidate, evidence: Evidence) -> bool:
    """A classic queue's consumer can be listed for two minutes after it has gone.

    That happens to a consumer on another node, whose row then has no connection, and to an
    AMQP 1.0 consumer, whose row never had one. A very new row has no connection either.
    """
    is_listed = evidence.statistics.rows is not None
    return is_listed and evidence.queue.type == "classic" and not candidate.has_connection


def survivor(doubted: list[Candidate], line: list[Candidate], counted: int) -> list[Candidate]:
    """Pick the active consumer's row, if possible, when some `doubted` rows are out of date.

    A classic queue with consumers always has an active one. If no other row is flagged, a doubted
    row is that consumer's. Dead predecessors keep their flags, so all flagged tags have to match.
    """
    flagged = [each for each in doubted if each.flagged]
    others = [each for each in line if each not in doubted]
    is_among_them = counted > len(others) and not any(each.flagged for each in others)
    are_alike = len({each.consumer.tag for each in flagged}) == 1
    return flagged[:1] if is_among_them and are_alike and flagged[0].consumer.has_no_channel else []


def surely_first(line: list[Candidate]) -> Candidate | None:
    """The consumer that surely subscribed first. None unless all are workers that answer."""
    seated = [(each.answer, each.seat) for each in line if each.answer and each.seat]
    first = first_in_line(seated) if len(seated) == len(line) else None
    return next((each for each in line if first and each.answer is first), None)


def rank_of(consumer: Consumer, behaviour: Behaviour) -> tuple[int, int]:
    """The standby with the highest rank takes over. Among equals, the first to subscribe does."""
    if behaviour.has_priorities:
        return consumer.priority, consumer.prefetch or _UNLIMITED_CREDIT
    return 0 if behaviour.may_be_quorum else consumer.priority, 0


def surely_next(waiting: list[Candidate], behaviour: Behaviour) -> Candidate | None:
    best = max((rank_of(each.consumer, behaviour) for each in waiting), default=None)
    return surely_first([each for each in waiting if rank_of(each.consumer, behaviour) == best])


def _consumer(row: Row, evidence: Evidence) -> Consumer:
    worker, connection = parse_identity(row.tag), evidence.connections.get(row.connection or "")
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
        connection_name=connection.name if connection else None,
        worker_id=worker.id if worker else None,
        channel=row.channel,
        kind=row.kind,
        timed_out=False if worker else _has_timed_out(row, evidence),
    )


def _has_timed_out(row: Row, evidence: Evidence) -> bool | None:
    """On 4.3 such a consumer is listed like any standby. Only its channel shows what it holds."""
    may_be_preempted = any(each.priority > row.priority for each in evidence.statistics.rows or [])
    is_in_line = evidence.queue.is_sac and row.channel and not (row.flagged or row.auto_ack)
    if not (evidence.behaviour.queue_keeps_timeout and is_in_line) or may_be_preempted:
        return False
    load = evidence.channels.get(row.channel or "")
    return None if load is None or (load.unacked and load.consumers > 1) else load.unacked > 0
