"""The base class of the two ways to run the user's program: per attempt, or as a stream."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from sacctl.base.text import Say
from sacctl.host.guardian import MARK
from sacctl.host.processes import Child, ProcessGroup
from sacctl.worker.destinations.destination import VARIABLES, Work
from sacctl.worker.logic.events import Outcome
from sacctl.worker.logic.options import Options

_NEVER_INHERITED = {
    *(b"SACCTL_HEADERS", b"SACCTL_HEADERS_FILE", b"SACCTL_ATTEMPT", *VARIABLES),
    *(b"SACCTL_BATCH", b"SACCTL_WARM", b"SACCTL_PIPES_TAKEN", MARK.encode()),
}


class OnEnd(Protocol):
    def __call__(
        self, outcome: Outcome, reason: str, kill: bool, done: int | None = None, /
    ) -> None:
        """`kill` says that the handler's processes have to be killed."""


@dataclass(frozen=True)
class Hooks:
    ended: OnEnd
    started: Callable[[], None]
    say: Say


class Handler(ABC):
    """Runs the user's program, for one attempt at a time."""

    shared_output: tuple[int, ...]
    """The worker's descriptors that the program writes to."""

    hooks: Hooks
    """Set by the handler's current owner, `Handlers` or `Spares`."""
    is_starting = False

    def __init__(self, group: ProcessGroup, options: Options, queue: str) -> None:
        self._group, self._options = group, options
        self._child: Child | None = None
        self._environment = {
            name: value for name, value in os.environb.items() if name not in _NEVER_INHERITED
        }
        self._environment[b"SACCTL_QUEUE"] = queue.encode()
        self._environment[b"SACCTL_CONSUMER"] = options.identity.name.encode()
        if options.batch:
            self._environment[b"SACCTL_BATCH"] = b"%d" % options.batch
        if options.warm:
            self._environment[b"SACCTL_WARM"] = b"1"

    @abstractmethod
    def begin(self, work: Work) -> None:
        """Start an attempt. Raises OSError if the program cannot be started."""

    @abstractmethod
    def poll(self) -> None:
        """Read an answer that has already arrived, without waiting for the event loop."""

    @abstractmethod
    def finish(self, on_exit: Callable[[], None]) -> bool:
        """Ask an idle handler to end by itself. False if nothing is running."""

    def let_go(self) -> set[int]:
        """Suspend the handler's processes, stop watching them, and return their pids to kill."""
        if self._child:
            self._child.on_exit = None
            self._child = None
        return self._group.let_go()
