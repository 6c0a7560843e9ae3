"""A forked sacctl has to act as the installed command does."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integration.harness import SACCTL, Process, clean_environment, eventually, is_gone, run
from tests.integration.harness.forked import Forked


@pytest.fixture(autouse=True)
def forking(monkeypatch):
    monkeypatch.delenv("COLD_START", raising=False)


@pytest.mark.parametrize("args", [["--version"], ["verify", "zürich"], ["verify", "log", "--json"]])
def test_it_gives_the_same_output_and_exit_code(tmp_path, monkeypatch, args):
    (tmp_path / "log").touch()
    forked = run(*args, code=None, cwd=tmp_path)
    monkeypatch.setenv("COLD_START", "1")
    assert vars(forked) == vars(run(*args, code=None, cwd=tmp_path))


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_it_has_its_own_variables_and_takes_signals(tmp_path, number, code):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        mute.settimeout(60)
        env = clean_environment() | {"SACCTL_URL": "amqp://{}:{}".format(*mute.getsockname())}
        process = Process([SACCTL, "publish", "q"], env, tmp_path / "publish")
        with mute.accept()[0]:
            assert isinstance(process.popen, Forked) and process.popen.poll() is None
            process.signal(number)
            process.ends(code)
    eventually(lambda: is_gone(process.pid))


def test_one_thread_may_kill_it_while_another_waits(tmp_path):
    os.mkfifo(tmp_path / "log")
    process = Process([SACCTL, "verify", "log"], clean_environment(), tmp_path / "verify")
    with ThreadPoolExecutor() as threads, open(tmp_path / "log", "w"):
        waits = [threads.submit(process.popen.wait, 30) for _ in range(3)]
        process.kill()
    assert [wait.result() for wait in waits] == [-signal.SIGKILL] * 3
