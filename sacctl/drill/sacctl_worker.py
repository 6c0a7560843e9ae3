"""A member that is `sacctl consume`. It is judged by the trace of its handlers or service."""

import json
import signal
import sys
from contextlib import suppress

import msgspec

from sacctl.base.durations import backoff
from sacctl.base.errors import CannotTell
from sacctl.broker.control_exchange import Asker
from sacctl.broker.gateway import reaching
from sacctl.drill import handler
from sacctl.drill.member import Member, SeenAttempt, Skipped, Testbed
from sacctl.drill.plan import PlannedFault
from sacctl.drill.service import DrillService, Turns
from sacctl.rabbit.messages import KEY
from sacctl.rabbit.protocol import Answer, Ask, StepAside
from sacctl.status.logic.observation import Observation
from sacctl.status.survey import PATIENCE

_ATTEMPTS = msgspec.json.Decoder(list[SeenAttempt])
_MOST_QUESTIONS = 6
_FIRST_KEYS_SLOWNESS = 4
"""With --parallel, one key takes this many times as long, so that the others overtake it."""
_HOLD_OPTIONS = "--hold", "--retry-max", "250ms"
"""With short pauses, a key resumes soon after the drill has fixed it."""


class SacctlWorker(Member):
    POLL = 0.02
    TAKEOVER_PATIENCE = 60.0
    MAY_CANCEL = False

    def __init__(self, testbed: Testbed, name: str, number: int) -> None:
        super().__init__(testbed, name, number)
        self._long_file = testbed.folder / f"{name}.hold"
        self._unfinished: dict[tuple[str, str | None, int, float, int], SeenAttempt] = {}
        setup = testbed.setup
        files = str(self._trace), str(self._long_file), str(testbed.fail_file)
        bad_folder = str(testbed.bad_folder) if setup.hold else None
        slowness = _FIRST_KEYS_SLOWNESS if setup.parallel else 1
        self._script = handler.Script(setup.seed, setup.work, slowness, *files, bad_folder)
        self._turns = Turns(testbed.folder / f"{name}.events")
        self._service = (
            DrillService(self._script, bool(setup.batch), self._turns) if setup.post else None
        )

    @classmethod
    def make_all(cls, testbed: Testbed) -> list[Member]:
        return [cls(testbed, f"worker-{n}", n) for n in range(1, testbed.setup.workers + 1)]

    @classmethod
    async def count_in_line(cls, testbed: Testbed, tries: int) -> int:
        async with reaching(testbed.broker, "sacctl drill") as gateway:
            answers = await _ask(testbed, await Asker.open(gateway.link), tries)
        return sum(len(answer.report.seats) == len(testbed.target.queues) for answer in answers)

    def start(self) -> None:
        testbed, setup = self._testbed, self._testbed.setup
        command = [
            *(sys.executable, "-P", "-m", "sacctl", "consume", testbed.target.name),
            *("--name", self.name, "--retry-connect"),
            *("--prefetch", str(setup.window), "--heartbeat", str(setup.heartbeat)),
            *(("--parallel", str(setup.parallel)) if setup.parallel else ()),
            *(("--key", KEY) if setup.parallel or setup.hold else ()),
            *(_HOLD_OPTIONS if setup.hold else ()),
            *(("--events", str(self._turns.events)) if setup.post or setup.hold else ()),
            *(("--batch", str(setup.batch)) if setup.batch else ()),
            *self._destination(),
        ]
        self.may_end = False
        self._turns.start_over()
        self._spawn(command, {"SACCTL_URL": ",".join(self._urls())}, testbed.processes.null)

    def _destination(self) -> list[str]:
        if self._service:
            return ["--post", self._service.url]
        program = [sys.executable, "-ISP", handler.__file__, json.dumps(self._script)]
        if self._testbed.setup.warm:
            return ["--stream", "--warm", "--", *program, "ready"]
        return ["--stream", "--", *program]

    @property
    def left_open(self) -> list[tuple[str, float, float]]:
        return self._service.left_open if self._service else []

    def times_told(self, event: str) -> int:
        return self._turns.times_told(event)

    async def open_ports(self) -> None:
        if self._service:
            await self._service.open()
            self.servers.callback(self._service.close)
        await super().open_ports()

    def signal(self, number: int) -> None:
        """Signal only the worker and not its group, as it has to stop its handlers itself."""
        if self.child:
            self.child.signal(number)
        if self._service and number == signal.SIGSTOP:
            self._service.note_freeze()
        elif self._service:
            self._service.frozen_at = None

    def observe(self, lines: list[bytes], is_current: bool, skipped: Skipped) -> list[SeenAttempt]:
        news = {}
        for line in lines:
            with suppress(msgspec.DecodeError):  # A line that a kill cut off.
                # A batch from QUEUE.held can have one message twice.
                for place, noted in enumerate(_ATTEMPTS.decode(line)):
                    which = noted.turn, noted.key, noted.seq, noted.started, place
                    attempt = news[which] = self._unfinished.setdefault(which, noted)
                    attempt.consumer = self.name
                    attempt.finished, attempt.done = noted.finished, noted.done
        self._log([self._unfinished.pop(which) for which, each in news.items() if each.done])
        return list(news.values())

    def log_unfinished(self) -> None:
        self._log(sorted(self._unfinished.values(), key=lambda a: a.started), "interrupted.jsonl")

    def connection_in(self, seen: Observation) -> str | None:
        ours = (each for each in seen.status.consumers if self.child and each.pid == self.child.pid)
        return next((each.connection for each in ours if each.connection), None)

    def expect_fault(self, step: PlannedFault, round: int) -> None:
        if step.long:
            self._long_file.touch()

    def finish_long_message(self) -> None:
        self._long_file.unlink(missing_ok=True)

    async def step_aside(self) -> bool:
        async with reaching(self._testbed.broker, "sacctl drill") as gateway:
            asker = await Asker.open(gateway.link)
            for tries in range(1, _MOST_QUESTIONS):
                for answer in await _ask(self._testbed, asker, tries):
                    if (report := answer.report).worker.name == self.name:
                        order = StepAside(report.worker.id, [seat.tag for seat in report.seats])
                        await asker.step_aside([self._testbed.target.name], order, PATIENCE)
                        return True
        raise CannotTell(f"{self.name} does not answer")

    async def return_home(self) -> None:
        # Restart it: on another node, the worker would share the next fault with its standby.
        await self.end(signal.SIGTERM)


async def _ask(testbed: Testbed, asker: Asker, tries: int) -> list[Answer]:
    patience = backoff(tries, 0.05, 3) + 4.5 * testbed.setup.latency
    return await asker.ask([testbed.target.name], Ask(), None, patience)
