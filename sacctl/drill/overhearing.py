"""Decodes another program's AMQP 0-9-1 traffic, to see what it does with one queue."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Protocol

from pika import exceptions, spec

from sacctl.drill.conduct import Act, TheirDeclaration

_GREETING = b"AMQP\0\0\x09\x01"
_FRAME = struct.Struct(">BHI")
_METHOD, _BODY = 1, 3
_METHOD_ID = 4
_PASSIVE = 1
"""The passive bit, in the flags that follow the name in a queue.declare."""
_AMQP: Any = spec
_BASIC = _AMQP.Basic
_OF_INTEREST = {
    method.INDEX.to_bytes(_METHOD_ID): method
    for method in (
        *(_AMQP.Channel.Open, _AMQP.Queue.Declare, _BASIC.Consume, _BASIC.Cancel, _BASIC.Deliver),
        *(_BASIC.Ack, _BASIC.Nack, _BASIC.Reject, _BASIC.Recover),
    )
}


class Listener(Protocol):
    def declared(self, declared: TheirDeclaration) -> None: ...

    def subscribed(self) -> int:
        """Return a number for the new subscription."""

    def delivered(self, subscription: int, body: bytes) -> Callable[[Act], None] | None:
        """Return what to call when the message is settled, or None to ignore the message."""

    def cancelled(self, subscription: int) -> None: ...


@dataclass
class _Channel:
    subscription: int | None = None
    acks_on_delivery: bool = False
    consumer_tag: str | None = None
    arriving: Any = None
    """The basic.deliver whose body comes next."""
    unsettled: dict[int, Callable[[Act], None]] = field(default_factory=dict)


class Overhearing:
    """Follows one connection. Any protocol but AMQP 0-9-1 passes through unread."""

    def __init__(self, queue: str, listener: Listener) -> None:
        self._queue, self._listener = queue, listener
        self._is_readable: bool | None = None
        self._from_client, self._from_broker = bytearray(), bytearray()
        self._channels: dict[int, _Channel] = {}

    def from_client(self, data: bytes) -> bytes:
        """Return the bytes to forward, unchanged except that the queue's declare is passive."""
        if self._is_readable is False:
            return data
        self._from_client += data
        onward = bytearray()
        if self._is_readable is None:
            if len(self._from_client) < len(_GREETING):
                return b""
            self._is_readable = self._from_client.startswith(_GREETING)
            if not self._is_readable:
                return bytes(self._from_client)
            onward += _GREETING
            del self._from_client[: len(_GREETING)]
        for kind, number, frame in _take_frames(self._from_client):
            method = _method_in(kind, frame)
            if isinstance(method, _AMQP.Queue.Declare):
                self._hear_declare(method, frame)
            elif isinstance(method, _AMQP.Channel.Open):
                self._channels[number] = _Channel()
            elif method and number in self._channels:
                self._hear(method, self._channels[number])
            onward += frame
        return bytes(onward)

    def from_broker(self, data: bytes) -> bytes:
        if self._is_readable:
            self._from_broker += data
            for kind, number, frame in _take_frames(self._from_broker):
                channel = self._channels.get(number, _Channel())
                if kind == _METHOD:
                    method = _method_in(kind, frame)
                    channel.arriving = method if isinstance(method, _BASIC.Deliver) else None
                elif kind == _BODY and channel.arriving:
                    self._hear_delivery(channel, bytes(frame[_FRAME.size : -1]))
        return data

    def _hear_declare(self, method: Any, frame: bytearray) -> None:
        if method.queue == self._queue and not method.passive:
            name_at = _FRAME.size + _METHOD_ID + 2
            frame[name_at + 1 + frame[name_at]] |= _PASSIVE
            flags = method.durable, method.exclusive, method.auto_delete
            self._listener.declared(TheirDeclaration(method.arguments or {}, *flags))

    def _hear_delivery(self, channel: _Channel, body: bytes) -> None:
        method, channel.arriving = channel.arriving, None
        if channel.subscription is None:
            return
        if settle := self._listener.delivered(channel.subscription, body):
            channel.consumer_tag = method.consumer_tag
            if channel.acks_on_delivery:
                settle("auto-ack")
            else:
                channel.unsettled[method.delivery_tag] = settle

    def _hear(self, method: Any, channel: _Channel) -> None:
        if isinstance(method, _BASIC.Consume):
            if method.queue == self._queue:
                channel.subscription = self._listener.subscribed()
                channel.acks_on_delivery, channel.consumer_tag = method.no_ack, None
        elif isinstance(method, _BASIC.Cancel):
            if channel.subscription is not None and method.consumer_tag == channel.consumer_tag:
                self._listener.cancelled(channel.subscription)
        else:
            act: Act = "ack"
            if not isinstance(method, _BASIC.Ack):
                act = "requeue" if method.requeue else "reject"
            for tag in _settled_by(method, channel):
                if settle := channel.unsettled.pop(tag, None):
                    settle(act)


def _settled_by(method: Any, channel: _Channel) -> list[int]:
    if isinstance(method, _BASIC.Recover):
        return list(channel.unsettled) if method.requeue else []
    last = method.delivery_tag
    if getattr(method, "multiple", False):
        return list(takewhile(lambda tag: tag <= last or not last, channel.unsettled))
    return [last]


def _take_frames(unread: bytearray) -> Iterator[tuple[int, int, bytearray]]:
    """Each whole frame with its kind and channel. The rest stays for the next read."""
    while len(unread) >= _FRAME.size:
        kind, channel, length = _FRAME.unpack_from(unread)
        size = _FRAME.size + length + 1
        if len(unread) < size:
            return
        frame = unread[:size]
        del unread[:size]
        yield kind, channel, frame


def _method_in(kind: int, frame: bytearray) -> Any:
    """None for a frame of no interest, or a malformed one, which is left to the broker."""
    payload = bytes(frame[_FRAME.size : -1]) if kind == _METHOD else b""
    if (method := _OF_INTEREST.get(payload[:_METHOD_ID])) is None:
        return None
    try:
        return method().decode(payload, _METHOD_ID)
    except (exceptions.AMQPError, struct.error, IndexError, ValueError):
        return None
