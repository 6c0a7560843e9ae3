"""Consumers that do not speak AMQP 0-9-1, or that are the broker's own."""

from contextlib import closing

import paho.mqtt.client as mqtt
import pytest
import stomp

from tests.integration.harness import Sandbox, eventually, free_port

PORTS = {protocol: free_port() for protocol in ("stomp", "mqtt")}
ALONE = "--min-standbys", 0, "--stuck-after", 10


@pytest.fixture(scope="module")
def sandbox():
    config = "\n".join(f"{name}.listeners.tcp.1 = 127.0.0.1:{port}" for name, port in PORTS.items())
    plugins = [f"rabbitmq_{name}" for name in (*PORTS, "shovel", "federation")]
    with closing(Sandbox.set_up(config=config, plugins=plugins)) as sandbox:
        yield sandbox


class StompConsumer(stomp.ConnectionListener):
    def __init__(self, lab, queue):
        self._link = stomp.Connection12([("127.0.0.1", PORTS["stomp"])], vhost=lab.vhost)
        self._link.set_listener("", self)
        self._link.connect("guest", "guest", wait=True)
        self._link.subscribe(f"/amq/queue/{queue}", id="1", ack="client-individual")
        self.kill = self._link.transport.disconnect_socket

    def on_message(self, frame):
        self._link.ack(frame.headers["ack"])


class MqttConsumer:
    def __init__(self, lab):
        client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, lab.vhost, clean_session=False)
        client.username_pw_set(f"{lab.vhost}:guest", "guest")
        client.connect("127.0.0.1", PORTS["mqtt"])
        client.subscribe("orders", qos=1)
        client.loop_start()
        self.kill = client.disconnect


def shovel(lab, queue):
    uri = f"amqp:///{lab.vhost}"
    value = {"src-uri": uri, "src-queue": queue, "dest-uri": uri, "dest-exchange": "amq.fanout"}
    lab.api("PUT", "parameters", "shovel", lab.vhost, queue, value=value)


def federation(lab, queue):
    """A consumer of another queue, which takes its messages from this one."""
    value = {"uri": f"amqp:///{lab.vhost}", "queue": queue}
    lab.api("PUT", "parameters", "federation-upstream", lab.vhost, "up", value=value)
    definition = {"federation-upstream": "up"}
    lab.api("PUT", "policies", lab.vhost, "down", pattern="^down$", definition=definition)
    with lab.channel() as channel:
        channel.queue_declare("down", durable=True)
    lab.plain("downstream", "down", prefetch=10)


@pytest.mark.long
def test_none_of_them_gets_a_false_finding(lab):
    queues = [f"{name}-{kind}" for name in ("stomp", "shovel") for kind in ("classic", "quorum")]
    queues.append("federation-classic")
    for queue in queues:
        lab.declare(queue.rpartition("-")[2], queue=queue)
    for queue in queues[:2] * 2:
        lab.keep(StompConsumer(lab, queue))
    for queue in queues[2:4]:
        shovel(lab, queue)
    federation(lab, queues[4])
    if lab.version >= (3, 12):  # Before that, MQTT insists on its own queue's arguments.
        queues.append(f"mqtt-subscription-{lab.vhost}qos1")
        lab.declare(queue=queues[-1])
        lab.keep(MqttConsumer(lab))
    for queue in queues:
        lab.send(b"one", b"two", queue=queue)

    def are_all_served():
        statuses = lab.json("status", code=None)["queues"]
        return all(each["active"] and each["ready"] == 0 for each in statuses) and statuses

    statuses = {each["name"]: each for each in eventually(are_all_served)}
    # An MQTT session's queue really does expire.
    codes = {finding["code"] for each in statuses.values() for finding in each["findings"]}
    assert statuses.keys() == set(queues) and codes - {"queue-expires"} == {
        "one-host",
        "no-standby",
    }
    assert [len(statuses[queue]["standbys"]) for queue in queues[:3]] == [1, 1, 0]
    assert lab.run("check", *ALONE, "--ignore", "queue-expires").stdout.startswith("SAC OK")
