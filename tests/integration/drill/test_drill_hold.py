import sys

import pytest

from benchmarks.mutants import MUTANTS


@pytest.mark.any_version
def test_keys_are_held_and_resume_through_kills_and_nothing_stays(lab):
    options = "--fault", "kill", "--rounds", 2, "--workers", 2, "--seed", 1
    report = lab.json("drill", "--hold", "--batch", 5, *options)
    assert report["messages"] == report["published"]
    assert report["keys_held"] > 0 and report["keys_resumed"] > 0
    assert [each["hit"] for each in report["rounds"]] == [True, True]
    assert {(each["keys_throttled"], each["keys_slow"]) for each in report["rounds"]} == {
        (None, None)
    }
    assert report["purged"]["messages"] > 0 and report["purged"]["passed"] is False
    queues, exchanges = (lab.api("GET", kind, lab.vhost) for kind in ("queues", "exchanges"))
    assert [each["name"] for each in queues if each["name"].startswith("sacctl.drill.")] == []
    assert [each["name"] for each in exchanges if each["name"].startswith("sacctl.held.")] == []


@pytest.mark.any_version
def test_a_fault_meets_a_throttled_key_and_a_slow_one_that_are_held(lab):
    options = "--fault", "kill", "--rounds", 1, "--workers", 2, "--seed", 1, "--prefetch", 20
    report = lab.json("drill", "--hold", "--post", "--parallel", 4, "--type", "quorum", *options)
    assert report["messages"] == report["published"]
    (only,) = report["rounds"]
    assert only["hit"] and (only["keys_throttled"], only["keys_slow"]) == (1, 1)


@pytest.mark.any_version
def test_a_worker_that_goes_on_past_missing_copies_is_caught(lab):
    mutant = next(each for each in MUTANTS if each.name == "missing-copies")
    mutant.write_to(lab.folder / "mutant")
    command = "-I", "-m", "sacctl", "drill", "--seed", 1, "--workers", 2, *mutant.drill.split()
    environment = {"PYTHONPATH": str(lab.folder / "mutant"), "TMPDIR": str(lab.folder)}
    done = lab.run(*command, program=sys.executable, env=environment, code=1)
    assert "A worker passed them." in done.stdout
