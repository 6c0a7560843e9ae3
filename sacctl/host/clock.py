"""The program's clocks, and polling with a deadline.

Commands take their time from the event loop, so tests can run them on a loop with virtual time.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from functools import partial

# Unlike the loop's clock, Linux's boot time goes on while the machine is suspended.
clock = partial(time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
"""The clock that leases run on."""


def monotonic() -> float:
    return asyncio.get_running_loop().time()


def unix_time() -> float:
    """The time of day, to compare with the broker's timestamps."""
    return time.time() + monotonic() - time.monotonic()


async def polling(patience: float, pause: float) -> AsyncIterator[None]:
    """Yield at once, and again after each pause. Code after the loop is for a timeout."""
    deadline = monotonic() + patience
    yield
    while (left := deadline - monotonic()) > 0:
        await asyncio.sleep(min(pause, left))
        yield
