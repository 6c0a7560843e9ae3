"""Publishers that never pause, and the consumers of each queue that their traffic goes to."""

import json
import threading
import time
from collections import defaultdict
from itertools import count
from pathlib import Path

import pika

from tests.integration.harness import BIN, eventually

CLIENTS = Path(__file__).with_name("clients")
KEYS = 7
UNWATCHED = "--watch-for", "0"
"""For a migration whose test is not about publishers that name OLD."""


class Publisher(threading.Thread):
    """It publishes in bursts, with no confirms to slow it down, and notes what comes back."""

    def __init__(self, url, name, exchange, pause):
        super().__init__(daemon=True, name=name)
        self.sent, self.returned, self.stopping = 0, [], threading.Event()
        self._url, self._exchange, self._pause = url, exchange, pause
        self.start()

    def run(self):
        with pika.BlockingConnection(pika.URLParameters(self._url)) as connection:
            channel = connection.channel()
            channel.add_on_return_callback(lambda *returned: self.returned.append(returned[3]))
            properties = pika.BasicProperties(headers={"kind": "order", "n": 1})
            while not self.stopping.is_set():
                seq, key = divmod(self.sent, KEYS)
                body = json.dumps({"of": f"{self.name}/{key}", "seq": seq + 1})
                channel.basic_publish(self._exchange, f"order.{key}", body, properties, True)
                self.sent += 1
                connection.process_data_events(self._pause)


class Traffic:
    def __init__(self, lab, exchange="amq.topic", pause=0.01):
        self._lab, self._plain = lab, []
        urls = [url.replace("%2F", lab.vhost) for url in lab.sandbox.urls]
        self._publishers = [
            Publisher(urls[n % len(urls)], f"p{n}", exchange, pause) for n in range(3)
        ]
        lab.keep(self)

    def consume_plainly(self, queue):
        def note(body):
            self._plain.append((time.time(), body))
            return "ack"

        return self._lab.plain(None, queue, prefetch=20, reply=note)

    def kill(self):
        for publisher in self._publishers:
            publisher.stopping.set()
            publisher.join(30)

    def assert_none_lost(self, queue):
        """For a plain consumer. Returns the numbers of each key, as they came."""
        self.kill()
        sent = sum(publisher.sent for publisher in self._publishers)
        eventually(lambda: len({body for _, body in self._plain}) == sent)
        self._lab.run("wait", queue, "--drained", "--timeout", "3m")
        assert not any(publisher.returned for publisher in self._publishers)
        sequences = defaultdict(list)
        for message in (json.loads(body) for _, body in self._plain):
            sequences[message["of"]].append(message["seq"])
        return list(sequences.values())

    def assert_exactly_once_and_in_order(self, last_queue):
        """Returns how many messages that was."""
        eventually(lambda: self._lab.workers[-1].log.stat().st_size)
        self.kill()
        self._lab.run("wait", last_queue, "--drained", "--timeout", "3m")
        logged = [(r["started"], r["body"]) for worker in self._lab.workers for r in worker.records]
        sequences = defaultdict(list)
        for _, body in sorted(self._plain + logged, key=lambda pair: pair[0]):
            message = json.loads(body)
            sequences[message["of"]].append(message["seq"])
        for name, numbers in sequences.items():
            wrong = next((pair for pair in zip(count(1), numbers) if pair[0] != pair[1]), None)
            assert wrong is None, f"{name}: expected, and got: {wrong}"
        sent = sum(publisher.sent for publisher in self._publishers)
        assert sum(map(len, sequences.values())) == sent
        assert not any(publisher.returned for publisher in self._publishers)
        return sent


def node_client(lab, script, *words):
    libraries = {"NODE_PATH": str(BIN.parent / "node/node_modules")}
    return lab.start(CLIENTS / script, *words, program="node", env=libraries).said("ready")


def amqp10(lab, role, queue="old"):
    return node_client(lab, "amqp10.js", lab.sandbox.port, lab.vhost, role, queue)


def plain_queue(lab, source="amq.topic", matching=None, **arguments):
    with lab.channel() as channel:
        channel.queue_declare("old", durable=True, arguments=arguments)
        channel.queue_bind("old", source, "order.*", matching)


def take_all(lab, queue="q"):
    """As they come off the wire."""
    taken = []
    with lab.channel() as channel:
        if left := channel.queue_declare(queue, passive=True).method.message_count:
            for method, properties, body in channel.consume(queue, auto_ack=True):
                taken.append((method.routing_key, properties, body))
                if len(taken) == left:
                    break
    return taken


def bodies(lab, queue="q"):
    return [body for _, _, body in take_all(lab, queue)]


def route(lab, *bodies, exchange="amq.topic", key="order.1", **properties):
    with lab.channel() as channel:
        channel.confirm_delivery()
        for body in bodies:
            channel.basic_publish(exchange, key, body, lab.properties(**properties), True)


def topology(lab):
    """What the vhost holds, apart from the broker's own and what running workers need.

    The broker removes a migration's tap just after the command has ended, so this waits for that.
    """
    eventually(lambda: ".tap." not in json.dumps(lab.api("GET", "bindings", lab.vhost)))
    exchanges, bindings = (lab.api("GET", kind, lab.vhost) for kind in ("exchanges", "bindings"))
    passing = "amq.", "sacctl.control", "sacctl.retired", "sacctl.migrated", "sacctl.replay."
    names = {
        each["name"]
        for each in [*lab.queues().values(), *exchanges]
        if each["name"] and not (each["name"].startswith(passing) or each.get("exclusive"))
    }
    return names, {(b["source"], b["destination"]) for b in bindings if "amq." in b["source"]}


def migrate_in_a_row(lab, shapes, before_each=lambda *_: None):
    """From a plain queue through `shapes`, each of which is the options of `migrate`."""
    with lab.channel() as channel:
        channel.queue_declare("m0", durable=True)
        for key in "order.*", "unused":
            channel.queue_bind("m0", "amq.topic", key)
    traffic = Traffic(lab)
    consumer = traffic.consume_plainly("m0")
    for number, shape in enumerate(shapes, 1):
        old, new = f"m{number - 1}", f"m{number}"
        command = "migrate", old, new, "--yes", *UNWATCHED, *shape.split()
        before_each(command)
        migration = lab.start(*command).said("will wait")
        successor = lab.worker(new, "--prefetch", 50, queue=new, wait=False).waits_for_a_migration()
        migration.ends()
        successor.wait_for("active")
        consumer.kill()
        names, bindings = topology(lab)
        assert {name.partition(".")[0] for name in names} == {old, new}
        assert bindings == {("amq.topic", new)}
        lab.run("delete", old, "--yes", "--force")
        consumer = successor
    return traffic.assert_exactly_once_and_in_order(new)
