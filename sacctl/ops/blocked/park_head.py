"""Park the head that a visit holds."""

from sacctl.core.endpoints import Broker
from sacctl.core.errors import AnswerIsNo, SacctlError
from sacctl.core.text import shorten
from sacctl.core.working.returns import times_returned
from sacctl.ops.blocked.head import Head, Visit
from sacctl.ops.blocked.parked_queue import Parking
from sacctl.ops.blocked.replay import confirm_acks

_NOTHING = "Nothing was parked."


def require_expected(visit: Visit, head: Head, message_id: str | None) -> None:
    message, status = head.messages[0], visit.observation.status
    if message_id is not None:
        if message.properties.get("message_id") == message_id:
            return
        raise AnswerIsNo(f"the head is {message.label}, and its id is not '{message_id}'", _NOTHING)
    held = status.active.in_hand if status.active else None
    was_out = status.active is not None and status.unacked != 0
    held = held and (held.failing or held)
    is_another = held is not None and (shorten(message.label) != held.message or not held.is_head)
    if head.has_moved_on or is_another or (was_out and not message.redelivered):
        cause = "the head has moved on: this is not the message that the consumer was on"
        raise AnswerIsNo(cause, f"{_NOTHING} To park this one all the same, give its --id.")


async def park_head(broker: Broker, visit: Visit, head: Head, by: str, reason: str) -> None:
    queue, message, channel = visit.observation.evidence.queue, head.messages[0], head.channel
    try:
        await channel.counts(queue.name)
        if channel.is_cancelled:
            raise AnswerIsNo("the broker has taken it back")
    except SacctlError as error:
        raise AnswerIsNo(f"the head may have moved on: {error.cause}", _NOTHING) from None
    parking = Parking(broker, by)
    try:
        await parking.copy(queue, message, shorten(reason, 1000), times_returned(message))
    finally:
        await parking.close()
    try:
        channel.ack(message.tag)
        head.is_acked = True
        await confirm_acks(channel, queue, head.prefetch)
    except SacctlError as error:
        error.advice = ("Its copy is parked, and it may also be at the head still.", *error.advice)
        raise
