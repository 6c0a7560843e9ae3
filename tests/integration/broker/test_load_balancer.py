"""A cluster with RabbitMQ's defaults, behind a load balancer, and with a node in trouble."""

from urllib.parse import urlsplit

import pika
import pytest

from tests.integration.harness import SAC, Plain, Relay, eventually, no_api

pytestmark = [pytest.mark.long, pytest.mark.broker(nodes=3)]


@pytest.fixture
def balanced(lab):
    """AMQP never reaches the node that the API does."""
    ports = [urlsplit(url).port for url in lab.sandbox.urls]
    amqp, api = lab.keep(Relay(*ports[1:])), lab.keep(Relay(ports[0] + 10000))
    return {"SACCTL_URL": amqp.url, "SACCTL_API": api.api}


def on_node(lab, number):
    return lab.sandbox.urls[number - 1].replace("%2F", lab.vhost)


def test_a_handover_with_the_least_permissions(lab, kind, balanced):
    own = r"^sacctl\."
    least = balanced | lab.user("management", own, own, f"^q$|{own}")
    lab.declare(kind)
    for name in "ab":
        lab.worker(name, env=least)
    lab.load()
    assert "b is active" in lab.run("handover", "q", "--yes", env=least).stdout


def test_publish_guards_a_group(lab, balanced):
    lab.declare("classic", "--partitions", 3)
    with lab.channel() as channel:
        channel.queue_unbind("q.1", "q", "")
    assert "keys would move" in lab.run("publish", "q", "--keys", 9, env=balanced, code=4).stderr


def test_a_classic_queue_on_a_dead_node_hides_no_other(lab):
    with pika.BlockingConnection(pika.URLParameters(on_node(lab, 3))) as connection:
        connection.channel().queue_declare("q", durable=True, arguments=SAC)
    lab.declare(queue="other")
    node = lab.api("GET", "queues", lab.vhost, "q")["node"]
    lab.run("node", "kill", 3)
    try:
        found = eventually(lambda: lab.findings("q", "--no-wait").get("node-down"))
        assert node in found["message"] and lab.status(code=5)["ready"] is None
        assert node in lab.run("check", "q", code=2).stdout
        queues = lab.json("status", code=5)["queues"]
        codes = {each["name"]: [f["code"] for f in each["findings"]] for each in queues}
        assert codes == {"q": ["node-down"], "other": ["no-consumer"]}
        blind = lab.run("check", "q", env=no_api(), code=None)
        assert blind.returncode == 3 or node in blind.stdout
    finally:
        lab.run("node", "start")


def test_with_a_frozen_node_it_says_what_it_can_and_why(lab):
    lab.declare("quorum")
    lab.keep(Plain(on_node(lab, 1), "q", "holder", reply=None))
    lab.run("publish", "q", "--count", 6)
    eventually(lambda: lab.status()["ready"] == 5)
    lab.run("node", "freeze", 3)
    try:
        done = lab.run("status", "q", code=5)
        assert "5 ready" in done.stdout and "frozen or cut off" in done.stderr
        assert "plugin" not in done.stdout + done.stderr
    finally:
        lab.run("node", "thaw")
