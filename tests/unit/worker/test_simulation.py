"""Whole workers through seeded faults, on each kind of queue, for minutes and for days."""

import random
from itertools import pairwise

import pytest

from sacctl.rabbit.messages import KEY
from sacctl.rabbit.queues import NEVER_REACHED
from sacctl.worker.logic.events import Outcome
from tests.simulation.rabbit.line import V3, V40, V43, Consumer
from tests.unit.worker.simulation import faults
from tests.unit.worker.simulation.world import Setup, World, healthy, unreliable

HOUR = 3600
VERSIONS = pytest.mark.parametrize("version", [V3, V40, V43], ids=["3.10", "4.0", "4.3"])
PATIENT = {"heartbeat": 20, "tick": 0.5}


def mixed_world(seed, parallel, batch=1, **more):
    chance = random.Random(seed)
    park = chance.random() < 0.5
    setup = Setup(
        kind=chance.choice(["quorum", "quorum", "classic"]),
        version=chance.choice([V3, V40, V43]),
        timeout=chance.choice([None, 10]),
        queues=("g.0", "g.1")[: chance.randint(1, 2)],
        parallel=parallel,
        rules={
            "prefetch": chance.choice([4, 12] if parallel else [1, 4]),
            "key": (KEY,) if parallel else (),
            "max_attempts": 2 if park else None,
            "park": park,
        },
        **more,
    )
    if batch > 1:
        setup.rules |= {"batch": batch, "prefetch": 12, "batch_wait": chance.choice([0, 0.3])}
    if setup.version == V3 and chance.random() < 0.5:
        setup.limit = None
    world = World(seed, setup)
    world.publish(40, "aaabbcdef" if parallel else [None])
    return world


def strike(world, choices, rounds=25):
    chance = world.chance
    for _ in range(rounds):
        while len(world.alive) < 3:
            world.start_worker(chance.choice([0.0005, 0.0005, 0.25]))
        world.run(chance.choice([0.05, 0.7, 3, 6]))
        if victims := [each for each in world.alive if each.running] or world.alive:
            chance.choice(choices)(chance.choice(victims))
    world.start_worker()
    world.finish()


def failing_until(moment, number):
    def handler(world, message):
        is_bad = message.number == number and world.now < moment
        return 0.02, Outcome.FAILED if is_bad else Outcome.DONE

    return handler


def line_up(world, workers=2, **traits):
    for _ in range(workers):
        world.start_worker(**traits)
        world.run(0.3)
    world.run(2)


@pytest.mark.parametrize("parallel", [None, 3])
@pytest.mark.parametrize("seed", range(150))
def test_no_interleaving_of_faults_loses_reorders_or_overlaps(seed, parallel):
    world = mixed_world(seed, parallel)
    strike(world, faults.POLITE + faults.HARSH)
    world.judge()
    assert world.most_at_once >= (2 if parallel else 1)


@pytest.mark.parametrize("parallel", [None, 3])
@pytest.mark.parametrize("seed", range(30))
def test_polite_operations_repeat_nothing(seed, parallel):
    world = mixed_world(seed, parallel)
    strike(world, faults.POLITE)
    assert world.judge(strict=True).failovers


@pytest.mark.parametrize("parallel", [None, 3])
@pytest.mark.parametrize("seed", range(50))
def test_batches_keep_the_same_promises(seed, parallel):
    def sometimes_busy(world, message):
        return (0.01, Outcome.BUSY) if world.chance.random() < 0.02 else unreliable(world, message)

    world, is_polite = mixed_world(seed, parallel, batch=5, handler=sometimes_busy), seed % 3 == 0
    strike(world, faults.POLITE + faults.HARSH * (not is_polite))
    world.judge(strict=is_polite)
    assert max(world.batch_sizes) > 1


@pytest.mark.parametrize("parallel", [None, 3])
@pytest.mark.parametrize("bad", [0, 7, 15, 16])
def test_only_a_message_that_fails_alone_is_parked_and_batches_grow_back(parallel, bad):
    rules = {"batch": 16, "prefetch": 64, "batch_wait": 0.1, "max_attempts": 2, "park": True}
    rules["key"] = (KEY,) if parallel else ()
    world = World(0, Setup(parallel=parallel, handler=failing_until(HOUR, bad), rules=rules))
    line_up(world)
    world.publish(200, "ab" if parallel else [None])
    world.finish()
    world.judge(strict=True)
    assert [message.number for message in world.parked] == [bad]
    assert 16 in world.batch_sizes[-6:] and len(world.batch_sizes) < 45


