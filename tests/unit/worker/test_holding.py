"""Whole workers with `--hold` in the simulation, judged by what their handlers did."""

import random

import pytest

from sacctl.rabbit.messages import KEY
from sacctl.worker.logic.events import Outcome
from sacctl.worker.logic.hold import keys as hold
from tests.simulation.rabbit.line import V3, V40, V43
from tests.unit.worker.simulation import faults
from tests.unit.worker.simulation.world import Setup, World

HOUR = 3600
HOLD = {"key": (KEY,), "hold": True, "prefetch": 16, "retry_max": 2}
PARALLEL = pytest.mark.parametrize("parallel", [None, 3])


class Accounts:
    """A handler that fails on the first message of each broken key, or asks for a pause there."""

    def __init__(self, broken="", seconds=0.01, slow="", throttled="", slow_seconds=0.7):
        self.broken, self.slow, self.throttled = set(broken) | set(throttled), slow, throttled
        self._seconds, self._slow_seconds = seconds, slow_seconds

    def __call__(self, world, message):
        seconds = self._slow_seconds if message.key in set(self.slow) else self._seconds
        if message.key not in self.broken or message.is_taken:
            return seconds, Outcome.DONE
        return seconds, Outcome.BUSY if message.key in self.throttled else Outcome.FAILED

    def mend(self):
        self.broken, self.slow = set(), ""


def world_with(handler, workers=2, parallel=None, seed=0, setup=None, **rules):
    world = World(
        seed, Setup(parallel=parallel, handler=handler, rules=HOLD | rules, **setup or {})
    )
    for _ in range(workers):
        world.start_worker()
        world.run(0.3)
    return world


def held_queue(world):
    return next(iter(world.queues.values())).aside


def unhandled(world, keys):
    return [each for each in world.messages if each.key in keys and not each.is_taken]


def is_tidy(world):
    queues = (each.aside for each in world.queues.values())
    return not any(each.is_marked or each.ready or each.held for each in queues)


def finish(world, strict=False):
    world.finish()
    judgement = world.judge(strict)
    world.run(30)
    world.run(60, lambda: is_tidy(world))
    assert is_tidy(world)
    return judgement


def stormy_world(seed, choices):
    chance, handler = random.Random(seed), Accounts()
    setup = {
        "kind": chance.choice(["quorum", "classic"]),
        "version": chance.choice([V3, V40, V43]),
        "queues": ("g.0", "g.1")[: chance.choice([1, 1, 2])],
    }
    handler.slow, handler.throttled = chance.choice(["", "d"]), chance.choice(["", "b"])
    setup["parsing"] = chance.choice([0, 0, 0.003])
    rules = {"prefetch": chance.choice([1, 6, 16]), "batch": chance.choice([1, 1, 4])}
    world = world_with(handler, 0, chance.choice([None, 3]), seed, setup, **rules)
    for _ in range(20):
        while len(world.alive) < 3:
            world.start_worker(chance.choice([0.0005, 0.0005, 0.05]), holds=chance.random() < 0.9)
        if chance.random() < 0.1:
            chance.choice(list(world.queues.values())).aside.unreadable_until = world.now + 3
        handler.broken ^= set(chance.sample("abc", chance.randint(0, 1)))
        for _ in range(chance.randint(1, 4)):
            world.publish(chance.randint(0, 6), "aaabbcdef")
            world.run(chance.choice([0.003, 0.02, 0.1, 0.5, 1.5]))
        if world.alive:
            is_active = world.active in world.alive and chance.random() < 0.8
            chance.choice(choices)(world.active if is_active else chance.choice(world.alive))
    handler.mend()
    world.run(25)
    world.start_worker()
    return world


@pytest.mark.parametrize("seed", range(150))
def test_no_interleaving_of_faults_loses_reorders_or_overlaps(seed):
    finish(stormy_world(seed, faults.POLITE + faults.HARSH + 2 * faults.OF_HOLDING))


@pytest.mark.parametrize("seed", [*range(1, 60, 2), 2423, 4139, 4759])
def test_nor_does_one_in_which_links_are_reset(seed):
    choices = faults.POLITE + faults.HARSH + 2 * faults.OF_HOLDING
    finish(stormy_world(seed, [*choices, faults.reset_link]))


@pytest.mark.parametrize("seed", range(30))
def test_polite_operations_repeat_nothing(seed):
    finish(stormy_world(seed, [*faults.POLITE, faults.shuffle_held_line]), strict=True)


@PARALLEL
@pytest.mark.parametrize("kind", ["quorum", "classic"])
def test_a_kill_at_any_moment_of_holding_and_resuming_keeps_order(kind, parallel):
    repeats = 0
    for step in range(120):
        handler = Accounts("a", 0.002)
        world = world_with(handler, 2, parallel, step, {"kind": kind}, retry_max=0.1)
        world.publish(60, "aab")
        world.later(0.6, handler.broken.clear)
        world.later(0.3 + step * 0.005, world.active.kill)
        world.finish()
        repeats += world.judge().repeated
        assert held_queue(world).written
    assert repeats


@PARALLEL
def test_the_others_flow_and_a_deploy_mends_an_idle_queue(parallel):
    world = world_with(handler := Accounts("a"), parallel=parallel, retry_max=HOUR)
    world.publish(500, "aabcdefghi")
    world.run(600)
    assert not unhandled(world, "bcdefghi") and not world.queues["g"].held
    assert len(held_queue(world).copies) == len(unhandled(world, "a")) > 50
    handler.broken.clear()
    world.active.terminate()
    world.run(5)
    assert world.is_drained
    finish(world, strict=True)


