"""A group's size changes no promise."""

import signal

import pytest

from tests.integration.harness import eventually, lines_of, stream

pytestmark = pytest.mark.any_version

ANSWERS = "while read -r _; do echo $SACCTL_QUEUE >> seen; echo ok; done"


def test_a_forced_close_of_32_busy_partitions_overlaps_nowhere(lab):
    group = "--partitions", 32, "--workers", 2, "--heartbeat", 5
    report = lab.json("drill", *group, "--fault", "disconnect", "--rounds", 2, "--work", "20ms")
    assert [each["hit"] for each in report["rounds"]] == [True, True]


@pytest.mark.parametrize("event", ["sigterm", "newcomer"])
@pytest.mark.long
def test_long_messages_finish_while_508_partitions_move(lab, event):
    lab.declare("classic", "--partitions", 512)
    lab.run("publish", "q", "--keys", 5000, "--count", 5000)
    slow = "case $SACCTL_QUEUE in q.7|q.170|q.340|q.500) true;; *) false;; esac"
    hold = "echo $SACCTL_CONSUMER >> began; until [ -e go ]; do sleep 0.1; done"
    script = f"read -r _; if {slow}; then {hold}; echo $SACCTL_CONSUMER >> ended; fi; echo ok"
    # Beside other tests' clusters, starting 512 handlers can take longer than the default lease.
    options = "--stop-timeout", "5m", "--heartbeat", 20, *stream(f"{script}; {ANSWERS}")
    first = lab.worker("a", *options)
    eventually(
        lambda: len(lines_of(lab.folder / "began")) == 4 and len(lines_of(first.log)) > 4800, 240
    )
    second = lab.worker("b", *["--standby"] * (event == "sigterm"), *options)
    if event == "sigterm":
        first.signal(signal.SIGTERM)
    else:
        first.begins_to_step_aside(times=256)
    lab.run("publish", "q", "--keys", 5000, "--count", 5000)
    second.wait_for("active", times=500 if event == "sigterm" else 250)
    (lab.folder / "go").touch()
    eventually(lambda: len(lines_of(first.log) + lines_of(second.log)) >= 10_000, 120)
    assert lines_of(lab.folder / "ended")[:4] == lines_of(lab.folder / "began")[:4] == ["a"] * 4
    assert first.events("lost") == []
    assert lab.verify("--strict")["messages"] == 10_000


@pytest.mark.long
def test_a_low_limit_on_open_files_parks_nothing(lab):
    lab.declare("classic", "--partitions", 512)
    lab.run("publish", "q", "--keys", 5000, "--count", 5000)
    options = "--count 5000 --log log --max-attempts 1 --on-failure park --stream"
    consume = f"sacctl consume q {options} -- sh -c '{ANSWERS}'"
    assert "ulimit -n" in lab.shell(f"ulimit -n 1024; {consume}", code=2).stderr
    lab.shell(f"ulimit -Sn 1024; {consume}")
    assert lab.json("verify", "log", "--strict").items() >= {"parked": 0, "messages": 5000}.items()
