"""Which policy applies to a queue, and the copies by which sacctl changes one setting.

Only one policy applies to a queue. So a copy repeats the user's policy at a higher priority, for
exactly the queues that it names. A comment in its pattern lists the settings that were changed.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from sacctl.base.errors import Unknown
from sacctl.rabbit.behaviour import UNKNOWN, Behaviour
from sacctl.rabbit.queues import NEVER_REACHED, Policy, Queue, Version, short_digest

Listed = list[dict[str, Any]]
_READ_DIFFERENTLY = re.compile(r"\[:|\[\^?\[|\{,|\[[^]]*(--|&&|~~|\|\|)")
"""Pattern syntax that Python's `re` and the broker's PCRE read differently."""
_FOR_STREAMS = {"max-age", "stream-max-segment-size-bytes", "initial-cluster-size"}
_NOT_FOR_QUORUM = {
    *("max-priority", "queue-mode", "queue-master-locator", "ha-mode", "ha-params"),
    *("ha-sync-mode", "ha-promote-on-shutdown", "ha-promote-on-failure"),
}
_NOT_FOR_CLASSIC = {"delivery-limit", "dead-letter-strategy"}
_NOT_FOR_CLASSIC_SINCE_3_12_7 = {"max-in-memory-length", "max-in-memory-bytes", "target-group-size"}
LEAST_PRIORITY = 1000
SAFE_VALUES: dict[str, Any] = {
    "delivery-limit": NEVER_REACHED,
    "overflow": "reject-publish",
    "delayed-retry-type": "disabled",
    "message-ttl": None,
    "expires": None,
}
"""What a copy can change, and to what. None takes the setting out."""
_MARK = re.compile(r"\(\?#sacctl changed ([a-z, -]*)\)$")
_MOST_NAMES = 50
"""PCRE compiles a pattern of up to 64 kB, at two bytes for each character of a name."""


class _Undecided(Exception):
    """We cannot work out which policy the broker picks."""


def with_policies(
    queue: Queue,
    version: Version,
    lists: tuple[Listed, Listed | None],
    names: tuple[str | None, str | None] | None,
) -> Queue:
    """Find which of a vhost's policies apply to a queue, by the rules of `rabbit_policy.erl`.

    `lists` has the current policies. `names` has those that the queue's statistics report, which
    lag, and so only decide unclear cases. Each is a pair: the policy, then the operator policy.
    """
    found, is_known = [], lists[1] is not None or (names is not None and names[1] is None)
    for index, listed in enumerate(lists):
        try:
            best = _best(listed or [], queue, version)
        except (re.error, _Undecided):
            best = next(
                (each for each in listed or [] if names and each["name"] == names[index]), None
            )
            is_known &= best is not None or (names is not None and not names[index])
        found.append(_policy(best))
    queue = replace(queue, policy=found[0], operator_policy=found[1], policy_is_known=is_known)
    if not (queue.policy and _is_copy(queue.policy, queue)):
        return queue
    theirs = [each for each in lists[0] if not _MARK.search(each["pattern"])]
    try:
        original = _best([e for e in theirs if e["name"] != _name_for([queue])], queue, version)
    except (re.error, _Undecided):
        return replace(queue, original=UNKNOWN)
    return replace(queue, original=_policy(original))


def _policy(listed: dict[str, Any] | None) -> Policy | None:
    if listed is None:
        return None
    return Policy(listed["name"], listed["priority"], listed["definition"], listed["pattern"])


def _best(listed: Listed, queue: Queue, version: Version) -> dict[str, Any] | None:
    matching = [policy for policy in listed if _applies(policy, queue, version)]
    matching.sort(key=lambda policy: -policy["priority"])
    if len(matching) > 1 and matching[0]["priority"] == matching[1]["priority"]:
        raise _Undecided
    return matching[0] if matching else None


def _applies(policy: dict[str, Any], queue: Queue, version: Version) -> bool:
    if policy["apply-to"] not in ("all", "queues", f"{queue.type}_queues"):
        return False
    if policy["definition"].keys() & _unsuitable(queue, version):
        return False  # The broker then skips the whole policy.
    if _READ_DIFFERENTLY.search(policy["pattern"]):
        raise _Undecided
    return re.search(policy["pattern"].encode(), queue.name.encode()) is not None


def _unsuitable(queue: Queue, version: Version) -> set[str]:
    if queue.type == "quorum":
        return _FOR_STREAMS | _NOT_FOR_QUORUM
    before_4 = {"queue-leader-locator"} if version < (4,) else set()
    newer = _NOT_FOR_CLASSIC_SINCE_3_12_7 if version >= (3, 12, 7) else set()
    return _FOR_STREAMS | _NOT_FOR_CLASSIC | before_4 | newer


def _is_copy(policy: Policy, queue: Queue) -> bool:
    return bool(_MARK.search(policy.pattern)) or policy.name == _name_for([queue])


def _changed_by(queue: Queue) -> set[str]:
    """The settings that the queue's copy has changed, if it has a copy."""
    if queue.policy is None or not _is_copy(queue.policy, queue):
        return set()
    if mark := _MARK.search(queue.policy.pattern):
        return set(mark[1].split(", ")) & SAFE_VALUES.keys()
    # A copy that was made with rabbitmqctl has no comment.
    return {key for key, safe in SAFE_VALUES.items() if queue.policy.definition.get(key) == safe}


