import json
import shlex
import signal
import sys

import psutil
import pytest

from benchmarks.mutants import MUTANTS
from tests.integration.harness import BIN, ROOT, SAC, eventually, is_gone

pytestmark = pytest.mark.any_version


def example(name):
    return shlex.join([sys.executable, str(ROOT / "examples" / name)])


@pytest.fixture(autouse=True)
def private_temporary_folder(lab):
    (lab.folder / "tmp").mkdir()
    lab.env["TMPDIR"] = str(lab.folder / "tmp")


def limit_all_queues(lab, limit):
    definition = {"delivery-limit": limit}
    lab.api("PUT", "policies", lab.vhost, "theirs", pattern=".", definition=definition)


def leftovers(lab):
    queues = [queue["name"] for queue in lab.api("GET", "queues", lab.vhost)]
    return queues + [path.name for path in (lab.folder / "tmp").iterdir()]


@pytest.mark.long
def test_our_worker_passes_every_fault(lab, kind):
    report = lab.json("drill", "--type", kind, "--seed", 7, "--prefetch", 10)
    hits = sorted((each["fault"], each["long"]) for each in report["rounds"] if each["hit"])
    faults = "broker-restart", "cut", "disconnect", "freeze", "handover", "kill", "term"
    assert hits == [(fault, long) for fault in faults for long in (False, True)]
    assert report["messages"] == report["published"] > 0
    eventually(lambda: leftovers(lab) == [])


def test_the_mailboxes_that_outlast_a_restart_are_removed(lab):
    """Whether one of the drill's own does so is a race, so this test leaves one itself."""
    with lab.channel() as channel:
        channel.queue_declare("sacctl.worker.gone.1", durable=True, auto_delete=True)
    lab.run("drill", "--type", "classic", "--fault", "broker-restart", "--rounds", 1)
    eventually(lambda: leftovers(lab) == [], 10)


def test_the_textbook_consumer_is_caught_and_the_logs_are_kept(lab):
    done = lab.run(
        "drill", "--worker", example("textbook_consumer.py"), "--fault", "term", "--json", code=1
    )
    report = json.loads(done.stdout)
    assert report["reordered"] > 0 and f"drill --seed {report['seed']} --fault term" in done.stderr
    assert [(each["code"], each["fault"]) for each in report["causes"]] == [("cancel", "term")]
    logs = (lab.folder / "tmp").glob("*/*.jsonl")
    assert lab.json("verify", *logs, code=1)["reordered"] == report["reordered"]


def test_the_mended_consumer_passes(lab, kind):
    faults = [
        word
        for fault in ("kill", "term", "disconnect", "freeze", "cut")
        for word in ("--fault", fault)
    ]
    report = lab.json("drill", "--worker", example("mended_consumer.py"), "--type", kind, *faults)
    assert [each["hit"] for each in report["rounds"]] == [True] * 6


def test_a_consumer_that_acks_before_it_handles_loses_messages(lab):
    source = (ROOT / "examples/mended_consumer.py").read_text().splitlines(keepends=True)
    ack = next(index for index, line in enumerate(source) if "basic_ack" in line)
    source[ack - 2 : ack + 1] = source[ack], *source[ack - 2 : ack]
    (lab.folder / "hasty.py").write_text("".join(source))
    worker = f"{sys.executable} hasty.py"
    report = lab.json("drill", "--worker", worker, "--fault", "kill", "--rounds", 6, code=1)
    assert report["lost"] > 0 and [each["code"] for each in report["causes"]] == ["early-ack"]


@pytest.mark.parametrize("group", [[], ["--partitions", 2]])
def test_a_correct_consumer_in_node_passes(lab, group):
    worker = shlex.join(["node", str(ROOT / "examples/node_consumer.js")])
    amqplib = {"NODE_PATH": str(BIN.parent / "node/node_modules")}
    faults = "--fault", "kill", "--fault", "term", "--fault", "disconnect", "--rounds", 3
    report = lab.json("drill", "--worker", worker, *faults, *group, env=amqplib)
    assert [each["hit"] for each in report["rounds"]] == [True] * 3
    assert report["messages"] == report["published"] > 0


def test_a_backlog_that_dies_with_its_consumer_is_reported_as_lost(lab):
    source = (ROOT / "examples/mended_consumer.py").read_text()
    source = source.replace("channel.basic_ack(method.delivery_tag)", "time.sleep(0.005)")
    (lab.folder / "hasty.py").write_text(source.replace("queue, handle)", "queue, handle, True)"))
    worker = f"{sys.executable} hasty.py"
    report = lab.json("drill", "--worker", worker, "--fault", "kill", "--rounds", 3, code=1)
    assert report["first_violation"]["kind"] == "lost" and len(report["rounds"]) == 1
    (cause,) = report["causes"]
    assert (cause["code"], cause["fault"]) == ("early-ack", "kill")
    assert "automatic acks" in cause["evidence"]


