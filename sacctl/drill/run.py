"""A drill from start to verdict: load, faults, healing, draining and judging."""

import asyncio
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from time import monotonic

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
from sacctl.drill.faults import INJECTORS, Scene
from sacctl.drill.feeder import Feeder
from sacctl.drill.member import Guest
from sacctl.drill.plan import Setup, Step, plan
from sacctl.drill.report import Outcome, Progress, Report, Round
from sacctl.host.loop import start
from sacctl.host.processes import Processes, describe_exit
from sacctl.host.programs import find_program
from sacctl.ops.declare import Declaration, declare, declare_durable
from sacctl.ops.sandbox import order_nodes
from sacctl.ops.survey import POLL, surveying
from sacctl.ops.verify import read_history

EXPIRES_MS = 120_000
STEP_TIMEOUT = 60.0
GUEST_SILENCE_TIMEOUT = 200.0
"""A library that ignores the URL's heartbeat is replaced after up to three minutes."""
LOAD_WITHOUT_FAULTS = 1000


async def drill(broker: Broker, setup: Setup, on_progress: Callable[[Progress], None]) -> Outcome:
    if setup.worker:
        find_program(setup.worker[0])
    steps = plan(setup, await _sandbox_nodes(broker), can_relay=broker.nodes[0].login is not None)
    run = new_run()
    target = target_of(DRILL_PREFIX + run, setup.partitions)
    folder = Path(tempfile.mkdtemp(prefix="sacctl-drill-"))
    processes, crew = Processes(str(folder)), Crew(broker, setup, target.name, run)
    feeder = Feeder(broker, target, run, crew, setup.prefetch)
    keep_logs = False
    try:
        await _declare(broker, setup, target.name)
        await crew.assemble(processes, folder)
        async with surveying(broker, target.name) as survey:
            runner = _Runner(Scene(setup, target.name, crew, feeder, survey), steps, on_progress)
            outcome = await runner.run()
        keep_logs = outcome.report.verdict != "ok"
        outcome.report.logs = str(folder) if keep_logs else None
        return outcome
    finally:
        await processes.close()
        for member in crew.members:
            member.close()
        if not keep_logs:
            shutil.rmtree(folder, ignore_errors=True)
        await feeder.close()
        with suppress(SacctlError):  # Then they expire by themselves.
            async with connected(broker, "sacctl drill") as link, link.borrowed() as channel:
                for queue in target.queues:
                    await channel.delete_queue(queue)


async def _sandbox_nodes(broker: Broker) -> int:
    """How many nodes we may stop: none, unless this broker is the sandbox that we run in."""
    async with connected(broker, "sacctl drill") as link:
        try:
            sandbox = await order_nodes("describe")
        except BadUsage:
            return 0
        is_ours = sandbox.cluster == link.cluster and sandbox.size == len(broker.nodes)
        return sandbox.size if is_ours else 0


async def _declare(broker: Broker, setup: Setup, name: str) -> None:
    expiry = {"x-expires": EXPIRES_MS}
    if setup.mode == "sac":
        await declare(broker, Declaration(name, setup.type, expiry, [], setup.partitions, True))
    else:
        async with connected(broker, "sacctl drill") as link:
            await declare_durable(link, name, setup.type, expiry)


