"""Signals that come while the event loop closes, or after that."""

import signal
import subprocess
import sys

PROGRAM = """
import asyncio, signal, socket
from sacctl.host import loop

def close(self, real=socket.socket.close):
    real(self)
    signal.raise_signal(signal.SIGTERM)

async def with_own_handler():
    loop.on_stop_signal(lambda _: None)
    socket.socket.close = close  # The loop closes sockets of its own as it ends.

loop.run({main})
signal.raise_signal(signal.SIGTERM)
"""


def end_of(main):
    done = subprocess.run([sys.executable, "-c", PROGRAM.format(main=main)], capture_output=True)
    return done.returncode, done.stderr.decode()


def test_a_program_that_handles_stop_signals_exits_undisturbed_by_more():
    assert end_of("with_own_handler()") == (0, "")


def test_any_other_program_can_still_be_stopped_after_its_loop():
    assert end_of("asyncio.sleep(0)") == (-signal.SIGTERM, "")
