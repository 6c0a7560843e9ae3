"""The clock, the queues, the control exchange, and the record of every attempt."""

import heapq
import random
from collections import Counter
from dataclasses import dataclass, field
from itertools import count

from sacctl.rabbit.protocol import Hello, Present, Takeover, address_of
from sacctl.rabbit.queues import NEVER_REACHED
from sacctl.rabbit.returns import Lap
from sacctl.verify.checker import judge
from sacctl.verify.history import History
from sacctl.worker.logic import events
from sacctl.worker.logic.events import Outcome
from tests.simulation.rabbit.line import V40, Consumer
from tests.unit.worker.options import options_for
from tests.unit.worker.simulation.broker import Message, ModelQueue
from tests.unit.worker.simulation.holding import ModelHeldQueue
from tests.unit.worker.simulation.process import Process


def healthy(seconds):
    return lambda world, message: (seconds, Outcome.DONE)


def unreliable(world, message):
    chance = world.chance
    failure = chance.choice([Outcome.FAILED, Outcome.TROUBLE, Outcome.UNREAD])
    seconds = chance.choice([0.001, 0.02, 0.3, 0.3, 8])
    return seconds, failure if chance.random() < 0.1 else Outcome.DONE


@dataclass
class Setup:
    kind: str = "quorum"
    version: tuple = V40
    limit: int | None = NEVER_REACHED
    """By policy. None leaves the version's default."""
    timeout: float | None = None
    """The consumer timeout. On 3.10 it is the broker's own, which no client can read."""
    queues: tuple = ("g",)
    parallel: int | None = None
    heartbeat: float = 2
    tick: float = 0.1
    handler: object = unreliable
    """Gives the seconds that an attempt at a message takes, and its outcome."""
    pause: float = 0.5
    """The `Retry-After` of a busy destination."""
    parsing: float = 0.0
    """How long it takes to read a message's key."""
    rules: dict = field(default_factory=dict)


class World:
    process_class = Process

    def __init__(self, seed, setup):
        self.chance, self.setup = random.Random(seed), setup
        chosen = {"logs_attempts": True, "parallel": setup.parallel} | setup.rules
        self.options = options_for("g", has_handler=True, takeover_delay=0.1, **chosen)
        self.now, self.attempts, self.processes, self.mailboxes = 0.0, [], [], []
        self.queues = {name: ModelQueue(self, name, setup) for name in setup.queues}
        for queue in self.queues.values():
            queue.aside = ModelHeldQueue(self, queue, setup)
        self.alarm_until = 0.0
        self.messages, self.totals = [], Counter()
        self.parked, self.cut_off, self.most_at_once = [], [], 0
        self.batch_sizes = []
        self._agenda, self._order = [], count()
        self.spawn(self._check_timeouts())

    # Time

    def later(self, delay, action, *args):
        heapq.heappush(self._agenda, (self.now + delay, next(self._order), action, args))

    def spawn(self, steps, later=None):
        """Run a generator that yields its pauses."""
        if (pause := next(steps, None)) is not None:
            (later or self.later)(pause, self.spawn, steps, later)

    def run(self, seconds, done=lambda: False):
        until = self.now + seconds
        while self._agenda[0][0] <= until and not done():
            self.now, _, action, args = heapq.heappop(self._agenda)
            action(*args)
        if not done():
            self.now = until

    def until(self, reached, patience):
        """For a generator to yield from."""
        deadline = self.now + patience
        while not reached() and self.now < deadline:
            yield 0.01
        return reached()

    def _check_timeouts(self):
        while True:
            yield min(60, (self.setup.timeout or 1800) / 10)
            for queue in self.queues.values():
                queue.check_timeouts()

    # What there is

    def publish(self, how_many, keys=(None,)):
        for queue in self.queues.values():
            for _ in range(how_many):
                key = self.chance.choice(keys)
                self.totals[queue.name, key] += 1
                self.messages.append(Message(len(self.messages), key, self.totals[queue.name, key]))
                queue.publish(self.messages[-1])

    def start_worker(self, latency=0.0005, **traits):
        self.processes.append(self.process_class(self, len(self.processes), latency, **traits))
        return self.processes[-1]

    @property
    def alive(self):
        return [each for each in self.processes if each.is_alive]

    @property
    def active(self):
        """The process that has the first queue's role."""
        consumer = next(iter(self.queues.values())).active
        return consumer.connection.process if consumer and consumer.connection else None

    @property
    def is_drained(self):
        return not any(
            queue.ready or queue.held or queue.aside.has_copies for queue in self.queues.values()
        )

    def drop(self, connection):
        if connection.is_open:
            connection.is_open = False
            for queue in self.queues.values():
                for consumer in [each for each in queue.line if each.connection is connection]:
                    queue.close(consumer)
                queue.aside.drop(connection)
            if connection in self.mailboxes:
                self.mailboxes.remove(connection)
            connection.process.down(connection, connection.process.on_closed, connection)

    def send(self, sender, notice, topics):
        hearers = [
            each
            for each in self.mailboxes
            if {self.options.queue, address_of(each.process.identity.id)} & set(topics)
        ]
        for each in hearers:
            each.process.down(each, each.process.tell, notice)
            if isinstance(notice, Hello) and each is not sender:
                answer = each, self.send, each, Present(), [address_of(notice.newcomer)]
                each.process.down(each, each.process.up, *answer)
        if not hearers and isinstance(notice, Takeover):
            sender.process.down(sender, sender.process.tell, events.Vanished(notice))

    def go_round(self, queue, consumer, circuit, round_trip, on_longer=lambda _: None, again=None):
        """As `sacctl.broker.taking` does it. With a list for `again`, the consumer may stay."""
        lap, arrived, hand = Lap(circuit.unacked), [], [each.tag for each in circuit.unacked]
        on_delivery, consumer.on_delivery = consumer.on_delivery, arrived.append
        while lap.wanted and consumer in queue.line:
            yield round_trip
            arrived.clear()
            if circuit.by_nack:
                queue.nack(consumer, [hand.pop(0) for _ in range(lap.wanted)][-1])
            elif consumer in queue.line:
                leaving = consumer
                consumer = Consumer("", lap.wanted, arrived.append, connection=leaving.connection)
                queue.subscribe(consumer)
                yield round_trip
                queue.close(leaving)
            if not (yield from self.until(lambda: len(arrived) >= lap.wanted, 0.5)):
                break
            hand += [each.tag for each in arrived]
            lap.take(arrived)
        if lap.length and lap.length > len(circuit.unacked):
            on_longer(lap.length)
            yield 0.2 + 8 * round_trip
        if again is not None and circuit.by_nack and lap.length == len(circuit.unacked):
            consumer.on_delivery, again[:] = on_delivery, arrived
        else:
            queue.close(consumer)

    # The verdict

    def finish(self, patience=3600):
        self.run(patience, lambda: self.is_drained)
        assert not any(queue.dropped for queue in self.queues.values()), "messages were dropped"
        assert self.is_drained, "messages are left"

    def judge(self, strict=False):
        """Once all are handled."""
        history = History()
        for line, attempt in enumerate(self.attempts):
            attempt.total = self.totals[attempt.queue, attempt.sequence[2]]
            if not (strict and attempt.interrupted):
                history.add(attempt.consumer, line, attempt)
        judgement = judge(history, strict)
        assert not judgement.first_violation, judgement.first_violation
        assert judgement.messages == len(self.messages)
        return judgement
