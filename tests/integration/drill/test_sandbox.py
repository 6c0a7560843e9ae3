import os
import signal
import subprocess

import psutil
import pytest

from tests.integration.harness import (
    BIN,
    ROOT,
    SACCTL,
    Process,
    clean_environment,
    eventually,
    is_gone,
    run,
)
from tests.integration.harness.manual import Reader

pytestmark = pytest.mark.any_version


@pytest.fixture
def env(tmp_path_factory):
    return clean_environment() | {"TMPDIR": str(tmp_path_factory.mktemp("t"))}


@pytest.mark.quick
def test_the_demo_ends_with_a_verified_failover(env, kind):
    done = run("sandbox", "--", ROOT / "examples/failover.sh", kind, env=env)
    last = done.stdout.splitlines()[-1]
    assert last.startswith("OK  1,000 messages, 0 lost, 0 reordered") and "1 failover" in last


def test_passes_on_the_exit_code_and_hides_other_brokers(env):
    elsewhere = {"SACCTL_PROFILE": "production", "SACCTL_PASSWORD": "x", "RABBITMQ_NODE_PORT": "1"}
    script = (
        "sacctl declare q && rabbitmqctl -q list_queues name; setsid sleep 999 & echo $!; exit 42"
    )
    done = run("sandbox", "--", "sh", "-c", script, env=env | elsewhere, code=42)
    *_, queue, stray = done.stdout.splitlines()
    assert queue == "q" and is_gone(int(stray))


@pytest.mark.parametrize(
    ("moment", "number"),
    [("starting", signal.SIGINT), ("is up", signal.SIGINT), ("is up", signal.SIGKILL)],
)
def test_leaves_no_process_or_file(env, tmp_path, moment, number):
    sandbox = Process([SACCTL, "sandbox", "--", "sleep", "999"], env, tmp_path / "s").said(moment)

    def family():
        children = psutil.Process(sandbox.pid).children(recursive=True)
        return any(child.name() == "beam.smp" for child in children) and children

    children = eventually(family)
    sandbox.signal(number)
    sandbox.ends(130 if number == signal.SIGINT else -number)
    eventually(lambda: all(is_gone(child.pid) for child in children))
    eventually(lambda: not os.listdir(env["TMPDIR"]))


def test_says_why_a_broker_does_not_start(env, tmp_path):
    (tmp_path / "conf").write_text("no.such.setting = 1\n")
    done = run("sandbox", "--broker-config", tmp_path / "conf", "--", "true", env=env, code=3)
    assert "no.such.setting" in done.stderr
    assert "only inside a sandbox" in run("node", "stop", code=2).stderr


def test_a_cluster_starts_afresh_before_it_gives_up(env, tmp_path):
    # The nodes end at once, where real ones with a bad setting would take minutes in all.
    (tmp_path / "rabbitmq-server").write_text("#!/bin/sh\necho BOOT FAILED on purpose\n")
    (tmp_path / "rabbitmq-server").chmod(0o700)
    env |= {"PATH": f"{tmp_path}:{env['PATH']}"}
    said = run("sandbox", "--nodes", 3, "--", "true", env=env, code=3).stderr
    assert said.count("start afresh") == 2 and "on purpose" in said


@pytest.mark.parametrize(("installer", "source"), [("pip", "wheel"), ("uv", "git")])
@pytest.mark.long
def test_an_installed_copy_runs_the_first_run(env, tmp_path, installer, source):
    def call(*command):
        subprocess.run(list(map(str, command)), check=True, cwd=tmp_path, env=env)

    package = f"git+file://{ROOT}"
    if source == "wheel":
        call(BIN / "pip", "wheel", "--quiet", "--no-deps", ROOT)
        (package,) = tmp_path.glob("*.whl")
    call(BIN / "python", "-m", "venv", "venv")
    pip = [BIN / "uv", "pip"] if installer == "uv" else ["venv/bin/pip"]
    call(*pip, "install", "--quiet", *(["--python", "venv"] if installer == "uv" else []), package)
    env = env | {"PATH": f"{tmp_path / 'venv/bin'}:{env['PATH']}"}
    page = run("docs", "first-run", program=tmp_path / "venv/bin/sacctl", env=env, cwd=tmp_path)
    assert "$ sacctl sandbox" in page.stdout
    reader = Reader(env, tmp_path)
    try:
        reader.follow(page.stdout)
    finally:
        reader.kill()
