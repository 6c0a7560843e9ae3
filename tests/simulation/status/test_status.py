"""What `status` and `check` say while the broker's statistics lag."""

import pytest

from sacctl.rabbit.statistics import TAG_LAG
from sacctl.status.api_source import FEW_QUEUES
from tests.simulation.rabbit.line import V43


def served_just_now(lab, kind, others):
    """The statistics have 'q' with no consumer. The user that is returned gets no live count."""
    for name in ["q", *(f"other-{number}" for number in range(others))]:
        lab.queue(name, kind)
    lab.wait(20)
    lab.application("q")
    return lab.user(tags=("monitoring",))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("others", [0, FEW_QUEUES])
def test_a_list_of_any_length_waits_for_a_consumer_that_is_not_listed_yet(
    new_lab, kind, others, seed
):
    lab = new_lab(V43, seed)
    onlooker = served_just_now(lab, kind, others)
    queues = lab.run("status --json", user=onlooker).json["queues"]
    assert [each["state"] for each in queues] == ["no-consumers"] * others + ["active"]
    assert queues[-1]["name"] == "q"


@pytest.mark.parametrize("seed", range(3))
def test_a_check_of_many_queues_raises_no_alarm_for_such_a_consumer(new_lab, kind, seed):
    lab = new_lab(V43, seed)
    for number in range(FEW_QUEUES):
        lab.application(lab.queue(f"other-{number}", kind).name)
    onlooker = served_just_now(lab, kind, others=0)
    checked = lab.run("check --min-standbys 0 --ignore delivery-limit", user=onlooker)
    assert checked.stdout.startswith("SAC OK")


def test_a_live_count_of_no_consumers_needs_no_wait(lab, kind):
    lab.queue("q", kind)
    lab.wait(20)
    checked = lab.run("check q", code=2)
    assert "no-consumer" in checked.stdout and checked.seconds < 2


@pytest.mark.parametrize("seed", range(12))
def test_the_wait_for_new_consumers_is_not_added_to_that_for_the_statistics(new_lab, kind, seed):
    lab = new_lab(V43, seed)
    application = lab.application(lab.queue("q", kind).name)
    lab.wait(20)
    application.close()
    done = lab.run("status q --json", user=lab.user())
    assert done.json["queues"][0]["state"] == "no-consumers"
    assert done.seconds < TAG_LAG + 1
