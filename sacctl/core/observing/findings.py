"""What is wrong with a queue now, each with a stable code and a fix."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from sacctl.core.durations import format_duration
from sacctl.core.errors import BadUsage
from sacctl.core.observing.evidence import Evidence
from sacctl.core.observing.fixes import SET_POLICY, advice, command, restart_queue
from sacctl.core.observing.hazards import PARKING_OPTIONS, hazards, safe_replacement, way_past_limit
from sacctl.core.observing.migrations import migration_findings
from sacctl.core.observing.progress import (
    drain_forecast,
    is_growing,
    is_redelivering,
    redeliveries_in_vain,
    stalled_for,
)
from sacctl.core.observing.role import Role
from sacctl.core.observing.statistics import SAMPLE_INTERVAL
from sacctl.core.observing.status import Consumer, Finding, Severity, Status
from sacctl.core.protocol import limit_mark_name
from sacctl.core.queues import PARKED_SUFFIX
from sacctl.core.text import counted, suggestion

_AGAIN = "  # one at a time: run status again for the next"
BLOCKED = "retrying", "stuck", "crash-loop"
"""The codes of a queue whose head holds up the rest."""
CODES = (
    *("no-consumer", "no-active", "no-standby", "one-host", "worker-silent", "stuck", "retrying"),
    *("backlog-growing", "backlog-limit", "not-sac", "misspelt-argument", "delivery-limit"),
    *("auto-ack", "mixed-prefetch", "message-priority", "message-ttl", "length-limit"),
    *("not-durable", "auto-delete", "queue-expires", "majority-lost", "node-down", "broker-alarm"),
    *("preemption-pending", "partitions-changed", "unstable-hash", "unbalanced", "worker-aside"),
    *("crash-loop", "parked", "delayed-retry", "migrating", "mirrored"),
    *("at-delivery-limit", "mixed-key", "no-control-channel", "old-queue"),
)


@dataclass(frozen=True)
class Limits:
    min_standbys: int = 1
    max_backlog: int | None = None
    stuck_after: float = 60.0
    ignored: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for code in self.ignored:
            if code not in CODES:
                known = suggestion(code, CODES) or "The codes are in docs/status.md."
                raise BadUsage(f"--ignore: no finding has the code '{code}'", known)


def diagnose(evidence: Evidence, role: Role, status: Status, limits: Limits) -> list[Finding]:
    findings = [*_broker(evidence), *migration_findings(evidence), *hazards(evidence.behaviour)]
    if status.state == "not-sac":
        message = "this is not a single-active-consumer queue, so its consumers compete"
        new = evidence.migration.new if evidence.migration else f"{status.name}-v2"
        fix = command("migrate", evidence.queue, new)
        fix = safe_replacement(evidence.queue) if status.type == "stream" else fix
        if evidence.successor:
            fix = advice(f"use '{evidence.successor}', to which it has been migrated")
        findings.append(Finding("not-sac", "critical", message, fix))
    elif not evidence.statistics.is_down:
        if kept_out := _kept_out(evidence):  # More workers would only stay out too.
            findings.append(kept_out)
        elif evidence.needs_consumer:
            findings += _role(evidence, role, status)
            findings += _standbys(evidence, status, limits)
        findings += _consumers(evidence, status)
        findings += _workers(evidence, status)
        findings += _progress(evidence, status, limits)
        findings += _backlog(evidence, status, limits)
    return ranked(findings, limits)


def ranked(findings: Iterable[Finding], limits: Limits) -> list[Finding]:
    """Worst first, and without those that are accepted."""
    wanted = [finding for finding in findings if finding.code not in limits.ignored]
    by_policy = [
        each for each in wanted if each.fix.startswith(SET_POLICY) and _AGAIN not in each.fix
    ]
    if len({each.fix for each in by_policy}) > 1:  # Each would undo the others.
        wanted = [replace(f, fix=f.fix + _AGAIN) if f in by_policy else f for f in wanted]
    return sorted(wanted, key=lambda finding: -finding.gravity)


def _start_worker(evidence: Evidence, *flags: str) -> str:
    queue = evidence.queue
    return command("consume", queue, *flags, name=queue.group) + " -- YOUR-HANDLER"


def _cut_off(evidence: Evidence, status: Status) -> str:
    force = command("handover", evidence.queue, "--force")
    return force if status.live_standbys else advice(f"start a standby, and then: {force}")


def _start_nodes(evidence: Evidence) -> str:
    nodes = ", ".join(evidence.statistics.down_nodes)
    return advice(f"start {nodes or 'the nodes that `rabbitmqctl cluster_status` misses'}")


def _broker(evidence: Evidence) -> Iterator[Finding]:
    statistics, effect = evidence.statistics, "so it neither takes nor delivers messages"
    if not statistics.has_majority:
        message = f"most of the queue's nodes are down, {effect}"
        yield Finding("majority-lost", "critical", message, _start_nodes(evidence))
    elif statistics.is_down:
        message = f"the queue is down on its node {statistics.down_nodes[0]}, {effect}"
        yield Finding("node-down", "critical", message, _start_nodes(evidence))
    if alarms := evidence.broker.alarms:
        message = f"the broker blocks all publishers: {', '.join(alarms)}"
        fix = advice("free memory or disk, or raise the limit; see `rabbitmq-diagnostics status`")
        yield Finding("broker-alarm", "critical", message, fix)


def _kept_out(evidence: Evidence) -> Finding | None:
    reports = (answer.report for answer in evidence.answers or [])
    if not any(evidence.queue.name in report.at_limit for report in reports):
        return None
    message = "no further worker joins, as a message would be dropped after a few more returns"
    behaviour = evidence.behaviour
    fix = way_past_limit(behaviour)
    if behaviour.delivery_limit is None:
        fix = advice(f"delete the exchange {limit_mark_name(evidence.queue.name)}")
    return Finding("at-delivery-limit", "critical", message, fix)


def _role(evidence: Evidence, role: Role, status: Status) -> Iterator[Finding]:
    force = command("handover", evidence.queue, "--force")
    if not status.active and status.ready != 0 and (times := redeliveries_in_vain(evidence)):
        message = (
            f"consumers keep taking the head and going without an ack ({times:,} redeliveries)"
        )
        fix = advice(f"see the message with `{command('peek', evidence.queue)}`, and `park` it")
        yield Finding("crash-loop", "critical", message, fix)
    if status.state == "no-consumers":
        message = "nobody consumes this queue"
        yield Finding("no-consumer", "critical", message, _start_worker(evidence))
    elif status.state == "no-active":
        message = f"{counted(len(status.standbys), 'consumer')} waiting, and none is active"
        if role.holder:
            message += f": {role.holder.consumer.label} was pre-empted, and does not let go"
        fix = force if role.holder else _start_nodes(evidence)
        if evidence.behaviour.leaves_ghosts and not evidence.statistics.down_nodes:
            message += ": the queue keeps the role for one that has gone"
            fix = restart_queue(evidence.queue)
        yield Finding("no-active", "critical", message, fix)
    elif rival := role.preempted_by:
        message = f"{rival.consumer.label} has the highest priority, and waits for the active one"
        yield Finding("preemption-pending", "warning", f"{message} to ack", force)


def _standbys(evidence: Evidence, status: Status, limits: Limits) -> Iterator[Finding]:
    if status.state != "active" or status.unlisted is None:
        return
    standbys, fix = status.live_standbys, _start_worker(evidence, "--standby")
    if standbys < limits.min_standbys:
        message = "no standby would take over"
        if standbys:
            message = f"only {counted(standbys, 'standby')}, of {limits.min_standbys} wanted"
        yield Finding("no-standby", "warning", message, fix)
    elif status.standbys and not status.unlisted and (host := _only_host(status.consumers)):
        yield Finding("one-host", "note", f"every consumer {host}", f"{fix}  # on another host")


def _only_host(consumers: list[Consumer]) -> str | None:
    """Workers know their host names. Of others there is only an address, perhaps a balancer's."""
    if all(consumer.worker_id for consumer in consumers):
        hosts = {c.host and f"is on {c.host}" for c in consumers}
    else:
        hosts = {c.peer and f"connects from {c.peer.rpartition(':')[0]}" for c in consumers}
    return hosts.pop() if len(hosts) == 1 else None


