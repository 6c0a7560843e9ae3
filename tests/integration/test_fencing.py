"""One worker at a time, judged by what the handlers themselves wrote."""

import signal

import pytest

from tests.integration.harness import Lab, Sandbox, eventually, is_gone, lines_of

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
    old.said("reconnecting")
    eventually(lambda: [each["name"] for each in lab.status()["standbys"]] == ["old"])


def test_a_silent_cut_is_fenced_before_the_standby_starts(lab, kind):
    relay = lab.relay()
    old = two_workers(lab, kind, env={"SACCTL_URL": relay.url})
    relay.flowing.clear()
    assert_no_overlap(lab)
    old.said("no word from")


def test_a_frozen_workers_handler_is_stopped_for_it(lab, kind):
    old = two_workers(lab, kind, "--max-attempts", 1, "--on-failure", "park")
    old.signal(signal.SIGSTOP)
    assert_no_overlap(lab)
    old.signal(signal.SIGCONT)
    old.said("reconnecting")
    assert old.records == []
    assert_no_overlap(lab)


def test_a_woken_worker_starts_nothing_that_it_had_prefetched(lab, kind):
    lab.declare(kind)
    script = "echo $SACCTL_CONSUMER >> ran; until [ -e go ]; do sleep 0.02; done"
    handler = "--heartbeat", 60, "--prefetch", 10, "--", "sh", "-c", script
    old, new = lab.worker("old", *handler), lab.worker("new", *handler)
    lab.run("publish", "q", "--count", 10)
    eventually(lambda: lines_of(lab.folder / "ran"))
    old.signal(signal.SIGSTOP)
    (lab.folder / "go").touch()
    lab.disconnect("old")
    eventually(lambda: len(new.records) == 10)
    old.signal(signal.SIGCONT)
    old.said("reconnecting")
    assert lines_of(lab.folder / "ran").count("old") == 1
    assert lab.verify()["messages"] == 10


def test_a_changed_password_ends_the_worker(lab):
    lab.declare()
    login = lab.user("management", ".*", ".*", ".*")
    worker = lab.worker("a", env=login)
    lab.api("PUT", "users", login["SACCTL_USERNAME"], password="another", tags="")
    lab.disconnect("a")
    worker.said("refused the login").ends(3)


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    config = tmp_path_factory.mktemp("broker") / "rabbitmq.conf"
    config.write_text("consumer_timeout = 3000\n")
    sandbox = Sandbox("--broker-config", config)
    yield sandbox
    sandbox.close()


@pytest.mark.parametrize("prefetch", [1, 5])
def test_a_consumer_timeout_is_survived_in_order(impatient, tmp_path, prefetch):
    lab = Lab(impatient, tmp_path)
    try:
        lab.declare("quorum", "--arg", "x-consumer-timeout=3000")
        # Staggered deliveries, so that they do not all expire together.
        script = (
            "[ $SACCTL_SEQ = 2 ] && mkdir hung 2>/dev/null && sleep 999; echo $SACCTL_SEQ >> seen"
        )
        first, _ = (
            lab.worker(name, "--prefetch", prefetch, "--", "sh", "-c", script) for name in "ab"
        )
        lab.run("publish", "q", "--count", 12, "--rate", 3)
        first.said("will rejoin")
        lab.run("wait", "q", "--drained", "--standbys", 1)
        assert lines_of(tmp_path / "seen") == [str(seq) for seq in range(1, 13)]
    finally:
        lab.close()
