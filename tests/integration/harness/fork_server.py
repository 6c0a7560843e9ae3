"""Imports sacctl once, and forks a process for each command. `forked.py` is the other side.

Imports take most of a short command's CPU time, and the tests run thousands of commands.
"""

import gc
import json
import os
import pkgutil
import signal
import socket
import sys
import threading
from contextlib import suppress
from importlib import import_module

import sacctl
from sacctl.cli.main import main

LOADED_ON_FIRST_USE = "typer._adapters", "pydantic.plugin._loader", "rich.table", "encodings.idna"


def preload():
    for module in pkgutil.walk_packages(sacctl.__path__, "sacctl."):
        if module.name.split(".")[1] not in ("__main__", "drill", "sandbox"):
            import_module(module.name)
    for name in LOADED_ON_FIRST_USE:
        with suppress(ImportError):
            import_module(name)
    gc.freeze()  # A collection would copy every page into each child.


def watch(pid, caller):
    """Report its start and its end. Its id stays taken until the caller has hung up."""

    def report():
        with suppress(OSError):
            caller.send(b"%d" % pid)
            end = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
            caller.send(b"%d" % (end.si_status if end.si_code == os.CLD_EXITED else -end.si_status))

    threading.Thread(target=report).start()
    with suppress(OSError):
        caller.recv(1)
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def become(request, stdio):
    for number, descriptor in enumerate(stdio):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.argv[:], environment, folder = json.loads(request)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    # Python looked at the server's streams when it made these.
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115


def serve(requests):
    """Returns only in a process that is to run a command."""
    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, 2**18, 4)
        if not request:
            sys.exit()
        if os.fork() == 0:
            break
        for descriptor in descriptors:
            os.close(descriptor)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    requests.close()
    caller, *stdio = descriptors
    if pid := os.fork():
        for descriptor in stdio:
            os.close(descriptor)
        watch(pid, socket.socket(fileno=caller))
        os._exit(0)
    os.close(caller)
    become(request, stdio)


if __name__ == "__main__":
    preload()
    serve(socket.socket(fileno=int(sys.argv[1])))
    main()
