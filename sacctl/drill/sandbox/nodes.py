"""Private RabbitMQ nodes on this machine, their ports, and the network between them."""

import os
import random
import re
import secrets
import shlex
import shutil
import signal
import socket
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import permutations
from pathlib import Path

import psutil

from sacctl.base.errors import Unreachable
from sacctl.drill.sandbox.relay import Filter, Relay
from sacctl.host.processes import Child, Processes, ProcessGroup
from sacctl.rabbit.endpoints import API_PORT_OFFSET

_PORT_FOUND = b"w\0"
"""How epmd's PORT2_RESP starts. The port follows, in two bytes."""
_SYSTEM_FOLDER = Path("/usr/lib/rabbitmq/bin")
_TOOLS = "rabbitmqctl", "rabbitmq-diagnostics", "rabbitmq-plugins", "rabbitmq-queues"
_PLUGINS = "[rabbitmq_management,rabbitmq_sharding].\n"


class Network:
    """Relays between the nodes, which can be cut. A node is identified by its distribution port.

    An Erlang node asks a port mapper where another node listens. Each node here has a mapper of its
    own, which answers with a relay's port.
    """

    def __init__(self, epmd_port: int, nodes: list[int]) -> None:
        self._epmd_port = epmd_port
        self._links = {pair: Relay("127.0.0.1", pair[1]) for pair in permutations(nodes, 2)}
        self._mappers = {
            node: Relay("127.0.0.1", epmd_port, filters=partial(self._filters, node))
            for node in nodes
        }
        self._cut_off: set[int] = set()

    async def open(self) -> None:
        for relay in *self._links.values(), *self._mappers.values():
            await relay.open()

    def mapper_port(self, node: int) -> int:
        return self._mappers[node].port

    def cut(self, nodes: Iterable[int]) -> None:
        self._cut_off.update(nodes)
        self._apply()

    def mend(self, nodes: Iterable[int]) -> None:
        self._cut_off.difference_update(nodes)
        self._apply()

    def _apply(self) -> None:
        for ends, link in self._links.items():
            if self._cut_off.isdisjoint(ends):
                link.mend()
            else:
                link.cut()

    def _filters(self, node: int) -> tuple[Filter, Filter]:
        return bytes, partial(self._redirect, node)

    def _redirect(self, asking: int, reply: bytes) -> bytes:
        # The list of names starts with the mapper's own port, which the node checks.
        if reply.startswith(self._epmd_port.to_bytes(4)):
            return self.mapper_port(asking).to_bytes(4) + reply[4:]
        link = self._links.get((asking, int.from_bytes(reply[2:4])))
        if link and reply.startswith(_PORT_FOUND):
            return _PORT_FOUND + link.port.to_bytes(2) + reply[4:]
        return reply


def find_rabbitmq() -> Path:
    """The folder of the first rabbitmq-server on PATH, else the system's."""
    found = shutil.which("rabbitmq-server")
    # A distribution's wrapper in sbin would switch to the rabbitmq user and its data.
    if found and os.path.realpath(Path(found).parent) not in ("/usr/sbin", "/usr/bin", "/sbin"):
        return Path(found).parent
    if (_SYSTEM_FOLDER / "rabbitmq-server").exists():
        return _SYSTEM_FOLDER
    raise Unreachable(
        "RabbitMQ is not installed, and the sandbox needs its rabbitmq-server",
        "On Debian or Ubuntu, `make setup` in sacctl's checkout installs it and starts no service.",
        "Elsewhere install the rabbitmq-server package, or put its sbin folder on PATH.",
    )


class Ports:
    """Reserves loopback ports against other sandboxes, even while nothing listens on them."""

    def __init__(self) -> None:
        self._claims: list[socket.socket] = []

    def take(self, among: range, offsets: tuple[int, ...] = (0,)) -> int:
        """Claim a port. `among` is below the ephemeral range, so a restart finds it still free."""
        for port in random.sample(among, min(200, len(among))):
            claim = socket.socket(socket.AF_UNIX)
            try:
                claim.bind(f"\0sacctl-sandbox-port-{port}")  # It is freed when we exit.
                for offset in offsets:
                    socket.create_server(("127.0.0.1", port + offset)).close()
            except OSError:
                claim.close()
                continue
            self._claims.append(claim)
            return port
        raise Unreachable("there is no free loopback port for the sandbox", "Stop other sandboxes.")

    def close(self) -> None:
        for claim in self._claims:
            claim.close()


