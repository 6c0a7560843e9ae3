"""Finds what is wrong with a queue or its migration. Each finding has a stable code and a fix."""

from collections.abc import Iterator

from msgspec.structs import replace

from sacctl.base.durations import format_duration
from sacctl.base.text import counted, listed_briefly
from sacctl.rabbit.findings import (
    Finding,
    Severity,
    advice,
    command,
    restart_queue,
)
from sacctl.rabbit.hazards import at_limit, hazards, way_past_limit
from sacctl.rabbit.markers import Marker
from sacctl.rabbit.migration import ABORTING, COPIES, Predecessor, Unfinished
from sacctl.rabbit.protocol import OUR_TAGS
from sacctl.rabbit.queues import PARKED_SUFFIX, Queue
from sacctl.rabbit.statistics import TWO_REPORTS
from sacctl.status.logic.evidence import Evidence
from sacctl.status.logic.held import held_findings, holding_options
from sacctl.status.logic.limits import Limits
from sacctl.status.logic.pauses import SILENCED, is_in_force, pause_findings
from sacctl.status.logic.progress import (
    cut_off,
    drain_forecast,
    is_crash_loop,
    is_growing,
    requeue_finding,
    stall_findings,
    stalled_for,
)
from sacctl.status.logic.role import Role
from sacctl.status.logic.status import BLOCKED, Consumer, Status
from sacctl.status.logic.turnover import Churn


def diagnose(
    evidence: Evidence, role: Role, status: Status, churn: Churn, limits: Limits
) -> list[Finding]:
    findings = list(_broker(evidence))
    if not evidence.queue.is_stream:
        findings += [*_migration_findings(evidence), *hazards(evidence.behaviour)]
        findings += held_findings(evidence, status, limits.stuck_after)
    if evidence.is_for_dead_letters:
        sources = listed_briefly([f"'{each}'" for each in evidence.dead_letters.sources])
        message = f"this queue keeps the dead letters of {sources}, so it needs no consumer"
        findings.append(
            Finding("dead-letter-queue", "note", message, command("peek", evidence.queue))
        )
    elif status.state == "not-sac":
        findings.append(_not_sac(evidence))
    elif not (evidence.statistics.is_down or evidence.queue.holds_for):
        if kept_out := _kept_out(evidence):  # Do not advise more workers: they could not join.
            findings.append(kept_out)
        elif evidence.needs_consumer:
            findings += _role(evidence, role, status)
            findings += _flapping(churn.flapping)
            findings += _standbys(evidence, status, limits)
        findings += _consumers(evidence, status)
        findings += _workers(evidence, status)
        if not any(each.code == "message-priority" for each in findings):
            findings += _mixed_priorities(evidence)
        at_work = role.holder.consumer if role.holder and role.preempted_by else status.active
        findings += stall_findings(evidence, replace(status, active=at_work), limits.stuck_after)
        is_foreign = status.active is not None and not status.active.worker_id
        is_told = churn.flapping or any(each.code in BLOCKED for each in findings)
        if churn.requeues and is_foreign and not is_told:
            findings.append(requeue_finding(evidence, churn.requeues))
        findings += _backlog(evidence, replace(status, findings=findings), limits)
    if is_in_force(evidence, status):
        findings = [each for each in findings if each.code not in SILENCED]
    return limits.ranked([*findings, *pause_findings(evidence, status)], evidence.queue)


def _migration_findings(evidence: Evidence) -> Iterator[Finding]:
    migrations = evidence.known_migrations
    if migrations.unfinished:
        yield _unfinished(migrations.unfinished, evidence.queue)
    for predecessor in migrations.predecessors:
        yield _old_queue(predecessor, evidence.queue)
        if predecessor.parked:
            old, new = predecessor.retirement.old, predecessor.retirement.new
            message = f"{counted(predecessor.parked, 'message')} parked on the old queue '{old}'"
            fix = command("replay", evidence.queue, name=new) + "  # once the handler can take them"
            yield Finding("parked", "note", message, fix)


def _unfinished(migration: Unfinished, queue: Queue) -> Finding:
    is_abort = ABORTING in migration.flags
    what = f"{'aborting ' * is_abort}the migration of '{migration.old}' to '{migration.new}'"
    if migration.is_running:
        return Finding("migrating", "note", f"{what} is under way", advice("let it finish"))
    effect = "messages wait in the new one" if is_abort else "the new one's workers wait"
    effect += ", and some messages have gone to both" * (COPIES in migration.flags)
    fix = command("migrate", queue, migration.new, *["--abort"] * is_abort, name=migration.old)
    return Finding("migrating", "warning", f"{what} has stopped, so {effect}", fix)


