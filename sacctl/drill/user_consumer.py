"""A member that is the user's own consumer. It only prints bodies, so the drill keeps its log."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count

import msgspec

from sacctl.drill import conduct
from sacctl.drill.member import Member, SeenAttempt, Skipped, Testbed
from sacctl.drill.overhearing import Overhearing
from sacctl.drill.plan import PlannedFault
from sacctl.drill.sandbox.relay import Filter, Relay
from sacctl.status.logic.observation import Observation

_subscription_numbers = count(1)


class _Body(msgspec.Struct):
    run: str
    seq: int
    key: str | None = None


class UserConsumer(Member):
    POLL = 0.002
    TAKEOVER_PATIENCE = 200.0
    """If the library ignores the URL's heartbeat, a failover can take up to three minutes."""
    MAY_CANCEL = True

    def __init__(self, testbed: Testbed, name: str, number: int, queue: str) -> None:
        super().__init__(testbed, name, number)
        self._queue = queue
        self._turn = 0
        self._was_hit = False
        self._last: SeenAttempt | None = None
        self._highest: dict[str | None, int] = {}
        self._wiretaps: list[Relay] = []
        """Relays that decode the traffic. They come first, so latency and cuts do not delay it."""
        self._unobserved: list[bytes] = []
        self.process = conduct.Process(name, queue, 0)
        self.on_same_queue: list[UserConsumer] = []

    @classmethod
    def make_all(cls, testbed: Testbed) -> list[Member]:
        """Run one process per worker and partition, so a single-queue consumer needs no change."""
        target = testbed.target
        members = [
            cls(testbed, f"worker-{number}{queue.removeprefix(target.name)}", number, queue)
            for number in range(1, testbed.setup.workers + 1)
            for queue in target.queues
        ]
        for member in members:
            member.on_same_queue = [each for each in members if each._queue == member._queue]
        return list(members)

    @classmethod
    async def count_in_line(cls, testbed: Testbed, tries: int) -> int:
        testbed.survey.try_again()
        statuses = [seen.status for seen in await testbed.survey.look(thorough=False)]
        return min(len(each.consumers) + (each.unlisted or 0) for each in statuses)

    async def open_ports(self) -> None:
        await super().open_ports()
        for relay in self.relays:
            self._wiretaps.append(Relay("127.0.0.1", relay.port, filters=self._overhear))
            await self._wiretaps[-1].open()
            self.servers.callback(self._wiretaps[-1].close)

    def start(self) -> None:
        setup = self._testbed.setup
        self.note_lines()
        self.process = conduct.Process(self.name, self._queue, self.process.start + 1)
        variables = {
            # Other libraries accept only one URL.
            "SACCTL_URL": f"{self._urls()[0]}?heartbeat={setup.heartbeat}",
            "SACCTL_QUEUE": self._queue,
            "PYTHONUNBUFFERED": "1",
        }
        self._new_turn()
        # Use a file: if a pipe is full, some runtimes buffer the line in memory and go on.
        with self._trace.open("ab") as stdout:
            self._spawn(setup.worker_command, variables, stdout.fileno())

    def note_lines(self) -> None:
        """Add all that the consumer has printed by now to the sightings."""
        lines = super().read_lines()
        self._unobserved += lines
        for body in filter(None, map(self.parse, lines)):
            self._testbed.sightings.append(
                conduct.Printed(self.process, (body.key or "", body.seq))
            )

    def read_lines(self) -> list[bytes]:
        self.note_lines()
        lines, self._unobserved = self._unobserved, []
        return lines

    def observe(self, lines: list[bytes], is_current: bool, skipped: Skipped) -> list[SeenAttempt]:
        seen, logged = [], []
        for body in filter(None, map(self.parse, lines)):
            now, last, late = time.time(), self._last, False
            if self._was_hit and not is_current:
                # A replaced consumer may finish its current message after the failover, but only
                # as a repeat. If the successor has skipped that message, the order is broken.
                is_next = body.seq == self._highest.get(body.key, body.seq - 1) + 1
                late = last is not None and is_next and (body.key, body.seq) not in skipped
                if last and late:
                    now = last.finished
                else:
                    self._new_turn()
            turn = f"{self.name}.{self._turn}"
            attempt = SeenAttempt(
                self._queue, turn, body.key, body.seq, False, now, now, True, consumer=self.name
            )
            self._last, self._highest[body.key] = None if late else attempt, body.seq
            logged.append(attempt)
            if not late:
                seen.append(attempt)
        self._log(logged)
        return seen

    def connection_in(self, seen: Observation) -> str | None:
        active = seen.status.active
        return active.connection if active and seen.status.name == self._queue else None

    def expect_fault(self, step: PlannedFault, round: int) -> None:
        self._testbed.sightings.append(conduct.Struck(self.process, round, step.fault))
        self._was_hit = True

    def lose_connection(self) -> None:
        self._new_turn()

    def _ports(self) -> list[int]:
        return [wiretap.port for wiretap in self._wiretaps]

    def _overhear(self) -> tuple[Filter, Filter]:
        overhearing = Overhearing(self._queue, _Witness(self, self.process, self._testbed))
        return overhearing.from_client, overhearing.from_broker

    def _new_turn(self) -> None:
        self._turn += 1
        self._was_hit = False
        self._highest.clear()

    def parse(self, line: bytes) -> _Body | None:
        try:
            body = msgspec.json.decode(line[line.index(b"{") : line.rindex(b"}") + 1], type=_Body)
        except ValueError:
            return None
        return body if body.run == self._testbed.run else None


@dataclass
class _Witness:
    """Records what one connection does, in order with the lines that the consumer prints."""

    consumer: UserConsumer
    process: conduct.Process
    testbed: Testbed
    _active: int | None = None

    def declared(self, declared: conduct.TheirDeclaration) -> None:
        self.consumer.declares = declared

    def subscribed(self) -> int:
        return next(_subscription_numbers)

    def delivered(self, subscription: int, body: bytes) -> Callable[[conduct.Act], None] | None:
        if (parsed := self.consumer.parse(body)) is None:
            return None
        if subscription != self._active:
            # Read all output now, so no line from before this takeover seems to follow it.
            self._active = subscription
            for each in self.consumer.on_same_queue:
                each.note_lines()
        message = parsed.key or "", parsed.seq
        self.testbed.sightings.append(conduct.SawDelivery(self.process, subscription, message))
        return partial(self._settled, subscription, message)

    def cancelled(self, subscription: int) -> None:
        self.consumer.note_lines()
        self.testbed.sightings.append(conduct.SawCancel(subscription))

    def _settled(self, subscription: int, message: conduct.MessageName, act: conduct.Act) -> None:
        self.consumer.note_lines()
        self.testbed.sightings.append(conduct.SawSettle(subscription, message, act))
