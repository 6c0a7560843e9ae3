"""A quorum queue's list of returned messages.

The queue delivers from that list first, and a returned message goes to its back. So a consumer that
leaves with only the front of the list unacked moves the front behind the rest. Taking and returning
the rest as well restores the order. We call that going round the list, or a circuit.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sacctl.base.errors import Unknown
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.messages import Delivery

LARGEST_PREFETCH, UNLIMITED = 65535, 0
RETURNS_OF_A_CIRCUIT = 3
"""The most that going round the list, and then leaving, add to a message's returns."""
LARGEST_RESERVE = 5
FEW_RETURNS = 10
"""With this few returns left, standbys unsubscribe first, or each could use one up as it stops."""


def times_returned(delivery: Delivery) -> int | None:
    """How often the message has been returned. None unless it comes from the list of returns."""
    headers = delivery.headers
    count = headers.get("x-acquired-count", headers.get("x-delivery-count"))
    return count if delivery.redelivered and type(count) is int else None


def counted_returns(delivery: Delivery) -> int:
    """The returns that count towards the delivery limit. On 4.3, not all of them do."""
    count = delivery.headers.get("x-delivery-count")
    return count if delivery.redelivered and type(count) is int else 0


def covers(prefetch: int, other: int) -> bool:
    """Whether `prefetch` can take at once all that a consumer with prefetch `other` may return."""
    return prefetch == UNLIMITED or UNLIMITED != other <= prefetch


@dataclass(frozen=True, slots=True)
class Circuit:
    """The plan for going round the list, for a consumer that may have only its front unacked."""

    unacked: tuple[Delivery, ...]
    by_nack: bool
    """With nacks we stay the active consumer throughout. Otherwise each step resubscribes."""
    is_counted: bool
    """Whether its steps count towards the delivery limit."""


def plan_circuit(unacked: Sequence[Delivery], behaviour: Behaviour) -> Circuit | None:
    """How to go round the list. None if that could drop a message, a worse harm than reordering."""
    limit, by_nack = behaviour.delivery_limit, behaviour.nacks_keep_order(len(unacked))
    if isinstance(limit, Unknown):
        return None
    is_counted = behaviour.counts_nacks or not by_nack
    most = max(map(counted_returns, unacked))
    if is_counted and limit is not None and most + RETURNS_OF_A_CIRCUIT > limit:
        return None
    return Circuit(tuple(unacked), by_nack, is_counted)


class Lap:
    """Learns the list's length by going round it, as the broker's statistics come too late.

    Each step returns messages and takes as many, never more than were unacked at first. So if those
    were the whole list, it keeps its length and order, even if others become active in between.
    """

    def __init__(self, unacked: Sequence[Delivery], is_alone: bool = False) -> None:
        """With no other consumer, steps grow to the list's known length, so that few are needed."""
        self._is_alone = is_alone
        self.wanted = self._size = len(unacked)
        """How many messages to return and take next. 0 when there is no more to do."""
        self.length: int | None = None
        self._first_seen: dict[int, tuple[int, int]] = {}
        """The position and the count of returns, by fingerprint."""
        self._passed = 0
        self.take(unacked)

    def take(self, deliveries: Iterable[Delivery]) -> None:
        for delivery in deliveries:
            count = times_returned(delivery)
            if count is None:  # All returned messages ahead of this one have expired.
                self.wanted = 0
                return
            if self.length is None:
                fingerprint = delivery.fingerprint
                position, before = self._first_seen.setdefault(fingerprint, (self._passed, count))
                # The first message that we see again with a higher count is the front, even if some
                # before it have expired. An identical later message never has a higher count.
                if count > before:
                    self.length, self._passed = self._passed - position, self._passed - position
            self._passed += 1
        if self.length is not None:
            is_whole = self.length <= self._size
            self.wanted = 0 if is_whole else min(self._size, -self._passed % self.length)
        if self._is_alone and self.wanted:
            rest = self._passed if self.length is None else -self._passed % self.length
            self.wanted = min(rest, LARGEST_PREFETCH)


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
