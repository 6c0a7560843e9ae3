import pytest

from sacctl.rabbit.behaviour import UNKNOWN, Behaviour
from sacctl.rabbit.policies import hidden_settings, with_policies
from sacctl.rabbit.queues import Queue


def policy(limit, pattern="^q", kind="queues", priority=0, **more):
    definition = {"delivery-limit": limit} | more
    about = {"name": f"limit-{limit}", "priority": priority, "definition": definition}
    return about | {"pattern": pattern, "apply-to": kind}


@pytest.mark.parametrize(
    ("policies", "operator_policies", "names", "limit"),
    [
        ([policy(3, pattern="^other"), policy(4, kind="classic_queues")], [], None, 20),
        ([policy(-1)], [], None, None),
        ([policy(-1)], [policy(50)], None, 50),
        ([policy(3)], [policy(50)], None, 3),
        ([policy(3), policy(4, priority=1)], [], None, 4),
        ([policy(3), policy(4, priority=1, **{"ha-mode": "all"})], [], None, 3),
        ([policy(3), policy(4)], [], None, UNKNOWN),
        ([policy(3), policy(4)], [], ("limit-4", None), 4),
        ([policy(3, pattern=r"\p{L}")], [], None, UNKNOWN),
        ([policy(3, pattern="^q{,2}")], [], None, UNKNOWN),
        ([policy(3)], None, None, UNKNOWN),
        ([policy(3, pattern="[[:alpha:]]")], [], None, UNKNOWN),
        ([policy(3, pattern=r"\p{N}")], [], (None, None), 20),
    ],
)
def test_the_limit_by_the_lists_of_policies(policies, operator_policies, names, limit):
    queue = with_policies(Queue("q", "/", "quorum"), (4, 0), (policies, operator_policies), names)
    assert Behaviour(queue, (4, 0)).delivery_limit == limit


@pytest.mark.parametrize(
    ("own", "hidden"),
    [
        ({"max-length": 9}, []),
        ({"max-length": 9, "delivery-limit": 3, "message-ttl": 5}, []),
        ({"max-length": 7}, ["max-length"]),
        (None, ["max-length"]),
    ],
)
def test_a_copy_that_was_made_with_rabbitmqctl_is_checked_too(own, hidden):
    copy = policy(2**31 - 1, "^q$", priority=1000, **{"max-length": 9}) | {"name": "sacctl-q"}
    listed = [copy, *([policy(0) | {"definition": own}] if own else [])]
    queue = with_policies(Queue("q", "/", "quorum"), (4, 0), (listed, []), None)
    assert hidden_settings(Behaviour(queue, (4, 0))) == hidden
