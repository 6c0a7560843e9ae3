"""What a test sets up in the simulated world: queues, publishers, applications and workers."""

from collections import defaultdict
from itertools import count
from types import SimpleNamespace

from pika.spec import BasicProperties

from sacctl.host.output import Output
from sacctl.rabbit.protocol import Identity
from sacctl.worker import dispatcher
from sacctl.worker import main as worker
from sacctl.worker.destinations.destination import Destination
from sacctl.worker.logic.events import DestinationStopped, Outcome
from sacctl.worker.logic.options import Options
from tests.simulation.rabbit.amqp import Peer
from tests.simulation.rabbit.line import Consumer
from tests.simulation.rabbit.node import Binding, Exchange, User
from tests.simulation.rabbit.queues import Message
from tests.simulation.world import World

NO_LIMIT = 2**31 - 1


class Lab(World):
    def __init__(self, *args, **settings):
        super().__init__(*args, **settings)
        self.sent = []
        """The body of each message that the broker has taken from `send`."""
        self.handled = defaultdict(list)
        """By queue, the bodies that applications and workers have finished with."""
        self.failing = set()
        """The bodies on which every handler fails."""
        self._numbers = defaultdict(lambda: count(1))
        self.patch(
            dispatcher, "open_destination", lambda _, __, report, ___: _Handler(self, report)
        )
        self.patch(worker, "signal", SimpleNamespace(signal=lambda *_: None, SIGCONT=0))

    def queue(self, name, kind="classic", sac=True, bind=None, **arguments):
        """Declare a queue as an application does. `bind` is an exchange and a key."""
        named = {f"x-{key.replace('_', '-')}": value for key, value in arguments.items()}
        named |= {"x-queue-type": kind} | ({"x-single-active-consumer": True} if sac else {})
        queue = self.node.declare_queue(name, named)
        if bind:
            self.bind(name, *bind)
        return queue

    def exchange(self, name, kind="topic", **settings):
        self.node.declare_exchange(name, Exchange(kind, **settings))

    def bind(self, queue, exchange, key=""):
        self.node.exchanges.setdefault(exchange, Exchange("topic"))
        self.node.bind(Binding(exchange, queue, False, key))

    def policy(self, pattern, name="theirs", **definition):
        definition = {key.replace("_", "-"): value for key, value in definition.items()}
        about = {"name": name, "pattern": pattern, "apply-to": "queues", "priority": 0}
        self.node.policies[name] = about | {"definition": definition}

    def user(self, tags=("management",), configure="^$", write="^$", read="^$"):
        name = f"user-{len(self.node.users)}"
        self.node.users[name] = User(name, tags, configure, write, read)
        return name

    def send(self, key, number=1, exchange="", prefix="m", size=0, **properties):
        """Publish numbered messages, each with its name as its id and its body. Returns those."""
        names = [f"{prefix}{next(self._numbers[prefix])}" for _ in range(number)]
        for name in names:
            about = BasicProperties(**{"message_id": name, "delivery_mode": 2} | properties)
            is_routed, is_taken = self.node.publish(
                Message(name.encode().ljust(size), about, exchange, key)
            )
            assert is_routed, f"{name} reached no queue"
            self.sent += [name] * is_taken
        return names

    def keep_sending(self, interval, *args, **options):
        """Returns a function that stops it."""
        running = [True]
        self.node.every(interval, lambda: self.send(*args, **options), while_=lambda: running)
        return running.clear

    def reject(self, queue):
        """Have all that is ready rejected."""
        application = self.application(queue, prefetch=0, work=0, reply="reject")
        self.wait(0.01)
        application.close()

    def application(self, queue, tag="app", prefetch=1, work=0.01, reply="ack"):
        return Application(self, queue, tag, prefetch, work, reply)

    def worker(self, name, queue="q", **options):
        """Start sacctl's real worker, and wait until it is in line."""
        identity = Identity(name, "host", 1, self.chance.randbytes(4).hex())
        options = Options(queue, identity, command=("handler",), **options)
        process, events = self.new_process(), []
        journal = SimpleNamespace(
            say=lambda text: events.append({"event": "note", "text": text}),
            tell=lambda event, text="", **details: events.append({"event": event} | details),
        )
        running = process.start(worker.consume(self.broker(), options, Output([]), journal))
        self.until(lambda: running.done() or any(each["event"] == "joined" for each in events))
        assert not running.done(), running.exception()
        process.events = events
        return process

    def bodies(self, queue):
        """The names of the messages in a queue, unacked ones too, in their order."""
        found = self.node.queues.get(queue)
        return [name_of(each.body) for each in found.messages] if found else []

    def active(self, queue="q"):
        """The name of the worker, or the tag of the application, that has the role."""
        consumer = self.node.queues[queue].active
        return consumer and consumer.tag.removeprefix("sacctl:").partition("@")[0]

    @property
    def lost(self):
        kept = {name for queue in self.node.queues for name in self.bodies(queue)}
        kept.update(*self.handled.values())
        return [name for name in self.sent if name not in kept]


def name_of(body):
    return body.decode().strip()


class Application(Peer):
    """Another library's consumer. It takes `work` seconds for each message, or for ever if None."""

    def __init__(self, lab, queue, tag, prefetch, work, reply):
        super().__init__(lab.node, next(lab.ports))
        self.channels[1], self.properties["connection_name"] = None, tag
        self._lab, self._queue, self._work, self._reply = lab, lab.node.queues[queue], work, reply
        self._consumer = Consumer(tag, prefetch, self._take, connection=self)
        self._is_busy = False
        self._queue.subscribe(self._consumer)

    def close(self, reason=None):
        super().close()
        self._queue.close(self._consumer)

    def hang(self):
        self._work = None

    def _take(self, delivery=None):
        if self._work is not None and not self._is_busy and self._consumer.unacked:
            self._is_busy = True
            self.node.later(self._work, self._finish)

    def _finish(self):
        if self._consumer not in self._queue.line:
            return
        tag, (message, _) = next(iter(self._consumer.unacked.items()))
        if self._reply == "reject":
            self._queue.reject(self._consumer, tag)
        else:
            self._lab.handled[self._queue.name].append(name_of(message.body))
            self._queue.ack(self._consumer, tag, False)
        self._is_busy = False
        self._take()


class _Handler(Destination):
    WORK = 0.01

    def __init__(self, lab, report):
        self._lab, self._report, self._running = lab, report, {}

    def take(self, work):
        key = work.attempt.origin.tag, work.attempt.job
        self._running[key] = self._lab.loop.call_later(self.WORK, self._finish, key, work)

    def interrupt(self, tag, job, reason):
        """No attempt takes long enough for that."""

    def stop(self, tag, at_once):
        for key in [key for key in self._running if key[0] == tag]:
            self._running.pop(key).cancel()
        return DestinationStopped(tag)

    def _finish(self, key, work):
        del self._running[key]
        names = [name_of(each.body) for each in work.attempt.deliveries]
        if self._lab.failing.intersection(names):
            return self._report(work.ended(Outcome.FAILED, "exit 1"))
        self._lab.handled[work.attempt.origin.queue] += names
        return self._report(work.ended(Outcome.DONE))
