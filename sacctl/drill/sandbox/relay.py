"""A loopback relay, whose network can be slow or go silent."""

import asyncio
import ssl
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

Filter = Callable[[bytes], bytes]
"""Sees what one side sends, and returns what the other gets."""

_CHUNKS_IN_FLIGHT = 256


class Relay:
    port: int

    def __init__(
        self,
        host: str,
        port: int,
        tls: ssl.SSLContext | None = None,
        server_name: str | None = None,
        filters: Callable[[], tuple[Filter, Filter]] = lambda: (bytes, bytes),
    ) -> None:
        """`filters` is called for each connection, and returns the client's and the server's."""
        self.latency = 0.0
        """The added delay in seconds, in each direction."""
        self._upstream = host, port
        self._tls, self._server_name = tls, server_name if tls else None
        self._filters = filters
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._writers: set[asyncio.StreamWriter] = set()

    async def open(self) -> None:
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]

    def cut(self) -> None:
        """Pass nothing on in either direction, not even that one side has closed."""
        self._flowing.clear()

    def mend(self) -> None:
        self._flowing.set()

    def close(self) -> None:
        self._server.close()
        self.mend()
        for writer in self._writers:
            writer.transport.abort()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ends, (from_client, from_server) = [writer], self._filters()
        with suppress(OSError, asyncio.CancelledError):
            await self._flowing.wait()
            far_reader, far = await asyncio.open_connection(
                *self._upstream, ssl=self._tls, server_hostname=self._server_name
            )
            ends.append(far)
            self._writers.update(ends)
            await asyncio.gather(
                self._pump(reader, far, from_client), self._pump(far_reader, writer, from_server)
            )
        for end in ends:
            self._writers.discard(end)
            end.close()

    async def _pump(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, rewrite: Filter
    ) -> None:
        in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(_CHUNKS_IN_FLIGHT)

        async def take() -> None:
            with suppress(OSError):
                while data := await reader.read(256 * 1024):
                    await in_flight.put((monotonic() + self.latency, data))
            await in_flight.put((monotonic() + self.latency, b""))

        taking = asyncio.create_task(take())
        try:
            with suppress(OSError):
                while data := await self._arrival(*await in_flight.get()):
                    writer.write(rewrite(data))
                    await writer.drain()
        finally:
            taking.cancel()
        writer.close()

    async def _arrival(self, due: float, data: bytes) -> bytes:
        if (early := due - monotonic()) > 0:
            await asyncio.sleep(early)
        await self._flowing.wait()
        return data
