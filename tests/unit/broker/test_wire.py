"""sacctl frames messages itself. pika's encoder and decoder are the other side here."""

import base64
import struct

import pika
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pika import frame, spec

from sacctl.broker import properties
from sacctl.broker.wire import RETURNED, Wire, ack_frame

FRAME_SIZE = 4096
short_text = st.text(max_size=20)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | short_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(short_text, inner, max_size=3),
    max_leaves=4,
)
headers = st.dictionaries(short_text.filter(lambda name: name != "CC"), values, max_size=3)
fields = st.fixed_dictionaries(
    {},
    optional={
        "content_type": short_text,
        "delivery_mode": st.sampled_from([1, 2]),
        "priority": st.integers(0, 255),
        "expiration": st.integers(0, 10**9).map(str),
        "message_id": short_text,
        "timestamp": st.integers(0, 2**63),
        "user_id": st.just("guest"),
        "app_id": short_text,
    },
)
# Around the edges of a frame, and made of the byte that ends one.
bodies = st.binary(max_size=20) | st.sampled_from([4087, 4088, 4089, 9000]).map(b"\xce".__mul__)


class Socket:
    """Takes the place of asyncio's transport."""

    def write(self, data):
        """Only pika's greeting comes here."""

    def is_closing(self):
        return False


class Peer:
    """A wire with two channels, and all that it has passed on, in order."""

    def __init__(self):
        self.heard = []
        self.wire = Wire(pika.ConnectionParameters(), print, lambda _, end: self.heard.append(end))
        self.wire.connection_made(Socket())
        self.wire.connection._body_max_length = FRAME_SIZE - 8
        self.wire.connection._on_data_available = lambda data: self.heard.extend(frames_in(data))
        for channel in 1, 2:
            self.wire.receivers[channel] = lambda deliveries, channel=channel: self.heard.extend(
                (channel, delivery) for delivery in deliveries
            )

    def deliveries(self, channel):
        return [each[1] for each in self.heard if type(each) is tuple and each[0] == channel]


def frames_in(data):
    while data:
        size, decoded = frame.decode_frame(data)
        assert size, "a frame is cut short"
        data = data[size:]
        yield decoded


def frames_of(channel, method, body=b"", **more):
    header = frame.Header(channel, len(body), spec.BasicProperties(**more))
    room = FRAME_SIZE - 8
    parts = [frame.Body(channel, body[at : at + room]) for at in range(0, len(body), room)]
    return [each.marshal() for each in (frame.Method(channel, method), header, *parts)]


def deliver(tag, key="k", redelivered=False):
    return spec.Basic.Deliver("consumer", tag, redelivered, "exchange", key)


@settings(max_examples=100)
@given(
    st.lists(st.tuples(st.sampled_from([1, 2]), short_text, st.booleans(), bodies), max_size=5),
    st.randoms(use_true_random=False),
)
def test_messages_arrive_whole_and_in_order_however_the_stream_is_cut(messages, random):
    waiting = {0: [frame.Heartbeat().marshal()] * 2, 1: [], 2: []}
    expected = {1: [], 2: []}
    for tag, (channel, key, redelivered, body) in enumerate(messages, 1):
        waiting[channel] += frames_of(channel, deliver(tag, key, redelivered), body, message_id=key)
        expected[channel].append((tag, key, redelivered, body, {"message_id": key}))
    stream = b""
    while unfinished := [frames for frames in waiting.values() if frames]:
        stream += random.choice(unfinished).pop(0)
    peer = Peer()
    cuts = sorted(random.randrange(len(stream)) for _ in range(8))
    for start, end in zip([0, *cuts], [*cuts, len(stream)], strict=True):
        peer.wire.data_received(stream[start:end])
    for channel in expected:
        arrived = peer.deliveries(channel)
        assert expected[channel] == [
            (each.tag, each.routing_key, each.redelivered, each.body, each.properties)
            for each in arrived
        ]
    assert sum(isinstance(each, frame.Heartbeat) for each in peer.heard) == 2


