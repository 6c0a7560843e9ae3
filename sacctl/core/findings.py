"""What is wrong with a queue now, each with a stable code and the command that fixes it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from sacctl.core.durations import format_duration
from sacctl.core.evidence import Reading
from sacctl.core.hazards import command, hazards, replacement
from sacctl.core.snapshot import SEVERITIES, Consumer, Finding, Severity, Sighting, Status
from sacctl.core.text import counted

GROWING_SAMPLES = 4
"""At the API's 5 s a sample, a backlog has to grow for 15 s."""


@dataclass(frozen=True)
class Limits:
    min_standbys: int = 1
    max_backlog: int | None = None
    stuck_after: float = 60.0


def diagnose(seen: Sighting, reading: Reading, limits: Limits) -> list[Finding]:
    """Every finding, worst first."""
    status = reading.status
    findings = [*_broker(seen), *hazards(seen.queue, seen.version)]
    if status.state == "not-sac":
        message = "this is not a single-active-consumer queue, so its consumers compete"
        findings.append(Finding("not-sac", "critical", message, replacement(seen.queue)))
    else:
        findings += _line(seen, reading, limits)
        findings += _consumers(seen, status)
        findings += _progress(seen, status, limits)
        findings += _backlog(seen, status, limits)
    return sorted(findings, key=lambda finding: -SEVERITIES.index(finding.severity))


def _start_worker(seen: Sighting, *flags: str) -> str:
    return command("consume", seen.queue, *flags, name=seen.queue.group) + " -- YOUR-HANDLER"


def _broker(seen: Sighting) -> Iterator[Finding]:
    if not seen.statistics.has_majority:
        message = "most of the queue's nodes are down, so it neither takes nor delivers messages"
        fix = "rabbitmqctl cluster_status  # then start the nodes that are not running"
        yield Finding("majority-lost", "critical", message, fix)
    if seen.alarms:
        message = f"the broker blocks all publishers: {', '.join(seen.alarms)}"
        fix = "rabbitmq-diagnostics status  # then free memory or disk, or raise the limit"
        yield Finding("broker-alarm", "critical", message, fix)


def _line(seen: Sighting, reading: Reading, limits: Limits) -> Iterator[Finding]:
    status = reading.status
    if status.state == "no-consumers":
        yield Finding("no-consumer", "critical", "nobody consumes this queue", _start_worker(seen))
    if status.state == "no-active":
        message = f"{counted(len(status.standbys), 'consumer')} waiting, and none is active"
        fix = "rabbitmqctl cluster_status  # the queue waits for a lost node: start it"
        yield Finding("no-active", "critical", message, fix)
    if rival := reading.preempted_by:
        message = f"{rival.name} has the highest priority, and waits for the active one to ack"
        fix = command("handover", seen.queue, "--force")
        yield Finding("preemption-pending", "warning", message, fix)
    if status.state != "active":
        return
    standbys = status.live_standbys
    if standbys < limits.min_standbys:
        message = "no standby would take over"
        if standbys:
            message = f"only {counted(standbys, 'standby')}, of {limits.min_standbys} wanted"
        yield Finding("no-standby", "warning", message, _start_worker(seen, "--standby"))
    elif status.standbys and not status.unlisted and (host := _only_host(status.consumers)):
        fix = _start_worker(seen, "--standby") + "  # on another host"
        yield Finding("one-host", "note", f"every consumer is on {host}", fix)


def _only_host(consumers: list[Consumer]) -> str | None:
    """Workers know their host names. For others there is only the address they connect from."""
    if all(consumer.worker_id for consumer in consumers):
        hosts = {consumer.host for consumer in consumers}
    else:
        hosts = {c.peer.rpartition(":")[0] if c.peer else None for c in consumers}
    return hosts.pop() if len(hosts) == 1 else None


