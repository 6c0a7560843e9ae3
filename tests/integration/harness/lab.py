"""One test's own vhost, folder and processes."""

import json
import shlex
import signal
import subprocess
from contextlib import contextmanager
from itertools import count

import pika

from tests.integration.harness.commands import SACCTL, Process, run
from tests.integration.harness.network import Relay
from tests.integration.harness.plain import Plain
from tests.integration.harness.waiting import eventually
from tests.integration.harness.worker import Worker

SAC = {"x-single-active-consumer": True}
KHEPRI_BY_DEFAULT = 4, 2
_numbers = count(1)


def unique(prefix):
    return f"{prefix}-{next(_numbers)}"


def dangling(export):
    """The exported bindings that lack one of their ends. No export lists amq.topic."""
    listed = {
        (each["vhost"], kind, each["name"])
        for kind in ("queue", "exchange")
        for each in export[f"{kind}s"]
    }
    listed |= {(each["name"], "exchange", "amq.topic") for each in export["vhosts"]}
    return [
        each
        for each in export["bindings"]
        if (each["vhost"], "exchange", each["source"]) not in listed
        or (each["vhost"], each["destination_type"], each["destination"]) not in listed
    ]


class Lab:
    def __init__(self, sandbox, folder):
        self.sandbox, self.folder, self.version = sandbox, folder, sandbox.version
        self.api = sandbox.api
        self.vhost = unique("lab")
        self.api("PUT", "vhosts", self.vhost)
        self.grant("guest", ".*", ".*", ".*")
        self.url = sandbox.urls[0].replace("%2F", self.vhost)
        self.env = sandbox.env | {"SACCTL_VHOST": self.vhost}
        self._started, self.workers = [], []

    def grant(self, user, configure, write, read):
        self.api(
            "PUT", "permissions", self.vhost, user, configure=configure, write=write, read=read
        )

    def user(self, tags="", configure="^$", write="^$", read="^$", password="secret-word"):
        """The variables that log in as a new user."""
        name = unique("user")
        self.api("PUT", "users", name, password=password, tags=tags)
        self.grant(name, configure, write, read)
        return {"SACCTL_USERNAME": name, "SACCTL_PASSWORD": password}

    def run(self, *args, env=None, **options):
        return run(*args, env=self.env | (env or {}), cwd=self.folder, **options)

    def shell(self, script, **options):
        return self.run("-c", script, program="bash", **options)

    def json(self, *args, **options):
        return json.loads(self.run(*args, "--json", **options).stdout)

    def status(self, queue="q", *args, **options):
        (status,) = self.json("status", queue, *args, **options)["queues"]
        return status

    def findings(self, queue="q", *args):
        found = self.status(queue, *args, code=None)["findings"]
        return {finding["code"]: finding for finding in found}

    def fix(self, finding, *more):
        program, *words = shlex.split(finding["fix"], comments=True)
        self.run(*words, *more, *["--yes"] * (words[0] == "fix"), program=program)

    def policy(self, definition, name="theirs", kind="policies", priority=5):
        self.api(
            "PUT", kind, self.vhost, name, pattern="^q$", definition=definition, priority=priority
        )

    def theirs(self, kind, queue="q", **arguments):
        """A SAC queue as an application declares it."""
        named = {f"x-{key.replace('_', '-')}": value for key, value in arguments.items()}
        with self.channel() as channel:
            channel.queue_declare(
                queue, durable=True, arguments=SAC | {"x-queue-type": kind} | named
            )

    properties = pika.BasicProperties

    def evaluate(self, erlang):
        return self.run("eval", erlang, program="rabbitmqctl").stdout

    def tell_leader(self, order, queue="q"):
        """`order` is suspend or resume, for a quorum queue on a single node."""
        self.evaluate(f"sys:{order}('{self.vhost}_{queue}').")

    def declare(self, kind="classic", *args, queue="q"):
        self.run("declare", queue, "--type", kind, *args)

    def keep(self, thing):
        self._started.append(thing)
        return thing

    def start(self, *args, env=None, stdout=None, program=SACCTL):
        stem, command = self.folder / unique("process"), [program, *args]
        kind = Worker if command[:2] == [SACCTL, "consume"] else Process
        return self.keep(kind(command, self.env | (env or {}), stem, stdout))

    def worker(self, name, *args, queue="q", env=None, wait=True):
        log = self.folder / f"{unique(name.replace('/', '-'))}.jsonl"
        log.touch()
        command = [SACCTL, "consume", queue, "--name", name, "--log", log, *args]
        env = self.env | (env or {})
        worker = self.keep(Worker(command, env, log.with_suffix(""), subprocess.DEVNULL))
        worker.name, worker.log = name, log
        self.workers.append(worker)
        if not wait:
            return worker
        return self._in_line(worker, queue)

    def _in_line(self, worker, name):
        """Wait until it has joined the queue or every partition of the group, or has a message."""
        if worker.wait_for("joined").events("joined")[0]["queue"] == name:
            return worker
        bindings = self.api("GET", "exchanges", self.vhost, name, "bindings", "source")
        partitions = {binding["destination"] for binding in bindings}

        def has_joined_all(events):
            joined = {event["queue"] for event in events if event["event"] == "joined"}
            return joined >= partitions or any(event["event"] == "active" for event in events)

        return worker.wait_until(has_joined_all, "it joined every partition")

    def plain(self, tag, queue="q", **options):
        return self.keep(Plain(self.url, queue, tag, **options))

    def relay(self, **network):
        return self.keep(Relay(self.sandbox.port, **network))

    def load(self, queue="q", *args):
        """A steady flow of test messages, until `verify_load` ends it.

        It does not slow down for the workers. So the default is a rate that they keep up with
        on a busy machine too, even with a prefetch of 1.
        """
        self._load = self.start(
            "publish", queue, "--count", 10**6, "--json", *(args or ("--rate", 50))
        )

    def verify_load(self, *args, queue="q"):
        """Judge the logs against what the interrupted publisher had confirmed."""
        self._load.signal(signal.SIGTERM)
        self._load.ends(143)
        confirmed = json.loads(self._load.out.read_text())["confirmed"]
        self.run("wait", queue, "--drained", "--timeout", "3m")
        # The messages promise a million, so take that promise out.
        merged = []
        for worker in self.workers:
            merged.append(worker.log.with_suffix(".open"))
            records = [record | {"total": None, "headers": {}} for record in worker.records]
            merged[-1].write_text("".join(json.dumps(record) + "\n" for record in records))
        verdict = self.json("verify", *merged, *args)
        assert verdict["messages"] == confirmed > 0
        return verdict

    def verify(self, *args, **options):
        return self.json("verify", *(worker.log for worker in self.workers), *args, **options)

    @contextmanager
    def channel(self):
        parameters = pika.URLParameters(self.url)
        parameters.heartbeat = 0  # None is sent while the test does something else.
        with pika.BlockingConnection(parameters) as connection:
            yield connection.channel()

    def send(self, *bodies, queue="q", **properties):
        with self.channel() as channel:
            channel.confirm_delivery()
            for body in bodies:
                channel.basic_publish("", queue, body, pika.BasicProperties(**properties), True)

    def queues(self):
        """By name, without temporary ones: the broker removes those only after a command's end."""
        listed = self.api("GET", "queues", self.vhost)
        return {q["name"]: q for q in listed if "x-internal-purpose" not in q["arguments"]}

    def export(self):
        """The definitions of all vhosts, which are also left in the folder's export.json."""
        self.run("export_definitions", "export.json", program="rabbitmqctl")
        return json.loads((self.folder / "export.json").read_text())

    def dangling_sources(self):
        return {each["source"] for each in dangling(self.export()) if each["vhost"] == self.vhost}

    def ready(self, queue="q"):
        with self.channel() as channel:
            return channel.queue_declare(queue, passive=True).method.message_count

    def reports_of_redeliveries(self):
        history = {"msg_rates_age": 600, "msg_rates_incr": 5}
        rates = self.api("GET", "queues", self.vhost, "q", query=history).get("message_stats", {})
        samples = rates.get("redeliver_details", {}).get("samples", [])
        return len({each["sample"] for each in samples})

    def disconnect(self, name, queue="q"):
        def connection():
            status = self.status(queue, "--no-wait", code=None)
            everyone = filter(None, [status["active"], *status["standbys"]])
            return next((each["connection"] for each in everyone if each["name"] == name), None)

        self.api("DELETE", "connections", eventually(connection))

    @contextmanager
    def alarm(self):
        self.run("set_vm_memory_high_watermark", "0.0001", program="rabbitmqctl")
        try:
            eventually(lambda: self.api("GET", "nodes")[0].get("mem_alarm"))
            yield
        finally:
            self.run("set_vm_memory_high_watermark", "0.6", program="rabbitmqctl")

    def restore(self, *isolated):
        """Make a cluster whole again after a split.

        With Mnesia, a node that was given up rejoins only by a restart. And if the split heals
        when one of the other two has noticed it, RabbitMQ parts those two as well. Their tables
        then differ for good, so every node but one restarts, and copies the tables of that one.
        """
        others = [node for node in range(1, len(self.sandbox.urls) + 1) if node not in isolated]
        may_differ = others[1:] if self.version < KHEPRI_BY_DEFAULT else []
        self.run("node", "kill", *isolated, *may_differ)
        self.run("node", "mend")
        # Nodes of 4.0 that boot together can start each other's Mnesia too early.
        self.run("node", "start", *isolated)
        self.run("node", "start")

    def close(self):
        for thing in reversed(self._started):
            thing.kill()
        self.api("DELETE", "vhosts", self.vhost)
