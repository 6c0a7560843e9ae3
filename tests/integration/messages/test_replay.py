"""Parked messages on their way back, and the three commands under `kill -9`."""

import sys
from itertools import count

import pytest

from tests.integration.harness import Killer, eventually, sh
from tests.integration.traffic import amqp10, bodies, take_all

PARKS = "--max-attempts", 1, "--on-failure", "park", "--", "false"


def park_all(lab, number):
    lab.worker("parker", "--count", number, *PARKS).ends()


@pytest.mark.quick
def test_a_message_comes_back_as_it_was_and_to_no_other_queue(lab, kind):
    lab.declare(kind, "--bind", "amq.topic:order.*")
    for other in "order.paid", "copied":
        lab.declare(queue=other)
    rich = lab.properties(
        headers={"n": 1, "raw": b"\xff", "CC": ["copied"]},
        content_type="text/plain",
        correlation_id="c",
        expiration="600000",
        user_id="guest",
        delivery_mode=1,
        timestamp=5,
    )
    with lab.channel() as channel:
        channel.confirm_delivery()
        for properties in rich, lab.properties():
            channel.basic_publish("amq.topic", "order.paid", b"\xff", properties)
    park_all(lab, 2)
    lab.send(b"later")
    assert "has an expiration" in lab.run("replay", "q", "--yes", code=1).stderr
    assert "published later" in lab.run("replay", "q", "--yes", "--force").stdout
    later, first, second = take_all(lab)
    assert later[2] == b"later" and lab.ready("order.paid") == lab.ready("copied") == 0
    assert first == ("order.paid", rich, b"\xff")
    assert second == ("order.paid", lab.properties(), b"\xff")


@pytest.mark.rabbitmq(since="4.0")
def test_an_amqp_1_0_message_keeps_all_that_0_9_1_shows_of_it(lab):
    lab.declare()
    publisher = amqp10(lab, "send", "q")
    eventually(lambda: lab.ready() > 1)
    publisher.kill()
    park_all(lab, 1)
    lab.run("replay", "q", "--yes")
    taken = take_all(lab)
    (_, original, body), *_ = taken
    assert (original.app_id, original.headers["version"]) == ("account-1", 3)
    assert all(each[1:] == (original, body) for each in taken)


def test_another_users_id_stays_a_header(lab):
    lab.declare()
    lab.send(b"theirs", user_id="guest")
    park_all(lab, 1)
    own = r"^sacctl\."
    lab.run("replay", "q", "--yes", env=lab.user("management", own, f"{own}|^q$", rf"{own}|^q\."))
    ((_, properties, _),) = take_all(lab)
    assert (properties.user_id, properties.headers) == (None, {"sacctl-parked-user-id": "guest"})


def test_choosing_some_leaves_the_others_in_order(lab, kind):
    lab.declare(kind)
    for name in "abcde":
        lab.send(name.encode(), message_id=name)
    park_all(lab, 5)
    assert lab.json("replay", "q", "--dry-run") == {"queue": "q", "replayed": 0, "parked": 5}
    lab.run("replay", "q", "--yes", "--id", "z", code=1)
    lab.run("replay", "q.parked", "--yes", code=2)
    lab.run("replay", "q", "--yes", "--id", "c")
    lab.run("replay", "q", "--yes", "--count", 2)
    lab.run("replay", "q", "--yes")
    assert bodies(lab) == [b"c", b"a", b"b", b"d", b"e"]
    assert "Nothing is parked" in lab.run("replay", "q", "--yes").stdout


@pytest.mark.parametrize(("overflow", "code"), [("reject-publish", 3), ("drop-head", 1)])
def test_a_full_queue_keeps_the_rest_parked(lab, overflow, code):
    lab.declare("classic", "--arg", "x-max-length=2", "--arg", f"x-overflow={overflow}")
    lab.send(b"1", b"2")
    park_all(lab, 2)
    lab.send(b"0")
    assert "so far: 1" in lab.run("replay", "q", "--yes", code=code).stderr
    assert (bodies(lab), bodies(lab, "q.parked")) == ([b"0", b"1"], [b"2"])