def _consumers(seen: Sighting, status: Status) -> Iterator[Finding]:
    for consumer in status.consumers:
        if consumer.answers is False:
            is_active = consumer is status.active
            severity: Severity = "critical" if is_active and status.ready else "warning"
            message = f"{consumer.name} does not answer, and may be frozen or cut off"
            fix = f"ps -o pid,stat,etime -p {consumer.pid}  # on its host: resume or restart it"
            if is_active:
                fix = command("handover", seen.queue, "--force")
            yield Finding("worker-silent", severity, message, fix)
        if consumer.auto_ack:
            message = f"{consumer.name} acks on delivery, and loses what it holds when it goes"
            fix = _start_worker(seen) + "  # in its place, or have it ack after handling"
            yield Finding("auto-ack", "warning", message, fix)
    acking = [consumer for consumer in status.consumers if not consumer.auto_ack]
    prefetches = sorted({consumer.prefetch for consumer in acking if consumer.prefetch is not None})
    if status.type == "quorum" and len(prefetches) > 1:
        listed = ", ".join(str(prefetch or "unlimited") for prefetch in prefetches)
        message = f"consumers differ in prefetch ({listed}), which reorders in a chain of failovers"
        common = (status.active and status.active.prefetch) or min(filter(None, prefetches))
        fix = _start_worker(seen, "--prefetch", str(common)) + "  # restart the others like this"
        yield Finding("mixed-prefetch", "warning", message, fix)


def _progress(seen: Sighting, status: Status, limits: Limits) -> Iterator[Finding]:
    active, statistics = status.active, seen.statistics
    if active is None:
        return
    force = command("handover", seen.queue, "--force")
    if held := active.in_hand:
        overdue = held.age >= limits.stuck_after
        if held.last_error:
            message = (
                f"{active.name} is on attempt {held.attempt} of {held.message}, "
                f"for {format_duration(held.age)} now: {held.last_error}"
            )
            fix = _start_worker(seen, "--max-attempts", "3", "--on-failure", "park")
            fix += "  # or mend the handler"
            yield Finding("retrying", "critical" if overdue else "warning", message, fix)
        elif overdue:
            message = f"{active.name} has been on {held.message} for {format_duration(held.age)}"
            yield Finding("stuck", "critical", message, force)
    elif not active.answers and not active.auto_ack:
        if statistics.redeliver_rate and not statistics.ack_rate and _stalled_for(seen) >= 5:
            message = f"{active.name} is given the same messages again and again, and acks none"
            yield Finding("retrying", "warning", message, force)
        elif (stalled := _stalled_for(seen)) >= limits.stuck_after and stalled:
            message = f"{active.name} has acked nothing for at least {format_duration(stalled)}"
            yield Finding("stuck", "critical", message, force)


def _stalled_for(seen: Sighting) -> float:
    """For how long, up to the last sample, messages were out and none was acked."""
    statistics = seen.statistics
    if not statistics.unacked_samples:
        return 0.0
    end = start = statistics.unacked_samples[-1][0]
    ready = dict(statistics.ready_samples) if statistics.redeliver_rate else {}
    for moment, unacked in reversed(statistics.unacked_samples):
        if not (unacked or ready.get(moment)):
            break
        start = moment
    # Acks are sampled at other moments than lengths, so they are read on their own.
    acked = [at for (_, before), (at, after) in pairwise(statistics.ack_samples) if after != before]
    return max(0.0, end - max([start, *acked]))


def _backlog(seen: Sighting, status: Status, limits: Limits) -> Iterator[Finding]:
    fix = command("declare", seen.queue, "--partitions", "8", name=f"{status.name}-v2")
    fix += "  # if the handler cannot be made faster: docs/partitions.md"
    if status.group:
        fix = _start_worker(seen) + "  # one more worker, unless a hot key is the cause"
    ready = status.ready or 0
    recent = [count for _, count in seen.statistics.ready_samples[-GROWING_SAMPLES:]]
    # The newest sample repeats the one before until the next figures arrive.
    growing = len(recent) == GROWING_SAMPLES and all(a < b for a, b in pairwise(recent[:-1]))
    if growing and ready >= recent[-1] >= recent[-2] and status.state == "active":
        message = f"the backlog is {ready:,} and growing: {drain_forecast(status)}"
        yield Finding("backlog-growing", "warning", message, fix)
    if limits.max_backlog is not None and ready > limits.max_backlog:
        message = f"the backlog is {ready:,}, over the limit of {limits.max_backlog:,}"
        yield Finding("backlog-limit", "warning", message, fix)


def drain_forecast(status: Status) -> str:
    coming, going, ready = status.publish_rate or 0.0, status.ack_rate or 0.0, status.ready or 0
    rates = f"{coming:,.1f}/s in, {going:,.1f}/s out"
    if not ready or not going:
        return rates
    if going > coming:
        return f"{rates}, drains in {format_duration(ready / (going - coming))}"
    return f"{rates}, {format_duration(ready / going)} to drain if publishing stopped"
