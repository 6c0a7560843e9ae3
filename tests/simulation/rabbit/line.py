"""Who gets a queue's messages, and where a returned one goes, for each type and version.

The worker's simulation and the commands' both build their queues on this.
"""

from bisect import insort
from collections import deque
from dataclasses import dataclass, field
from itertools import count

V3, V40, V43 = (3, 10, 8), (4, 0, 5), (4, 3, 6)


@dataclass(eq=False)
class Consumer:
    tag: str
    prefetch: int
    on_delivery: object
    on_lost: object = lambda failure: None
    connection: object = None
    priority: int = 0
    lifts_timeout: bool = False
    is_timeout_paused: bool = False
    is_suspected: bool = False
    """The queue has lost its node, and passes it over."""
    unacked: dict = field(default_factory=dict)
    """By delivery tag, each message with the time of its delivery."""
    delivery_tags: object = field(default_factory=lambda: count(1))

    @property
    def has_room(self):
        return len(self.unacked) < (self.prefetch or 10**9)


class Line:
    """Its messages have a `number` in queue order, their `returns`, and those that `counted`."""

    is_sac = True
    limit = None

    def __init__(self, world, name, version, is_quorum):
        self.world, self.name, self.version, self.is_quorum = world, name, version, is_quorum
        self.fresh, self.returned, self.line, self.cancelled = deque(), deque(), [], []
        self.active, self.acked = None, 0

    @property
    def ready(self):
        return len(self.fresh) + len(self.returned)

    @property
    def held(self):
        return sum(len(each.unacked) for each in (*self.line, *self.cancelled))

    def publish(self, message):
        self.fresh.append(message)
        self.deliver()

    def subscribe(self, consumer):
        self.line.append(consumer)
        self.deliver()

    def ack(self, consumer, tag, and_earlier=True):
        self._settle(consumer, tag, and_earlier)
        self.deliver()

    def nack(self, consumer, last_tag, and_earlier=True):
        for tag in _meant(consumer, last_tag, and_earlier):
            if self.is_quorum and self.limit is None:
                self.fresh.append(consumer.unacked.pop(tag)[0])
            else:
                self._return(consumer, tag, counts=self.version < (4, 3))
        self.deliver()

    def cancel(self, consumer):
        """The consumer keeps what it holds, until it settles that or closes."""
        self.line.remove(consumer)
        self.cancelled.append(consumer)
        self.active = None if self.active is consumer else self.active
        self.deliver()

    def close(self, consumer, last_ack=None):
        for members in self.line, self.cancelled:
            if consumer in members:
                if last_ack is not None:
                    self._settle(consumer, last_ack, True)
                    assert not consumer.unacked, "a cancel let the standby overtake"
                members.remove(consumer)
                self._take_back(consumer)

    def deliver(self):
        while (taker := self._next_taker()) and self.ready:
            message, tag = (self.returned or self.fresh).popleft(), next(taker.delivery_tags)
            taker.unacked[tag] = message, self.world.now
            taker.on_delivery(self._as_delivery(message, tag))

    def headers_of_returns(self, message):
        headers = {}
        if self.is_quorum and message.counted:
            headers["x-delivery-count"] = message.counted
        if self.is_quorum and message.returns and self.version >= (4, 3):
            headers["x-acquired-count"] = message.returns
        return headers

    def _as_delivery(self, message, tag):
        raise NotImplementedError

    def _on_ack(self, message):
        """Called for each message that is acked."""

    def _drop(self, message):
        """Called for a message that is past the delivery limit."""
        raise NotImplementedError

    def _next_taker(self):
        if not self.is_sac:
            with_room = (each for each in self.line if each.has_room)
            return min(with_room, key=lambda each: len(each.unacked), default=None)
        active = self._choose_active()
        return active if active and active.has_room else None

    def _choose_active(self):
        """None also while the active one is being pre-empted."""
        waiting = [each for each in self.line if not each.is_suspected]
        if self.is_quorum and self.version >= (4,):
            waiting.sort(key=lambda each: (-each.priority, -each.prefetch))
            if self.active and waiting[0].priority > self.active.priority:
                if self.active.unacked:
                    return None
                self.active = None
        self.active = self.active or next(iter(waiting), None)
        return self.active

    def _settle(self, consumer, tag, and_earlier):
        for each in _meant(consumer, tag, and_earlier):
            self._on_ack(consumer.unacked.pop(each)[0])
            self.acked += 1

    def _take_back(self, consumer):
        for tag in list(consumer.unacked):
            self._return(consumer, tag, counts=True)
        if self.active is consumer:
            self.active = None
        self.deliver()

    def _return(self, consumer, tag, counts):
        message, _ = consumer.unacked.pop(tag)
        message.returns += 1
        message.counted += counts
        if not self.is_quorum:
            insort(self.returned, message, key=lambda each: each.number)
        elif self.limit is not None and message.counted > self.limit:
            self._drop(message)
        else:
            self.returned.append(message)


def _meant(consumer, tag, and_earlier):
    if and_earlier:
        return [each for each in consumer.unacked if each <= tag]
    return [tag] if tag in consumer.unacked else []
