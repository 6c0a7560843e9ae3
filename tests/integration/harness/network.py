"""Loopback ports, and a bad network in front of one."""

import socket
import threading
import time
from contextlib import suppress
from itertools import cycle
from queue import Queue

from sacctl.drill.sandbox.nodes import Ports

_PORTS = Ports()


def free_port():
    """It stays free: no outgoing connection, sandbox or other test process can be given it."""
    return _PORTS.take(range(22000, 26000))


def no_api():
    return {"SACCTL_API": f"http://127.0.0.1:{free_port()}"}


class Relay:
    """A TCP relay whose network can be slow, or go silent."""

    def __init__(self, *ports, latency=0, bytes_per_second=None):
        """With several ports it is a load balancer."""
        self.latency, self._rate = latency, bytes_per_second
        self._server = socket.create_server(("127.0.0.1", 0))
        self._upstream, self._sockets = cycle(ports), []
        self.port = self._server.getsockname()[1]
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}/%2F"
        self.api = f"http://127.0.0.1:{self.port}"
        self.flowing = threading.Event()
        self.flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._server.accept()[0]
                far = socket.create_connection(("127.0.0.1", next(self._upstream)))
                self._sockets += near, far
                for ends in (near, far, False), (far, near, True):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def on_request(self, data):
        """Called before each read from the client is passed on."""

    def on_answer(self):
        """Called before each read from the broker is passed on."""

    def keeps_open(self):
        """Called when one side has closed. If true, the other side is not told."""
        return False

    def _pump(self, source, target, is_answer):
        in_flight = Queue(16)
        threading.Thread(target=self._pass_on, args=(in_flight, target), daemon=True).start()
        with suppress(OSError):
            while data := source.recv(65536):
                self.on_answer() if is_answer else self.on_request(data)
                in_flight.put((time.monotonic() + self.latency, data))
        if not self.keeps_open():
            in_flight.put((time.monotonic() + self.latency, b""))

    def _pass_on(self, in_flight, target):
        for due, data in iter(in_flight.get, None):
            travel = len(data) / self._rate if self._rate else 0
            time.sleep(max(0, due - time.monotonic()) + travel)
            self.flowing.wait()
            with suppress(OSError):
                target.sendall(data) if data else target.shutdown(socket.SHUT_RDWR)
            if not data:
                return

    def kill(self):
        for each in [self._server, *self._sockets]:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self.flowing.set()
