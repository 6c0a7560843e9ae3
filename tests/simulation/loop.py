"""An event loop that jumps over waits, and whose connections stay in memory."""

import asyncio
import contextvars
import selectors
from collections import deque

LATENCY = 0.005
"""One way. A distant broker is polled less often, which keeps the simulation quick."""


class _NeverWaiting(selectors.SelectSelector):
    now = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "nothing will ever happen"
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self, connect):
        """`connect` gets each new connection's protocol, and returns its transport."""
        self._clock, self._connect = _NeverWaiting(), connect
        self.outside = contextvars.Context()
        """The context for what belongs to no simulated process."""
        super().__init__(self._clock)

    def time(self):
        return self._clock.now

    async def create_connection(self, protocol_factory, *address, **options):
        await asyncio.sleep(2 * LATENCY)
        protocol = protocol_factory()
        transport = self._connect(protocol)
        protocol.connection_made(transport)
        return transport, protocol


class Pipe:
    """One direction of a connection. None stands for its end."""

    def __init__(self, loop, context, receive):
        self._loop, self._context, self._receive = loop, context, receive
        self._in_flight, self._is_paused = deque(), False

    def write(self, data):
        self._in_flight.append((self._loop.time() + LATENCY, data))
        if len(self._in_flight) == 1:
            self._schedule()

    def pause(self, is_paused):
        was_paused, self._is_paused = self._is_paused, is_paused
        if was_paused and not is_paused:
            self._schedule()

    def _schedule(self):
        if self._in_flight:
            self._loop.call_at(self._in_flight[0][0], self._arrive, context=self._context)

    def _arrive(self):
        now = self._loop.time() + 1e-9
        while self._in_flight and not self._is_paused:
            if self._in_flight[0][0] > now:
                return self._schedule()
            self._receive(self._in_flight.popleft()[1])
        return None


class Transport(asyncio.Transport):
    """The client's end. `down` is for the broker to write to."""

    def __init__(self, loop, protocol, port, on_data, on_end):
        super().__init__({"sockname": ("127.0.0.1", port)})
        self._loop, self._protocol, self._is_closing = loop, protocol, False
        self._context = contextvars.copy_context()
        self._up = Pipe(loop, loop.outside, lambda data: on_data(data) if data else on_end())
        self.down = Pipe(loop, self._context, self._receive)

    def write(self, data):
        if data and not self._is_closing:
            self._up.write(bytes(data))

    def is_closing(self):
        return self._is_closing

    def pause_reading(self):
        self.down.pause(True)

    def resume_reading(self):
        self.down.pause(False)

    def abort(self):
        if not self._is_closing:
            self._is_closing = True
            self._up.write(None)
            self._loop.call_soon(self._protocol.connection_lost, None, context=self._context)

    def _receive(self, data):
        if data is None:
            self.abort()
        elif not self._is_closing:
            self._protocol.data_received(data)
