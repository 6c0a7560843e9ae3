"""Workers and operators that are far from the broker."""

import pytest

from tests.integration.harness import Relay, eventually
from tests.integration.roles.test_partitions import settle

pytestmark = pytest.mark.any_version


def far(lab, latency):
    api = lab.keep(Relay(lab.sandbox.port + 10000, latency=latency))
    return {"SACCTL_URL": lab.relay(latency=latency).url, "SACCTL_API": api.api}


@pytest.mark.parametrize(("workers", "operator"), [(0.2, 0), (0.1, 0.1)])
def test_distant_workers_are_healthy_and_hand_over(lab, kind, workers, operator):
    lab.declare(kind)
    for name in "ab":
        lab.worker(name, env=far(lab, workers))
    lab.load("q", "--rate", 1)
    env = far(lab, operator)
    assert lab.run("check", "q", env=env).stdout.startswith("SAC OK")
    assert "b is active" in lab.run("handover", "q", "--yes", env=env).stdout


@pytest.mark.parametrize("first", [0, 0.2])
@pytest.mark.long
def test_a_distant_group_balances_and_then_stays_still(lab, first):
    lab.declare("classic", "--partitions", 6)
    for name, latency in ("a", first), ("b", 0.2), ("c", 0.2):
        lab.worker(name, env=far(lab, latency))
    lab.load("q", "--rate", 5, "--keys", 60)
    settle(lab, 2, 2, 2)
    eventually(lambda: "0 moves" in lab.run("rebalance", "q").stdout)
