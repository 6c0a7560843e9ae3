import random

import pytest
from pika import frame, spec

from sacctl.drill.conduct import TheirDeclaration
from sacctl.drill.overhearing import Overhearing

GREETING = frame.ProtocolHeader().marshal()
Basic = spec.Basic


class Notes(list):
    def declared(self, declared):
        self.append(declared)

    def subscribed(self):
        return 7

    def delivered(self, subscription, body):
        return lambda act: self.append((subscription, body, act))

    def cancelled(self, subscription):
        self.append((subscription, "cancel"))


def methods(*each):
    return b"".join(frame.Method(1, method).marshal() for method in each)


def deliveries(*tags):
    return b"".join(
        methods(Basic.Deliver("ours", tag, False, "", "q"))
        + frame.Header(1, 1, spec.BasicProperties()).marshal()
        + frame.Body(1, b"%d" % tag).marshal()
        for tag in tags
    )


def in_pieces(hear, data, seed):
    cuts = sorted(random.Random(seed).sample(range(1, len(data)), seed % 7))
    return b"".join(hear(data[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True))


@pytest.mark.parametrize("seed", range(14))
def test_only_a_declare_of_the_drills_queue_is_changed(seed):
    def declares(passive):
        ours = spec.Queue.Declare(queue="q", passive=passive, durable=True, arguments={"x": 1})
        return GREETING + methods(spec.Channel.Open(), spec.Queue.Declare(queue="theirs"), ours)

    notes = Notes()
    assert in_pieces(Overhearing("q", notes).from_client, declares(False), seed) == declares(True)
    assert Overhearing("q", notes).from_client(declares(True)) == declares(True)
    assert notes == [TheirDeclaration({"x": 1})]


@pytest.mark.parametrize("seed", range(14))
def test_each_way_to_settle_is_heard(seed):
    notes = Notes()
    heard = Overhearing("q", notes)
    heard.from_client(GREETING + methods(spec.Channel.Open(), Basic.Consume(queue="q")))
    sent = deliveries(*range(1, 8))
    assert in_pieces(heard.from_broker, sent, seed) == sent
    answers = methods(
        *(Basic.Reject(2, requeue=False), Basic.Ack(3, multiple=True), Basic.Nack(5, requeue=True)),
        *(Basic.Cancel("another"), Basic.Ack(4), Basic.Cancel("ours"), Basic.Ack(0, multiple=True)),
    )
    assert in_pieces(heard.from_client, answers, seed) == answers
    assert [note[1:] for note in notes] == [
        *((b"2", "reject"), (b"1", "ack"), (b"3", "ack"), (b"5", "requeue"), (b"4", "ack")),
        *(("cancel",), (b"6", "ack"), (b"7", "ack")),
    ]


def test_another_protocol_and_a_malformed_method_pass_as_they_are():
    notes, declare = Notes(), methods(spec.Queue.Declare(queue="q"))
    other = Overhearing("q", notes)
    for data in b"AMQP\3\1\0\0" + declare, declare, b"x":
        assert other.from_client(data) == data
    cut_short = GREETING + b"\1\0\1\0\0\0\5" + declare[7:12] + b"\xce"
    assert Overhearing("q", notes).from_client(cut_short) == cut_short and not notes