def _old_queue(predecessor: Predecessor, queue: Queue) -> Finding:
    old, new = predecessor.retirement.old, predecessor.retirement.new
    subject = f"the old queue '{old}'"
    if routes := predecessor.routes:
        message = f"{subject} is bound again, to {routes[0]}, so messages go to both queues"
        fix = advice(f"stop its application from binding '{old}', and then remove that binding")
        return Finding("old-queue", "critical", message, fix)
    if predecessor.remaining or predecessor.received:
        count = counted(max(predecessor.remaining or 0, predecessor.received or 0), "message")
        message = f"{subject} has received {count} since the switch to '{new}'"
        fix = f"have whatever names '{old}' send to '{new}'"
        if predecessor.remaining:
            replay = command("replay", queue, f"--from={predecessor.queues[0]}", name=new)
            fix += f"; unless it was bound again, which made them copies, then run: {replay}"
        return Finding("old-queue", "warning", message, advice(fix))
    if predecessor.remaining is None:
        message = f"{subject} is still there, and the API does not show whether it receives"
    else:
        message = f"{subject} is still there, and empty. Its statistics, which a restart clears,"
        message += f" show no message since '{new}' opened"
    delete = command("delete", queue, name=old)
    fix = f"once even your rarest publisher has run, delete it: {delete}"
    return Finding("old-queue", "note", message, advice(fix))


def _not_sac(evidence: Evidence) -> Finding:
    if evidence.queue.is_stream:
        message = "no consumer of this stream is in a SAC group, so each of them reads all of it"
        fix = advice("subscribe over the stream protocol, as single active consumers of one name")
        return Finding("not-sac", "critical", message, fix)
    message = "this is not a single-active-consumer queue, so its consumers compete"
    if evidence.live and not evidence.live.consumers:
        message += "; it has none now, and a dead-letter or retry queue is fine as it is"
    migrations = evidence.known_migrations
    new = migrations.unfinished.new if migrations.unfinished else f"{evidence.queue.name}-v2"
    fix = command("migrate", evidence.queue, new)
    if migrations.successor:
        fix = advice(f"use '{migrations.successor}', to which it has been migrated")
    return Finding("not-sac", "critical", message, fix)


def _has_workers(evidence: Evidence, status: Status) -> bool:
    """Whether it is sacctl's workers that serve this queue, and not an application."""
    if status.consumers:
        return any(each.worker_id for each in status.consumers)
    return bool(evidence.askable or holding_options(evidence, status))


def _start_another(evidence: Evidence, status: Status, where: str = "") -> str:
    if not _has_workers(evidence, status):
        what = "another instance of the application" if status.regulars else "its consumers"
        # A process that hangs can miss its heartbeats, and then stays alive with no connection.
        or_restart = ", or restart any that still run but have lost their connection"
        if status.ready and not status.consumers and not evidence.queue.is_stream:
            peek = command("peek", evidence.queue)
            or_restart = (
                ". If they still run, they may have hung on the first message: "
                f"see it with `{peek}` before you restart them"
            )
        return advice(f"start {what} {where}" if where else f"start {what}{or_restart}")
    flags = [*holding_options(evidence, status), *["--standby"] * bool(status.regulars)]
    consume = command("consume", evidence.queue, *flags, name=evidence.queue.group)
    return f"{consume} -- YOUR-HANDLER" + (f"  # {where}" if where else "")


def _flapping(sign: str | None) -> Iterator[Finding]:
    if sign:
        fix = advice("see in their logs, or in the broker's, why their connections end")
        message = f"consumers keep disconnecting and coming back: {sign}"
        yield Finding("flapping", "warning", message, fix)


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
    if not any(evidence.queue.name in report.at_limit for report in evidence.reports):
        return None
    message = (
        "no further worker joins, as a message is close to the delivery limit, "
        "and a few more failovers would drop it"
    )
    behaviour = evidence.behaviour
    fix = way_past_limit(behaviour)
    if behaviour.delivery_limit is None:
        fix = advice(f"delete the exchange {Marker.NEAR_LIMIT.name_for(evidence.queue.name)}")
    return Finding("at-delivery-limit", "critical", message, fix)


