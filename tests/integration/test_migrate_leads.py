"""What leads to a queue by name keeps it from being migrated or deleted."""

import pytest

from tests.integration.traffic import UNWATCHED, plain_queue, topology

pytestmark = pytest.mark.broker(plugins=["rabbitmq_shovel", "rabbitmq_federation"])
MIGRATE = "migrate", "old", "q", "--yes", *UNWATCHED
TO_OLD = {"dead-letter-exchange": "", "dead-letter-routing-key": "old"}
AS_ARGUMENTS = {f"x-{key}": value for key, value in TO_OLD.items()}


def test_each_is_named_and_nothing_changes(lab):
    plain_queue(lab, **{"x-dead-letter-exchange": "amq.fanout"})
    with lab.channel() as channel:
        channel.queue_declare("by-argument", durable=True, arguments=AS_ARGUMENTS)
        channel.queue_declare("by-key", durable=True, arguments={"x-dead-letter-exchange": ""})
        channel.queue_bind("by-key", "amq.fanout")
        channel.queue_declare("inbox", durable=True)
    lab.api("PUT", "policies", lab.vhost, "by-policy", pattern="^wait", definition=TO_OLD)
    uri = f"amqp://guest:guest@/{lab.vhost}"
    shovel = {"src-uri": uri, "src-queue": "inbox", "dest-uri": uri, "dest-queue": "old"}
    shovel["dest-queue-args"] = {"x-dead-letter-exchange": "amq.fanout"}
    lab.api("PUT", "parameters", "shovel", lab.vhost, "idle", value=shovel)
    before = topology(lab)
    for command in MIGRATE, ("delete", "old", "--yes"):
        said = lab.run(*command, code=1).stderr
        assert all(f"'{name}'" in said for name in ("by-argument", "by-key", "by-policy", "idle"))
        assert "guest" not in said
    assert topology(lab) == before
    lab.api("DELETE", "parameters", "shovel", lab.vhost, "idle")
    assert "will be lost" in lab.run("delete", "old", "--yes", "--force").stderr


def test_a_queue_that_retries_into_itself_needs_another_key(lab):
    plain_queue(lab, **AS_ARGUMENTS)
    assert "--arg x-dead-letter-routing-key=q" in lab.run(*MIGRATE, code=1).stderr
    lab.run(*MIGRATE, "--arg", "x-dead-letter-routing-key=q", "--dry-run")
    lab.run("delete", "old", "--yes")


def test_a_federated_queue_is_refused_unless_forced(lab):
    plain_queue(lab)
    federated = {"federation-upstream-set": "all"}
    lab.api("PUT", "policies", lab.vhost, "far", pattern="^old$", definition=federated)
    assert "'far' federates it" in lab.run(*MIGRATE, code=1).stderr
    assert "'far'" in lab.json(*MIGRATE, "--force", "--dry-run")["by_name"][0]
