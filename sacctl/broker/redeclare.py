"""A queue's arguments over AMQP alone, for where the management API cannot be used.

A declare that differs from the queue is refused with the name and the real value of one
argument. We adopt that value and declare again until all match, which changes nothing.
"""

import re
from typing import Any

from sacctl.base.errors import Conflict, Forbidden
from sacctl.broker.link import Link
from sacctl.rabbit.queues import SAC, TYPE, Queue

_DIFFERENCE = re.compile(
    r"inequivalent arg '([\w-]+)' for queue .* but current is "
    r"(?:none|(?:the value )?'(.*?)'(?: of type '(\w+)')?)$",
    re.DOTALL,
)
_MOST_ARGUMENTS = 30


async def settings_by_redeclaring(link: Link, name: str) -> Queue | None:
    """None if the settings cannot be learnt. The queue must exist, or this could create it."""
    flags: dict[str, Any] = {"durable": True, "auto_delete": False}
    # Never as classic first: with relaxed checks, a quorum queue accepts that without comparing.
    arguments: dict[str, Any] = {TYPE: "quorum", SAC: True}
    for _ in range(_MOST_ARGUMENTS):
        try:
            async with link.borrowed() as channel:
                await channel.counts(name)
                await channel.declare_queue(name, arguments, **flags)
        except Forbidden:
            return None
        except Conflict as conflict:
            found = _DIFFERENCE.match(conflict.cause)
            if not found:
                return None
            key, value = found[1], _value(found[2], found[3])
            if key in flags:
                flags[key] = value
            elif value is None:
                arguments.pop(key, None)
            else:
                arguments[key] = value
        else:
            kind = arguments.get(TYPE, "classic") if link.is_rabbitmq else None
            return Queue(
                name,
                link.vhost,
                kind,
                arguments,
                **flags,
                policy_is_known=False,
                is_read_over_amqp=True,
            )
    return None


async def type_by_subscribing(link: Link, name: str) -> str | None:
    """Needs only the read permission: the refusal of a stream argument names the queue's type."""
    if link.is_rabbitmq and link.version >= (3, 10):
        try:
            async with link.borrowed() as channel:
                await channel.consume(name, lambda _: None, arguments={"x-stream-offset": "next"})
        except Conflict as conflict:
            if found := re.search(r"of queue type rabbit_(classic|quorum)_queue$", conflict.cause):
                return found[1]
    return None


def _value(text: str | None, kind: str | None) -> Any:
    if text is None or kind == "longstr":
        return text
    if text in ("true", "false"):
        return text == "true"
    return int(text) if re.fullmatch(r"-?[0-9]+", text) else text
