"""Batches, a handler's start, and outages: the window alone, and a worker in single steps."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sacctl.worker.destinations.stream import read_answer
from sacctl.worker.logic import actions, events
from sacctl.worker.logic.events import Outcome
from sacctl.worker.logic.options import BATCH_BYTES
from sacctl.worker.logic.window import Window
from tests.unit.worker.test_parallel import keyed, parallel
from tests.unit.worker.test_worker import Steps


def tags(attempt):
    return [each.tag for each in attempt.deliveries]


@given(st.lists(st.sampled_from([*"aaabcd", None]), max_size=40), st.integers())
def test_a_batch_has_the_oldest_messages_of_keys_that_are_in_no_other(keys, seed):
    chance = random.Random(seed)
    window, running, finished = Window(), [], []
    window.add([keyed(tag, key) for tag, key in enumerate(keys)])
    while window.unacked:
        if window.can_start and (not running or chance.random() < 0.6):
            busy, most = {each.key for batch in running for each in batch}, chance.randint(1, 6)
            ahead, is_keyless = [], window.oldest.key is None
            for each in window.unacked.values():
                if (each.key is None) != is_keyless:
                    break
                ahead += [each] * (each.key not in busy)
            running.append(window.take(most))
            assert running[-1] == ahead[:most]
        else:
            batch = running.pop(chance.randrange(len(running)))
            window.finish(done := batch[: chance.randint(0, len(batch))])
            window.release({each.key for each in batch})
            finished += done
    for key in set(keys):
        of_key = [each.tag for each in finished if each.key == key]
        assert of_key == [tag for tag, its in enumerate(keys) if its == key]


@pytest.mark.parametrize("key", [None, "a"])
@pytest.mark.parametrize(("size", "count"), [(BATCH_BYTES // 3, 3), (BATCH_BYTES + 1, 1)])
def test_a_limit_in_bytes_ends_a_batch(key, size, count):
    window, body = Window(), bytes(size)
    window.add([keyed(tag, key, body) for tag in range(5)])
    assert len(window.take(5)) == count


def test_ok_k_records_and_acks_just_those_and_the_rest_come_again():
    steps = Steps(has_handler=True, logs_attempts=True, batch=5)
    (attempt,) = steps.deliver(5, kind=actions.Attempt)
    (record,) = steps.tell(events.AttemptEnded(steps.tag, attempt.job, Outcome.DONE, done=2))
    ack, again = steps.tell(events.Recorded(steps.tag, attempt.job))
    assert (record.count, ack.delivery_tag, tags(again), again.number) == (2, 2, [3, 4, 5], 1)


def test_one_ack_never_covers_a_message_of_another_batch():
    steps = parallel(2, batch=3, shared=20)
    (first,) = steps.deliver(key="a", kind=actions.Attempt)
    steps.deliver(2, key="a")
    (other,) = steps.deliver(key="b", kind=actions.Attempt)
    steps.deliver(key="a")
    (second,) = steps.end(first, kind=actions.Attempt)
    (ack,) = steps.end(second, kind=actions.Ack)
    assert (tags(other), tags(second)) == ([4], [2, 3, 5])
    assert (ack.delivery_tag, ack.and_earlier, ack.others) == (3, True, [5])


def test_a_batch_keeps_its_keys_until_the_message_that_fails_is_found():
    steps = parallel(2, batch=4, shared=20, batch_wait=5)
    for key in "abc":
        assert not steps.deliver(key=key, kind=actions.Attempt)
    (attempt,) = steps.deliver(key="d", kind=actions.Attempt)
    assert not steps.deliver(4, key="d", kind=actions.Attempt)
    for wanted in [1, 2], [1], [2, 3, 4, 5]:
        (attempt,) = steps.end(attempt, Outcome.FAILED, actions.Attempt)
        assert (tags(attempt), attempt.number) == (wanted, 1)


def test_a_batch_waits_for_more_only_until_its_oldest_has_waited_long_enough():
    steps = Steps(has_handler=True, batch=4, batch_wait=1)
    assert [wake.after for wake in steps.deliver(kind=actions.Wake)] == [1]
    assert not steps.wait(0.6, actions.Attempt, steps.tags)
    assert not steps.deliver(kind=actions.Attempt)
    (attempt,) = steps.wait(0.6, actions.Attempt, steps.tags)
    assert tags(attempt) == [1, 2]


def test_count_is_exact_when_a_batch_is_taken_apart():
    steps, finished = Steps(limit=3, has_handler=True, batch=5), 0
    (attempt,) = steps.deliver(5, kind=actions.Attempt)
    (attempt,) = steps.end(attempt, Outcome.FAILED, actions.Attempt)
    steps.end(attempt, Outcome.FAILED)
    attempts = steps.wait(1, actions.Attempt, steps.tags)
    while attempts:
        finished += len(attempts[0].deliveries)
        attempts = steps.end(attempts[0], kind=actions.Attempt)
    assert finished == 3 and steps.worker.stopping


@pytest.mark.parametrize(
    ("line", "size", "meaning"),
    [
        (b"ok 2\n", 3, (Outcome.DONE, False, 2)),
        (b"ok 3\r\n", 3, (Outcome.DONE, False, None)),
        (b"ok 0\n", 3, (Outcome.FAILED, False, None)),
        (b"ok 4\n", 3, (Outcome.FAILED, True, None)),
        (b"ok -1\n", 3, (Outcome.FAILED, True, None)),
        (b"ok 1\n", None, (Outcome.FAILED, True, None)),
    ],
)
def test_what_ok_k_means(line, size, meaning):
    answer = read_answer(line, size, is_early=False)
    assert (answer.outcome, answer.is_garbled, answer.done) == meaning


def test_a_handlers_start_does_not_count_towards_the_timeout():
    steps = Steps(has_handler=True, timeout=2)
    (attempt,) = steps.deliver(kind=actions.Attempt)
    steps.tell(events.Starting(steps.tag, attempt.job))
    assert not steps.wait(5, actions.Interrupt, steps.tags)
    steps.tell(events.Starting(steps.tag, attempt.job, is_over=True))
    assert not steps.wait(1.5, actions.Interrupt, steps.tags)
    assert steps.wait(1, actions.Interrupt, steps.tags)


@pytest.mark.parametrize("park", [True, False])
def test_a_handler_that_dies_at_its_start_can_end_the_worker_and_parks_nothing(park):
    steps = Steps(has_handler=True, max_attempts=1, park=park)
    (attempt,) = steps.deliver(kind=actions.Attempt)
    given = steps.end(attempt, Outcome.NOT_STARTED, actions.ParkMessage)
    assert not given and not steps.wait(1, actions.ParkMessage, steps.tags)
    assert steps.worker.stopping != park and not steps.worker.vitals(steps.now).is_ready


def failing(steps, attempts, seconds):
    """Fail every attempt for so long. Returns the lines for people, and the events."""
    end, told = steps.now + seconds, []
    while attempts or steps.now < end:
        given = [each for attempt in attempts for each in steps.end(attempt, Outcome.FAILED)]
        told += [each for each in given if isinstance(each, actions.Tell)]
        attempts = [each for each in given if isinstance(each, actions.Attempt)]
        attempts = attempts or steps.wait(end - steps.now, actions.Attempt, steps.tags)
    return [each.text for each in told if each.text], told


def test_an_outage_takes_few_lines_and_its_first_success_wakes_every_key():
    steps = parallel(64, shared=100)
    attempts = [steps.deliver(key=f"k{n}", kind=actions.Attempt)[0] for n in range(50)]
    lines, told = failing(steps, attempts, 29)
    assert len(lines) < 10 and "of the key 'k0'" in lines[0]
    assert len(told) >= 400 and told[0].details["key"] == "k0"
    (fresh,) = steps.deliver(key="fresh", kind=actions.Attempt)
    woken = steps.end(fresh, kind=actions.Attempt) + steps.wait(0.1, actions.Attempt, steps.tags)
    assert len(woken) == 50


def test_a_message_that_fails_beside_successes_keeps_its_pauses():
    steps, woken = parallel(4, shared=100), []
    failing(steps, steps.deliver(key="bad", kind=actions.Attempt), 10)
    for _ in range(5):
        (good,) = steps.deliver(key="good", kind=actions.Attempt)
        steps.now += 0.01
        woken += (again := steps.end(good, kind=actions.Attempt))
        failing(steps, again, 0)
    assert len(woken) == 1


def test_retry_max_caps_the_pause():
    steps = Steps(has_handler=True, retry_max=1)
    lines, _ = failing(steps, steps.deliver(kind=actions.Attempt), 10)
    assert lines[-1].endswith("again in 1 s")


@pytest.mark.parametrize("key", ["a", None])
def test_a_pause_holds_up_its_key_or_with_none_all_and_uses_up_no_attempt(key):
    steps = parallel(2, max_attempts=1)
    (attempt,) = steps.deliver(key=key, kind=actions.Attempt)
    steps.tell(events.AttemptEnded(steps.tag, attempt.job, Outcome.BUSY, "busy", pause=2))
    assert bool(steps.deliver(key="b", kind=actions.Attempt)) == bool(key)
    assert not steps.wait(1.8, actions.Attempt, steps.tags)
    assert [each.number for each in steps.wait(1, actions.Attempt, steps.tags)] == [1]


def give_way_and_come_back(steps, count):
    steps.tell(events.DestinationChecked("refused"))
    steps.tell(events.AskedAside(frozenset([steps.tag])))
    steps.tell(events.DestinationStopped(steps.tag))
    steps.tell(events.Settled(steps.tag, more_may_wait=False))
    (join,) = steps.tell(events.Left(steps.tag), actions.Subscribe)
    steps.tag = join.tag
    for event in events.Subscribing(join.tag), events.Proved(join.tag, steps.now, 0.001):
        steps.tell(event)
    steps.tell(events.Subscribed(join.tag))
    (attempt,) = steps.deliver(count, again=1, kind=actions.Attempt)
    return attempt


def test_a_message_that_brings_the_service_down_is_still_found_and_parked():
    steps = Steps(has_handler=True, batch=4, max_attempts=2, park=True)
    (attempt,) = steps.deliver(4, kind=actions.Attempt)
    tried = []
    while True:
        given = steps.end(attempt, Outcome.FAILED, actions.Attempt | actions.ParkMessage)
        if given and isinstance(given[0], actions.ParkMessage):
            break
        for half in given:
            steps.end(half, Outcome.TROUBLE)
        attempt = give_way_and_come_back(steps, 4)
        tried.append((len(attempt.deliveries), attempt.number))
        assert len(tried) < 9
    assert tried == [(2, 1), (1, 1), (1, 2)]


def test_a_batch_that_is_refused_twice_is_halved_and_is_not_blamed_on_its_head():
    steps, sizes = Steps(has_handler=True, batch=4), []
    (attempt,) = steps.deliver(4, kind=actions.Attempt)
    for _ in range(3):
        steps.tell(events.AttemptEnded(steps.tag, attempt.job, Outcome.BUSY, "busy", pause=1))
        (attempt,) = steps.wait(2, actions.Attempt, steps.tags)
        sizes.append(len(attempt.deliveries))
    assert sizes == [4, 2, 1] and steps.worker.seats(steps.now)[0].in_hand.batch == 4


def test_an_unfit_worker_does_not_leave_at_the_consumer_timeout():
    steps = Steps(has_handler=True, arguments={"x-consumer-timeout": 2000})
    (attempt,) = steps.deliver(kind=actions.Attempt)
    for _ in range(6):
        steps.end(attempt, Outcome.TROUBLE)
        assert steps.wait(5, actions.Attempt, steps.tags)
    assert steps.worker.subscriptions["q"].is_leaving is False
