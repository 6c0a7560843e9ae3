"""What `ps` shows of a running command."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integration.harness import SACCTL, clean_environment, run


@pytest.mark.parametrize("verb", ["status", "publish", "consume"])
def test_secrets_are_blanked_and_nothing_else_is(verb):
    """C19."""
    with socket.create_server(("127.0.0.1", 0)) as mute:
        mute.settimeout(60)
        address = "{}:{}".format(*mute.getsockname())
        url, api = f"amqp://u:sé=cret@{address}", f"http://u:secret@{address}"
        handler = ["--", "echo", "--url", url, "--post", "x"] * (verb == "consume")
        words = [verb, "q", "--url", url, f"--api={api}", "--url", f"amqp://{address}", *handler]
        env = clean_environment()
        with subprocess.Popen([SACCTL, *words], env=env, stdin=subprocess.DEVNULL) as process:
            try:
                with mute.accept()[0]:
                    shown, variables = (
                        Path(f"/proc/{process.pid}/{name}").read_text().split("\0")[:-1]
                        for name in ("cmdline", "environ")
                    )
            finally:
                process.kill()
    words[3:5] = "*" * len(url.encode()), "--api=" + "*" * len(api)
    assert shown[-len(words) :] == words
    assert variables == [f"{name}={value}" for name, value in env.items()]


def after_blanking(*words, before="pass"):
    script = (
        f"import os, sys; from sacctl.host import command_line; {before}\n"
        "command_line.blank_secrets(sys.argv[1:])\n"
        "print('ctypes' in sys.modules, *open('/proc/self/cmdline').read().split('\\0')[3:-1])"
    )
    return run("-c", script, *words, program=sys.executable).stdout.strip()


def test_all_that_is_said_of_a_service_is_secret():
    shown = after_blanking("--post", "é=1", "--name", "2", "--post-header=3=4", "--post-header", 5)
    assert shown == "True --post **** --name 2 --post-header=*** --post-header *"


def test_a_command_line_without_secrets_costs_no_import():
    """C19."""
    assert after_blanking("--url", "amqp://host") == "False --url amqp://host"


def test_without_proc_it_goes_on(tmp_path):
    """C19."""
    away = f"command_line._SELF = {str(tmp_path / 'absent')!r}"
    assert after_blanking("--url", "amqp://u:p@h", before=away).endswith("amqp://u:p@h")
