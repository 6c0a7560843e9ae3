"""A drill's rounds. Each waits for the workers, injects a fault, and waits for a successor."""

import asyncio
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf

from sacctl.base.errors import BrokerError, CannotTell
from sacctl.broker.gateway import reaching
from sacctl.broker.markers import has_marker
from sacctl.drill.bad_events import BadEvents, Cast, Purge
from sacctl.drill.conduct import TheirDeclaration
from sacctl.drill.crew import Crew
from sacctl.drill.faults import INJECTORS, Peek, Strike
from sacctl.drill.feeder import Feeder
from sacctl.drill.member import Member, SeenAttempt, Testbed
from sacctl.drill.plan import ISOLATING_FAULTS, PlannedFault
from sacctl.drill.queues import LimitLifter
from sacctl.drill.report import Progress, Purged, Round
from sacctl.drill.sandbox.run import order_nodes
from sacctl.drill.service import LOSS_WARNING
from sacctl.host.clock import monotonic
from sacctl.host.loop import start
from sacctl.host.processes import describe_exit
from sacctl.rabbit.markers import Marker
from sacctl.status.logic.evidence import Evidence
from sacctl.status.survey import POLL
from sacctl.worker.logic.hold.fairness import BEHIND

STEP_TIMEOUT = 60.0
NODE_LOSS_TIMEOUT = 120.0
"""With RabbitMQ's defaults, the other nodes declare a silent one down after 75 s at most."""
OVERLAP_WINDOW = 0.3
"""How long a long message goes on after its successor has begun, unless it is stopped."""
LOAD_WITHOUT_FAULTS = 1000
PASSING_WINDOW = 0.5
"""How long nothing may be handled on a queue, after a worker warns that held messages are gone."""


class _Stalled(CannotTell):
    pass


class DeclaresItsQueue(Exception):
    """The drill has to begin again, on a queue that is made as the consumer wants it."""

    def __init__(self, declared: TheirDeclaration) -> None:
        self.declared = declared


