"""The socket and HTTP server of `--listen`: three paths, and a bounded number of clients."""

import os
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from sacctl.base.errors import BadUsage

CLIENT_PATIENCE = 10.0
MOST_CLIENTS = 32
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Respond = Callable[[str], tuple[int, bytes]]
"""Maps /live, /ready or /metrics to a status and a body. Each client's thread calls it."""


def listen_on(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and 0 < int(port) < 65536):
        raise BadUsage(f"--listen has no port in '{address}'", "Write 9419, or 0.0.0.0:9419.")
    try:
        where = host.strip("[]") or "127.0.0.1", int(port)
        family, *_, found = socket.getaddrinfo(*where, type=socket.SOCK_STREAM)[0]
        both = family == socket.AF_INET6
        return socket.create_server(found, family=family, backlog=1024, dualstack_ipv6=both)
    except (socket.gaierror, ValueError):
        reason = "no such host"
    except OSError as error:
        reason = os.strerror(error.errno or 0)
    advice = "Give --listen a free port, and an address of this machine."
    raise BadUsage(f"cannot listen on {address}: {reason}", advice)


def serve_in_background(listening: socket.socket, respond: Respond) -> None:
    threading.Thread(target=_Server(listening, respond).serve_forever, daemon=True).start()


class _Server(ThreadingHTTPServer):
    def __init__(self, listening: socket.socket, respond: Respond) -> None:
        super().__init__(("", 0), _Request, bind_and_activate=False)
        self.socket, self.respond = listening, respond
        self._clients: deque[socket.socket] = deque()

    def process_request(self, request: Any, client_address: Any) -> None:
        """At the limit, drop the oldest client, so that slow clients cannot shut out a probe."""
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
        if path in ("/live", "/ready", "/metrics"):
            code, body = self.server.respond(path)
        else:
            code, body = 404, b"there are /live, /ready and /metrics\n"
        is_metrics = (path, code) == ("/metrics", 200)
        self.send_response(code)
        self.send_header("Content-Type", _METRICS_TYPE if is_metrics else "text/plain")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, as health probes would drown the program's own lines."""
