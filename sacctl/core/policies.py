"""A queue's policy from the vhost's lists, for where the statistics do not show it."""

import re
from dataclasses import replace
from typing import Any

from sacctl.core.queues import Queue

Policy = dict[str, Any]


def with_policy(queue: Queue, policies: list[Policy], operator_policies: list[Policy]) -> Queue:
    """It stays unknown where several compete, since the broker skips those that do not suit."""
    unknown, merged = replace(queue, policy_is_known=False), dict[str, Any]()
    for listed in policies, operator_policies:
        try:
            matching = [policy["definition"] for policy in listed if _applies(policy, queue)]
        except re.error:
            return unknown
        if len(matching) > 1:
            return unknown
        for name, value in matching[0].items() if matching else ():
            # Of two limits the lower one wins, and a negative one is no limit.
            limits = [n for n in (value, merged.get(name)) if type(n) is int and n >= 0]
            merged[name] = min(limits, default=value)
    return replace(queue, policy=merged)


def _applies(policy: Policy, queue: Queue) -> bool:
    kinds = "all", "queues", f"{queue.type}_queues"
    return policy["apply-to"] in kinds and re.search(policy["pattern"], queue.name) is not None
