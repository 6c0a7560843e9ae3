"""`migrate` on queues as frameworks make them, with their publishers still sending."""

import re
import shlex

import pytest

from tests.integration.harness import eventually
from tests.integration.traffic import (
    UNWATCHED,
    Traffic,
    amqp10,
    bodies,
    plain_queue,
    route,
    topology,
)

WATCHED = "migrate", "old", "q", "--yes"
MIGRATE = *WATCHED, *UNWATCHED


def printed(text, verb):
    return shlex.split(re.search(rf"sacctl ({verb} .*)", text)[1])


def test_a_few_messages_by_name_are_found_among_many_that_bindings_bring(lab, kind):
    plain_queue(lab, **{"x-queue-type": kind})
    Traffic(lab, pause=0.05).consume_plainly("old")
    lab.start("publish", "old", "--count", 10**6, "--rate", 1)
    before = topology(lab)
    assert "a publisher names 'old'" in lab.run(*WATCHED, "--watch-for", 90, code=1).stderr
    assert topology(lab) == before


@pytest.mark.any_version
def test_messages_that_would_not_outlast_the_pause_keep_it_from_starting(lab):
    plain_queue(lab, **{"x-max-length": 20})
    lab.plain("fast", "old")
    migration = lab.start(*WATCHED, "--watch-for", 1)

    def has_ended():
        route(lab, b"brief", expiration="10000")
        return migration.popen.poll() is not None

    eventually(has_ended)
    migration.said("an expiration of 10 s").said("max-length of 20").ends(1)
    with lab.alarm():
        assert "memory alarm" in lab.run(*WATCHED, code=3).stderr
    assert topology(lab)[0] == {"old"}


@pytest.mark.any_version
def test_a_second_migration_inherits_the_first_ones_old_queue(lab):
    plain_queue(lab)
    lab.run(*MIGRATE)
    lab.run("migrate", "q", "q3", *MIGRATE[3:])
    lab.run("delete", "q", "--yes")
    assert "'old'" in lab.findings("q3")["old-queue"]["message"]


@pytest.mark.rabbitmq(since="4.0")
@pytest.mark.parametrize("is_consumed", [True, False])
def test_an_amqp_1_0_publisher_is_found_before_the_switch(lab, is_consumed):
    plain_queue(lab)
    amqp10(lab, "send")
    if is_consumed:
        lab.plain("fast", "old")
    assert "a publisher names 'old'" in lab.run(*WATCHED, "--watch-for", 90, code=1).stderr


@pytest.mark.rabbitmq(since="4.0")
def test_new_never_opens_while_an_amqp_1_0_publisher_names_old(lab):
    plain_queue(lab)
    publisher, consumer = amqp10(lab, "send"), amqp10(lab, "receive")
    migration = lab.start(*MIGRATE).said("hides whether it still receives")
    consumer.kill()
    lab.plain("fast", "old")
    migration.said("'old' still receives:")
    publisher.kill()
    migration.ends()


def test_a_retry_loop_through_an_exchange_is_carried_over_from_a_policy(lab):
    plain_queue(lab)
    dead_letters = {"dead-letter-exchange": "amq.fanout"}
    lab.api("PUT", "policies", lab.vhost, "retry", pattern="^old$", definition=dead_letters)
    with lab.channel() as channel:
        back = {"x-dead-letter-exchange": "amq.topic", "x-message-ttl": 700}
        channel.queue_declare("retry", durable=True, arguments=back)
        channel.queue_bind("retry", "amq.fanout")
    going_round = lab.plain("old", "old", reply="reject")
    route(lab, b"fails")
    eventually(lambda: len(going_round.bodies) > 1)
    assert "gets that of 'old' as an argument" in lab.run(*MIGRATE).stdout
    going_on = lab.plain("new", reply="reject")
    eventually(lambda: going_on.bodies[:2] == [b"fails"] * 2)
    going_round.kill()
    lab.run("delete", "old", "--yes")


@pytest.mark.any_version
def test_new_reports_an_old_queue_that_receives_or_is_bound_for_as_long_as_that_exists(lab):
    plain_queue(lab)
    said = lab.run(*MIGRATE).stdout
    lab.plain("new")
    check = *printed(said, "check"), "--min-standbys", 0
    lab.run(*check)
    assert lab.findings()["old-queue"]["severity"] == "note"
    assert "too late" in lab.run("migrate", "old", "q", "--abort", "--yes", code=1).stderr
    forgotten = lab.plain("forgotten", "old")
    lab.send(b"by name", queue="old")
    eventually(lambda: "has received 1 message" in lab.run(*check, code=None).stdout)
    plain_queue(lab)
    assert "is bound again" in lab.run(*check, code=2).stdout
    forgotten.kill()
    refusal = lab.run(*printed(said, "delete"), "--yes", code=1).stderr
    assert "has received 1 message" in refusal and "bound again" in refusal
    lab.run(*printed(said, "delete"), "--yes", "--force")
    assert "old-queue" not in lab.findings()


@pytest.mark.any_version
def test_parked_messages_follow(lab):
    for queue, options in ("old", ["--bind", "amq.topic:order.*"]), ("old.parked", []):
        lab.declare("classic", *options, queue=queue)
    lab.send(b"during", b"after", queue="old.parked")
    lab.send(b"waiting", queue="old")
    migration = lab.start(*MIGRATE).said("nobody consumes 'old'")
    lab.run("replay", "old", "--count", 1, "--yes")
    assert bodies(lab, "old") == [b"waiting", b"during"]
    migration.ends()
    assert "2 parked messages of 'old' will follow" in migration.out.read_text()
    assert "belong to 'q'" in lab.run("delete", "old", "--yes", code=1).stderr
    refusal = lab.run("replay", "old", "--yes", code=1).stderr
    eventually(lambda: "parked" in lab.findings())
    lab.run(*printed(refusal, "replay"), "--yes")
    assert bodies(lab) == [b"after"]


@pytest.mark.rabbitmq(before="4.0")
def test_new_does_not_open_after_a_restart_has_taken_its_binding(lab):
    with lab.channel() as channel:
        channel.exchange_declare("transient", "topic")
    plain_queue(lab, "transient")
    lab.send(b"waiting", queue="old", delivery_mode=2)
    lab.run(*MIGRATE, "--timeout", 1, code=1)
    lab.run("node", "kill", 1)
    lab.run("node", "start")
    lab.plain("old", "old")
    assert "has lost its binding to 'transient'" in lab.run(*MIGRATE, code=1).stderr
    assert "'transient' is gone" in lab.run(*WATCHED, "--abort", code=1).stderr
