"""How many more returns a message can afford before its quorum queue drops it."""

from sacctl.core.behaviour import Behaviour
from sacctl.core.messages import Delivery
from sacctl.core.working.returns import counted_returns

LARGEST_RESERVE = 5


def reserve(limit: int) -> int:
    """The returns that are kept for crashes, and for workers that cannot read the mark."""
    return min(LARGEST_RESERVE, (limit + 1) // 4)


def is_near_limit(delivery: Delivery, behaviour: Behaviour) -> bool:
    """Whether one more return would leave no more than the reserve.

    A limit that cannot be read counts as the version's default, until a message has outlived that.
    """
    limit, returns = behaviour.visible_delivery_limit, counted_returns(delivery)
    if limit is None or (returns > limit and not behaviour.queue.policy_is_known):
        return False
    return limit - returns - 1 <= reserve(limit)