class Rounds:
    def __init__(
        self, testbed: Testbed, evidence: Evidence, on_progress: Callable[[Progress], None]
    ) -> None:
        self.crew = Crew(testbed)
        self.feeder = Feeder(testbed, self.crew)
        self.limit = LimitLifter(testbed, self.crew, evidence)
        self.played: list[Round] = []
        self.admitted = self.refused = 0
        self.purged: Purged | None = None
        self._testbed, self._setup, self._on_progress = testbed, testbed.setup, on_progress
        self._progress = Progress()
        self._was_passed = False
        """Whether a message was handled while an earlier one still failed."""
        self._bad = BadEvents(testbed, self.crew) if testbed.setup.hold else None

    async def play(self, steps: list[PlannedFault]) -> None:
        self._progress.rounds = len(steps)
        await self._line_up(first=True)
        self.crew.set_latency(self._setup.latency)
        if steps:
            await self._play_under_load(steps)
        else:
            await self.feeder.publish(self._setup.messages or LOAD_WITHOUT_FAULTS)
        self.crew.set_latency(0)
        await self._drain()
        if self._bad:
            await self._until_nothing_is_held()

    async def _play_under_load(self, steps: list[PlannedFault]) -> None:
        feeding = start(self.feeder.keep_ahead())
        try:
            for number, step in enumerate(steps, 1):
                self._progress.round = number
                due = self._setup.messages * number // len(steps)
                await self._until_handled("working", due)
                await self._play(step)
                await self._work_off_returns()
                if self.crew.skipped or self._was_passed:
                    self.crew.start_missing()
                    return  # No further round could change the verdict.
                await self._line_up(first=False)
            if self._bad:
                await self._purge_held(self._bad)
        finally:
            async with self.feeder.lock:
                feeding.cancel()

    async def _play(self, step: PlannedFault) -> None:
        crew, setup = self.crew, self._setup
        cast = await self._have_keys_held(self._bad) if self._bad else Cast()
        victim, leader_hit = await self._choose_victim(step)
        # A handover would undo the choice of a victim on, or off, the leader's node.
        failing = await self._start_failing(step.hit_leader is None) if setup.fail_for else None
        if bad := self._bad:
            bad.fix(cast.resuming)
            await self._until("working", lambda: crew.skipped or bad.have_recovered(cast.resuming))
        seen, repeats = len(crew.changes), crew.repeats
        if failing:
            victim, queues = crew.named(crew.latest[failing.queue].consumer), {failing.queue}
            leader_hit = None if step.hit_leader is None else await self._is_with_leader(victim)
        else:
            queues = {attempt.queue for attempt in crew.at_work(victim)}
        victim.expect_fault(step, self._progress.round)
        if step.long:
            on_long = await self._await_long_messages(victim, queues)
            # A failing message stops the feeder, so another partition may have no next message.
            queues = queues if failing else on_long or queues
        # No key is moved to `QUEUE.held` while a long message blocks the prefetch window.
        during_move = bad and not step.long and await victim.wait_for_move(step.at_commit, 1)
        this = Round(step.fault, victim.name, time.time(), step.long, leader_hit)
        if bad:
            keys = bad.count_on(queues)
            this.keys_held, this.keys_resuming = keys["failing"], keys["resuming"]
            this.keys_throttled = keys["throttled"] if setup.throttles_a_key else None
            this.keys_slow = keys["slow"] if setup.slows_a_key else None
            this.during_move = bool(during_move)
        self.played.append(this)

        def moves() -> dict[str, tuple[float, str]]:
            # If a peek returns the active role to the victim, that is not a failover.
            may_return = step.peeks_lead is None or step.fault in ("handover", "disconnect")
            return {
                new.queue: (new.started - old.finished, new.consumer)
                for old, new in reversed(crew.changes[seen:])
                if old.consumer == victim.name and (may_return or new.consumer != victim.name)
            }

        stage = f"{step.fault} {victim.name}" + ", with a peek" * (step.peeks_lead is not None)
        self._show(stage)
        patience = victim.TAKEOVER_PATIENCE + 3 * setup.heartbeat
        # Delay only the victim, so that its successor learns of the fault long before it does.
        crew.set_latency(0)
        victim.set_latency(setup.latency)
        peek = await self._start_peek(step, queues)
        this.peeked = False if peek else None
        async with INJECTORS[step.fault](Strike(self._testbed, crew, self.feeder, victim, this)):
            if step.fault in ISOLATING_FAULTS:
                # Nothing is published meanwhile, so some partitions may have no next message.
                await self._until(stage, moves, patience + NODE_LOSS_TIMEOUT)
            else:
                await self._until(stage, lambda: queues <= moves().keys(), patience)
            await asyncio.sleep(OVERLAP_WINDOW * step.long)
            victim.finish_long_message()
        this.hit = True
        this.gap = round(max(gap for gap, _ in moves().values()), 4)
        this.took_over = ", ".join(sorted({name for _, name in moves().values()}))
        crew.set_latency(setup.latency)
        if peek:
            this.peek_refusal = await peek.refusal()
            this.peeked = this.peek_refusal is None
        if bad:
            troubled = {"failing": cast.held, "throttled": cast.throttled, "slow": cast.slow}
            await self._until_held(bad, time.time(), "recovering", **troubled)
            bad.fix(cast.held + cast.late + cast.throttled + cast.slow)
        if failing:
            await self._stop_failing(failing)
        await self._until_handled("recovering", crew.handled + 1)
        this.repeats = crew.repeats - repeats

    async def _have_keys_held(self, bad: BadEvents) -> Cast:
        crew = self.crew
        await self._until("working", lambda: len(crew.latest_of_key) >= self.feeder.keys)
        with suppress(_Stalled):  # Slow handlers may need longer. The drain checks on them.
            await self._until("recovering", lambda: crew.skipped or bad.has_keys_to_spare())
        cast, since = bad.cast(), time.time()
        bad.slow_down(cast.slow)
        await self._until_held(bad, since, "holding keys", slow=cast.slow)
        bad.spoil(failing := cast.held + cast.resuming)
        bad.throttle(cast.throttled)
        await asyncio.sleep(BEHIND / 2)
        bad.spoil(cast.late)
        await self._until_held(
            bad, since, "holding keys", failing=failing, throttled=cast.throttled
        )
        return cast

    async def _until_held(
        self, bad: BadEvents, since: float, stage: str, **by_trouble: list[str]
    ) -> None:
        setup, patience = self._setup, STEP_TIMEOUT
        if by_trouble.get("slow"):  # A slow key fills the prefetch only as other keys are handled.
            patience += round(setup.window * self.feeder.keys * (setup.work + 0.002))
        awaited = [(key, trouble) for trouble, keys in by_trouble.items() for key in keys]

        def have_all_been_held() -> bool:
            awaited[:] = [each for each in awaited if not bad.is_held(*each, since)]
            return not awaited

        try:
            await self._until(stage, lambda: self.crew.skipped or have_all_been_held(), patience)
        except _Stalled:
            key, trouble = awaited[0]
            cause = f"the {trouble} key '{key}' was not seen held within {patience:g} s ({stage})"
            raise CannotTell(cause) from None

    async def _purge_held(self, bad: BadEvents) -> None:
        """Purge held messages, and check that no worker skips them. Then restore them."""
        crew, keys, stage = self.crew, bad.cast().held[:1], "a purge of held messages"
        bad.spoil(keys)
        await self._until_held(bad, time.time(), "holding keys", failing=keys)
        if crew.skipped:
            return
        self._show(stage)
        await self._end_all()
        bad.fix(keys)
        purge = Purge(self._testbed, queue := crew.latest_of_key[keys[0]].queue)
        self.purged = Purged(await purge.take())
        told = crew.times_told(LOSS_WARNING)
        crew.start_missing()
        try:
            await self._until(stage, lambda: crew.skipped or crew.times_told(LOSS_WARNING) > told)
        except _Stalled:
            raise CannotTell("no worker told of the purged messages, or passed them") from None
        await asyncio.sleep(window := PASSING_WINDOW + 4 * self._setup.latency)
        # A worker that wrongly goes on may handle other keys first, so wait for it to go idle.
        await self._until(
            stage, lambda: crew.skipped or time.time() > crew.latest[queue].finished + window
        )
        await self._end_all()
        self.purged.passed = bool(crew.skipped)
        if not self.purged.passed:
            await purge.undo()
        await self._line_up(first=False)

    async def _end_all(self) -> None:
        """Use SIGTERM, as a killed worker's last write could arrive after the purge."""
        await asyncio.gather(*(member.end(signal.SIGTERM) for member in self.crew.members))
        self.crew.sweep()

    async def _until_nothing_is_held(self) -> None:
        """Wait until the workers remove the held marker, as no count shows unacked messages."""
        broker, deadline = self._testbed.broker, monotonic() + STEP_TIMEOUT
        async with reaching(broker, "sacctl drill") as gateway:
            for queue in self._testbed.target.queues:
                while await has_marker(gateway, Marker.HELD, queue) is not False:
                    if monotonic() > deadline:
                        raise CannotTell(f"keys of '{queue}' were still held after the drain")
                    await asyncio.sleep(POLL)
        await self._until_quiet()

    async def _start_failing(self, with_handover: bool) -> SeenAttempt:
        """Make the next message fail, and return its first attempt. A handover requeues it."""
        crew = self.crew
        crew.failed = None
        self._testbed.fail_file.touch()
        await self._until("working", lambda: crew.failed)
        first = crew.failed
        assert first is not None
        if with_handover:
            await crew.named(first.consumer).step_aside()
            await self._until("working", lambda: crew.latest[first.queue].turn != first.turn)
        return first

    async def _stop_failing(self, failing: SeenAttempt) -> None:
        """Let the message go on failing for `--fail-for`, and then succeed."""
        crew, seconds = self.crew, self._setup.fail_for or 0
        crew.start_missing()
        until = monotonic() + seconds
        stage = "a message keeps failing"
        await self._until(stage, lambda: crew.skipped or monotonic() > until, inf)
        self._was_passed, fail_file = bool(crew.skipped), self._testbed.fail_file
        for mark in fail_file.parent.glob(f"{fail_file.name}.*"):
            mark.unlink()
        await self._until("recovering", lambda: crew.has_handled(failing))

    async def _start_peek(self, step: PlannedFault, queues: set[str]) -> Peek | None:
        if step.peeks_lead is None:
            return None
        queue = min(queues or self._testbed.target.queues)
        peek = Peek(self._testbed, queue)
        await peek.get_ahead_by(step.peeks_lead)
        return peek

    async def _work_off_returns(self) -> None:
        """Wait for requeued messages, so that none nears the delivery limit over two rounds."""
        crew, setup, keys = self.crew, self._setup, self.feeder.keys
        # The user's consumer may have prefetched all that there is.
        delivered = self.feeder.confirmed if setup.worker else crew.handled + setup.window
        while self.limit.returns and not crew.skipped and crew.handled_in_a_row(keys) < delivered:
            await self._until_handled("recovering", crew.handled + 1)
        crew.recent_returns = 0

    async def _choose_victim(self, step: PlannedFault) -> tuple[Member, bool | None]:
        """Pick a busy worker. For a node fault, prefer one on or off the leader's node."""
        crew, tries = self.crew, self._setup.workers
        while True:
            await asyncio.sleep(step.delay)
            await self._until(
                "working", lambda: self.feeder.confirmed > crew.handled and crew.busy()
            )
            busy = crew.busy()
            if not busy:
                continue
            victim = busy[int(step.pick * len(busy))]
            if step.hit_leader is None:
                return victim, None
            leader_hit, tries = await self._is_with_leader(victim), tries - 1
            if leader_hit == step.hit_leader or not tries or not await victim.step_aside():
                return victim, leader_hit

    async def _is_with_leader(self, member: Member) -> bool | None:
        # Pick the queue before any wait, as the member may lose its partitions meanwhile.
        queue = next(q for q, last in self.crew.latest.items() if last.consumer == member.name)
        testbed, names = self._testbed, (await order_nodes("describe")).nodes
        leader = await testbed.survey.management.leader(testbed.broker.vhost, queue)
        return names.index(leader) + 1 == member.node if leader in names else None

    async def _await_long_messages(self, victim: Member, queues: set[str]) -> set[str]:
        """Return the queues where the victim is on a long message. Others ran dry, or moved."""

        def on_long() -> set[str]:
            attempts = self.crew.at_work(victim)
            return {a.queue for a in attempts if not a.done and a.finished - a.started > 0.05}

        with suppress(_Stalled):
            await self._until("working", lambda: queues <= on_long(), 1 + 4 * self._setup.latency)
        return on_long()

    async def _line_up(self, first: bool) -> None:
        """Restart the workers that have ended, and wait until enough are subscribed."""
        crew, setup, deadline = self.crew, self._setup, monotonic() + STEP_TIMEOUT
        # The API is slow to list a user's consumer, so after a fault one standby is enough.
        wanted = 2 if setup.worker and not first else setup.workers
        tries = 0
        crew.start_missing()
        self._testbed.survey.start_over()
        while monotonic() < deadline:
            self._show("lining up")
            self._heed_declaration()
            gone = [member for member in crew.members if not member.running]
            if not first:
                crew.start_missing()
            elif setup.mode == "exclusive":
                self.refused = sum("exclusive use" in member.last_words() for member in gone)
            elif gone and gone[0].child and gone[0].child.status is not None:
                how = describe_exit(gone[0].child.status)
                raise CannotTell(f"{gone[0].name} ended at once ({how}): {gone[0].last_words()}")
            try:
                tries += 1
                in_line = await crew.kind.count_in_line(self._testbed, tries)
            except BrokerError as failure:
                in_line, obstacle = 0, failure.cause
            else:
                obstacle = f"{in_line} of {wanted} are seen"
            if in_line + self.refused >= wanted:
                self._heed_declaration()  # It may have come while we were counting.
                self.admitted = setup.workers - self.refused
                return
            await asyncio.sleep(POLL)
        raise CannotTell(f"the workers were not all in line after {STEP_TIMEOUT:g} s: {obstacle}")

    async def _drain(self) -> None:
        # After a stall, the rest is lost or still queued. A later count of the queue says which.
        with suppress(_Stalled):
            await self._until_handled("draining", self.feeder.confirmed, 10)
        await self._until_quiet()

    async def _until_quiet(self) -> None:
        """Wait until nothing more is handled, as an overtaken message may be the last to come."""
        crew = self.crew
        while True:
            before = crew.handled + crew.repeats
            await asyncio.sleep(0.5)
            if crew.handled + crew.repeats == before:
                return

    async def _until_handled(self, stage: str, count: int, patience: float = STEP_TIMEOUT) -> None:
        """Wait until `count` messages are handled. The patience restarts with each message."""
        while (handled := self.crew.handled) < count:
            await self._until(stage, lambda: self.crew.handled > handled, patience)

    async def _until(
        self, stage: str, reached: Callable[[], object], patience: float = STEP_TIMEOUT
    ) -> None:
        began = monotonic()
        while not reached():
            self._show(stage)
            self._heed_declaration()
            if self.feeder.failure:
                raise CannotTell(f"publishing failed: {self.feeder.failure.cause}")
            if self.limit.failure:
                raise self.limit.failure
            if not self.crew.latest and monotonic() > began + 15:
                raise _Stalled("no worker printed a message's body; does it flush each line?")
            if monotonic() > began + patience:
                raise _Stalled(f"no worker went on within {patience:g} s ({stage})")
            await asyncio.sleep(0.01)

    def _heed_declaration(self) -> None:
        if self._testbed.declared is None and (declared := self.crew.declares):
            raise DeclaresItsQueue(declared)

    def _show(self, stage: str) -> None:
        self._progress.stage = stage
        self._progress.handled = self.crew.handled
        self._on_progress(self._progress)
