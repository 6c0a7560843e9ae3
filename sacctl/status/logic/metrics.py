"""Prometheus text, for `status`, `exporter` and a worker. Scripts rely on its exact form."""

from collections.abc import Iterable, Iterator, Mapping
from typing import get_args

from sacctl.base.text import printable
from sacctl.rabbit.held_records import most_telling
from sacctl.status.logic.status import Held, QueueState, Status

Sample = tuple[str, str, float]
"""A metric's name, its labels as text, and its value."""

STAMP = "sacctl_status_timestamp_seconds"
STATUS_HELP = {
    "sacctl_queue_state": "1 for the state that the queue is in.",
    "sacctl_active_consumer": "1 for the consumer that is confirmed to be active.",
    "sacctl_standbys": "Consumers that wait behind the active one, less silent workers.",
    "sacctl_ready": "Messages that wait for delivery.",
    "sacctl_unacked": "Messages that are delivered and not yet acked.",
    "sacctl_parked": "Messages that wait in the queue's .parked queue.",
    "sacctl_dead_letters": "Messages that wait in the queue's dead-letter queues.",
    "sacctl_delivery_limit": "How many returns a message survives, where there is a limit.",
    "sacctl_in_hand_seconds": "For how long the active worker has been on its message.",
    "sacctl_finding": "1 for each finding.",
    "sacctl_oldest_message_age_seconds": "The age of the oldest message that is not acked.",
    "sacctl_progress_unknown": "1 if no message is seen to leave, and its acks are not counted.",
    "sacctl_stream_lag": "Messages that the group's active consumer has not been sent.",
    "sacctl_held": "1 if messages are held, and 0 if surely none are.",
    "sacctl_held_messages": "Messages of held keys. It is approximate while no worker answers.",
    "sacctl_held_bytes": "The size of those messages.",
    "sacctl_held_keys": "Keys that are held.",
    "sacctl_held_oldest_age_seconds": "For how long the oldest held message has waited.",
    "sacctl_held_key_messages": "Messages of a few held keys: the largest and the oldest.",
    "sacctl_held_key_age_seconds": "For how long the first message of such a key has waited.",
    "sacctl_held_key_cause": "1 for the reason why such a key is held.",
}
_STATES = get_args(QueueState)


def exposition(statuses: list[Status], now: float) -> str:
    samples = [sample for status in statuses for sample in status_samples(status)]
    helps = STATUS_HELP | {STAMP: "When this was written."}
    return render(helps, [*samples, (STAMP, "", round(now))])


def render(helps: Mapping[str, str], samples: Iterable[Sample]) -> str:
    """Prometheus refuses a duplicate series, so only its last sample is kept."""
    series: dict[str, dict[str, float]] = {name: {} for name in helps}
    histograms = set()
    for name, labels, value in samples:
        family = name
        if name not in helps:  # It is a histogram's `_bucket`, `_count` or `_sum`.
            histograms.add(family := name.rpartition("_")[0])
        series[family][f"{name}{{{labels}}}" if labels else name] = value
    lines = []
    for name, values in series.items():
        kind = "counter" if name.endswith("_total") else "gauge"
        lines += [f"# HELP {name} {helps[name]}"]
        lines += [f"# TYPE {name} {'histogram' if name in histograms else kind}"]
        lines += [f"{sample} {value}" for sample, value in values.items()]
    return "\n".join(lines) + "\n"


def labels_of(**labels: str) -> str:
    return ",".join(f'{name}="{_escape(value)}"' for name, value in labels.items())


def queue_labels(vhost: str, queue: str, consumer_group: str | None = None) -> str:
    more = {} if consumer_group is None else {"consumer_group": consumer_group}
    return labels_of(vhost=vhost, queue=queue, **more)


def status_samples(status: Status) -> Iterator[Sample]:
    queue = queue_labels(*status.key)
    for state in _STATES:
        yield "sacctl_queue_state", f'{queue},state="{state}"', int(status.state == state)
    if active := status.active:
        host, connection = active.host or "", active.connection_name or ""
        who = labels_of(consumer=active.name, host=host, connection_name=connection)
        yield "sacctl_active_consumer", f"{queue},{who}", 1
        if status.unlisted is not None:
            yield "sacctl_standbys", queue, status.live_standbys
        if active.answers:
            yield "sacctl_in_hand_seconds", queue, active.in_hand.age if active.in_hand else 0
    figures = {
        "sacctl_ready": status.ready,
        "sacctl_unacked": status.unacked,
        "sacctl_parked": status.parked,
        "sacctl_dead_letters": status.dead_letters,
        "sacctl_delivery_limit": status.delivery_limit,
        "sacctl_oldest_message_age_seconds": status.oldest_age,
        "sacctl_progress_unknown": 1 if status.doubt else None,
        "sacctl_stream_lag": status.lag,
    }
    yield from ((name, queue, value) for name, value in figures.items() if value is not None)
    for finding in status.findings:
        what = labels_of(code=finding.code, severity=finding.severity)
        yield "sacctl_finding", f"{queue},{what}", 1
    if status.type != "stream" and not status.holds_for:
        yield from _held_samples(status, queue)


def _held_samples(status: Status, queue: str) -> Iterator[Sample]:
    held = status.held or Held()
    figures = {
        "sacctl_held": None if held.doubt else int(status.is_holding),
        "sacctl_held_messages": held.messages,
        "sacctl_held_bytes": held.size,
        "sacctl_held_keys": held.key_count,
        "sacctl_held_oldest_age_seconds": held.oldest_age,
    }
    yield from ((name, queue, value) for name, value in figures.items() if value is not None)
    for each in most_telling(held.keys):
        labels = f"{queue},{labels_of(key=each.key)}"
        yield "sacctl_held_key_messages", labels, each.messages
        yield "sacctl_held_key_age_seconds", labels, each.age
        if each.cause:
            yield "sacctl_held_key_cause", f"{labels},{labels_of(cause=each.cause)}", 1


def _escape(label: str) -> str:
    return printable(label).replace("\\", "\\\\").replace('"', '\\"')
