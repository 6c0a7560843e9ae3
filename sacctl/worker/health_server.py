"""The HTTP server of `--listen`. Its stdin is a socket to the worker, and it ends when that does.

health_server.py LISTENING_DESCRIPTOR QUEUE
"""

import os
import socket
import sys
import threading
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import monotonic
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from sacctl.core.working.tally import Vitals
from sacctl.worker.metrics import exposition

WORKER_PATIENCE, CLIENT_PATIENCE = 3.0, 10.0
MOST_CLIENTS = 32


class _Worker:
    """Those who ask together share one answer, which is newer than their questions."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._vitals: Vitals | None = None
        self._answered = 0.0
        self._asked: float | None = None

    def vitals(self) -> Vitals | None:
        def is_answered() -> bool:
            if self._answered < since and self._asked is None:
                self._asked = monotonic()
                os.write(0, b"?")
            return self._answered >= since

        since = monotonic()
        with self._changed:
            return self._vitals if self._changed.wait_for(is_answered, WORKER_PATIENCE) else None

    def take_answers(self) -> None:
        with suppress(ConnectionError, msgspec.DecodeError):  # It was killed.
            for line in sys.stdin.buffer:
                with self._changed:
                    self._vitals = msgspec.json.decode(line, type=Vitals)
                    self._answered, self._asked = self._asked or 0.0, None
                    self._changed.notify_all()


class _Server(ThreadingHTTPServer):
    def __init__(self, listening: socket.socket, queue: str) -> None:
        super().__init__(("", 0), _Request, bind_and_activate=False)
        self.socket, self.queue, self.worker = listening, queue, _Worker()
        self._clients: deque[socket.socket] = deque()

    def process_request(self, request: Any, client_address: Any) -> None:
        """The oldest client makes room, so that slow ones can shut out no probe."""
        self._clients = deque(each for each in (*self._clients, request) if each.fileno() >= 0)
        if len(self._clients) > MOST_CLIENTS:
            with suppress(OSError):
                self._clients.popleft().shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)


class _Request(BaseHTTPRequestHandler):
    server: _Server
    timeout = CLIENT_PATIENCE

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path not in ("/live", "/ready", "/metrics"):
            self._reply(404, b"there are /live, /ready and /metrics\n")
        elif (vitals := self.server.worker.vitals()) is None:
            self._reply(503, b"the worker does not answer\n")
        elif path == "/metrics":
            self._reply(200, exposition(vitals, self.server.queue), CONTENT_TYPE_PLAIN_0_0_4)
        elif path == "/ready" and not vitals.is_ready:
            is_at_limit = any(each.is_at_limit for each in vitals.queues.values())
            self._reply(503, b"at the delivery limit\n" if is_at_limit else b"not in line\n")
        else:
            self._reply(200, b"ok\n")

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Probes would drown the worker's own lines."""

    def _reply(self, code: int, body: bytes, content_type: str = "text/plain") -> None:
        self.send_response(code)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")


if __name__ == "__main__":
    os.nice(10)  # A flood of requests is not to take the worker's CPU.
    server = _Server(socket.socket(fileno=int(sys.argv[1])), sys.argv[2])
    threading.Thread(target=server.serve_forever, daemon=True).start()
    server.worker.take_answers()
    os._exit(0)
