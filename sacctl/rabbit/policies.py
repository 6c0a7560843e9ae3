"""Which of a vhost's policies apply to a queue, by the rules of `rabbit_policy.erl`.

The API's lists of policies are current, while a queue's statistics show its policy late or never.
"""

import re
from dataclasses import replace
from typing import Any

from sacctl.rabbit.queues import Policy, Queue, Version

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


class _Undecided(Exception):
    pass


def with_policies(
    queue: Queue,
    version: Version,
    lists: tuple[Listed, Listed | None],
    names: tuple[str | None, str | None] | None,
) -> Queue:
    """`lists` and `names` are pairs: policy, then operator policy. The statistics give `names`."""
    found, is_known = [], lists[1] is not None or (names is not None and names[1] is None)
    for index, listed in enumerate(lists):
        try:
            best = _best(listed or [], queue, version)
        except (re.error, _Undecided):
            best = next(
                (each for each in listed or [] if names and each["name"] == names[index]), None
            )
            is_known &= best is not None or (names is not None and not names[index])
        found.append(Policy(best["name"], best["priority"], best["definition"]) if best else None)
    return replace(queue, policy=found[0], operator_policy=found[1], policy_is_known=is_known)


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
