"""S1, in virtual time: a command waits only where there is a sign that it has to."""

import pytest
from msgspec import structs

from sacctl.rabbit.markers import Pause
from sacctl.rabbit.statistics import ROW_LAG, TAG_LAG
from tests.simulation.lab import NO_LIMIT
from tests.simulation.rabbit.line import V40, V43

AT_ONCE = 1.0
"""Each request takes its time here too."""
each_4_x = pytest.mark.parametrize("version", [V40, V43])


def two_applications(lab, work=0.01):
    lab.queue("q", "quorum", delivery_limit=NO_LIMIT)
    return [lab.application("q", tag, work=work) for tag in "ab"]


@each_4_x
@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("status q", 0),
        ("status q --active", 0),
        ("wait q --standbys 1", 0),
        ("handover q", 1),
        ("handover q --force --dry-run", 0),
    ],
)
def test_healthy_applications_need_no_wait(new_lab, version, command, code):
    lab = new_lab(version)
    two_applications(lab)
    lab.wait(20)
    assert lab.run(command, code=code).seconds < AT_ONCE


@each_4_x
def test_the_answer_says_how_old_it_may_be(new_lab, version):
    lab = new_lab(version)
    two_applications(lab)
    lab.wait(20)
    (status,) = lab.run("status q --json").json["queues"]
    assert status["as_of"] - status["counts_as_of"] == pytest.approx(TAG_LAG - ROW_LAG, abs=0.2)


@pytest.mark.parametrize("seed", range(10))
def test_a_consumer_that_has_died_is_never_named(new_lab, seed):
    lab = new_lab(V43, seed)
    first, _ = two_applications(lab)
    lab.wait(20)
    first.close()
    assert lab.run("status q --active").stdout == "b\n"


@each_4_x
def test_a_consumer_that_has_long_been_stuck_needs_no_wait(new_lab, version):
    lab = new_lab(version)
    two_applications(lab, work=None)
    lab.wait(20)
    lab.send("q", 5)
    lab.wait(100)
    done = lab.run("status q")
    assert "critical stuck" in done.stdout and done.seconds < AT_ONCE
    assert lab.run("handover q --force --dry-run").seconds < AT_ONCE


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("waiting", [0, 5])
def test_a_handover_waits_only_for_the_api_to_show_the_successor(new_lab, waiting, seed):
    lab = new_lab(V43, seed)
    two_applications(lab, work=None)
    lab.wait(20)
    lab.send("q", waiting)
    lab.wait(100)
    assert lab.run("handover q --force --yes").seconds < ROW_LAG + 2 * AT_ONCE
    assert lab.active() == "b" and "stuck" not in lab.run("status q").stdout


def test_a_pause_with_no_end_becomes_a_warning_after_an_hour(lab):
    lab.queue("q")
    lab.worker("a")
    lab.worker("b")
    lab.run("pause q --yes")
    lab.keep_sending(2, "q")
    lab.wait(100)
    assert lab.run("check q").stdout.startswith("SAC OK")
    marker = next(each for name, each in lab.node.exchanges.items() if "paused" in name)
    pause = Pause.of_marker(marker.arguments)
    marker.arguments |= structs.replace(pause, since=pause.since - 3600).as_arguments
    assert "paused" in lab.run("check q", code=1).stdout and not lab.handled["q"]


def test_a_pause_refuses_more_queues_than_it_can_hold(lab):
    for number in range(513):
        lab.queue(f"q{number}")
    lab.wait(20)
    assert "would hold 513" in lab.run("pause --match q* --dry-run", code=2).stderr
