"""Findings about a queue's settings: those that lose or reorder messages."""

import json
import re
import shlex
from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache
from typing import Any

from sacctl.core.behaviour import Behaviour
from sacctl.core.queues import DELIVERY_LIMIT, NEVER_REACHED, PARTITIONS, Queue, Version, target_of
from sacctl.core.snapshot import Finding

_KNOWN_ARGUMENTS = [
    PARTITIONS,
    *(
        f"x-{name}"
        for name in """
        consumer-disconnected-timeout consumer-timeout dead-letter-exchange
        dead-letter-routing-key dead-letter-strategy delayed-retry-max delayed-retry-min
        delayed-retry-type delivery-limit expires initial-cluster-size max-age
        max-in-memory-bytes max-in-memory-length max-length max-length-bytes max-priority
        message-ttl overflow queue-leader-locator queue-master-locator queue-mode queue-type
        queue-version quorum-initial-group-size quorum-target-group-size single-active-consumer
        stream-filter-size-bytes stream-max-segment-size-bytes
        """.split()  # noqa: SIM905
    ),
]


def command(verb: str, queue: Queue, *words: str, name: str | None = None) -> str:
    """A sacctl command about `queue` that can be pasted into a shell."""
    name = name or queue.name
    vhost = ["--vhost", queue.vhost] if queue.vhost != "/" else []
    if name.startswith("-"):
        return f"SACCTL_QUEUE={shlex.quote(name)} {shlex.join(['sacctl', verb, *words, *vhost])}"
    return shlex.join(["sacctl", verb, name, *words, *vhost])


def replacement(queue: Queue) -> str:
    kind = ["--type", "quorum"] if queue.type == "quorum" else []
    declare = command("declare", queue, *kind, name=f"{queue.name}-v2")
    return f"{declare}  # then move over: docs/migrating.md"


def hazards(queue: Queue, version: Version) -> Iterator[Finding]:
    def warning(code: str, message: str, fix: str | None = None) -> Finding:
        return Finding(code, "warning", message, fix or replacement(queue))

    for argument in queue.arguments:
        if meant := _meant(argument):
            yield warning("misspelt-argument", f"RabbitMQ ignores '{argument}'; it wants '{meant}'")
    if finding := delivery_limit(queue, version):
        yield finding
    if queue.arguments.get("x-max-priority"):
        yield warning("message-priority", "a message with a higher priority overtakes the others")
    if (ttl := queue.setting("message-ttl")) is not None:
        message = f"a message that waits for {ttl:,} ms is dropped"
        yield warning("message-ttl", message, _without(queue, "message-ttl"))
    if (expiry := queue.setting("expires")) is not None:
        message = f"the queue is deleted, messages and all, after {expiry:,} ms with no consumer"
        yield warning("queue-expires", message, _without(queue, "expires"))
    limited = any(queue.setting(name) is not None for name in ("max-length", "max-length-bytes"))
    overflow = queue.arguments.get("x-overflow") or queue.policy.get("overflow") or "drop-head"
    if limited and overflow == "drop-head":
        mendable = "x-overflow" not in queue.arguments
        fix = _set_policy(queue, queue.policy | {"overflow": "reject-publish"})
        message = "when the queue is full, its oldest messages are dropped"
        yield warning("length-limit", message, fix if mendable else None)
    if not queue.durable:
        yield warning("not-durable", "the queue and its messages go when the broker restarts")
    if queue.auto_delete:
        yield warning("auto-delete", "the queue and its messages go with its last consumer")


def delivery_limit(queue: Queue, version: Version) -> Finding | None:
    limit = Behaviour(queue, version).visible_delivery_limit
    if limit is None:
        return None
    lifted = queue.policy | {"delivery-limit": NEVER_REACHED}
    mended = Queue(queue.name, queue.vhost, queue.type, queue.arguments, lifted)
    message = f"a message is dropped once it is returned more than {limit} times"
    message += ", and every failover or restart of a consumer can return it"
    if Behaviour(mended, version).delivery_limit is None:
        return Finding("delivery-limit", "warning", message, _set_policy(queue, lifted))
    message += f"; no policy can raise the queue's own {DELIVERY_LIMIT}"
    return Finding("delivery-limit", "warning", message, replacement(queue))


def group_findings(partition: Queue, bound: list[str]) -> list[Finding]:
    """The exchange hashes over whatever is bound to it, so any change there moves keys."""
    group, count = partition.group or "", partition.arguments[PARTITIONS]
    if sorted(bound) == sorted(target_of(group, count).queues):
        return []
    message = f"the exchange '{group}' is not bound to exactly its {count} partitions"
    message += ", so keys have moved to other queues"
    kind = ["--type", "quorum"] if partition.type == "quorum" else []
    fix = command("declare", partition, *kind, "--partitions", str(count), name=group)
    return [Finding("partitions-changed", "critical", message, f"{fix}  # and unbind any others")]


@cache
def _meant(argument: str) -> str | None:
    if argument in _KNOWN_ARGUMENTS:
        return None
    spelt = "x-" + argument.strip().lower().replace("_", "-").removeprefix("x-")
    return next(iter(get_close_matches(spelt, _KNOWN_ARGUMENTS, 1, 0.85)), None)


def _without(queue: Queue, setting: str) -> str | None:
    if f"x-{setting}" in queue.arguments:
        return None
    rest = {key: value for key, value in queue.policy.items() if key != setting}
    # A policy cannot be empty, so give it a setting that changes nothing here.
    return _set_policy(queue, rest or {"queue-leader-locator": "client-local"})


def _set_policy(queue: Queue, definition: dict[str, Any]) -> str:
    """Only one policy applies to a queue, so this one outranks the present one and repeats it."""
    pattern = "^" + re.sub(r"([\\.^$*+?()\[\]{}|])", r"\\\1", queue.name) + "$"
    options = ["-p", queue.vhost, "--apply-to", "queues", "--priority", "1000"]
    policy = [f"sacctl-{queue.name}", pattern, json.dumps(definition)]
    return shlex.join(["rabbitmqctl", "set_policy", *options, *policy])
