from collections import Counter, deque

from hypothesis import given
from hypothesis import strategies as st

from sacctl.core.messages import Delivery
from sacctl.core.working.returns import FURTHER_RETURNS, Rotation


@given(st.integers(1, 12), st.integers(0, 30), st.booleans())
def test_a_rotation_restores_the_list_and_does_not_lengthen_it(prefetch, more, same_bodies):
    length, steps = prefetch + more, 0
    returned = deque(range(length))
    # The earlier a message, the more often it has come back.
    counts = Counter({number: 1 + (length - number) // 7 for number in returned})
    before = counts.copy()

    def take_and_return(size):
        assert size <= length
        numbers = [returned.popleft() for _ in range(size)]
        batch = [
            Delivery(1, True, "", "q", {"x-delivery-count": counts[n]}, {}, b"", body, 0)
            for n in numbers
            for body in [b"" if same_bodies else b"%d" % n]
        ]
        returned.extend(numbers)
        counts.update(numbers)
        return batch

    rotation = Rotation(take_and_return(prefetch))
    while rotation.wanted:
        rotation.take(take_and_return(rotation.wanted))
        steps += 1
    assert steps <= length.bit_length() + 1
    assert list(returned) == list(range(length))
    assert max((counts - before).values()) <= FURTHER_RETURNS
