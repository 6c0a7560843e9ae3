"""Running sacctl and other programs, to their end or in the background."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.integration.harness.forked import Forked, can_fork
from tests.integration.harness.waiting import eventually

ROOT = Path(__file__).parents[3]
BIN = Path(sys.executable).parent
SACCTL = str(BIN / "sacctl")
TIMEOUT = 280


def sh(script):
    return "--", "sh", "-c", script


def stream(script):
    return "--stream", *sh(script)


def clean_environment():
    kept = {name: value for name, value in os.environ.items() if not name.startswith("SACCTL_")}
    return kept | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}


def run(*args, code=0, env=None, program=SACCTL, **options):
    command, env = [program, *map(str, args)], env or clean_environment()
    if program == SACCTL and options.keys() <= {"cwd"} and can_fork(command[1:], env):
        done = _run_forked(command, env, options.get("cwd", os.getcwd()))
    else:
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        options.setdefault("stdout", subprocess.PIPE)
        done = subprocess.run(
            command, env=env, stderr=subprocess.PIPE, text=True, timeout=TIMEOUT, **options
        )
    assert "Traceback" not in done.stderr, done.stderr
    assert code is None or done.returncode == code, f"{done.returncode}\n{done.stdout}{done.stderr}"
    return done


def _run_forked(command, env, folder):
    def read(descriptor):
        with open(descriptor) as pipe:
            return pipe.read()

    (out, their_out), (err, their_err) = os.pipe(), os.pipe()
    with ThreadPoolExecutor() as readers:
        outputs = [readers.submit(read, descriptor) for descriptor in (out, err)]
        try:
            process = Forked(command, env, folder, subprocess.DEVNULL, their_out, their_err)
        finally:
            os.close(their_out)
            os.close(their_err)
        try:
            code = process.wait(TIMEOUT)
        finally:
            process.kill()
    return subprocess.CompletedProcess(command, code, *(output.result() for output in outputs))


class Process:
    """A command in the background, with its output in files."""

    def __init__(self, command, env, stem, stdout=None):
        self.out, self.err = Path(f"{stem}.out"), Path(f"{stem}.err")
        command = list(map(str, command))
        start = Forked if command[0] == SACCTL and can_fork(command[1:], env) else subprocess.Popen
        with self.out.open("ab") as out, self.err.open("wb") as err:
            self.popen = start(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=stdout or out,
                stderr=err,
                cwd=self.out.parent,
            )
        self.pid = self.popen.pid

    def said(self, *texts, times=1):
        """Wait for words on stderr. Unless they are the subject, use `Worker.wait_for`."""

        def has_said():
            ended, said = self.popen.poll() is not None, self.err.read_text()
            found = sum(said.count(text) for text in texts) >= times
            assert found or not ended, f"it ended without saying {texts}:\n{said}"
            return found

        eventually(has_said)
        return self

    def signal(self, number):
        self.popen.send_signal(number)

    def ends(self, code=0):
        assert self.popen.wait(90) == code, self.err.read_text()
        said = self.err.read_text()
        # The handler of a killed worker may have a broken pipe to complain of.
        assert (f'File "{ROOT}/sacctl/' if code < 0 else "Traceback") not in said, said

    def stop(self):
        self.signal(signal.SIGTERM)
        self.ends()

    def kill(self):
        self.popen.kill()
        self.popen.wait()
