"""Keeps one connection's lease: which queue is asked for a proof, and when."""

from collections import deque
from collections.abc import Collection
from math import ceil

from sacctl.core.behaviour import SPLIT_HORIZON
from sacctl.core.working.lease import PROOFS_PER_TERM, Lease
from sacctl.core.working.orders import Prove
from sacctl.core.working.turn import Phase, Turn


class Fence:
    """Any queue's proof renews the lease, since a node that is cut off can get none.

    A split may also part our node from only some of a group's queues. So the proofs go round them
    all within the time that a cluster takes to notice, and each queue has to answer for itself.
    """

    def __init__(self, term: float, now: float) -> None:
        self.lease = Lease(term, now)
        self._interval = term / PROOFS_PER_TERM
        self._last_round = now
        self._position = 0
        self._round_trips: deque[float] = deque(maxlen=3)

    @property
    def round_trip(self) -> float:
        return min(self._round_trips, default=0.0)

    def ask(self, turns: Collection[Turn], now: float, at_once: bool) -> list[Prove]:
        if not at_once and now - self._last_round < self._interval:
            return []
        self._last_round = now
        if all(turn.requested is None for turn in turns):
            return [Prove(None)]
        in_line = [t for t in turns if t.confirmed is not None and t.phase is not Phase.LEAVING]
        for _ in range(ceil(len(in_line) * self._interval / (SPLIT_HORIZON / 2))):
            self._position += 1
            turn = in_line[self._position % len(in_line)]
            if turn.owes_proof_since is None:
                turn.owes_proof_since = now
        # An earlier question may be stuck with a leader that has since been replaced.
        return [
            Prove(turn, self.lease.is_running_out(turn.owes_proof_since, now))
            for turn in in_line
            if turn.owes_proof_since is not None
        ]

    def proved(self, turn: Turn | None, asked: float, round_trip: float, now: float) -> None:
        self._round_trips.append(min(round_trip, self.lease.term))
        self.lease.renew(asked, now)
        if turn and turn.owes_proof_since is not None and asked >= turn.owes_proof_since:
            turn.owes_proof_since = None

    def is_overdue(self, turn: Turn, now: float) -> bool:
        since = turn.owes_proof_since
        return since is not None and self.lease.is_overdue(since, now)
