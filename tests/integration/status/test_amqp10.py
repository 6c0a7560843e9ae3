"""Consumers that speak AMQP 1.0, whose rows name no connection and count nothing."""

import pytest

from tests.integration.harness import eventually
from tests.integration.traffic import amqp10

pytestmark = pytest.mark.rabbitmq(since="4.0")


def with_standbys(lab, count):
    def has_them():
        status = lab.status(code=None)
        return status["active"] and len(status["standbys"]) + status["unlisted"] == count and status

    return eventually(has_them)


def test_healthy_ones_are_ok_also_after_a_failover(lab, kind):
    lab.declare(kind)
    first, *_ = (amqp10(lab, "receive", "q") for _ in range(3))
    lab.load("q", "--rate", 5)
    status = with_standbys(lab, 2)
    assert (status["active"]["name"], status["active"]["prefetch"]) == ("0", None)
    assert status["findings"] == [] and "does not count its acks" in str(status["unknown"])
    first.kill()  # A classic queue goes on listing it, as active.
    assert with_standbys(lab, 1)["findings"] == []
    assert "SAC OK - q: an active consumer, and 1 standby" in lab.run("check", "q").stdout


def test_one_that_gets_nowhere_is_unknown_and_cannot_be_closed(lab):
    lab.declare()
    amqp10(lab, "release", "q")
    amqp10(lab, "receive", "q")
    lab.send(b"for ever")
    line = eventually(
        lambda: (done := lab.run("check", "q", "--stuck-after", 10, code=None)).returncode and done
    )
    assert line.returncode == 3 and "no message was seen to leave" in line.stdout
    shown = lab.run("status", "q", "--stuck-after", 10).stdout
    roles = [row.split()[0] for row in shown.splitlines()[1:] if "AMQP 1.0 link 0" in row]
    assert shown.startswith("UNKNOWN") and roles == ["active", "standby"]
    refusal = lab.run("handover", "q", "--force", "--yes", code=1).stderr
    assert "--force cannot close it" in refusal


def test_its_credit_is_no_prefetch_that_differs(lab):
    lab.declare("quorum")
    lab.plain("theirs", prefetch=5)
    amqp10(lab, "receive", "q")
    assert with_standbys(lab, 1)["findings"] == []
