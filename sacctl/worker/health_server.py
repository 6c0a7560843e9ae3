"""The HTTP server of `--listen`. Its stdin is a socket to the worker, and it ends with the worker.

health_server.py LISTENING_DESCRIPTOR QUEUE
"""

import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate
from time import monotonic
from typing import get_args

import msgspec

from sacctl.host.http_server import serve_in_background
from sacctl.status.logic.metrics import Sample, labels_of, render
from sacctl.worker.logic.tally import BUCKETS, Vitals, WorkerRole

_HELP = {
    "sacctl_messages_total": "Messages that it has finished.",
    "sacctl_role": "1 for the role that the worker has.",
    "sacctl_key_messages_on_hold": "Messages of a few held keys: the largest and the oldest.",
    "sacctl_failed_attempts_total": "Attempts that failed.",
    "sacctl_takeovers_total": "Times that it has become active.",
    "sacctl_messages_in_hand": "Messages that the worker has begun, and not yet finished.",
    "sacctl_oldest_in_hand_seconds": "For how long it has been on the oldest of those messages.",
    "sacctl_at_delivery_limit": "1 while a message is close to the delivery limit.",
    "sacctl_keys_on_hold": "Keys that it has moved aside.",
    "sacctl_messages_on_hold": "The messages of those keys.",
    "sacctl_handler_seconds": "How long an attempt took.",
    "sacctl_reconnects_total": "Connections after its first.",
    "sacctl_control_channel": "1 while it can answer status, and hear from the other workers.",
}
WORKER_PATIENCE = 3.0


def exposition(vitals: Vitals, name: str) -> bytes:
    """Render the metrics of the queue or group `name`. All values are written as floats."""
    samples = ((metric, labels, float(value)) for metric, labels, value in _samples(vitals, name))
    return render(_HELP, samples).encode()


def _samples(vitals: Vitals, name: str) -> Iterator[Sample]:
    for queue, each in vitals.queues.items():
        labels = labels_of(queue=queue)
        yield "sacctl_messages_total", labels_of(outcome="done", queue=queue), each.done
        yield "sacctl_messages_total", labels_of(outcome="parked", queue=queue), each.parked
        for role in get_args(WorkerRole):
            yield "sacctl_role", labels_of(queue=queue, role=role), each.role == role
        for held in each.oldest_held:
            of_key = labels_of(cause=str(held.cause), key=held.key, queue=queue)
            yield "sacctl_key_messages_on_hold", of_key, held.messages
        yield "sacctl_failed_attempts_total", labels, each.failed_attempts
        yield "sacctl_takeovers_total", labels, each.takeovers
        yield "sacctl_messages_in_hand", labels, each.in_hand
        yield "sacctl_oldest_in_hand_seconds", labels, each.oldest
        yield "sacctl_at_delivery_limit", labels, each.is_at_limit
        yield "sacctl_keys_on_hold", labels, each.held_keys
        yield "sacctl_messages_on_hold", labels, each.held
    labels, bounds = labels_of(queue=name), [*(str(float(each)) for each in BUCKETS), "+Inf"]
    for bound, count in zip(bounds, accumulate(vitals.attempts), strict=True):
        yield "sacctl_handler_seconds_bucket", labels_of(le=bound, queue=name), count
    yield "sacctl_handler_seconds_count", labels, sum(vitals.attempts)
    yield "sacctl_handler_seconds_sum", labels, vitals.handler_seconds
    yield "sacctl_reconnects_total", labels, vitals.reconnects
    yield "sacctl_control_channel", labels, vitals.has_control_channel


class _Worker:
    """Asks the worker for vitals. Concurrent requests share an answer newer than all of them."""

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
    os.nice(10)  # A flood of requests must not take the worker's CPU.
    listening, worker = socket.socket(fileno=int(sys.argv[1])), _Worker()
    serve_in_background(listening, partial(_respond, worker, sys.argv[2]))
    worker.take_answers()
    os._exit(0)
