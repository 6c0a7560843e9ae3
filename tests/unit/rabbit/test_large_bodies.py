"""No body makes a key or a record costly. Memory and calls stand in for time, which varies."""

import gzip
import json
import sys
import tracemalloc

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sacctl.base.text import json_line
from sacctl.rabbit.fields import field_of, key_of, look_up, why_no_key
from sacctl.rabbit.messages import Delivery

MB = 2**20
LISTS = b"[" + b"[]," * (MB // 2) + b"7]"
"""Its values would take twenty times the memory that it does."""
LARGE = b'{"x": %s, "order": {"x": %s, "items": [{"id": 7}]}}' % (LISTS, LISTS)


def message(body):
    return Delivery(1, False, "", "q", {}, {}, b"", body, 0)


@pytest.mark.parametrize(
    ("make", "name", "found"),
    [
        (lambda: LARGE, "order.items.0.id", "7"),
        (lambda: gzip.compress(LARGE, 1), "order.items.0.id", "7"),
        (lambda: b"\xef\xbb\xbf" + LARGE, "order.items.0.id", "7"),
        (lambda: LARGE.decode().encode("utf-16"), "order.items.0.id", "7"),
        (lambda: LARGE, "order.x.1", "[]"),
        (lambda: LISTS, "id", "has no 'id'"),
        (lambda: LARGE[:-1], "id", "is not JSON"),
        (lambda: LARGE[:-1] + b', "id": NaN}', "id", "or has over 1 MB and is not strict JSON"),
        (lambda: LARGE, "x", "has more than 1 MB in a field of the key"),
        (lambda: LARGE, "x.500000", "has more than 1 MB in a field of the key"),
        (lambda: b"\x1f\x8b" + bytes(4 * MB), "id", "is compressed, and has more than 4 MB"),
        (lambda: b'{"id": 7}'.ljust(32 * MB + 1), "id", "has more than 32 MB"),
    ],
)
def test_only_the_key_of_a_large_body_is_built(make, name, found):
    large = message(make())
    tracemalloc.start()
    try:
        outcome = key_of(large, name) or why_no_key(large, name)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20 * MB and found in outcome[:200]


PARTS = st.sampled_from(["a", "b", "0", "1", "01", "a.b", "", '"', "é"])
DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | PARTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(PARTS, inner, max_size=4),
)
NAMES = st.lists(PARTS, min_size=1, max_size=3).map(".".join)


@settings(max_examples=50)
@given(DOCUMENTS, st.lists(NAMES, min_size=1, max_size=2))
@example({"": 1, "größe": {"": 2, "é": 3}}, ["größe.é"])
def test_a_large_body_has_the_fields_that_a_small_one_has(document, names):
    body = json.dumps(document).encode()
    small, large = message(body), message(body.ljust(100_000))
    assert key_of(large, *names) == key_of(small, *names)
    assert [look_up(large, name) for name in names] == [field_of(document, name) for name in names]


def test_a_record_takes_no_call_for_each_character_that_it_escapes():
    text, calls = "é\x7f\x80\u202e" * 10_000, []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        line = json_line(text)
    finally:
        sys.setprofile(None)
    assert len(calls) < 1000
    assert line == b'"%s"\n' % (r"é\u007f\u0080\u202e" * 10_000).encode()
