"""A sacctl process that `fork_server.py` starts, with the methods of a `subprocess.Popen`."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from functools import cache
from multiprocessing import connection
from pathlib import Path


def can_fork(args, env):
    """Not where the start of Python itself could matter. COLD_START=1 turns forking off."""

    def read_at_start(variables):
        return {
            name: value
            for name, value in variables.items()
            if name.startswith(("PYTHON", "LANG", "LC_", "LD_", "TZ"))
        }

    return (
        not os.environ.get("COLD_START")
        and args[:1] not in (["drill"], ["sandbox"])
        and read_at_start(env) == read_at_start(os.environ)
    )


@cache
def _server():
    """It ends with this process, when its socket closes."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        program = Path(__file__).with_name("fork_server.py")
        process = subprocess.Popen(
            [sys.executable, "-P", program, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
        )
    return ours, process


class Forked:
    def __init__(self, args, env, cwd, stdin, stdout, stderr):
        """Each stream is a file, a descriptor or DEVNULL."""
        self.args, self.returncode, self._lock = args, None, threading.Lock()
        self._news, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        weakref.finalize(self, self._news.close)
        with theirs, open(os.devnull, "r+b") as null:
            streams = [
                null if each == subprocess.DEVNULL else each for each in (stdin, stdout, stderr)
            ]
            descriptors = [
                each if type(each) is int else each.fileno() for each in (theirs, *streams)
            ]
            request = json.dumps([args, env, str(cwd)]).encode()
            socket.send_fds(_server()[0], [request], descriptors)
        self.pid = self._next_number()

    def _next_number(self):
        number = self._news.recv(32)
        assert number, "the fork server has failed. COLD_START=1 runs the tests without it"
        return int(number)

    def poll(self, timeout=0):
        if self.returncode is None and connection.wait([self._news], timeout):
            with self._lock:
                if self.returncode is None:  # Another thread may have been waiting too.
                    self.returncode = self._next_number()
                    self._news.shutdown(socket.SHUT_RDWR)
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        with self._lock:  # Once we have hung up, the id may be another process's.
            if self.returncode is None:
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
