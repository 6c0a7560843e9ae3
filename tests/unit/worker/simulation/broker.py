"""A SAC queue as a worker meets it, with its consumer timeout and its lost nodes."""

from dataclasses import dataclass

from sacctl.base.errors import Cancelled, Conflict
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.messages import KEY, RUN, SEQ, Delivery
from sacctl.rabbit.queues import Policy, Queue
from tests.simulation.rabbit.line import Line


@dataclass(eq=False)
class Message:
    number: int
    key: str | None
    seq: int
    returns: int = 0
    counted: int = 0
    is_taken: bool = False
    header_size: int = 0


class ModelQueue(Line):
    def __init__(self, world, name, setup):
        super().__init__(world, name, setup.version, setup.kind == "quorum")
        self.setup, self.limit_by_policy, self.mark = setup, setup.limit, None
        self.dropped, self.aside = [], None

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
            consumer.on_lost(Cancelled("the broker cancelled the subscription"))
            self.deliver()

    def _as_delivery(self, message, tag):
        headers = {RUN: "r", SEQ: message.seq, KEY: message.key} | self.headers_of_returns(message)
        again, body = message.returns > 0, b"%d" % message.number
        wire = bytes(message.header_size)
        return Delivery(tag, again, "", self.name, headers, {}, wire, body, 0)

    def _on_ack(self, message):
        assert message.is_taken or self.aside.has_copy_of(message), "acked before it was taken"

    def _drop(self, message):
        self.dropped.append(message)
