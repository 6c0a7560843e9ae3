"""The base class of the consumers that a drill runs, their attempts, and their shared testbed."""

import asyncio
import os
import signal
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import msgspec

from sacctl.base.text import json_line
from sacctl.broker.tls import tls_context
from sacctl.drill.conduct import Sighting, TheirDeclaration
from sacctl.drill.plan import PlannedFault, Setup
from sacctl.drill.sandbox.relay import Filter, Relay
from sacctl.host.loop import within
from sacctl.host.processes import Child, Processes, ProcessGroup
from sacctl.rabbit.endpoints import TLS_SETTINGS, Broker, Node
from sacctl.rabbit.messages import SEQ
from sacctl.rabbit.queues import Target
from sacctl.rabbit.records import VERSION, Record
from sacctl.status.logic.observation import Observation
from sacctl.status.survey import Survey

STOP_PATIENCE = 30.0
_COPY, _COMMIT = b'"position":', b'"upto":'
"""Bytes that identify the two kinds of `QUEUE.held` record in a worker's traffic."""

Skipped = Container[tuple[str | None, int]]
"""The keys and numbers of messages that later ones have overtaken, and that nobody has handled."""


class SeenAttempt(msgspec.Struct, array_like=True, gc=False):
    queue: str
    turn: str
    key: str | None
    seq: int
    redelivered: bool
    started: float
    finished: float
    """When the attempt ended, or its last sign of life if it is not done."""
    done: bool
    fails: bool = False
    """Whether the drill makes it fail, so that its message is not handled even once it is done."""
    returns: int = 0
    """How often its message has been returned to a quorum queue."""
    fails_by_chance: bool = False
    """Whether it stands for a batch that fails, though none of its messages would alone."""
    is_partial: bool = False
    """Whether its batch is answered with `ok K`."""
    trouble: str | None = None
    """How the drill provokes the holding of its key: failing, throttled or slow."""
    held: bool = False
    """Whether its message came from `QUEUE.held`."""
    consumer: str = ""


@dataclass(frozen=True)
class Testbed:
    """The broker, queue, folder and settings that all parts of a drill share."""

    broker: Broker
    setup: Setup
    target: Target
    run: str
    folder: Path
    processes: Processes
    survey: Survey
    declared: TheirDeclaration | None = None
    """The user's consumer's own declaration, once the drill has made its queue to match."""
    sightings: list[Sighting] = field(default_factory=list)

    @property
    def fail_file(self) -> Path:
        """The file whose creation makes the next message fail."""
        return self.folder / "fail"

    @property
    def bad_folder(self) -> Path:
        """A file in this folder makes the next message of the key with its name fail."""
        return self.folder / "bad"

    @property
    def environment(self) -> dict[str, str]:
        """The variables for a child that uses the same broker, except for SACCTL_URL."""
        broker = self.broker
        ours = {
            "SACCTL_API": ",".join(map(Node.api_url_with_login, broker.apis)),
            **{f"SACCTL_{name.upper()}": getattr(broker, name) for name in TLS_SETTINGS},
            "SACCTL_API_TIMEOUT": broker.api_timeout and str(broker.api_timeout),
            "SACCTL_EXTERNAL": None if broker.nodes[0].login else "1",
        }
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("SACCTL_")}
        return inherited | {name: value for name, value in ours.items() if value}


def last_words(stderr: Path) -> str:
    lines = stderr.read_text(errors="replace").strip().splitlines()
    causes = [line for line in lines if line.startswith("sacctl:")]
    return (causes or lines or ["it printed no error"])[-1]


