import pytest

from tests.integration.harness import ROOT
from tests.integration.test_partitions import settle

pytestmark = pytest.mark.any_version

RELEASE = "355ca6e"


def test_released_and_new_workers_share_a_group_through_a_rolling_upgrade(lab, kind):
    lab.shell(f"set -o pipefail; mkdir old; git -C '{ROOT}' archive {RELEASE} sacctl | tar -xC old")
    released = {"PYTHONPATH": str(lab.folder / "old")}
    assert "freeze" not in lab.run("node", "--help", env=released).stdout
    lab.declare(kind, "--partitions", 6)
    old = [
        lab.worker(f"old{index}", "--", "true", env=released, events=False) for index in range(2)
    ]
    lab.load("q", "--rate", 100, "--keys", 60)
    for index, worker in enumerate(old):
        new = lab.worker(f"new{index}", "--", "true")
        settle(lab, 2, 2, 2)
        lab.run("wait", "q", "--standbys", 2, env=released)
        new.handles(10)
        worker.handles(10).stop()
    settle(lab, 3, 3)
    assert lab.verify_load("--strict")["sequences"] == 60
