"""A loopback relay between a worker and a node, whose network can go silent."""

import asyncio
import ssl
from contextlib import suppress

from sacctl.core.endpoints import Node


class Relay:
    port: int

    def __init__(self, upstream: Node, tls: ssl.SSLContext | None = None) -> None:
        self.delivered = 0
        """Bytes passed down to the worker, which show the node that it consumes from."""
        self._upstream = upstream
        self._tls = tls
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
        ends = [writer]
        with suppress(OSError, asyncio.CancelledError):
            await self._flowing.wait()
            node = self._upstream
            far_reader, far = await asyncio.open_connection(node.host, node.port, ssl=self._tls)
            ends.append(far)
            self._writers.update(ends)
            await asyncio.gather(self._pump(reader, far, 0), self._pump(far_reader, writer, 1))
        for end in ends:
            self._writers.discard(end)
            end.close()

    async def _pump(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, weight: int
    ) -> None:
        with suppress(OSError):
            while data := await reader.read(256 * 1024):
                await self._flowing.wait()
                self.delivered += weight * len(data)
                writer.write(data)
                await writer.drain()
        await self._flowing.wait()
        writer.close()
