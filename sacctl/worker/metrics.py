"""A worker's vitals as Prometheus metrics."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import get_args

from msgspec.structs import replace
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from sacctl.base.text import printable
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
