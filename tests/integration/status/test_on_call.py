"""Answers that an engineer on call relies on. Each test names the case that it was written for."""

import json
import signal
import time

import pytest

from tests.integration.harness import eventually
from tests.integration.messages.test_blocked import crashing, send_thirty
from tests.integration.status.test_exporter import Exporter

DEAD_LETTERS = {"dead_letter_exchange": "dlx"}


def test_a_misspelt_sac_queue_is_listed(lab):
    """S6."""
    with lab.channel() as channel:
        channel.queue_declare("q", durable=True, arguments={"x-single-active-consumers": True})
    (listed,) = lab.json("status")["queues"]
    assert "misspelt-argument" in {each["code"] for each in listed["findings"]}


@pytest.mark.parametrize("tag", ["management", "monitoring"])
def test_a_user_who_can_see_no_vhost_is_not_told_that_there_is_no_queue(lab, tag):
    """S6."""
    lab.declare()
    outsider = lab.user(tag)
    lab.api("DELETE", "permissions", lab.vhost, outsider["SACCTL_USERNAME"])
    done = lab.run("status", "--all-vhosts", env=outsider, code=None)
    is_refused = done.returncode == 3 and "no access to any vhost" in done.stderr
    assert is_refused or lab.vhost in done.stdout  # Before 4.0, a monitor sees every queue.


def test_a_message_that_is_nacked_for_ever_while_others_pass_is_a_finding(lab):
    """S7."""
    lab.declare("quorum")
    lab.plain("nacks", prefetch=5, reply=lambda body: "nack" if body == b"bad" else "ack")
    lab.send(b"bad")
    lab.load("q", "--rate", 10)
    eventually(lambda: lab.status()["ack_rate"])
    assert "later ones can pass" in eventually(lambda: lab.findings().get("retrying"))["message"]


@pytest.mark.rabbitmq(since="4.0")
def test_the_limits_finding_says_where_a_nack_does_not_count(lab):
    """S7."""
    lab.theirs("quorum")
    message = lab.findings()["delivery-limit"]["message"]
    assert ("a nack does not count" in message) == (lab.version >= (4, 3))


@pytest.mark.rabbitmq(since="4.0")
@pytest.mark.parametrize(("instances", "after", "rest"), [(1, 0, 1.5), (2, 2, 0)])
def test_the_alerts_metrics_show_a_crash_loop_before_the_drop(lab, instances, after, rest):
    """S8."""
    lab.theirs("quorum")
    exporter = Exporter(lab, "q")
    for _ in range(instances):
        crashing(lab, after, rest)
    lab.run("wait", "q")
    send_thirty(lab)
    exporter.shows({"sacctl_finding q crash-loop": 1, "sacctl_delivery_limit q": 20})
    assert (lab.folder / "seen").read_text().split()[-1] == "4"


@pytest.mark.long
def test_a_handover_after_a_crash_loop_that_was_fixed_is_no_flapping(lab):
    """S9."""
    lab.declare()
    send_thirty(lab)
    loop = crashing(lab, 0, 1)

    eventually(lambda: lab.reports_of_redeliveries() > 9, 150)
    loop.signal(signal.SIGTERM)
    for tag in "abc":
        lab.plain(tag, prefetch=5, work=0.1)
    lab.load("q", "--rate", 20)
    lab.run("handover", "q", "--force", "--yes")
    assert not {"flapping", "crash-loop"} & lab.findings().keys()


def test_peeks_are_no_crash_loop(lab):
    """S9."""
    lab.declare()
    lab.send(b"first")

    def redeliveries():
        return lab.api("GET", "queues", lab.vhost, "q").get("message_stats", {}).get("redeliver", 0)

    def peek_in_a_report_of_its_own():
        counted, dropped_by = redeliveries(), time.monotonic() + 15
        lab.run("peek", "q", "--yes")
        # Every two minutes the broker drops the counts of closed channels, reported or not.
        eventually(lambda: redeliveries() > counted or time.monotonic() > dropped_by)

    lab.run("peek", "q", "--yes")
    while redeliveries() < 4:
        peek_in_a_report_of_its_own()
    assert lab.findings().keys() == {"no-consumer"}


def test_graceful_deploys_are_no_flapping(lab):
    """S9."""
    lab.declare()
    workers = [lab.worker("w0"), lab.worker("w1")]
    watch = lab.start("status", "q", "--watch", "--json")

    def sees(name):
        eventually(lambda: f'"{name}"' in watch.out.read_text())

    sees("w1")
    for number in range(2, 11):
        workers.pop(0).stop()
        workers.append(lab.worker(f"w{number}"))
        sees(f"w{number}")
    assert "flapping" not in watch.out.read_text()


@pytest.mark.rabbitmq(since="4.3")
def test_a_standby_that_has_timed_out_does_not_count(lab):
    """S10."""
    lab.theirs("quorum", consumer_timeout=1000, delivery_limit=-1)
    lab.plain("hung", reply=None)
    successor = lab.plain("fine")
    lab.send(b"first")
    eventually(lambda: successor.bodies)
    assert "hung" in eventually(lambda: lab.findings().get("no-standby"))["message"]
    onlooker = lab.status(env=lab.user("management"))
    assert any("consumer timeout" in each for each in onlooker["unknown"])


def dead_letter_queue(lab, name="q.dlq", **arguments):
    with lab.channel() as channel:
        channel.exchange_declare("dlx", "fanout")
        channel.queue_declare(name, durable=True, arguments=arguments)
        channel.queue_bind(name, "dlx")


def test_a_dead_letter_queue_needs_no_consumer_and_shows_on_its_source(lab):
    """S12."""
    dead_letter_queue(lab)
    lab.theirs("classic", **DEAD_LETTERS)
    lab.plain("rejects", reply="reject")
    lab.send(b"1", b"2")
    eventually(lambda: lab.ready("q.dlq") == 2)
    assert lab.findings("q.dlq").keys() == {"dead-letter-queue"}
    lab.run("check", "q.dlq")
    assert lab.status()["dead_letters"] == 2
    assert "2 dead-lettered in q.dlq" in lab.run("status", "q").stdout


def test_a_frameworks_error_queue_needs_no_consumer(lab):
    """S12."""
    for name in "q", "q_error":
        lab.theirs("classic", name)
    lab.send(b"failed", queue="q_error")
    for tag in "ab":
        lab.plain(tag)
    lab.run("check", "--match", "q*")
    assert lab.status()["dead_letters"] == 1


def test_a_queue_behind_a_retry_queue_still_needs_its_consumer(lab):
    dead_letter_queue(
        lab, "retry", **{"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "q"}
    )
    lab.theirs("classic", **DEAD_LETTERS)
    assert lab.findings().keys() == {"no-consumer"}


@pytest.mark.rabbitmq(since="4.0")
def test_peek_says_at_once_what_it_needs_and_how_many_it_can_take(lab):
    """S14."""
    lab.declare("quorum")
    lab.send(*[b"waits"] * 50)
    lab.plain("hung", prefetch=10, reply=None)
    eventually(lambda: lab.status()["active"]["connection"])
    refusal = lab.run("peek", "q", "--count", 1000, "--yes", code=1).stderr
    assert "--force" in refusal and "waiting" not in refusal and "Plan" not in refusal
    done = lab.run("peek", "q", "--count", 1000, "--yes", "--force", "--json")
    assert done.stderr.index("Only 10 can be taken") < done.stderr.index("This closes")
    assert len(json.loads(done.stdout)["messages"]) == 10
