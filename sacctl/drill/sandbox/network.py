"""The links between a sandbox's nodes, which can be silenced without root.

An Erlang node asks a port mapper where another node listens. Each node here has a mapper of its
own, which answers with a relay's port.
"""

from collections.abc import Iterable
from functools import partial
from itertools import permutations

from sacctl.drill.sandbox.relay import Relay

_PORT_FOUND = b"w\0"
"""How epmd's PORT2_RESP starts. The port follows, in two bytes."""


class Network:
    """Nodes are known by the port on which they listen for each other."""

    def __init__(self, epmd_port: int, nodes: list[int]) -> None:
        self._epmd_port = epmd_port
        self._links = {pair: Relay("127.0.0.1", pair[1]) for pair in permutations(nodes, 2)}
        self._mappers = {
            node: Relay("127.0.0.1", epmd_port, tap=partial(self._redirect, node)) for node in nodes
        }
        self._cut_off: set[int] = set()

    async def open(self) -> None:
        for relay in *self._links.values(), *self._mappers.values():
            await relay.open()

    def mapper_port(self, node: int) -> int:
        return self._mappers[node].port

    def cut(self, nodes: Iterable[int]) -> None:
        self._cut_off.update(nodes)
        self._apply()

    def mend(self, nodes: Iterable[int]) -> None:
        self._cut_off.difference_update(nodes)
        self._apply()

    def _apply(self) -> None:
        for ends, link in self._links.items():
            if self._cut_off.isdisjoint(ends):
                link.mend()
            else:
                link.cut()

    def _redirect(self, asking: int, reply: bytes) -> bytes:
        # The list of names starts with the mapper's own port, which the node checks.
        if reply.startswith(self._epmd_port.to_bytes(4)):
            return self.mapper_port(asking).to_bytes(4) + reply[4:]
        link = self._links.get((asking, int.from_bytes(reply[2:4])))
        if link and reply.startswith(_PORT_FOUND):
            return _PORT_FOUND + link.port.to_bytes(2) + reply[4:]
        return reply
