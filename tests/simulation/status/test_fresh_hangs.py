"""A consumer that has only just begun to hang, in virtual time."""

import pytest

from tests.simulation.lab import NO_LIMIT
from tests.simulation.rabbit.line import V43


def flowing(lab, prefetch=100):
    """Two applications that keep up with two messages a second."""
    lab.queue("q", "quorum", delivery_limit=NO_LIMIT)
    pair = [lab.application("q", tag, prefetch=prefetch) for tag in "ab"]
    lab.keep_sending(0.5, "q")
    lab.wait(60 + lab.chance.uniform(0, 5))
    return pair


def codes(lab):
    (status,) = lab.run("status q --json", code=None).json["queues"]
    return {each["code"]: each for each in status["findings"]}


@pytest.mark.parametrize("seed", range(12))
def test_one_is_not_outranked_once_a_report_can_show_its_hang(new_lab, seed):
    lab = new_lab(V43, seed)
    first, _ = flowing(lab)
    first.hang()
    lab.wait(13)
    assert "cannot finish first" in lab.run("handover q --force --yes --timeout 30").stdout
    assert lab.active() == "b"


def test_a_backlog_that_nobody_acks_is_not_put_down_to_a_slow_handler(new_lab):
    lab = new_lab(V43)
    first, _ = flowing(lab, prefetch=1)
    first.hang()
    lab.wait(30)
    assert "hangs" in codes(lab)["backlog-growing"]["fix"]
