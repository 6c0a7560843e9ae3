"""Order per key: the window alone, and a worker in single steps."""

import gzip
import zlib
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sacctl.drill.sacctl_worker import SacctlWorker
from sacctl.rabbit.fields import LARGEST_UNPACKED, key_of, why_no_key
from sacctl.rabbit.messages import Delivery
from sacctl.worker.logic import actions, events
from sacctl.worker.logic.events import Outcome
from sacctl.worker.logic.window import Window
from tests.unit.worker.test_worker import Steps


def message(tag=1, headers=None, body=b"", **properties):
    return Delivery(tag, False, "", "route", headers or {}, properties, b"", body, 0)


def keyed(tag, key, body=b""):
    return Delivery(tag, False, "", "route", {}, {}, b"", body, 0, key)


@given(st.lists(st.sampled_from([*"aabcd", None]), max_size=30), st.randoms(use_true_random=False))
def test_exactly_those_start_that_nothing_earlier_stands_before(keys, chance):
    window, coming = Window(), [keyed(tag, key) for tag, key in enumerate(keys)]
    unfinished, running = [], {}

    def is_free(tag):
        earlier = [keys[other] for other in unfinished if other < tag]
        return not earlier or (not {None, keys[tag]} & {*earlier} and keys[tag] is not None)

    while coming or unfinished:
        free = [tag for tag in unfinished if tag not in running and is_free(tag)]
        assert window.can_start == bool(free) and list(window.unacked) == unfinished
        step = chance.choice(["add"] * bool(coming) + ["take"] * bool(free) + list(running))
        if step == "add":
            unfinished.append(coming[0].tag)
            window.add([coming.pop(0)])
        elif step == "take":
            running[free[0]] = taken = window.take()
            assert [each.tag for each in taken] == free[:1]
        else:
            window.finish(taken := running.pop(step))
            window.release([taken[0].key])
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
        (message(body=gzip.compress(b'{"id": 7}')), "id", "7"),
        (message(body=gzip.compress(b'{"id"') + gzip.compress(b": 7}")), "id", "7"),
        (message(body=zlib.compress(b'{"id": 7}'), content_encoding="deflate"), "id", "7"),
        (
            message(body=zlib.compress(b'{"id": 7}', wbits=-15), content_encoding="deflate"),
            "id",
            "7",
        ),
        (message(body=b'\xef\xbb\xbf{"id": 7}'), "id", "7"),
        (message(body=b'{"price": NaN, "id": 7}'), "id", "7"),
        (message(body=b'{"attributes": {"order.id": 7}}'), "attributes.order.id", "7"),
        (message(body=b'{"a": [{"b": 7}]}'), "a.0.b", "7"),
        (message(body=b'{"a": [{"b": 7}]}'), "a.1.b", None),
        (message(body=rb'{"id": "\ud800"}'), "id", r"\ud800"),
    ],
)
def test_a_key_is_a_header_a_field_the_routing_key_or_a_property(delivery, field, key):
    assert key_of(delivery, field) == key


def test_several_fields_are_one_key_together():
    def key(**headers):
        return key_of(message(headers=headers), "tenant", "id")

    assert key(tenant="a", id=1) == key(tenant="a", id="1") != key(tenant="b", id=1)
    assert key(tenant="a,b", id="c") != key(tenant="a", id="b,c") and key(id=1) is None


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{}", "has no 'id'"),
        (b"<id>7</id>", "is not JSON"),
        (gzip.compress(b'{"id": 7}')[:-9], "cannot be unpacked"),
        (gzip.compress(b'{"id": 7}'.ljust(LARGEST_UNPACKED + 1)), "more than 16 MB"),
    ],
    ids=range(4),
)
def test_a_message_with_no_key_is_told_with_the_real_cause(body, cause):
    assert why_no_key(message(body=body), "id").endswith(cause)


def parallel(handlers, queues="q", **more):
    return Steps(queues, parallel=handlers, has_handler=True, key=("key",), **more)


def test_a_failing_key_takes_no_handler_while_it_backs_off():
    steps = parallel(1)
    (first,) = steps.deliver(2, key="bad", kind=actions.Attempt)
    assert not steps.deliver(key="good", kind=actions.Attempt)
    (other,) = steps.end(first, Outcome.FAILED, actions.Attempt)
    (ack,) = steps.end(other, kind=actions.Ack)
    assert (other.job, ack.delivery_tag, ack.and_earlier) == (3, 3, False)
    (again,) = steps.wait(1, actions.Attempt, proving=steps.tags)
    assert (again.job, again.number) == (1, 2)


def test_partitions_take_turns_at_the_handlers():
    steps, served, started = parallel(1, "abc", logs_attempts=True), [], []
    for tag in steps.tags:
        started += steps.deliver(3, tag=tag, key="k", kind=actions.Attempt)
    for _ in range(9):
        (attempt,) = started
        served.append(attempt.origin.queue)
        started = steps.end(attempt, kind=actions.Attempt)
        started += steps.tell(events.Recorded(attempt.origin.tag, attempt.job), actions.Attempt)
    assert set(served[:3]) == set(served[3:6]) == set("abc")


def test_giving_up_on_one_key_lets_the_others_finish():
    steps = parallel(2, max_attempts=1, logs_attempts=True)
    bad, good = (steps.deliver(2, key=key, kind=actions.Attempt)[0] for key in "ab")
    given = steps.end(bad, Outcome.FAILED)
    assert [type(action) for action in given] == [actions.Tell, actions.ShutDown]
    kinds = map(type, steps.end(good) + steps.tell(events.Recorded(steps.tag, good.job)))
    assert [kind for kind in kinds if kind is not actions.ShutDown] == [
        actions.WriteRecord,
        actions.Ack,
        actions.StopDestination,
    ]


def test_a_key_that_fails_for_the_consumer_timeout_lets_what_runs_finish_and_leaves():
    steps = parallel(2)
    (bad,) = steps.deliver(key="bad", kind=actions.Attempt)
    while steps.now < 1800:
        steps.end(bad, Outcome.FAILED)
        steps.wait(31, actions.Attempt, proving=steps.tags)
    steps.end(bad, Outcome.FAILED)
    (good,) = steps.deliver(key="good", kind=actions.Attempt)
    while steps.now < 1901:
        steps.wait(1, actions.Attempt, proving=steps.tags)
        assert not steps.end(bad, Outcome.FAILED, actions.StopDestination | actions.Interrupt)
    assert steps.end(good, kind=actions.StopDestination) == [
        actions.StopDestination(steps.tag, at_once=False)
    ]


def test_the_drill_tells_apart_two_attempts_that_begin_in_one_instant(tmp_path):
    setup = SimpleNamespace(seed=1, work=0, parallel=2, post=False, hold=False)
    broker, fail_file = SimpleNamespace(nodes=[None]), tmp_path / "fail"
    testbed = SimpleNamespace(
        folder=tmp_path, processes=None, broker=broker, setup=setup, fail_file=fail_file
    )
    lines = [b'[["q", "turn", "%b", 1, false, 5.0, 5.0, false]]' % key for key in (b"a", b"b")]
    attempts = SacctlWorker(testbed, "w", 1).observe(lines, True, 0)
    assert [each.key for each in attempts] == ["a", "b"]
