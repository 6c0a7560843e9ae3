"""A worker's end of `--listen`. Clients talk to a separate process, never to the worker."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

from sacctl.base.text import Say, json_line, warning
from sacctl.worker.logic.tally import Vitals

BETWEEN_ANSWERS = 0.1


async def keep_serving(
    server: socket.socket, name: str, vitals: Callable[[], Vitals], say: Say
) -> None:
    while True:
        try:
            await _answer_server(server, name, vitals)
        except OSError as error:
            say(warning(f"--listen is not served: {error.strerror}; trying again"))
        else:
            say(warning("the server of --listen has ended; starting another"))
        await asyncio.sleep(1)


async def _answer_server(server: socket.socket, name: str, vitals: Callable[[], Vitals]) -> None:
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-Pm", "sacctl.worker.health_server", str(server.fileno()), name],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                pass_fds=[server.fileno()],
                env={k: v for k, v in os.environ.items() if not k.startswith("SACCTL_")},
                start_new_session=True,
            )
        ours.setblocking(False)
        loop = asyncio.get_running_loop()
        try:
            with suppress(ConnectionError):
                while await loop.sock_recv(ours, 1):
                    await loop.sock_sendall(ours, json_line(vitals()))
                    await asyncio.sleep(BETWEEN_ANSWERS)
        finally:
            process.kill()
            process.wait()
