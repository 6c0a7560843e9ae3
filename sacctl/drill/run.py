"""A drill from start to verdict: its queue and folder, its rounds, and the judgement."""

import asyncio
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from sacctl.broker.link import connected
from sacctl.core.checker import Violation, judge
from sacctl.core.durations import format_duration
from sacctl.core.endpoints import Broker
from sacctl.core.errors import BadUsage, BrokerError, CannotTell, SacctlError
from sacctl.core.history import History
from sacctl.core.messages import new_run
from sacctl.core.queues import DRILL_PREFIX, target_of
from sacctl.drill.crew import Crew
from sacctl.drill.feeder import Feeder
from sacctl.drill.member import Testbed
from sacctl.drill.plan import Setup, Step, plan
from sacctl.drill.report import DrillReport, Outcome, Progress
from sacctl.drill.rounds import Rounds
from sacctl.host.loop import start
from sacctl.host.processes import Processes
from sacctl.host.programs import find_program
from sacctl.ops.declare import Declaration, declare, declare_durable
from sacctl.ops.survey.survey import Survey, surveying
from sacctl.ops.verify import read_history
from sacctl.sandbox.run import order_nodes

EXPIRES_MS = 120_000


async def drill(broker: Broker, setup: Setup, on_progress: Callable[[Progress], None]) -> Outcome:
    if setup.worker:
        find_program(setup.worker[0])
    steps = plan(setup, await _sandbox_nodes(broker), can_relay=broker.nodes[0].login is not None)
    run = new_run()
    target = target_of(DRILL_PREFIX + run, setup.partitions)
    folder = Path(tempfile.mkdtemp(prefix="sacctl-drill-"))
    processes, keep_logs = Processes(str(folder)), False
    try:
        await _declare(broker, setup, target.name)
        async with surveying(broker, target.name) as survey:
            testbed = Testbed(broker, setup, target, run, folder, processes, survey)
            outcome = await _play_and_judge(testbed, steps, on_progress)
        keep_logs = outcome.report.verdict != "ok"
        outcome.report.logs = str(folder) if keep_logs else None
        return outcome
    finally:
        await processes.close()
        if not keep_logs:
            shutil.rmtree(folder, ignore_errors=True)
        with suppress(SacctlError):  # Then they expire by themselves.
            async with connected(broker, "sacctl drill") as link, link.borrowed() as channel:
                for queue in target.queues:
                    await channel.delete_queue(queue)


async def _sandbox_nodes(broker: Broker) -> int:
    """How many nodes we may stop: none, unless this broker is the sandbox that we run in."""
    try:
        ports = (await order_nodes("describe")).ports
    except BadUsage:
        return 0
    is_here = all(node.host in ("127.0.0.1", "localhost") for node in broker.nodes)
    return len(ports) if is_here and ports == [node.port for node in broker.nodes] else 0


async def _declare(broker: Broker, setup: Setup, name: str) -> None:
    expiry = {"x-expires": EXPIRES_MS}
    if setup.mode == "sac":
        await declare(broker, Declaration(name, setup.type, expiry, [], setup.partitions, True))
    else:
        async with connected(broker, "sacctl drill") as link:
            await declare_durable(link, name, setup.type, expiry)


async def _play_and_judge(
    testbed: Testbed, steps: list[Step], on_progress: Callable[[Progress], None]
) -> Outcome:
    await testbed.survey.look(thorough=False)
    crew = Crew(testbed)
    feeder = Feeder(testbed, crew)
    rounds = Rounds(testbed, crew, feeder, on_progress)
    watching, doubt = start(crew.watch()), None
    try:
        for member in crew.members:
            await member.open_relays()
        await rounds.play(steps)
    except (CannotTell, BrokerError) as failure:
        doubt = failure.cause
    finally:
        watching.cancel()
        await crew.dismiss()
        await feeder.close()
    return _judge(testbed, rounds, feeder, doubt or await _still_queued(testbed.survey))


async def _still_queued(survey: Survey) -> str | None:
    await asyncio.sleep(0.2)
    survey.start_over()
    try:
        live = [seen.evidence.counts for seen in await survey.look(thorough=False)]
    except BrokerError as failure:
        return failure.cause
    if not all(live):
        return "the queue could not be counted after the drain"
    left = sum(counts.ready for counts in live if counts)
    return f"{left:,} messages were still queued after the drain" if left else None


def _judge(testbed: Testbed, rounds: Rounds, feeder: Feeder, doubt: str | None) -> Outcome:
    setup, published = testbed.setup, feeder.confirmed
    history = read_history(sorted(map(str, testbed.folder.glob("*.jsonl"))), None, None)
    if doubt is None and history.sequences:
        _expect(history, published, feeder.keys or 1)
    judgement = judge(history)
    lanes = history.lanes
    span = lanes and max(max(x.finished) for x in lanes) - min(min(x.started) for x in lanes)
    report = DrillReport(
        **msgspec.structs.asdict(judgement),
        mode=setup.mode,
        type=setup.type,
        seed=setup.seed,
        published=published,
        rate=round(judgement.messages / span, 1) if span else None,
        rounds=rounds.played,
        admitted=rounds.admitted,
        refused=rounds.refused,
    )
    slowest = max(rounds.played, key=lambda each: each.gap or 0, default=None)
    too_slow = slowest and setup.max_gap is not None and (slowest.gap or 0) > setup.max_gap
    if slowest and too_slow and report.verdict != "broken":
        gap = format_duration(slowest.gap or 0)
        report.verdict = "broken"
        report.first_violation = Violation("slow", f"{slowest.fault} left a gap of {gap}")
    elif doubt and report.verdict != "broken":
        report.verdict, report.reason = "unknown", doubt
    return Outcome(report, history)


def _expect(history: History, published: int, keys: int) -> None:
    """The messages could not say how many there would be, so tell the checker now."""
    for (group, run, key), index in history.sequences.items():
        lane = int(key.rpartition("-")[2]) - 1 if key else 0
        history.totals[index] = published // keys + (lane < published % keys)
        history.run_counts[group, run] = published
