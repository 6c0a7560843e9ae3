"""One worker at a time, judged by what the handlers themselves wrote."""

import signal
from contextlib import suppress

import psutil
import pytest

from tests.integration.harness import eventually, is_gone, lines_of, sh

# A grandchild does the writing, so the whole family has to be stopped.
# `timeout` moves to a process group of its own.
TICKS = (
    "--",
    "timeout",
    "999",
    "sh",
    "-c",
    "(while :; do echo $SACCTL_CONSUMER >> ticks; sleep 0.01; done) & wait",
)


def two_workers(lab, kind, *args, env=None):
    lab.declare(kind)
    old = lab.worker("old", "--heartbeat", 2, *args, *TICKS, env=env)
    lab.worker("new", "--heartbeat", 2, *args, *TICKS)
    lab.run("publish", "q", "--count", 3)
    eventually(lambda: lines_of(lab.folder / "ticks"))
    return old


def assert_no_overlap(lab):
    eventually(lambda: lines_of(lab.folder / "ticks").count("new") > 50)
    ticks = lines_of(lab.folder / "ticks")
    assert ticks[0] == "old" and "old" not in ticks[ticks.index("new") :]


def test_a_slow_handler_keeps_the_role(lab, kind):
    lab.declare(kind)
    handler = "--heartbeat", 2, "--", "sh", "-c", "echo $SACCTL_CONSUMER >> ran; sleep 20"
    slow = lab.worker("slow", "--count", 1, *handler)
    lab.worker("standby", *handler)
    lab.run("publish", "q", "--count", 1)
    slow.ends()
    assert lines_of(lab.folder / "ran") == ["slow"]


@pytest.mark.quick
def test_kill_9_takes_the_handler_along(lab, kind):
    two_workers(lab, kind).kill()
    assert_no_overlap(lab)


def test_kill_9_reaches_a_child_in_a_session_of_its_own(lab):
    lab.declare()
    lab.run("publish", "q", "--count", 1)
    worker = lab.worker("a", "--", "sh", "-c", "setsid sleep 999 & echo $! > pid; wait")
    (pid,) = eventually(lambda: lines_of(lab.folder / "pid"))
    worker.kill()
    eventually(lambda: is_gone(int(pid)))


def test_a_forced_close_stops_the_handler_and_the_worker_rejoins(lab, kind):
    old = two_workers(lab, kind, "--prefetch", 3)
    lab.disconnect("old")
    assert_no_overlap(lab)
    old.wait_for("lost")
    eventually(lambda: [each["name"] for each in lab.status()["standbys"]] == ["old"])


def test_a_silent_cut_is_fenced_before_the_standby_starts(lab, kind):
    relay = lab.relay()
    old = two_workers(lab, kind, env={"SACCTL_URL": relay.url})
    relay.flowing.clear()
    assert_no_overlap(lab)
    old.said("no answer from")


def test_a_frozen_workers_handler_is_stopped_for_it(lab, kind):
    old = two_workers(lab, kind, "--max-attempts", 1, "--on-failure", "park")
    old.signal(signal.SIGSTOP)
    assert_no_overlap(lab)
    old.signal(signal.SIGCONT)
    old.wait_for("lost")
    assert old.records == []
    assert_no_overlap(lab)


def test_a_woken_worker_starts_nothing_that_it_had_prefetched(lab, kind):
    lab.declare(kind)
    script = "echo $SACCTL_CONSUMER >> ran; until [ -e go ]; do sleep 0.02; done"
    handler = "--heartbeat", 6, "--prefetch", 10, "--", "sh", "-c", script
    old, new = lab.worker("old", *handler), lab.worker("new", *handler)
    lab.run("publish", "q", "--count", 10)
    eventually(lambda: lines_of(lab.folder / "ran"))
    old.signal(signal.SIGSTOP)
    (lab.folder / "go").touch()
    lab.disconnect("old")
    eventually(lambda: len(new.records) == 10)
    old.signal(signal.SIGCONT)
    old.wait_for("lost")
    assert lines_of(lab.folder / "ran").count("old") == 1
    assert lab.verify()["messages"] == 10