def test_a_batch_that_outlasts_the_consumer_timeout_is_halved_and_not_left_to_a_standby():
    def slow_in_large_batches(world, _):
        return (60 if world.batch_sizes[-1] > 2 else 1), Outcome.DONE

    rules = {"batch": 8, "prefetch": 16, "batch_wait": 0.1}
    world = World(0, Setup(timeout=5, handler=slow_in_large_batches, rules=rules))
    line_up(world)
    world.publish(16)
    world.finish()
    assert not world.judge(strict=True).failovers


@pytest.mark.parametrize("seed", range(30))
def test_a_link_that_is_reset_lets_no_two_work_at_once(seed):
    world = World(seed, Setup(rules={"prefetch": 1 + seed % 2 * 3}))
    world.publish(40)
    strike(world, [faults.reset_link, faults.reset_link, faults.hand_over], rounds=10)
    world.judge()


@VERSIONS
@pytest.mark.parametrize("prefetch", [1, 5])
@pytest.mark.parametrize("timeout", [1, 8])
def test_rejoins_do_not_use_up_the_limit_of_a_failing_message(version, prefetch, timeout):
    handler, rules = failing_until(400, 1), {"prefetch": prefetch}
    world = World(
        0, Setup(version=version, limit=20, timeout=timeout, handler=handler, rules=rules)
    )
    line_up(world)
    world.publish(8)
    world.finish()
    world.judge()


@VERSIONS
@pytest.mark.parametrize("kind", ["quorum", "classic"])
def test_a_healthy_backlog_is_finished_however_long_it_waits(version, kind):
    rules = {"prefetch": 64, "key": (KEY,)}
    world = World(0, Setup(kind, version, 20, 2, parallel=8, handler=healthy(0.8), rules=rules))
    line_up(world)
    world.publish(60, "a")
    world.finish()
    world.judge(strict=True)
    assert not any(message.returns for message in world.messages)


@VERSIONS
@pytest.mark.parametrize("seconds", [0.7, 3.5])
def test_no_attempt_is_cut_off_for_the_time_that_others_waited(version, seconds):
    setup = Setup(version=version, timeout=4, handler=healthy(seconds), rules={"prefetch": 20})
    world = World(0, setup)
    line_up(world)
    world.publish(20)
    world.finish()
    assert not world.cut_off


@VERSIONS
@pytest.mark.parametrize("prefetch", [1, 5])
@pytest.mark.parametrize("own_timeout", [1, None])
def test_a_failure_policy_fires_although_it_takes_longer_than_the_timeout(
    version, prefetch, own_timeout
):
    rules = {"prefetch": prefetch, "timeout": own_timeout, "max_attempts": 5, "park": True}
    world = World(0, Setup(version=version, timeout=3, handler=healthy(HOUR), rules=rules))
    line_up(world)
    world.publish(2)
    world.finish(120)
    assert world.parked == world.messages


@VERSIONS
@pytest.mark.parametrize("prefetch", [1, 5])
def test_a_hung_handler_is_cut_off_at_the_timeout_and_a_standby_tries(version, prefetch):
    def handler(world, message):
        return 0.02 if world.cut_off else HOUR, Outcome.DONE

    world = World(
        0, Setup(version=version, timeout=5, handler=handler, rules={"prefetch": prefetch})
    )
    line_up(world)
    world.publish(8)
    world.finish(7)
    assert [each.consumer for each in world.attempts] == ["w0"] + ["w1"] * 8


@VERSIONS
@pytest.mark.parametrize("seed", range(25))
def test_polite_operations_that_overlap_keep_a_blocked_queue_in_order(version, seed):
    limit = None if version == V3 and seed % 3 else NEVER_REACHED
    handler, rules = failing_until(60, 0), {"prefetch": 1 + seed % 2 * 2}
    world = World(seed, Setup(version=version, limit=limit, handler=handler, rules=rules))
    world.publish(12)
    while world.now < 50:
        line_up(world, max(0, 2 - len(world.alive)))
        for operation in world.chance.choices(faults.POLITE[:3] * 2 + faults.POLITE, k=2):
            operation(world.active or world.processes[-1])
            world.run(world.chance.uniform(0, 0.5))
    world.start_worker()
    world.finish()
    world.judge(strict=True)


