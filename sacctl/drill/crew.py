"""The workers of a drill, and a running account of who handles what."""

import asyncio
import os
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from sacctl.broker.tls import tls_context
from sacctl.core.endpoints import Broker, Node
from sacctl.core.errors import CannotTell
from sacctl.drill import handler
from sacctl.drill.member import Guest, Handled, Member
from sacctl.drill.plan import Setup
from sacctl.drill.relay import Relay
from sacctl.host.processes import Processes

BUSY_WITHIN = 0.25


class Crew:
    def __init__(self, broker: Broker, setup: Setup, queue: str, run: str) -> None:
        self.members: list[Member] = []
        self.latest: dict[str, Handled] = {}
        """The newest record of each queue."""
        self.changes: list[tuple[Handled, Handled]] = []
        """The records on both sides of each change of turn."""
        self.handled = self.repeats = 0
        self.paused = False
        self._broker, self._setup, self._queue, self._run = broker, setup, queue, run
        self._highest: Counter[str | None] = Counter()

    async def assemble(self, processes: Processes, folder: Path) -> None:
        nodes = self._broker.nodes
        tls = tls_context(self._broker) if nodes[0].tls else None
        for index in range(self._setup.workers):
            relays = [Relay(node, tls) for node in nodes] if nodes[0].login else []
            for relay in relays:
                await relay.open()
            kind = Guest if self._setup.worker else Member
            member = kind(f"worker-{index + 1}", processes, folder, relays)
            if isinstance(member, Guest):
                member.queue, member.run = self._queue, self._run
            self.members.append(member)

    def start_missing(self) -> None:
        """Do what a supervisor would."""
        for member in self.members:
            if not member.running:
                if not member.may_end:
                    raise CannotTell(f"{member.name} ended by itself: {member.last_words()}")
                self.sweep()
                if isinstance(member, Guest):
                    member.new_turn()
                member.start(self._command(member), self._environment(member))

    def busy(self) -> list[Member]:
        recent = {
            r.consumer for r in self.latest.values() if time.time() - r.finished < BUSY_WITHIN
        }
        return [member for member in self.members if member.name in recent and member.running]

    def sweep(self) -> None:
        """Take in what the workers have handled since the last sweep."""
        if self.paused:
            return
        # Whatever a guest printed before its successor's first line has to be seen first.
        # So the current one is read last, and observed first.
        current = self.latest.get(self._queue)
        name = current.consumer if current else None
        order = sorted(self.members, key=lambda member: member.name == name)
        read = [(member, member.read_lines()) for member in order]
        seen: list[Handled] = []
        for member, lines in reversed(read):
            seen += member.observe(lines, member.name == name)
        for record in sorted(seen, key=lambda record: record.started):
            before = self.latest.get(record.queue)
            if before is None or record.started >= before.started:
                self.latest[record.queue] = record
                if before and before.turn != record.turn:
                    self.changes.append((before, record))
            ahead = record.seq - self._highest[record.key]
            self.handled += max(ahead, 0)
            self.repeats += ahead <= 0
            self._highest[record.key] += max(ahead, 0)

    async def watch(self) -> None:
        while True:
            self.sweep()
            await asyncio.sleep(0.002 if self._setup.worker else 0.02)

    async def dismiss(self) -> None:
        for member in self.members:
            member.group.signal(signal.SIGCONT)
            member.group.signal(signal.SIGTERM)
            for relay in member.relays:
                relay.mend()
        with suppress(TimeoutError):
            async with asyncio.timeout(3):
                for member in self.members:
                    if member.child:
                        await member.child.wait()
        for member in self.members:
            member.group.kill()
            for relay in member.relays:
                relay.close()
        self.paused = False
        self.sweep()
        self.paused = True

    def _command(self, member: Member) -> list[str]:
        setup = self._setup
        if setup.worker:
            return list(setup.worker)
        return [
            *(sys.executable, "-P", "-m", "sacctl", "consume", "--name", member.name),
            *("--log", str(member.log), "--drill-mode", setup.mode, "--retry-connect"),
            *("--prefetch", str(setup.prefetch), "--heartbeat", str(setup.heartbeat)),
            *("--stream", "--", sys.executable, "-ISP", handler.__file__, str(setup.work)),
        ]

    def _environment(self, member: Member) -> dict[str, str]:
        broker = self._broker
        nodes = [
            replace(node, host="127.0.0.1", port=relay.port, tls=False)
            for node, relay in zip(broker.nodes, member.relays, strict=False)
        ] or list(broker.nodes)
        # Each worker prefers another node. Other libraries take one URL, and no more.
        first = self.members.index(member) % len(nodes)
        urls = [node.amqp_url(broker.vhost) for node in nodes[first:] + nodes[:first]]
        if self._setup.worker:
            urls = [f"{urls[0]}?heartbeat={self._setup.heartbeat}"]
        ours = {
            "SACCTL_URL": ",".join(urls),
            "SACCTL_API": ",".join(map(_api_url, broker.apis)),
            "SACCTL_QUEUE": self._queue,
            "SACCTL_CA_FILE": broker.ca_file,
            "SACCTL_CERT_FILE": broker.cert_file,
            "SACCTL_KEY_FILE": broker.key_file,
            "SACCTL_EXTERNAL": None if broker.nodes[0].login else "1",
            "PYTHONUNBUFFERED": "1" if self._setup.worker else None,
        }
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("SACCTL_")}
        return inherited | {name: value for name, value in ours.items() if value}


def _api_url(node: Node) -> str:
    if node.login is None:
        return node.api_url
    who = f"{quote(node.login.username, '')}:{quote(node.login.password, '')}@"
    return node.api_url.replace("://", f"://{who}", 1)
