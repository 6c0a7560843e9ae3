"""The faults that a drill injects, and the commands that it runs as a part of some.

Each fault is a context manager: it is in force inside the block, and undone on the way out.
"""

import asyncio
import signal
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count

import msgspec

from sacctl.base.errors import Bug, CannotTell
from sacctl.drill.crew import Crew
from sacctl.drill.feeder import Feeder
from sacctl.drill.member import Member, Testbed, last_words
from sacctl.drill.report import Round
from sacctl.drill.sandbox.run import NodeAction, order_nodes
from sacctl.host.clock import polling
from sacctl.host.processes import ProcessGroup, describe_exit
from sacctl.status.survey import PATIENCE

LONG_MESSAGE = 0.5
"""How long a long message keeps running after its worker is asked to stop or step aside."""
LATE_DELIVERIES = 2.0
"""How long deliveries that were stuck in transit get to arrive, after a node is restored."""
PAUSE_LENGTH = 2.5
COMMAND_PATIENCE = 60.0
_numbers = count(1)


@dataclass(frozen=True)
class Strike:
    testbed: Testbed
    crew: Crew
    feeder: Feeder
    victim: Member
    round: Round

    @property
    def node(self) -> int:
        if self.victim.node is None:
            raise CannotTell(f"cannot tell which node {self.victim.name} consumes from")
        return self.victim.node


@asynccontextmanager
async def _kill(strike: Strike) -> AsyncIterator[None]:
    await strike.victim.end(signal.SIGKILL)
    yield


@asynccontextmanager
async def _term(strike: Strike) -> AsyncIterator[None]:
    victim = strike.victim
    # On 3.10, a publish between a consumer's cancel and its close crashes a classic queue.
    async with strike.feeder.lock if victim.MAY_CANCEL else nullcontext():
        asyncio.get_running_loop().call_later(LONG_MESSAGE, victim.finish_long_message)
        await victim.end(signal.SIGTERM)
    yield


@asynccontextmanager
async def _handover(strike: Strike) -> AsyncIterator[None]:
    asking = LONG_MESSAGE + 6 * strike.testbed.setup.latency
    asyncio.get_running_loop().call_later(asking + LONG_MESSAGE, strike.victim.finish_long_message)
    await strike.victim.step_aside()
    yield


@asynccontextmanager
async def _freeze(strike: Strike) -> AsyncIterator[None]:
    strike.victim.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        strike.victim.signal(signal.SIGCONT)


@asynccontextmanager
async def _cut(strike: Strike) -> AsyncIterator[None]:
    for relay in strike.victim.relays:
        relay.cut()
    try:
        yield
    finally:
        for relay in strike.victim.relays:
            relay.mend()


@asynccontextmanager
async def _disconnect(strike: Strike) -> AsyncIterator[None]:
    """Only a connection that consumes from the drill's own queue is ever closed."""
    survey = strike.testbed.survey
    close = survey.management.close_connection
    async for seen in survey.looks(2 * PATIENCE, thorough=False):
        for connection in set(map(strike.victim.connection_in, seen)):
            if connection is not None and await close(connection):
                yield
                return
    raise CannotTell(f"the API did not show the connection of {strike.victim.name}")


@asynccontextmanager
async def _broker_restart(strike: Strike) -> AsyncIterator[None]:
    async with strike.feeder.paused():
        await order_nodes("stop")
        strike.crew.sweep()
        for member in strike.crew.members:
            member.lose_connection()
        await order_nodes("start")
    strike.crew.start_missing()
    yield


@asynccontextmanager
async def _node_kill(strike: Strike) -> AsyncIterator[None]:
    setup, node = strike.testbed.setup, strike.node
    async with strike.feeder.paused():
        await order_nodes("kill", node)
        try:
            # Wait for a successor while the node is down only where one is sure to appear.
            # A classic queue may live on that node, and a partition may have no next message.
            if setup.type == "quorum" and not setup.partitions:
                yield
                return
        finally:
            await order_nodes("start", node)
    strike.crew.start_missing()
    yield


