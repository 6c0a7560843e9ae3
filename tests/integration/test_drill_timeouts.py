"""`drill --consumer-timeout`, which each version of RabbitMQ takes in its own way."""

import pytest

TIMEOUT = "--consumer-timeout", "1s"


@pytest.mark.rabbitmq(before="3.12")
def test_an_old_broker_has_no_timeout_for_one_queue(lab):
    assert "--broker-config" in lab.run("drill", *TIMEOUT, code=2).stderr


@pytest.mark.rabbitmq(since="4.3")
def test_a_classic_queue_has_none(lab):
    assert "--type quorum" in lab.run("drill", *TIMEOUT, code=2).stderr


@pytest.mark.rabbitmq(since="3.12")
def test_a_failing_message_times_out_and_keeps_its_place(lab):
    options = "--type", "quorum", "--fault", "kill", "--rounds", 1, "--workers", 2
    drill = "drill", *options, *TIMEOUT, "--fail-for", "4s"
    if lab.version >= (4, 3):
        report = lab.json(*drill)
    else:
        advice = lab.run(*drill, code=2).stderr
        try:
            lab.shell(advice[advice.index("rabbitmqctl") :])
            report = lab.json(*drill)
        finally:
            lab.evaluate("application:set_env(rabbit, channel_tick_interval, 60000).")
    # The drill's handover and its kill account for two.
    assert len(report["failovers"]) > 3
