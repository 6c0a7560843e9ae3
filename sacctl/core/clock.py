"""The clock that leases run on."""

import time
from functools import partial

# Unlike the monotonic clock, Linux's boot time goes on while the machine is suspended.
clock = partial(time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