def _role(evidence: Evidence, role: Role, status: Status) -> Iterator[Finding]:
    force = command("handover", evidence.queue, "--force")
    if not status.active and status.ready != 0 and is_crash_loop(evidence):
        message = "consumers keep taking the first message, and then disconnecting without an ack"
        if isinstance(limit := evidence.behaviour.delivery_limit, int):
            message += f", and {at_limit(evidence.behaviour, limit)}"
        fix = advice(
            f"see the message with `{command('peek', evidence.queue)}`. If a consumer's log shows "
            "that it fails on that one, mend the consumer, or `park` the message"
        )
        yield Finding("crash-loop", "critical", message, fix)
    if status.state == "no-consumers" or status.has_only_a_pause:
        message = f"nobody consumes this {'stream' if evidence.queue.is_stream else 'queue'}"
        message += " in this group any more" * (status.consumer_group is not None)
        yield Finding("no-consumer", "critical", message, _start_another(evidence, status))
    elif status.state == "no-active":
        cause, fix = _why_nobody_is_active(evidence, role)
        message = f"{counted(len(status.standbys), 'consumer')} waiting, and none is active{cause}"
        yield Finding("no-active", "critical", message, fix)
    elif rival := role.preempted_by:
        message = f"{rival.consumer.label} has the highest priority, and waits for the active one"
        if rival.consumer.tag in OUR_TAGS:  # Closing the active one now could wedge the queue.
            force = advice("a `sacctl handover` or `sacctl pause` is at work, so let it finish")
        yield Finding("preemption-pending", "warning", f"{message} to ack", force)


def _why_nobody_is_active(evidence: Evidence, role: Role) -> tuple[str, str]:
    """Return the end of the `no-active` finding's sentence, and its fix."""
    if role.holder:
        cause = (
            f": {role.holder.consumer.label} was pre-empted by a higher priority, "
            "and does not give the role up"
        )
        return cause, command("handover", evidence.queue, "--force")
    if evidence.statistics.down_nodes:
        return "", _start_nodes(evidence)
    if role.is_wedged:
        cause = ": the queue still treats a consumer that has gone as the active one"
        return cause, restart_queue(evidence.queue)
    if evidence.behaviour.queue_keeps_timeout:
        cause = ". RabbitMQ leaves out a consumer that has passed the consumer timeout"
        return cause, advice("start a new consumer, and restart any that hang")
    return "", advice("see `rabbitmqctl cluster_status`, and run `sacctl status` again")


def _standbys(evidence: Evidence, status: Status, limits: Limits) -> Iterator[Finding]:
    if status.active is None or status.has_only_a_pause or status.unlisted is None:
        return
    standbys, fix = status.live_standbys, _start_another(evidence, status)
    if standbys < limits.min_standbys:
        message = "no standby would take over"
        if standbys:
            message = f"only {counted(standbys, 'standby')}, of {limits.min_standbys} wanted"
        for hung in (each for each in status.standbys if each.timed_out):
            message += f"; {hung.label} has passed the consumer timeout, and still hangs"
            fix = advice(f"restart {hung.label}")
        yield Finding("no-standby", "warning", message, fix)
    elif status.regulars[1:] and not status.unlisted and (host := _only_host(status.regulars)):
        fix = _start_another(evidence, status, "on another host")
        yield Finding("one-host", "note", f"every consumer {host}", fix)


def _only_host(consumers: list[Consumer]) -> str | None:
    """Workers report their host. Other consumers have only an address, perhaps a balancer's."""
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
            fix = cut_off(evidence, status) if is_active else fix
            yield Finding("worker-silent", severity, message, fix)
        if consumer.trouble:
            message = f"{consumer.name} cannot take messages: {consumer.trouble}"
            fix = advice(f"on {consumer.host}, mend its handler or start its service")
            yield Finding("worker-unfit", "warning", message, fix)
        if consumer.auto_ack:
            message = (
                f"{consumer.label} uses automatic acks, "
                "so the messages that it has are lost when it stops"
            )
            way = "turn automatic acks off, and have it ack after it has handled each message"
            yield Finding("auto-ack", "warning", message, advice(way))
    acking = [consumer for consumer in status.regulars if not consumer.auto_ack]
    prefetches = sorted({consumer.prefetch for consumer in acking if consumer.prefetch is not None})
    if status.type == "quorum" and len(prefetches) > 1:
        listed = ", ".join(str(prefetch or "unlimited") for prefetch in prefetches)
        message = (
            f"consumers differ in prefetch ({listed}), "
            "so two failovers in a row can reorder messages"
        )
        common = (status.active and status.active.prefetch) or min(filter(None, prefetches))
        fix = advice(f"restart the others with a prefetch of {common}")
        yield Finding("mixed-prefetch", "warning", message, fix)


