"""Park the head that a visit holds."""

import secrets

from sacctl.base.errors import AnswerIsNo, SacctlError
from sacctl.base.text import Say, printable, shorten
from sacctl.broker.asker import BETWEEN_CHECKS, Asker
from sacctl.broker.copier import Copier
from sacctl.broker.taking import confirm_acks
from sacctl.host.clock import monotonic, unix_time
from sacctl.messages.visit import Head, Visit
from sacctl.rabbit.findings import command
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.protocol import InHand, NoteParked, Report, address_of, digest_of
from sacctl.rabbit.records import Recorder
from sacctl.rabbit.returns import times_returned
from sacctl.status.logic.observation import Observation
from sacctl.status.logic.status import BLOCKED
from sacctl.status.survey import Survey

PATIENCE = 5.0
"""A worker whose connection `--force` has closed has to reconnect first."""
_NOTHING = "Nothing was parked."
_UNNAMED = "a message"
"""The label for any message without an id, from a worker that reports no identity."""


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


def doubt_about(visit: Visit) -> str | None:
    """Why the head may not be the message that a consumer is stuck on, or None.

    Only a worker tells which message it is on. Another library may ack a message before it starts
    on it, and the head is then a healthy one. That consumer may also have been closed already.
    """
    active = visit.observation.status.active
    if active and (held := active.in_hand) and (held.failing or held).batch:
        return f"{active.label} is on a batch, and no message of it has failed alone yet"
    if (active and active.in_hand) or not (visit.has_consumers or visit.force):
        return None
    if active and active.worker_id:
        return f"{active.label} does not name a message that it is on"
    who = active.label if active else "a consumer"
    return (
        f"there is no way to know which message {who} is stuck on: "
        "if it acks before it works, the head is a later one"
    )


def is_held_up(visit: Visit) -> bool:
    """Whether anything shows that a message of the queue itself is in trouble."""
    status = visit.observation.status
    in_hand = status.active.in_hand if status.active else None
    has_failed = in_hand is not None and (in_hand.failing or in_hand).last_error is not None
    return has_failed or any(each.code in BLOCKED for each in status.findings)


def require_known(visit: Visit) -> None:
    """Refuse an unattended `park` without --id if the head may be the wrong message."""
    if doubt := doubt_about(visit):
        peek = command("peek", visit.observation.evidence.queue, *["--force"] * visit.force)
        way = f"See the head with `{peek}`. If it is the bad one, give its --id."
        raise AnswerIsNo(doubt, f"{_NOTHING} {way}")


def require_expected(visit: Visit, head: Head, identity: str | None) -> None:
    message, status = head.messages[0], visit.observation.status
    if identity is not None:
        if message.is_called(identity):
            return
        raise AnswerIsNo(f"the head is {message.label}, and its id is not '{identity}'", _NOTHING)
    held = status.active.in_hand if status.active else None
    was_out = status.active is not None and status.unacked != 0
    held = held and (held.failing or held)
    is_another = held is not None and not (held.is_head and _describes(held, message))
    if head.has_moved_on or is_another or (was_out and not message.redelivered):
        cause = "the head has moved on: this is not the message that the consumer was on"
        raise AnswerIsNo(cause, f"{_NOTHING} To park this one all the same, give its --id.")


def _describes(held: InHand, message: Delivery) -> bool:
    if held.identity is not None:
        return held.identity == message.identity
    is_named = message.is_test or message.properties.get("message_id")
    return held.message == (shorten(message.label) if is_named else _UNNAMED)


async def park_head(
    survey: Survey, visit: Visit, head: Head, by: str, reason: str, say: Say
) -> None:
    queue, message, channel = visit.observation.evidence.queue, head.messages[0], head.channel
    try:
        await channel.counts(queue.name)
        if channel.is_cancelled:
            raise AnswerIsNo("the broker has taken it back")
    except SacctlError as error:
        raise AnswerIsNo(f"the head may have moved on: {error.cause}", _NOTHING) from None
    async with Copier(survey.broker, f"sacctl parking for {by}") as copier:
        await copier.park(queue, message, by, shorten(reason, 1000), times_returned(message), 0)
    await tell_of_parking(survey.amqp().asker, visit.observation, message, by, reason, say)
    try:
        channel.ack(message.tag)
        head.is_acked = True
        await confirm_acks(channel, queue, head.prefetch)
    except SacctlError as error:
        error.advice = ("Its copy is parked, and it may also be at the head still.", *error.advice)
        raise