class Cluster:
    def __init__(
        self, processes: Processes, ports: Ports, folder: Path, size: int, extra_config: str
    ) -> None:
        self.name = f"sandbox-{secrets.token_hex(4)}"
        self.processes = processes
        self.folder = folder
        self.programs = find_rabbitmq()
        self.extra_config = extra_config
        self.ports = ports
        self._epmd_port = self.ports.take(range(10000, 15000))
        self.nodes = [SandboxNode(self, number) for number in range(1, size + 1)]
        self.network = Network(self._epmd_port, [node.distribution_port for node in self.nodes])
        cookie = folder / ".erlang.cookie"
        cookie.write_text(secrets.token_hex(16))
        cookie.chmod(0o400)

    @property
    def erlang_settings(self) -> dict[str, str]:
        return {
            "HOME": str(self.folder),
            "ERL_EPMD_PORT": str(self._epmd_port),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_AFLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            "ERL_CRASH_DUMP_SECONDS": "0",
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "none"),
        }

    async def start_network(self) -> None:
        epmd = shutil.which("epmd", path=f"{self.programs}{os.pathsep}{os.environ.get('PATH', '')}")
        if epmd is None:
            raise Unreachable("Erlang's epmd is not on PATH", "Put Erlang's bin folder on PATH.")
        stdio = dict.fromkeys((0, 1, 2), self.processes.null)
        ProcessGroup(self.processes).spawn([epmd], self.erlang_settings, stdio)
        await self.network.open()

    def write_tools(self) -> Path:
        """A folder of RabbitMQ's own tools, each aimed at this cluster's first node."""
        folder = self.folder / "bin"
        folder.mkdir()
        settings = [f"{name}={value}" for name, value in self.nodes[0].settings.items()]
        for tool in _TOOLS:
            command = shlex.join(["env", *settings, str(self.programs / tool)])
            (folder / tool).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (folder / tool).chmod(0o700)
        return folder


class SandboxNode:
    def __init__(self, cluster: Cluster, number: int) -> None:
        self.name = f"{cluster.name}-{number}@localhost"
        self.port = cluster.ports.take(range(16000, 22000), (0, API_PORT_OFFSET))
        prefix = re.search(
            r"^management\.path_prefix *= *(\S+)", cluster.extra_config, re.MULTILINE
        )
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}/%2F"
        self.api = f"http://127.0.0.1:{self.port + API_PORT_OFFSET}{prefix[1] if prefix else ''}"
        self.server: Child | None = None
        self._cluster = cluster
        self._folder = cluster.folder / f"node-{number}"
        self.distribution_port = cluster.ports.take(range(10000, 15000))
        self._group = ProcessGroup(cluster.processes)

    @property
    def running(self) -> bool:
        return self.server is not None and self.server.status is None

    @property
    def has_booted(self) -> bool:
        output = (self._folder / "output.log").read_bytes() if self.server else b""
        return b"Server startup complete" in output or b"completed with" in output

    @property
    def settings(self) -> dict[str, str]:
        folder = self._folder
        return self._cluster.erlang_settings | {
            "RABBITMQ_NODENAME": self.name,
            "RABBITMQ_DIST_PORT": str(self.distribution_port),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_CONFIG_FILES": str(folder / "conf.d"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_LOG_BASE": str(folder / "log"),
            "RABBITMQ_LOGS": "-",
            # No pinning to cores, as nodes share them.
            "RABBITMQ_SCHEDULER_BIND_TYPE": "u",
        }

    def start(self) -> None:
        if not self._folder.exists():
            self._configure()
        inherited = {name: os.environ[name] for name in ("PATH", "TMPDIR") if name in os.environ}
        mapper = self._cluster.network.mapper_port(self.distribution_port)
        environment = inherited | self.settings | {"LANG": "C.UTF-8", "ERL_EPMD_PORT": str(mapper)}
        with (self._folder / "output.log").open("wb") as log:
            stdio = {0: self._cluster.processes.null, 1: log.fileno(), 2: log.fileno()}
            command = [str(self._cluster.programs / "rabbitmq-server")]
            self.server = self._group.spawn(command, environment, stdio)

    def signal(self, number: int) -> None:
        if self.server and self.running:
            server = psutil.Process(self.server.pid)
            for process in server, *server.children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

    async def stop(self) -> None:
        self.signal(signal.SIGCONT)
        if self.server:
            self.server.signal(signal.SIGTERM)
            await self.server.wait()
        await self.kill()

    async def kill(self) -> None:
        self._group.kill()
        if self.server:
            await self.server.wait()

    async def wipe(self) -> None:
        await self.kill()
        self.server = None
        shutil.rmtree(self._folder)

    def last_words(self) -> list[str]:
        lines = (self._folder / "output.log").read_text(errors="replace").splitlines()
        errors = [line for line in lines if "error" in line.lower() or "BOOT FAILED" in line]
        return [line for line in errors[:8] or lines[-8:] if line.strip()]

    def _configure(self) -> None:
        cluster = self._cluster
        lines = [
            f"listeners.tcp.default = 127.0.0.1:{self.port}",
            "management.tcp.ip = 127.0.0.1",
            f"management.tcp.port = {self.port + API_PORT_OFFSET}",
        ]
        if len(cluster.nodes) > 1:
            lines.append("cluster_formation.peer_discovery_backend = classic_config")
            for number, node in enumerate(cluster.nodes, 1):
                lines.append(f"cluster_formation.classic_config.nodes.{number} = {node.name}")
        (self._folder / "conf.d").mkdir(parents=True)
        (self._folder / "rabbitmq.conf").write_text("\n".join([*lines, cluster.extra_config, ""]))
        (self._folder / "enabled_plugins").write_text(_PLUGINS)