@VERSIONS
@pytest.mark.parametrize("prefetch", [1, 3])
@pytest.mark.parametrize("operation", [faults.terminate, faults.hand_over, faults.peek])
def test_a_worker_that_holds_part_of_the_returns_leaves_them_in_order(version, prefetch, operation):
    handler = failing_until(30, 0)
    world = World(0, Setup(version=version, handler=handler, rules={"prefetch": prefetch}))
    world.publish(20)
    theirs = Consumer("theirs", 10, lambda _: None)
    world.queues["g"].subscribe(theirs)
    world.queues["g"].close(theirs)
    line_up(world, 3)
    operation(world.active)
    world.run(15)
    faults.kill(world.active)  # By now all have the prefetch that covers them.
    world.finish()
    world.judge()


@pytest.mark.parametrize("seconds", [0.3, 8])
def test_bytes_that_keep_arriving_let_nothing_run_beside_a_successor(seconds):
    world = World(0, Setup(handler=healthy(seconds), rules={"prefetch": 100}))
    line_up(world)
    world.publish(100)
    world.run(1)
    faults.close_behind_a_large_message(world.active)
    world.finish()
    world.judge()


@pytest.mark.parametrize("version", [V40, V43], ids=["4.0", "4.3"])
@pytest.mark.parametrize("prefetch", [1, 4])
def test_a_worker_that_was_preempted_goes_on_with_a_fresh_handler(version, prefetch):
    world = World(0, Setup(version=version, handler=healthy(0.3), rules={"prefetch": prefetch}))
    worker = world.start_worker()
    world.publish(200)
    for _ in range(3):
        world.run(2)
        faults.preempt(worker)
        world.run(12)
    world.finish()
    assert len(world.judge().failovers) == 6 and not worker.stale_starts


@pytest.mark.parametrize("version", [V40, V43], ids=["4.0", "4.3"])
def test_a_bad_message_outlasts_two_days_of_timeouts_and_deploys(version):
    handler, rules = failing_until(48 * HOUR, 1), {"prefetch": 5}
    world = World(0, Setup(version=version, limit=None, handler=handler, rules=rules, **PATIENT))
    line_up(world)
    for _ in range(24):
        world.publish(3)
        world.run(2 * HOUR)
        world.alive[0].terminate()
        world.start_worker()
    world.run(60)
    queue = world.queues["g"]
    assert not queue.line and queue.acked == 1 and not queue.dropped
    for worker in world.alive:
        assert not worker.is_ready and "sacctl fix" in worker.said[-1]
    queue.limit_by_policy = NEVER_REACHED
    world.finish(60)
    world.judge(strict=True)
    assert queue.mark is None and all(worker.is_ready for worker in world.alive)


def at_the_limit(limit=20, **traits):
    world = World(0, Setup(limit=limit, timeout=1, handler=failing_until(200, 0)))
    line_up(world, **traits)
    world.publish(3)
    world.run(100)
    return world, world.queues["g"]


@pytest.mark.parametrize("limit", [2, 3, 5, 20, 50])
def test_the_holder_goes_on_trying_at_the_limit_and_the_others_return_when_it_succeeds(limit):
    world, queue = at_the_limit(limit)
    assert len(queue.line) == 1 and not any(worker.is_ready for worker in world.alive)
    world.finish()
    world.run(5)
    assert len(queue.line) == 2 and all(worker.is_ready for worker in world.alive)


def test_workers_that_cannot_read_the_mark_have_a_reserve():
    world, _ = at_the_limit(may_mark=False)
    for _ in range(2):
        for worker in world.alive:
            worker.terminate()
        line_up(world, 1, may_mark=False)
    world.finish()
    world.judge()


@pytest.mark.parametrize("apart", [0.001, 0.003, 0.005, 0.01, 0.05])
@pytest.mark.parametrize("earlier_returns", range(4))
def test_stopping_all_workers_at_once_drops_nothing(apart, earlier_returns):
    world = World(0, Setup(limit=5, handler=failing_until(HOUR, 0)))
    queue = world.queues["g"]
    world.publish(3)
    for _ in range(earlier_returns):
        queue.subscribe(theirs := Consumer("theirs", 1, lambda _: None))
        queue.close(theirs)
    line_up(world, 6)
    for worker in world.alive:
        worker.terminate()
        world.run(apart)
    world.run(5)
    assert not world.alive and not queue.dropped
    assert queue.mark is None or queue.mark.returns_left <= 5 - world.messages[0].counted


