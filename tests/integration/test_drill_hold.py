import pytest


@pytest.mark.any_version
def test_keys_are_held_and_resume_through_kills_and_nothing_stays(lab):
    options = "--fault", "kill", "--rounds", 2, "--workers", 2, "--seed", 1
    report = lab.json("drill", "--hold", "--batch", 5, *options)
    assert report["messages"] == report["published"]
    assert report["keys_held"] > 0 and report["keys_resumed"] > 0
    assert [each["hit"] for each in report["rounds"]] == [True, True]
    queues, exchanges = (lab.api("GET", kind, lab.vhost) for kind in ("queues", "exchanges"))
    assert [each["name"] for each in queues if each["name"].startswith("sacctl.drill.")] == []
    assert [each["name"] for each in exchanges if each["name"].startswith("sacctl.held.")] == []
