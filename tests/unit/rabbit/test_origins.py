"""Which queue a dead letter, or a message in a framework's error queue, belongs to."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sacctl.broker import properties
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.origins import FAILED, Origin, origin_of, stale_headers
from sacctl.rabbit.routing import End, Exchange, Route, Topology

NSB, REBUS, SPRING = "NServiceBus.FailedQ", "rbs2-source-queue", "x-original-routingKey"
MT, WOLVERINE, EXCHANGE = "MT-Fault-InputAddress", "original-destination", "x-original-exchange"
WRAPPER = "EasyNetQ.SystemMessages.Error, EasyNetQ"


def message(headers, body=b"body", **others):
    return Delivery(1, False, "errors", "present", headers, others, b"", body, 0)


def delivered(headers):
    """The headers go over the wire, so that bytes arrive as they do from a broker."""
    return message(properties.decode(properties.encode(headers=headers))[0])


def origin(headers):
    return origin_of(delivered(headers))


def died(queue, reason="rejected", key="key", exchange="shop"):
    return {"queue": queue, "reason": reason, "routing-keys": [key], "exchange": exchange}


def deaths(*entries):
    return {"x-death": list(entries)}


LOOP = deaths(died("pay.retry", "expired", "later", "retries"), died("pay", key="eu"))


@pytest.mark.parametrize(
    ("headers", "queue", "key"),
    [
        ({NSB: "sales"}, "sales", "sales"),
        ({REBUS: "försäljning".encode()}, "försäljning", "försäljning"),
        ({SPRING: "sales", EXCHANGE: ""}, "sales", "sales"),
        ({SPRING: "sales"}, "sales", "sales"),
        ({MT: "rabbitmq://host/sales", "MT-Reason": "fault"}, "sales", "present"),
        ({MT: "rabbitmqs://host:5/a%2Fb/k%C3%B6:1?temporary=true"}, "kö:1", "present"),
        ({WOLVERINE: "rabbitmq://queue/Sales?consumer=1"}, "Sales", "Sales"),
        ({NSB: "sales", REBUS: "sales"}, "sales", "sales"),
    ],
)
def test_a_framework_names_the_queue(headers, queue, key):
    """C7"""
    assert origin(headers) == Origin(queue, FAILED, key)
    assert stale_headers(delivered(headers)) == set(headers)


@pytest.mark.parametrize("key", ["sales", ""])
def test_springs_key_is_no_queue_when_it_went_through_an_exchange(key):
    """C7"""
    found = origin({SPRING: key, EXCHANGE: "shop"})
    assert (found.queue, found.exchange, found.routing_key) == (None, "shop", key)


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {NSB: ""},
        {NSB: 5},
        {NSB: "é" * 128},
        {REBUS: b"\xff"},
        {REBUS: {"base64": "c2Fs!ZXM="}},
        {SPRING: ""},
        {SPRING: "sales", EXCHANGE: 5},
        {SPRING: "sales", "CC": ["billing"]},
        {EXCHANGE: "shop"},
        {MT: "rabbitmq://sales"},
        {MT: "rabbitmq://host/%ff"},
        {MT: "sb://host/sales"},
        {MT: "rabbitmq://host/sales", "MT-Reason": "dead-letter"},
        {WOLVERINE: "rabbitmq://exchange/sales"},
        {WOLVERINE: "asb://queue/sales"},
        {NSB: "sales", REBUS: "billing"},
        {NSB: "sales", REBUS: 5},
        {NSB: 5} | deaths(died("pay")),
        {NSB: "sales", "x-death": {"amqp_base64": "QQ=="}},
        deaths({"queue": 5}, died("pay")),
        deaths(died("pay"), died("mail")) | {"x-last-death-queue": "mail"},
    ],
)
def test_what_is_unreadable_or_in_doubt_is_unknown(headers):
    """C7, C8"""
    assert origin(headers) is None


def test_only_the_failure_notes_are_stale():
    """C7"""
    notes = {MT: "rabbitmq://host/sales", "MT-Fault-Message": "no", NSB: "billing"}
    notes |= {"NServiceBus.ExceptionInfo.Message": "no", "NServiceBus.Retries.Timestamp": "1"}
    kept = {"MT-Fault-Address": "x", "NServiceBus.MessageId": "1", WOLVERINE: "Oslo"}
    assert stale_headers(message(notes | kept | {"failed-at": "the gate"})) == set(notes)


@pytest.mark.parametrize("kind", [WRAPPER, "EasyNetQ.SystemMessages.Error:EasyNetQ"])
def test_a_wrapper_names_its_queue_wherever_it_has_died_since(kind):
    """C7"""
    body = json.dumps({"Queue": "sales", "RoutingKey": "eu", "Message": "{}"}).encode()
    found = origin_of(message(deaths(died("billing")), body, type=kind))
    assert found == Origin("sales", FAILED, "eu", is_wrapped=True)
    assert origin_of(message({}, body, type="EasyNetQ.SystemMessages.ErrorCount, App")) is None


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b'{"Queue": ""}', b'{"Queue": 5}', b'{"Queue": "\xff"}', b'{"a":' * 100_000],
    ids=range(6),
)
def test_an_unreadable_wrapper_is_still_a_wrapper(body):
    """C7"""
    assert origin_of(message({}, body, type=WRAPPER)) == Origin(None, FAILED, None, is_wrapped=True)


@pytest.mark.parametrize("newer", [{}, {"x-last-death-queue": "pay"}])
def test_a_delayed_message_belongs_to_the_queue_that_rejected_it(newer):
    """C8"""
    headers = deaths(died("pay", key="eu"), died("delay", "expired"))
    found = origin(headers | newer | {"x-first-death-queue": "delay"})
    assert found == Origin("pay", "rejected", "eu")


def test_an_expiry_tells_of_the_one_queue_that_rejected_it_before():
    """C8"""
    found = origin(LOOP)
    assert (found.queue, found.reason, found.routing_key) == ("pay.retry", "expired", "later")
    assert (found.rejected_before.queue, found.rejected_before.routing_key) == ("pay", "eu")
    for no_loop in (
        deaths(*LOOP["x-death"], died("mail", "delivery_limit")),
        deaths(died("mail", "maxlen"), died("pay")),
        deaths(died("pay", "expired"), died("pay")),
    ):
        assert origin(no_loop).rejected_before is None


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({NSB: "pay"} | deaths(died("pay", key="eu")), ("pay", None, "rejected", "eu")),
        ({NSB: "pay"} | LOOP, ("pay", None, FAILED, "eu")),
        ({SPRING: "eu", EXCHANGE: "shop"} | LOOP, (None, "shop", FAILED, "eu")),
        ({REBUS: "pay", "x-death": "System.Object[]"}, ("pay", None, FAILED, "pay")),
    ],
)
def test_a_framework_and_the_deaths_may_agree(headers, expected):
    """C7, C8"""
    found = origin(headers)
    assert (found.queue, found.exchange, found.reason, found.routing_key) == expected
    assert stale_headers(delivered(headers)) == set(headers) - {"x-death"}


@pytest.mark.parametrize(
    "headers",
    [
        {NSB: "sales"} | deaths(died("mail")),
        {NSB: "sales"} | deaths(died("mail", "expired")),
        {NSB: "sales"} | deaths(died("mail"), died("sales")),
        {NSB: "sales"} | deaths(died("mail", key="sales", exchange=None)),
        {NSB: "sales"} | LOOP,
        {SPRING: "us", EXCHANGE: "shop"} | LOOP,
        {SPRING: "eu", EXCHANGE: "other"} | LOOP,
    ],
)
def test_where_they_differ_either_may_be_the_older(headers):
    """C7, C8"""
    assert origin(headers) is None


QUEUES = st.sampled_from(["pay", "mail", "sales"])


@given(st.lists(st.tuples(QUEUES, st.sampled_from([NSB, REBUS, "rejected"])), min_size=1))
def test_a_message_that_is_passed_around_is_never_given_to_an_earlier_queue(failures):
    """C7, C8: somebody sends it on after each failure, with all its headers."""
    headers = {}
    for queue, how in failures:
        if how == "rejected":
            others = [each for each in headers.get("x-death", []) if each["queue"] != queue]
            headers |= deaths(died(queue), *reversed(others))
        else:
            headers[how] = queue
        found = origin(headers)
        assert found is None or found.queue == queue
    if len({queue for queue, _ in failures}) == 1:
        assert found is not None


JUNK = st.recursive(
    st.none() | st.integers() | st.text() | st.text().map("rabbitmq://queue/{}".format),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["base64", *died("q")]), inner, max_size=3)
    ),
    max_leaves=4,
)
READ = NSB, REBUS, SPRING, EXCHANGE, MT, "MT-Reason", WOLVERINE, "x-death", "x-last-death-queue"


@given(st.dictionaries(st.sampled_from(READ), JUNK, max_size=2))
def test_any_headers_give_a_usable_origin_or_none(headers):
    """C7"""
    if found := origin_of(message(headers)):
        assert bool(found.queue) != bool(found.exchange)
        for name in found.queue, found.exchange, found.routing_key:
            assert name is None or len(name.encode()) <= 255


def queues_reached(kind, bindings, key):
    bound = [(Route("x", pattern), End(queue, False)) for queue, pattern in bindings]
    return Topology({"x": Exchange(kind, {})}, bound).reach("x", key).certain


def test_each_type_of_exchange_routes_in_its_own_way():
    """C7"""
    bindings = [("sales", "order.new"), ("audit", "order.*"), ("mail", "user")]
    assert queues_reached("direct", bindings, "order.new") == {"sales"}
    assert queues_reached("topic", bindings, "order.new") == {"sales", "audit"}
    assert queues_reached("fanout", bindings, "order.new") == {"sales", "audit", "mail"}
    assert queues_reached("direct", bindings, "other") == set()
    assert queues_reached("headers", bindings, "order.new") == set()


@pytest.mark.parametrize(
    ("pattern", "fitting", "others"),
    [
        ("", [""], ["a", "."]),
        ("*", ["a"], ["", "a.b"]),
        ("#", ["", "a", "a.b"], []),
        ("a.*", ["a.b", "a."], ["a", "a.b.c"]),
        ("a.#.b", ["a.b", "a.b.b", "a.x.y.b"], ["a", "b", "a.b.c"]),
        ("a.#.a", ["a.a"], ["a"]),
        ("a*", ["a*"], ["ab"]),
        ("#." * 100 + "b", ["a." * 100 + "b"], ["a." * 100 + "c"]),
    ],
    ids=range(8),
)
def test_a_topic_pattern_fits_whole_words(pattern, fitting, others):
    """C7"""
    reaching = [key for key in fitting + others if queues_reached("topic", [("q", pattern)], key)]
    assert reaching == fitting
