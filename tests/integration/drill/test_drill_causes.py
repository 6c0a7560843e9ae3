"""A broken drill names its cause, and a consumer may declare its own queue.

test_drill.py has the consumers that cancel before they close, and that ack before the work.
"""

import json
import shlex
import signal
import subprocess
import sys

import pytest

from tests.integration.harness import BIN, ROOT, SAC, eventually

pytestmark = pytest.mark.any_version
ONE_KILL = "--workers", 2, "--fault", "kill", "--rounds", 1
QUORUM = SAC | {"x-queue-type": "quorum"}


@pytest.fixture(autouse=True)
def private_temporary_folder(lab):
    lab.env["TMPDIR"] = str(lab.folder)


def consumer(*flaws, **declaration):
    script = ROOT / "tests/integration/flawed_consumer.py"
    words = sys.executable, str(script), json.dumps(declaration or None), *flaws
    return "--worker", shlex.join(words)


def codes(report):
    return [cause["code"] for cause in report["causes"]]


def test_faststream_declares_its_queue_and_is_told_what_to_change(lab):
    folder = BIN.parent / "frameworks"
    subprocess.run([ROOT / "scripts/install-frameworks", folder, "python"], check=True)
    example = ROOT / "examples/frameworks/faststream_defaults.py"
    worker = shlex.join(map(str, (folder / "bin/python", example)))
    said = lab.run("drill", "--worker", worker, *ONE_KILL, code=1).stdout
    assert said.count("Cause: ") == 1
    assert "Cause: its handler runs concurrently." in said and "prefetch to 1" in said
    assert "The consumer declares its queue: classic" in said


@pytest.mark.parametrize("flaw", ["concurrent", "requeue", "reject"])
def test_one_flaw_gets_its_own_cause_and_no_other(lab, flaw):
    report = lab.json("drill", *consumer(flaw), *ONE_KILL, code=1)
    assert codes(report) == [flaw]
    assert report["causes"][0]["consumer"].startswith("worker-") and report["causes"][0]["remedy"]


def test_a_consumer_that_works_on_after_it_is_replaced(lab):
    cut = "--workers", 2, "--fault", "disconnect", "--rounds", 1
    (cause,) = lab.json("drill", *consumer("stale"), *cut, code=1)["causes"]
    assert (cause["code"], cause["round"], cause["fault"]) == ("stale", 1, "disconnect")


def test_the_message_in_hand_may_not_finish_after_later_ones(lab):
    stop = "--workers", 2, "--fault", "term", "--rounds", 1, "--type", "quorum"
    assert codes(lab.json("drill", *consumer("cancel"), *stop, code=1)) == ["cancel"]


def test_a_declared_delivery_limit_that_drops_messages_is_named(lab):
    worker = consumer("prefetch", arguments=QUORUM | {"x-delivery-limit": 0})
    assert codes(lab.json("drill", *worker, *ONE_KILL, code=1)) == ["delivery-limit"]


def test_a_flaw_that_fits_no_cause_is_not_given_one(lab):
    assert codes(lab.json("drill", *consumer("silent"), *ONE_KILL, code=1)) == ["unknown"]


def test_a_consumer_may_declare_its_queues(lab):
    arguments, options = SAC | {"x-delivery-limit": 3}, ("--type", "quorum", "--partitions", 2)
    report = lab.json("drill", *consumer(arguments=arguments), *ONE_KILL, *options)
    assert (report["type"], report["declared"]["arguments"]) == ("quorum", arguments)
    assert report["causes"] == [] and report["messages"] == report["published"] > 0
    eventually(lambda: not lab.api("GET", "queues", lab.vhost))
    assert not [e for e in lab.api("GET", "exchanges", lab.vhost) if "drill" in e["name"]]


def test_a_declared_queue_expires_and_leads_to_no_queue_of_the_users(lab):
    lab.theirs("classic", "dead")
    own = SAC | {"x-max-priority": 3}
    dead_letters = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    worker = consumer(arguments=own | dead_letters, auto_delete=True)
    drill = lab.start("drill", *worker, "--workers", 2, "--rounds", 50).said("round 1 of 50")
    drill.signal(signal.SIGKILL)
    drill.ends(-signal.SIGKILL)
    (left,) = (queue for name, queue in lab.queues().items() if name != "dead")
    assert left["arguments"] == own | {"x-queue-type": "classic", "x-expires": 120_000}


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ({}, 4, "without x-single-active-consumer"),
        (SAC | {"x-max-length": "many"}, 2, "x-max-length"),
    ],
)
def test_a_declaration_that_cannot_be_drilled_is_refused(lab, arguments, code, words):
    said = lab.run("drill", *consumer(arguments=arguments), *ONE_KILL, code=code).stderr
    assert "the consumer declares" in said and words in said
    eventually(lambda: not lab.api("GET", "queues", lab.vhost))