def test_a_worker_whose_handler_outlives_it_is_caught(lab):
    mutant = next(each for each in MUTANTS if each.name == "guardian")
    mutant.write_to(lab.folder / "mutant")
    command = "-I", "-m", "sacctl", "drill", "--json", *mutant.drill.split()
    environment = {"PYTHONPATH": str(lab.folder / "mutant")}
    report = json.loads(lab.run(*command, program=sys.executable, env=environment, code=1).stdout)
    logs = (lab.folder / "tmp").glob("*/*.jsonl")
    assert lab.json("verify", *logs, code=1)["overlaps"] == report["overlaps"] > 0


def test_distant_workers_do_not_overlap(lab):
    far = "--latency", "250ms", "--heartbeat", 3, "--fault", "disconnect", "--rounds", 1
    assert lab.json("drill", *far)["rounds"][0]["gap"] > 0.2


@pytest.mark.long
def test_the_three_modes(lab):
    assert "BROKEN" in lab.run("drill", "--mode", "competing", code=1).stdout
    modes = {each["mode"]: each for each in lab.json("drill", "--compare")["modes"]}
    assert [(each["verdict"], each["admitted"], each["refused"]) for each in modes.values()] == [
        ("broken", 3, 0),
        ("ok", 1, 2),
        ("ok", 3, 0),
    ]


def test_an_applications_queue_has_only_its_own_arguments(lab):
    options = "--app-defaults", "--type", "quorum", "--fault", "freeze", "--rounds", 50
    drill = lab.start("drill", *options).said("round 1 of 50")
    (queue,) = (q for q in lab.api("GET", "queues", lab.vhost) if "sacctl.drill." in q["name"])
    assert queue["arguments"] == SAC | {"x-queue-type": "quorum"}
    drill.signal(signal.SIGINT)
    drill.ends(130)
    eventually(lambda: leftovers(lab) == [])


def test_no_message_is_returned_by_two_rounds_under_a_delivery_limit(lab):
    limit_all_queues(lab, 10)
    # Left to itself, the second round would come before this window is done.
    slow = "--prefetch", 300, "--work", "12ms", "--workers", 2
    options = "--app-defaults", "--type", "quorum", "--fault", "handover", "--rounds", 2
    assert lab.json("drill", *options, *slow)["most_returns"] == 1


def test_a_limit_that_one_round_could_use_up_is_refused(lab):
    limit_all_queues(lab, 3)
    said = lab.run("drill", "--app-defaults", "--type", "quorum", code=2).stderr
    assert "a delivery limit of 3" in said
    eventually(lambda: leftovers(lab) == [])


def test_a_failing_head_keeps_its_place_through_a_peek_and_a_handover(lab):
    faults = "--fault", "peek", "--rounds", 1, "--seed", 36  # The peek comes 90 ms before.
    report = lab.json("drill", *faults, "--fail-for", "200ms", "--prefetch", 5, "--workers", 2)
    assert (report["peeks_started"], report["peeks_run"]) == (1, 1)
    assert report["failed_attempts"] >= 3 and report["messages"] == report["published"]


def test_a_peek_that_refuses_is_not_counted_as_run(lab):
    limit_all_queues(lab, 20)
    done = lab.run("drill", "--type", "quorum", "--fault", "peek", "--rounds", 1, "--workers", 2)
    assert "Peeks that ran: 0 of 1." in done.stdout and "more than 20 times" in done.stdout


def test_max_gap_fails_a_slow_failover(lab):
    report = lab.json("drill", "--fault", "freeze", "--rounds", 1, "--max-gap", "1s", code=1)
    assert report["first_violation"]["kind"] == "slow" and report["lost"] == 0


def test_a_drill_that_cannot_inject_is_unknown(lab):
    assert "ended at once" in lab.json("drill", "--worker", "false", code=5)["reason"]
    outside = {"SACCTL_SANDBOX": "/nowhere"}
    assert "needs" in lab.run("drill", "--fault", "broker-restart", env=outside, code=2).stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_drill_leaves_nothing_that_lasts(lab, number):
    drill = lab.start("drill", "--fault", "freeze", "--rounds", 50).said("round 1 of 50: freeze")
    children = psutil.Process(drill.pid).children(recursive=True)
    drill.signal(number)
    drill.ends(130 if number == signal.SIGINT else -number)
    eventually(lambda: all(is_gone(child.pid) for child in children))
    eventually(lambda: len(leftovers(lab)) == (number == signal.SIGKILL))
    for queue in lab.api("GET", "queues", lab.vhost):
        assert queue["arguments"]["x-expires"] > 0


def test_overlapping_peeks_keep_returned_messages_in_order(lab):
    peeks = "--fault", "peek", "--fail-for", "100ms", "--workers", 2, "--rounds", 3, "--seed", 1
    assert lab.json("drill", "--type", "quorum", *peeks)["peeks_run"] > 0


@pytest.mark.parametrize("options", [(), ("--partitions", 3), ("--hold", "--parallel", 2)])
def test_a_pause_holds_through_a_kill(lab, options):
    report = lab.json("drill", "--fault", "pause", "--type", "quorum", "--rounds", 2, *options)
    assert [each["worked_while_paused"] for each in report["rounds"]] == [False, False]