class Member(ABC):
    """One consumer process, which reaches the broker through relays that the drill controls."""

    POLL: float
    """The seconds between two reads of the member's output."""
    TAKEOVER_PATIENCE: float
    MAY_CANCEL: bool
    """Whether it might cancel its subscription before it closes."""

    def __init__(self, testbed: Testbed, name: str, number: int) -> None:
        self.name = name
        self.relays: list[Relay] = []
        self.node: int | None = None
        """The number of the node that its last message came from."""
        self.group = ProcessGroup(testbed.processes)
        self.child: Child | None = None
        self.may_end = True
        """Whether it is expected that the process is not running, as after a kill."""
        self.declares: TheirDeclaration | None = None
        """The queue declaration that the drill has overheard from this member."""
        self.servers = ExitStack()
        """Closes all that `open_ports` has opened."""
        self._testbed = testbed
        self._home = (number - 1) % len(testbed.broker.nodes)
        self._stderr = testbed.folder / f"{name}.stderr"
        self._trace = testbed.folder / f"{name}.trace"
        self._trace.touch()
        self._read = 0
        self._awaited: tuple[bytes, asyncio.Event] | None = None

    @classmethod
    @abstractmethod
    def make_all(cls, testbed: Testbed) -> "list[Member]": ...

    @classmethod
    @abstractmethod
    async def count_in_line(cls, testbed: Testbed, tries: int) -> int:
        """How many members, at least, are subscribed to every queue."""

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def observe(self, lines: list[bytes], is_current: bool, skipped: Skipped) -> list[SeenAttempt]:
        """The attempts that began or ended in these lines of its output."""

    @abstractmethod
    def connection_in(self, seen: Observation) -> str | None:
        """The name of its connection, if the API shows that on this queue."""

    @abstractmethod
    def expect_fault(self, step: PlannedFault, round: int) -> None: ...

    def finish_long_message(self) -> None:  # noqa: B027
        """Let the message end that `expect_fault` made long, if it made one."""

    async def step_aside(self) -> bool:
        """Ask the member to give up the active role. False if this kind cannot be asked."""
        return False

    def lose_connection(self) -> None:  # noqa: B027
        """Start a new turn, as the broker has stopped. A sacctl worker names its own turns."""

    async def return_home(self) -> None:  # noqa: B027
        """Put the member back on its preferred node, if it can have moved to another."""

    def log_unfinished(self) -> None:  # noqa: B027
        """Log the attempts that never ended. A user's consumer prints only finished ones."""

    @property
    def left_open(self) -> list[tuple[str, float, float]]:
        """The queue, start and end of each request that went on while it was frozen."""
        return []

    def times_told(self, event: str) -> int:
        """How often this event has appeared in the member's `--events`."""
        return 0

    async def wait_for_move(self, at_commit: bool, patience: float) -> bool:
        """Wait until it is sent a copy from `QUEUE.held` or, if `at_commit`, the move's commit."""
        self._awaited = (_COMMIT if at_commit else _COPY), (seen := asyncio.Event())
        return await within(patience, seen.wait())

    async def open_ports(self) -> None:
        broker = self._testbed.broker
        tls = tls_context(broker) if broker.nodes[0].tls else None
        # A relay terminates TLS, so it cannot pass on a login by certificate.
        for number, node in enumerate(broker.nodes if broker.nodes[0].login else (), 1):
            filters = partial(self._filters, number)
            relay = Relay(node.host, node.port, tls, broker.tls_server_name, filters)
            await relay.open()
            self.relays.append(self.servers.enter_context(closing(relay)))

    def set_latency(self, seconds: float) -> None:
        for relay in self.relays:
            relay.latency = seconds

    @property
    def running(self) -> bool:
        return self.child is not None and self.child.status is None

    def signal(self, number: int) -> None:
        self.group.signal(number)

    async def end(self, number: int) -> None:
        assert self.child is not None
        self.signal(number)
        await within(STOP_PATIENCE, self.child.wait())
        self.signal(signal.SIGKILL)
        await self.child.wait()
        self.may_end = True

    def last_words(self) -> str:
        return last_words(self._stderr)

    def read_lines(self) -> list[bytes]:
        if self._trace.stat().st_size == self._read:
            return []
        with self._trace.open("rb") as trace:
            trace.seek(self._read)
            *lines, unfinished = trace.read().split(b"\n")
            self._read = trace.tell() - len(unfinished)
        return lines

    def _spawn(self, command: Iterable[str], variables: dict[str, str], stdout: int) -> None:
        environment = self._testbed.environment | variables
        self.group.kill()
        with self._stderr.open("ab") as stderr:
            stdio = {0: self._testbed.processes.null, 1: stdout, 2: stderr.fileno()}
            self.child = self.group.spawn(list(command), environment, stdio)

    def _ports(self) -> list[int]:
        return [relay.port for relay in self.relays]

    def _urls(self) -> list[str]:
        """The broker's URLs, rotated so that each member prefers a different node."""
        broker = self._testbed.broker
        nodes = [
            replace(node, host="127.0.0.1", port=port, tls=False)
            for node, port in zip(broker.nodes, self._ports(), strict=False)
        ] or list(broker.nodes)
        return [node.amqp_url(broker.vhost) for node in nodes[self._home :] + nodes[: self._home]]

    def _log(self, attempts: list[SeenAttempt], suffix: str = "jsonl") -> None:
        if attempts:
            with (self._testbed.folder / f"{self.name}.{suffix}").open("ab") as log:
                log.writelines(json_line(self._record(attempt)) for attempt in attempts)

    def _record(self, attempt: SeenAttempt) -> Record:
        target, fields = self._testbed.target, msgspec.structs.asdict(attempt)
        for name in "done", "fails", "returns", "fails_by_chance", "is_partial", "trouble":
            del fields[name]
        if attempt.fails:
            # A failed attempt can overlap another, but must not count in the message order.
            fields["seq"] = None
        return Record(
            v=VERSION,
            outcome="done" if attempt.done and not attempt.fails else "interrupted",
            group=target.name if target.is_group else None,
            routing_key=attempt.key or attempt.queue,
            headers={},
            run=self._testbed.run,
            **fields,
        )

    def _filters(self, number: int) -> tuple[Filter, Filter]:
        return bytes, partial(self._note_traffic, number)

    def _note_traffic(self, number: int, data: bytes) -> bytes:
        if SEQ.encode() in data:
            self.node = number
        if self._awaited and self._awaited[0] in data:
            self._awaited[1].set()
        return data
