"""A broker with a short consumer timeout, no rates, and relaxed checks on a redeclare."""

from itertools import pairwise

import pytest

from tests.integration.harness import SAC, eventually, installed_version, lines_of, no_api, sh

RELAXED = "quorum_queue.property_equivalence.relaxed_checks_on_redeclaration = true"
NO_RATES = "management.rates_mode = none"
# It hangs once, on message 2.
HANGS = sh("[ $SACCTL_SEQ = 2 ] && mkdir hung 2>/dev/null && sleep 6; echo $SACCTL_SEQ >> seen")

pytestmark = pytest.mark.broker(
    # An older broker would not boot with the setting for redeclares.
    config="\n".join(
        ["consumer_timeout = 3000", NO_RATES, RELAXED * (installed_version() >= (3, 12))]
    ),
    evaluate="application:set_env(rabbit, channel_tick_interval, 1000).",
)


def assert_order_through_a_hang(lab):
    # Staggered deliveries, so that they do not all expire together.
    lab.run("publish", "q", "--count", 800, "--rate", 200)
    eventually(lambda: len(set(lines_of(lab.folder / "seen"))) == 800)
    # A backlog can time out too, which repeats a message.
    numbers = list(map(int, lines_of(lab.folder / "seen")))
    assert numbers[0] == 1 and all(after <= before + 1 for before, after in pairwise(numbers))


@pytest.mark.parametrize("prefetch", [1, 5])
def test_a_consumer_timeout_is_survived_in_order(lab, prefetch):
    lab.declare("quorum", "--arg", "x-consumer-timeout=3000")
    first, _ = (lab.worker(name, "--prefetch", prefetch, *HANGS) for name in "ab")
    assert_order_through_a_hang(lab)
    first.wait_for("lost")


def test_the_same_with_an_adopted_unlimited_prefetch(lab):
    lab.declare("quorum", "--arg", "x-consumer-timeout=3000")
    theirs = lab.plain("theirs", prefetch=0)
    for name in "ab":
        lab.worker(name, *HANGS).wait_for("joined", prefetch=0)
    theirs.kill()
    assert_order_through_a_hang(lab)


def test_the_same_with_nothing_but_the_read_permission(lab):
    lab.declare("quorum", "--arg", "x-consumer-timeout=3000")
    blind = lab.user(read="^q$") | no_api()
    for name in "ab":
        lab.worker(name, "--assume-sac", "--prefetch", 500, *HANGS, env=blind)
    assert_order_through_a_hang(lab)


def test_a_quorum_queue_is_never_taken_for_classic(lab):
    with lab.channel() as channel:
        channel.queue_declare("q", durable=True, arguments=SAC | {"x-queue-type": "quorum"})
    lab.send(b"precious")
    stops = "consume", "q", "--assume-sac", "--max-attempts", 1, "--", "false"
    for env in no_api(), no_api() | lab.user(read="^q$"):
        assert "may have a delivery limit" in lab.run(*stops, env=env, code=2).stderr
    for env in {}, no_api():
        said = lab.run("declare", "q", "--type", "classic", env=env, code=4).stderr
        assert "x-queue-type is quorum; asked for: classic" in said


def test_a_classic_queue_is_known_by_the_read_permission_alone(lab):
    lab.declare()
    lab.send(b"precious")
    stops = "consume", "q", "--assume-sac", "--max-attempts", 1, "--", "false"
    assert "gave up" in lab.run(*stops, env=no_api() | lab.user(read="^q$"), code=1).stderr


def test_without_rates_a_consumer_that_acks_is_not_called_stuck(lab, kind):
    lab.declare(kind)
    lab.run("publish", "q", "--count", 2000)
    busy, _ = lab.plain("busy", work=0.1), lab.plain("standby")
    eventually(lambda: len(busy.bodies) > 200)
    line = lab.run("check", "q", "--stuck-after", 5).stdout
    assert line.startswith("SAC OK") and "keeps no rates" in line
    assert lab.status()["ack_rate"] is None
