"""Where versions of RabbitMQ differ, the broker does what sacctl expects of it."""

import json

import pytest

from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.queues import Queue
from tests.integration.harness import eventually

pytestmark = pytest.mark.each_version

MIGRATE = "migrate", "old", "q", "--watch-for", 0


def bound_queue(lab, kind="classic", **arguments):
    lab.theirs(kind, "old", **arguments)
    with lab.channel() as channel:
        channel.queue_bind("old", "amq.topic", "#")


@pytest.mark.rabbitmq(before="4.0")
def test_a_mirrored_queue_is_a_hazard_whose_fix_is_a_quorum_queue(lab):
    lab.theirs("classic", queue_mode="lazy", max_length=9, overflow="reject-publish-dlx")
    lab.api("PUT", "policies", lab.vhost, "ha", pattern="^q", definition={"ha-mode": "all"})
    found = lab.findings()["mirrored"]
    assert "ha-mode" in found["message"]
    lab.fix(found)
    assert lab.status("q-v2")["type"] == "quorum"
    assert lab.findings("q-v2").keys() == {"no-consumer"}
    assert lab.api("GET", "queues", lab.vhost, "q-v2")["arguments"]["x-max-length"] == 9


@pytest.mark.parametrize("kind_of_old", ["classic", "quorum"])
@pytest.mark.rabbitmq(before="4.3")
def test_a_new_classic_queue_keeps_the_consumer_timeout(lab, kind_of_old):
    bound_queue(lab, kind_of_old, consumer_timeout=60000)
    plan = lab.json(*MIGRATE, "--type", "classic", "--dry-run")
    assert (plan["arguments"]["x-consumer-timeout"], plan["left_behind"]) == (60000, [])


def test_a_migration_carries_over_only_what_the_new_queue_accepts(lab):
    bound_queue(lab, "quorum", consumer_timeout=60000, queue_leader_locator="client-local")
    plan = lab.json(*MIGRATE, "--type", "classic", "--dry-run")
    assert len(plan["left_behind"]) == 1 - ((4, 0) <= lab.version < (4, 3))
    with lab.channel() as channel:
        channel.queue_declare("q", durable=True, arguments=plan["arguments"])


@pytest.mark.parametrize("limit", [None, -1])
def test_how_often_a_quorum_queue_delivers_a_message(lab, limit):
    arguments = {} if limit is None else {"delivery_limit": limit}
    lab.theirs("quorum", **arguments)
    queue = Queue("q", lab.vhost, "quorum", {"x-delivery-limit": limit})
    returns = Behaviour(queue, lab.version).delivery_limit
    lab.send(b"first", b"second")
    expected = [b"first"] * 23 if returns is None else [b"first"] * (returns + 1) + [b"second"]
    for body in expected:
        holder = lab.plain("holder", reply=None)
        assert eventually(lambda holder=holder: holder.bodies) == [body]
        holder.kill()


def test_a_worker_that_may_only_read_never_passes_a_migration(lab):
    """4.2.6 and 4.3.0 refuse to tell it whether the migration's mark is there."""
    bound_queue(lab)
    lab.send(b"first", queue="old")
    lab.start(*MIGRATE, "--yes").said("nobody consumes 'old'")
    lab.send(b"second")
    worker = lab.worker("a", env=lab.user("management", read="^q$"), wait=False)
    if lab.api("GET", "overview")["rabbitmq_version"] in ("4.2.6", "4.3.0"):
        worker.said("4.2.6 and 4.3.0").ends(3)
    else:
        worker.said("is closed until")
    assert worker.records == []


def test_a_group_hashes_cc_and_bcc_with_the_key(lab):
    """docs/reference/partitions.md warns of it, as no binding or argument turns it off."""
    lab.declare("classic", "--partitions", 8)
    with lab.channel() as channel:
        channel.confirm_delivery()
        for header in "CC", "BCC", "other":
            for number in range(20):
                properties = lab.properties(headers={header: [f"copy-{number}"]})
                channel.basic_publish("q", "one-key", json.dumps(header), properties)
    worker = lab.worker("a", "--count", 60)
    worker.ends()
    places = {}
    for record in worker.records:
        places.setdefault(json.loads(record["body"]), set()).add(record["queue"])
    assert len(places["other"]) == 1 and len(places["CC"]) > 1 and len(places["BCC"]) > 1
