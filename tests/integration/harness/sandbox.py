"""A real RabbitMQ for the tests, started by `sacctl sandbox`."""

import fcntl
import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from urllib.parse import quote, urlsplit

import requests

from sacctl.drill.sandbox.nodes import find_rabbitmq
from tests.integration.harness.commands import SACCTL, clean_environment, run


def parse_version(text):
    return tuple(int(part) for part in text.split(".")[:2])


@cache
def installed_version():
    """Of the RabbitMQ that a sandbox would start."""
    with tempfile.TemporaryDirectory() as home:  # Erlang writes a cookie there.
        env = clean_environment() | {"HOME": home}
        done = run("version", program=find_rabbitmq() / "rabbitmqctl", env=env)
    return parse_version(done.stdout.split()[-1])


@contextmanager
def _turn_to_boot():
    """Clusters that boot side by side starve each other, and are no sooner up."""
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


class Sandbox:
    def __init__(self, *options, config=""):
        script = "import json, os, sys; print(json.dumps(dict(os.environ)), flush=True); input()"
        self._folder = tempfile.TemporaryDirectory()
        Path(self._folder.name, "more.conf").write_text(config + "\n")
        is_cluster = "--nodes" in options and options[options.index("--nodes") + 1] > 1
        options = *options, "--broker-config", "more.conf"
        said = Path(self._folder.name, "stderr")
        with said.open("wb") as stderr, _turn_to_boot() if is_cluster else nullcontext():
            self._process = subprocess.Popen(
                [SACCTL, "sandbox", *map(str, options), "--", sys.executable, "-c", script],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env=clean_environment(),
                cwd=self._folder.name,  # A booting node may leave a Mnesia folder there.
            )
            line = self._process.stdout.readline()
        if not line:
            why = " ".join(said.read_text(errors="replace").split())
            raise RuntimeError(f"these tests need a real RabbitMQ: {why}")
        self.env = json.loads(line)
        self.urls = self.env["SACCTL_URL"].split(",")
        self.apis = self.env["SACCTL_API"].split(",")
        self.port = urlsplit(self.urls[0]).port
        self.version = parse_version(self.api("GET", "overview")["rabbitmq_version"])

    @classmethod
    def set_up(cls, nodes=1, config="", plugins=(), evaluate=""):
        """As the `broker` marker asks. Plugins and `evaluate`, which is Erlang, go to node 1."""
        sandbox = cls("--nodes", nodes, config=config)
        try:
            if plugins:
                run("enable", *plugins, program="rabbitmq-plugins", env=sandbox.env)
            if evaluate:
                run("eval", evaluate, program="rabbitmqctl", env=sandbox.env)
        except BaseException:
            sandbox.close()
            raise
        return sandbox

    def api(self, method, *path, node=0, query=None, **body):
        with requests.Session() as session:
            session.trust_env = False
            url = "/".join([self.apis[node], "api", *(quote(part, safe="") for part in path)])
            reply = session.request(
                method, url, query, json=body or None, auth=("guest", "guest"), timeout=30
            )
        assert reply.ok, f"{method} {url}: {reply.status_code} {reply.text}\n{self.log_tail(node)}"
        return reply.json() if reply.content else None

    def log_tail(self, node=0):
        """The API answers 500 with an empty body, and only the node's log says why."""
        log = Path(self.env["SACCTL_SANDBOX"], f"node-{node + 1}", "output.log")
        return "\n".join(log.read_text(errors="replace").splitlines()[-60:])

    def close(self):
        self._process.communicate(b"\n", timeout=60)
        self._folder.cleanup()
