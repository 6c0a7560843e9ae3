"""A partitioned group's status, from those of its partitions."""

from collections.abc import Iterator

import msgspec

from sacctl.base.text import counted
from sacctl.rabbit.findings import Finding, advice, command, type_flag
from sacctl.rabbit.queues import PARTITIONS, target_of
from sacctl.status.logic.evidence import Evidence
from sacctl.status.logic.status import Consumer, Status, by_number


class Share(msgspec.Struct):
    """The partitions on which one worker, or one connection of another library, is active."""

    name: str
    host: str | None
    partitions: list[str]
    ready: int | None
    connection_name: str | None
    standing: str | None
    label: str
    """A name that tells this consumer from others with the same tag."""


class GroupStatus(msgspec.Struct):
    name: str
    vhost: str
    partitions: int
    ready: int | None
    skew: float | None
    """The largest partition's backlog over the mean."""
    workers: list[Share]


def document_of(statuses: list[Status]) -> dict[str, object]:
    """The shape of `status --json`."""
    groups = [group_status(members) for members in by_group(statuses) if members[0].group]
    return {"queues": statuses} | ({"groups": groups} if groups else {})


def by_group(statuses: list[Status]) -> list[list[Status]]:
    """One list for each group's partitions and for each other queue, in order of appearance."""
    members: dict[tuple[str, str | None, str], list[Status]] = {}
    for status in statuses:
        key = status.vhost, status.group, "" if status.group else status.title
        members.setdefault(key, []).append(status)
    return list(members.values())


def total(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def group_status(partitions: list[Status]) -> GroupStatus:
    shares = [
        Share(
            consumer.name,
            consumer.host,
            sorted((status.name for status in queues), key=by_number),
            total([status.ready for status in queues]),
            None if consumer.worker_id else consumer.connection_name,
            consumer.standing,
            f"{consumer.kind} consumers" if consumer.kind else consumer.process_label,
        )
        for consumer, queues in _owners(partitions)
    ]
    shares.sort(key=lambda share: share.label)
    first, ready = partitions[0], total([status.ready for status in partitions])
    largest = max(status.ready or 0 for status in partitions)
    skew = round(largest * len(partitions) / ready, 2) if ready else None
    return GroupStatus(first.group or "", first.vhost, len(partitions), ready, skew, shares)


def _owners(partitions: list[Status]) -> list[tuple[Consumer, list[Status]]]:
    owned: dict[str, tuple[Consumer, list[Status]]] = {}
    for status in partitions:
        for consumer in status.consumers:
            # Consumers with no channel cannot be told apart, so they count as one share.
            who = consumer.worker_id or consumer.connection or consumer.kind or consumer.tag
            _, queues = owned.setdefault(who, (consumer, []))
            if consumer is status.active:
                queues.append(status)
    return list(owned.values())


def group_findings(first: Evidence, partitions: list[Status]) -> Iterator[Finding]:
    queue = first.queue
    group, count = queue.group or "", queue.arguments[PARTITIONS]
    wanted = target_of(group, count).queues
    # The exchange hashes over whatever is bound to it, so any change there moves keys.
    if first.bound is not None and sorted(first.bound) != sorted(wanted):
        message = f"the exchange '{group}' is not bound to exactly its {count} partitions"
        fix = command("declare", queue, *type_flag(queue), "--partitions", str(count), name=group)
        if len(first.bound) > len(set(first.bound) & set(wanted)):
            fix = advice(f"remove the other bindings of that exchange, and run: {fix}")
        message += ", so keys have moved to other queues"
        yield Finding("partitions-changed", "critical", message, fix)
    if first.broker.uses_khepri and first.behaviour.khepri_moves_keys:
        message = "with the Khepri store, RabbitMQ before 4.3 can move keys to other partitions"
        fix = advice(
            "stop the publishers, drain it, and upgrade to 4.3. See: sacctl docs partitions"
        )
        yield Finding("unstable-hash", "warning", message, fix)
    if len(partitions) < count:
        return
    owners = _owners(partitions)
    for worker in (consumer for consumer, _ in owners if consumer.standing == "aside"):
        message = (
            f"{worker.name} was emptied by a handover, "
            "and takes partitions only if no other worker can"
        )
        fix = command("rebalance", queue, f"--include={worker.name}", name=group)
        yield Finding("worker-aside", "note", message, fix)
    # Workers balance by themselves. The broker leaves everything with whoever came first.
    if all(status.active for status in partitions) and not all(c.worker_id for c, _ in owners):
        owners = [(c, queues) for c, queues in owners if c.standing in (None, "regular")]
        busiest, most = max(owners, key=lambda pair: len(pair[1]))
        fewest = min(len(queues) for _, queues in owners)
        if all(c.connection for c, _ in owners) and len(most) > 1 + fewest:
            others = counted(len(owners) - 1, "other connection")
            message = (
                f"{busiest.process_label} holds {len(most)} of {count} partitions, beside {others}"
            )
            how = "subscribe to its own share first, and restart them all together"
            if first.behaviour.has_priorities:
                how = f"give its own share a higher x-priority, or {how}"
            if first.behaviour.leaves_ghosts:
                how += ". On this version a priority can leave a queue with no active consumer"
            fix = advice(f"have each process {how}. See: sacctl docs partitions")
            yield Finding("unbalanced", "warning", message, fix)
