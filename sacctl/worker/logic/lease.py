"""The lease: how long a worker can be sure that the broker has not replaced it.

It is renewed by proofs, which are answers from a queue that show our node can still reach it.
"""

from collections import deque
from collections.abc import Collection
from math import ceil

from sacctl.rabbit.behaviour import SPLIT_HORIZON
from sacctl.worker.logic.actions import Ping, Prove
from sacctl.worker.logic.context import Context
from sacctl.worker.logic.subscription import Subscription

STALL = 0.6
"""A longer gap between two ticks means that the process was frozen or starved of CPU."""
PROOFS_PER_TERM = 6
SHORTEST_TERM = 0.375
ROUND_OF_ALL = SPLIT_HORIZON / 2
TERMS_BETWEEN_IDLE_PROOFS = 2
MOST_BETWEEN_ROUNDS = 4
"""The most proofs to ask for after a stall. One is enough, and a full round could stall again."""


class Lease:
    """Each proof extends the lease, counted from when it was asked for. A lapse is final."""

    def __init__(self, term: float, now: float) -> None:
        self.term = term
        self.expires = now + term
        self._proven = self._renewed = self._last_tick = self._excused_until = now
        self._doubted_at: float | None = now

    def tick(self, now: float) -> float:
        """Returns how long the process has stalled, or 0."""
        gap, self._last_tick = now - self._last_tick, now
        if gap <= STALL:
            return 0.0
        self.doubt(now)
        return gap

    def doubt(self, now: float) -> None:
        """After a stall, start nothing until a proof that is asked for from now on has arrived."""
        self._doubted_at = now

    def renew(self, asked: float, now: float) -> None:
        if now < self.expires:
            self._proven = max(self._proven, asked)
            self._extend(asked)
            if self._doubted_at is not None and asked >= self._doubted_at:
                self._doubted_at = None

    def keep_alive(self, asked: float, now: float) -> None:
        """A ping keeps an idle worker's lease from lapsing, but does not allow work to start."""
        if now < self.expires:
            self._extend(asked)

    def extend_while_receiving(self, now: float, successors_patience: float | None) -> None:
        """Extend the lease while a large message is arriving, and proofs wait behind it.

        That shows that the connection is alive, but not that we are still active. So running work
        may go on only as long as a successor would wait. With none, `successors_patience` is None.
        """
        if now < self.expires:
            until = now + self.term / 2
            if successors_patience is not None:
                until = min(until, self._proven + min(successors_patience, SPLIT_HORIZON))
            self._excused_until = until
            self.expires = max(self.expires, until)

    def may_start(self, now: float) -> bool:
        # A ping or a large message may have extended the lease beyond what a successor waits for.
        return (
            now < self.expires <= self._proven + self.term
            and self._doubted_at is None
            and now - self._last_tick <= STALL
        )

    def is_proven_since(self, moment: float) -> bool:
        return self._proven >= moment

    def is_overdue(self, asked: float, now: float) -> bool:
        """Whether one queue's proof is overdue, even if other queues keep the lease alive."""
        return now >= max(asked + self.term, self._excused_until)

    def is_running_out(self, asked: float, now: float) -> bool:
        return now - min(asked, self._renewed) > self.term * 2 / 3

    def _extend(self, asked: float) -> None:
        self._renewed = max(self._renewed, asked)
        self.expires = max(self.expires, asked + self.term)


class Proofs:
    """Schedules proofs. Any queue's proof renews the lease, as a node that is cut off gets none.

    A network partition may also cut our node off from only some of a group's queues. So each queue
    is asked in turn, all within the time that a cluster takes to notice, and each has to answer.

    A worker that has had no message for a term has no work to stop. It asks far less often, and
    gets a new proof before it starts anything.
    """

    def __init__(self, context: Context, term: float) -> None:
        self.lease = Lease(term, context.now)
        self._context = context
        self._interval = term / PROOFS_PER_TERM
        self._last_round = self._last_busy = context.now
        self._is_idle = False
        self._position, self._due_while_idle = 0, 0.0
        self._owed_since: dict[str, float] = {}
        """Since when each subscription, by consumer tag, has owed a proof."""
        self._round_trips: deque[float] = deque(maxlen=3)

    @property
    def round_trip(self) -> float:
        return min(self._round_trips, default=0.0)

    def expect(self, tag: str) -> None:
        """The broker's confirmation of a new subscription serves as its first proof."""
        self._owed_since[tag] = self._context.now

    def forget(self, tag: str) -> None:
        self._owed_since.pop(tag, None)

    def note_work(self, subscriptions: Collection[Subscription]) -> None:
        self._last_busy = self._context.now
        if self._is_idle:
            self.ask(subscriptions, at_once=True)

    def ask(self, subscriptions: Collection[Subscription], at_once: bool) -> None:
        now, owed_since = self._context.now, self._owed_since
        is_due = now - self._last_round >= self._interval
        if is_due:
            self._last_round = now
        elif not at_once:
            return
        if any(each.has_messages for each in subscriptions):
            self._last_busy = now
        joined = [each for each in subscriptions if each.requested is not None]
        in_line = [each.tag for each in joined if each.takes_proofs]
        has_rested = now - self._last_busy >= self.lease.term and len(in_line) == len(joined)
        self._is_idle = not joined or (has_rested and not owed_since)
        how_many, chosen = self._how_many(len(in_line)), []
        for _ in range(how_many if is_due else min(how_many, MOST_BETWEEN_ROUNDS)):
            self._position += 1
            chosen.append(in_line[self._position % len(in_line)])
            owed_since.setdefault(chosen[-1], now)
        if self._is_idle and not owed_since:
            self._context.do(Ping())
        # Each round repeats unanswered requests, as one may have gone to a replaced leader.
        for tag in in_line if is_due else chosen:
            if tag in owed_since:
                self._context.do(Prove(tag, self.lease.is_running_out(owed_since[tag], now)))

    def _how_many(self, queues: int) -> int:
        if not self._is_idle:
            return ceil(queues * self._interval / ROUND_OF_ALL)
        period = min(TERMS_BETWEEN_IDLE_PROOFS * self.lease.term, ROUND_OF_ALL)
        due, self._due_while_idle = divmod(
            self._due_while_idle + queues * self._interval / period, 1
        )
        return int(due)

    def proved(self, tag: str, asked: float, round_trip: float) -> None:
        self._round_trips.append(min(round_trip, self.lease.term))
        self.lease.renew(asked, self._context.now)
        if asked >= self._owed_since.get(tag, asked):
            self.forget(tag)

    def pinged(self, asked: float, round_trip: float) -> None:
        if self._is_idle and not self._owed_since:
            self._round_trips.append(min(round_trip, self.lease.term))
            self.lease.keep_alive(asked, self._context.now)

    def is_overdue(self, tag: str) -> bool:
        since = self._owed_since.get(tag)
        return since is not None and self.lease.is_overdue(since, self._context.now)
