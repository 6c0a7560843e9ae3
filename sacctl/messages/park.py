"""`park`: move a queue's first message to `QUEUE.parked`, and have a worker log that."""

import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from sacctl.base.errors import AnswerIsNo, SacctlError, advising
from sacctl.base.text import printable, shorten, warning
from sacctl.broker.control_exchange import BETWEEN_CHECKS, Asker
from sacctl.broker.copier import Copier
from sacctl.broker.taking import confirm_acks
from sacctl.host.clock import monotonic, unix_time
from sacctl.host.loop import within
from sacctl.messages.visit import Head, Visit, VisitRequest, planned, taking_head
from sacctl.rabbit.findings import command
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.protocol import InHand, NoteParked, Report, address_of, digest_of
from sacctl.rabbit.queues import parked_name
from sacctl.rabbit.records import Recorder
from sacctl.rabbit.returns import times_returned
from sacctl.status.logic.observation import Observation
from sacctl.status.logic.status import BLOCKED
from sacctl.status.survey import Survey

NOTHING_PARKED = "Nothing was parked."
_ANSWER_PATIENCE = 120.0
"""How long the user gets to answer. No other consumer gets a message meanwhile."""
_LOGGING_PATIENCE = 5.0
"""How long a worker gets to log the parking. After `--force`, it has to reconnect first."""


@dataclass(frozen=True)
class ParkRequest(VisitRequest):
    identity: str | None
    reason: str
    by: str
    describe: Callable[[Delivery, int | None], Iterable[str]]
    """Formats a message. For a held one, it also gets the number of its key's held messages."""

    def show(self, message: Delivery, held: int | None = None) -> None:
        for line in self.describe(message, held):
            self.say(line)

    async def ask_to_park(self, queue: str, doubt: str | None) -> None:
        if not self.confirm:
            return
        if doubt:
            self.say(warning(doubt))
        if not await within(_ANSWER_PATIENCE, self.confirm(f"Move it to '{parked_name(queue)}'?")):
            raise AnswerIsNo("there was no answer", NOTHING_PARKED)


async def park_head(request: ParkRequest) -> tuple[Observation, Delivery]:
    identity = request.identity
    async with planned(request, 1, to_park=True) as (survey, visit, hint):
        doubt = doubt_about(visit) if identity is None else None
        if hint and identity is None and not _shows_trouble(visit):
            way = f"{NOTHING_PARKED} To park the head all the same, give its --id."
            raise AnswerIsNo(f"nothing shows that the head of '{visit.queue}' fails", way, *hint)
        if doubt and not (request.confirm or visit.is_empty):
            peek = command("peek", visit.observation.evidence.queue, *["--force"] * visit.force)
            way = f"See the head with `{peek}`. If it is the bad one, give its --id."
            raise AnswerIsNo(doubt, f"{NOTHING_PARKED} {way}")
        async with taking_head(survey, visit, ask=False) as head:
            if head is None:
                raise AnswerIsNo(f"'{visit.queue}' is empty", NOTHING_PARKED, *hint)
            (message,), seen = head.messages, visit.observation
            request.show(message)
            require_expected(visit, head, identity)
            await request.ask_to_park(visit.queue, doubt)
            await _require_still_ours(head, visit.queue)
            await park_copy(survey, seen, request, message, times_returned(message))
            with advising("Its copy is parked, and it may also be at the head still."):
                head.channel.ack(message.tag)
                head.is_acked = True
                await confirm_acks(head.channel, seen.evidence.queue, visit.prefetch)
    return seen, message


def doubt_about(visit: Visit) -> str | None:
    """Why the head may not be the message that a consumer is stuck on, or None.

    Only a worker tells which message it is on. Another library may ack a message before it starts
    on it, and the head is then a healthy one. That consumer may also have been closed already.
    """
    active, current = visit.observation.status.active, _current_message(visit)
    if active and current and current.batch:
        return f"{active.label} is on a batch, and no message of it has failed alone yet"
    if current or not (visit.has_consumers or visit.force):
        return None
    if active and active.worker_id:
        return f"{active.label} does not name a message that it is on"
    who = active.label if active else "a consumer"
    return (
        f"there is no way to know which message {who} is stuck on: "
        "if it acks before it works, the head is a later one"
    )


