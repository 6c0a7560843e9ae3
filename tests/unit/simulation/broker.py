"""A SAC queue as RabbitMQ's source has it, for each type and version that behaves differently."""

from collections import deque
from dataclasses import dataclass, field
from itertools import count

from sacctl.core.behaviour import Behaviour
from sacctl.core.errors import Conflict, Unreachable
from sacctl.core.messages import KEY, RUN, SEQ, Delivery
from sacctl.core.queues import Policy, Queue

V3, V40, V43 = (3, 10, 8), (4, 0, 5), (4, 3, 6)


@dataclass(eq=False)
class Message:
    number: int
    key: str | None
    seq: int
    returns: int = 0
    counted: int = 0
    is_taken: bool = False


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


class ModelQueue:
    def __init__(self, world, name, setup):
        self.world, self.name, self.version = world, name, setup.version
        self.is_quorum, self.setup = setup.kind == "quorum", setup
        self.limit_by_policy, self.mark = setup.limit, None
        self.fresh, self.returned, self.line, self.dropped = deque(), deque(), [], []
        self.active, self.acked, self.aside = None, 0, None

    @property
    def behaviour(self):
        """What a client can read."""
        setup, policy = self.setup, {}
        if self.limit_by_policy is not None:
            policy["delivery-limit"] = self.limit_by_policy
        if setup.timeout and self.version >= (3, 12):
            policy["consumer-timeout"] = int(setup.timeout * 1000)
        queue = Queue(self.name, "/", setup.kind, {}, Policy("p", 0, policy))
        return Behaviour(queue, self.version)

    @property
    def limit(self):
        default = 20 if self.version >= (4,) else None
        return default if self.limit_by_policy is None else self.limit_by_policy

    @property
    def ready(self):
        return len(self.fresh) + len(self.returned)

    @property
    def held(self):
        return sum(len(each.unacked) for each in self.line)

    def publish(self, message):
        self.fresh.append(message)
        self.deliver()

    def subscribe(self, consumer):
        self.line.append(consumer)
        self.deliver()

    def ack(self, consumer, tag, and_earlier=True):
        self._settle(consumer, tag, and_earlier)
        self.deliver()

    def nack(self, consumer, last_tag):
        for tag in [tag for tag in consumer.unacked if tag <= last_tag]:
            if self.limit is None:
                self.fresh.append(consumer.unacked.pop(tag)[0])
            else:
                self._return(consumer, tag, counts=self.version < (4, 3))
        self.deliver()

    def close(self, consumer, last_ack=None):
        if consumer in self.line:
            if last_ack is not None:
                self._settle(consumer, last_ack, True)
                assert not consumer.unacked, "a cancel let the standby overtake"
            self.line.remove(consumer)
            self._take_back(consumer)

    def suspect(self, consumer):
        consumer.is_suspected = True
        self._take_back(consumer)

    def check_timeouts(self):
        timeout, consumer = self.setup.timeout or 1800, self.active
        if not consumer or consumer.lifts_timeout or consumer.is_timeout_paused:
            return
        expired = [t for t, (_, at) in consumer.unacked.items() if self.world.now - at > timeout]
        if expired and self.version < (4, 3):
            self.close(consumer)
            consumer.on_lost(Conflict(f"Timeout value used: {timeout * 1000:.0f} ms."))
        elif expired and self.is_quorum:
            for tag in expired:
                self._return(consumer, tag, counts=False)
            consumer.is_suspected, self.active = True, None
            consumer.on_lost(Unreachable("the broker cancelled the subscription"))
            self.deliver()

    def deliver(self):
        active = self._choose_active()
        while active and self.ready and len(active.unacked) < (active.prefetch or 10**9):
            message, tag = (self.returned or self.fresh).popleft(), next(active.delivery_tags)
            active.unacked[tag] = message, self.world.now
            active.on_delivery(self._as_delivery(message, tag))

    def _as_delivery(self, message, tag):
        headers = {RUN: "r", SEQ: message.seq, KEY: message.key}
        if self.is_quorum and message.counted:
            headers["x-delivery-count"] = message.counted
        if self.is_quorum and message.returns and self.version >= (4, 3):
            headers["x-acquired-count"] = message.returns
        again, body = message.returns > 0, b"%d" % message.number
        return Delivery(tag, again, "", self.name, headers, {}, b"", body, 0)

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
        for each in [t for t in consumer.unacked if t == tag or (and_earlier and t < tag)]:
            self._check_ack(consumer.unacked.pop(each)[0])
            self.acked += 1

    def _check_ack(self, message):
        assert message.is_taken or self.aside.has_copy_of(message), "acked before it was taken"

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
            self.returned = deque(sorted([*self.returned, message], key=lambda each: each.number))
        elif self.limit is not None and message.counted > self.limit:
            self.dropped.append(message)
        else:
            self.returned.append(message)
