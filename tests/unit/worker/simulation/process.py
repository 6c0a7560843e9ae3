"""One worker's process: it carries out the actions, as the dispatcher does, over a network."""

from dataclasses import dataclass, replace
from itertools import takewhile

from sacctl.rabbit.fields import key_of
from sacctl.rabbit.protocol import Hello, Identity
from sacctl.verify.history import Entry
from sacctl.worker.logic import actions, events
from sacctl.worker.logic.events import Inspection, Outcome
from sacctl.worker.logic.worker import Worker
from tests.simulation.rabbit.line import Consumer
from tests.unit.worker.simulation.holding import Holding

GUARDIAN_DELAY = 0.005
STOP_TIMEOUT = 25
FRAME = 131072


@dataclass(eq=False)
class Connection:
    process: "Process"
    is_open: bool = True
    held: list | None = None
    """While the network is silent, what waits to cross it."""


class Process:
    def __init__(self, world, number, latency, may_mark=True, prefetch=None, holds=True, key=None):
        self.world, self.latency, self.may_mark = world, latency, may_mark
        self.identity = Identity(f"w{number}", "host", number, f"{number:08x}")
        self.options = replace(world.options, prefetch=prefetch or world.options.prefetch)
        self.options = replace(
            self.options, hold=self.options.hold and holds, key=key or self.options.key
        )
        self.holding = Holding(self)
        self.worker = self._make_worker()
        self.is_alive, self.inbox, self.said = True, None, []
        self.connection = self.control = self.deadline = None
        self.consumers, self.running, self._last_attempts, self._inspections = {}, {}, {}, {}
        self._rounds = set()
        self.remembers = {}
        """For each subscription's handler, how many acks the queue had had from others."""
        self.own_acks = dict.fromkeys(world.queues, 0)
        self.stale_starts = 0
        self.proofs_fail_until = self.receiving_until = self.proof_delay = self._parsed_at = 0.0
        self._tick()

    def _make_worker(self):
        return Worker(replace(self.options, identity=self.identity))

    @property
    def is_ready(self):
        return self.worker.vitals(self.world.now).is_ready

    def tell(self, event):
        for action in self.worker.handle(event, self.world.now):
            self._carry_out(action)

    # The network

    def local(self, delay, action, *args):
        """Something for this process itself, which waits while it is frozen."""
        self.world.later(delay, self._arrive, action, args)

    def _arrive(self, action, args):
        if self.inbox is not None:
            self.inbox.append((action, args))
        elif self.is_alive:
            action(*args)

    def down(self, connection, action, *args):
        def arrive():
            if connection in (self.connection, self.control):
                action(*args)

        self._cross(connection, lambda: self.local(self.latency, arrive))

    def up(self, connection, action, *args):
        def arrive():
            if connection.is_open:
                action(*args)

        if connection:
            self._cross(connection, lambda: self.world.later(self.latency, arrive))

    def ask(self, answer):
        """One round trip. `answer` runs on the broker, and gives the event that comes back."""
        connection = self.connection
        self.up(connection, lambda: self.down(connection, self.tell, answer()))

    def _cross(self, connection, send):
        send() if connection.held is None else connection.held.append(send)

    def on_closed(self, connection):
        if connection is self.control:
            self.control = None
            self.tell(events.ControlChanged(is_open=False))
        else:
            self.connection = None
            self.tell(events.Disconnected())

    def _tick(self):
        world, worker = self.world, self.worker
        must_connect = not (self.connection or worker.subscriptions or worker.stopping)
        if must_connect and self.control:
            self.up(self.control, world.drop, self.control)
            self.on_closed(self.control)
        if not self.control:
            self.control = Connection(self)
            world.mailboxes.append(self.control)
            self.up(
                self.control,
                world.send,
                self.control,
                Hello(self.identity.id),
                [world.options.queue],
            )
            self.tell(events.ControlChanged(True, has_company=len(world.mailboxes) > 1))
        if must_connect:
            self.connection, queues = Connection(self), world.queues.values()
            listed = {each.name: each.active.tag for each in queues if each.active}
            found, term = list(map(self._inspection, queues)), 1.5 * world.setup.heartbeat
            self.tell(events.Connected(found, self.options.prefetch, term, listed, FRAME))
        self.tell(events.Tick(world.now < self.receiving_until))
        if worker.stopping and not worker.subscriptions:
            self.kill()
        self.local(world.setup.tick, self._tick)

    def _inspection(self, queue):
        mark = queue.mark if self.may_mark else None
        return Inspection(queue.behaviour, mark, not (queue.returned or queue.held))

    # The actions

    def _carry_out(self, action):
        world, now = self.world, self.world.now
        queue, consumer = self.consumers.get(getattr(action, "tag", None), (None, None))
        match action:
            case actions.Inspect(tag, _, after):
                self._inspections[tag] = action
                self.local(after, self._inspect, action)
            case actions.Subscribe():
                self.local(0, self._subscribe, self.connection, action)
            case actions.Prove(tag) if now >= self.proofs_fail_until:
                proved = events.Proved(tag, now, 2 * self.latency)
                self.local(self.proof_delay, self.ask, lambda: proved)
            case actions.LookForPause(tag, number, after):
                self.local(after, self.ask, lambda: events.PauseSeen(tag, number, False))
            case actions.Ping():
                self.ask(lambda: events.Pinged(now, 2 * self.latency))
            case actions.Attempt():
                self._begin(action)
            case actions.Interrupt(tag, job, reason) if (tag, job) in self.running:
                self._cut_off([(tag, job)])
                self.local(0, self.tell, events.AttemptEnded(tag, job, Outcome.FAILED, reason))
            case actions.ParkMessage(tag, job):
                assert action.attempts == world.options.max_attempts
                (failed_alone,) = self._last_attempts[tag, job]
                world.parked.append(self._take(*failed_alone))
                self.local(0.05, self.tell, events.Parked(tag, job))
            case actions.WriteRecord(tag, job):
                self.local(world.chance.choice([0, 0.05]), self.tell, events.Recorded(tag, job))
            case actions.Ack():
                self.up(self.connection, self._ack, queue, consumer, action)
            case actions.PauseTimeout(_, is_paused):
                self.up(self.connection, setattr, consumer, "is_timeout_paused", is_paused)
            case actions.Wake(tag, after):
                self.local(after, self.tell, events.Woken(tag))
            case actions.StopDestination(tag):
                self._cut_off([each for each in self.running if each[0] == tag])
                self.remembers.pop(tag, None)
                self.local(0.002, self.tell, events.DestinationStopped(tag))
            case actions.Settle(tag) | actions.Leave(tag) if tag in self._rounds:
                self.local(0.01, self._carry_out, action)
            case actions.Settle(tag):
                self.ask(lambda: events.Settled(tag, queue.ready > 0))
            case actions.Leave():
                world.spawn(self._leave(queue, consumer, action), self.local)
            case actions.Count(tag):
                self.ask(lambda: events.Counted(tag, queue.ready > 0))
            case actions.GoRound():
                self._rounds.add(action.tag)
                world.spawn(self._go_round(queue, consumer, action), self.local)
            case actions.MarkLimit(name, mark):
                if self.may_mark:
                    self.up(self.connection, setattr, world.queues[name], "mark", mark)
                self.local(2 * self.latency + 0.001, self.tell, events.LimitMarked(name))
            case actions.SetDeadline(at):
                self.deadline = at
                world.later(at - now, self._guard, at)
            case actions.Send(notice, topics):
                self.up(self.control, world.send, self.control, notice, topics)
            case actions.Tell(text) if text:
                self.said.append(text)
            case actions.Disconnect():
                self.up(self.connection, world.drop, self.connection)
                self.connection = None
            case _:
                self.holding.carry_out(action)

    def _inspect(self, action):
        if self._inspections[action.tag] is action:
            queue = self.world.queues[action.behaviour.queue.name]
            self.ask(lambda: events.Inspected(action.tag, self._inspection(queue)))

    def _subscribe(self, connection, action):
        def receive(delivery):
            if consumer.on_delivery is on_delivery:
                delivery = replace(delivery, received=self.world.now)
                if self.options.key:
                    self._read_key(tag, delivery)
                self.tell(events.Delivered(tag, [delivery]))

        def on_delivery(delivery):
            self.down(connection, receive, delivery)

        def on_lost(failure):
            self.down(connection, self.tell, events.Lost(tag, failure))

        if connection is self.connection:
            tag, queue = action.tag, self.world.queues[action.behaviour.queue.name]
            consumer = Consumer(tag, action.prefetch, on_delivery, on_lost, connection)
            consumer.lifts_timeout = action.lifts_timeout
            self.consumers[tag] = queue, consumer
            self.tell(events.Subscribing(tag))
            if self.options.hold:
                self.holding.subscribe(connection, tag, queue, on_lost)
            self.up(connection, queue.subscribe, consumer)
            proved = events.Proved(tag, self.world.now, 2 * self.latency)
            self.ask(lambda: proved)
            self.ask(lambda: events.Subscribed(tag))

    def _read_key(self, tag, delivery):
        def read():
            delivery.key, delivery.key_is_unread = key_of(delivery, *self.options.key), False

        if not self.world.setup.parsing:
            return read()
        delivery.key_is_unread = True
        self._parsed_at = max(self._parsed_at, self.world.now) + self.world.setup.parsing
        wait = self._parsed_at - self.world.now
        return self.local(wait, lambda: (read(), self.tell(events.KeysRead(tag))))

    def _ack(self, queue, consumer, action):
        before = queue.acked
        queue.ack(consumer, action.delivery_tag, action.and_earlier)
        for tag in action.others:
            queue.ack(consumer, tag, False)
        self.own_acks[queue.name] += queue.acked - before

    def _leave(self, queue, consumer, action):
        connection = self.connection
        if action.after_standbys:
            yield 0.2 + 16 * self.latency
        self.holding.leave(action.tag)
        if action.circuit and connection:
            yield from self._circle(queue, consumer, action, None)
        elif consumer:
            self.up(connection, queue.close, consumer, action.last_ack)
        yield 2 * self.latency
        self.consumers.pop(action.tag, None)
        self.tell(events.Left(action.tag))

    def _go_round(self, queue, consumer, action):
        again = []
        yield self.latency
        if not action.circuit.by_nack and len(queue.line) > 1:
            again = list(action.circuit.unacked)
        elif self.connection is consumer.connection:
            yield from self._circle(queue, consumer, action, again)
        self._rounds.remove(action.tag)
        self.tell(events.WentRound(action.tag, again or None))

    def _circle(self, queue, consumer, action, again):
        def on_longer(length):
            self.tell(events.MoreWereReturned(action.tag, length))

        connection, circuit = self.connection, action.circuit
        if connection is None:
            return
        for pause in self.world.go_round(queue, consumer, circuit, self.latency, on_longer, again):
            yield pause
            # Nothing crosses a silent network, and a lapse closes all its channels.
            while connection.held is not None and connection is self.connection:
                yield 0.1
            if connection is not self.connection:
                break
            self.tell(events.Proved(action.tag, self.world.now, 2 * self.latency))

    # The handler

    def _begin(self, action):
        world, origin, job = self.world, action.origin, (action.origin.tag, action.job)
        assert len(self.running) < (world.setup.parallel or len(world.queues))
        assert len(action.deliveries) <= self.options.largest_job
        work = [
            (self._entry(origin, each), world.messages[int(each.body)])
            for each in action.deliveries
        ]
        # A batch is at work on each of its keys. Their later messages count once they are done.
        firsts = list({message.key: entry for entry, message in reversed(work)}.values())
        self.running[job], self._last_attempts[job] = firsts, work
        others_acks = world.queues[origin.queue].acked - self.own_acks[origin.queue]
        self.stale_starts += self.remembers.setdefault(origin.tag, others_acks) != others_acks
        world.most_at_once = max(world.most_at_once, len(self.running))
        world.attempts += reversed(firsts)
        world.batch_sizes.append(len(work))
        times, outcomes = zip(
            *(world.setup.handler(world, message) for _, message in work), strict=True
        )
        good = len(list(takewhile(lambda outcome: outcome is Outcome.DONE, outcomes)))
        ended = events.AttemptEnded(*job, Outcome.DONE)
        if 0 < good < len(work) and world.chance.random() < 0.5:
            ended.done = good
        elif good < len(work):
            ended.outcome, ended.reason, ended.pause = outcomes[good], "no", world.setup.pause
        world.later(max(times), self._end, job, firsts, ended)

    def _entry(self, origin, delivery):
        now, message = self.world.now, self.world.messages[int(delivery.body)]
        sequence = origin.queue, "r", message.key
        entry = Entry(origin.queue, self.identity.name, now, now, sequence, message.seq)
        entry.turn, entry.redelivered, entry.interrupted = origin.turn, delivery.redelivered, True
        entry.held = delivery.is_held
        return entry

    def _end(self, job, firsts, ended):
        if self.running.get(job) is firsts:
            for entry in self.running.pop(job):
                entry.finished = self.world.now
            done = self._last_attempts[job][: ended.done] if ended.outcome is Outcome.DONE else []
            for entry, message in done:
                self._take(entry, message)
                if not any(entry is first for first in firsts):
                    entry.started = entry.finished = self.world.now
                    self.world.attempts.append(entry)
            self.local(0, self.tell, ended)

    def _take(self, entry, message):
        entry.interrupted, message.is_taken = False, True
        return message

    def _cut_off(self, jobs):
        for job in jobs:
            for entry in self.running.pop(job, ()):
                entry.finished = self.world.now
                self.world.cut_off.append(entry)

    def _guard(self, deadline):
        if deadline == self.deadline:
            for job in list(self.running):
                self._cut_off([job])
                self.local(0, self.tell, events.AttemptEnded(*job, Outcome.FAILED, "killed"))

    # What is done to it

    def kill(self):
        self.is_alive, self.inbox = False, None
        self.world.later(GUARDIAN_DELAY, self._cut_off, list(self.running))
        for connection in self.connection, self.control:
            self.up(connection, self.world.drop, connection)

    def terminate(self):
        self.local(0, self.tell, events.StopRequested())
        self.local(STOP_TIMEOUT, self.tell, events.StopRequested(at_once=True))

    def step_aside(self):
        """Returns the tags that are to go."""
        tags = frozenset(each.tag for each in self.worker.subscriptions.values())
        self.local(self.latency, self.tell, events.AskedAside(tags))
        return tags
