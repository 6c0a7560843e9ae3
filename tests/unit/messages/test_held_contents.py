"""What `peek --held` keeps of `QUEUE.held`."""

import gc
import random

import pytest

from sacctl.base.text import shorten
from sacctl.messages.held_reader import Contents
from sacctl.rabbit.held_records import Arrival, Commit, Copy, sort_out
from sacctl.rabbit.messages import Delivery


def copy(tag, key, series, position):
    message = Delivery(tag, False, "", "q", {}, {}, b"", b"body %d" % tag, 0.0, key)
    return Arrival(tag, False, Copy(series, position, message))


def read(wanted, arrivals):
    contents = Contents(wanted)
    for each in arrivals:
        contents.add(each)
    return contents


@pytest.mark.parametrize("seed", range(100))
def test_it_finds_the_copy_that_a_worker_would_try_first(seed):
    chance, arrivals, upto, position = random.Random(seed), [], {}, 0
    for series in "xyz":
        written = chance.randrange(6)
        for number in range(position + 1, position + written + 1):
            arrivals.append(copy(len(arrivals), chance.choice("ab"), series, number))
        upto[series] = position = position + chance.randint(0, written)
    arrivals.append(Arrival(len(arrivals), False, Commit("x", 1, upto)))
    chance.shuffle(arrivals)
    ours = [
        (tag, each) for tag, each in sort_out(arrivals, True).counted if each.message.key == "a"
    ]
    first = read("a", arrivals).first()
    found = first and (first.tag, first.message.body, first.count)
    assert found == ((ours[0][0], ours[0][1].message.body, len(ours)) if ours else None)


def test_it_keeps_one_body_of_many():
    contents = read("a", (copy(10**6 + n, "ab"[n % 2], "x", n + 1) for n in range(1000)))
    bodies = [each.body for each in gc.get_objects() if type(each) is Delivery]
    assert [each for each in bodies if each.startswith(b"body 100")] == [b"body 1000000"]
    assert contents.first().count == 500


def test_a_key_may_be_given_as_it_was_shown_unless_that_fits_several():
    one, other = "k" * 300 + "1", "k" * 300 + "2"
    arrivals = [copy(1, "a\n", "x", 1), copy(2, one, "x", 2), copy(3, other, "x", 3)]
    assert read("a\\n", arrivals).first().tag == 1
    assert read(shorten(one), arrivals[:2]).first().tag == 2
    assert read(shorten(one), arrivals).first() is None
    assert read(other, arrivals).first().tag == 3
