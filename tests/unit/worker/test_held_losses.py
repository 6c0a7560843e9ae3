"""Whatever happens to `QUEUE.held`, its messages are kept, or their loss is told and stops them."""

from dataclasses import replace

import pytest

from sacctl.rabbit.held_records import Copy
from sacctl.rabbit.messages import SEQ
from sacctl.rabbit.protocol import Loss
from sacctl.worker.logic import events
from sacctl.worker.logic.hold import ledger as held_ledger
from tests.simulation.rabbit.line import V3, V40, V43
from tests.unit.worker.simulation import faults
from tests.unit.worker.test_fairness import told
from tests.unit.worker.test_holding import (
    Accounts,
    finish,
    held_queue,
    stormy_world,
    unhandled,
    world_with,
)

KINDS = pytest.mark.parametrize("kind", ["quorum", "classic"])


def holding(keys="a", workers=1, **setup):
    """Each key has ten messages held."""
    world = world_with(handler := Accounts(keys), workers, setup=setup)
    for key in keys:
        world.publish(10, key)
        world.run(3)
    assert len(held_queue(world).copies) == 10 * len(keys)
    return world, handler


def stop_all(world):
    for each in world.alive:
        each.kill()
    world.run(3)


def accept_loss(world):
    (seat,) = world.active.worker.seats(world.now)
    world.active.tell(events.LossAccepted(seat.tag))


def taken(world, key):
    return [each.seq for each in world.messages if each.key == key and each.is_taken]


@pytest.mark.parametrize(("kind", "cancels"), [("classic", 1), ("quorum", 1), ("quorum", 0)])
@pytest.mark.parametrize("seed", range(10))
def test_a_deleted_queue_is_written_again_from_memory(kind, cancels, seed):
    """K6."""
    world, handler = holding("ab", 3, kind=kind)
    world.chance.seed(seed)
    world.publish(60, "abc")
    world.run(seed * 0.03)
    handler.broken.discard("b")
    held_queue(world).delete(cancels)
    world.run(10)
    assert {each.message.key for each in held_queue(world).copies} == {"a"}
    world.active.kill()
    handler.mend()
    finish(world)


def test_an_idle_worker_notices_a_deletion_that_cancels_nobody():
    world, _ = holding(kind="quorum")
    held_queue(world).delete(cancels=False)
    world.run(10)
    assert len(held_queue(world).copies) == 10


def test_a_standby_that_missed_the_deletion_can_hold_keys_when_its_turn_comes():
    """The new queue has a consumer, so nothing shows that the standby is not one."""
    world = world_with(handler := Accounts("a"), workers=2, setup={"kind": "quorum"})
    world.publish(1, "b")
    world.run(1)
    held_queue(world).delete(cancels=False)
    world.start_worker()
    world.run(5)
    world.active.kill()
    world.publish(100, "ab")
    world.run(40)
    assert not unhandled(world, "b")
    handler.mend()
    finish(world)


@KINDS
def test_a_kill_at_any_moment_of_that_loses_nothing_in_silence(kind):
    outcomes = set()
    for step in range(60):
        world, handler = holding(kind=kind)
        held_queue(world).delete()
        world.run(step * 0.01)
        stop_all(world)
        handler.mend()
        world.publish(1, "a")
        world.start_worker()
        world.run(5)
        outcomes.add(is_stopped := told(world).loss is not None)
        assert taken(world, "a") == ([] if is_stopped else list(range(1, 12)))
    assert outcomes == {True, False}


@pytest.mark.parametrize("harm", ["purge", "delete"])
def test_with_all_gone_the_queue_stops_until_the_loss_is_accepted(harm):
    world, handler = holding()
    stop_all(world)
    getattr(held_queue(world), harm)()
    handler.mend()
    world.start_worker()
    world.run(5)
    assert told(world).loss == Loss(None, None) and not world.active.is_ready
    world.publish(10, "ab")
    for _ in range(2):
        world.start_worker()
        world.run(5)
        world.active.terminate()
    world.run(5)
    assert not any(each.is_taken for each in world.messages)
    accept_loss(world)
    world.run(5)
    assert unhandled(world, "ab") == world.messages[:10] and not held_queue(world).is_marked