def _workers(evidence: Evidence, status: Status) -> Iterator[Finding]:
    seated = (answer.report for answer in evidence.answers or [] if answer.seat(status.name))
    keys = {report.key: report.worker.name for report in seated}
    if len(keys) > 1:
        listed = ", ".join(
            f"{name} has {key!r}" if key else f"{name} has none"
            for key, name in sorted(keys.items())
        )
        message = f"workers differ in --key ({listed}), so a failover changes what is kept in order"
        yield Finding("mixed-key", "warning", message, advice("restart them with the same --key"))
    split = (report.split_keys.get(status.name) for report in evidence.reports)
    if example := next(filter(None, split), None):
        message = f"the key '{example}' is on several partitions, so its messages keep no order"
        fix = advice("give all messages of one key the same routing key, or partitioning header")
        yield Finding("split-key", "warning", message, fix)
    if evidence.answers is None or evidence.no_api or evidence.unread:
        return
    askable = {worker.id for worker in evidence.askable}
    for consumer in status.consumers:
        if consumer.worker_id and consumer.connection and consumer.worker_id not in askable:
            message = (
                f"{consumer.name} has no control channel, so status and handover cannot reach it, "
                "and a successor does not wait for it"
            )
            fix = advice(
                "its stderr says why. It needs the configure, "
                "write and read permissions on ^sacctl\\."
            )
            if evidence.broker.alarms:
                fix = advice("end the alarm, which can keep a worker that starts from opening it")
            yield Finding("no-control-channel", "note", message, fix)


def _mixed_priorities(evidence: Evidence) -> Iterator[Finding]:
    """A quorum queue needs no argument for priorities, so only its messages show them."""
    name = evidence.queue.name
    seen = {priority for report in evidence.reports for priority in report.priorities.get(name, [])}
    by_class = {evidence.behaviour.priority_class(priority): priority for priority in seen}
    if len(by_class) > 1:
        low, high = (by_class[end] for end in (min(by_class), max(by_class)))
        does = "overtake" if evidence.queue.type else "may overtake"
        message = f"publishers mix priorities: messages {_with(high)} {does} those {_with(low)}"
        fix = advice("have all publishers set the same `priority` property, or none")
        yield Finding("message-priority", "warning", message, fix)


def _with(priority: int | None) -> str:
    return "with no priority" if priority is None else f"with priority {priority}"


def _backlog(evidence: Evidence, status: Status, limits: Limits) -> Iterator[Finding]:
    if status.parked:
        message = f"{counted(status.parked, 'message')} parked in '{status.name}{PARKED_SUFFIX}'"
        fix = command("replay", evidence.queue) + "  # once the handler can take them"
        yield Finding("parked", "note", message, fix)
    if (ready := status.backlog) is None:
        return
    fix = _way_to_catch_up(evidence, status)
    if status.state == "active" and status.ready is not None and is_growing(evidence, ready):
        forecast = drain_forecast(status)
        message = f"the backlog is {ready:,} and growing{f': {forecast}' if forecast else ''}"
        yield Finding("backlog-growing", "warning", message, fix)
    if limits.max_backlog is not None and ready > limits.max_backlog:
        message = f"the backlog is {ready:,}, over the limit of {limits.max_backlog:,}"
        yield Finding("backlog-limit", "warning", message, fix)


def _way_to_catch_up(evidence: Evidence, status: Status) -> str:
    causes = (each.code for each in status.findings if each.code in (*BLOCKED, "no-consumer"))
    obstacles = (each.code for each in status.findings if each.code == "held-obstacle")
    if cause := next(causes, None) or next(obstacles, None):
        return advice(f"deal with the finding {cause} first")
    if evidence.queue.is_stream:
        return advice("make the consumer faster, or spread the load over a super stream")
    if (stalled := stalled_for(evidence) or 0) >= TWO_REPORTS:
        seen = f"nothing was acked for {format_duration(stalled)}"
        return advice(f"{seen}, so see in the consumer's log whether it hangs")
    keys = [report.key for report in evidence.reports]
    if status.group:
        more = "add consumers, unless a hot key is the cause"
    elif _has_workers(evidence, status) and keys and all(key == "" for key in keys):
        more = "use --parallel or partitions"
    else:
        more = "use partitions"
    return advice(f"make the handler faster, or {more}. See: sacctl docs handle-keys-in-parallel")
