"""The real `sacctl peek`, at work while a fault strikes."""

import asyncio
import signal
import sys
from contextlib import suppress

import msgspec

from sacctl.base.errors import Bug, CannotTell
from sacctl.drill.member import Testbed, last_words
from sacctl.host.processes import ProcessGroup, describe_exit

PATIENCE = 60.0


class _Shown(msgspec.Struct):
    messages: list[msgspec.Raw]


class Peek:
    def __init__(self, testbed: Testbed, queue: str, round_number: int) -> None:
        broker, self._group = testbed.broker, ProcessGroup(testbed.processes)
        self._stdout = testbed.folder / f"peek-{round_number}.stdout"
        self._stderr = self._stdout.with_suffix(".stderr")
        urls = ",".join(node.amqp_url(broker.vhost) for node in broker.nodes)
        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            self._child = self._group.spawn(
                [sys.executable, "-P", "-m", "sacctl", "peek", queue, "--yes", "--json"],
                testbed.environment | {"SACCTL_URL": urls},
                {0: testbed.processes.null, 1: stdout.fileno(), 2: stderr.fileno()},
            )

    async def get_ahead_by(self, seconds: float) -> None:
        """Return when the fault is due. Negative `seconds` suspend the peek for that long.

        A peek's startup is too slow and uneven to time anything by. But it prints its plan
        just before it acts, which is also where it would wait for an operator's word.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE):
                while self._child.status is None and not self._stderr.stat().st_size:
                    await asyncio.sleep(0.002)
        if seconds < 0:
            self._child.signal(signal.SIGSTOP)
            asyncio.get_running_loop().call_later(-seconds, self._child.signal, signal.SIGCONT)
        else:
            await asyncio.sleep(seconds)

    async def refusal(self) -> str | None:
        """Wait for the peek to end. Return why it showed no message, or None if it showed one."""
        try:
            async with asyncio.timeout(PATIENCE):
                status = await self._child.wait()
        except TimeoutError:
            raise CannotTell(f"a peek had not ended {PATIENCE:g} s after the fault") from None
        finally:
            self._group.kill()
        if status < 0 or status == Bug.exit_code:
            how = describe_exit(status)
            raise CannotTell(f"a peek crashed ({how}): {last_words(self._stderr)}")
        if status:
            return last_words(self._stderr).removeprefix("sacctl: ")
        shown = msgspec.json.decode(self._stdout.read_bytes(), type=_Shown)
        return None if shown.messages else "it found no message"
