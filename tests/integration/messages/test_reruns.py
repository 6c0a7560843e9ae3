"""A command that is run again at once, while the broker still counts the killed run's consumer."""

import json

import pytest

from tests.integration.harness import eventually
from tests.integration.traffic import UNWATCHED, bodies, plain_queue, route

pytestmark = pytest.mark.any_version
REPLAY = "replay", "q", "--from", "dlq", "--unknown-origin", "--yes"


def run_as_a_consumer_goes(lab, queue, *command):
    going = lab.plain("killed", queue, reply=None)
    eventually(lambda: going.bodies)
    rerun = lab.start(*command).said(f"whether the consumer of '{queue}' has gone")
    going.kill()
    rerun.ends()
    return rerun.out.read_text()


@pytest.fixture
def dead_letters(lab):
    lab.declare()
    with lab.channel() as channel:
        channel.queue_declare("dlq", durable=True)
    lab.send(b"first", b"second", queue="dlq")


def test_replay_moves_what_that_consumer_held(lab, dead_letters):
    run_as_a_consumer_goes(lab, "dlq", *REPLAY)
    assert bodies(lab) == [b"first", b"second"]


def test_peek_shows_what_that_consumer_held(lab, dead_letters):
    shown = json.loads(run_as_a_consumer_goes(lab, "dlq", "peek", "dlq", "--yes", "--json"))
    assert [each["body"] for each in shown["messages"]] == ["first"]


def test_an_abort_takes_back_what_that_consumer_held(lab):
    plain_queue(lab)
    lab.send(b"first", queue="old")
    lab.run("migrate", "old", "q", "--yes", *UNWATCHED, "--timeout", 1, code=1)
    route(lab, b"second")
    run_as_a_consumer_goes(lab, "q", "migrate", "old", "q", "--yes", "--abort")
    assert bodies(lab, "old") == [b"first", b"second"]


def test_a_replay_that_is_alive_is_named_and_not_waited_for(lab, dead_letters):
    gate, second = lab.relay(), []

    def on_request(data):
        if b"first" in data and not second:
            second.append(lab.run(*REPLAY, code=None))

    gate.on_request = on_request
    lab.run(*REPLAY, env={"SACCTL_URL": gate.url})
    assert second[0].returncode == 1 and "another sacctl command" in second[0].stderr
    assert bodies(lab) == [b"first", b"second"]
