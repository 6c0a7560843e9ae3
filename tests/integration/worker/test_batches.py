"""`--batch` and `--warm`, with real handlers."""

import json
import signal
import sys

import pytest

from tests.integration.harness import eventually, is_gone, lines_of, sh, stream

BATCHES = """
import json, sys
for line in sys.stdin:
    numbers = [int(record["body"]) for record in json.loads(line)]
    if sys.argv[1] == "some" and 13 in numbers[1:]:
        numbers = numbers[: numbers.index(13)]
    if 13 not in numbers:
        print(json.dumps(numbers), file=open("seen", "a"), flush=True)
    print("park bad" if 13 in numbers else f"ok {len(numbers)}", flush=True)
"""
WARM = stream(
    "echo $$ >> started; until [ -e warmed ]; do sleep 0.02; done; echo ready; "
    "while read -r _; do echo $$ >> served; echo ok; done"
)


def numbers_in(lab, name):
    return [json.loads(line) for line in lines_of(lab.folder / name)]


@pytest.mark.parametrize(
    ("answers", "by_key"), [("all", ()), ("some", ()), ("all", ("--parallel", 3, "--key", "k"))]
)
def test_only_the_bad_message_of_a_batch_is_parked(lab, kind, answers, by_key):
    lab.declare(kind)
    for number in range(60):
        lab.send(b"%d" % number, headers={"k": number % 2})
    handler = "--stream", "--", sys.executable, "-c", BATCHES, answers
    worker = lab.worker("w", "--batch", 8, "--batch-wait", 1, "--count", 50, *by_key, *handler)
    worker.ends()
    batches = numbers_in(lab, "seen")
    seen = [number for batch in batches for number in batch]
    assert max(map(len, batches)) == 8 and len(set(seen)) == len(seen) == 49
    for key in 0, 1:
        of_key = [number for number in seen if number % 2 == key]
        assert of_key == [number for number in range(key, 60, 2) if number != 13][: len(of_key)]
    outcomes = {int(record["body"]): record["outcome"] for record in worker.records}
    assert len(worker.records) == 50 and outcomes == dict.fromkeys(seen, "done") | {13: "parked"}
    eventually(lambda: (lab.ready(), lab.ready("q.parked")) == (10, 1))


@pytest.mark.any_version
def test_a_command_gets_even_one_message_as_an_array(lab):
    lab.declare()
    lab.send(b"only")
    worker = lab.worker("w", "--batch", 5, "--count", 1, "--no-body", *sh("cat > given"))
    worker.ends()
    ((given,),) = numbers_in(lab, "given")
    assert (given["body"], given["attempt"]) == ("only", 1) and "body" not in worker.records[0]


@pytest.mark.any_version
def test_a_warm_worker_joins_when_ready_and_comes_back_without_waiting(lab):
    lab.declare()
    first = lab.worker("a", "--warm", *WARM, wait=False)
    eventually(lambda: numbers_in(lab, "started"))
    assert lab.status()["state"] == "no-consumers"
    (lab.folder / "warmed").touch()
    first.wait_for("joined")
    lab.worker("b", "--warm", *WARM)
    lab.send(b"one")
    eventually(lambda: first.records)
    (lab.folder / "warmed").unlink()  # No further handler gets ready.
    lab.run("handover", "q", "--yes")
    lab.send(b"two")
    served = eventually(lambda: len(pids := numbers_in(lab, "served")) == 2 and pids)
    assert served == numbers_in(lab, "started")[:2] and is_gone(served[0])
    lab.run("handover", "q", "--yes", "--to", "a")
    lab.send(b"three")
    (lab.folder / "warmed").touch()
    eventually(lambda: len(first.records) == 2)
    assert len(set(numbers_in(lab, "served"))) == 3


@pytest.mark.any_version
def test_a_waiting_handler_that_dies_is_replaced_and_none_outlives_its_worker(lab):
    lab.declare()
    (lab.folder / "warmed").touch()
    worker = lab.worker("w", "--warm", "--parallel", 3, "--key", "k", *WARM)
    started = numbers_in(lab, "started")
    assert len(started) == 3
    lab.run("-KILL", started[0], program="kill")
    started = eventually(lambda: len(pids := numbers_in(lab, "started")) == 4 and pids)
    worker.signal(signal.SIGKILL)
    eventually(lambda: all(map(is_gone, started)))


@pytest.mark.any_version
def test_a_slow_start_is_no_attempt_and_is_noticed(lab):
    lab.declare()
    lab.send(b"good")
    handler = stream("until [ -e go ]; do sleep 0.05; done; read -r _; echo ok")
    options = "--timeout", 4, "--max-attempts", 1, "--on-failure", "park", "--count", 1
    worker = lab.worker("w", *options, *handler).said("has not read its first message")
    (lab.folder / "go").touch()
    worker.ends()
    assert [record["outcome"] for record in worker.records] == ["done"]


@pytest.mark.any_version
@pytest.mark.parametrize(
    ("options", "script", "words"),
    [
        ((), "read -r _; echo saving; sleep 99", "send its logs to stderr"),
        ((), "read -r _; sleep 99", "flush stdout after each answer"),
        ((), "echo ready; sleep 99", "only for --warm"),
        (("--warm",), "echo starting; sleep 99", "has to print only `ready` first"),
        (("--warm",), "sleep 99", "has not printed and flushed the line `ready`"),
    ],
)
def test_a_handlers_mistake_is_named_with_its_remedy(lab, options, script, words):
    lab.declare()
    lab.send(b"good")
    lab.worker("w", *options, *stream(script), wait=False).said(words)


@pytest.mark.any_version
def test_workers_whose_handlers_cannot_start_give_way_and_do_not_churn(lab):
    lab.declare()
    broken = [lab.worker(name, *stream("exit 1")) for name in "ab"]
    lab.send(b"good")
    broken[1].wait_for("active")
    # By its sixth try it has been unfit for long enough to give way, were it going to.
    broken[1].said("again in 6.4 s")
    status = lab.status()
    assert status["active"]["name"] == "b" and not broken[1].events("left")
    assert {"worker-unfit", "no-standby"} <= {each["code"] for each in status["findings"]}
    well = lab.worker("c", *stream("read -r _; echo ok"))
    eventually(lambda: well.records)


@pytest.mark.any_version
def test_a_warm_handler_that_dies_before_it_reads_lets_a_standby_try(lab):
    lab.declare()
    lab.worker("a", "--warm", *stream("echo ready; sleep 0.2; exit 1"))
    well = lab.worker("b", *stream("read -r _; echo ok"))
    lab.send(b"good")
    eventually(lambda: well.records)


@pytest.mark.any_version
def test_an_emptied_worker_takes_the_partitions_of_one_that_is_unfit(lab):
    lab.declare("classic", "--partitions", 2)
    lab.worker("a", *stream("exit 1"))
    emptied = lab.worker("b", "--", "true")
    lab.run("handover", "q", "--from", "b", "--yes")
    for partition in "q.0", "q.1":
        lab.send(b"good", queue=partition)
    eventually(lambda: len(emptied.records) == 2)


@pytest.mark.any_version
def test_the_head_of_a_batch_is_not_parked_on_a_guess(lab):
    lab.declare()
    lab.send(b"good", b"bad")
    lab.worker("w", "--batch", 2, "--batch-wait", 60, "--", "sleep", "999")
    assert (
        "a batch of 2"
        in eventually(lambda: lab.findings("q", "--stuck-after", 1).get("stuck"))["message"]
    )
    assert "no message of it has failed alone" in lab.run("park", "q", "--yes", code=1).stderr
