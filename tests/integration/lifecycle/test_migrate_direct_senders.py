"""What leads to a queue by name keeps it from being migrated or deleted."""

from contextlib import closing

import pytest

from tests.integration.harness import Lab, eventually
from tests.integration.traffic import UNWATCHED, bodies, plain_queue, topology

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


def test_federation_carries_no_replay_to_the_other_side(lab, tmp_path):
    """C10. The vhost of `lab` is downstream, and federates every exchange that it can."""
    with closing(Lab(lab.sandbox, tmp_path)) as upstream:
        link = {"uri": f"amqp://guest:guest@/{upstream.vhost}"}
        lab.api("PUT", "parameters", "federation-upstream", lab.vhost, "up", value=link)
        policy = {"pattern": r"^(?!amq\.).*", "apply-to": "exchanges"}
        everything = {"federation-upstream-set": "all"}
        lab.api("PUT", "policies", lab.vhost, "all", definition=everything, **policy)

        def replay(side, body):
            side.send(body, queue="q.parked")
            side.run("replay", "q", "--yes")

        for side in lab, upstream:
            for queue in "q", "q.parked":
                side.declare(queue=queue)
        replay(lab, b"down")
        # Once a later binding has reached the upstream, so has the one of that replay.
        (ours,) = (e for e in lab.api("GET", "exchanges", lab.vhost) if "replay" in e["name"])
        with lab.channel() as channel:
            channel.queue_declare("witness", durable=True)
            channel.queue_bind("witness", ours["name"], "witness")
        keys = eventually(
            lambda: {
                b["routing_key"]
                for b in upstream.api("GET", "bindings", upstream.vhost)
                if b["source"] == ours["name"]
            }
        )
        assert keys == {"witness"}
        with lab.channel() as channel:
            channel.queue_delete("witness")
        eventually(
            lambda: (
                not upstream.api(
                    "GET", "exchanges", upstream.vhost, ours["name"], "bindings", "source"
                )
            )
        )
        replay(upstream, b"up")
        assert (bodies(upstream), bodies(lab)) == ([b"up"], [b"down"])
        lab.api("DELETE", "policies", lab.vhost, "all")
