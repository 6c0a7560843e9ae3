"""What `replay` is asked to do, and when the queue is in no state to take the messages."""

from dataclasses import dataclass

from sacctl.base.errors import AnswerIsNo, CannotTell
from sacctl.base.text import counted, shorten
from sacctl.base.unknown import Unknown
from sacctl.rabbit.fields import key_of
from sacctl.rabbit.fixes import command
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.queues import Queue, parked_name
from sacctl.status.logic.evidence import Evidence
from sacctl.status.logic.observation import Observation
from sacctl.status.logic.status import BLOCKED, Finding

_HALTED = *BLOCKED, "at-delivery-limit"
_OR_FORCE = "--force sends them all the same."


@dataclass(frozen=True)
class Request:
    queue: str
    source: str | None = None
    """A dead-letter or error queue. Without one, the queue's parked messages are meant."""
    died_on: tuple[str, ...] = ()
    count: int | None = None
    identities: tuple[str, ...] = ()
    dry_run: bool = False
    force: bool = False
    unknown_origin: bool = False

    @property
    def takes_all_dead_letters(self) -> bool:
        is_partial = self.count is not None or self.identities or self.dry_run
        return self.source is not None and not is_partial

    def most(self, waiting: int) -> int:
        return min(waiting, len(self.identities) or self.count or waiting)


def require_in_use(evidence: Evidence, request: Request) -> None:
    if isinstance(evidence.migrations, Unknown):
        if not request.force:
            raise CannotTell(
                f"cannot tell whether '{request.queue}' is in use: {evidence.migrations.cause}",
                f"Nothing was replayed. Check --api. {_OR_FORCE}",
            )
    elif (successor := evidence.migrations.successor) is not None:
        source = [f"--from={request.source}"] if request.source else []
        raise AnswerIsNo(
            f"'{request.queue}' has been migrated to '{successor}'",
            "Nothing was replayed. To send its messages there:",
            command("replay", evidence.queue, *source, name=successor),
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


def why_behind_held(seen: Observation, message: Delivery) -> str | None:
    """Why this message would, or might, go behind held ones that wait for it."""
    name, held = seen.status.name, seen.status.held
    if held is None:
        return None
    reports = [each.report for each in seen.evidence.answers or [] if each.seat(name)]
    fields = {each.key for each in reports if each.holds and each.key}
    # A comma joins several fields, but may also be in the name of one.
    readings = [names for each in fields for names in ([each], each.split(","))]
    keys = {key for names in readings if (key := key_of(message, *names)) is not None}
    listed = {each.key for each in held.keys}
    if found := sorted(key for key in map(shorten, keys) if key in listed):
        return f"the key '{found[0]}' is held on '{name}'"
    if fields and held.is_whole:
        return None
    return f"its key may be held on '{name}', as no worker says which keys are, or not all of them"


def behind_held_error(
    queue: Queue, request: Request, source: str, count: int, why: str
) -> AnswerIsNo:
    way = [
        "If the held messages wait for a parked one, handle that where it is. They then follow:",
        f"{command('consume', queue, name=source)} -- YOUR-HANDLER",
    ]
    if request.source is not None:
        way = [
            "If the held messages wait for it, park each of them with the command below. Then run "
            "this again, and then replay the parked ones.",
            command("park", queue, "--held", "KEY", name=request.queue),
        ]
    return AnswerIsNo(
        f"{counted(count, 'message')} would go behind later ones of the same key: {why}",
        f"{'It stays' if count == 1 else 'They stay'} in '{source}'. {_OR_FORCE}",
        *way,
    )


def _is_consumed(seen: Observation) -> bool:
    live = seen.evidence.live
    return live is not None and live.consumers > 0
