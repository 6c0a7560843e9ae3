import pytest

from tests.simulation.rabbit.line import V43


def at_its_byte_limit(lab, kind, after):
    """A worker holds the head, and the queue fills that many seconds after it began to report."""
    queue = lab.queue("q", kind, max_length_bytes=1000)
    lab.policy("^q$", delivery_limit=2**31 - 1)
    lab.worker("a")
    lab.failing.update(lab.send("q", size=10))
    lab.until(lambda: queue.reports.details and queue.reports.details["messages"])
    lab.wait(after)
    lab.send("q", 4, size=250)


@pytest.mark.parametrize("command", ["peek q", "park q --id m1"])
def test_a_size_that_is_not_reported_in_time_is_not_guessed(new_lab, command):
    """C6."""
    lab = new_lab(statistics_interval=60)
    at_its_byte_limit(lab, "classic", 6)
    assert "has not reported its present size" in lab.run(command, code=5).stderr
    assert not lab.lost


@pytest.mark.parametrize("seed", range(8))
def test_a_full_queue_is_seen_in_any_phase(new_lab, kind, seed):
    lab = new_lab(V43, seed)
    at_its_byte_limit(lab, kind, seed)
    assert "could be lost" in lab.run("peek q", code=1).stderr


def test_a_policy_that_cannot_be_read_may_drop_the_head(lab, failing):
    """C6."""
    lab.queue("q")
    lab.policy("^q$", max_length=1)
    lab.worker("a")
    lab.failing.update(lab.send("q", 2))
    lab.wait(1)
    lab.run("peek q", code=5, interference=failing("policies"))
    assert not lab.lost


def test_nothing_is_parked_under_a_policy_that_cannot_be_read(lab, failing):
    lab.queue("q")
    lab.policy("parked$", message_ttl=1000)
    lab.send("q")
    lab.run("park q --yes", code=5, interference=failing("q.parked"))
    lab.wait(2)
    assert lab.bodies("q") == ["m1"]
