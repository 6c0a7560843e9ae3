"""The recipe of docs/how-to/migrate-a-queue.md with a pause, with a backlog in flight."""

import json

import pytest

from tests.integration.harness import lines_of

pytestmark = pytest.mark.any_version


def events(versions):
    return "\n".join(json.dumps({"id": key, "version": v}) for v in versions for key in range(10))


def test_from_a_plain_queue_to_sac(lab):
    with lab.channel() as channel:
        channel.queue_declare("orders", durable=True)
    lab.run("publish", "orders", "--lines", "-", input=events(range(5)))
    lab.declare("quorum", queue="orders-v2")
    lab.run("publish", "orders-v2", "--lines", "-", input=events(range(5, 9)))
    old = lab.plain("old", queue="orders")
    lab.run("wait", "orders", "--drained")
    old.kill()
    new = lab.worker("new", "--count", 40, queue="orders-v2")
    lab.run("delete", "orders", "--yes")
    new.ends()
    handled = [body.decode() for body in old.bodies] + [record["body"] for record in new.records]
    assert handled == events(range(9)).splitlines()


def test_to_another_number_of_partitions(lab):
    handler = "--", "sh", "-c", 'sleep 0.02; echo "$(cat)" >> seen'
    for group, partitions, versions in ("old", 2, range(5)), ("new", 5, range(5, 9)):
        lab.declare("classic", "--partitions", partitions, queue=group)
        lab.run("publish", group, "--lines", "-", "--key", "id", input=events(versions))
    lab.worker("a", *handler, queue="old")
    lab.run("wait", "old", "--drained")
    lab.worker("b", "--count", 40, *handler, queue="new").ends()
    seen = [json.loads(line) for line in lines_of(lab.folder / "seen")]
    for key in range(10):
        assert [event["version"] for event in seen if event["id"] == key] == list(range(9))
