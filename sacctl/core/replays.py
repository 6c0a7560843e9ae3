"""What `replay` is asked to do, and when the queue is in no state to take the messages."""

from dataclasses import dataclass
from typing import NamedTuple

from sacctl.core.errors import AnswerIsNo
from sacctl.core.messages import Delivery
from sacctl.core.observing.evidence import Evidence
from sacctl.core.observing.fixes import command
from sacctl.core.observing.observation import Observation
from sacctl.core.observing.status import BLOCKED, Finding
from sacctl.core.queues import parked_name

_HALTED = *BLOCKED, "at-delivery-limit"
_OR_FORCE = "--force sends them all the same."


@dataclass(frozen=True)
class Request:
    queue: str
    source: str | None = None
    """A dead-letter or error queue. Without one, the queue's parked messages are meant."""
    died_on: tuple[str, ...] = ()
    count: int | None = None
    identity: str | None = None
    dry_run: bool = False
    force: bool = False

    @property
    def takes_all_dead_letters(self) -> bool:
        is_partial = self.count is not None or self.identity is not None or self.dry_run
        return self.source is not None and not is_partial

    def most(self, waiting: int) -> int:
        return min(waiting, 1 if self.identity is not None else self.count or waiting)


class Origin(NamedTuple):
    """Where and why a message first died. Neither is known without `x-death`."""

    queue: str | None
    reason: str | None


def require_in_use(evidence: Evidence, request: Request) -> None:
    if evidence.successor is not None:
        source = [f"--from={request.source}"] if request.source else []
        raise AnswerIsNo(
            f"'{request.queue}' has been migrated to '{evidence.successor}'",
            "Nothing was replayed. To send its messages there:",
            command("replay", evidence.queue, *source, name=evidence.successor),
        )


def blockage(seen: Observation) -> Finding | None:
    return next((each for each in seen.status.findings if each.code in _HALTED), None)


def require_ready(seen: Observation, request: Request) -> None:
    status, evidence = seen.status, seen.evidence
    if finding := blockage(seen):
        way = ["Mend that first: see `sacctl status`."]
        if request.source is None:
            in_place = command("consume", evidence.queue, name=parked_name(status.name))
            way = ["If its head waits for a parked message, handle that one where it is:"]
            way += [f"{in_place} -- YOUR-HANDLER"]
        raise AnswerIsNo(
            f"'{status.name}' is blocked, so they would wait behind its head: {finding.message}",
            f"Nothing was replayed. {_OR_FORCE}",
            *way,
        )
    for finding in status.findings:
        if finding.code in ("message-ttl", "queue-expires") and not _is_consumed(seen):
            raise AnswerIsNo(
                f"nobody consumes '{status.name}', and {finding.message}",
                f"Nothing was replayed. Start a consumer first. {_OR_FORCE}",
            )


def require_outlives(seen: Observation, message: Delivery) -> None:
    """For a message that has an expiration of its own."""
    if not _is_consumed(seen):
        raise AnswerIsNo(
            f"{message.label} has an expiration, and nobody consumes '{seen.status.name}'",
            f"Start a consumer first. {_OR_FORCE}",
        )


def _is_consumed(seen: Observation) -> bool:
    live = seen.evidence.live
    return live is not None and live.consumers > 0
