"""Each fault, as a context: it is in force inside, and healed on the way out."""

import asyncio
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from time import monotonic

from sacctl.core.control import StepAside
from sacctl.core.errors import CannotTell
from sacctl.drill.crew import Crew
from sacctl.drill.feeder import Feeder
from sacctl.drill.member import Guest, Member
from sacctl.drill.plan import Setup
from sacctl.host.loop import in_thread
from sacctl.ops.sandbox import order_nodes
from sacctl.ops.survey import PATIENCE, POLL, Survey


@dataclass
class Scene:
    setup: Setup
    name: str
    crew: Crew
    feeder: Feeder
    survey: Survey


@asynccontextmanager
async def _kill(scene: Scene, victim: Member) -> AsyncIterator[None]:
    if isinstance(victim, Guest):
        scene.crew.sweep()
        scene.crew.paused = True
        victim.block_output()
        await asyncio.sleep(0.1)
    victim.group.signal(signal.SIGKILL)
    assert victim.child is not None
    # Making room in the pipe any sooner could let its last line through.
    await victim.child.wait()
    victim.may_end, scene.crew.paused = True, False
    yield


@asynccontextmanager
async def _term(scene: Scene, victim: Member) -> AsyncIterator[None]:
    assert victim.child is not None
    # On 3.10, a publish between a consumer's cancel and its close crashes a classic queue.
    async with scene.feeder.turn if isinstance(victim, Guest) else nullcontext():
        victim.group.signal(signal.SIGTERM)
        with suppress(TimeoutError):
            await asyncio.wait_for(victim.child.wait(), 30)
        victim.group.signal(signal.SIGKILL)
        await victim.child.wait()
    victim.may_end = True
    yield


@asynccontextmanager
async def _freeze(scene: Scene, victim: Member) -> AsyncIterator[None]:
    victim.group.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        victim.group.signal(signal.SIGCONT)


@asynccontextmanager
async def _cut(scene: Scene, victim: Member) -> AsyncIterator[None]:
    for relay in victim.relays:
        relay.cut()
    try:
        yield
    finally:
        for relay in victim.relays:
            relay.mend()


@asynccontextmanager
async def _handover(scene: Scene, victim: Member) -> AsyncIterator[None]:
    seen = await scene.survey.look(thorough=False)
    answers = [a for a in seen[0].sighting.answers or [] if a.report.worker.name == victim.name]
    witness = scene.survey.witness()
    if not answers or not witness.asker:
        raise CannotTell(f"{victim.name} cannot be asked: {witness.obstacle or 'no answer'}")
    report = answers[0].report
    order = StepAside(report.worker.id, [seat.tag for seat in report.seats])
    await witness.asker.order([scene.name], order, PATIENCE)
    yield


@asynccontextmanager
async def _disconnect(scene: Scene, victim: Member) -> AsyncIterator[None]:
    """Only a connection that consumes from the drill's own queue is ever closed."""
    deadline = monotonic() + 2 * PATIENCE
    while monotonic() < deadline:
        for seen in await scene.survey.look(thorough=False):
            active = seen.status.active
            is_victim = active and (isinstance(victim, Guest) or active.name == victim.name)
            close = scene.survey.management.close_connection
            if (
                active
                and is_victim
                and active.connection
                and await in_thread(close, active.connection)
            ):
                yield
                return
        await asyncio.sleep(POLL)
    raise CannotTell(f"the API did not show the connection of {victim.name}")


def _start_new_turns(crew: Crew) -> None:
    crew.sweep()
    for member in crew.members:
        if isinstance(member, Guest):
            member.new_turn()


@asynccontextmanager
async def _broker_restart(scene: Scene, victim: Member) -> AsyncIterator[None]:
    async with scene.feeder.turn:
        await order_nodes("stop")
        _start_new_turns(scene.crew)
        await order_nodes("start")
    scene.crew.start_missing()
    yield


@asynccontextmanager
async def _node_kill(scene: Scene, victim: Member) -> AsyncIterator[None]:
    before = [relay.delivered for relay in victim.relays]
    await asyncio.sleep(0.2)
    traffic = [relay.delivered - old for relay, old in zip(victim.relays, before, strict=True)]
    node = traffic.index(max(traffic)) + 1
    async with scene.feeder.turn:
        await order_nodes("kill", node)
        try:
            # A classic queue may live on that node, and an idle partition shows no successor.
            if scene.setup.type == "quorum" and not scene.setup.partitions:
                yield
                return
        finally:
            await order_nodes("start", node)
    scene.crew.start_missing()
    yield


INJECTORS: dict[str, Callable[[Scene, Member], AbstractAsyncContextManager[None]]] = {
    "kill": _kill,
    "term": _term,
    "freeze": _freeze,
    "handover": _handover,
    "disconnect": _disconnect,
    "cut": _cut,
    "broker-restart": _broker_restart,
    "node-kill": _node_kill,
}
