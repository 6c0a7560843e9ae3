"""A drill's report, and its progress while it runs."""

from dataclasses import dataclass

import msgspec

from sacctl.drill.causes import Cause
from sacctl.drill.conduct import TheirDeclaration
from sacctl.verify.checker import Judgement
from sacctl.verify.history import History


class Round(msgspec.Struct):
    fault: str
    worker: str | None
    at: float
    long: bool = False
    """Whether the fault landed on a message that took long."""
    leader_hit: bool | None = None
    """For a fault of the worker's node: whether the queue's leader was on that node too."""
    hit: bool = False
    """Whether the fault hit an active, busy worker, which then lost the active role."""
    gap: float | None = None
    repeats: int = 0
    took_over: str | None = None
    peeked: bool | None = None
    """Where a peek overlapped the fault: whether it took the role and showed a message."""
    peek_refusal: str | None = None
    worked_while_paused: bool | None = None
    """For a pause: whether any worker handled a message during it."""
    keys_held: int | None = None
    """With --hold: how many of the victim's keys were failing in `QUEUE.held` at the fault."""
    keys_resuming: int | None = None
    keys_throttled: int | None = None
    keys_slow: int | None = None
    """Likewise, its held keys that were throttled or slow. None if the drill makes no such keys."""
    during_move: bool | None = None
    """Whether the fault was triggered by messages being moved to `QUEUE.held`."""


class Purged(msgspec.Struct):
    """The held messages that the drill took out of `QUEUE.held` after its last round."""

    messages: int
    passed: bool | None = None
    """Whether a worker went on past them. None if the drill ended before that was clear."""


class DrillReport(Judgement, kw_only=True):
    mode: str
    type: str
    seed: int
    published: int
    rate: float | None
    rounds: list[Round]
    admitted: int
    """How many consumers the broker let subscribe."""
    refused: int
    peeks_started: int
    peeks_run: int
    """The peeks that took the role and showed a message."""
    pauses_broken: int
    failed_attempts: int
    failed_batches: int
    """The failed attempts in which a whole batch failed, with no message to blame."""
    partial_batches: int
    """The batches that were answered with `ok K`."""
    requests_left_open: int | None
    """With --post: a frozen worker's requests that overlapped its successor, which is allowed."""
    keys_held: int | None
    keys_resumed: int | None
    """With --hold: how often the workers logged the events `held` and `resumed`."""
    purged: Purged | None
    most_returns: int
    """The highest count of returns that a handler of sacctl's saw. A classic queue has none."""
    limit_lifted: bool
    """Whether the workers stopped short of the delivery limit, and the drill lifted it."""
    causes: list[Cause] = msgspec.field(default_factory=list)
    """Why the verdict is `broken`."""
    declared: TheirDeclaration | None = None
    """How the user's consumer declares its queue, if it does."""
    logs: str | None = None
    """The folder that a drill leaves behind unless it passes."""


@dataclass
class DrillResult:
    report: DrillReport
    history: History


@dataclass
class Progress:
    stage: str = "starting"
    round: int = 0
    rounds: int = 0
    handled: int = 0
