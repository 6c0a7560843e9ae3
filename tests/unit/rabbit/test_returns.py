from collections import Counter, deque

from hypothesis import given
from hypothesis import strategies as st

from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.returns import RETURNS_OF_A_CIRCUIT, Lap


class Returns:
    def __init__(self, length, same_bodies=False):
        self.list, self._same_bodies = deque(range(length)), same_bodies
        # The earlier a message, the more often it has come back.
        self.counts = Counter({number: 1 + (length - number) // 7 for number in self.list})

    def take_and_return(self, size):
        assert size <= len(self.list)
        numbers = [self.list.popleft() for _ in range(size)]
        taken = [
            Delivery(1, True, "", "q", {"x-delivery-count": self.counts[n]}, {}, b"", body, 0)
            for n in numbers
            for body in [b"" if self._same_bodies else b"%d" % n]
        ]
        self.list.extend(numbers)
        self.counts.update(numbers)
        return taken


@given(st.integers(1, 12), st.integers(0, 30), st.booleans())
def test_a_lap_restores_the_list_and_does_not_lengthen_it(prefetch, more, same_bodies):
    returns = Returns(prefetch + more, same_bodies)
    before = returns.counts.copy()
    lap = Lap(returns.take_and_return(prefetch))
    while lap.wanted:
        lap.take(returns.take_and_return(lap.wanted))
    assert list(returns.list) == list(range(lap.length)) == list(range(prefetch + more))
    assert max((returns.counts - before).values()) <= RETURNS_OF_A_CIRCUIT


@given(st.integers(1, 8), st.lists(st.integers(0, 10), max_size=6))
def test_a_list_that_was_held_whole_stays_in_order_whoever_gets_in_between(prefetch, acked):
    returns = Returns(prefetch)
    lap = Lap(returns.take_and_return(prefetch))
    while lap.wanted:
        if acked:  # Another consumer handles so many, and returns what it has prefetched.
            first = returns.list[0] + acked.pop()
            returns.list = deque(range(first, first + prefetch))
            returns.counts.update(returns.list)
        lap.take(returns.take_and_return(lap.wanted))
        assert list(returns.list) == sorted(returns.list)