@PARALLEL
def test_a_hot_key_catches_up_under_traffic_that_never_lets_up(parallel):
    world = world_with(handler := Accounts("a"), parallel=parallel)
    world.publish(4000, "aaaaaab")
    world.run(600, lambda: len(held_queue(world).fresh) + held_queue(world).held > 300)
    handler.broken.clear()
    world.run(600, lambda: not held_queue(world).is_marked)
    assert world.queues["g"].ready
    finish(world, strict=True)


def test_deploys_use_up_no_delivery_limit_on_a_quiet_queue():
    world = world_with(handler := Accounts("a"), setup={"limit": 20})
    world.publish(2, "a")
    for _ in range(30):
        world.run(15)
        world.active.terminate()
        world.start_worker()
    world.run(5)
    assert all(each.is_ready for each in world.alive)
    handler.broken.clear()
    finish(world, strict=True)


def test_with_nothing_held_an_alarm_stops_no_successor():
    world = world_with(handler := Accounts("a"))
    world.alarm_until = HOUR
    world.publish(10, "ab")
    world.run(60)
    assert not any("outage" in line for line in world.active.said)
    handler.broken.clear()
    world.active.kill()
    world.run(5)
    assert world.is_drained


def test_with_keys_held_a_successor_waits_out_an_alarm_and_says_so():
    world = world_with(handler := Accounts("a"))
    world.publish(30, "ab")
    world.run(5)
    world.alarm_until = world.now + 60
    world.active.kill()
    world.publish(30, "ab")
    world.run(50)
    assert unhandled(world, "b") and "all messages wait" in world.active.said[-1]
    handler.broken.clear()
    finish(world)


def test_on_an_idle_queue_a_successor_waits_for_the_attempt_at_a_held_message():
    def handler(world, message):
        return accounts(world, message) if accounts.broken else (1, Outcome.DONE)

    accounts, world = Accounts("a"), world_with(handler, workers=0)
    distant = world.start_worker(latency=0.4)
    world.run(3)
    world.start_worker()
    world.publish(30, "ab")
    world.run(20)
    accounts.broken.clear()
    world.run(60, lambda: distant.running)
    for each in held_queue(world).line[:1]:
        held_queue(world).suspect(each)
    finish(world)


def test_a_mark_that_somebody_removed_lets_no_successor_pass_and_comes_back():
    world = world_with(handler := Accounts("a"))
    world.publish(30, "ab")
    world.run(5)
    held_queue(world).is_marked = False
    world.active.kill()
    handler.broken.clear()
    world.publish(30, "ab")
    finish(world)
    handler.broken.add("a")
    world.publish(30, "ab")
    world.run(5)
    held_queue(world).is_marked = False
    world.run(6)
    assert held_queue(world).is_marked


def test_a_worker_without_hold_keeps_out_until_nothing_is_held():
    world = world_with(handler := Accounts("a"), workers=1, setup={"limit": 20})
    world.publish(30, "ab")
    world.run(5)
    plain = world.start_worker(holds=False)
    world.active.kill()
    handler.broken.clear()
    world.publish(30, "ab")
    world.run(600)
    assert plain.worker.kept_out == ["g"] and not plain.is_ready
    holder = world.start_worker()
    finish(world)
    holder.terminate()
    world.publish(30, "ab")
    finish(world)


@pytest.mark.parametrize(("name", "limit"), [("MOST_HELD", 40), ("MOST_HELD_BYTES", 100)])
def test_at_the_limit_keys_wait_in_the_window(monkeypatch, name, limit):
    monkeypatch.setattr(hold, name, limit)
    world = world_with(handler := Accounts("a"))
    world.publish(200, "ab")
    world.run(60)
    assert 30 < held_queue(world).most_copies < 60 and unhandled(world, "b")
    assert "limit" in world.active.worker.seats(world.now)[0].held_keys.obstacle
    handler.broken.clear()
    finish(world, strict=True)


def test_a_message_with_no_key_passes_no_held_one():
    world = world_with(handler := Accounts("a"))
    world.publish(30, "ab")
    world.run(5)
    world.publish(1)
    world.run(5)
    faults.hand_over(world.active)
    world.run(5)
    assert not world.messages[-1].is_taken
    assert any("waits for all held keys" in line for line in world.active.said)
    handler.broken.clear()
    finish(world)


@pytest.mark.parametrize("version", [V3, V40, V43])
def test_a_key_is_held_for_many_consumer_timeouts_with_no_failover(version):
    setup = {"version": version, "timeout": 5, "limit": 20}
    world = world_with(handler := Accounts("a"), setup=setup)
    world.publish(30, "ab")
    world.run(300)
    handler.broken.clear()
    assert not finish(world, strict=True).failovers


def test_attempts_go_on_counting_and_parking_skips_only_that_message():
    def handler(world, message):
        return 0.01, Outcome.FAILED if message.number == 0 else Outcome.DONE

    world = world_with(handler, max_attempts=8, park=True)
    world.publish(1, "a")
    world.publish(60, "ab")
    finish(world, strict=True)
    assert world.parked == world.messages[:1] and held_queue(world).most_copies
    assert sum(each.seq == 1 and each.sequence[2] == "a" for each in world.attempts) == 8