def test_a_worker_that_missed_the_mark_and_the_notice_is_called_out_later():
    world, queue = at_the_limit()
    late = world.start_worker(may_mark=False)
    world.run(1)
    world.run(5, lambda: len(queue.line) == 1)
    assert len(queue.line) == 1 and not late.is_ready


def test_a_mark_goes_when_its_messages_have_gone():
    world, queue = at_the_limit()
    world.active.terminate()
    world.run(60)
    assert queue.mark and not queue.line
    queue.returned.clear()
    world.run(20)
    assert queue.mark is None and queue.line


@pytest.mark.parametrize(("limit", "seed"), [(3, 0), (20, 0), (20, 31), (20, 46)])
def test_any_number_of_polite_exits_finishes_a_healthy_backlog(limit, seed):
    world = World(seed, Setup(limit=limit, handler=healthy(0.3), rules={"prefetch": 60}))
    line_up(world)
    world.publish(300)
    while not world.is_drained and world.now < 600:
        world.run(0.5)
        world.chance.choice(world.alive).step_aside()
    world.finish(1)
    world.judge(strict=True)


def test_a_standby_follows_a_larger_prefetch_before_it_can_matter():
    world = World(0, Setup(handler=healthy(0.3)))
    world.start_worker(prefetch=10)
    line_up(world)
    world.publish(30)
    for _ in range(2):
        world.run(1)
        faults.kill(world.active)
    world.finish()
    world.judge()


def test_an_idle_worker_on_a_node_that_is_cut_off_starts_nothing_that_reaches_it():
    world = World(0, Setup(handler=healthy(0.3)))
    worker = world.start_worker()
    world.run(60)
    worker.proofs_fail_until = world.now + 30
    world.run(3)
    world.publish(1)
    world.run(20)
    assert not [each for each in world.attempts if not each.redelivered]
    world.finish()


@VERSIONS
@pytest.mark.parametrize("limit", [3, 20])
@pytest.mark.parametrize("standbys", [0, 1])
def test_a_message_that_kills_each_worker_at_once_is_not_dropped(version, limit, standbys):
    """K16."""

    def deadly(world, message):
        if queue.limit == limit:
            world.later(0, next(each for each in world.alive if each.running).kill)
        return 0.02, Outcome.DONE

    world = World(0, Setup(version=version, limit=limit, handler=deadly))
    queue = world.queues["g"]
    world.publish(3)
    for _ in range(30):
        line_up(world, 1 + standbys - len(world.alive))
    assert queue.mark and not any(each.is_ready for each in world.alive)
    queue.limit_by_policy = NEVER_REACHED
    world.finish()
    world.judge()


@VERSIONS
@pytest.mark.parametrize("limit", [None, NEVER_REACHED])
@pytest.mark.parametrize(("theirs", "ours"), [(5, 1), (5, 3), (3, 3), (1, 1), (2, 3)])
@pytest.mark.parametrize("workers", [1, 2])
def test_a_kill_keeps_the_order_of_what_another_consumer_returned(
    version, limit, theirs, ours, workers
):
    """K17."""
    setup = Setup(version=version, limit=limit, handler=healthy(1), rules={"prefetch": ours})
    world = World(0, setup)
    world.queues["g"].subscribe(consumer := Consumer("theirs", theirs, lambda _: None))
    world.publish(10)
    line_up(world, workers)
    first = world.processes[0]
    world.queues["g"].close(consumer)
    # With no delivery limit at all, 3.10 offers no safe way round beside a standby.
    can_go_round = limit or version > V3 or workers == 1
    for _ in range(2 if can_go_round else 0):
        world.run(10, lambda: any(each.running for each in world.alive))
        keeps_role = theirs <= ours and (limit or version > V3)
        assert world.active is first or not (keeps_role and first.is_alive)
        world.active.kill()
        world.run(0.1)
        world.start_worker()
    world.finish()
    world.judge()


@pytest.mark.parametrize("parallel", [None, 4])
def test_a_key_that_is_on_two_partitions_never_runs_twice_at_once(parallel):
    """K18."""
    rules = {"key": (KEY,), "prefetch": 8}
    setup = Setup(queues=("g.0", "g.1"), parallel=parallel, handler=healthy(0.05), rules=rules)
    world = World(0, setup)
    worker = world.start_worker()
    world.publish(40, "abc")
    world.finish()
    for key in "abc":
        attempts = [each for each in world.attempts if each.sequence[2] == key]
        assert all(one.finished <= other.started for one, other in pairwise(attempts))
    assert world.most_at_once > 1 and worker.worker.context.spread.split_keys(world.now)
