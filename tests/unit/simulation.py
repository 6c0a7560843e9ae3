"""Whole workers against a modelled broker, network and runner, on a clock that a seed drives."""

import heapq
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import count

from sacctl.core.behaviour import Behaviour
from sacctl.core.history import Entry
from sacctl.core.identity import Identity
from sacctl.core.messages import KEY, RUN, SEQ, Delivery
from sacctl.core.protocol import Hello, Takeover, address_of
from sacctl.core.queues import Queue
from sacctl.core.working import events, orders
from sacctl.core.working.events import Outcome
from sacctl.core.working.rules import Quota
from sacctl.core.working.worker import Worker

HEARTBEAT = 2
TERM = 1.5 * HEARTBEAT
GUARDIAN_DELAY = 0.005
NODE_TIMEOUT = 12


@dataclass(eq=False)
class Connection:
    process: "Process"
    is_open: bool = True
    held: list | None = None
    """While the network is silent, what waits to cross it."""


@dataclass(eq=False)
class Subscription:
    connection: Connection
    turn: object
    unacked: dict = field(default_factory=dict)
    tags: int = 0


@dataclass
class ModelQueue:
    fresh: deque
    returned: deque = field(default_factory=deque)
    line: list = field(default_factory=list)


class World:
    def __init__(self, chance, rules, prefetch, queues, messages, parallel=None):
        self.chance, self.rules, self.prefetch, self.parallel = chance, rules, prefetch, parallel
        self.now, self.attempts, self.processes, self.mailboxes = 0.0, [], [], []
        self.totals = Counter()
        self.queues = {name: ModelQueue(deque(self._deal(name, messages))) for name in queues}
        self.taken, self.most_at_once = set(), 0
        self._agenda, self._order = [], count()

    def _deal(self, queue, messages):
        """Each as its key, and its number within that."""
        for _ in range(messages):
            key = self.chance.choice("aaabbcdef") if self.parallel else None
            self.totals[queue, key] += 1
            yield key, self.totals[queue, key]

    def later(self, delay, action, *args):
        heapq.heappush(self._agenda, (self.now + delay, next(self._order), action, args))

    def run(self, until, done=lambda: False):
        while self._agenda and self._agenda[0][0] <= until and not done():
            self.now, _, action, args = heapq.heappop(self._agenda)
            action(*args)
        if not done():
            self.now = until

    def start_worker(self, latency):
        self.processes.append(Process(self, len(self.processes), latency))

    @property
    def is_drained(self):
        return not any(
            queue.fresh or queue.returned or any(each.unacked for each in queue.line)
            for queue in self.queues.values()
        )

    def subscribe(self, subscription):
        self.queues[subscription.turn.queue].line.append(subscription)
        self._deliver(subscription.turn.queue)

    def ack(self, subscription, tag, and_earlier=True):
        for each in [t for t in subscription.unacked if t == tag or (and_earlier and t < tag)]:
            message = subscription.unacked.pop(each)
            assert (subscription.turn.queue, *message) in self.taken, "acked before it was taken"
        self._deliver(subscription.turn.queue)

    def unsubscribe(self, subscription, last_ack=None):
        queue = self.queues[subscription.turn.queue]
        if subscription in queue.line:
            queue.line.remove(subscription)
            kept = [message for tag, message in subscription.unacked.items() if tag != last_ack]
            queue.returned.extend(kept)
            self.ack(subscription, last_ack or 0)
            subscription.unacked.clear()

    def drop(self, connection):
        if connection.is_open:
            connection.is_open = False
            for queue in self.queues.values():
                for subscription in [each for each in queue.line if each.connection is connection]:
                    self.unsubscribe(subscription)
            if connection in self.mailboxes:
                self.mailboxes.remove(connection)
            connection.process.down(connection, connection.process.on_closed, connection)

    def publish(self, sender, notice, topics):
        listeners = [
            each
            for each in self.mailboxes
            if {self.rules.name, address_of(each.process.identity.id)} & set(topics)
        ]
        for each in listeners:
            each.process.down(each, each.process.tell, notice)
        if not listeners and isinstance(notice, Takeover):
            sender.process.down(sender, sender.process.tell, events.Vanished(notice))

    def _deliver(self, name):
        queue = self.queues[name]
        active = queue.line[0] if queue.line else None
        while active and len(active.unacked) < self.prefetch and (queue.returned or queue.fresh):
            again = bool(queue.returned)
            active.tags += 1
            key, seq = active.unacked[active.tags] = (queue.returned or queue.fresh).popleft()
            headers = {RUN: "r", SEQ: seq, KEY: key} | ({"x-delivery-count": 1} if again else {})
            delivery = Delivery(active.tags, again, "", name, headers, {}, b"", b"", self.now)
            process = active.connection.process
            process.down(active.connection, process.tell, events.Delivered(active.turn, [delivery]))


