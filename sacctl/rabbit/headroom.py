"""How many more returns a message can afford before its quorum queue drops it."""

from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.returns import counted_returns

LARGEST_RESERVE = 5
FEW_RETURNS = 10
"""With this few returns left, standbys leave first. Each could otherwise spend one as it stops."""


def reserve(limit: int) -> int:
    """The returns that are kept for crashes, and for workers that cannot read the mark."""
    return min(LARGEST_RESERVE, (limit + 1) // 4)


def returns_left(delivery: Delivery, behaviour: Behaviour, cost: int) -> int | None:
    """How many returns the message has left after an exit that costs `cost`. None with no limit.

    A limit that cannot be read counts as the version's default, until a message has outlived that.
    """
    limit, returns = behaviour.visible_delivery_limit, counted_returns(delivery)
    if limit is None or (returns > limit and not behaviour.queue.policy_is_known):
        return None
    return limit - returns - cost


def is_near_limit(left: int | None, limit: int) -> bool:
    return left is not None and left <= reserve(limit)
