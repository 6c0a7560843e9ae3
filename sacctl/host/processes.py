"""Child processes that cannot outlive this one."""

import asyncio
import os
import signal
import sys
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from sacctl.host import guardian

Environment = Mapping[bytes, bytes] | Mapping[str, str]
_RESTORED_SIGNALS = signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT


class Child:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.status: int | None = None
        """The exit code, or minus the signal that ended it."""
        self.on_exit: Callable[[int], None] | None = None

    async def wait(self) -> int:
        while self.status is None:
            await asyncio.sleep(0.005)
        return self.status

    def signal(self, number: int) -> None:
        if self.status is None:
            os.kill(self.pid, number)


def describe_exit(status: int) -> str:
    return f"exit code {status}" if status >= 0 else f"killed by signal {-status}"


class Processes:
    """Starts and reaps all of this program's children, and keeps the guardian informed."""

    def __init__(self, folder: str = "") -> None:
        self._children: dict[int, Child] = {}
        self._guarded: set[int] = set()
        self._pids_file = os.memfd_create("sacctl-pids")
        guardian.write_pids(self._pids_file, ())
        self._folder = folder
        self._deadline: float | None = None
        self.null = os.open(os.devnull, os.O_RDWR)
        # Never written. Its readers live exactly as long as we do.
        self._lifeline, self._lifeline_end = os.pipe()
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)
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
        """An idle process that holds a new group open.

        The guardian thus knows the group before any work starts in it.
        """
        stdio = {0: self._lifeline, 1: self.null, 2: self.null}
        anchor = self.spawn(
            ["/bin/sh", "-c", "trap '' HUP INT TERM; read -r _"], {}, stdio, setpgroup=0
        )
        self.guard(anchor)
        anchor.on_exit = lambda _: self.kill(anchor)
        return anchor

    def guard(self, child: Child) -> None:
        """Kill this child, and any group that it comes to lead, if we go while it runs."""
        self._guarded.add(child.pid)
        guardian.write_pids(self._pids_file, self._guarded)

    def kill(self, *children: Child | None) -> None:
        if pids := self._guarded & {child.pid for child in children if child}:
            guardian.kill_groups(pids)
            self._release(pids)

    def kill_at(self, deadline: float) -> None:
        """Have all of them killed at this monotonic time, unless a later one is set before."""
        self._deadline = deadline
        with suppress(BrokenPipeError):  # Its replacement will be told.
            os.write(self._orders, array("d", [deadline]))

    def dismiss_guardian(self) -> None:
        self._guardian.on_exit = None
        self._guardian.signal(signal.SIGKILL)

    async def close(self) -> None:
        self.kill(*self._children.values())
        self.dismiss_guardian()
        with suppress(TimeoutError):
            async with asyncio.timeout(5):
                for child in list(self._children.values()):
                    await child.wait()

    def _release(self, pids: set[int]) -> None:
        self._guarded -= pids
        guardian.write_pids(self._pids_file, self._guarded)

    def _start_guardian(self) -> None:
        orders, self._orders = os.pipe()
        stdio = {0: orders, 1: self.null, 2: self.null, guardian.PIDS_DESCRIPTOR: self._pids_file}
        command = [sys.executable, "-P", guardian.__file__, str(os.getpid()), self._folder]
        self._guardian = self.spawn(command, os.environ, stdio, setsid=True)
        self._guardian.on_exit = self._replace_guardian
        os.close(orders)
        if self._deadline is not None:
            self.kill_at(self._deadline)

    def _replace_guardian(self, _: int) -> None:
        os.close(self._orders)
        self._start_guardian()

    def _reap(self) -> None:
        ended = []
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                if child := self._children.pop(found[0], None):
                    child.status = os.waitstatus_to_exitcode(found[1])
                    ended.append((child, child.status))
        for child, status in ended:
            if child.on_exit:
                child.on_exit(status)
        # Only now, so that what a failed child leaves behind could still be killed by its pid.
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
        self._latest = processes.spawn(command, environment, stdio, setpgroup=self._anchor.pid)
        # It may leave for a group of its own, as `timeout` does.
        processes.guard(self._latest)
        return self._latest

    def signal(self, number: int) -> None:
        if self._latest and self._latest.status is None:
            os.killpg(os.getpgid(self._latest.pid), number)

    def kill(self) -> None:
        self._processes.kill(self._anchor, self._latest)
        self._anchor = self._latest = None
