"""The loopback port that a user's consumer connects to, where the drill overhears it.

It sits between the consumer and the relay, so latency and a cut do not delay what it hears.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from sacctl.drill.overhearing import Overhearing


class Wiretap:
    port: int

    def __init__(self, relay_port: int, overhear: Callable[[], Overhearing]) -> None:
        self._relay_port, self._overhear = relay_port, overhear
        self._writers: set[asyncio.StreamWriter] = set()

    async def open(self) -> None:
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]

    def close(self) -> None:
        self._server.close()
        for writer in self._writers:
            writer.transport.abort()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        overhearing, ends = self._overhear(), [writer]
        with suppress(OSError, asyncio.CancelledError):
            far_reader, far = await asyncio.open_connection("127.0.0.1", self._relay_port)
            ends.append(far)
            self._writers.update(ends)
            await asyncio.gather(
                _pump(reader, far, overhearing.from_client),
                _pump(far_reader, writer, overhearing.from_broker),
            )
        for end in ends:
            self._writers.discard(end)
            end.close()


async def _pump(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, hear: Callable[[bytes], bytes]
) -> None:
    with suppress(OSError):
        while data := await reader.read(256 * 1024):
            writer.write(hear(data))
            await writer.drain()
    writer.close()
