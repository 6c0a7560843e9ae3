"""Child processes that cannot outlive this one."""

import asyncio
import ctypes
import os
import secrets
import signal
import sys
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

from sacctl.base.durations import backoff, format_duration
from sacctl.base.text import Say
from sacctl.host import guardian
from sacctl.host.loop import on_signal, within

_CLOSE_ON_EXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)
Environment = Mapping[Any, Any]
"""Names and values, as text or as bytes."""
GUARDIAN_SETTLED = 10.0
"""If a guardian has lived for this long, the pause before replacing it starts small again."""
_RESTORED_SIGNALS = signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT


def memory_file(content: bytes = b"") -> int:
    """Create a file with this content, and return its descriptor, positioned at the start."""
    # Not os.memfd_create, which conda's Python lacks.
    descriptor: int = _libc.memfd_create(b"sacctl", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        with open(descriptor, "wb", closefd=False) as file:
            file.write(content)
            file.seek(0)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class Child:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.status: int | None = None
        """The exit code, or minus the signal that ended it."""
        self.on_exit: Callable[[int], None] | None = None
        self._ended = asyncio.Event()

    def note_end(self, status: int) -> None:
        self.status = status
        self._ended.set()

    async def wait(self) -> int:
        while self.status is None:
            await self._ended.wait()
        return self.status

    def signal(self, number: int) -> None:
        if self.status is None:
            os.kill(self.pid, number)


def describe_exit(status: int) -> str:
    return f"exit code {status}" if status >= 0 else f"killed by signal {-status}"


class Processes:
    """Starts and reaps all of this program's children, and keeps the guardian informed."""

    def __init__(self, folder: str = "", say: Say = lambda _: None) -> None:
        self.secret = secrets.token_hex(4)
        self._say = say
        self._guardian_deaths = 0
        self._replacing: asyncio.TimerHandle | None = None
        self._children: dict[int, Child] = {}
        self._guarded: set[int] = set()
        self._pids_file = memory_file()
        guardian.write_pids(self._pids_file, ())
        self._folder = folder
        self._deadline: float | None = None
        self.null = os.open(os.devnull, os.O_RDWR)
        self._orders = os.dup(self.null)
        # Nothing is written to this pipe, so its readers wait exactly as long as we live.
        self._lifeline, self._lifeline_end = os.pipe()
        on_signal(signal.SIGCHLD, self.reap)
        self._start_guardian()

    def spawn(
        self,
        command: Sequence[str],
        environment: Environment,
        stdio: Mapping[int, int],
        **placement: Any,
    ) -> Child:
        actions = [(os.POSIX_SPAWN_DUP2, source, target) for target, source in stdio.items()]
        pid = os.posix_spawnp(
            command[0],
            list(command),
            environment,
            file_actions=actions,
            setsigdef=_RESTORED_SIGNALS,
            **placement,
        )
        child = self._children[pid] = Child(pid)
        return child

    def open_group(self) -> Child:
        """Start an idle process that keeps a new process group alive.

        The guardian thus knows the group before any work starts in it.
        """
        stdio = {0: self._lifeline, 1: self.null, 2: self.null}
        anchor = self.spawn(
            ["/bin/sh", "-c", "trap '' HUP INT TERM; read -r _"], {}, stdio, setpgroup=0
        )
        self.guard(anchor)
        anchor.on_exit = lambda _: self.kill(self.suspend(anchor))
        return anchor

    def guard(self, child: Child) -> None:
        """Have this child, and any group that it comes to lead, killed if we die first."""
        self._guarded.add(child.pid)
        guardian.write_pids(self._pids_file, self._guarded)

    @property
    def is_guarded(self) -> bool:
        return self._guardian.status is None

    def suspend(self, *children: Child | None) -> set[int]:
        """SIGSTOP the guarded ones among these, with their groups. Return pids for `kill`."""
        pids = self._guarded & {child.pid for child in children if child}
        guardian.suspend_groups(pids)
        return pids

    def kill(self, pids: set[int]) -> None:
        if pids:
            guardian.kill_groups(pids, self.secret)
            self._release(pids)

    def kill_at(self, deadline: float) -> None:
        """Have the guardian kill all guarded processes at this `clock` time, unless renewed."""
        self._deadline = deadline
        with suppress(BrokenPipeError, BlockingIOError):  # The next guardian will be told.
            os.write(self._orders, array("d", [deadline]))

    def dismiss_guardian(self) -> None:
        if self._replacing:
            self._replacing.cancel()
        self._guardian.on_exit = None
        self._guardian.signal(signal.SIGKILL)

    async def close(self) -> None:
        self.kill(set(self._guarded))
        self.dismiss_guardian()
        await within(5, asyncio.gather(*(child.wait() for child in self._children.values())))

    def _release(self, pids: set[int]) -> None:
        self._guarded -= pids
        guardian.write_pids(self._pids_file, self._guarded)

    def _start_guardian(self) -> None:
        orders, writer = os.pipe()
        stdio = {0: orders, 1: self.null, 2: self.null, guardian.PIDS_DESCRIPTOR: self._pids_file}
        arguments = guardian.__file__, str(os.getpid()), self.secret, self._folder
        unmarked = {name: value for name, value in os.environ.items() if name != guardian.MARK}
        try:
            self._guardian = self.spawn(
                [sys.executable, "-SP", *arguments], unmarked, stdio, setpgroup=0
            )
            # Replace the old pipe in place, so that there is always a descriptor to write to.
            os.dup2(writer, self._orders, inheritable=False)
        finally:
            os.close(orders)
            os.close(writer)
        os.set_blocking(self._orders, False)
        self._guardian.on_exit = lambda status: self._lose_guardian(describe_exit(status))
        self._guarded_since = monotonic()
        if self._deadline is not None:
            self.kill_at(self._deadline)

    def _lose_guardian(self, cause: str) -> None:
        was_settled = monotonic() - self._guarded_since > GUARDIAN_SETTLED
        self._guardian_deaths = 1 if was_settled else self._guardian_deaths + 1
        self._guarded_since, pause = monotonic(), backoff(self._guardian_deaths, 0.01, 5)
        self._say(f"the guardian is gone ({cause}); starting another in {format_duration(pause)}")
        self._replacing = asyncio.get_running_loop().call_later(pause, self._replace_guardian)

    def _replace_guardian(self) -> None:
        try:
            self._start_guardian()
        except OSError as error:
            self._lose_guardian(str(error.strerror))

    def reap(self) -> None:
        ended = []
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                if child := self._children.pop(found[0], None):
                    status = os.waitstatus_to_exitcode(found[1])
                    child.note_end(status)
                    ended.append((child, status))
        for child, status in ended:
            if child.on_exit:
                child.on_exit(status)
        # Release last, so that `on_exit` can still kill by pid what a failed child left behind.
        if ended:
            self._release({child.pid for child, _ in ended})


class ProcessGroup:
    """Processes that are killed together, with all that they started."""

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._anchor: Child | None = None
        self._latest: Child | None = None

    def spawn(
        self, command: Sequence[str], environment: Environment, stdio: Mapping[int, int]
    ) -> Child:
        processes = self._processes
        if self._anchor is None or self._anchor.status is not None:
            self._anchor = processes.open_group()
        marked = {**environment, guardian.MARK: f"{processes.secret}:{self._anchor.pid}"}
        self._latest = processes.spawn(command, marked, stdio, setpgroup=self._anchor.pid)
        # Guard the child too, as it may move to a group of its own, as `timeout` does.
        processes.guard(self._latest)
        return self._latest

    def signal(self, number: int) -> None:
        if self._latest and self._latest.status is None:
            os.killpg(os.getpgid(self._latest.pid), number)

    def let_go(self) -> set[int]:
        """Suspend the group's processes, and return their pids for killing."""
        pids = self._processes.suspend(self._anchor, self._latest)
        self._anchor = self._latest = None
        return pids

    def kill(self) -> None:
        self._processes.kill(self.let_go())