def _consumers(evidence: Evidence, status: Status) -> Iterator[Finding]:
    for consumer in status.consumers:
        if consumer.answers is False:
            is_active = consumer is status.active
            severity: Severity = "critical" if is_active and status.ready else "warning"
            message = f"{consumer.name} does not answer, and may be frozen or cut off"
            fix = advice(f"on {consumer.host}, resume or restart the process {consumer.pid}")
            fix = _cut_off(evidence, status) if is_active else fix
            yield Finding("worker-silent", severity, message, fix)
        if consumer.auto_ack:
            message = f"{consumer.label} acks on delivery, and loses what it holds when it goes"
            yield Finding("auto-ack", "warning", message, advice("have it ack after handling"))
    acking = [consumer for consumer in status.consumers if not consumer.auto_ack]
    prefetches = sorted({consumer.prefetch for consumer in acking if consumer.prefetch is not None})
    if status.type == "quorum" and len(prefetches) > 1:
        listed = ", ".join(str(prefetch or "unlimited") for prefetch in prefetches)
        message = f"consumers differ in prefetch ({listed}), which reorders in a chain of failovers"
        common = (status.active and status.active.prefetch) or min(filter(None, prefetches))
        fix = advice(f"restart the others with a prefetch of {common}")
        yield Finding("mixed-prefetch", "warning", message, fix)


