"""`QUEUE.held`, and a process's dealings with it. Neither keeps step with the main queue."""

from collections import deque
from dataclasses import dataclass, replace

from sacctl.core.holding import Arrival, Copy
from sacctl.core.queues import NEVER_REACHED
from sacctl.core.working import actions, events
from tests.simulation.rabbit.line import Consumer
from tests.unit.simulation.broker import ModelQueue


@dataclass(eq=False)
class Stored:
    number: int
    content: object
    returns: int = 0
    counted: int = 0


class ModelHeldQueue(ModelQueue):
    def __init__(self, world, main, setup):
        super().__init__(world, f"{main.name}.held", replace(setup, limit=NEVER_REACHED))
        self.is_marked, self.written, self.most_copies = False, 0, 0
        self.refuses_until = 0.0

    @property
    def copies(self):
        unacked = [stored for each in self.line for stored, _ in each.unacked.values()]
        contents = (each.content for each in (*self.returned, *self.fresh, *unacked))
        return [each for each in contents if isinstance(each, Copy)]

    def has_copy_of(self, message):
        return any(int(each.message.body) == message.number for each in self.copies)

    def write(self, content):
        """False for a nack. While it is nearly full, it takes some and refuses others."""
        if self.world.now < self.refuses_until and self.world.chance.random() < 0.3:
            return False
        self.written += 1
        self.publish(Stored(self.written, content))
        return True

    def drop(self, connection):
        """It may notice much later than the main queue, as it can live on another node."""
        for consumer in [each for each in self.line if each.connection is connection]:
            self.world.later(self.world.chance.choice([0, 0, 0.05, 2]), self.close, consumer)

    def _as_delivery(self, stored, tag):
        content, again = stored.content, stored.returns > 0
        if isinstance(content, Copy):
            message = replace(content.message, redelivered=again or content.message.redelivered)
            content = replace(content, message=message)
        return Arrival(tag, again, content)

    def _on_ack(self, stored):
        """A void copy may go. The verdict shows whether it was one."""


class Holding:
    def __init__(self, process):
        self._process, self._world, self._consumers = process, process.world, {}
        self._unsent = deque()
        self.write_delay = 0.0
        """Its copies go over a connection of their own, and can arrive after its death."""

    def subscribe(self, connection, tag, queue, on_lost):
        process, due = self._process, [0.0]

        def on_delivery(arrival):
            # In order, and perhaps well after the main queue's.
            lag = self._world.chance.choice([0, 0, 0, 0.02]) if arrival.tag > 1 else 0.3
            due[0] = max(due[0] + 1e-9, self._world.now + lag)
            event = events.HeldArrived(tag, [arrival])
            self._world.later(
                due[0] - self._world.now, process.down, connection, process.tell, event
            )

        consumer = Consumer(tag, 65535, on_delivery, on_lost, connection)
        self._consumers[tag] = queue.aside, consumer
        process.up(connection, queue.aside.subscribe, consumer)

    def leave(self, tag):
        if tag in self._consumers:
            queue, consumer = self._consumers.pop(tag)
            self._process.up(self._process.connection, queue.close, consumer)

    def carry_out(self, action):
        process = self._process
        queue, consumer = self._consumers.get(getattr(action, "tag", None), (None, None))
        match action:
            case actions.ReadHeldMark(tag, after):
                queue = self._world.queues[process.worker.subscription(tag).queue].aside

                def read():
                    process.ask(lambda: events.HeldMark(tag, queue.is_marked))

                process.local(after, read) if after else read()
            case actions.SetHeldMark(tag, is_marked):
                process.up(process.connection, setattr, queue, "is_marked", is_marked)
                process.ask(lambda: events.HeldMark(tag, is_marked))
            case actions.AckHeld(_, tags):
                for tag in tags:
                    process.up(process.connection, queue.ack, consumer, tag, False)
            case actions.SettleHeld(tag):
                process.ask(lambda: events.HeldSettled(tag))
            case actions.WriteHeld():
                self._unsent.append((queue, action))
                if len(self._unsent) == 1:
                    self._world.later(process.latency + self.write_delay, self._write)

    def _write(self):
        world, process = self._world, self._process
        if world.now < world.alarm_until:
            world.later(world.alarm_until - world.now, self._write)
            return
        queue, action = self._unsent.popleft()
        are_taken = [queue.write(content) for content in action.contents]
        queue.most_copies = max(queue.most_copies, len(queue.copies))
        written = events.HeldWritten(action.tag, None if all(are_taken) else "it is full")
        process.local(process.latency + world.chance.choice([0, 0.01]), process.tell, written)
        if self._unsent:
            world.later(0, self._write)
