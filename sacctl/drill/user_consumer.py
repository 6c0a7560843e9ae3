"""A member that is the user's own consumer. It only prints bodies, so the drill keeps its log."""

import time

import msgspec

from sacctl.core.observing.observation import Observation
from sacctl.drill.member import Attempt, Member, Testbed
from sacctl.drill.plan import Setup


class _Body(msgspec.Struct):
    run: str
    seq: int
    key: str | None = None


class UserConsumer(Member):
    POLL = 0.002
    TAKEOVER_PATIENCE = 200.0
    """A library that ignores the URL's heartbeat is replaced after up to three minutes."""
    MAY_CANCEL = True

    def __init__(self, testbed: Testbed, name: str, number: int, queue: str) -> None:
        super().__init__(testbed, name, number)
        self._queue = queue
        self._turn = 0
        self._was_hit = False
        self._last: Attempt | None = None
        self._highest: dict[str | None, int] = {}

    @classmethod
    def make_all(cls, testbed: Testbed) -> list[Member]:
        """One process for each partition, so that a consumer of one queue needs no change."""
        target = testbed.target
        return [
            cls(testbed, f"worker-{number}{queue.removeprefix(target.name)}", number, queue)
            for number in range(1, testbed.setup.workers + 1)
            for queue in target.queues
        ]

    @classmethod
    async def count_in_line(cls, testbed: Testbed, tries: int) -> int:
        testbed.survey.try_again()
        statuses = [seen.status for seen in await testbed.survey.look(thorough=False)]
        return min(len(each.consumers) + (each.unlisted or 0) for each in statuses)

    @classmethod
    def needed_in_line(cls, setup: Setup) -> int:
        return 2  # The API is slow to list a consumer, and one standby is enough.

    def start(self) -> None:
        setup = self._testbed.setup
        variables = {
            # Other libraries take one URL, and no more.
            "SACCTL_URL": f"{self._urls()[0]}?heartbeat={setup.heartbeat}",
            "SACCTL_QUEUE": self._queue,
            "PYTHONUNBUFFERED": "1",
        }
        self._new_turn()
        # A file never fills up. On a full pipe, some runtimes keep the line in memory and go on.
        with self._trace.open("ab") as stdout:
            self._spawn(setup.worker, variables, stdout.fileno())

    def observe(self, lines: list[bytes], is_current: bool) -> list[Attempt]:
        seen, logged = [], []
        for body in filter(None, map(self._parse, lines)):
            now, last, late = time.time(), self._last, False
            if self._was_hit and not is_current:
                # The one message that it had in hand may finish after the failover.
                late = (
                    last is not None and body.seq == self._highest.get(body.key, body.seq - 1) + 1
                )
                if last and late:
                    now = last.finished
                else:
                    self._new_turn()
            turn = f"{self.name}.{self._turn}"
            attempt = Attempt(
                self._queue, turn, body.key, body.seq, False, now, now, True, consumer=self.name
            )
            self._last, self._highest[body.key] = None if late else attempt, body.seq
            logged.append(attempt)
            if not late:
                seen.append(attempt)
        self._log(logged)
        return seen

    def log_unfinished(self) -> None:
        """It tells only of what it has finished."""

    def connection_in(self, seen: Observation) -> str | None:
        active = seen.status.active
        return active.connection if active and seen.status.name == self._queue else None

    def expect_fault(self, on_long_message: bool) -> None:
        self._was_hit = True

    def finish_long_message(self) -> None:
        """The drill has no say in how long it takes."""

    async def step_aside(self) -> bool:
        return False

    def lose_connection(self) -> None:
        self._new_turn()

    async def return_home(self) -> None:
        """It knows one node, and returns to that."""

    def _new_turn(self) -> None:
        self._turn += 1
        self._was_hit = False
        self._highest.clear()

    def _parse(self, line: bytes) -> _Body | None:
        try:
            body = msgspec.json.decode(line[line.index(b"{") : line.rindex(b"}") + 1], type=_Body)
        except ValueError:
            return None
        return body if body.run == self._testbed.run else None