def test_with_the_oldest_gone_only_their_key_stops_and_successors_know_why():
    world, handler = holding("ab")
    stop_all(world)
    held_queue(world).purge(1 + 4)
    handler.mend()
    world.publish(90, "abc")
    for _ in range(3):
        stop_all(world)
        world.start_worker()
        world.run(10)
        assert told(world).loss == Loss({"a": 4}, 4)
    assert not unhandled(world, "bc") and not taken(world, "a")
    accept_loss(world)
    world.run(0.1)
    stop_all(world)
    world.start_worker()
    world.run(10)
    assert unhandled(world, "a") == world.messages[:4]


def test_with_too_many_keys_to_list_a_loss_stops_them_all(monkeypatch):
    monkeypatch.setattr(held_ledger, "MOST_KEYS_LISTED", 1)
    world, handler = holding("ab")
    stop_all(world)
    held_queue(world).purge(1 + 10)
    handler.mend()
    world.start_worker()
    world.run(5)
    assert told(world).loss == Loss(None, 10) and not taken(world, "b")


def test_an_anchor_that_has_gone_alone_is_no_loss():
    world, handler = holding()
    stop_all(world)
    held_queue(world).purge(1)
    handler.mend()
    world.start_worker()
    finish(world, strict=True)


def test_the_anchor_moves_on_under_keys_that_come_and_go(monkeypatch):
    monkeypatch.setattr(held_ledger, "BETWEEN_ANCHORS", 5)
    world, handler = holding()
    for old, new in "ab", "bc", "cd":
        handler.broken.add(new)
        world.publish(10, new)
        world.run(3)
        handler.broken.remove(old)
        world.run(5)
    ((_, anchor), *_) = [(m.number, m) for m, _ in held_queue(world).active.unacked.values()]
    assert anchor.content.anchors_after >= 20
    stop_all(world)
    held_queue(world).purge(2)
    world.start_worker()
    world.run(5)
    assert told(world).loss.keys.keys() == {"d"}


def test_nothing_is_held_while_the_policies_cannot_be_read():
    """K7."""
    world = world_with(handler := Accounts("a"))
    held_queue(world).unreadable_until, held_queue(world).ttl = world.now + 3, 1
    world.publish(100, "a")
    world.run(2.5)
    assert told(world).obstacle == "the API is down"
    world.run(10)
    assert not held_queue(world).copies_written
    handler.mend()
    finish(world, strict=True)


def test_nor_is_more_held_once_what_is_known_of_them_is_old():
    world, _ = holding()
    held_queue(world).unreadable_until = world.now + 60
    world.run(20)
    world.publish(5, "a")
    world.run(30)
    assert held_queue(world).copies_written == 10
    world.run(15)
    assert held_queue(world).copies_written == 15


@pytest.mark.parametrize("later", [0.05, 0.5, 1.01, 1.03, 10])
def test_copies_that_expire_under_a_new_ttl_stop_their_key(later):
    """K7. Only those that came after the TTL expire, and the worker sees it a moment late."""
    world, handler = holding(workers=2)
    world.run(5, lambda: held_queue(world).written > 14)
    held_queue(world).ttl = 1
    world.publish(10, "a")
    world.run(later)
    assert len(held_queue(world).copies) > 10
    world.active.kill()
    handler.mend()
    world.publish(1, "a")
    world.run(10)
    assert taken(world, "a") == ([] if told(world).loss else list(range(1, 22)))
    assert told(world).loss or later < 1