def test_no_message_is_passed_on_before_its_last_byte():
    peer, stream = Peer(), b"".join(frames_of(1, deliver(1), b"body"))
    for byte in stream:
        assert peer.heard == []
        peer.wire.data_received(bytes([byte]))
    assert [each.body for each in peer.deliveries(1)] == [b"body"]
    assert peer.wire.partial_reads > 0


def test_a_cancel_is_heard_before_the_deliveries_that_were_read_with_it():
    peer, cancel = Peer(), frame.Method(1, spec.Basic.Cancel("consumer")).marshal()
    peer.wire.data_received(b"".join([*frames_of(1, deliver(1)), cancel]))
    assert [type(each) for each in peer.heard] == [frame.Method, tuple]


def test_a_message_that_could_not_be_routed_is_told_from_a_delivery():
    peer, returned = Peer(), spec.Basic.Return(312, "NO_ROUTE", "orders", "nowhere")
    peer.wire.data_received(b"".join(frames_of(1, returned, b"ours")))
    (back,) = peer.deliveries(1)
    assert (back.tag, back.exchange, back.routing_key) == (RETURNED, "orders", "nowhere")
    assert back.body == b"ours"


def test_another_protocol_ends_the_connection():
    peer = Peer()
    peer.wire.data_received(b"HTTP/1.1 400 Bad Request\r\n")
    assert [type(each) for each in peer.heard] == [pika.exceptions.IncompatibleProtocolError]


@settings(max_examples=100)
@given(short_text, st.booleans(), fields, bodies)
def test_a_publish_is_what_pika_would_send(key, mandatory, more, body):
    ours = Peer().wire.publish_frames(1, "e", key, mandatory, properties.encode(**more), body)
    assert ours == b"".join(frames_of(1, spec.Basic.Publish(0, "e", key, mandatory), body, **more))


@pytest.mark.parametrize("and_earlier", [False, True])
def test_an_ack_is_what_pika_would_send(and_earlier):
    theirs = frame.Method(2, spec.Basic.Ack(2**40, and_earlier)).marshal()
    assert ack_frame(2, 2**40, and_earlier) == theirs


@settings(max_examples=100)
@given(headers, fields)
def test_properties_are_read_as_they_were_written(table, more):
    assert properties.decode(properties.encode(headers=table, **more)) == (table, more)


def test_a_header_that_is_too_deep_for_pika_hides_no_other():
    deep = b"t\x01"
    for _ in range(200):
        deep = b"A" + struct.pack(">I", len(deep)) + deep
    table = b"\x04deep" + deep + b"\x05aftert\x01"
    wire = struct.pack(">HI", spec.BasicProperties.FLAG_HEADERS, len(table)) + table
    expected = {"deep": {"amqp_base64": base64.b64encode(deep).decode()}, "after": True}
    assert properties.decode(wire) == (expected, {})


@settings(max_examples=100)
@given(headers, fields, st.booleans())
def test_a_parked_copy_lasts_and_comes_back_as_it_was(table, more, has_cc):
    table |= {"CC": ["other"]} if has_cc else {}
    wire = properties.encode(headers=table or None, **more)
    parked = properties.for_parking(wire, {"reason": "bad"}, FRAME_SIZE * 10)
    notes, kept = properties.decode(parked)
    assert kept["delivery_mode"] == 2 and not {"expiration", "user_id"} & kept.keys()
    assert notes["sacctl-parked-reason"] == "bad" and "CC" not in notes
    assert properties.decode(properties.as_before_parking(parked, "guest")) == (table, more)


@given(st.integers(0, 100))
def test_notes_never_make_the_properties_outgrow_their_frame(spare):
    wire = properties.encode(headers={"theirs": "x" * 50}, delivery_mode=2)
    parked = properties.for_parking(wire, {"reason": "bad", "by": "worker"}, len(wire) + spare)
    assert len(parked) <= len(wire) + spare and properties.decode(parked)[0]["theirs"] == "x" * 50