def _current_message(visit: Visit) -> InHand | None:
    """What the active worker says it is on. Of several, this is the first that has failed."""
    active = visit.observation.status.active
    return (active.in_hand.failing or active.in_hand) if active and active.in_hand else None


def _shows_trouble(visit: Visit) -> bool:
    """Whether anything shows that a message of the queue itself is in trouble."""
    current = _current_message(visit)
    has_failed = current is not None and current.last_error is not None
    return has_failed or any(each.code in BLOCKED for each in visit.observation.status.findings)


def require_expected(visit: Visit, head: Head, identity: str | None) -> None:
    message, status = head.messages[0], visit.observation.status
    if identity is not None:
        if message.is_called(identity):
            return
        raise AnswerIsNo(
            f"the head is {message.label}, and its id is not '{identity}'", NOTHING_PARKED
        )
    current = _current_message(visit)
    was_unacked = status.active is not None and status.unacked != 0
    is_another = current and not (current.is_head and current.identity == message.identity)
    if head.has_moved_on or is_another or (was_unacked and not message.redelivered):
        cause = "the head has moved on: this is not the message that the consumer was on"
        raise AnswerIsNo(cause, f"{NOTHING_PARKED} To park this one all the same, give its --id.")


async def _require_still_ours(head: Head, queue: str) -> None:
    try:
        await head.channel.counts(queue)
        if head.channel.is_cancelled:
            raise AnswerIsNo("the broker has taken it back")
    except SacctlError as error:
        raise AnswerIsNo(f"the head may have moved on: {error.cause}", NOTHING_PARKED) from None


async def park_copy(
    survey: Survey, seen: Observation, request: ParkRequest, message: Delivery, attempts: int | None
) -> None:
    """Park a copy, and have a worker log that, so that `verify` does not miss the message.

    Ack the original only afterwards. A kill then leaves no message missing from both the queue and
    the logs, and no later message is logged first.
    """
    by, reason, status = request.by, request.reason, seen.status
    async with Copier(survey.broker, f"sacctl parking for {by}") as copier:
        await copier.park(seen.evidence.queue, message, by, shorten(reason, 1000), attempts, 0)
    asker, logger = survey.amqp().asker, _logging_worker(seen)
    if asker and logger:
        recorder = Recorder(status.name, status.group, printable(by), None)
        record = recorder.record(message, unix_time(), None, "parked")
        record.reason = shorten(printable(reason), 1000)
        record.body = record.body_base64 = None
        label, digest = shorten(message.label), digest_of(message.body)
        note = NoteParked(
            logger.worker.id, secrets.token_hex(8), label, record, digest, message.key
        )
        if await _is_noted(asker, note):
            return
    if logger or any(each.worker_id for each in status.consumers):
        doubt = "no worker has confirmed that it logged this, so `verify` may report it lost"
        request.say(warning(doubt))


def _logging_worker(seen: Observation) -> Report | None:
    """Choose one worker, so that it is logged once. Prefer the active one, which has the body."""
    active = seen.status.active.worker_id if seen.status.active else None
    reports = (answer.report for answer in seen.evidence.answers or [])
    able = [report for report in reports if report.logs_parked is not None]
    return max(able, key=lambda each: (each.logs_parked, each.worker.id == active), default=None)


async def _is_noted(asker: Asker, note: NoteParked) -> bool:
    deadline, address = monotonic() + asker.patience(_LOGGING_PATIENCE), [address_of(note.worker)]
    while asker.usable and monotonic() < deadline:
        if await asker.ask(address, note, [note.worker], asker.patience(BETWEEN_CHECKS)):
            return True
    return False