def _definition(behaviour: Behaviour, of: Policy | None, changed: Iterable[str]) -> dict[str, Any]:
    wanted = (of.definition if of else {}) | {key: SAFE_VALUES[key] for key in sorted(changed)}
    kept = {k: v for k, v in wanted.items() if v is not None and not behaviour.refuses_in_policy(k)}
    # A policy cannot be empty, so fall back on the queue's own `overflow`, which changes nothing.
    return kept or {"overflow": behaviour.queue.arguments.get("x-overflow", "drop-head")}


def hidden_settings(behaviour: Behaviour) -> list[str]:
    """The settings in which the queue's copy no longer follows the user's own policy."""
    queue = behaviour.queue
    if not (queue.policy and _is_copy(queue.policy, queue)) or isinstance(queue.original, Unknown):
        return []
    wanted = _definition(behaviour, queue.original, _changed_by(queue))
    present = _definition(behaviour, queue.policy, ())
    return sorted(key for key in wanted.keys() | present if wanted.get(key) != present.get(key))


def copies(
    changes: Iterable[tuple[Behaviour, Collection[str], bool]],
) -> Iterator[tuple[Policy, list[Queue]]]:
    """The policies that make these changes, each with its queues.

    A change is a queue, the settings to make safe, and whether to copy the user's policy anew.
    Queues that need one definition share a copy, as the broker tries each policy on each queue.
    """
    alike = defaultdict[tuple[str, str, str], list[tuple[Queue, dict[str, Any]]]](list)
    for behaviour, settings, is_anew in changes:
        queue = behaviour.queue
        changed = sorted({*_changed_by(queue), *settings})
        source = queue.original if is_anew else queue.policy
        assert not isinstance(source, Unknown)
        definition = _definition(behaviour, source, changed)
        alike[queue.vhost, ", ".join(changed), repr(sorted(definition.items()))].append(
            (queue, definition)
        )
    for (_, comment, _), members in alike.items():
        members.sort(key=lambda member: member[0].name)
        for start in range(0, len(members), _MOST_NAMES):
            queues = [queue for queue, _ in members[start : start + _MOST_NAMES]]
            name, present = _name_for(queues), filter(None, (each.policy for each in queues))
            priority = max([LEAST_PRIORITY, *(p.priority + (p.name != name) for p in present)])
            names = "|".join(re.sub(r"([\\.^$*+?()\[\]{}|])", r"\\\1", q.name) for q in queues)
            pattern = f"^({names})$(?#sacctl changed {comment})"
            yield Policy(name, priority, members[0][1], pattern), queues


def _name_for(queues: list[Queue]) -> str:
    if len(queues) == 1:
        return f"sacctl-{queues[0].name}"
    digest = short_digest("\n".join(each.name for each in queues))[:6]
    return f"sacctl-{queues[0].name}-and-{len(queues) - 1}-more-{digest}"
