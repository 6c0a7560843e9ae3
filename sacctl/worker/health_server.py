"""The HTTP server of `--listen`. Its stdin is a socket to the worker, and it ends with the worker.

health_server.py LISTENING_DESCRIPTOR QUEUE
"""

import os
import socket
import sys
import threading
from contextlib import suppress
from functools import partial
from time import monotonic

import msgspec

from sacctl.host.http_server import serve_in_background
from sacctl.worker.logic.tally import Vitals
from sacctl.worker.metrics import exposition

WORKER_PATIENCE = 3.0


class _Worker:
    """Asks the worker for vitals. Concurrent requests share one answer, newer than them all."""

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
        with suppress(ConnectionError, msgspec.DecodeError):  # The worker was killed.
            for line in sys.stdin.buffer:
                with self._changed:
                    self._vitals = msgspec.json.decode(line, type=Vitals)
                    self._answered, self._asked = self._asked or 0.0, None
                    self._changed.notify_all()


def _respond(worker: _Worker, queue: str, path: str) -> tuple[int, bytes]:
    if (vitals := worker.vitals()) is None:
        return 503, b"the worker does not answer\n"
    if path == "/metrics":
        return 200, exposition(vitals, queue)
    if path == "/ready" and not vitals.is_ready:
        is_at_limit = any(each.is_at_limit for each in vitals.queues.values())
        why = b"its handler or service is down" if vitals.is_unfit else b"not in line"
        return 503, b"at the delivery limit\n" if is_at_limit else why + b"\n"
    return 200, b"ok\n"


if __name__ == "__main__":
    os.nice(10)  # A flood of requests is not to take the worker's CPU.
    listening, worker = socket.socket(fileno=int(sys.argv[1])), _Worker()
    serve_in_background(listening, partial(_respond, worker, sys.argv[2]))
    worker.take_answers()
    os._exit(0)
