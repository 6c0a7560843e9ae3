"""An HTTP service for `--post`, which keeps the requests that it gets."""

import socket
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPMessage, parse_headers


def http_answer(status, *headers):
    return "\r\n".join([f"HTTP/1.1 {status} X", "Content-Length: 0", *headers, "", ""]).encode()


@dataclass
class Request:
    line: str
    headers: HTTPMessage
    body: bytes
    connection: socket.socket


class Service:
    """`reply` gives the bytes that answer a request, or None to close its connection.

    While it is not up, its port is still taken, and refuses.
    """

    def __init__(self, reply=lambda request: http_answer(200), tls=None, is_up=True):
        self.reply, self._tls = reply, tls
        self.requests, self.ended, self._connections = [], [], []
        self.may_read = threading.Event()
        self.may_read.set()
        self._socket = socket.socket()
        self._socket.bind(("127.0.0.1", 0))
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self._socket.getsockname()[1]}"
        if is_up:
            self.come_up()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.may_read.set()
        for each in self._socket, *self._connections:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    @property
    def bodies(self):
        return [request.body for request in self.requests]

    def come_up(self):
        self._socket.listen(128)
        threading.Thread(target=self._accept, daemon=True).start()

    def stop_listening(self):
        self._socket.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                connection, _ = self._socket.accept()
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection):
        with suppress(OSError):
            if self._tls:
                connection = self._tls.wrap_socket(connection, server_side=True)
            self._connections.append(connection)
            with connection, connection.makefile("rb") as stream:
                while line := stream.readline():
                    headers = parse_headers(stream)
                    self.may_read.wait()
                    body = stream.read(length := int(headers["Content-Length"]))
                    if len(body) < length:
                        break
                    request = Request(line.decode().strip(), headers, body, connection)
                    self.requests.append(request)
                    if (reply := self.reply(request)) is None:
                        break
                    connection.sendall(reply)
        self.ended.append(connection)
