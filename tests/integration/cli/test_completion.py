"""TAB in real shells, with the scripts in completions/."""

import os
import select
import subprocess

import pytest

from tests.integration.harness import ROOT, eventually

pytestmark = pytest.mark.any_version

SCRIPTS = ROOT / "completions"
SHELLS = {
    "bash": (["bash", "--norc", "-i"], f"source {SCRIPTS}/sacctl.bash"),
    "zsh": (["zsh", "-f", "-i"], f"fpath=({SCRIPTS} $fpath); autoload compinit; compinit -u -D"),
    "fish": (["fish", "--no-config", "-i"], f"source {SCRIPTS}/sacctl.fish"),
}


def complete(lab, shell, typed):
    """The words of the command line after a TAB."""
    command, setup = SHELLS[shell]
    screen, terminal = os.openpty()
    env = lab.env | {"TERM": "xterm", "HOME": str(lab.folder), "XDG_CONFIG_HOME": str(lab.folder)}
    words = lab.folder / "words"
    words.unlink(missing_ok=True)
    stdio = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    process = subprocess.Popen(["setsid", "-c", *command], env=env, cwd=lab.folder, **stdio)

    def until(path):
        while select.select([screen], [], [], 0)[0]:
            os.read(screen, 65536)
        return path.exists() and path.read_text().endswith("\n")

    try:
        ready = lab.folder / f"ready-{process.pid}"
        os.write(screen, f"{setup}; echo > {ready}\n".encode())
        eventually(lambda: until(ready))
        # Ctrl-A and Ctrl-E turn the completed line into one that prints its words.
        os.write(screen, f"{typed}\t\x01printf '%s\\n' \x05 > words\n".encode())
        eventually(lambda: until(words))
    finally:
        process.kill()
        process.wait()
    return words.read_text().splitlines()


@pytest.mark.parametrize("shell", SHELLS)
def test_offers_queues_profiles_and_workers(lab, shell):
    for queue in "orders", "zürich [eu]", "evil $(touch owned) \\$(touch owned)":
        lab.declare(queue=queue)
    lab.worker("worker-one", queue="orders")
    lab.api("PUT", "queues", lab.vhost, "plain", durable=True)
    (lab.folder / "sacctl").mkdir()
    (lab.folder / "sacctl/config.toml").write_text("[staging]\n")
    lab.api("PUT", "vhosts", f"{lab.vhost}-other")
    for typed, word in [
        ("sacctl hando", "handover"),
        ("sacctl status ord", "orders"),
        ("sacctl status z", "zürich [eu]"),
        ("sacctl fix pla", "plain"),
        ("sacctl check --ignore crash", "crash-loop"),
        (f"sacctl status --vhost {lab.vhost}-", f"{lab.vhost}-other"),
        ("sacctl status --profile st", "staging"),
        ("sacctl handover orders --to w", "worker-one"),
    ]:
        # It gives up after half a second, which a busy machine can use up.
        eventually(lambda typed=typed, word=word: complete(lab, shell, typed)[-1] == word)
    complete(lab, shell, "sacctl status ev")
    assert not (lab.folder / "owned").exists()
    lab.api("DELETE", "vhosts", f"{lab.vhost}-other")
