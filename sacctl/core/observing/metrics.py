"""Statuses as Prometheus exposition text."""

from collections.abc import Iterator

from sacctl.core.observing.status import Status
from sacctl.core.text import printable

_HELP = {
    "sacctl_queue_state": "1 for the state that the queue is in.",
    "sacctl_active_consumer": "1 for the consumer that is confirmed to be active.",
    "sacctl_standbys": "Consumers that wait behind the active one, less silent workers.",
    "sacctl_ready": "Messages that wait for delivery.",
    "sacctl_unacked": "Messages that are delivered and not yet acked.",
    "sacctl_parked": "Messages that wait in the queue's .parked queue.",
    "sacctl_in_hand_seconds": "For how long the active worker has been on its message.",
    "sacctl_finding": "1 for each finding.",
}
_STAMP = "sacctl_status_timestamp_seconds"
_STATES = "active", "no-consumers", "no-active", "unconfirmed", "not-sac"


def exposition(statuses: list[Status], now: float) -> str:
    series: dict[str, dict[str, float]] = {name: {} for name in _HELP}
    for status in statuses:
        for name, labels, value in _samples(status):
            pairs = {"vhost": status.vhost, "queue": status.name} | labels
            text = ",".join(f'{key}="{_escape(label)}"' for key, label in pairs.items())
            series[name][text] = value
    lines = []
    for name, samples in series.items():
        lines += [f"# HELP {name} {_HELP[name]}", f"# TYPE {name} gauge"]
        lines += [f"{name}{{{labels}}} {value}" for labels, value in samples.items()]
    lines += [f"# HELP {_STAMP} When this was written.", f"# TYPE {_STAMP} gauge"]
    lines.append(f"{_STAMP} {now:.0f}")
    return "\n".join(lines) + "\n"


def _samples(status: Status) -> Iterator[tuple[str, dict[str, str], float]]:
    for state in _STATES:
        yield "sacctl_queue_state", {"state": state}, int(status.state == state)
    if active := status.active:
        who = {"consumer": active.name, "host": active.host or ""}
        yield "sacctl_active_consumer", who | {"connection_name": active.connection_name or ""}, 1
        if status.unlisted is not None:
            yield "sacctl_standbys", {}, status.live_standbys
        if active.answers:
            yield "sacctl_in_hand_seconds", {}, active.in_hand.age if active.in_hand else 0
    if status.ready is not None:
        yield "sacctl_ready", {}, status.ready
    if status.unacked is not None:
        yield "sacctl_unacked", {}, status.unacked
    if status.parked is not None:
        yield "sacctl_parked", {}, status.parked
    for finding in status.findings:
        yield "sacctl_finding", {"code": finding.code, "severity": finding.severity}, 1


def _escape(label: str) -> str:
    return printable(label).replace("\\", "\\\\").replace('"', '\\"')
