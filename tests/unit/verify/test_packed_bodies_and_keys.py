"""What `peek` shows of a compressed body, and the keys that `verify` finds."""

import gzip
import json
import zlib

import pytest

from sacctl.base.text import json_line
from sacctl.cli.message_view import message_lines
from sacctl.cli.verify import verify
from sacctl.rabbit.fields import field_of, key_of
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.records import Recorder
from sacctl.verify.worker_logs import read_history

PACKINGS = {
    "plain": (bytes, None),
    "gzip": (gzip.compress, None),
    "deflate": (zlib.compress, "deflate"),
    "raw deflate": (lambda body: zlib.compress(body, wbits=-15), "deflate"),
    "utf-16": (lambda body: body.decode().encode("utf-16"), None),
}
KEYS = ["tenant", "items.0.id"]


def delivery(body, packing="plain"):
    pack, encoding = PACKINGS[packing]
    properties = {"content_encoding": encoding} if encoding else {}
    return Delivery(1, False, "", "q", {}, properties, b"", pack(body), 0.0)


@pytest.mark.parametrize("packing", ["gzip", "deflate", "raw deflate"])
def test_peek_shows_a_body_unpacked_and_says_so(packing):
    *_, note, _, first, second, third = message_lines(delivery(b'{"a":1}', packing))
    assert note == "  The body is compressed, and is shown unpacked: 7 bytes."
    assert [first, second, third] == ["{", '  "a": 1', "}"]


def test_peek_shows_as_it_is_what_it_does_not_unpack():
    *_, note, _, shown = message_lines(delivery(b"\x1f\x8b\x08"))
    assert "cannot be unpacked" in note and shown.startswith("00000000  1f 8b 08")
    assert list(message_lines(delivery(b"text")))[-3:] == ["  routing key: q", "", "text"]


def documents(handled):
    """`handled` reads like "a71 b71": the tenant, the id and the version."""
    return [
        {"tenant": tenant, "items": [{"id": int(item)}], "n": int(version), "ts": step}
        for step, (tenant, item, version) in enumerate(handled.split())
    ]


def workers_log(log, handled, packing):
    messages = [delivery(json.dumps(each).encode(), packing) for each in documents(handled)]
    record = Recorder("q", None, "a", "turn").record
    records = (record(each, step, step + 0.5, "done") for step, each in enumerate(messages))
    log.write_bytes(b"".join(map(json_line, records)))
    return messages


@pytest.mark.parametrize("keys", [KEYS, KEYS[1:]])
@pytest.mark.parametrize("packing", PACKINGS)
def test_verify_finds_the_keys_that_the_worker_found(tmp_path, packing, keys):
    messages = workers_log(tmp_path / "log", "a71 a81 b71", packing)
    found = {key for _, _, key in read_history([str(tmp_path / "log")], "n", keys).sequences}
    assert found == {key_of(each, *keys) for each in messages} - {None} != set()


@pytest.mark.parametrize("time", [None, "ts"])
@pytest.mark.parametrize(
    ("handled", "keys", "code"),
    [
        ("a71 a72 a81 b71 a82 b72", KEYS, 0),
        ("a71 a82 b72 a73", KEYS, 1),
        ("a71 a72", [*KEYS, "absent"], 5),
    ],
)
def test_every_key_counts(tmp_path, time, handled, keys, code):
    log = tmp_path / "log"
    if time:
        log.write_bytes(b"".join(map(json_line, documents(handled))))
    else:
        workers_log(log, handled, "gzip")
    fields = {"seq": "n", "key": keys, "time": time, "consumer": None, "where": ()}
    assert verify([str(log)], strict=True, as_json=True, **fields) == code


@pytest.mark.parametrize("index", ["1", "0" * 20 + "5", "9" * 5000])
def test_an_index_past_the_end_of_an_array_is_a_missing_field(index):
    assert field_of([1], index) is None
