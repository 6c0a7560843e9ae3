"""What a drill will do, decided by its seed."""

import random
from dataclasses import dataclass

from sacctl.core.errors import BadUsage

PROCESS_FAULTS = "kill", "term", "freeze", "handover", "disconnect", "cut"
NODE_FAULTS = "broker-restart", "node-kill"
FAULTS = PROCESS_FAULTS + NODE_FAULTS
MODES = "sac", "competing", "exclusive"
_FOR_ANY_WORKER = "kill", "term", "disconnect"


@dataclass(frozen=True)
class Setup:
    seed: int
    faults: tuple[str, ...] = ()
    rounds: int | None = None
    type: str = "classic"
    mode: str = "sac"
    worker: tuple[str, ...] = ()
    """The user's own consumer. Without one, sacctl's is drilled."""
    workers: int = 3
    partitions: int | None = None
    prefetch: int = 1
    heartbeat: int = 2
    work: float = 0.002
    messages: int = 0
    max_gap: float | None = None


@dataclass(frozen=True)
class Step:
    fault: str
    delay: float
    """How long the worker is left to work before the fault."""
    pick: float
    """Which of several busy workers is hit, as a share from 0 to 1."""


def plan(setup: Setup, sandbox_nodes: int, can_relay: bool) -> list[Step]:
    """Each fault comes once, in a shuffled order, before any comes again."""
    if setup.mode != "sac":
        if setup.faults or setup.rounds or setup.worker or setup.partitions:
            raise BadUsage(
                f"--mode {setup.mode} runs sacctl's worker under load, with no faults",
                "Leave out --fault, --rounds, --worker and --partitions.",
            )
        if setup.mode == "exclusive" and setup.type == "quorum":
            raise BadUsage("quorum queues ignore `exclusive`", "Use --type classic.")
        return []
    if setup.worker and setup.partitions:
        raise BadUsage("--worker drills one queue", "Leave out --partitions.")
    obstacles = {
        "handover": setup.worker and "only a sacctl worker can be asked to step aside",
        "cut": not can_relay and "the relay cannot pass on an EXTERNAL login",
        "broker-restart": not sandbox_nodes and "it needs `sacctl sandbox -- sacctl drill`",
        "node-kill": sandbox_nodes < 3 and "it needs `sacctl sandbox --nodes 3 -- sacctl drill`",
    }
    for fault in setup.faults:
        if obstacles.get(fault):
            raise BadUsage(f"cannot inject {fault}: {obstacles[fault]}", "Choose another --fault.")
    usual = _FOR_ANY_WORKER if setup.worker else FAULTS
    faults = list(setup.faults) or [fault for fault in usual if not obstacles.get(fault)]
    rounds = (
        setup.rounds if setup.rounds is not None else max(len(faults), 6 if setup.worker else 3)
    )
    chance, order = random.Random(setup.seed), list[str]()
    while len(order) < rounds:
        order += chance.sample(faults, len(faults))
    return [Step(fault, chance.uniform(0.2, 0.6), chance.random()) for fault in order[:rounds]]