def _workers(evidence: Evidence, status: Status) -> Iterator[Finding]:
    seated = (answer.report for answer in evidence.answers or [] if answer.seat(status.name))
    keys = {report.key: report.worker.name for report in seated if report.key is not None}
    if len(keys) > 1:
        listed = ", ".join(
            f"{name} has {key!r}" if key else f"{name} has none"
            for key, name in sorted(keys.items())
        )
        message = f"workers differ in --key ({listed}), so a failover changes what is kept in order"
        yield Finding("mixed-key", "warning", message, advice("restart them with the same --key"))
    if evidence.answers is None or evidence.no_api or evidence.unread:
        return
    askable = {worker.id for worker in evidence.askable}
    for consumer in status.consumers:
        if consumer.worker_id and consumer.connection and consumer.worker_id not in askable:
            message = (
                f"{consumer.name} has no control channel, so it cannot be asked or handed over, "
                "and a successor does not wait for it"
            )
            fix = advice("its stderr says why; it needs all three permissions on ^sacctl\\.")
            yield Finding("no-control-channel", "note", message, fix)


def _progress(evidence: Evidence, status: Status, limits: Limits) -> Iterator[Finding]:
    if (active := status.active) is None:
        return
    force = _cut_off(evidence, status)
    if held := active.in_hand:
        overdue = held.age >= limits.stuck_after
        if (failing := held.failing or held).last_error:
            message = (
                f"{active.name} is on attempt {failing.attempt} of {failing.message}, "
                f"for {format_duration(failing.age)} now: {failing.last_error}"
            )
            identity = failing.identity or failing.message_id
            only = [f"--id={identity}"] if identity else []
            fix = command("park", evidence.queue, *only) + "  # or mend the handler"
            if isinstance(evidence.behaviour.delivery_limit, int):  # `park` refuses there.
                fix = advice(f"mend the handler, or restart the workers with {PARKING_OPTIONS}")
            elif not failing.is_head:
                fix = advice("mend the handler, or park it once the messages before it are done")
            is_critical = (held if held.last_error else failing).age >= limits.stuck_after
            yield Finding("retrying", "critical" if is_critical else "warning", message, fix)
        if overdue and not held.last_error:
            message = f"{active.name} has been on {held.message} for {format_duration(held.age)}"
            yield Finding("stuck", "critical", message, force)
    elif not active.answers and not active.auto_ack and (stalled := stalled_for(evidence)):
        if is_redelivering(evidence):
            if stalled >= SAMPLE_INTERVAL:
                peek = command("peek", evidence.queue, "--force")
                fix = advice(f"see the head with `{peek}`, and park it if it is the one that fails")
                message = f"{active.label} is given the same messages again and again"
                yield Finding("retrying", "warning", f"{message}, and acks none", fix)
        elif stalled >= limits.stuck_after and evidence.statistics.active_tag == active.tag:
            message = f"{active.label} has acked nothing for at least {format_duration(stalled)}"
            yield Finding("stuck", "critical", message, force)


def _backlog(evidence: Evidence, status: Status, limits: Limits) -> Iterator[Finding]:
    if status.parked:
        message = f"{counted(status.parked, 'message')} parked in '{status.name}{PARKED_SUFFIX}'"
        fix = command("replay", evidence.queue) + "  # once the handler can take them"
        yield Finding("parked", "note", message, fix)
    if (ready := status.ready) is None:
        return
    more = (
        "add workers, unless a hot key is the cause"
        if status.group
        else "use --parallel or partitions"
    )
    fix = advice(f"make the handler faster, or {more}: docs/partitions.md")
    if status.state == "active" and is_growing(evidence, ready):
        forecast = drain_forecast(status)
        message = f"the backlog is {ready:,} and growing{f': {forecast}' if forecast else ''}"
        yield Finding("backlog-growing", "warning", message, fix)
    if limits.max_backlog is not None and ready > limits.max_backlog:
        message = f"the backlog is {ready:,}, over the limit of {limits.max_backlog:,}"
        yield Finding("backlog-limit", "warning", message, fix)
