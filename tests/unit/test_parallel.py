"""Order per key: the window alone, and a worker in single steps."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sacctl.core.errors import Conflict
from sacctl.core.fields import key_of
from sacctl.core.messages import Delivery
from sacctl.core.working import events, orders
from sacctl.core.working.events import Outcome
from sacctl.core.working.window import Window
from sacctl.drill.sacctl_worker import SacctlWorker
from tests.unit.test_worker import Steps


def message(tag=1, headers=None, body=b"", **properties):
    return Delivery(tag, False, "", "route", headers or {}, properties, b"", body, 0)


@given(st.lists(st.sampled_from([*"aabcd", None]), max_size=30), st.randoms(use_true_random=False))
def test_exactly_those_start_that_nothing_earlier_stands_before(keys, chance):
    window, coming = Window("k"), [message(tag, {"k": key}) for tag, key in enumerate(keys)]
    unfinished, running = [], {}

    def is_free(tag):
        earlier = [keys[other] for other in unfinished if other < tag]
        return not earlier or (not {None, keys[tag]} & {*earlier} and keys[tag] is not None)

    while coming or unfinished:
        free = [tag for tag in unfinished if tag not in running and is_free(tag)]
        assert window.can_start == bool(free) and list(window.held) == unfinished
        step = chance.choice(["add"] * bool(coming) + ["take"] * bool(free) + list(running))
        if step == "add":
            unfinished.append(coming[0].tag)
            window.add([coming.pop(0)])
        elif step == "take":
            running[free[0]] = taken = window.take()
            assert [each.tag for each in taken[1]] == free[:1]
        else:
            window.finish(*running.pop(step))
            unfinished.remove(step)


@pytest.mark.parametrize(
    ("delivery", "field", "key"),
    [
        (message(headers={"id": 7}, body=b'{"id": 8}'), "id", "7"),
        (message(body=b'{"order": {"id": 7.0}}'), "order.id", "7"),
        (message(body=b'{"id": "7"}'), "id", "7"),
        (message(body=b'{"id": {"b": 1, "a": 2}}'), "id", '{"a":2,"b":1}'),
        (message(headers={"id": {"base64": "Nw=="}}), "id", "7"),
        (message(body=b'{"id": 0}'), "id", "0"),
        (message(body=b"\xff"), "routing_key", "route"),
        (message(), "routing-key", "route"),
        (message(correlation_id="c"), "correlation_id", "c"),
        (message(body=b'{"id": null}'), "id", None),
        (message(body=b"[" * 10**5), "id", None),
    ],
)
def test_a_key_is_a_header_a_field_the_routing_key_or_a_property(delivery, field, key):
    assert key_of(delivery, field) == key


def parallel(handlers, queues="q", **more):
    return Steps(queues, parallel=handlers, has_handler=True, key="key", **more)


def finish(steps, run):
    given = steps.tell(events.AttemptEnded(run.handling, Outcome.DONE))
    return given + steps.tell(events.Written(run.handling))


def runs(given):
    return [order for order in given if isinstance(order, orders.Run)]


def test_a_failing_key_takes_no_handler_while_it_backs_off():
    steps = parallel(1)
    (first,) = steps.deliver(2, key="bad", kind=orders.Run)
    assert not steps.deliver(key="good", kind=orders.Run)
    (other,) = runs(steps.tell(events.AttemptEnded(first.handling, Outcome.FAILED, "no")))
    assert other.handling.key == "good"
    (ack,) = [order for order in finish(steps, other) if isinstance(order, orders.Ack)]
    assert (ack.tag, ack.and_earlier) == (3, False)
    (again,) = steps.wait(1, orders.Run, proving=steps.turns)
    assert (again.handling.delivery.tag, again.handling.attempt) == (1, 2)


def test_partitions_take_turns_at_the_handlers():
    steps, served = parallel(1, "abc"), []
    started = [run for turn in steps.turns for run in runs(steps.deliver(3, turn=turn, key="k"))]
    for _ in range(9):
        (run,) = started
        served.append(run.handling.turn.queue)
        started = runs(finish(steps, run))
    assert set(served[:3]) == set(served[3:6]) == set("abc")


def test_giving_up_on_one_key_lets_the_others_finish():
    steps = parallel(2, max_attempts=1)
    bad, good = (steps.deliver(2, key=key, kind=orders.Run)[0] for key in "ab")
    given = steps.tell(events.AttemptEnded(bad.handling, Outcome.FAILED, "no"))
    assert [type(order) for order in given] == [orders.Tell, orders.ShutDown]
    kinds = [type(order) for order in finish(steps, good)]
    assert [k for k in kinds if k is not orders.ShutDown] == [
        orders.Write,
        orders.Ack,
        orders.StopHandler,
    ]


def test_before_the_consumer_timeout_it_finishes_what_runs_and_leaves():
    steps = parallel(2)
    (run,) = steps.deliver(2, key="a", kind=orders.Run)
    assert "consumer timeout" in steps.wait(1799, orders.Tell, proving=steps.turns)[0].text
    assert steps.now - 100 == pytest.approx(1350, abs=0.2)
    assert orders.StopHandler(steps.turn, at_once=False) in finish(steps, run)


def test_a_timeout_of_the_brokers_own_is_learnt_when_it_strikes():
    steps = parallel(2)
    steps.tell(events.Lost(steps.turn, Conflict("timed out. Timeout value used: 8000 ms. This")))
    steps.tell(events.HandlerStopped(steps.turn))
    (join,) = steps.tell(events.Left(steps.turn), orders.Join)
    for event in events.Subscribing(join.turn), events.Subscribed(join.turn):
        steps.tell(event)
    steps.deliver(turn=join.turn, key="a")
    assert "timeout of 8" in steps.wait(7, orders.Tell, proving=[join.turn])[0].text


def test_the_drill_tells_apart_two_attempts_that_begin_in_one_instant(tmp_path):
    testbed = SimpleNamespace(folder=tmp_path, processes=None, broker=SimpleNamespace(nodes=[None]))
    lines = [b'["q", "turn", "%b", 1, false, 5.0, 5.0, false]' % key for key in (b"a", b"b")]
    assert [each.key for each in SacctlWorker(testbed, "w", 1).observe(lines, True)] == ["a", "b"]
