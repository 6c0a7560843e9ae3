"""A connection for requests that can cost their connection.

Subscribing to a quorum queue that is being deleted or made does. On the worker's own connection,
that would end its turn, and with it the only copies of the held messages.
"""

import asyncio

from sacctl.broker.gateway import Gateway
from sacctl.broker.link import Link
from sacctl.worker.options import Options


class SpareLink:
    def __init__(self, options: Options) -> None:
        self._options, self._opening = options, asyncio.Lock()
        self._link: Link | None = None

    async def beside(self, main: Link) -> Link:
        async with self._opening:
            if self._link is None or self._link.failure:
                purpose = f"sacctl checking for {self._options.identity.name}"
                self._link = await Gateway(main.broker).connect(
                    purpose, self._options.heartbeat, main.index
                )
            return self._link

    async def close(self) -> None:
        link, self._link = self._link, None
        if link:
            await link.close()
