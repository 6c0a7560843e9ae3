"""The address, the headers and the meaning of an answer, for `--post`."""

import gzip
import json
import zlib
from base64 import b64decode
from urllib.parse import unquote

import h11
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sacctl.base.errors import BadUsage
from sacctl.rabbit import fields as bodies
from sacctl.rabbit.messages import KEY, RUN, SEQ, Delivery
from sacctl.worker.destinations.posting import headers_for, meaning_of, service_at
from sacctl.worker.logic.actions import Attempt, TurnId
from sacctl.worker.logic.events import Outcome

TRACE = "00-" + "1" * 32 + "-" + "2" * 16 + "-01"
ALWAYS = {"Idempotency-Key", "Content-Type"} | {
    f"Sacctl-{name}" for name in ("Attempt", "Queue", "Routing-Key", "Redelivered")
}


def message(headers=None, tag=1, key=None, routing_key="q", body=b"x", **properties):
    return Delivery(tag, False, "", routing_key, headers or {}, properties, b"", body, 0, key)


def sent(*messages, turn="t", number=1, is_batch=False):
    attempt = Attempt(TurnId("tag", "q", None, turn), 1, list(messages), number)
    headers = headers_for(attempt, b"[]" if is_batch else None)
    assert len(dict(headers)) == len(headers)
    return {name.decode(): value.decode() for name, value in headers}


@pytest.mark.parametrize(
    ("url", "name", "host", "target"),
    [
        ("http://Svc", "http://svc:80", b"svc", b"/"),
        ("https://u:p@svc/a%20b?c=d,e", "https://svc:443", b"svc", b"/a%20b?c=d,e"),
        ("http://[::1]:81/é", "http://[::1]:81", b"[::1]:81", b"/%C3%A9"),
        ("http://é.test?a", "http://xn--9ca.test:80", b"xn--9ca.test", b"/?a"),
    ],
)
def test_an_address_is_taken_apart(url, name, host, target):
    service = service_at(url)
    assert (service.name, dict(service.headers)[b"Host"], service.target) == (name, host, target)


def test_a_login_becomes_basic_auth_and_is_never_shown():
    service = service_at("http://me:s3cr3t%2F@svc/s3cr3t", ["X-Token: s3cr3t"])
    kind, login = dict(service.headers)[b"Authorization"].split()
    assert (kind, b64decode(login)) == (b"Basic", b"me:s3cr3t/") and "s3cr3t" not in repr(service)


@pytest.mark.parametrize(
    ("url", "header"),
    [
        *((url, "A: b") for url in ("svc/s3cr3t", "ftp://s3cr3t", "http:///s3cr3t", "")),
        *((f"http://me:{word}@svc", "A: b") for word in ("1/s3cr3t", "1?s3cr3t", "1#s3cr3t")),
        *((f"http://svc{end}", "A: b") for end in (":0", ":s3cr3t", "/s3cr3t\r\nA: b", "..a")),
        *(("http://svc", f"{name}: s3cr3t") for name in ("HOST", "Content-Length", "a b", "")),
        *(("http://svc", f"{name}: s3cr3t") for name in ("Idempotency-Key", "Sacctl-Key")),
        *(("http://svc", line) for line in ("A: s3cr3t\r\nHost: b", "A: ", "A: s3cr3t\n")),
        ("http://me:s3cr3t@svc", "authorization: s3cr3t"),
    ],
)
def test_a_bad_address_or_header_is_refused_and_not_quoted(url, header):
    with pytest.raises(BadUsage) as refusal:
        service_at(url, [header])
    assert "s3cr3t" not in repr([refusal.value.cause, refusal.value.advice])


@pytest.mark.parametrize(
    ("encoding", "coding"),
    [
        *((each, None) for each in ("UTF-8", "binary", "identity", "")),
        *((each, "gzip") for each in ("gzip", "GZIP", "gzip:UTF-8", "gzip, UTF-8")),
        *((each, "deflate, gzip") for each in ("deflate, gzip", "gzip:deflate:UTF-8")),
    ],
)
def test_only_real_codings_are_named(encoding, coding):
    assert sent(message(content_encoding=encoding)).get("Content-Encoding") == coding


def test_the_content_type_is_the_messages_if_it_is_one():
    for kind in "application/cloudevents+json", "text/plain; charset=utf-8":
        assert sent(message(content_type=kind))["Content-Type"] == kind
    for each in message(), message(content_type="json"), message(content_type="a/b;\r\nA: b"):
        assert sent(each)["Content-Type"] == "application/octet-stream"


LONG = json.dumps([{"n": n} for n in range(50_000)]).encode()


@pytest.mark.parametrize(
    ("body", "encoding", "coding"),
    [
        *((each, None, None) for each in (b'{"a": 1}\n', b" [1]", b"7", b'{"a": NaN}', LONG)),
        (b'\xef\xbb\xbf{"a": 1}', "UTF-8", None),
        *((gzip.compress(b"{}", mtime=0), each, "gzip") for each in ("gzip", "gzip:UTF-8", None)),
        (gzip.compress(LONG, mtime=0), "gzip", "gzip"),
        (gzip.compress(b"[1,", mtime=0) + gzip.compress(b"2]", mtime=0), "gzip", "gzip"),
        *((zlib.compress(b"{}", wbits=bits), "deflate", "deflate") for bits in (15, -15)),
    ],
    ids=lambda each: str(each)[:20],
)
def test_json_with_no_type_is_sent_as_json(body, encoding, coding):
    headers = sent(message(body=body, content_encoding=encoding))
    assert (headers["Content-Type"], headers.get("Content-Encoding")) == (
        "application/json",
        coding,
    )
    assert sent(message(body=body, content_type="a/b"))["Content-Type"] == "a/b"


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "body", [b"", b"{a}", b'{"a": 1', b"\xff", b"{}\n" * 50_000, b" " * 99_000], ids=len
)
def test_what_is_not_json_is_not_called_so(body, pack):
    headers = sent(message(body=pack(body)))
    assert headers["Content-Type"] == "application/octet-stream"
    assert "Content-Encoding" not in headers


