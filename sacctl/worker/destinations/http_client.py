"""One connection to an HTTP service, whose request can be cut off at any moment."""

import asyncio
import os
import socket
import ssl
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

import h11

from sacctl.host.clock import clock
from sacctl.host.loop import in_thread
from sacctl.worker.destinations.posting import Headers, Service

CONNECT_PATIENCE = 5.0
ONE_WRITE = 8192
"""The kernel accepts this many bytes in one write, if the connection has nothing else to send."""
SEND_POLL = 0.002
KEEPALIVE = 10
"""Seconds between probes. A request may stay open for long, and its service's host may vanish."""
_RESET_ON_CLOSE, _FLUSH_ON_CLOSE = struct.pack("ii", 1, 0), struct.pack("ii", 0, 0)


@dataclass(slots=True)
class Response:
    status: int
    headers: Headers


@dataclass(slots=True)
class NoResponse:
    cause: str
    """Completes the sentence "the service ...". It never quotes what the service has sent."""
    was_stale: bool = False
    """Whether a reused connection closed with no answer, as happens at an idle timeout."""


class NotConnected(Exception):
    """No connection could be made. The exception's text says why."""


class HttpConnection(asyncio.Protocol):
    _tcp: asyncio.Transport
    _transport: asyncio.Transport
    """What requests are written to: `_tcp` itself, or TLS on top of it."""

    def __init__(self) -> None:
        self.is_open, self.idle_since = True, 0.0
        self._http = h11.Connection(h11.CLIENT)
        self._on_end: Callable[[Response | NoResponse], None] | None = None
        self._answer: Response | None = None
        self._has_heard = self._is_sent = False

    def post(
        self,
        target: bytes,
        headers: Headers,
        body: bytes,
        may_send: Callable[[], bool],
        on_end: Callable[[Response | NoResponse], None],
        method: bytes = b"POST",
    ) -> None:
        """Send a request if `may_send()`. A large one is completed only if that is still true."""
        headers = [*headers, (b"Content-Length", b"%d" % len(body))]
        head = self._http.send(h11.Request(method=method, target=target, headers=headers))
        self._http.send_with_data_passthrough(h11.Data(body))
        self._http.send(h11.EndOfMessage())
        self._on_end, self._answer, self._has_heard = on_end, None, False
        request = head + body
        self._is_sent = len(request) <= ONE_WRITE
        if not may_send():
            return
        if self._is_sent:
            self._write_end(request, may_send)
        else:
            # Keep the last byte back, as asyncio would send its buffer even after a freeze.
            self._transport.write(memoryview(request)[:-1])
            asyncio.get_running_loop().call_soon(self._complete, request[-1:], may_send)

    def _complete(self, rest: bytes, may_send: Callable[[], bool]) -> None:
        if not self.is_open or self._transport.is_closing() or not may_send():
            return
        if self._tcp.get_write_buffer_size() or self._transport.get_write_buffer_size():
            asyncio.get_running_loop().call_later(SEND_POLL, self._complete, rest, may_send)
        elif rest:
            self._write_end(rest, may_send)
            self._complete(b"", may_send)
        else:
            self._is_sent = True
            self._end_if_answered()

    def _write_end(self, end: bytes, may_send: Callable[[], bool]) -> None:
        """Send the end of a request, so that it cannot go out late if this process is frozen.

        TCP_CORK makes the kernel delay the last packet, by about 0.2 s at most. If we were frozen
        before the write, the check below discards it. If we freeze later, the kernel sends it.
        """
        self._set_option(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
        self._transport.write(end)
        if may_send():
            self._set_option(socket.IPPROTO_TCP, socket.TCP_CORK, 0)
        else:
            self.abort()

    async def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        loop = asyncio.get_running_loop()
        secured = await loop.start_tls(self._tcp, self, context, server_hostname=host)
        if secured is None:
            raise ConnectionResetError
        self._transport = secured

    def abort(self) -> None:
        """Nothing more is sent or reported. The socket closes in the loop's next round."""
        self.is_open, self._on_end = False, None
        self._tcp.abort()

    def close(self) -> None:
        """Close without a reset. This is for a connection with no request under way."""
        if self.is_open:
            self._set_option(socket.SOL_SOCKET, socket.SO_LINGER, _FLUSH_ON_CLOSE)
            self._transport.close()
            self.abort()  # There is no need to wait for the other side's end of TLS.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._tcp = self._transport = cast(asyncio.Transport, transport)
        # Otherwise the kernel would go on sending a request after an abort, or after our death.
        self._set_option(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self._set_option(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL:
            self._set_option(socket.IPPROTO_TCP, option, KEEPALIVE)

    def data_received(self, data: bytes) -> None:
        if self._on_end is None:
            self.close()  # Unrequested data must not be taken for the next answer.
            return
        self._has_heard = True
        self._read(data)

    def eof_received(self) -> None:
        if self._on_end and self._answer:
            self._read(b"")  # This ends an answer that states no length.
        self.connection_lost(None)

    def connection_lost(self, error: Exception | None) -> None:
        if self._on_end is None:
            self.close()
        elif self._has_heard:
            self._fail("closed the connection before the request and its answer were complete")
        else:
            detail = f" ({_describe(error)})" if isinstance(error, ssl.SSLError) else ""
            self._fail(f"closed the connection with no answer{detail}", self.idle_since > 0)

    def _read(self, data: bytes) -> None:
        http = self._http
        http.receive_data(data)
        try:
            while http.their_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
                event = http.next_event()
                if event is h11.NEED_DATA:
                    return
                if type(event) is h11.Response:
                    self._answer = Response(event.status_code, list(event.headers))
        except h11.RemoteProtocolError:
            self._fail("broke off its answer" if self._answer else "did not answer in HTTP/1.1")
        else:
            self._end_if_answered()

    def _end_if_answered(self) -> None:
        http, answer, on_end = self._http, self._answer, self._on_end
        if not (on_end and answer) or http.their_state is h11.SEND_BODY:
            return
        if not self._is_sent and answer.status < 300:
            return  # The service may answer 2xx first, and read the body afterwards.
        self._on_end = None
        if not self._is_sent:
            self.abort()
        elif http.their_state is http.our_state is h11.DONE and http.trailing_data == (b"", False):
            http.start_next_cycle()
            self.idle_since = clock()
        else:
            self.close()
        on_end(answer)

    def _fail(self, cause: str, was_stale: bool = False) -> None:
        on_end = self._on_end
        self.abort()
        if on_end:
            on_end(NoResponse(cause, was_stale))

    def _set_option(self, level: int, option: int, value: int | bytes) -> None:
        with suppress(OSError):  # The socket is closed already.
            self._tcp.get_extra_info("socket").setsockopt(level, option, value)


def system_trust() -> ssl.SSLContext:
    context = ssl.create_default_context()
    # Python 3.13 changed both defaults, and with them which private CAs it accepts.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


async def connect(service: Service, tls: ssl.SSLContext | None) -> HttpConnection:
    """Connect to the first of the service's addresses that works. Raises NotConnected."""
    try:
        async with asyncio.timeout(2 * CONNECT_PATIENCE):
            found = await in_thread(
                socket.getaddrinfo, service.host, service.port, 0, socket.SOCK_STREAM
            )
    except OSError as error:
        raise NotConnected(f"its name is not found ({_describe(error)})") from None
    causes = []
    for family, *_, address in found:
        try:
            async with asyncio.timeout(CONNECT_PATIENCE):
                return await _connect_to(family, address, service.host, tls)
        except OSError as error:
            causes.append(_describe(error))
    raise NotConnected(", and ".join(dict.fromkeys(causes)))


async def _connect_to(
    family: int, address: tuple[object, ...], host: str, tls: ssl.SSLContext | None
) -> HttpConnection:
    loop, connection = asyncio.get_running_loop(), HttpConnection()
    ours = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        ours.setblocking(False)
        await loop.sock_connect(ours, address)
    except BaseException:
        ours.close()
        raise
    await loop.create_connection(lambda: connection, sock=ours)
    if tls:
        await connection.start_tls(tls, host)
    if not connection.is_open:
        raise ConnectionResetError
    return connection


def _describe(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted: {error.verify_message}"
    if isinstance(error, ssl.SSLError):
        reason = getattr(error, "reason", None) or "closed by the service"
        return f"TLS failed: {reason.lower().replace('_', ' ')}"
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, socket.gaierror):
        return str(error.strerror).lower()
    return os.strerror(error.errno).lower() if error.errno else "it closed the connection at once"
