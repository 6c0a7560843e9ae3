"""How a worker is set up."""

from dataclasses import dataclass
from socket import socket

from sacctl.rabbit.identity import Identity
from sacctl.worker.destinations.service import Service
from sacctl.worker.logic.rules import LONGEST_RETRY


@dataclass(frozen=True)
class Options:
    name: str
    """The queue or group."""
    identity: Identity
    command: tuple[str, ...] = ()
    stream: bool = False
    post: Service | None = None
    standby: bool = False
    count: int | None = None
    idle_timeout: float | None = None
    prefetch: int | None = None
    parallel: int | None = None
    key: tuple[str, ...] = ()
    hold: bool = False
    batch: int | None = None
    """The largest batch. If it is set, even a single message is given as a batch."""
    batch_wait: float = 0.0
    warm: bool = False
    retry_max: float = LONGEST_RETRY
    drain: bool = False
    heartbeat: int = 5
    max_attempts: int | None = None
    park: bool = False
    park_on_exit: tuple[int, ...] = ()
    park_on_status: tuple[int, ...] = ()
    max_parked: int | None = None
    no_body: bool = False
    timeout: float | None = None
    stop_timeout: float = 25.0
    takeover_delay: float = 0.0
    retry_connect: bool = False
    assume_sac: bool = False
    listener: socket | None = None
    drill_mode: str = "sac"
    """A drill also runs its workers as `competing` or `exclusive` consumers, to compare."""

    @property
    def has_handler(self) -> bool:
        return bool(self.command or self.post)
