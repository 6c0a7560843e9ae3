"""Park the head that a look holds."""

from sacctl.core.endpoints import Broker
from sacctl.core.errors import AnswerIsNo, SacctlError
from sacctl.core.messages import Delivery
from sacctl.core.text import shorten
from sacctl.core.working.returns import times_returned
from sacctl.ops.head import Head, Look
from sacctl.ops.parking import copy_to_parked
from sacctl.ops.replay import confirm_acks

_NOTHING = "Nothing was parked."


def require_expected(look: Look, message: Delivery, message_id: str | None) -> None:
    active = look.observation.status.active
    held = active.in_hand if active and message_id is None else None
    if message_id not in (None, message.properties.get("message_id")):
        raise AnswerIsNo(f"the head is {message.label}, and its id is not '{message_id}'", _NOTHING)
    if held and (not message.redelivered or shorten(message.label) != held.message):
        raise AnswerIsNo(f"the head has moved on: {held.message} was finished", _NOTHING)


async def park_head(broker: Broker, look: Look, head: Head, by: str, reason: str) -> None:
    queue, message, channel = look.observation.evidence.queue, head.messages[0], head.channel
    try:
        await channel.counts(queue.name)
        if channel.is_cancelled:
            raise AnswerIsNo("the broker has taken it back")
    except SacctlError as error:
        raise AnswerIsNo(f"the head may have moved on: {error.cause}", _NOTHING) from None
    await copy_to_parked(broker, queue, message, by, shorten(reason, 1000), times_returned(message))
    try:
        channel.ack(message.tag)
        await confirm_acks(channel, queue, head.prefetch)
    except SacctlError as error:
        error.advice = ("Its copy is parked, and it may also be at the head still.", *error.advice)
        raise
