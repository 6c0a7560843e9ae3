"""Whether a queue is paused, and whether its consumers keep to that."""

from collections.abc import Iterator

from sacctl.base.durations import format_duration
from sacctl.base.errors import Unknown
from sacctl.rabbit.findings import Finding, advice, command
from sacctl.rabbit.markers import Pause
from sacctl.rabbit.protocol import PAUSE_TAG
from sacctl.rabbit.statistics import ROW_LAG
from sacctl.status.logic.evidence import Evidence
from sacctl.status.logic.status import Consumer, Status

FORGOTTEN_AFTER = 3600.0
SILENCED = (
    *("stuck", "long-unacked", "retrying", "crash-loop", "log-pinned", "backlog-growing"),
    "preemption-pending",
)
"""The findings that a pause causes, and whose fixes would end it."""


def pause_of(evidence: Evidence) -> Pause | None:
    """A pause whose time is up still counts while a consumer keeps to it."""
    seats = (answer.seat(evidence.queue.name) for answer in evidence.answers or [])
    is_kept = any(seat and seat.unacked and seat.pause in ("finishing", "paused") for seat in seats)
    is_kept |= any(row.tag == PAUSE_TAG for row in evidence.statistics.rows or [])
    if isinstance(pause := evidence.pause, Unknown):
        return Pause() if is_kept else None
    return pause if pause and (is_kept or not pause.is_over(evidence.time or 0)) else None


def deaf_consumers(evidence: Evidence, status: Status) -> list[Consumer]:
    """Those that would not keep to the marker: other libraries' consumers, and older workers."""
    seats = (answer.seat(status.name) for answer in evidence.answers or [])
    too_old = {seat.tag for seat in seats if seat and seat.pause is None}
    return [each for each in status.regulars if not each.worker_id or each.tag in too_old]


def is_in_force(evidence: Evidence, status: Status) -> bool:
    return status.paused is not None and status.active not in deaf_consumers(evidence, status)


def pause_findings(evidence: Evidence, status: Status) -> Iterator[Finding]:
    if (pause := status.paused) is None:
        return
    now, deaf = evidence.time or 0, deaf_consumers(evidence, status)
    resume, problem = command("resume", evidence.queue), ""
    if deaf and status.active and not status.is_role_paused:
        culprit = status.active if status.active in deaf else deaf[0]
        does = "goes on" if culprit is status.active else "would go on if it took over"
        problem = f"{culprit.label} {does}, as no `sacctl pause` holds the role"
    elif pause.until is not None and now > pause.until + ROW_LAG:
        problem = "its time is up, but not for all of its consumers"
    elif pause.until is None and pause.since is not None and now - pause.since > FORGOTTEN_AFTER:
        problem = f"it has lasted for {format_duration(now - pause.since)}"
    message = f"paused {pause.description}" + f"; {problem}" * bool(problem)
    fix = advice(f"once {pause.by or 'its owner'} has finished, `{resume}` ends it")
    yield Finding("paused", "warning" if problem else "note", message, fix)