class _Runner:
    def __init__(self, scene: Scene, steps: list[Step], on_progress: Callable[[Progress], None]):
        self._scene, self._steps, self._on_progress = scene, steps, on_progress
        self._setup, self._crew, self._feeder = scene.setup, scene.crew, scene.feeder
        self._progress = Progress(rounds=len(steps))
        self._rounds: list[Round] = []
        self._admitted = self._refused = 0

    async def run(self) -> Outcome:
        await self._scene.survey.look(thorough=False)
        watching, doubt = start(self._crew.watch()), None
        try:
            await self._line_up(first=True)
            await self._apply_load()
            await self._drain()
        except (CannotTell, BrokerError) as failure:
            doubt = failure.cause
        finally:
            watching.cancel()
            await self._crew.dismiss()
        return self._judge(doubt or await self._still_queued())

    async def _apply_load(self) -> None:
        if not self._steps:
            await self._feeder.publish(self._setup.messages or LOAD_WITHOUT_FAULTS)
            return
        feeding = start(self._feeder.keep_ahead())
        try:
            for number, step in enumerate(self._steps, 1):
                self._progress.round = number
                await self._play(step, self._setup.messages * number // len(self._steps))
                await self._line_up(first=False)
        finally:
            async with self._feeder.turn:
                feeding.cancel()

    async def _play(self, step: Step, due: int) -> None:
        crew, setup = self._crew, self._setup
        await self._until("working", lambda: crew.handled >= due)
        await asyncio.sleep(step.delay)
        await self._until("working", lambda: crew.busy() and self._feeder.confirmed > crew.handled)
        busy = crew.busy()
        victim = busy[int(step.pick * len(busy))]
        held = {r.queue for r in crew.latest.values() if r.consumer == victim.name}
        seen, repeats = len(crew.changes), crew.repeats
        this = Round(step.fault, victim.name, time.time())
        self._rounds.append(this)
        if isinstance(victim, Guest):
            victim.was_hit = True

        def moves() -> dict[str, tuple[float, str]]:
            return {
                new.queue: (new.started - old.finished, new.consumer)
                for old, new in reversed(crew.changes[seen:])
                if old.consumer == victim.name
            }

        stage = f"{step.fault} {victim.name}"
        self._show(stage)
        async with INJECTORS[step.fault](self._scene, victim):
            patience = GUEST_SILENCE_TIMEOUT if setup.worker else STEP_TIMEOUT + 3 * setup.heartbeat
            await self._until(stage, lambda: held <= moves().keys(), patience)
        this.hit = True
        this.gap = round(max(gap for gap, _ in moves().values()), 4)
        this.took_over = ", ".join(sorted({name for _, name in moves().values()}))
        reached = crew.handled
        await self._until("recovering", lambda: crew.handled > reached)
        this.repeats = crew.repeats - repeats

    async def _line_up(self, first: bool) -> None:
        """Restart what has gone, and wait until the workers are in line."""
        crew, setup, deadline = self._crew, self._setup, monotonic() + STEP_TIMEOUT
        # The API is slow to list a guest, and one standby is all that the next round needs.
        wanted = 2 if setup.worker and not first else setup.workers
        crew.start_missing()
        self._scene.survey.start_over()
        while monotonic() < deadline:
            self._show("lining up")
            gone = [member for member in crew.members if not member.running]
            if not first:
                crew.start_missing()
            elif setup.mode == "exclusive":
                self._refused = sum("exclusive use" in member.last_words() for member in gone)
            elif gone and gone[0].child and gone[0].child.status is not None:
                how = describe_exit(gone[0].child.status)
                raise CannotTell(f"{gone[0].name} ended at once ({how}): {gone[0].last_words()}")
            try:
                in_line = await self._in_line()
            except BrokerError as failure:
                in_line, obstacle = 0, failure.cause
            else:
                obstacle = f"{in_line} of {wanted} are seen"
            if in_line + self._refused >= wanted:
                self._admitted = setup.workers - self._refused
                return
            await asyncio.sleep(POLL)
            self._scene.survey.try_again()
        raise CannotTell(f"the workers were not all in line after {STEP_TIMEOUT:g} s: {obstacle}")

    async def _in_line(self) -> int:
        counts = []
        for seen in await self._scene.survey.look(thorough=False):
            if seen.sighting.answers:
                counts.append(sum(bool(a.seat(seen.status.name)) for a in seen.sighting.answers))
            else:
                live = seen.sighting.live
                counts.append(
                    max(len(seen.sighting.statistics.rows or []), live.consumers if live else 0)
                )
        return min(counts)

    async def _drain(self) -> None:
        crew, feeder = self._crew, self._feeder
        # What has not come by now is lost or still queued, and the broker will say which.
        with suppress(_Stalled):
            await self._until("draining", lambda: crew.handled >= feeder.confirmed, 10)
        # A message that was overtaken may be the last to come.
        while True:
            before = crew.handled + crew.repeats
            await asyncio.sleep(0.5)
            if crew.handled + crew.repeats == before:
                return

    async def _still_queued(self) -> str | None:
        await asyncio.sleep(0.2)
        self._scene.survey.start_over()
        try:
            live = [seen.sighting.live for seen in await self._scene.survey.look(thorough=False)]
        except BrokerError as failure:
            return failure.cause
        if not all(live):
            return "the queue could not be counted after the drain"
        left = sum(counts.ready for counts in live if counts)
        return f"{left:,} messages were still queued after the drain" if left else None

    async def _until(
        self, stage: str, reached: Callable[[], object], patience: float = STEP_TIMEOUT
    ) -> None:
        """While working or draining, patience runs from the last message that was handled."""
        deadline, handled = monotonic() + patience, self._crew.handled
        while not reached():
            self._show(stage)
            if self._feeder.failure:
                raise CannotTell(f"publishing failed: {self._feeder.failure.cause}")
            if stage in ("working", "draining") and self._crew.handled != handled:
                deadline, handled = monotonic() + patience, self._crew.handled
            if not handled and monotonic() > deadline - patience + 15:
                raise _Stalled("no worker printed a message's body; does it flush each line?")
            if monotonic() > deadline:
                raise _Stalled(f"no worker went on within {patience:g} s ({stage})")
            await asyncio.sleep(0.01)

    def _show(self, stage: str) -> None:
        handled, published = self._crew.handled, self._feeder.confirmed
        self._on_progress(
            replace(self._progress, stage=stage, handled=handled, published=published)
        )

    def _judge(self, doubt: str | None) -> Outcome:
        setup, published = self._setup, self._feeder.confirmed
        history = read_history([str(member.log) for member in self._crew.members], None, None)
        if doubt is None and history.sequences:
            _expect(history, published, self._feeder.keys or 1)
        judgement = judge(history)
        lanes = history.lanes
        span = lanes and max(max(x.finished) for x in lanes) - min(min(x.started) for x in lanes)
        report = Report(
            **msgspec.structs.asdict(judgement),
            mode=setup.mode,
            type=setup.type,
            seed=setup.seed,
            published=published,
            rate=round(judgement.messages / span, 1) if span else None,
            rounds=self._rounds,
            admitted=self._admitted,
            refused=self._refused,
        )
        slowest = max(self._rounds, key=lambda each: each.gap or 0, default=None)
        too_slow = slowest and setup.max_gap is not None and (slowest.gap or 0) > setup.max_gap
        if slowest and too_slow and report.verdict != "broken":
            gap = format_duration(slowest.gap or 0)
            report.verdict = "broken"
            report.first_violation = Violation("slow", f"{slowest.fault} left a gap of {gap}")
        elif doubt and report.verdict != "broken":
            report.verdict, report.reason = "unknown", doubt
        return Outcome(report, history)


class _Stalled(CannotTell):
    pass


def _expect(history: History, published: int, keys: int) -> None:
    """The messages could not say how many there would be, so tell the checker now."""
    for (group, run, key), index in history.sequences.items():
        lane = int(key.rpartition("-")[2]) - 1 if key else 0
        history.totals[index] = published // keys + (lane < published % keys)
        history.run_counts[group, run] = published
