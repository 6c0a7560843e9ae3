"""`consume --parallel`, judged by what the handlers themselves wrote."""

import signal
import sys
from itertools import accumulate

import pytest

from tests.integration.harness import ROOT, eventually, is_gone, lines_of, sh, stream

OK_AFTER = "--stream", "--", sys.executable, "-ISP", ROOT / "benchmarks/ok_handler.py"
# A message's body is its name. It takes for as long as a file `hold-NAME` exists.
NOTES = sh(
    'm=$(cat); echo "+$m" >> seen; while [ -e "hold-$m" ]; do sleep 0.02; done;'
    '[ -e "fail-$m" ] && exit 65; echo "-$m" >> seen'
)


def by_key(handlers, field="k"):
    return "--parallel", handlers, "--key", field


def send(lab, names, **files):
    """The first letter of each name is its key, and X has none."""
    for prefix, marked in files.items():
        for name in marked.split():
            (lab.folder / f"{prefix}-{name}").touch()
    with lab.channel() as channel:
        channel.confirm_delivery()
        for name in names.split():
            headers = {} if name[0] == "X" else {"k": name[0]}
            channel.basic_publish("", "q", name, lab.properties(headers=headers, message_id=name))


def seen(lab, *wanted):
    eventually(lambda: set(wanted) <= set(lines_of(lab.folder / "seen")))
    return lines_of(lab.folder / "seen")


def most_at_once(records):
    ends = [(r[end], step) for r in records for end, step in (("started", 1), ("finished", -1))]
    return max(accumulate(step for _, step in sorted(ends)))


def test_a_slow_key_holds_up_only_itself_and_is_all_that_repeats(lab, kind):
    lab.declare(kind)
    first = lab.worker("first", *by_key(2), *NOTES)
    lab.worker("second", *by_key(2), *NOTES)
    send(lab, "a1 a2 b1 c1 b2 a3 c2", hold="a1")
    assert "+a2" not in seen(lab, "-b2", "-c2")
    eventually(lambda: lab.status()["unacked"] == 3)
    (lab.folder / "seen").unlink()
    first.kill()
    seen(lab, "+a1")
    (lab.folder / "hold-a1").unlink()
    assert seen(lab, "-a3") == ["+a1", "-a1", "+a2", "-a2", "+a3", "-a3"]


@pytest.mark.any_version
def test_a_message_with_no_key_runs_alone(lab):
    lab.declare()
    send(lab, "a1 b1 X1 c1", hold="a1 X1")
    worker = lab.worker("w", *by_key(4), *NOTES)
    seen(lab, "-b1")
    (lab.folder / "hold-a1").unlink()
    worker.said("has no 'k' among its headers, and its body is not JSON, so it runs alone")
    (lab.folder / "hold-X1").unlink()
    assert seen(lab, "-c1")[3:] == ["-a1", "+X1", "-X1", "+c1", "-c1"]


@pytest.mark.any_version
def test_a_failing_key_shows_in_status_fills_the_window_and_is_parked(lab):
    lab.declare()
    worker = lab.worker("w", *by_key(1), "--prefetch", 4, *NOTES)
    send(lab, "a1 b1 a2 a3 b2 a4 b3", fail="a1")
    worker.said("the key 'a' fills the prefetch")
    assert {line for line in seen(lab) if line[0] == "-"} == {"-b1", "-b2"}
    hold, park, _ = lab.findings()["retrying"]["fix"].split("`")
    assert hold.startswith("# restart the workers with --hold")
    assert "with --hold" in lab.run("peek", "q", "--yes").stdout
    lab.fix({"fix": park}, "--yes")
    done = [line for line in seen(lab, "-a4", "-b3") if line.startswith("-a")]
    assert done == ["-a2", "-a3", "-a4"] and lab.ready("q.parked") == 1


@pytest.mark.any_version
def test_a_failure_behind_a_slow_head_is_shown_and_no_good_message_is_parked(lab):
    lab.declare()
    worker = lab.worker("w", *by_key(3), *NOTES)
    send(lab, "a1 b1", hold="a1", fail="b1")
    worker.wait_for("failed")
    finding = lab.findings()["retrying"]
    assert "'b1'" in finding["message"] and finding["fix"].startswith("#")
    (lab.folder / "hold-a1").unlink()
    worker.kill()
    said = lab.run("consume", "q", *by_key(3), "--max-attempts", 1, *NOTES, code=1).stderr
    assert "--on-failure park" in said and "sacctl park" not in said


