"""`drill --consumer-timeout`, which each version of RabbitMQ takes in its own way."""

import json

import pytest

from tests.integration.harness import eventually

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


NEAR_THE_LIMIT = (
    *("--type", "quorum", "--app-defaults", "--consumer-timeout", "500ms", "--fail-for", "45s"),
    *("--prefetch", 5, "--workers", 2, "--fault", "handover", "--rounds", 1),
)


@pytest.mark.long
@pytest.mark.rabbitmq(since="4.3")
@pytest.mark.parametrize("tags", ["policymaker", "management"])
def test_workers_that_stop_short_of_the_limit_are_let_in_again_or_counted(lab, tags):
    login = lab.user(tags, ".*", ".*", ".*")
    drill = lab.start("drill", *NEAR_THE_LIMIT, "--json", env=login)
    eventually(lambda: "sacctl.limit." in str(lab.api("GET", "exchanges", lab.vhost)), 120)

    def close_the_holder():
        rows = lab.api("GET", "consumers", lab.vhost)
        holders = [
            r for r in rows if r["queue"]["name"].startswith("sacctl.drill.") and r["active"]
        ]
        if len(holders) == 1 and holders[0]["channel_details"]:
            lab.api("DELETE", "connections", holders[0]["channel_details"]["connection_name"])
            return True
        return False

    eventually(close_the_holder)
    drill.ends(0 if tags == "policymaker" else 5)
    report = json.loads(drill.out.read_text())
    assert report["most_returns"] >= 13 and report["lost"] == 0
    assert report["limit_lifted"] if tags == "policymaker" else "still queued" in report["reason"]
    assert lab.api("GET", "policies", lab.vhost) == []
