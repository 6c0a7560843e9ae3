"""pika on an asyncio transport. Everything that touches pika's private parts is in this file.

pika runs the handshake, the heartbeats and every request. Messages bypass it, as it drops
deeply nested headers, caps bodies below what a broker accepts, and cancels before it closes.
"""

import asyncio
import struct
from collections.abc import Callable
from typing import Any, cast

import pika.channel
import pika.connection
import pika.exceptions
import pika.frame

from sacctl.broker import properties
from sacctl.host.clock import clock
from sacctl.rabbit.messages import Delivery

_FRAME = struct.Struct(">BHI")
_FRAME_END = b"\xce"
_METHOD, _HEADER, _BODY, _HEARTBEAT = 1, 2, 3, 8
_PUBLISH, _RETURN, _DELIVER = b"\0\x3c\0\x28", b"\0\x3c\0\x32", b"\0\x3c\0\x3c"
_ACK_FRAME = struct.Struct(">BHIHHQBB")
_CONTENT_HEADER = struct.Struct(">BHIHHQ")
_TAG_AND_FLAG = struct.Struct(">Q?")

RETURNED = 0
"""The tag of a `Delivery` that is our own message, which the broker could not route."""
Receiver = Callable[[list[Delivery]], None]


class _Channel(pika.channel.Channel):
    def basic_cancel(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: pika's close() calls this, and a cancel lets the standby overtake us."""


class _Connection(pika.connection.Connection):
    def __init__(
        self, transport: asyncio.Transport, parameters: pika.connection.Parameters, wire: "Wire"
    ) -> None:
        self._transport = transport
        super().__init__(parameters, wire.on_open, wire.on_end, wire.on_end, False)
        self._on_stream_connected()

    def _create_channel(self, channel_number: int, on_open_callback: Any) -> _Channel:
        return _Channel(self, channel_number, on_open_callback)

    def _adapter_call_later(self, delay: float, callback: Callable[[], Any]) -> object:
        return asyncio.get_running_loop().call_later(delay, callback)

    def _adapter_remove_timeout(self, timeout_id: object) -> None:
        cast(asyncio.TimerHandle, timeout_id).cancel()

    def _adapter_add_callback_threadsafe(self, callback: Callable[..., Any]) -> None:
        raise NotImplementedError("a connection is used from its own loop alone")

    def _adapter_connect_stream(self) -> None:
        raise NotImplementedError("asyncio connects the stream")

    def _adapter_disconnect_stream(self) -> None:
        self._transport.abort()

    def _adapter_emit_data(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)


class Wire(asyncio.Protocol):
    def __init__(
        self,
        parameters: pika.connection.Parameters,
        on_open: Callable[[object], None],
        on_end: Callable[[object, BaseException], None],
    ) -> None:
        self.on_open, self.on_end = on_open, on_end
        self.receivers: dict[int, Receiver] = {}
        self.partial_reads = 0
        """How many reads have ended in the middle of a message."""
        self._parameters = parameters
        self._unread = b""
        self._arriving: dict[int, _Arriving] = {}

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.connection = _Connection(self.transport, self._parameters, self)

    def connection_lost(self, exc: Exception | None) -> None:
        if exc is not None:
            self.on_end(self, exc)
        known = self.connection._error
        self.connection._on_stream_terminated(known or pika.exceptions.StreamLostError())

    def data_received(self, data: bytes) -> None:
        now = clock()
        self.connection.bytes_received += len(data)
        if self._unread:
            data = self._unread + data
        arrived: dict[int, list[Delivery]] = {}
        others = []
        start, size = 0, len(data)
        while start + 7 <= size:
            kind, channel, length = _FRAME.unpack_from(data, start)
            if kind > _HEARTBEAT:
                self.on_end(self, pika.exceptions.IncompatibleProtocolError())
                return
            end = start + 7 + length
            if end >= size:
                break
            if kind == _METHOD and data[start + 7 : start + 11] in (_DELIVER, _RETURN):
                self._arriving[channel] = _Arriving(data[start + 7 : end])
            elif kind in (_HEADER, _BODY):
                if delivery := self._arriving[channel].add(kind, data[start + 7 : end], now):
                    del self._arriving[channel]
                    if delivery.tag != RETURNED:
                        arrived.setdefault(channel, []).append(delivery)
                    elif receiver := self.receivers.get(channel):
                        receiver([delivery])
            else:
                others.append(data[start : end + 1])
            start = end + 1
        self._unread = data[start:]
        if self._arriving:
            self.partial_reads += 1
        # Handle a close or a cancel first, so that no delivery from the same read is started.
        if others:
            self.connection._on_data_available(b"".join(others))
        for channel, deliveries in arrived.items():
            if (receiver := self.receivers.get(channel)) and not self.transport.is_closing():
                receiver(deliveries)

    def send(self, frames: bytes) -> None:
        self.connection._adapter_emit_data(frames)

    @property
    def room_for_properties(self) -> int:
        """A message's properties have to fit into one frame."""
        return int(self.connection._body_max_length) - 12

    def publish_frames(
        self, channel: int, exchange: str, key: str, mandatory: bool, props: bytes, body: bytes
    ) -> bytes:
        method = b"%b\0\0%b%b%c" % (_PUBLISH, _short(exchange), _short(key), mandatory)
        frames = [
            _FRAME.pack(_METHOD, channel, len(method)),
            method,
            _FRAME_END,
            _CONTENT_HEADER.pack(_HEADER, channel, 12 + len(props), 60, 0, len(body)),
            props,
            _FRAME_END,
        ]
        room = self.connection._body_max_length
        for start in range(0, len(body), room):
            part = body[start : start + room]
            frames += _FRAME.pack(_BODY, channel, len(part)), part, _FRAME_END
        return b"".join(frames)


def ack_frame(channel: int, tag: int, and_earlier: bool) -> bytes:
    return _ACK_FRAME.pack(_METHOD, channel, 13, 60, 80, tag, and_earlier, _FRAME_END[0])


def method_frames(channel: int, *methods: Any) -> bytes:
    """Frames that can be sent together, where pika would wait for each answer in turn."""
    return b"".join(pika.frame.Method(channel, method).marshal() for method in methods)


class _Arriving:
    """A message whose frames are still coming in."""

    __slots__ = "method", "missing", "parts", "wire_properties"

    def __init__(self, method: bytes) -> None:
        self.method = method
        self.parts: list[bytes] = []

    def add(self, kind: int, payload: bytes, now: float) -> Delivery | None:
        if kind == _HEADER:
            self.missing = int.from_bytes(payload[4:12])
            self.wire_properties = payload[12:]
        else:
            self.missing -= len(payload)
            self.parts.append(payload)
        if self.missing:
            return None
        method = self.method
        if method[:4] == _DELIVER:
            at = 5 + method[4]
            tag, redelivered = _TAG_AND_FLAG.unpack_from(method, at)
            at += 9
        else:
            tag, redelivered, at = RETURNED, False, 7 + method[6]
        key_at = at + 1 + method[at]
        headers, others = properties.decode(self.wire_properties)
        return Delivery(
            tag,
            redelivered,
            properties.as_text(method[at + 1 : key_at]),
            properties.as_text(method[key_at + 1 :]),
            headers,
            others,
            self.wire_properties,
            b"".join(self.parts),
            now,
        )


def _short(text: str) -> bytes:
    raw = text.encode()
    return b"%c%b" % (len(raw), raw)