@pytest.mark.any_version
def test_a_failing_head_is_parked_while_other_keys_go_on(lab):
    lab.declare()
    worker = lab.worker("w", *by_key(2, "key"), *sh('[ "$SACCTL_SEQ" ] && sleep 0.05'))
    lab.send(b'{"key": "bad"}')
    lab.run("publish", "q", "--count", 5000, "--keys", 5)
    worker.handles()
    lab.run("park", "q", "--yes")
    assert lab.ready("q.parked") == 1


@pytest.mark.any_version
def test_a_look_spares_a_waiting_message_that_expires(lab):
    lab.declare()
    lab.worker("w", *by_key(2), *NOTES)
    send(lab, "a1", fail="a1")
    lab.send(b"a2", headers={"k": "a"}, expiration="60000")
    eventually(lambda: lab.status()["unacked"] == 2)
    assert "has an expiration" in lab.run("peek", "q", "--yes", code=1).stderr


@pytest.mark.any_version
def test_a_polite_exit_finishes_all_that_run_and_starts_no_more(lab):
    lab.declare()
    worker = lab.worker("w", *by_key(3), *NOTES)
    send(lab, "a1 b1 c1 d1 a2", hold="a1 b1 c1")
    seen(lab, "+a1", "+b1", "+c1")
    held = lab.status()["active"]["in_hand"]
    assert (held["count"], held["message_id"]) == (3, "a1")
    assert "3 in hand, oldest message 'a1'" in lab.run("status", "q").stdout
    worker.signal(signal.SIGTERM)
    worker.begins_to_stop()
    for name in "b1", "a1", "c1":
        (lab.folder / f"hold-{name}").unlink()
        seen(lab, f"-{name}")
    worker.ends()
    assert len(seen(lab)) == 6 and lab.ready() == 2


@pytest.mark.any_version
def test_bad_messages_are_parked_and_counted(lab):
    lab.declare()
    send(lab, "a1 b1 c1 a2 b2 c2 a3", fail="a1 b1")
    lab.worker("w", *by_key(3), "--park-on-exit", 65, "--count", 7, *NOTES).ends()
    outcomes = {record["body"]: record["outcome"] for record in lab.workers[0].records}
    assert {name for name in outcomes if outcomes[name] == "parked"} == {"a1", "b1"}
    assert (len(outcomes), lab.ready(), lab.ready("q.parked")) == (7, 0, 2)


def test_counts_and_handovers_repeat_nothing(lab, kind):
    lab.declare(kind)
    lab.run("publish", "q", "--count", 6000, "--keys", 40)
    options = *by_key(8, "key"), *OK_AFTER, 0.01
    lab.worker("counted", "--count", 333, *options).ends()
    assert len(lab.workers[0].records) == 333 and 1 < most_at_once(lab.workers[0].records) <= 8
    for name in "ab":
        lab.worker(name, *options)
    for _ in range(2):
        lab.run("handover", "q", "--yes")
    eventually(lambda: sum(len(lines_of(worker.log)) for worker in lab.workers) >= 6000)
    assert lab.verify("--strict")["messages"] == 6000


@pytest.mark.any_version
def test_a_groups_partitions_share_the_handlers(lab):
    lab.declare("classic", "--partitions", 6)
    lab.run("publish", "q", "--count", 300, "--keys", 60)
    handler = stream("echo $$ >> pids; while read -r _; do sleep 0.01; echo ok; done")
    worker = lab.worker("w", *by_key(3, "routing_key"), "--count", 300, *handler)
    worker.ends()
    pids = lines_of(lab.folder / "pids")
    assert len(pids) == most_at_once(worker.records) == 3 and all(is_gone(int(p)) for p in pids)
    assert lab.verify("--strict")["messages"] == 300


@pytest.mark.rabbitmq(since="3.12")
def test_it_rejoins_before_the_consumer_timeout(lab):
    lab.declare("quorum", "--arg", "x-consumer-timeout=8000")
    worker = lab.worker("w", *by_key(2), *NOTES)
    send(lab, "a1 a2 b1", fail="a1")
    worker.wait_for("left")
    seen(lab, "-b1")
    (lab.folder / "fail-a1").unlink()
    assert [line for line in seen(lab, "-a2") if line[0] == "-"] == ["-b1", "-a1", "-a2"]
    assert worker.events("lost") == []


def test_a_shared_prefetch_that_is_too_small_is_named(lab):
    lab.declare("quorum")
    lab.worker("serial")
    worker = lab.worker("w", *by_key(8), *NOTES)
    worker.said("too small for --parallel 8").wait_for("joined", prefetch=1)


def test_the_drill_covers_it(lab, kind):
    faults = [
        word for name in ("kill", "term", "disconnect", "freeze") for word in ("--fault", name)
    ]
    report = lab.json("drill", "--type", kind, "--parallel", 4, "--rounds", 4, *faults)
    assert report["sequences"] == 8 and all(each["hit"] for each in report["rounds"])
