import pytest

from sacctl.core.behaviour import UNKNOWN, Behaviour
from sacctl.core.policies import with_policy
from sacctl.core.queues import Queue


def policy(limit, pattern="^q", kind="queues"):
    return {"pattern": pattern, "apply-to": kind, "definition": {"delivery-limit": limit}}


@pytest.mark.parametrize(
    ("policies", "operator_policies", "limit"),
    [
        ([policy(3, pattern="^other"), policy(4, kind="classic_queues")], [], 20),
        ([policy(-1)], [], None),
        ([policy(-1)], [policy(50)], 50),
        ([policy(3)], [policy(50)], 3),
        ([policy(3), policy(4)], [], UNKNOWN),
        ([policy(3, pattern=r"\p{L}")], [], UNKNOWN),
    ],
)
def test_the_limit_by_the_lists_of_policies(policies, operator_policies, limit):
    queue = with_policy(Queue("q", "/", "quorum"), policies, operator_policies)
    assert Behaviour(queue, (4, 0)).delivery_limit == limit
