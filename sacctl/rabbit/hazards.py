"""Queue settings that can lose or reorder messages: their findings, fixes and refusals."""

from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache
from typing import Any

from msgspec.structs import replace

from sacctl.base.errors import AnswerIsNo, Unknown
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.findings import (
    Code,
    Finding,
    NewQueueFix,
    advice,
    command,
    replacement,
    set_policy,
)
from sacctl.rabbit.policies import hidden_settings
from sacctl.rabbit.queues import HOLDS_KEYS, NEVER_REACHED, PARTITIONS, SAC, Policy, Queue

PARKING_OPTIONS = "--max-attempts 3 --on-failure park"
_KNOWN_ARGUMENTS = [
    PARTITIONS,
    HOLDS_KEYS,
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


def hazards(behaviour: Behaviour) -> Iterator[Finding]:
    queue = behaviour.queue

    def warning(code: Code, message: str, fix: str | None = None) -> Finding:
        return Finding(code, "warning", message, fix or _new_queue(behaviour))

    for argument in queue.arguments:
        if meant := meant_by(argument):
            yield warning("misspelt-argument", f"RabbitMQ ignores '{argument}'; it wants '{meant}'")
    if finding := delivery_limit(behaviour):
        yield finding
    if queue.arguments.get("x-max-priority"):
        yield warning("message-priority", "a message with a higher priority overtakes the others")
    if behaviour.is_mirrored:
        message = "a policy's ha-mode mirrors this queue, so when the cluster splits, each side can"
        message += " have an active consumer, and one side's messages are lost when it heals"
        # A quorum queue, since merely lifting the policy would leave a single copy.
        as_quorum = replace(behaviour, queue=replace(queue, type="quorum"))
        yield warning("mirrored", message, _new_queue(as_quorum))
    if behaviour.delays_returns:
        fix = set_policy(queue, "delayed-retry", "delayed-retry-type")
        yield warning("delayed-retry", "later messages overtake one that is returned", fix)
    if (ttl := behaviour.setting("message-ttl")) is not None:
        message = f"a message that waits for {ttl:,} ms {_fate(behaviour)}"
        yield warning("message-ttl", message, _lift(queue, "message-ttl", "message-ttl"))
    if (expiry := behaviour.setting("expires")) is not None:
        message = f"the queue is deleted, messages and all, after {expiry:,} ms with no consumer"
        yield warning("queue-expires", message, _lift(queue, "queue-expires", "expires"))
    if behaviour.drops_head is True:
        message = f"when the queue is full, its oldest message {_fate(behaviour)}"
        yield warning("length-limit", message, _refuse_when_full(behaviour))
    if not queue.durable:
        message = "the queue and its messages are deleted when the broker restarts"
        yield warning("not-durable", message)
    if queue.auto_delete:
        message = "the queue and its messages are deleted when its last consumer disconnects"
        yield warning("auto-delete", message)
    if queue.policy and (hidden := hidden_settings(behaviour)):
        theirs = queue.original if isinstance(queue.original, Policy) else None
        of = f"the policy '{theirs.name}'" if theirs else "a policy that no longer applies"
        message = (
            f"'{queue.policy.name}' is a copy of {of}, and hides a change to {', '.join(hidden)}"
        )
        yield warning("stale-policy", message, set_policy(queue, "stale-policy", None))


def delivery_limit(behaviour: Behaviour) -> Finding | None:
    limit = behaviour.delivery_limit
    if isinstance(limit, Unknown):  # A policy can lift the default, but only lower the queue's own.
        has_own = behaviour.queue.arguments.get("x-delivery-limit") is not None
        limit = behaviour.visible_delivery_limit if has_own else None
    if limit is None:
        return None
    message = f"{at_limit(behaviour, limit)}; every failover or restart of a consumer can return it"
    if not behaviour.counts_nacks:
        message += ", but a nack does not count"
    return Finding("delivery-limit", "warning", message, lift_delivery_limit(behaviour))


def at_limit(behaviour: Behaviour, limit: int) -> str:
    return f"a message that is returned more than {limit} times {_fate(behaviour)}"


def way_past_limit(behaviour: Behaviour) -> str:
    """The fix when workers avoid a queue near its limit. A migration uses the remaining returns."""
    queue, fix = behaviour.queue, lift_delivery_limit(behaviour)
    if queue.group or not isinstance(fix, NewQueueFix):
        return fix
    first = f"first mend the handler, or restart the workers with {PARKING_OPTIONS}"
    return f"{command('migrate', queue, f'{queue.name}-v2')}  # {first}"


def lift_delivery_limit(behaviour: Behaviour) -> str:
    """The fix for a delivery limit: a policy, or a new queue if an argument sets the limit."""
    for source in "operator_policy", "arguments":
        lifted = Policy("", 0, {"delivery-limit": NEVER_REACHED})
        alone = Queue("", "", "quorum", policy=lifted, **{source: getattr(behaviour.queue, source)})
        if replace(behaviour, queue=alone).delivery_limit is not None:
            is_own = source == "arguments"
            return _safe_replacement(behaviour.queue) if is_own else _ask_operator(behaviour.queue)
    return set_policy(behaviour.queue, "delivery-limit", "delivery-limit")


def _new_queue(behaviour: Behaviour) -> str:
    queue = behaviour.queue
    accepted = {key: value for key, value in queue.arguments.items() if not behaviour.refuses(key)}
    return _safe_replacement(replace(queue, arguments=accepted))


def _safe_replacement(queue: Queue) -> str:
    """The command that declares a new queue without the arguments that have a finding."""
    risky = ["x-delivery-limit", "x-max-priority", "x-message-ttl", "x-expires"]
    arguments = queue.arguments
    risky += [key for key in arguments if key.startswith("x-delayed-retry-")]
    if Behaviour(Queue("", "", queue.type, arguments), ()).drops_head:
        arguments = arguments | {"x-overflow": "reject-publish"}
    return replacement(replace(queue, arguments=arguments), [*risky, *filter(meant_by, arguments)])


def is_meant_as_sac(arguments: dict[str, Any]) -> bool:
    return any(value and SAC in (key, meant_by(key)) for key, value in arguments.items())


@cache
def meant_by(argument: str) -> str | None:
    if argument in _KNOWN_ARGUMENTS:
        return None
    spelt = "x-" + argument.strip().lower().replace("_", "-").removeprefix("x-")
    return next(iter(get_close_matches(spelt, _KNOWN_ARGUMENTS, 1, 0.85)), None)


def _fate(behaviour: Behaviour) -> str:
    exchange = behaviour.setting("dead-letter-exchange")
    if exchange is None:
        return "is dropped" if behaviour.queue.policy_is_known else "is dropped or dead-lettered"
    key = behaviour.setting("dead-letter-routing-key")
    where = f"the exchange '{exchange}'" if exchange else "the default exchange"
    return f"goes to {where}{f' with the key {key!r}' if key else ''}, out of order"


def _lift(queue: Queue, code: Code, setting: str) -> str | None:
    """The fix that removes this setting, or None if that takes a new queue."""
    if _by_operator(queue, setting) is not None:
        return _ask_operator(queue)
    return None if f"x-{setting}" in queue.arguments else set_policy(queue, code, setting)


def _refuse_when_full(behaviour: Behaviour) -> str | None:
    queue = behaviour.queue
    if not behaviour.may_be_quorum and "x-overflow" in queue.arguments:
        return None
    if _by_operator(queue, "overflow") is not None:
        return _ask_operator(queue)
    return set_policy(queue, "length-limit", "overflow")


def _by_operator(queue: Queue, setting: str) -> Any:
    return queue.operator_policy.definition.get(setting) if queue.operator_policy else None


def _ask_operator(queue: Queue) -> str:
    assert queue.operator_policy is not None
    name = queue.operator_policy.name
    return advice(f"the operator policy '{name}' sets this, and only its owner can lift it")


def require_keeps(
    behaviour: Behaviour, ready: int | None, size: int | None, for_long: bool
) -> None:
    """Refuse if this queue could lose a message that is about to be put on it."""
    codes = ["length-limit"] * behaviour.is_nearly_full(ready, size)
    if for_long:
        codes += "message-ttl", "queue-expires"
    refuse_hazards(behaviour, codes, "a message could be lost")


def refuse_hazards(behaviour: Behaviour, codes: list[str], danger: str) -> None:
    for finding in hazards(behaviour):
        if finding.code in codes:
            cause = f"{danger}: on '{behaviour.queue.name}', {finding.message}"
            raise AnswerIsNo(cause, "To lift that:", finding.fix)