def test_a_changed_password_ends_the_worker(lab):
    lab.declare()
    login = lab.user("management", ".*", ".*", ".*")
    worker = lab.worker("a", env=login)
    lab.api("PUT", "users", login["SACCTL_USERNAME"], password="another", tags="")
    lab.disconnect("a")
    worker.said("refused the login").ends(3)


def test_a_daemon_that_the_handler_left_behind_goes_with_it(lab):
    lab.declare()
    lab.run("publish", "q", "--count", 1)
    worker = lab.worker("a", *sh("(setsid sleep 999 & echo $! > new); mv new pid; sleep 999"))
    (pid,) = eventually(lambda: lines_of(lab.folder / "pid"))
    worker.kill()
    eventually(lambda: is_gone(int(pid)), 10)


@pytest.mark.parametrize("successor_is_new", [False, True])
def test_a_successor_waits_for_a_frozen_predecessors_lease(lab, successor_is_new):
    lab.declare()
    handler = "--heartbeat", 6, *TICKS
    old = lab.worker("old", *handler)
    lab.run("publish", "q", "--count", 3)
    eventually(lambda: lines_of(lab.folder / "ticks"))
    connection = eventually(lambda: lab.status()["active"]["connection"])
    if successor_is_new:
        old.signal(signal.SIGSTOP)
    lab.worker("new", *handler)
    old.signal(signal.SIGSTOP)
    lab.api("DELETE", "connections", connection)
    assert_no_overlap(lab)


def test_a_successor_waits_for_a_distant_predecessor(lab, kind):
    relay = lab.relay()
    two_workers(lab, kind, env={"SACCTL_URL": relay.url})
    connection = eventually(lambda: lab.status()["active"]["connection"])
    relay.latency = 0.25
    lab.api("DELETE", "connections", connection)
    assert_no_overlap(lab)


def test_after_a_polite_exit_a_successor_does_not_wait(lab, kind):
    lab.declare(kind)
    handler = "--prefetch", 50, "--takeover-delay", "1h", *sh("sleep 0.01")
    first, second, third = (lab.worker(name, *handler) for name in "abc")
    lab.run("publish", "q", "--count", 3000)
    first.handles().stop()
    second.handles()
    lab.run("handover", "q", "--yes")
    assert third.handles().records[0]["redelivered"]


@pytest.mark.parametrize(("prefetch", "megabytes"), [(1, 15), (3, 5)])
def test_a_large_message_over_a_slow_link_is_handled(lab, kind, prefetch, megabytes):
    lab.declare(kind)
    count = 15 // megabytes
    lab.send(*[b"x" * megabytes * 10**6] * count)
    slow = {"SACCTL_URL": lab.relay(bytes_per_second=10**7 / 8).url}
    options = "--count", count, "--prefetch", prefetch, "--heartbeat", 2
    worker = lab.worker("a", *options, *sh("wc -c >> sizes; sleep 3"), env=slow)
    eventually(lambda: len(worker.records) == count or worker.events("lost"))
    assert lines_of(lab.folder / "sizes") == [f"{megabytes}000000"] * count
    worker.ends()


def test_a_lost_guardian_is_replaced_with_a_word_and_a_growing_pause(lab):
    lab.declare()
    old = lab.worker("old", *TICKS)

    def guardian():
        with suppress(psutil.Error):
            children = psutil.Process(old.pid).children()
            return next((c for c in children if "guardian.py" in " ".join(c.cmdline())), None)

    for pause in "10 ms", "20 ms", "40 ms":
        eventually(guardian).kill()
        old.said(f"the guardian is gone (killed by signal 9); starting another in {pause}")
    eventually(guardian)
    lab.worker("new", *TICKS)
    lab.run("publish", "q", "--count", 3)
    eventually(lambda: lines_of(lab.folder / "ticks"))
    old.kill()
    assert_no_overlap(lab)


def test_a_queue_that_gives_up_sooner_than_any_lease_is_refused(lab):
    lab.declare("quorum", "--arg", "x-consumer-disconnected-timeout=100")
    said = lab.run("consume", "q", "--idle-timeout", 1, code=4).stderr
    assert "500 ms or more" in said
