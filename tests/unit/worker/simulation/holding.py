"""`QUEUE.held`, and a process's dealings with it. Neither keeps step with the main queue."""

from collections import Counter, deque
from dataclasses import dataclass, replace
from math import inf

from sacctl.rabbit.held_records import Arrival, Copy
from sacctl.rabbit.queues import NEVER_REACHED
from sacctl.worker.logic import actions, events
from tests.simulation.rabbit.line import Consumer
from tests.unit.worker.simulation.broker import ModelQueue


@dataclass(eq=False)
class Stored:
    number: int
    content: object
    returns: int = 0
    counted: int = 0
    expires: float = inf
    is_native: bool = True


class ModelHeldQueue(ModelQueue):
    def __init__(self, world, main, setup):
        super().__init__(world, f"{main.name}.held", replace(setup, limit=NEVER_REACHED))
        self.is_marked, self.written, self.most_copies = False, 0, 0
        self.refuses_until = self.unreadable_until = 0.0
        self.ttl, self.copies_written, self._has_had_ttl = None, 0, False
        self._numbers = Counter()
        """How many copies of each message have been written and not acked."""

    @property
    def copies(self):
        unacked = [stored for each in self.line for stored, _ in each.unacked.values()]
        contents = (each.content for each in (*self.returned, *self.fresh, *unacked))
        return [each for each in contents if isinstance(each, Copy)]

    @property
    def has_copies(self):
        return self.ready + self.held > 10 or bool(self.copies)

    def has_copy_of(self, message):
        return self._numbers[message.number] > 0

    def write(self, content, is_native=True):
        """False for a nack. While it is nearly full, it takes some and refuses others."""
        if self.world.now < self.refuses_until and self.world.chance.random() < 0.3:
            return False
        self.written += 1
        if isinstance(content, Copy):
            self.copies_written += 1
            self._numbers[int(content.message.body)] += 1
        self._has_had_ttl |= self.ttl is not None
        expires = inf if self.ttl is None else self.world.now + self.ttl
        self.publish(Stored(self.written, content, expires=expires, is_native=is_native))
        return True

    def deliver(self):
        """A message keeps the TTL under which it came, and outlives it only while it is unacked."""
        for waiting in (self.returned, self.fresh) if self._has_had_ttl else ():
            for each in [each for each in waiting if each.expires < self.world.now]:
                waiting.remove(each)
        super().deliver()

    def purge(self, count=None):
        for _ in range(self.ready if count is None else count):
            (self.returned or self.fresh).popleft()

    def delete(self, cancels=True):
        consumers, self.line, self.active = self.line, [], None
        self.purge()
        for each in consumers:
            each.unacked.clear()
            process = each.connection.process
            if cancels:
                process.holding.after_arrivals(each, events.HeldCancelled(each.tag))
            else:
                process.holding.watch(self, each)

    def inspection(self, tag):
        if self.world.now < self.unreadable_until:
            return events.HeldInspected(tag, "the API is down", may_limit=True, is_known=False)
        has_limit, has_ttl = self.behaviour.delivery_limit is not None, self.ttl is not None
        risk = "a policy drops messages" if has_limit or has_ttl else None
        return events.HeldInspected(tag, risk, has_limit, has_ttl)

    def drop(self, connection):
        """It may notice much later than the main queue, as it can live on another node."""
        for consumer in [each for each in self.line if each.connection is connection]:
            self.world.later(self.world.chance.choice([0, 0, 0.05, 2]), self.close, consumer)

    def _as_delivery(self, stored, tag):
        content, again = stored.content, stored.returns > 0
        if isinstance(content, Copy):
            message = replace(content.message, redelivered=again or content.message.redelivered)
            content = replace(content, message=message)
        return Arrival(tag, again, content, stored.counted * self.is_quorum, stored.is_native)

    def _on_ack(self, stored):
        """A void copy may go. The verdict shows whether it was one."""
        if isinstance(stored.content, Copy):
            self._numbers[int(stored.content.message.body)] -= 1


