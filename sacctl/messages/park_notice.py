"""Have a worker note in its log what `park` has parked, so that `verify` does not miss it."""

import secrets

from sacctl.base.text import Say, printable, shorten
from sacctl.broker.asker import BETWEEN_CHECKS, Asker
from sacctl.host.clock import monotonic, unix_time
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.protocol import NoteParked, Report, address_of, digest_of
from sacctl.rabbit.records import Recorder
from sacctl.status.logic.observation import Observation

PATIENCE = 5.0
"""A worker whose connection `--force` has closed has to reconnect first."""


async def tell_of_parking(
    asker: Asker | None, seen: Observation, message: Delivery, by: str, reason: str, say: Say
) -> None:
    """Call this once the copy is confirmed, and before the original is acked.

    A kill then leaves no message missing from both the queue and the logs, and no later message
    is logged first.
    """
    status, scribe = seen.status, _scribe(seen)
    if asker and scribe:
        recorder = Recorder(status.name, status.group, printable(by), None)
        record = recorder.record(message, unix_time(), None, "parked")
        record.reason, record.body, record.body_base64 = (
            shorten(printable(reason), 1000),
            None,
            None,
        )
        label, digest = shorten(message.label), digest_of(message.body)
        note = NoteParked(
            scribe.worker.id, secrets.token_hex(8), label, record, digest, message.key
        )
        if await _is_noted(asker, note):
            return
    if scribe or any(each.worker_id for each in status.consumers):
        say("warning: no worker has confirmed that it logged this, so `verify` may report it lost")


def _scribe(seen: Observation) -> Report | None:
    """One worker, as two records would be a repeat. The active one has the message's body."""
    active = seen.status.active.worker_id if seen.status.active else None
    reports = (answer.report for answer in seen.evidence.answers or [])
    able = [report for report in reports if report.logs_parked is not None]
    return max(able, key=lambda each: (each.logs_parked, each.worker.id == active), default=None)


async def _is_noted(asker: Asker, note: NoteParked) -> bool:
    deadline, address = monotonic() + asker.patience(PATIENCE), [address_of(note.worker)]
    while asker.usable and monotonic() < deadline:
        if await asker.ask(address, note, [note.worker], asker.patience(BETWEEN_CHECKS)):
            return True
    return False
