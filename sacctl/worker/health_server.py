"""The HTTP server of `--listen`. Its stdin is a socket to the worker, and it ends with the worker.

health_server.py LISTENING_DESCRIPTOR QUEUE
"""

import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from time import monotonic
from typing import get_args

import msgspec
from msgspec.structs import replace
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from sacctl.base.text import printable
from sacctl.host.http_server import serve_in_background
from sacctl.worker.logic.tally import BUCKETS, Role, Vitals

_BY_QUEUE = [
    ("failed_attempts", CounterMetricFamily, "sacctl_failed_attempts", "Attempts that failed."),
    ("takeovers", CounterMetricFamily, "sacctl_takeovers", "Times that it has become active."),
    (
        "in_hand",
        GaugeMetricFamily,
        "sacctl_messages_in_hand",
        "Messages that the worker has begun, and not yet finished.",
    ),
    (
        "oldest",
        GaugeMetricFamily,
        "sacctl_oldest_in_hand_seconds",
        "For how long it has been on the oldest of those messages.",
    ),
    (
        "is_at_limit",
        GaugeMetricFamily,
        "sacctl_at_delivery_limit",
        "1 while a message is close to the delivery limit.",
    ),
    ("held_keys", GaugeMetricFamily, "sacctl_keys_on_hold", "Keys that it has moved aside."),
    ("held", GaugeMetricFamily, "sacctl_messages_on_hold", "The messages of those keys."),
]
WORKER_PATIENCE = 3.0


@dataclass
class _Families(Collector):
    vitals: Vitals
    name: str

    def collect(self) -> Iterator[Metric]:
        vitals = self.vitals
        messages = CounterMetricFamily(
            "sacctl_messages", "Messages that it has finished.", labels=["queue", "outcome"]
        )
        roles = GaugeMetricFamily(
            "sacctl_role", "1 for the role that the worker has.", labels=["queue", "role"]
        )
        keys = GaugeMetricFamily(
            "sacctl_key_messages_on_hold",
            "Messages of each of the keys that have been held longest.",
            labels=["queue", "key", "cause"],
        )
        for queue, each in vitals.queues.items():
            for labels, held in {(printable(k.key), k.cause): k for k in each.oldest_held}.items():
                keys.add_metric([queue, *map(str, labels)], held.messages)
            messages.add_metric([queue, "done"], each.done)
            messages.add_metric([queue, "parked"], each.parked)
            for role in get_args(Role):
                roles.add_metric([queue, role], each.role == role)
        yield from (messages, roles, keys)
        for field, kind, name, text in _BY_QUEUE:
            family = kind(name, text, labels=["queue"])
            for queue, each in vitals.queues.items():
                family.add_metric([queue], getattr(each, field))
            yield family
        times = HistogramMetricFamily("sacctl_handler_seconds", "Of an attempt.", labels=["queue"])
        bounds = [*map(floatToGoString, BUCKETS), "+Inf"]
        buckets = list(zip(bounds, accumulate(vitals.attempts), strict=True))
        times.add_metric([self.name], buckets, vitals.handler_seconds)
        reconnects = CounterMetricFamily(
            "sacctl_reconnects", "Connections after its first.", labels=["queue"]
        )
        reconnects.add_metric([self.name], vitals.reconnects)
        control = GaugeMetricFamily(
            "sacctl_control_channel",
            "1 while the worker can answer status, and hear from the other workers.",
            labels=["queue"],
        )
        control.add_metric([self.name], vitals.has_control_channel)
        yield from (times, reconnects, control)


def exposition(vitals: Vitals, name: str) -> bytes:
    """`name` is the queue or group."""
    queues = {printable(queue): each for queue, each in vitals.queues.items()}
    return generate_latest(_Families(replace(vitals, queues=queues), printable(name)))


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
