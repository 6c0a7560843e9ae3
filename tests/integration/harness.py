"""Drives the installed command against a sandbox, as a user would."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from itertools import count, cycle
from pathlib import Path
from queue import Queue
from urllib.parse import quote, urlsplit

import pika
import psutil
import requests

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
SACCTL = str(BIN / "sacctl")
SAC = {"x-single-active-consumer": True}
_numbers = count(1)


def eventually(condition, timeout=60):
    """The first true value of `condition`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not true within {timeout} s"
        time.sleep(0.02)
    return value


def sh(script):
    return "--", "sh", "-c", script


def stream(script):
    return "--stream", *sh(script)


def unique(prefix):
    return f"{prefix}-{next(_numbers)}"


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def lines_of(path):
    """Only whole lines, as the file may still be growing."""
    return path.read_text().split("\n")[:-1] if path.exists() else []


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def no_api():
    return {"SACCTL_API": f"http://127.0.0.1:{free_port()}"}


def clean_environment():
    kept = {name: value for name, value in os.environ.items() if not name.startswith("SACCTL_")}
    return kept | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}


def run(*args, code=0, env=None, program=SACCTL, **options):
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    options.setdefault("stdout", subprocess.PIPE)
    done = subprocess.run(
        [program, *map(str, args)],
        env=env or clean_environment(),
        stderr=subprocess.PIPE,
        text=True,
        timeout=280,
        **options,
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert code is None or done.returncode == code, f"{done.returncode}\n{done.stdout}{done.stderr}"
    return done


class Sandbox:
    def __init__(self, *options, config=""):
        script = "import json, os, sys; print(json.dumps(dict(os.environ)), flush=True); input()"
        self._config = tempfile.NamedTemporaryFile("w", buffering=1)  # noqa: SIM115
        self._config.write(config + "\n")
        options = *options, "--broker-config", self._config.name
        self._process = subprocess.Popen(
            [SACCTL, "sandbox", *map(str, options), "--", sys.executable, "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=clean_environment(),
        )
        line = self._process.stdout.readline()
        assert line, "these tests need a real RabbitMQ, and the sandbox did not start"
        self.env = json.loads(line)
        self.urls = self.env["SACCTL_URL"].split(",")
        self.apis = self.env["SACCTL_API"].split(",")
        self.port = urlsplit(self.urls[0]).port
        version = self.api("GET", "overview")["rabbitmq_version"]
        self.version = tuple(int(part) for part in version.split(".")[:2])

    def api(self, method, *path, node=0, **body):
        with requests.Session() as session:
            session.trust_env = False
            url = "/".join([self.apis[node], "api", *(quote(part, safe="") for part in path)])
            reply = session.request(
                method, url, json=body or None, auth=("guest", "guest"), timeout=30
            )
        assert reply.ok, reply.text
        return reply.json() if reply.content else None

    def close(self):
        self._process.communicate(b"\n", timeout=60)
        self._config.close()


class Process:
    """A command in the background, with its output in files."""

    def __init__(self, command, env, stem, stdout=None):
        self.out, self.err = Path(f"{stem}.out"), Path(f"{stem}.err")
        with self.out.open("ab") as out, self.err.open("wb") as err:
            self.popen = subprocess.Popen(
                list(map(str, command)),
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=stdout or out,
                stderr=err,
                cwd=self.out.parent,
            )
        self.pid = self.popen.pid

    def said(self, *texts, times=1):
        def has_said():
            ended, said = self.popen.poll() is not None, self.err.read_text()
            found = sum(said.count(text) for text in texts) >= times
            assert found or not ended, f"it ended without saying {texts}:\n{said}"
            return found

        eventually(has_said)
        return self

    def signal(self, number):
        self.popen.send_signal(number)

    def ends(self, code=0):
        assert self.popen.wait(90) == code, self.err.read_text()
        said = self.err.read_text()
        # The handler of a killed worker may have a broken pipe to complain of.
        assert (f'File "{ROOT}/sacctl/' if code < 0 else "Traceback") not in said, said

    def stop(self):
        self.signal(signal.SIGTERM)
        self.ends()

    def kill(self):
        self.popen.kill()
        self.popen.wait()


class Worker(Process):
    name: str
    log: Path

    @property
    def records(self):
        return [json.loads(line) for line in lines_of(self.log)]

    def handles(self, number=1):
        """Wait until it has handled so many more."""
        start = self.log.stat().st_size

        def enough():
            with self.log.open("rb") as log:
                log.seek(start)
                return log.read().count(b"\n") >= number

        eventually(enough)
        return self


class Plain(threading.Thread):
    """An application's own pika consumer."""

    def __init__(
        self, url, queue, tag, prefetch=1, priority=None, auto_ack=False, reply="ack", **more
    ):
        """`queue` may be a list. It can also have a connection's `name`, and `work` to do."""
        super().__init__(daemon=True)
        self.tag, self.reply, self.bodies, self.work = tag, reply, [], more.get("work", 0)
        parameters = pika.URLParameters(url)
        parameters.client_properties = {"connection_name": more["name"]} if "name" in more else {}
        self._connection = pika.BlockingConnection(parameters)
        self._socket = self._connection._impl._transport._sock
        self.peer = "{}:{}".format(*self._socket.getsockname())
        self._channel = self._connection.channel()
        self._channel.basic_qos(prefetch_count=prefetch)
        arguments = {} if priority is None else {"x-priority": priority}
        for each in [queue] if isinstance(queue, str) else queue:
            self._channel.basic_consume(
                each, self._take, auto_ack=auto_ack, consumer_tag=tag, arguments=arguments
            )
        self._auto_ack = auto_ack
        self.start()

    def _take(self, channel, method, properties, body):
        self.bodies.append(body)
        time.sleep(self.work)
        reply = self.reply(body) if callable(self.reply) else self.reply
        if reply in ("ack", "ack-all") and not self._auto_ack:
            channel.basic_ack(method.delivery_tag, multiple=reply == "ack-all")
        elif reply == "nack":
            self._connection.sleep(0.05)
            channel.basic_nack(method.delivery_tag)

    def run(self):
        with suppress(pika.exceptions.AMQPError):
            self._channel.start_consuming()

    def kill(self):
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.join(10)


class Relay:
    """A TCP relay whose network can be slow, or go silent."""

    def __init__(self, *ports, latency=0, bytes_per_second=None):
        """With several ports it is a load balancer."""
        self.latency, self._rate = latency, bytes_per_second
        self._server = socket.create_server(("127.0.0.1", 0))
        self._upstream, self._sockets = cycle(ports), []
        self.port = self._server.getsockname()[1]
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}/%2F"
        self.api = f"http://127.0.0.1:{self.port}"
        self.flowing = threading.Event()
        self.flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._server.accept()[0]
                far = socket.create_connection(("127.0.0.1", next(self._upstream)))
                self._sockets += near, far
                for ends in (near, far, False), (far, near, True):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def on_request(self, data):
        """Called before each read from the client is passed on."""

    def on_answer(self):
        """Called before each read from the broker is passed on."""

    def _pump(self, source, target, is_answer):
        in_flight = Queue(16)
        threading.Thread(target=self._pass_on, args=(in_flight, target), daemon=True).start()
        with suppress(OSError):
            while data := source.recv(65536):
                self.on_answer() if is_answer else self.on_request(data)
                in_flight.put((time.monotonic() + self.latency, data))
        in_flight.put((time.monotonic() + self.latency, b""))

    def _pass_on(self, in_flight, target):
        for due, data in iter(in_flight.get, None):
            travel = len(data) / self._rate if self._rate else 0
            time.sleep(max(0, due - time.monotonic()) + travel)
            self.flowing.wait()
            with suppress(OSError):
                target.sendall(data) if data else target.shutdown(socket.SHUT_RDWR)
            if not data:
                return

    def kill(self):
        for each in [self._server, *self._sockets]:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self.flowing.set()


class Lab:
    """One test's own vhost, folder and processes."""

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
        self.run(*words, *more, program=program)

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

    def declare(self, kind="classic", *args, queue="q"):
        self.run("declare", queue, "--type", kind, *args)

    def keep(self, thing):
        self._started.append(thing)
        return thing

    def start(self, *args, env=None, stdout=None, program=SACCTL):
        stem = self.folder / unique("process")
        return self.keep(Process([program, *args], self.env | (env or {}), stem, stdout))

    def worker(self, name, *args, queue="q", env=None, wait=True):
        log = self.folder / f"{unique(name.replace('/', '-'))}.jsonl"
        log.touch()
        command = [SACCTL, "consume", queue, "--name", name, "--log", log, *args]
        env = self.env | (env or {})
        worker = self.keep(Worker(command, env, log.with_suffix(""), subprocess.DEVNULL))
        worker.name, worker.log = name, log
        self.workers.append(worker)
        return worker.said("waiting on", "active on") if wait else worker

    def plain(self, tag, queue="q", **options):
        return self.keep(Plain(self.url, queue, tag, **options))

    def relay(self, **network):
        return self.keep(Relay(self.sandbox.port, **network))

    def load(self, queue="q", *args):
        """A steady flow of test messages, until `verify` ends it."""
        self._load = self.start(
            "publish", queue, "--count", 10**6, "--json", *(args or ("--rate", 200))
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
        with pika.BlockingConnection(pika.URLParameters(self.url)) as connection:
            yield connection.channel()

    def send(self, *bodies, queue="q", **properties):
        with self.channel() as channel:
            channel.confirm_delivery()
            for body in bodies:
                channel.basic_publish("", queue, body, pika.BasicProperties(**properties), True)

    def ready(self, queue="q"):
        with self.channel() as channel:
            return channel.queue_declare(queue, passive=True).method.message_count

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

    def close(self):
        for thing in reversed(self._started):
            thing.kill()
        self.api("DELETE", "vhosts", self.vhost)
