"""A drill's options, and the faults that it plans from them and its seed."""

import random
import shlex
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from sacctl.base.durations import format_duration
from sacctl.base.errors import BadUsage
from sacctl.base.options import option
from sacctl.rabbit.queues import MOST_PARTITIONS
from sacctl.worker.logic.options import usual_prefetch

PROCESS_FAULTS = "kill", "term", "freeze", "handover", "disconnect", "cut"
NODE_FAULTS = "broker-restart", "node-kill"
ISOLATING_FAULTS = "split", "node-freeze"
"""These run only on request, as RabbitMQ takes a minute to declare a silent node down."""
PEEK = "peek"
"""This runs only on request. A peek has no round of its own, but overlaps another fault."""
PAUSE = "pause"
"""This runs only on request, as its gap is no measure of a failover."""
FAULTS = *PROCESS_FAULTS, *NODE_FAULTS, *ISOLATING_FAULTS, PEEK, PAUSE
Mode = Literal["sac", "competing", "exclusive"]
_FOR_ANY_WORKER = "kill", "term", "disconnect"
_POLITE_FAULTS = "handover", "term"
MOST_PROCESSES = 128
MOST_LATENCY = 0.3
_PEEKS_LEAD = -0.4, 0.1
"""The range of `PlannedFault.peeks_lead`. On a nearby broker, a peek is active after 0.1 s."""


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The options of `drill`."""

    faults: tuple[str, ...] = option(
        (),
        f"Inject this fault. Repeat it for several of: {', '.join(FAULTS)}.  [default: "
        "all that apply, but the last four]",
        flag="--fault",
        metavar="NAME",
        autocompletion=lambda: list(FAULTS),
    )
    rounds: int | None = option(
        None, "Inject this many faults in all.  [default: each fault twice]", min=0, max=100_000
    )
    type: Literal["classic", "quorum"] = option("classic", "The queue's type.")
    mode: Mode = option(
        "sac", "How the workers subscribe. The last two run without faults, for comparison."
    )
    worker: str | None = option(
        None,
        "Drill the consumer that this command starts, in place of sacctl's worker.",
        metavar="COMMAND",
    )
    workers: int = option(3, "How many consumers to run.", min=2, max=32)
    partitions: int | None = option(
        None, "Drill a group of this many partitions.", min=1, max=MOST_PARTITIONS
    )
    prefetch: int | None = option(None, "Give the workers this --prefetch.", min=1, max=10_000)
    parallel: int | None = option(None, "Give the workers this --parallel.", min=1, max=64)
    batch: int | None = option(None, "Give the workers this --batch.", min=1, max=1000)
    warm: bool = option(False, "Give the workers --warm.")
    post: bool = option(False, "Have the workers post to an HTTP service that the drill runs.")
    hold: bool = option(
        False,
        "Give the workers --hold, and make keys fail and recover during the faults. "
        "With --post some are throttled, and with --parallel one is slow.",
    )
    heartbeat: int = option(2, "The workers' heartbeat, in seconds.", min=1, max=60)
    work: float = option(0.002, "How long the workers' handlers take for a message.", seconds=True)
    messages: int = option(0, "Go on until at least this many messages are handled.", min=0)
    max_gap: float | None = option(
        None, "Fail the drill if a failover takes longer than this.", seconds=True
    )
    latency: float = option(
        0, "Delay the workers' traffic by this long in each direction.", seconds=True
    )
    app_defaults: bool = option(
        False, "Declare the queue as applications do, without sacctl's extra arguments."
    )
    consumer_timeout: float | None = option(
        None, "Give the queue this consumer timeout.", seconds=True, positive=True
    )
    fail_for: float | None = option(
        None,
        "Make a message fail before each fault, and for this long after it.",
        seconds=True,
        positive=True,
    )
    seed: int = option(0, "Repeat the faults of the drill that had this seed.", computed=True)

    def __post_init__(self) -> None:
        for name in self.faults:
            if name not in FAULTS:
                known = f"The faults are: {', '.join(FAULTS)}"
                raise BadUsage(f"there is no fault '{name}'", known)
        if self.worker is not None and not self.worker_command:
            raise BadUsage("--worker is empty", "Give the command that starts your consumer.")

    @property
    def worker_command(self) -> list[str]:
        try:
            return shlex.split(self.worker or "")
        except ValueError as error:
            cause = f"--worker cannot be split into words: {error}"
            raise BadUsage(cause, "Check its quotes.") from None

    @property
    def window(self) -> int:
        return self.prefetch or usual_prefetch(self.parallel, self.batch, self.hold)

    @property
    def throttles_a_key(self) -> bool:
        return self.hold and self.post

    @property
    def slows_a_key(self) -> bool:
        """A slow key is held only if a handler is free. In a batch, it would slow all the keys."""
        return self.hold and (self.parallel or 1) > 1 and (self.batch or 1) == 1


@dataclass(frozen=True)
class PlannedFault:
    fault: str
    delay: float
    """How long the worker is left to work before the fault."""
    pick: float
    """Which of several busy workers is hit, as a fraction from 0 to 1."""
    long: bool
    """Whether the fault lands on a message that takes long."""
    hit_leader: bool | None
    """For a fault that isolates the worker's node: whether the queue's leader is to be there."""
    peeks_lead: float | None = None
    """How long before the fault a peek begins to act. Below 0, the fault comes first."""
    at_commit: bool = False
    """With --hold: whether the fault waits for a move's commit, rather than for its copies."""


