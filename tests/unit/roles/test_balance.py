from collections import Counter
from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from sacctl.roles.moves import plan_moves


def spread(owners, workers):
    load = Counter(owners)
    return max(load[worker] for worker in workers) - min(load[worker] for worker in workers)


@given(st.lists(st.sampled_from([*"abcdefghij", None]), min_size=1, max_size=70), st.integers(1, 9))
def test_a_plan_balances_and_then_stays_still(before, count):
    workers, owners = list("abcdefghi"[:count]), {f"q.{i}": owner for i, owner in enumerate(before)}
    after = owners | plan_moves(owners, workers)
    assert set(after.values()) <= set(workers) and spread(after.values(), workers) <= 1
    assert plan_moves(after, workers) == {}


@given(st.lists(st.sampled_from("abcd"), min_size=1, max_size=5))
def test_no_balanced_layout_is_fewer_moves_away(before):
    workers = list("abc")
    fewest = min(
        sum(old != new for old, new in zip(before, layout, strict=True))
        for layout in product(workers, repeat=len(before))
        if spread(layout, workers) <= 1
    )
    assert len(plan_moves({f"q.{i}": owner for i, owner in enumerate(before)}, workers)) == fewest
