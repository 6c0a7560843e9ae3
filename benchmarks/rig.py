"""Queues, processes and clocks for the benchmark."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import requests

FOLDER = tempfile.TemporaryDirectory(prefix="sacctl-bench-")
PEER = sys.executable, str(Path(__file__).with_name("peers.py"))
_numbers = count(1)
_session = requests.Session()
_session.trust_env = False
_session.auth = "guest", "guest"


def api(method, path, **body):
    url = f"{os.environ['SACCTL_API'].split(',')[0]}/api/{path}"
    reply = _session.request(method, url, json=body or None, timeout=30)
    reply.raise_for_status()
    return reply.json() if reply.content else None


def new_file():
    return Path(FOLDER.name, str(next(_numbers)))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def run(*command, **options):
    return subprocess.run(
        list(map(str, command)), capture_output=True, **{"check": True} | options
    ).stdout


def timed(*command, **options):
    began = time.monotonic()
    run(*command, **options)
    return time.monotonic() - began


def drawn_after(text, *command):
    screen, terminal = os.openpty()
    began, shown = time.monotonic(), b""
    with subprocess.Popen(command, stdout=terminal, env=os.environ | {"TERM": "xterm"}) as process:
        while text not in shown:
            shown += os.read(screen, 65536)
        process.kill()
        return time.monotonic() - began


def peak_megabytes(*command):
    # Through a small parent, since Linux starts a child's peak at its parent's size.
    script = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return int(run(sys.executable, "-c", script, *command)) / 1024


@contextmanager
def queue(kind, messages=0, partitions=None, keys=None, is_plain=False):
    name = f"bench-{next(_numbers)}"
    group = ["--partitions", partitions] if partitions else []
    if is_plain:
        api("PUT", f"queues/%2F/{name}", durable=True, arguments={"x-queue-type": kind})
        declared = {"queues": [name]}
    else:
        declared = json.loads(run("sacctl", "declare", name, "--type", kind, "--json", *group))
    if messages:
        dealt = ["--keys", keys or messages] if keys or partitions else []
        run("sacctl", "publish", name, "--count", messages, *dealt)
    try:
        yield name
    finally:
        for each in declared["queues"]:
            api("DELETE", f"queues/%2F/{each}")


def until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(condition)
        time.sleep(0.01)
    return value


@contextmanager
def background(*command, subscribed=True):
    """Yields the process, and the file that its stdout goes to."""
    out, err = new_file(), new_file()
    with out.open("wb") as stdout, err.open("wb") as stderr:
        process = subprocess.Popen(list(map(str, command)), stdout=stdout, stderr=stderr)
    try:
        until(lambda: not subscribed or b" on" in err.read_bytes())
        yield process, out
    finally:
        process.kill()
        process.wait()


def output_rate(messages, *command):
    """Messages a second, from the first byte of output to the last, so without start-up."""
    with background(*command, subscribed=False) as (process, out):
        while not out.stat().st_size:
            if process.poll():
                raise subprocess.CalledProcessError(process.returncode, command)
            time.sleep(0.002)
        began = time.time()
        if process.wait():
            raise subprocess.CalledProcessError(process.returncode, command)
        seconds = out.stat().st_mtime - began
        out.unlink()
        return messages / seconds