def test_copies_are_written_again_once_their_ttl_is_lifted():
    world, handler = holding(workers=2)
    held_queue(world).ttl = 1
    world.publish(10, "a")
    world.run(10)
    assert told(world).may_expire
    held_queue(world).ttl = None
    world.run(2)
    assert not told(world).may_expire
    world.active.kill()
    handler.mend()
    finish(world, strict=True)


@pytest.mark.parametrize("version", [V3, V40, V43])
@pytest.mark.parametrize("pause", [0.35, 3])
@pytest.mark.parametrize("strike", [faults.terminate, faults.hand_over])
def test_a_delivery_limit_is_never_used_up(version, pause, strike):
    """K8."""
    world, handler = holding(workers=2, version=version)
    held_queue(world).limit_by_policy = 3
    for _ in range(10):
        strike(active := world.active)
        world.run(10, lambda active=active: world.active is not active)
        world.start_worker()
        world.run(pause)
    assert not held_queue(world).dropped
    handler.mend()
    finish(world, strict=True)


@pytest.mark.parametrize("apart", [0.001, 0.003, 0.01])
def test_nor_is_it_when_all_workers_stop_at_once(apart):
    world, _ = holding(workers=6)
    held_queue(world).limit_by_policy = 2
    world.run(6)
    for each in world.alive:
        each.terminate()
        world.run(apart)
    world.run(10)
    assert not world.alive and len(held_queue(world).copies) == 10


@pytest.mark.parametrize("seed", range(40))
def test_faults_while_copies_are_written_again_lose_and_reorder_nothing(seed):
    def renew(process):
        for queue in process.world.queues.values():
            queue.aside.limit_by_policy = 1000
            process.world.later(3, setattr, queue.aside, "limit_by_policy", 2**31 - 1)
        process.step_aside()
        process.world.later(process.world.chance.uniform(0, 1), kill_active, process.world)

    def kill_active(world):
        if world.active:
            world.active.kill()

    finish(stormy_world(seed, [renew, renew, *faults.OF_HOLDING, faults.terminate]))


@pytest.mark.parametrize("is_native", [True, False])
@pytest.mark.parametrize("gap", [0, 0.1, 2])
@pytest.mark.parametrize("is_running", [True, False])
def test_copies_that_a_shovel_brings_are_handled(is_native, gap, is_running):
    """K9. A broker that has the same name makes them look native."""
    world, handler = holding()
    stop_all(world)
    queue = held_queue(world)
    contents = [each.content for each in queue.returned]
    queue.purge()
    queue.is_marked = False
    handler.mend()
    world.start_worker()
    world.publish(is_running, "z")
    for each in contents:
        world.run(gap)
        queue.write(each, is_native)
    world.run(5)
    finish(world, strict=True)


def test_copies_from_elsewhere_stay_for_as_long_as_their_commit_does_not_come():
    world, _ = holding()
    queue = held_queue(world)
    queue.write(replace(queue.copies[0], series="other.1-0"), is_native=False)
    world.run(600)
    faults.hand_over(world.active)
    world.run(600)
    assert len(queue.copies) == 11 and "no commit counts" in told(world).obstacle
    assert any(isinstance(each, Copy) and each.series == "other.1-0" for each in queue.copies)


@pytest.mark.parametrize("traits", [{"holds": False}, {"key": (SEQ,)}], ids=["no hold", "key"])
@pytest.mark.parametrize("is_alone", [True, False])
def test_a_worker_that_could_not_resume_them_is_never_ready_and_passes_nothing(traits, is_alone):
    """K10 and K11."""
    world, handler = holding()
    if is_alone:
        stop_all(world)
    new = world.start_worker(**traits)
    world.run(0.5)
    world.run(5, lambda: new.is_ready)
    assert not new.is_ready and new.worker.kept_out == ["g"]
    world.processes[0].kill()
    handler.mend()
    world.publish(5, "a")
    world.run(60)
    assert not taken(world, "a")
    world.start_worker()
    finish(world, strict=True)
    assert new.is_ready