class Holding:
    def __init__(self, process):
        self._process, self._world, self._consumers = process, process.world, {}
        self._unsent, self._due = deque(), {}
        self._dropped, self._owed = set(), set()
        self.write_delay = 0.0
        """Its copies go over a connection of their own, and can arrive after its death."""

    def subscribe(self, connection, tag, queue, on_lost):
        def on_delivery(arrival):
            # In order, and perhaps well after the main queue's.
            lag = self._world.chance.choice([0, 0, 0, 0.02]) if arrival.tag > 1 else 0.3
            self.after_arrivals(consumer, events.HeldArrived(tag, [arrival]), lag)

        consumer = Consumer(tag, 65535, on_delivery, on_lost, connection)
        self._consumers[tag] = queue.aside, consumer
        self._process.up(connection, queue.aside.subscribe, consumer)

    def after_arrivals(self, consumer, event, lag=0):
        process, now = self._process, self._world.now
        self._due[consumer] = due = max(self._due.get(consumer, 0) + 1e-9, now + lag)

        def tell():
            if consumer not in self._dropped:
                process.tell(event)

        self._world.later(due - now, process.down, consumer.connection, tell)

    def watch(self, queue, consumer, has_begun=False):
        """Its queue has been deleted and made again, without a word to it."""
        if not has_begun:
            self._owed.discard(consumer.tag)
        if consumer.tag in self._owed or (queue.ready and not queue.line):
            self.after_arrivals(consumer, events.HeldCancelled(consumer.tag), 2)
        elif self._consumers.get(consumer.tag) == (queue, consumer):
            self._process.local(2, self.watch, queue, consumer, True)

    def leave(self, tag):
        if tag in self._consumers:
            queue, consumer = self._consumers.pop(tag)
            self._process.up(self._process.connection, queue.close, consumer)

    def carry_out(self, action):
        process = self._process
        queue, consumer = self._consumers.get(getattr(action, "tag", None), (None, None))
        match action:
            case actions.LookForHeldKeys(tag, _, after):
                name = process.worker.by_tag[tag].queue
                process.local(after, process.ask, lambda: self._look(name, action))
            case actions.InspectHeld(tag):
                process.local(0.01, process.ask, lambda: queue.inspection(tag))
            case actions.RejoinHeld(tag):
                main = self._world.queues[process.worker.by_tag[tag].queue]
                self._dropped.add(consumer)
                self.leave(tag)
                self.subscribe(process.connection, tag, main, consumer.on_lost)
                process.ask(lambda: events.HeldRejoined(tag))
            case actions.ReadHeldMark(tag):
                process.ask(lambda: events.HeldMark(tag, queue.is_marked))
            case actions.SetHeldMark(tag, is_marked):
                process.up(process.connection, setattr, queue, "is_marked", is_marked)
                process.ask(lambda: events.HeldMark(tag, is_marked))
            case actions.AckHeld(_, tags):
                for tag in tags:
                    process.up(process.connection, queue.ack, consumer, tag, False)
            case actions.SettleHeld(tag):
                process.ask(lambda: events.HeldSettled(tag))
            case actions.WriteHeld():
                self._unsent.append([queue, action, False])
                if len(self._unsent) == 1:
                    self._world.later(process.latency + self.write_delay, self._write)

    def _look(self, name, action):
        world, queue = self._world, self._world.queues[name].aside
        seen = events.HeldKeysSeen(action.tag, action.asked, queue.is_marked or queue.ready > 1)
        for other in world.alive:
            subscription = other.worker.subscriptions.get(name)
            if (
                other.inbox is None
                and subscription
                and subscription.hold
                and subscription.hold.keys
            ):
                seen.key = ",".join(other.options.key)
        return seen

    def _write(self):
        world, process = self._world, self._process
        queue, action, is_given_up = self._unsent[0]
        if world.now < world.alarm_until:
            for each in self._unsent:
                if each[1].is_active and not each[2]:
                    each[2] = True  # It still arrives once the alarm is over.
                    process.local(0.5, process.tell, events.HeldWritten(each[1].tag, "an alarm"))
            world.later(min(1, world.alarm_until - world.now), self._write)
            return
        self._unsent.popleft()
        are_taken = [queue.write(content) for content in action.contents]
        queue.most_copies = max(queue.most_copies, queue.ready + queue.held)
        written = events.HeldWritten(action.tag, None if all(are_taken) else "it is full")
        if not is_given_up:
            process.local(process.latency + world.chance.choice([0, 0.01]), process.tell, written)
            if action.is_active:
                self._owed.add(action.tag)
        if self._unsent:
            world.later(0, self._write)
