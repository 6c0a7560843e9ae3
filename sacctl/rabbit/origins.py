"""Which queue a message in a dead-letter or error queue belongs to."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from urllib.parse import unquote

import msgspec

from sacctl.rabbit.messages import Death, Delivery, all_deaths, short_text

FAILED = "failed"
"""The reason where a framework gave up on a message. All others are RabbitMQ's."""
_REJECTIONS = "rejected", "delivery_limit"
_WRAPPER_TYPES = "EasyNetQ.SystemMessages.Error,", "EasyNetQ.SystemMessages.Error:"
_MASSTRANSIT_ADDRESS = re.compile(r"(?:rabbitmq|amqp)s?://[^/?]+/(?:[^/?]+/)?([^/?]+)(?:\?.*)?")
_WOLVERINE_ADDRESS = re.compile(r"rabbitmq://queue/([^?]+)(?:\?.*)?")


@dataclass(frozen=True)
class Origin:
    queue: str | None
    reason: str | None
    routing_key: str | None
    """The routing key to replay the message with."""
    exchange: str | None = None
    """Set in place of `queue` where only the exchange and the key were recorded."""
    is_wrapped: bool = False
    """The body is a framework's report on the message, so it must not be sent as it is."""
    rejected_before: Death | None = None
    """After an expiry, the one other queue that had rejected it, as in a retry loop."""
    candidates: frozenset[str] = frozenset()
    """If the queue is not known, every queue that one of the message's records names."""


def origin_of(message: Delivery) -> Origin | None:
    """Where a message failed. None if its headers disagree, as we cannot tell which are newest."""
    if str(message.properties.get("type")).startswith(_WRAPPER_TYPES):
        return _easynetq(message.body)
    if (deaths := all_deaths(message.headers)) is None:
        return None
    claims = _claims(message)
    if not claims:
        return replace(_place_of(deaths[0]), rejected_before=_rejection(deaths)) if deaths else None
    claim, *others = claims.values()
    if claim is None or any(not other or other.queue != claim.queue for other in others):
        return None
    return _reconciled(claim, deaths) if deaths else claim


def records_of(message: Delivery) -> tuple[list[Origin | None], list[Origin]]:
    """The origin by each framework's headers (None if unreadable) and by each death, last first."""
    deaths = all_deaths(message.headers) or []
    return list(_claims(message).values()), [_place_of(death) for death in deaths]


def stale_headers(message: Delivery) -> frozenset[str]:
    """The names of the frameworks' failure headers, which would mask the next failure's origin."""
    patterns = [_FRAMEWORKS[header][1] for header, claim in _claims(message).items() if claim]
    return frozenset(name for each in patterns for name in filter(each.fullmatch, message.headers))


def _place_of(death: Death) -> Origin:
    return Origin(death.queue, death.reason, death.routing_key)


def _rejection(deaths: list[Death]) -> Death | None:
    rejections = {death.queue: death for death in deaths if death.reason in _REJECTIONS}
    if deaths[0].reason != "expired" or len(rejections) != 1 or deaths[0].queue in rejections:
        return None
    return rejections.popitem()[1]


def _reconciled(claim: Origin, deaths: list[Death]) -> Origin | None:
    """The claim stands if it names the last death's queue, or the one that a retry loop serves."""
    last = deaths[0]
    if claim.queue == last.queue:
        return _place_of(last)
    death = _rejection(deaths) or last
    if claim.queue == death.queue:
        return replace(claim, routing_key=death.routing_key)
    is_same_route = (claim.exchange, claim.routing_key) == (death.exchange, death.routing_key)
    return claim if claim.exchange and is_same_route else None


def _claims(message: Delivery) -> dict[str, Origin | None]:
    """What each framework that left its header says. None where that cannot be read."""
    return {
        header: read(message, header)
        for header, (read, _) in _FRAMEWORKS.items()
        if header in message.headers
    }


def _named(message: Delivery, header: str, address: re.Pattern[str] | None = None) -> Origin | None:
    """Read a header that names the queue. No routing key is recorded, so use the queue's name."""
    queue = short_text(message.headers[header])
    if queue and address:
        found = address.fullmatch(queue)
        queue = short_text(unquote(found[1], errors="surrogateescape")) if found else None
    return Origin(queue, FAILED, queue) if queue else None


def _masstransit(message: Delivery, header: str) -> Origin | None:
    if short_text(message.headers.get("MT-Reason", "fault")) != "fault":
        return None  # An endpoint has skipped it since, and that records no address.
    origin = _named(message, header, _MASSTRANSIT_ADDRESS)
    return origin and replace(origin, routing_key=short_text(message.routing_key))


def _spring(message: Delivery, header: str) -> Origin | None:
    if "CC" in message.headers:
        return None  # Any of those keys may have taken it to the queue.
    exchange = short_text(message.headers.get("x-original-exchange", ""))
    return _routed(exchange, short_text(message.headers[header]))


def _routed(exchange: str | None, key: str | None) -> Origin | None:
    if exchange and key is not None:
        return Origin(None, FAILED, key, exchange)
    return Origin(key, FAILED, key) if exchange == "" and key else None


class _Wrapper(msgspec.Struct, rename="pascal"):
    queue: str | None = None
    routing_key: str | None = None


def _easynetq(body: bytes) -> Origin:
    """Always gives a wrapped origin, even with no queue: `x-death` would describe the wrapper."""
    try:
        wrapper = msgspec.json.decode(body, type=_Wrapper)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        wrapper = _Wrapper()
    queue = short_text(wrapper.queue) or None
    return Origin(queue, FAILED, short_text(wrapper.routing_key), is_wrapped=True)


_FRAMEWORKS: dict[str, tuple[Callable[[Delivery, str], Origin | None], re.Pattern[str]]] = {
    "NServiceBus.FailedQ": (
        _named,
        re.compile(r"NServiceBus\.(FailedQ|TimeOfFailure|Retries.*|ExceptionInfo\..*)"),
    ),
    "rbs2-source-queue": (_named, re.compile("rbs2-(source-queue|error-details|delivery-count)")),
    "x-original-routingKey": (
        _spring,
        re.compile("x-original-(exchange|routingKey)|x-exception-(message|stacktrace)"),
    ),
    # MT-Fault-Address is the sender's, and says where to report a fault.
    "MT-Fault-InputAddress": (_masstransit, re.compile("MT-Reason|MT-Fault-(?!Address$).*")),
    "original-destination": (
        partial(_named, address=_WOLVERINE_ADDRESS),
        re.compile("original-destination|failed-at|exception-(type|message|stack)"),
    ),
}
"""By the header that holds the origin: how to read it, and the framework's failure notes."""
