"""Child processes that cannot outlive this one."""

import asyncio
import json
import os
import signal
import sys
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

    def __init__(self, folder: str | None = None) -> None:
        self._children: dict[int, Child] = {}
        self._groups: set[int] = set()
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
        anchor = self.spawn(["/bin/sh", "-c", "read -r _"], {}, stdio, setpgroup=0)
        self.guard(anchor)
        return anchor

    def guard(self, child: Child) -> None:
        self._groups.add(child.pid)
        self._inform()

    def kill_group(self, group: int) -> None:
        if group in self._groups:
            guardian.kill_groups([group])
            self._groups.remove(group)
            self._inform()

    def kill_at(self, deadline: float) -> None:
        """Have every group killed at this monotonic time, unless a later one is set before."""
        self._deadline = deadline
        self._inform()

    def dismiss_guardian(self) -> None:
        self._guardian.on_exit = None
        self._guardian.signal(signal.SIGKILL)

    async def close(self) -> None:
        if self._groups:
            guardian.kill_groups(self._groups)
        self._groups.clear()
        self.dismiss_guardian()
        with suppress(TimeoutError):
            async with asyncio.timeout(5):
                for child in list(self._children.values()):
                    await child.wait()

    def _start_guardian(self) -> None:
        orders, self._orders = os.pipe()
        stdio = {0: orders, 1: self.null, 2: self.null}
        command = [sys.executable, "-P", guardian.__file__, str(os.getpid())]
        self._guardian = self.spawn(command, os.environ, stdio, setsid=True)
        self._guardian.on_exit = self._replace_guardian
        os.close(orders)
        self._inform()

    def _replace_guardian(self, _: int) -> None:
        os.close(self._orders)
        self._start_guardian()

    def _inform(self) -> None:
        line = json.dumps([list(self._groups), self._folder, self._deadline]) + "\n"
        with suppress(BrokenPipeError):  # Its replacement will be told.
            os.write(self._orders, line.encode())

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


class Group:
    """Processes that are killed together, with all that they started."""

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._anchor: Child | None = None

    def spawn(
        self, command: Sequence[str], environment: Environment, stdio: Mapping[int, int]
    ) -> Child:
        if self._anchor is None or self._anchor.status is not None:
            self.kill()
            self._anchor = self._processes.open_group()
        return self._processes.spawn(command, environment, stdio, setpgroup=self._anchor.pid)

    def signal(self, number: int) -> None:
        if self._anchor:
            with suppress(ProcessLookupError):
                os.killpg(self._anchor.pid, number)

    def kill(self) -> None:
        if self._anchor:
            self._processes.kill_group(self._anchor.pid)
            self._anchor = None
