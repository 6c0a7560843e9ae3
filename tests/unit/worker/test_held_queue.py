"""The steps on `QUEUE.held`, in orders that are too rare for the simulation to meet."""

from itertools import count

import pytest

from sacctl.base.errors import WrongKind
from sacctl.broker import held_format, properties
from sacctl.rabbit.held_records import Arrival, Commit, Copy, Probe, sort_out
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.protocol import Identity
from sacctl.worker.logic import actions, events
from sacctl.worker.logic.context import Context, Quota
from sacctl.worker.logic.hold.queue import AFTER_FAILURE, BLOCKED_WRITE_WAIT, HeldQueue
from tests.unit.worker.options import options_for


def message(body=b"", wire=b"\0\0"):
    return Delivery(1, False, "x", "r", *properties.decode(wire), wire, body, 0.0, "k")


class Reader:
    """It has begun to read, and its first probe is confirmed."""

    def __init__(self, is_quorum=True):
        self.context = Context(Identity("me", "host", 1, "0" * 8), options_for(), Quota())
        self.queue = HeldQueue(self.context, "tag", "me", is_quorum)
        self.stored, self._tags = [], count(1)
        self.queue.read()
        self.hear(events.HeldMark("tag", True))
        (self.probe,) = self.write()

    def hear(self, event):
        return self.queue.hear(event)

    def deliver(self, *contents, again=False):
        arrivals = [Arrival(next(self._tags), again, each) for each in contents]
        self.stored += arrivals
        return self.hear(events.HeldArrived("tag", arrivals))

    def write(self, failure=None):
        """What it writes next."""
        self.queue.go_on([], is_needed=True, has_messages=True)
        writes = [each for each in self.context.actions if isinstance(each, actions.WriteHeld)]
        self.context.actions.clear()
        self.hear(events.HeldWritten("tag", failure))
        return writes[-1].contents

    def get_ready(self):
        self.deliver(self.probe)
        self.hear(events.HeldMark("tag", False))
        self.hear(events.HeldInspected("tag"))
        self.deliver(*self.write())
        return self


def test_a_probe_that_another_has_had_is_not_the_end():
    reader = Reader()
    reader.deliver(reader.probe, again=True)
    reader.deliver(Copy("theirs", 1, message(), ()), Commit("them", 1, {"theirs": 1}), again=True)
    assert not reader.queue.is_read
    reader.context.now += BLOCKED_WRITE_WAIT
    reader.deliver(*reader.write())
    assert len(reader.hear(events.HeldMark("tag", True)).found) == 1


def test_a_redelivery_after_the_end_shows_that_the_role_was_lost_and_is_not_acked():
    reader = Reader().get_ready()
    reader.context.actions.clear()
    assert reader.deliver(Copy("theirs", 1, message()), again=True).is_outdated
    assert not reader.context.actions


def test_no_later_commit_counts_a_copy_of_a_write_that_failed():
    reader = Reader().get_ready()
    reader.queue.store([message(b"refused"), message(b"taken")])
    reader.deliver(reader.write("it is full")[1])
    reader.context.now += AFTER_FAILURE
    reader.deliver(*reader.write())
    reader.queue.store([message(b"first")])
    reader.deliver(*reader.write())
    assert reader.deliver(*reader.write()).stored
    counted = sort_out(reader.stored, is_marked=True).counted
    assert [copy.message.body for _, copy in counted] == [b"first"]


@pytest.mark.parametrize("is_marked", [True, False])
def test_copies_whose_commit_has_been_taken_are_kept_under_the_mark(is_marked):
    arrivals = [Arrival(n, True, Copy("s", 3 - n, message())) for n in (1, 2)]
    counted = sort_out([*arrivals, Arrival(3, False, Probe("me", 1))], is_marked).counted
    assert [tag for tag, _ in counted] == [2, 1] * is_marked


def test_a_classic_queue_has_stored_the_acks_only_once_a_later_write_is_confirmed():
    reader = Reader(is_quorum=False).get_ready()
    reader.queue.settle()
    reader.hear(events.HeldSettled("tag"))
    assert reader.queue.is_settling
    reader.write()
    assert not reader.queue.is_settling


def stored(headers, body):
    return held_format.decode([message(body, properties.encode(headers=headers))], "q.held")


def test_format_1_stays_readable():
    note = (
        '{"key":"k","series":"s-0","position":7,"since":1798790561.5,"exchange":"x",'
        '"routing_key":"r","redelivered":false,"properties":"AIABbQ=="}'
    )
    (arrival,) = stored({"sacctl-held-format": 1, "sacctl-held": note}, b"body")
    copy = arrival.content
    assert (copy.series, copy.position, copy.message.key) == ("s-0", 7, "k")
    assert (copy.message.identity, copy.message.body) == ("m", b"body")
    commit = b'{"type":"commit","author":"a","serial":2,"upto":{"s-0":7},"on_trial":[]}'
    assert stored({"sacctl-held-format": 1}, commit)[0].content == Commit("a", 2, {"s-0": 7})


def test_another_programs_message_is_left_alone_and_a_later_format_is_refused():
    assert stored({}, b"theirs") == []
    with pytest.raises(WrongKind):
        stored({"sacctl-held-format": 2}, b"{}")