def test_a_queue_that_has_just_filled_up_in_bytes_loses_none(lab, kind):
    lab.declare(kind, "--arg", "x-max-length-bytes=1000")
    lab.send(b"parked" * 50)
    park_all(lab, 1)
    eventually(lambda: lab.api("GET", "queues", lab.vhost, "q").get("message_bytes") == 0)
    good = [b"%100d" % number for number in range(10)]
    lab.send(*good)
    good = good[-lab.ready() :]  # A quorum queue on 4.3 counts the properties too.
    for force in [], ["--force"]:
        assert "could be lost" in lab.run("replay", "q", "--yes", *force, code=1).stderr
    assert bodies(lab) == good
    lab.run("replay", "q", "--yes")


@pytest.mark.any_version
def test_messages_are_not_sent_to_expire_unconsumed(lab):
    lab.declare("classic", "--arg", "x-message-ttl=600000")
    lab.send(b"1", b"2")
    park_all(lab, 2)
    assert "nobody consumes 'q'" in lab.run("replay", "q", "--yes", code=1).stderr
    lab.run("replay", "q", "--yes", "--force", "--count", 1)
    consumer = lab.plain("theirs")
    lab.run("replay", "q", "--yes")
    eventually(lambda: consumer.bodies == [b"1", b"2"])


@pytest.mark.any_version
def test_a_head_that_waits_for_a_parked_message_is_not_given_it_from_behind(lab):
    lab.declare()
    lab.send(b"5")
    park_all(lab, 1)
    lab.send(b"6")
    handler = sh("v=$(cat); [ $v = 5 -o -e 5 ] && touch $v")
    worker = lab.worker("a", "--count", 1, *handler).wait_for("failed", attempt=2)
    refusal = lab.run("replay", "q", "--yes", code=1).stderr
    assert "is blocked" in refusal and "sacctl consume q.parked" in refusal
    lab.run("consume", "q.parked", "--count", 1, *handler)
    worker.ends()


@pytest.mark.any_version
def test_large_messages_are_not_all_held_in_memory(lab, kind):
    for queue in "q", "q.parked":
        lab.declare(kind, queue=queue)
    lab.send(*[bytes(4_000_000)] * 60, queue="q.parked")
    measured = f"""{sys.executable} -c 'import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=2)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)'"""
    assert int(lab.shell(f"{measured} sacctl replay q --count 1 --yes").stdout) < 150
    assert lab.ready() == 1


@pytest.mark.parametrize("verb", ["peek", "park", "replay"])
def test_a_kill_at_any_step_loses_nothing(lab, kind, verb):
    lab.declare(kind)
    sent = [b"%d" % number for number in range(3 if verb == "replay" else 150)]
    lab.send(*sent)
    if verb == "replay":
        park_all(lab, 3)
    else:  # With a worker in sight, no look has to wait for the statistics.
        worker = lab.worker("a", "--", "false").wait_for("failed", attempt=1)
    for nth in count(4, 3 if verb != "replay" else 1):
        killer = lab.keep(Killer(lab.sandbox.port, nth))
        killer.victim = lab.start(verb, "q", "--yes", env={"SACCTL_URL": killer.url})
        killer.has_victim.set()
        if killer.victim.popen.wait(60) == 0:
            break
        if verb != "replay":
            eventually(
                lambda: (lab.status("q", "--no-wait", code=None)["active"] or {}).get("in_hand")
            )
    assert nth > 15
    if verb != "replay":
        worker.stop()
    queued = bodies(lab)
    parked = [] if verb == "peek" else bodies(lab, "q.parked")
    in_order = queued + parked if verb == "replay" else parked + queued
    assert list(dict.fromkeys(in_order)) == sent