@asynccontextmanager
async def _isolate(harm: NodeAction, heal: NodeAction, strike: Strike) -> AsyncIterator[None]:
    node = strike.node
    async with strike.feeder.paused():
        await order_nodes(harm, node)
        try:
            yield
        finally:
            await order_nodes(heal, node)
            await asyncio.sleep(LATE_DELIVERIES)
            # With the Mnesia store, a node that was declared down rejoins only after a restart.
            await order_nodes("kill", node)
            await order_nodes("start", node)
    for member in strike.crew.members:
        await member.return_home()
    strike.crew.start_missing()


@asynccontextmanager
async def _pause(strike: Strike) -> AsyncIterator[None]:
    """The real commands run. Neither the victim's successor nor its replacement may start work."""
    testbed, crew, victim = strike.testbed, strike.crew, strike.victim
    asyncio.get_running_loop().call_later(2 * LONG_MESSAGE, victim.finish_long_message)
    await Command(testbed, "pause", testbed.target.name, "--yes", "--force").succeed()
    paused = time.time()
    try:
        await victim.end(signal.SIGKILL)
        crew.start_missing()
        await asyncio.sleep(PAUSE_LENGTH + 12 * testbed.setup.latency)
        crew.sweep()
        strike.round.worked_while_paused = any(a.finished > paused for a in crew.latest.values())
    finally:
        await Command(testbed, "resume", testbed.target.name).succeed()
    yield


INJECTORS: dict[str, Callable[[Strike], AbstractAsyncContextManager[None]]] = {
    "kill": _kill,
    "term": _term,
    "freeze": _freeze,
    "handover": _handover,
    "disconnect": _disconnect,
    "cut": _cut,
    "pause": _pause,
    "broker-restart": _broker_restart,
    "node-kill": _node_kill,
    "split": partial(_isolate, "cut", "mend"),
    "node-freeze": partial(_isolate, "freeze", "thaw"),
}


class _Shown(msgspec.Struct):
    messages: list[msgspec.Raw]


class Command:
    """One of sacctl's own commands, run as an operator would."""

    def __init__(self, testbed: Testbed, *words: str) -> None:
        broker, self._group, self._verb = testbed.broker, ProcessGroup(testbed.processes), words[0]
        self._stdout = testbed.folder / f"{self._verb}-{next(_numbers)}.stdout"
        self._stderr = self._stdout.with_suffix(".stderr")
        urls = ",".join(node.amqp_url(broker.vhost) for node in broker.nodes)
        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            self._child = self._group.spawn(
                [sys.executable, "-P", "-m", "sacctl", *words],
                testbed.environment | {"SACCTL_URL": urls},
                {0: testbed.processes.null, 1: stdout.fileno(), 2: stderr.fileno()},
            )

    async def failure(self) -> str | None:
        """Wait for its end. Return why it has refused, if it has."""
        try:
            async with asyncio.timeout(COMMAND_PATIENCE):
                status = await self._child.wait()
        except TimeoutError:
            raise CannotTell(f"a {self._verb} had not ended after {COMMAND_PATIENCE:g} s") from None
        finally:
            self._group.kill()
        if status < 0 or status == Bug.exit_code:
            how = describe_exit(status)
            raise CannotTell(f"a {self._verb} crashed ({how}): {last_words(self._stderr)}")
        return last_words(self._stderr).removeprefix("sacctl: ") if status else None

    async def succeed(self) -> None:
        if failure := await self.failure():
            raise CannotTell(f"a {self._verb} failed: {failure}")


class Peek(Command):
    def __init__(self, testbed: Testbed, queue: str) -> None:
        super().__init__(testbed, "peek", queue, "--yes", "--json")

    async def get_ahead_by(self, seconds: float) -> None:
        """Return when the fault is due. Negative `seconds` suspend the peek for that long.

        A peek's start-up time varies too much, so we count from when it prints its plan. It does
        that just before it acts, where it would otherwise ask the operator for confirmation.
        """
        async for _ in polling(COMMAND_PATIENCE, 0.002):
            if self._child.status is not None or self._stderr.stat().st_size:
                break
        if seconds < 0:
            self._child.signal(signal.SIGSTOP)
            asyncio.get_running_loop().call_later(-seconds, self._child.signal, signal.SIGCONT)
        else:
            await asyncio.sleep(seconds)

    async def refusal(self) -> str | None:
        """Wait for the peek to end. Return why it showed no message, or None if it showed one."""
        if failure := await self.failure():
            return failure
        shown = msgspec.json.decode(self._stdout.read_bytes(), type=_Shown)
        return None if shown.messages else "it found no message"
