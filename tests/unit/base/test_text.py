import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sacctl.base.durations import parse_duration
from sacctl.base.text import json_line, printable
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.protocol import Identity, parse_identity
from sacctl.rabbit.queues import Policy, Queue

HOSTILE = st.text(
    st.characters(codec="utf-8") | st.sampled_from("\x1b\x9b\u202e'\"$ \\.@:"), min_size=1
)


@given(HOSTILE)
def test_nothing_that_a_terminal_acts_on_gets_through(text):
    line = json_line(text).decode()
    assert json.loads(line) == text
    for character in printable(text) + line[:-1]:
        assert unicodedata.category(character) != "Cc"
        assert unicodedata.bidirectional(character) not in ("RLO", "LRO", "RLI", "LRI")


@given(HOSTILE)
def test_a_name_survives_its_tag(name):
    worker = Identity(name, "host.example", 42, "0123abcd")
    assert parse_identity(worker.tag(7)) == parse_identity(worker.label) == worker


@pytest.mark.parametrize(
    ("version", "argument", "policy", "limit"),
    [
        ((3, 10), None, None, None),
        ((3, 10), -1, None, 0),
        ((4, 0), None, None, 20),
        ((4, 0), -1, None, None),
        ((4, 0), -1, 5, 5),
        ((4, 3), 2**31 - 1, None, None),
        ((4, 3), 2**31 - 1, 5, 5),
    ],
)
def test_the_delivery_limit_in_force(version, argument, policy, limit):
    policy = Policy("p", 0, {"delivery-limit": policy})
    queue = Queue("q", "/", "quorum", {"x-delivery-limit": argument}, policy)
    assert Behaviour(queue, version).delivery_limit == limit


def test_durations():
    assert list(map(parse_duration, ["500ms", "30s", "5m", "1.5", "2h"])) == [
        0.5,
        30,
        300,
        1.5,
        7200,
    ]
    for text in "inf", "nan", "-1", "5 minutes", "", "9" * 400:
        with pytest.raises(ValueError):
            parse_duration(text)