def test_a_long_body_is_json_wherever_its_start_ends(monkeypatch):
    body = rb'[0, -1.5e+3, true, null, {"a": "\u00e9\ud83d\ude00, \n"}, "' + 'é,"]'.encode()
    for length in range(3, len(body) + 1):
        monkeypatch.setattr(bodies, "_START", length, raising=False)
        assert sent(message(body=body))["Content-Type"] == "application/json", body[:length]


def test_a_key_holds_over_retries_and_equal_messages_do_not_share_one():
    def key(*messages, **more):
        return sent(*messages, **more)["Idempotency-Key"]

    test = {RUN: "r", SEQ: 1, KEY: "a"}
    assert key(message(message_id="m-1"), turn="later") == "m-1"
    assert key(message(test)) == key(message(test, tag=9), turn="later")
    assert key(message()) == key(message(), number=2)
    one, two = message(), message(tag=2)
    keys = [
        *(key(one), key(two), key(one, turn="later")),
        *(key(message(message_id=each)) for each in ("a b", "a%20b", "a b ")),
        *(key(message(test | change)) for change in ({}, {RUN: "s"}, {SEQ: 2}, {KEY: "b"})),
        *(key(*batch, is_batch=True) for batch in ([one], [two], [one, two])),
    ]
    assert len(set(keys)) == len(keys)


def test_trace_context_passes_only_where_it_is_valid():
    context = {"traceparent": TRACE, "tracestate": "a=b, c=d", "baggage": "e=f"}
    assert sent(message(context)).items() >= context.items()
    broken = sent(message(context | {"traceparent": TRACE.replace("1", "0"), "baggage": "a\nb"}))
    assert broken.keys() == ALWAYS | {f"Sacctl-Header-{name}" for name in context}


def test_what_does_not_fit_is_counted():
    headers = sent(message({"big": "x" * 5000} | {f"h{n}": [n] for n in range(60)}, key="k" * 9000))
    assert headers["Sacctl-Headers-Omitted"] == "11" and headers["Sacctl-Header-h49"] == "[49]"
    assert headers["Sacctl-Key"].startswith("sha256:")


PIECES = "\r\n", "\n", " ", "\t", "\0", ":", "%", "%0A", "é", "Host", "a/b;", TRACE, "x" * 90
TEXT = st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=4).map("".join)
NAMES = TEXT | st.sampled_from(["traceparent", "tracestate", "baggage", "Content-Length"])


@settings(max_examples=150)
@given(st.dictionaries(NAMES, TEXT, max_size=3), TEXT, TEXT)
def test_no_message_can_forge_a_header_or_spoil_its_request(own, text, kind):
    properties = {"message_id": text, "content_type": kind, "content_encoding": kind}
    headers = sent(message(own, key=text, routing_key=text, **properties))
    request = h11.Request(method="POST", target="/", headers=[("Host", "h"), *headers.items()])
    lines = h11.Connection(h11.CLIENT).send(request).decode("ascii").splitlines()[2:-1]
    assert lines == [f"{name}: {value}" for name, value in headers.items()]
    assert unquote(headers["Sacctl-Key"]) == unquote(headers["Sacctl-Routing-Key"]) == text
    found = {}
    for name in headers.keys() - ALWAYS - {"Sacctl-Key"}:
        if name in ("traceparent", "tracestate", "baggage"):
            found[name] = headers[name]
        else:
            assert name.startswith("Sacctl-Header-")
            found[unquote(name.removeprefix("Sacctl-Header-"))] = unquote(headers[name])
    assert found == own


MINUTE_ONE = b"Thu, 01 Jan 1970 00:01:00 GMT"


@pytest.mark.parametrize(
    ("status", "headers", "meaning"),
    [
        (204, {b"retry-after": b"5"}, (Outcome.DONE, 0)),
        *((status, {}, (Outcome.FAILED, 0)) for status in (301, 400, 429, 500)),
        (422, {b"retry-after": b"5"}, (Outcome.REJECTED, 0)),
        (429, {b"retry-after": b"5"}, (Outcome.BUSY, 5)),
        (503, {b"retry-after": b"0"}, (Outcome.BUSY, 1)),
        (503, {b"retry-after": b"9" * 5000}, (Outcome.BUSY, 300)),
        (503, {b"retry-after": MINUTE_ONE}, (Outcome.BUSY, 50)),
        (
            503,
            {b"retry-after": MINUTE_ONE, b"date": b"Thu Jan  1 00:00:53 1970"},
            (Outcome.BUSY, 7),
        ),
        *((503, {b"retry-after": bad}, (Outcome.FAILED, 0)) for bad in (b"soon", b"-1", b"\xff")),
    ],
)
def test_what_an_answer_means(status, headers, meaning):
    assert meaning_of(status, list(headers.items()), [422], now=10) == meaning


def test_only_a_message_that_was_held_says_so():
    held = message()
    held.is_held = True
    assert sent(held)["Sacctl-Held"] == "1" and "Sacctl-Held" not in sent(message())
