"""With `--hold`, a key that fails, is throttled or is slow delays only itself."""

from itertools import pairwise

import pytest

from sacctl.worker.logic.events import Outcome
from tests.unit.worker.simulation import faults
from tests.unit.worker.test_holding import HOUR, Accounts, finish, held_queue, unhandled, world_with

HEALTHY = "0123456789"
MANY = [chr(0x100 + number) for number in range(500)]
DEFAULTS = {"prefetch": 128, "retry_max": 30, "logs_attempts": False}


def relay(handler, parallel=8, workers=1, setup=None, **rules):
    return world_with(handler, workers, parallel, setup=setup, **DEFAULTS | rules)


def seconds_for(world, keys, patience=120):
    began, waiting = world.now, unhandled(world, keys)
    while waiting and world.now < began + patience:
        world.run(0.05)
        waiting = [each for each in waiting if not each.is_taken]
    assert not waiting
    return world.now - began


def told(world):
    return world.active.worker.seats(world.now)[0].held_keys


@pytest.mark.parametrize(("parallel", "pause"), [(8, 30), (None, 1)])
def test_a_retry_after_delays_its_key_alone(parallel, pause):
    """K1."""
    world = relay(handler := Accounts(throttled="a"), parallel, setup={"pause": pause})
    world.publish(200, "a")
    world.publish(500, HEALTHY)
    assert seconds_for(world, HEALTHY) < 1 + 5 / (parallel or 1)
    assert [(each.key, each.cause) for each in told(world).oldest] == [("a", "throttled")]
    handler.mend()
    finish(world, strict=True)
    times = [each.started for each in world.attempts if each.sequence[2] == "a" and each.seq == 1]
    assert all(later - earlier >= pause for earlier, later in pairwise(times))


@pytest.mark.parametrize("batch", [1, 20])
@pytest.mark.parametrize("hold", [True, False])
def test_it_does_so_however_many_keys_get_one(hold, batch):
    world = relay(Accounts(throttled=MANY[:50]), setup={"pause": 30}, hold=hold, batch=batch)
    for key in MANY[:50]:
        world.publish(1, [key])
        world.publish(10, HEALTHY)
    assert seconds_for(world, HEALTHY) < 3


@pytest.mark.parametrize("keys", [MANY[:12], MANY], ids=len)
def test_the_others_flow_behind_5000_failing_messages_again_and_again(keys):
    """K2."""
    world = relay(handler := Accounts(keys))
    for _ in range(2):
        world.publish(5000, keys)
        world.publish(3, HEALTHY)
    assert seconds_for(world, HEALTHY) < 10
    handler.mend()
    finish(world, strict=True)


@pytest.mark.parametrize("seconds", [0.3, 2, HOUR])
def test_a_slow_key_is_moved_while_its_message_is_being_handled(seconds):
    """K3."""
    world = relay(handler := Accounts(slow="a", slow_seconds=seconds), timeout=2 * HOUR)
    world.publish(1000, "a")
    world.publish(500, HEALTHY)
    assert seconds_for(world, HEALTHY) < 4
    assert [(each.key, each.cause) for each in told(world).oldest] == [("a", "slow")]
    if seconds < HOUR:
        handler.mend()
        finish(world, strict=True)


@pytest.mark.parametrize("parallel", [None, 2, 8])
def test_keys_that_hang_leave_the_others_half_of_the_time(parallel):
    """K3."""
    hanging = MANY[:8]
    world = relay(Accounts(slow=hanging, slow_seconds=HOUR), parallel, timeout=2, retry_max=0.1)
    world.publish(200, hanging)
    world.run(40)
    world.publish(2000, MANY[8:])
    assert seconds_for(world, MANY[8:]) < 2.5 + 2.1 * 2000 * 0.01 / (parallel or 1)


@pytest.mark.parametrize("others_hang", [False, True])
def test_a_held_key_that_recovers_does_not_wait_for_other_held_keys(others_hang):
    world = relay(
        handler := Accounts("abcz", slow_seconds=HOUR if others_hang else 1), 2, timeout=2
    )
    world.publish(600, "abc")
    world.publish(200, "z")
    world.run(10)
    handler.broken, handler.slow = set(), "abc"
    faults.hand_over(world.active)
    assert seconds_for(world, "z") < 20
    assert others_hang or all(any(m.is_taken for m in world.messages if m.key == k) for k in "abc")


def test_held_keys_that_hang_for_good_never_take_the_last_handler():
    world = relay(handler := Accounts(MANY[:20], slow_seconds=HOUR))
    world.publish(200, MANY[:20])
    world.run(5)
    handler.slow = MANY[:20]
    world.run(60)
    world.publish(200, HEALTHY)
    assert seconds_for(world, HEALTHY) < 3


@pytest.mark.parametrize("keys", ["a", "abc", "a" * 10 + HEALTHY, MANY], ids=len)
@pytest.mark.parametrize("batch", [1, 50])
def test_a_healthy_busy_queue_moves_nothing(keys, batch):
    def with_hiccups(world, _):
        return 0.35 if world.chance.random() < 0.002 else 0.02, Outcome.DONE

    world = relay(with_hiccups, batch=batch)
    world.publish(2000, keys)
    world.finish()
    assert not held_queue(world).written - held_queue(world).acked
    assert not held_queue(world).copies_written


@pytest.mark.parametrize("keys", ["a", MANY[:60]], ids=len)
def test_a_ten_minute_outage_moves_a_bounded_number_however_often_workers_change(keys):
    world = relay(handler := Accounts(keys, 0.002), workers=2, setup={"tick": 0.4})
    world.publish(12_000, keys)
    for strike in faults.hand_over, faults.force_close:
        world.run(200)
        strike(world.active)
    world.run(200)
    assert 5000 < held_queue(world).copies_written <= 10_000
    assert "outage" in told(world).obstacle
    handler.mend()
    finish(world)


def test_keys_that_stay_down_do_not_make_each_success_a_recovery():
    world = relay(Accounts(MANY[:12]), retry_max=0.5)
    world.publish(100, MANY[:12])
    for _ in range(20):
        world.run(1)
        world.publish(1, HEALTHY)
    assert sum("has succeeded" in line for line in world.active.said) <= 1


def test_nothing_is_moved_while_the_worker_cannot_reach_its_service():
    world = relay(lambda *_: (0.01, Outcome.TROUBLE))
    world.publish(500, HEALTHY)
    world.run(60)
    assert not held_queue(world).copies_written


def test_a_message_that_cannot_be_copied_keeps_only_its_key_in_the_window():
    """K4."""
    world = relay(handler := Accounts("ab"), workers=0)
    world.publish(3, "a")
    world.messages[0].header_size = 100_000
    world.publish(500, "b")
    world.publish(100, HEALTHY)
    world.start_worker()
    assert seconds_for(world, HEALTHY) < 3
    assert "'a' has headers too large" in told(world).obstacle
    handler.mend()
    finish(world, strict=True)


def test_an_alarm_in_the_middle_of_a_move_keeps_no_message_from_being_handled():
    world = relay(handler := Accounts(HEALTHY))
    world.publish(2000, HEALTHY)
    world.run(60, lambda: held_queue(world).copies_written > 300)
    world.alarm_until = world.now + 120
    world.run(5)
    handler.mend()
    assert seconds_for(world, HEALTHY, 100)
    world.run(120)
    finish(world, strict=True)
