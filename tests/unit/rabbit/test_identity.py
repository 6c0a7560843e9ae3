"""What names a message, and where a dead letter died."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sacctl.broker import properties
from sacctl.rabbit.messages import Death, Delivery, first_death
from sacctl.worker.logic.job import Job


def delivered(wire, body=b"body", key="key"):
    return Delivery(1, False, "", key, *properties.decode(wire), wire, body, 0)


def message(body=b"body", key="key", **fields):
    return delivered(properties.encode(**fields), body, key)


def died(queue, reason="rejected", key="key"):
    return {"queue": queue, "reason": reason, "routing-keys": [key], "count": 1}


def test_an_id_is_the_identity_and_every_label_has_one():
    assert message(message_id="m-1").label == "message 'm-1'"
    for nameless in message(), message(message_id=""):
        assert nameless.identity.startswith("sha256:") and nameless.identity in nameless.label
        in_hand = Job(None, [nameless], 0).describe(0, True)
        assert in_hand.identity == nameless.identity and not in_hand.message_id


def test_whatever_a_publisher_varies_tells_messages_apart():
    messages = [
        message(),
        message(b"other"),
        message(key="other"),
        message(correlation_id="1"),
        message(headers={"n": 1}),
        message(headers={"n": "1"}),
        message(headers={"x-death-toll": 1}),
    ]
    assert len({each.identity for each in messages}) == len(messages)


@given(st.binary(), st.dictionaries(st.text("abc", min_size=1), st.integers(0, 9) | st.text("xy")))
def test_an_identity_outlasts_a_return_parking_and_dead_lettering(body, headers):
    sent = message(body, headers=headers | {"CC": ["c"]}, expiration="5", user_id="u")
    counted = dict(reversed(headers.items())) | {"x-delivery-count": 2, "x-acquired-count": 3}
    returned = message(body, headers=counted)
    copy = properties.for_parking(returned.wire_properties, {"routing-key": "key"}, 10**5)
    deaths = {"x-death": [died("q")], "x-first-death-queue": "q", "x-last-death-queue": "q"}
    later = (
        returned,
        delivered(copy, body, "q.parked"),
        message(body, "d", headers=counted | deaths),
    )
    assert {each.identity for each in later} == {sent.identity}


def test_the_first_death_is_found_wherever_its_entry_has_moved():
    entries = [died("orders", key="eu"), died("wait", "expired"), died("orders", "maxlen")]
    first = {"x-first-death-queue": "orders", "x-first-death-reason": "rejected"}
    assert first_death({"x-death": entries} | first) == Death("orders", "rejected", "eu")
    assert first_death({"x-death": entries}) == Death("orders", "maxlen", "key")


@pytest.mark.parametrize("header", [None, "text", {}, [], [1, None], [{"queue": 5}]])
def test_a_header_that_the_broker_did_not_write_is_no_death(header):
    assert first_death({"x-death": header}) is None


def test_what_an_entry_leaves_out_is_unknown():
    assert first_death({"x-death": [{"queue": "q", "routing-keys": [1]}]}) == Death(
        "q", "unknown", None
    )
