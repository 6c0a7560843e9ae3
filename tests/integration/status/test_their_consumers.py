"""What teams see of consumers on their own libraries."""

import sys
import time
from collections import Counter

import pytest

from tests.integration.harness import eventually, sh
from tests.integration.traffic import CLIENTS, amqp10


def kombu(lab, lifetime, *more):
    words = CLIENTS / "kombu_consumer.py", lab.url, lifetime, *more
    return lab.start(*words, program=sys.executable).said("ready")


def check_says(lab, words):
    return eventually(lambda: words in lab.run("check", "q", code=None).stdout, 150)


@pytest.mark.long
def test_consumers_that_keep_dying_between_their_acks(lab):
    lab.declare("quorum")
    for _ in range(3):
        kombu(lab, 4)
    lab.load("q", "--rate", 10)
    check_says(lab, "flapping")


@pytest.mark.long
@pytest.mark.any_version
def test_consumers_that_keep_dying_with_nothing_to_do(lab):
    lab.declare()
    for lifetime in 9, 11, 13:
        kombu(lab, lifetime, "idle")
    check_says(lab, "flapping")


@pytest.mark.long
@pytest.mark.any_version
def test_a_deploy_of_consumers_that_requeue_is_no_flapping(lab):
    def start():
        return lab.plain("None1", reply=lambda _: "nack" if time.time() % 4 < 0.3 else "ack")

    lab.declare()
    consumers = [start() for _ in range(3)]
    lab.load("q", "--rate", 10)
    eventually(lambda: lab.reports_of_redeliveries() > 9, 150)
    for old in consumers:
        start()
        old.kill()
        assert "flapping" not in lab.findings()


def test_equal_tags_get_names_that_tell_them_apart(lab, kind):
    lab.declare(kind)
    first, second = lab.plain("None4"), lab.plain("None4")
    lab.run("wait", "q", "--active", f"None4@{first.peer}", "--standbys", 1)
    said = lab.run("handover", "q", "--force", "--yes").stdout
    plan, *_, result = said.splitlines()
    assert f"None4@{first.peer}" in plan and f"None4@{second.peer} is active" in result
    assert lab.run("status", "q", "--active").stdout == "None4\n"


@pytest.mark.rabbitmq(since="4.0")
def test_a_script_gets_the_likely_consumer_without_waiting(lab):
    lab.declare("quorum")
    lab.plain("first", priority=5)
    lab.plain("second", priority=5)
    assert lab.status()["likely"] is None
    status = lab.status("q", "--no-wait", code=5)
    assert (status["active"], status["likely"]["name"]) == (None, "first")


@pytest.mark.any_version
@pytest.mark.long
def test_a_celery_countdown_is_not_called_stuck(lab):
    lab.start(CLIENTS / "celery_app.py", lab.url, program=sys.executable)
    eventually(lambda: lab.api("GET", "queues", lab.vhost))
    found = eventually(lambda: lab.findings("q", "--stuck-after", 10).get("long-unacked"), 120)
    assert "countdown" in found["message"] and found["fix"].startswith("#")
    assert (
        "long-unacked" in lab.run("check", "--stuck-after", 10, "--min-standbys", 0, code=1).stdout
    )


@pytest.mark.any_version
@pytest.mark.long
def test_an_outage_is_not_blamed_on_a_message_or_on_a_slow_handler(lab):
    lab.declare()
    lab.worker("a", "--parallel", 4, "--key", "key", "--prefetch", 8, "--", "false")

    def once_it_grows():
        lab.send(b"good", headers={"key": str(time.time())})
        return "backlog-growing" in (found := lab.findings()) and found

    found = eventually(once_it_grows)
    assert "park" not in found["retrying"]["fix"] and "share" in found["retrying"]["fix"]
    assert found["backlog-growing"]["fix"] == "# deal with the finding retrying first"


@pytest.mark.any_version
def test_a_message_that_fails_while_others_succeed_is_to_be_held_or_parked(lab):
    lab.declare()
    lab.worker("a", "--parallel", 4, "--key", "key", *sh("grep -q good"))
    lab.send(b"bad", headers={"key": "one"})

    def once_it_is_blamed():
        lab.send(b"good", headers={"key": "other"})
        found = lab.findings().get("retrying")
        return found and "To skip it" in found["fix"] and found["fix"]

    hold, park, _ = eventually(once_it_is_blamed).split("`")
    assert hold.startswith("# restart the workers with --hold")
    lab.fix({"fix": park}, "--yes")
    assert lab.findings().keys() == {"parked", "no-standby"}


@pytest.mark.rabbitmq(since="4.0")
def test_priorities_bring_a_groups_shares_back_after_a_restart(lab):
    def process(number, has_priorities=True):
        share = {f"q.{index}": 1 for index in range(6) if index % 3 == number and has_priorities}
        return lab.plain(
            None, [f"q.{index}" for index in range(6)], priority=share, name=str(number)
        )

    def unbalanced():
        found = lab.json("status", "q", code=None)["queues"][0]["findings"]
        return next((each for each in found if each["code"] == "unbalanced"), None)

    lab.declare("quorum", "--partitions", 6)
    unranked = [process(number, has_priorities=False) for number in range(3)]
    fix = eventually(unbalanced)["fix"]
    assert "x-priority" in fix and ("no active consumer" in fix) == (lab.version >= (4, 3))
    for each in unranked:
        each.kill()
    processes = [process(number) for number in range(3)]
    processes[0].kill()
    process(0)

    def shares():
        statuses = lab.json("status", "q", code=None)["queues"]
        return Counter(each["active"] and each["active"]["connection_name"] for each in statuses)

    eventually(lambda: shares() == {"0": 2, "1": 2, "2": 2})


def test_the_oldest_messages_age_where_the_broker_or_a_worker_can_tell(lab):
    for kind in "classic", "quorum":
        lab.declare(kind, queue=kind)
        assert lab.status(kind)["oldest_age"] in (None, 0)
        lab.send(b"old", queue=kind, timestamp=int(time.time()) - 3600)
        lab.send(b"new", queue=kind, timestamp=int(time.time()))
    assert 3600 <= eventually(lambda: lab.status("classic")["oldest_age"]) < 3900
    assert lab.status("quorum")["oldest_age"] is None
    lab.worker("a", "--prefetch", 2, "--", "false", queue="quorum").wait_for("failed")
    assert "oldest message: " in lab.run("status", "quorum").stdout


@pytest.mark.any_version
def test_the_address_of_a_page_in_the_management_ui_works_as_api(lab):
    lab.declare()
    page = f"{lab.sandbox.apis[0]}/#/queues/{lab.vhost}/q"
    assert [each["name"] for each in lab.json("status", "--api", page)["queues"]] == ["q"]


@pytest.mark.rabbitmq(since="4.3")
def test_consumers_that_have_timed_out_call_for_a_new_one_and_no_restart_of_the_queue(lab):
    lab.theirs("quorum", consumer_timeout=1000)
    amqp10(lab, "hang", "q")
    lab.send(b"slow")
    found = eventually(lambda: lab.findings().get("no-active"))
    assert "consumer timeout" in found["message"] and found["fix"].startswith("# start a new")
    fresh = lab.plain("fresh")
    eventually(lambda: fresh.bodies)
