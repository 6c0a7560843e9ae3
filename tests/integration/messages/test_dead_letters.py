"""`peek` on a plain queue, such as an application's dead-letter queue."""

import threading

import pytest

from sacctl.rabbit.queues import NEVER_REACHED
from tests.integration.harness import eventually

pytestmark = pytest.mark.each_version

NUMBERS = [str(number) for number in range(1, 61)]


def plain(lab, kind, queue="q", **arguments):
    with lab.channel() as channel:
        channel.queue_declare(queue, durable=True, arguments={"x-queue-type": kind} | arguments)


def shown(lab, count, *options):
    messages = lab.json("peek", "q", "--yes", "--count", count, *options)["messages"]
    return [each["body"] for each in messages]


def drained(lab):
    """Each body, and whether it had been returned."""
    eventually(lambda: lab.ready() == len(NUMBERS))
    with lab.channel() as channel:
        got = [channel.basic_get("q", auto_ack=True) for _ in NUMBERS]
    return [body.decode() for _, _, body in got], sum(method.redelivered for method, _, _ in got)


@pytest.mark.quick
def test_looks_of_any_size_keep_the_order(lab, kind):
    lab.policy({"delivery-limit": NEVER_REACHED} if lab.version >= (4,) else {"max-length": 999})
    plain(lab, kind)
    lab.send(*NUMBERS)
    for count in 20, 3, 20:
        assert shown(lab, count) == NUMBERS[:count]
    assert drained(lab) == (NUMBERS, 20)


def test_a_list_of_returns_that_no_count_shows_keeps_its_order_and_length(lab):
    plain(lab, "quorum", **{"x-delivery-limit": NEVER_REACHED})
    lab.send(*NUMBERS)
    gate, has_crashed = lab.relay(), threading.Event()

    def on_request(data):
        if b"sacctl.lock." in data and not has_crashed.is_set():
            has_crashed.set()
            consumer = lab.plain("crashing", prefetch=45, reply=None)
            eventually(lambda: len(consumer.bodies) == 45)
            consumer.kill()
            eventually(lambda: lab.ready() == len(NUMBERS))

    gate.on_request = on_request
    looked = lab.json("peek", "q", "--yes", "--count", 2, env={"SACCTL_URL": gate.url})
    assert [each["body"] for each in looked["messages"]] == ["1", "2"]
    assert drained(lab) == (NUMBERS, 45)


@pytest.mark.any_version
def test_a_second_look_at_a_quorum_queue_keeps_out_of_the_first(lab):
    plain(lab, "quorum", **{"x-delivery-limit": NEVER_REACHED})
    lab.send(*NUMBERS)
    gate, second = lab.relay(), []

    def on_request(data):
        if b"sacctl-look" in data and not second:
            second.append(lab.run("peek", "q", "--yes", code=None))

    gate.on_request = on_request
    lab.run("peek", "q", "--yes", env={"SACCTL_URL": gate.url})
    assert second[0].returncode == 1 and "another sacctl command" in second[0].stderr


def test_it_shows_why_and_where_each_died_and_the_way_back(lab):
    plain(lab, "classic")
    assert shown(lab, 5) == []
    to_q = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "q"}
    plain(lab, "classic", "orders", **to_q)
    plain(lab, "classic", "late mail", **to_q, **{"x-message-ttl": 0})
    lab.send(b"bad", queue="orders")
    with lab.channel() as channel:
        method, _, _ = channel.basic_get("orders")
        channel.basic_reject(method.delivery_tag, requeue=False)
    eventually(lambda: lab.ready() == 1)
    lab.send(b"late", queue="late mail")
    eventually(lambda: lab.ready() == 2)
    text = lab.run("peek", "q", "--yes", "--count", 5).stdout
    assert "died on 'orders': a consumer rejected it" in text
    assert "died on 'late mail': it expired" in text
    assert "sacctl replay orders --from q" in text and "sacctl replay 'late mail' --from q" in text
    assert "sacctl park" not in text
    (first,) = lab.json("peek", "q", "--yes")["messages"]
    assert first["death"] == {"queue": "orders", "reason": "rejected", "routing_key": "orders"}


@pytest.mark.any_version
def test_refusals_are_true_and_advise_no_migration(lab):
    plain(lab, "classic")
    lab.send(b"error")
    assert "sacctl replay QUEUE --from q" in lab.run("peek", "q", "--yes").stdout
    said = lab.run("park", "q", "--yes", code=4).stderr
    assert "needs a single-active-consumer queue" in said
    lab.plain("theirs", reply=None)
    said += lab.run("peek", "q", "--yes", "--force", code=4).stderr
    assert "with 1 consumer" in said
    plain(lab, "quorum", "limited", **{"x-delivery-limit": 3})
    said += lab.run("peek", "limited", "--yes", code=1).stderr
    assert "x-delivery-limit" in said
    plain(lab, "stream", "stream")
    said += lab.run("peek", "stream", "--yes", code=4).stderr
    assert "is a stream" in said and "migrat" not in said


@pytest.mark.rabbitmq(since="4.0")
def test_the_default_delivery_limit_is_refused_with_the_policy_that_lifts_it(lab):
    plain(lab, "quorum")
    lab.send(b"dead")
    lab.fix({"fix": lab.run("peek", "q", "--yes", code=1).stderr.splitlines()[-1]})
    assert eventually(lambda: "dead" in lab.run("peek", "q", "--yes", code=None).stdout)
