"""A drill from start to verdict: its queue and folder, its rounds, and the judgement."""

import asyncio
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from sacctl.base.durations import format_duration
from sacctl.base.errors import BadUsage, BrokerError, CannotTell, Conflict, Missing, SacctlError
from sacctl.base.text import counted
from sacctl.broker.gateway import Gateway, reaching
from sacctl.drill.causes import causes_of
from sacctl.drill.conduct import TheirDeclaration
from sacctl.drill.member import Testbed
from sacctl.drill.plan import ISOLATING_FAULTS, NODE_FAULTS, PAUSE, PlannedFault, Setup, plan
from sacctl.drill.queues import declare_for_drill, setup_for
from sacctl.drill.report import DrillReport, DrillResult, Progress
from sacctl.drill.rounds import DeclaresItsQueue, Rounds
from sacctl.drill.sandbox.run import order_nodes
from sacctl.host.loop import start
from sacctl.host.processes import Processes
from sacctl.host.programs import find_program
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.markers import Marker
from sacctl.rabbit.messages import new_run
from sacctl.rabbit.protocol import REPLY_PREFIX, WORKER_PREFIX
from sacctl.rabbit.queues import DRILL_PREFIX, held_name, target_of
from sacctl.status.survey import surveying
from sacctl.verify.checker import Violation, judge
from sacctl.verify.history import History
from sacctl.verify.worker_logs import read_history


async def drill(
    broker: Broker, setup: Setup, on_progress: Callable[[Progress], None]
) -> DrillResult:
    if setup.worker:
        find_program(setup.worker_command[0])
    try:
        return await _drill(broker, setup, None, on_progress)
    except DeclaresItsQueue as heard:
        declared = heard.declared
    return await _drill(broker, setup_for(declared, setup), declared, on_progress)


async def _drill(
    broker: Broker,
    setup: Setup,
    declared: TheirDeclaration | None,
    on_progress: Callable[[Progress], None],
) -> DrillResult:
    steps = plan(setup, await _sandbox_nodes(broker), can_relay=broker.nodes[0].login is not None)
    run = new_run()
    target = target_of(DRILL_PREFIX + run, setup.partitions)
    folder = Path(tempfile.mkdtemp(prefix="sacctl-drill-"))
    processes, keep_logs = Processes(str(folder)), False
    try:
        await declare_for_drill(broker, setup, target.name, declared)
        async with surveying(broker, target.name) as survey:
            testbed = Testbed(broker, setup, target, run, folder, processes, survey, declared)
            outcome = await _play_and_judge(testbed, steps, on_progress)
        keep_logs = outcome.report.verdict != "ok"
        outcome.report.logs = str(folder) if keep_logs else None
        return outcome
    finally:
        await processes.close()
        if not keep_logs:
            shutil.rmtree(folder, ignore_errors=True)
        with suppress(SacctlError):  # Leftover queues expire, except with --app-defaults or --hold.
            async with reaching(broker, "sacctl drill") as gateway, gateway.channel() as channel:
                for queue in target.queues:
                    await channel.delete_queue(queue)
                    if any(step.fault == PAUSE for step in steps):
                        await channel.delete_exchange(Marker.PAUSED.name_for(queue))
                    if setup.hold:
                        await channel.delete_queue(held_name(queue))
                        await channel.delete_exchange(Marker.HELD.name_for(queue))
                if any(step.fault in NODE_FAULTS + ISOLATING_FAULTS for step in steps):
                    await _remove_unused_mailboxes(gateway)


async def _remove_unused_mailboxes(gateway: Gateway) -> None:
    """Delete the control queues that a stopped node left behind. This is only ever a sandbox."""
    for each in await (await gateway.api()).queues(gateway.vhost, False):
        if each.queue.name.startswith((WORKER_PREFIX, REPLY_PREFIX)):
            with suppress(Conflict, Missing):
                async with gateway.channel() as channel:
                    await channel.delete_queue(each.queue.name, if_unused=True)


async def _sandbox_nodes(broker: Broker) -> int:
    """How many nodes we may stop: none, unless this broker is the sandbox that we run in."""
    try:
        ports = (await order_nodes("describe")).ports
    except BadUsage:
        return 0
    is_here = all(node.host in ("127.0.0.1", "localhost") for node in broker.nodes)
    return len(ports) if is_here and ports == [node.port for node in broker.nodes] else 0