def plan(setup: Setup, sandbox_nodes: int, can_relay: bool) -> list[PlannedFault]:
    """Each fault comes once, in a shuffled order, before any comes again.

    A fault lands on a long message the first time, on short ones the second, and so on in turn.
    """
    _check_latency(setup, can_relay)
    _check_combinations(setup)
    if setup.mode != "sac":
        if setup.faults or setup.rounds or setup.worker or setup.partitions:
            raise BadUsage(
                "--compare, and any --mode but sac, run a plain consumer with no faults",
                "Leave out --fault, --rounds, --worker and --partitions.",
            )
        if setup.mode == "exclusive" and setup.type == "quorum":
            raise BadUsage("quorum queues ignore `exclusive`", "Use --type classic.")
        return []
    if setup.worker and setup.workers * (setup.partitions or 1) > MOST_PROCESSES:
        raise BadUsage(
            f"--worker runs once for each worker and partition, and {MOST_PROCESSES} is the most",
            "Give fewer --workers or --partitions.",
        )
    no_cluster = sandbox_nodes < 3 and "it needs `sacctl sandbox --nodes 3 -- sacctl drill`"
    no_failover = setup.type != "quorum" and "only --type quorum outlives a silent node"
    obstacles = {
        **dict.fromkeys(
            ("handover", PEEK), setup.worker and "only a sacctl worker can be asked to step aside"
        ),
        PAUSE: setup.worker and "the drill pauses only sacctl's own workers",
        "cut": not can_relay and "the relay cannot pass on an EXTERNAL login",
        "broker-restart": not sandbox_nodes and "it needs `sacctl sandbox -- sacctl drill`",
        "node-kill": no_cluster,
        **dict.fromkeys(ISOLATING_FAULTS, no_cluster or no_failover),
    }
    for fault in setup.faults:
        if obstacles.get(fault):
            raise BadUsage(f"cannot inject {fault}: {obstacles[fault]}", "Choose another --fault.")
    usual = _FOR_ANY_WORKER if setup.worker else PROCESS_FAULTS + NODE_FAULTS
    faults = list(setup.faults) or [fault for fault in usual if not obstacles.get(fault)]
    enough = max(len(faults), 6) if setup.worker else max(2 * len(faults), 3)
    rounds = enough if setup.rounds is None else setup.rounds
    chance, steps, times = random.Random(setup.seed), list[PlannedFault](), Counter[str]()
    overlapped = [fault for fault in faults if fault in PROCESS_FAULTS] or _POLITE_FAULTS
    while len(steps) < rounds:
        for fault in chance.sample(faults, len(faults)):
            before, lead = times[fault], None
            times[fault] += 1
            long = not setup.worker and before % 2 == 0
            if fault == PEEK:
                fault, lead = chance.choice(overlapped), chance.uniform(*_PEEKS_LEAD)
                long = before % 4 == 3  # A peek waits for a long message, and so overlaps less.
            # Four rounds cover the leader's node and another, on both long and short messages.
            side = bool((setup.seed + (before + 1) // 2) % 2) if fault in ISOLATING_FAULTS else None
            delay, pick = chance.uniform(0.2, 0.6), chance.random()
            at_commit = setup.hold and chance.random() < 0.5
            steps.append(PlannedFault(fault, delay, pick, long, side, lead, at_commit))
    return steps[:rounds]


def _check_combinations(setup: Setup) -> None:
    if setup.app_defaults and (setup.partitions or setup.mode != "sac"):
        cause = "--app-defaults is for a single SAC queue"
        raise BadUsage(cause, "Leave out --partitions, --mode and --compare.")
    if setup.fail_for and (setup.worker or setup.mode != "sac" or setup.rounds == 0):
        cause = "--fail-for makes sacctl's own workers fail on a message in each round"
        raise BadUsage(cause, "Leave out --worker, --mode, --compare and --rounds 0.")
    for name in "parallel", "batch", "warm", "post", "hold":
        if getattr(setup, name) and (setup.worker or setup.mode != "sac"):
            cause = f"--{name} is for sacctl's own workers on a SAC queue"
            raise BadUsage(cause, "Leave out --worker, --mode and --compare.")
    if setup.hold and setup.rounds == 0:
        raise BadUsage("--hold makes keys fail in each round", "Leave out --rounds 0.")
    if setup.warm and setup.post:
        raise BadUsage("--warm is for stream handlers, and --post has none", "Leave one out.")


def _check_latency(setup: Setup, can_relay: bool) -> None:
    most = min(MOST_LATENCY, setup.heartbeat / 8)
    if setup.latency > most:
        raise BadUsage(
            f"--latency is {format_duration(most)} at most, at --heartbeat {setup.heartbeat}",
            f"It may be an eighth of the heartbeat, up to {format_duration(MOST_LATENCY)}.",
        )
    if setup.latency and not can_relay:
        cause = "--latency needs the relay, which cannot pass on an EXTERNAL login"
        raise BadUsage(cause, "Log in with a password.")