class Process:
    """Carries out one worker's orders, as the dispatcher does."""

    def __init__(self, world, number, latency):
        self.world, self.latency = world, latency
        self.identity = Identity(f"w{number}", "host", number, f"{number:08x}")
        self.worker = Worker(self.identity, world.rules, Quota(parallel=world.parallel))
        self.is_alive, self.inbox = True, None
        self.connection = self.control = None
        self.subscriptions, self.running, self.deadline = {}, {}, None
        self.failure_rate, self._last_attempts = 0.1, {}
        self._tick()

    def tell(self, event):
        for order in self.worker.handle(event, self.world.now):
            self._carry_out(order)

    def local(self, delay, action, *args):
        """Something for this process itself, which waits while it is frozen."""

        def arrive():
            if self.inbox is not None:
                self.inbox.append((action, args))
            elif self.is_alive:
                action(*args)

        self.world.later(delay, arrive)

    def down(self, connection, action, *args):
        def arrive():
            if connection in (self.connection, self.control):
                action(*args)

        self._cross(connection, lambda: self.local(self.latency, arrive))

    def up(self, connection, action, *args):
        def arrive():
            if connection.is_open:
                action(*args)

        self._cross(connection, lambda: self.world.later(self.latency, arrive))

    def _cross(self, connection, send):
        if connection.held is None:
            send()
        else:
            connection.held.append(send)

    def on_closed(self, connection):
        if connection is self.control:
            self.control = None
            self.tell(events.ControlChanged(is_open=False))
        else:
            self.connection = None
            self.tell(events.Disconnected())

    def _tick(self):
        world, worker = self.world, self.worker
        must_connect = not (self.connection or worker.turns or worker.stopping)
        if must_connect and self.control:
            self.up(self.control, world.drop, self.control)
            self.on_closed(self.control)
        if not self.control:
            self.control = Connection(self)
            world.mailboxes.append(self.control)
            self.up(self.control, world.publish, self.control, Hello(), [world.rules.name])
            self.tell(events.ControlChanged(True, has_company=len(world.mailboxes) > 1))
        if must_connect:
            self.connection = Connection(self)
            queues = [Behaviour(Queue(name, "/", "quorum"), (4, 0)) for name in world.queues]
            listed = {name: q.line[0].turn.tag for name, q in world.queues.items() if q.line}
            self.tell(events.Connected(queues, world.prefetch, TERM, listed))
        self.tell(events.Tick())
        if worker.stopping and not worker.turns:
            self.kill()
        self.local(0.1, self._tick)

    def _carry_out(self, order):
        world, connection, chance = self.world, self.connection, self.world.chance
        match order:
            case orders.Join(turn):
                self.local(0, self._join, connection, turn)
            case orders.Prove(turn) if connection:
                proved = events.Proved(turn, world.now, 2 * self.latency)
                self.up(connection, self.down, connection, self.tell, proved)
            case orders.Run(handling):
                turn, delivery = handling.turn, handling.delivery
                assert len(self.running) < (world.parallel or len(world.queues))
                seq, sequence = delivery.headers[SEQ], (turn.queue, "r", delivery.headers[KEY])
                attempt = Entry(turn.queue, self.identity.name, world.now, world.now, sequence, seq)
                attempt.turn, attempt.redelivered = turn.tag, delivery.redelivered
                attempt.interrupted = True
                self.running[handling] = self._last_attempts[handling] = attempt
                world.most_at_once = max(world.most_at_once, len(self.running))
                world.attempts.append(attempt)
                seconds = chance.choice([0.001, 0.02, 0.3, 0.3, 8])
                world.later(seconds, self._end_attempt, handling, attempt)
            case orders.Park(handling):
                assert handling.attempt == world.rules.max_attempts
                self._take(self._last_attempts[handling])
                self.local(0.05, self.tell, events.Parked(handling))
            case orders.Write(handling):
                self.local(chance.choice([0, 0.05]), self.tell, events.Written(handling))
            case orders.Ack(turn, tag) if connection:
                self.up(connection, world.ack, self.subscriptions[turn], tag, order.and_earlier)
            case orders.Wake(turn, after):
                self.local(after, self.tell, events.Woken(turn))
            case orders.StopHandler(turn):
                self._stop_handlers([each for each in self.running if each.turn is turn])
                self.local(0.002, self.tell, events.HandlerStopped(turn))
            case orders.Leave(turn):
                if connection and turn in self.subscriptions:
                    self.up(connection, world.unsubscribe, self.subscriptions[turn], turn.last_ack)
                self.local(2 * self.latency, self.tell, events.Left(turn))
            case orders.SetDeadline(at):
                self.deadline = at
                world.later(at - world.now, self._guard, at)
            case orders.Send(notice, topics) if self.control:
                self.up(self.control, world.publish, self.control, notice, topics)
            case orders.Disconnect():
                self.connection = None
                self.up(connection, world.drop, connection)

    def _join(self, connection, turn):
        if connection is self.connection and not turn.is_over:
            self.tell(events.Subscribing(turn))
            self.subscriptions[turn] = Subscription(connection, turn)
            self.up(connection, self.world.subscribe, self.subscriptions[turn])
            proved = events.Proved(turn, self.world.now, 2 * self.latency)
            for event in proved, events.Subscribed(turn):
                self.up(connection, self.down, connection, self.tell, event)

    def _end_attempt(self, handling, attempt):
        if self.running.get(handling) is attempt:
            self._stop_handlers([handling])
            outcome = Outcome.DONE
            if self.world.chance.random() < self.failure_rate:
                outcome = self.world.chance.choice(
                    [Outcome.FAILED, Outcome.TROUBLE, Outcome.UNREAD]
                )
            else:
                self._take(attempt)
            self.local(0, self.tell, events.AttemptEnded(handling, outcome, "no"))

    def _take(self, attempt):
        attempt.interrupted = False
        self.world.taken.add((attempt.queue, attempt.sequence[2], attempt.seq))

    def _stop_handlers(self, handlings):
        for handling in handlings:
            if attempt := self.running.pop(handling, None):
                attempt.finished = self.world.now

    def _guard(self, deadline):
        if deadline == self.deadline:
            for handling in list(self.running):
                self._stop_handlers([handling])
                self.local(0, self.tell, events.AttemptEnded(handling, Outcome.FAILED, "killed"))

    # Faults

    def kill(self):
        self.is_alive, self.inbox = False, None
        self.world.later(GUARDIAN_DELAY, self._stop_handlers, list(self.running))
        for connection in filter(None, (self.connection, self.control)):
            self.up(connection, self.world.drop, connection)

    def terminate(self):
        self.local(0, self.tell, events.StopRequested())

    def step_aside(self):
        tags = frozenset(turn.tag for turn in self.worker.turns.values())
        self.local(0, self.tell, events.AskedAside(tags))

    def force_close(self):
        if self.connection:
            self.world.drop(self.connection)

    def freeze(self):
        def thaw():
            waiting, self.inbox = self.inbox or [], None
            ticks = [each for each in waiting if each[0] == self._tick]
            self.local(0, self.tell, events.Resumed())
            # The timer may come before or after what has arrived meanwhile.
            others = [each for each in waiting if each[0] != self._tick]
            for action, args in self.world.chance.choice([ticks + others, others + ticks]):
                self.local(0, action, *args)

        if self.inbox is None:
            self.inbox, seconds = [], self.world.chance.choice([0.3, 2, 9])
            self.world.later(seconds, thaw)
            self._lose_touch(seconds, 2 * HEARTBEAT)

    def cut(self):
        self._silence(self.world.chance.choice([1, 9]), 2 * HEARTBEAT)

    def split(self):
        self._silence(self.world.chance.choice([1, 20]), NODE_TIMEOUT)

    def _silence(self, seconds, noticed_after):
        def heal(connection):
            waiting, connection.held = connection.held, None
            for send in waiting:
                send()

        connections = [each for each in (self.connection, self.control) if each]
        if all(connection.held is None for connection in connections):
            for connection in connections:
                connection.held = []
                self.world.later(seconds, heal, connection)
            self._lose_touch(seconds, noticed_after)

    def _lose_touch(self, seconds, noticed_after):
        if seconds > noticed_after:
            for connection in filter(None, (self.connection, self.control)):
                self.world.later(noticed_after, self.world.drop, connection)
