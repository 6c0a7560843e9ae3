"""The workers of a drill, and a running account of who handles what."""

import asyncio
import signal
import time
from collections import Counter, defaultdict

from sacctl.base.errors import CannotTell
from sacctl.drill.conduct import TheirDeclaration
from sacctl.drill.member import Member, SeenAttempt, Testbed
from sacctl.drill.plain_consumer import PlainConsumer
from sacctl.drill.sacctl_worker import SacctlWorker
from sacctl.drill.user_consumer import UserConsumer
from sacctl.host.loop import within

BUSY_WITHIN = 0.25
"""A worker counts as busy for this long after its last sign of life."""


class Crew:
    def __init__(self, testbed: Testbed) -> None:
        ours = SacctlWorker if testbed.setup.mode == "sac" else PlainConsumer
        self.kind: type[Member] = UserConsumer if testbed.setup.worker else ours
        self.members = self.kind.make_all(testbed)
        self.latest: dict[str, SeenAttempt] = {}
        """The newest attempt on each queue."""
        self.latest_of_key: dict[str, SeenAttempt] = {}
        self.keys_by_queue: dict[str, set[str]] = defaultdict(set)
        self.changes: list[tuple[SeenAttempt, SeenAttempt]] = []
        """The last attempt before each change of turn, and the first after it."""
        self.failed: SeenAttempt | None = None
        """The newest attempt that the drill has made fail, for `--fail-for`."""
        self.handled = self.repeats = self.failed_batches = 0
        self.partial_batches: set[tuple[str, float]] = set()
        """The batches that were answered with `ok K`, each as its turn and start time."""
        self.most_returns = self.recent_returns = 0
        """The highest return count of any message, in the whole drill and in this round."""
        self.skipped: set[tuple[str | None, int]] = set()
        """The unhandled messages that later ones have overtaken, as key and number."""
        self._busy_within = BUSY_WITHIN + 3 * testbed.setup.latency
        self._highest: Counter[str | None] = Counter()

    def set_latency(self, seconds: float) -> None:
        for member in self.members:
            member.set_latency(seconds)

    def start_missing(self) -> None:
        """Start the members that are not running, as a supervisor would."""
        for member in self.members:
            if not member.running:
                if not member.may_end:
                    raise CannotTell(f"{member.name} ended by itself: {member.last_words()}")
                self.sweep()
                member.start()

    @property
    def declares(self) -> TheirDeclaration | None:
        return next((member.declares for member in self.members if member.declares), None)

    def named(self, name: str) -> Member:
        return next(member for member in self.members if member.name == name)

    def at_work(self, member: Member) -> list[SeenAttempt]:
        """The member's newest attempt on each queue that it is busy on."""
        since = time.time() - self._busy_within
        return [a for a in self.latest.values() if a.consumer == member.name and a.finished > since]

    def busy(self) -> list[Member]:
        return [member for member in self.members if member.running and self.at_work(member)]

    def sweep(self) -> None:
        """Read what the workers have done since the last sweep."""
        # We timestamp the lines of a user's consumer ourselves, and must not date a successor's
        # first line before its predecessor's last. So active members are read last and dated first.
        current = {attempt.consumer for attempt in self.latest.values()}
        order = sorted(self.members, key=lambda member: member.name in current)
        read = [(member, member.read_lines()) for member in order]
        seen: list[SeenAttempt] = []
        for member, lines in reversed(read):
            seen += member.observe(lines, member.name in current, self.skipped)
        for attempt in sorted(seen, key=lambda attempt: attempt.started):
            before = self.latest.get(attempt.queue)
            if before is None or attempt.started >= before.started:
                self.latest[attempt.queue] = attempt
                if before and before.turn != attempt.turn:
                    self.changes.append((before, attempt))
            if attempt.key is not None:
                self._note_key(attempt.key, attempt)
            self.recent_returns = max(self.recent_returns, attempt.returns)
            self.most_returns = max(self.most_returns, attempt.returns)
            if attempt.is_partial and attempt.done:
                self.partial_batches.add((attempt.turn, attempt.started))
            if attempt.fails_by_chance:
                self.failed_batches += attempt.done
            elif attempt.fails:
                self.failed = attempt if attempt.trouble in (None, "slow") else self.failed
            elif attempt.done:
                self._count(attempt.key, attempt.seq)

    def count_requests_left_open(self) -> int:
        """Count the frozen workers' requests that were still under way when a successor began."""
        return sum(
            any(
                new.queue == queue and started < new.started < ended
                for _, new in self.changes
                if new.consumer != member.name
            )
            for member in self.members
            for queue, started, ended in member.left_open
        )

    def times_told(self, event: str) -> int:
        return sum(member.times_told(event) for member in self.members)

    def has_handled(self, attempt: SeenAttempt) -> bool:
        """Whether that attempt's message is done by now, or has been overtaken."""
        return self._highest[attempt.key] >= attempt.seq

    def handled_in_a_row(self, keys: int) -> int:
        """How many of the first messages are all done, given that the keys get them in turn."""
        return keys * min(self._highest.values()) if len(self._highest) >= keys else 0

    @property
    def handled_or_held(self) -> int:
        """An estimate: keys get messages in turn, so all on a queue are about equally far along."""
        queues = self.keys_by_queue.values()
        return sum(len(keys) * max(self._highest.get(key, 0) for key in keys) for keys in queues)

    def _note_key(self, key: str, attempt: SeenAttempt) -> None:
        self.keys_by_queue[attempt.queue].add(key)
        if attempt.started >= self.latest_of_key.get(key, attempt).started:
            self.latest_of_key[key] = attempt

    def _count(self, key: str | None, seq: int) -> None:
        highest = self._highest[key]
        if seq > highest:
            self.skipped.update((key, number) for number in range(highest + 1, seq))
            self.handled += seq - highest
            self._highest[key] = seq
        else:
            self.skipped.discard((key, seq))
            self.repeats += 1

    async def watch(self) -> None:
        while True:
            self.sweep()
            await asyncio.sleep(self.kind.POLL)

    async def dismiss(self) -> None:
        for member in self.members:
            member.finish_long_message()
            member.signal(signal.SIGCONT)
            member.signal(signal.SIGTERM)
            for relay in member.relays:
                relay.mend()
        await within(3, asyncio.gather(*(each.child.wait() for each in self.members if each.child)))
        for member in self.members:
            member.group.kill()
            member.servers.close()
        self.sweep()
        for member in self.members:
            member.log_unfinished()