async def _play_and_judge(
    testbed: Testbed, steps: list[PlannedFault], on_progress: Callable[[Progress], None]
) -> DrillResult:
    seen, *_ = await testbed.survey.look(thorough=False)
    rounds = Rounds(testbed, seen.evidence, on_progress)
    crew, limit = rounds.crew, rounds.limit
    watching, doubt = [start(crew.watch()), start(limit.lift_when_workers_stop())], None
    try:
        for member in crew.members:
            await member.open_ports()
        await rounds.play(steps)
    except (CannotTell, BrokerError) as failure:
        doubt = failure.cause
    finally:
        for task in watching:
            task.cancel()
        await crew.dismiss()
        await rounds.feeder.close()
        await limit.remove_policy()
    queued = None
    if not doubt or limit.failure:
        try:
            queued = await _still_queued(testbed)
        except (CannotTell, BrokerError) as failure:
            doubt = doubt or failure.cause
    if limit.failure:
        doubt = limit.failure.cause
    elif queued:
        doubt = f"{queued:,} messages were still queued after the drain"
    outcome = _judge(testbed, rounds, doubt)
    if limit.failure and queued:  # A count of 0 may only mean that the queue was slow to answer.
        _account_for(outcome.report, queued)
    if testbed.setup.mode == "sac":
        outcome.report.causes = causes_of(outcome.report, testbed.sightings, limit.returns)
    return outcome


async def _still_queued(testbed: Testbed) -> int:
    await asyncio.sleep(0.2)
    testbed.survey.start_over()
    live = [seen.evidence.live for seen in await testbed.survey.look(thorough=False)]
    if not all(live):
        raise CannotTell("the queue could not be counted after the drain")
    queued = sum(counts.ready for counts in live if counts)
    if testbed.setup.hold:
        async with reaching(testbed.broker, "sacctl drill") as gateway:
            for queue in testbed.target.queues:
                queued += (await gateway.sure_counts(held_name(queue))).ready
    return queued


def _account_for(report: DrillReport, queued: int) -> None:
    """Where the workers have stopped for good, what is neither handled nor queued is lost."""
    missing = report.published - report.messages - queued
    if report.verdict == "broken":
        return
    if missing > 0:
        report.verdict, report.reason, report.lost = "broken", None, missing
        what = f"the queue lacks {counted(missing, 'message')} that nobody handled"
        report.first_violation = Violation("lost", what)
    else:
        report.reason = f"{report.reason}; the other {queued:,} messages were still queued"


def _judge(testbed: Testbed, rounds: Rounds, doubt: str | None) -> DrillResult:
    setup, crew, published = testbed.setup, rounds.crew, rounds.feeder.confirmed
    history = read_history(sorted(map(str, testbed.folder.glob("*.jsonl"))), None, ())
    if doubt is None and history.sequences:
        _expect(history, published, rounds.feeder.keys)
    judgement = judge(history)
    failed_attempts, judgement.unnumbered = judgement.unnumbered, 0
    peeked = [each.peeked for each in rounds.played if each.peeked is not None]
    tracks = history.tracks
    span = tracks and max(max(t.finished) for t in tracks) - min(min(t.started) for t in tracks)
    held, resumed = map(crew.times_told, ("held", "resumed")) if setup.hold else (None, None)
    if setup.hold and not (held and resumed):
        doubt = doubt or "no key was both held and resumed"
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
        peeks_started=len(peeked),
        peeks_run=sum(peeked),
        pauses_broken=sum(bool(each.worked_while_paused) for each in rounds.played),
        failed_attempts=failed_attempts,
        failed_batches=crew.failed_batches,
        partial_batches=len(crew.partial_batches),
        requests_left_open=crew.count_requests_left_open() if setup.post else None,
        keys_held=held,
        keys_resumed=resumed,
        purged=rounds.purged,
        most_returns=crew.most_returns,
        limit_lifted=rounds.limit.is_lifted,
        declared=testbed.declared,
    )
    failovers = (each for each in rounds.played if each.fault != PAUSE)
    slowest = max(failovers, key=lambda each: each.gap or 0, default=None)
    too_slow = slowest and setup.max_gap is not None and (slowest.gap or 0) > setup.max_gap
    if report.pauses_broken and report.verdict != "broken":
        report.verdict = "broken"
        report.first_violation = Violation("paused", "a worker handled a message during a pause")
    elif slowest and too_slow and report.verdict != "broken":
        gap = format_duration(slowest.gap or 0)
        report.verdict = "broken"
        report.first_violation = Violation("slow", f"{slowest.fault} left a gap of {gap}")
    elif doubt and report.verdict != "broken":
        report.verdict, report.reason = "unknown", doubt
    return DrillResult(report, history)


def _expect(history: History, published: int, keys: int) -> None:
    """Give the checker the totals, which were not known when the messages were published."""
    for (group, run, key), index in history.sequences.items():
        position = int(key.rpartition("-")[2]) - 1 if key else 0
        history.totals[index] = published // keys + (position < published % keys)
        history.run_counts[group, run] = published
