"""What a name stands for, and which broker it is on."""

import pytest

from sacctl.broker import failures
from tests.simulation.rabbit.node import Exchange

ON_A_GROUP = "status h", "wait h", "publish h --count 1 --yes", "delete h", "replay h", "peek h"


def their_queues(lab, *numbers):
    lab.node.exchanges["h"] = Exchange("x-consistent-hash")
    for number in numbers:
        lab.queue(f"h.{number}", bind=("h", "1"))


@pytest.mark.parametrize("numbers", [(0, 1, 3), (0, 1, 2)])
def test_no_command_takes_an_applications_numbered_queues_for_a_group(lab, numbers):
    """C21."""
    their_queues(lab, *numbers)
    for command in ON_A_GROUP:
        assert "are no group" in lab.run(command, code=4).stderr, command
    with pytest.raises(AssertionError, match="there is no queue 'h'"):
        lab.worker("a", "h")


def test_a_gap_is_refused_without_the_api_too(lab, failing):
    """C21."""
    their_queues(lab, 0, 1, 3)
    for command in ON_A_GROUP:
        assert "'h.2' is missing" in lab.run(command, 4, failing("")).stderr, command


def test_another_broker_is_named_and_its_queues_are_unknown(new_lab, caplog):
    """C22."""
    lab = new_lab((2, 9, 0))
    lab.node.product, lab.node.platform = "LavinMQ", "Crystal 1.18"
    failures._warn_once.cache_clear()
    lab.queue("q")
    lab.send("q")
    (status,) = lab.run("status q --json", code=None).json["queues"]
    assert status["type"] is None and "is LavinMQ, not RabbitMQ" in str(status["unknown"])
    assert "delivery limit" in lab.run("peek q", code=5).stderr
    assert "not RabbitMQ" in lab.run("delete q --force", code=3).stderr
    assert "before RabbitMQ 4.0" not in lab.run("declare d --arg x-delivery-limit=-1", None).stderr
    assert caplog.text.count("warning: this broker is LavinMQ 2.9.0, not RabbitMQ") == 1


def test_a_rabbitmq_under_another_name_is_rabbitmq():
    assert failures.other_product({"product": "Our Bus", "platform": "Erlang/OTP 27"}) is None
