"""`consume --hold`, judged by what the handlers wrote."""

import json
import signal
import threading

import pytest

from sacctl.rabbit.markers import Marker
from tests.integration.harness import Accounts, Relay, eventually, no_api, sh
from tests.integration.harness.accounts import HANDLER
from tests.service import Service, http_answer

LEAST = {"configure": r"^q\.held$|^sacctl\.", "read": r"^q(\.held)?$|^sacctl\."}
LEAST["write"] = r"^amq\.default$|^sacctl\."


@pytest.fixture
def accounts(lab):
    return Accounts(lab)


def is_tidy(lab):
    exchanges = {each["name"] for each in lab.api("GET", "exchanges", lab.vhost)}
    return Marker.HELD.name_for("q") not in exchanges and lab.ready("q.held") == 0


@pytest.mark.quick
def test_the_others_flow_and_a_deploy_of_the_fix_is_the_whole_recovery(lab, accounts, kind):
    lab.declare(kind)
    env = lab.user("management", **LEAST)
    old = accounts.worker("old", "--retry-max", "1h", env=env)
    accounts.send("A" + "abcd" * 300)
    accounts.wait_for("bcd")
    assert not accounts.ledger["a"]
    new = accounts.worker("new", "--retry-max", "1h", "--parallel", 4, "--batch", 5, env=env)
    old.stop()
    new.wait_for("failed", key="a")
    last = accounts.worker("last", "--assume-sac", env=env | no_api())
    accounts.fix()
    new.signal(signal.SIGTERM)
    accounts.wait_for()
    accounts.send("abcd")
    accounts.wait_for()
    last.stop()
    assert accounts.repeats == 0 and is_tidy(lab)
    assert lab.verify("--key", "account", "--seq", "version", "--strict")["messages"] == 1205


def test_a_held_message_comes_as_it_was_published_however_long_it_has_waited(lab, accounts, kind):
    lab.declare(kind)
    worker = accounts.worker("first")
    accounts.hold(worker)
    headers = {"CC": ["nowhere"], "nested": {"a": [1, b"\xff"]}}
    accounts.send("ab", expiration="1000", priority=3, user_id="guest", headers=headers)
    accounts.wait_for("b")
    worker.wait_for("failed", times=len(worker.events("failed")) + 5)
    worker.stop()
    accounts.fix()
    second = accounts.worker("second")
    second.wait_for("resumed", key="a")
    held, live = second.records[-1], worker.records[-1]
    assert held["held"] and "held" not in live
    for field in "headers", "properties", "routing_key", "queue":
        assert held[field] == live[field]


def test_a_worker_without_hold_passes_no_held_message(lab, accounts, kind):
    lab.declare(kind)
    holder = accounts.worker("holder")
    accounts.hold(holder)
    plain = lab.worker("plain", *HANDLER, env=lab.user("management", read="^q$"))
    holder.kill()
    accounts.fix()
    accounts.send("ab")
    plain.wait_for("left")
    assert not plain.records
    holder = accounts.worker("again")
    accounts.wait_for()
    plain.wait_for("joined", times=2)
    holder.stop()
    accounts.send("ab")
    plain.handles(2)


class SlowToJoin(Relay):
    """Keeps a worker's subscription to the main queue back, after the one to the other."""

    def __init__(self, port):
        self.has_stalled, self.may_go = threading.Event(), threading.Event()
        super().__init__(port)

    def on_request(self, data):
        if b"\0\x3c\0\x14\0\0\x01q" in data and b"x-stream-offset" not in data:
            self.has_stalled.set()
            self.may_go.wait(60)


def test_the_two_roles_come_together_after_workers_have_joined_at_once(lab, accounts, kind):
    lab.declare(kind)
    relay = lab.keep(SlowToJoin(lab.sandbox.port))
    first = accounts.worker("first", "--heartbeat", 20, env={"SACCTL_URL": relay.url}, wait=False)
    assert relay.has_stalled.wait(60)
    second = accounts.worker("second")
    relay.may_go.set()
    first.wait_for("joined")
    accounts.hold(second)
    assert "held keys" in first.events("left")[0]["cause"]


def test_with_nothing_held_an_alarm_stops_no_worker(lab, accounts, kind):
    lab.declare(kind)
    accounts.send("A" + "ab" * 10)
    with lab.alarm():
        first = accounts.worker("first")
        accounts.wait_for("b")
        first.wait_for("failed", times=8)
        accounts.worker("second")
        accounts.fix()
        first.kill()
        accounts.wait_for()


def test_under_a_policy_that_would_drop_them_keys_wait_in_the_window(lab, accounts):
    lab.declare()
    policy = {"pattern": r"\.held$", "definition": {"message-ttl": 1000}}
    lab.api("PUT", "policies", lab.vhost, "ttl", **policy)
    worker = accounts.worker("a")
    accounts.send("A" + "ab" * 200)
    worker.said("failing keys can block the others")
    assert not worker.events("held")
    lab.api("DELETE", "policies", lab.vhost, "ttl")
    accounts.wait_for("b")


@pytest.mark.any_version
def test_an_applications_queue_of_that_name_is_left_alone(lab):
    lab.declare()
    lab.theirs("classic", "q.held", overflow="reject-publish")
    refusal = lab.run("consume", "q", "--key", "k", "--hold", *sh("true"), code=None)
    assert refusal.returncode and "another kind of queue" in refusal.stderr


@pytest.mark.any_version
def test_it_works_for_a_service_and_for_each_partition_of_a_group(lab):
    def reply(request):
        event = json.loads(request.body)
        return http_answer(500 if event["key"] in broken and event["seq"] == 2 else 200)

    broken = {"sacctl-key-1", "sacctl-key-2"}
    lab.declare("quorum", "--partitions", 2)
    with Service(reply) as service:
        options = "--key", "key", "--hold", "--retry-max", "300ms", "--post", service.url
        worker = lab.worker("a", *options, "--prefetch", 8)
        lab.run("publish", "q", "--count", 400, "--keys", 20)
        eventually(lambda: len(worker.records) == 400 - 2 * 19)
        eventually(lambda: {each["key"] for each in worker.events("held")} == broken)
        broken.clear()
        eventually(lambda: len(worker.records) == 400)
    assert lab.verify("--strict")["messages"] == 400


@pytest.mark.any_version
def test_a_held_message_takes_no_room_under_count(lab, accounts):
    lab.declare()
    accounts.send("A" + "ab" * 100)
    accounts.worker("a", "--count", 100).ends()
    assert accounts.ledger == {"b": list(range(1, 101))}
