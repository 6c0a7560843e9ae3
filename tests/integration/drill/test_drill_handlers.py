import json
import sys

import pytest

from benchmarks.mutants import MUTANTS

ONE_ROUND = "--rounds", 1, "--workers", 2, "--seed", 1


def test_batches_keep_their_order_through_a_kill(lab):
    options = "--batch", 10, "--parallel", 3, "--warm", "--type", "quorum", "--fault", "kill"
    report = lab.json("drill", *options, *ONE_ROUND, "--messages", 1000)
    assert report["messages"] == report["published"] and report["rounds"][0]["hit"]
    assert report["failed_batches"] > 0 and report["partial_batches"] > 0


@pytest.mark.any_version
def test_a_frozen_workers_request_is_no_overlap(lab):
    report = lab.json("drill", "--post", "--fault", "freeze", *ONE_ROUND)
    assert report["messages"] == report["published"] and report["rounds"][0]["hit"]
    # On a machine that stands still, the freeze can find no request open.
    assert report["overlaps"] == 0 and report["requests_left_open"] in (0, 1)


@pytest.mark.any_version
def test_a_worker_that_acks_a_failed_batch_is_caught(lab):
    mutant = next(each for each in MUTANTS if each.name == "failed-batch")
    mutant.write_to(lab.folder / "mutant")
    command = "-I", "-m", "sacctl", "drill", "--seed", 1, "--json", *mutant.drill.split()
    environment = {"PYTHONPATH": str(lab.folder / "mutant"), "TMPDIR": str(lab.folder)}
    done = lab.run(*command, program=sys.executable, env=environment, code=1)
    assert json.loads(done.stdout)["lost"] > 0
    assert "--batch 10" in done.stderr.partition("To repeat this drill")[2]
