"""The destination of `--post`, against services of our own and with no broker."""

import asyncio
import gzip
import json
import socket
import ssl
import tracemalloc
from contextlib import contextmanager
from dataclasses import replace

import pytest
import trustme

from sacctl.cli.main import build_app
from sacctl.host.clock import clock
from sacctl.rabbit.messages import Delivery
from sacctl.worker.destinations import post
from sacctl.worker.logic.events import (
    AttemptEnded,
    DeadlineMissed,
    DestinationChecked,
    Outcome,
    Unanswered,
)
from tests.service import Service, http_answer
from tests.unit.rig import TAG, Rig, run_scene, until

DONE = Outcome.DONE, ""
LARGE = bytes(range(256)) * 50_000
"""More than the kernel's buffers hold."""


def play(service, scene, path="", headers=(), **settings):
    return run_scene({"post": service.url + path, "post_header": headers, **settings}, scene)


@pytest.fixture
def certified(tmp_path, monkeypatch):
    """Makes a service's end of TLS, by a CA that the system trusts."""
    trusted = trustme.CA()
    trusted.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))

    def make(name="127.0.0.1", ca=trusted):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        ca.issue_cert(name).configure_cert(context)
        return context

    return make


@pytest.fixture(params=["http", "https"])
def service(request, certified):
    with Service(tls=certified() if request.param == "https" else None) as service:
        yield service


def test_bodies_go_as_they_are_on_one_connection(service):
    bodies = [b"", b"\xff\0", LARGE, b"last"]

    async def scene(rig):
        assert [await rig.outcome(body) for body in bodies] == [DONE] * 4

    play(service, scene, "/in?a=b", ["content-type: text/csv", "X-Token: t"])
    assert service.bodies == bodies and len({each.connection for each in service.requests}) == 1
    last = service.requests[-1]
    assert (last.line, last.headers["X-Token"]) == ("POST /in?a=b HTTP/1.1", "t")
    assert last.headers.get_all("Content-Type") == ["text/csv"]


def test_a_type_that_the_user_gives_ends_all_guessing():
    with Service() as service:
        play(service, lambda rig: rig.outcome(gzip.compress(b"{}")), headers=["content-type: a/b"])
    assert "Content-Encoding" not in service.requests[0].headers


def test_a_batch_is_an_array_of_records():
    with Service() as service:
        assert play(service, Rig.outcome, batch=5) == DONE
    assert [record["body"] for record in json.loads(service.bodies[0])] == ["x"]
    assert service.requests[0].headers["Content-Type"] == "application/json"


def message(tag, body=b"x"):
    return Delivery(tag, False, "", "q", {}, {}, b"", body, 0)


def once_held(original):
    return replace(original, tag=original.tag + 100, is_held=True, receipt=f"t/{original.tag}")


def keys_and_bodies(*attempts, **settings):
    """What a failing service gets. Each attempt is a job, its messages and its number."""

    async def scene(rig):
        for job, messages, number in attempts:
            rig.give_all(messages, job, number)
            await rig.next_event()

    with Service(lambda _: http_answer(500)) as service:
        play(service, scene, **settings)
    return [(each.headers["Idempotency-Key"], each.body) for each in service.requests]


@pytest.mark.parametrize(("size", "settings"), [(1, {}), (1, {"batch": 5}), (2, {"batch": 5})])
def test_a_retry_has_the_same_key_and_body_also_once_it_is_held(size, settings):
    live = [message(tag + 1) for tag in range(size)]
    held = [*map(once_held, live)]
    first, *later = keys_and_bodies((1, live, 1), (1, live, 2), (1, held, 3), **settings)
    assert later == [first] * 2


def test_a_batch_with_other_messages_or_other_bytes_has_another_key():
    one, two = message(1), message(2)
    attempts = (1, [one, two], 1), (1, [one], 1), (2, [two], 1), (3, [once_held(one)], 1)
    keys, bodies = zip(*keys_and_bodies(*attempts, batch=5), strict=True)
    assert len(set(keys)) == 4 and bodies[1] == bodies[2] != bodies[3]
    assert [len(json.loads(body)) for body in bodies] == [2, 1, 1, 1]


@pytest.mark.parametrize("end", ["done", "parked", "stopped"])
def test_the_body_of_a_batch_is_freed_with_its_job(end):
    def is_kept():
        made = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/text.py")])
        return any(each.size > size for each in made.traces)

    async def scene(rig):
        rig.give_all([message(1, b"x" * size)], 1)
        await rig.next_event()
        if end != "done":
            assert is_kept()
            rig.call("forget", TAG, 1) if end == "parked" else await rig.stop(at_once=False)
        await until(lambda: not is_kept())

    size = 100_000
    with Service(lambda _: http_answer(200 if end == "done" else 500)) as service:
        tracemalloc.start()
        try:
            play(service, scene, batch=5)
        finally:
            tracemalloc.stop()


def test_it_follows_no_redirect_and_uses_no_proxy(monkeypatch):
    with Service() as other, Service(lambda _: http_answer(307, f"Location: {other.url}")) as ours:
        monkeypatch.setenv("http_proxy", other.url)
        monkeypatch.setenv("no_proxy", "")
        assert play(ours, Rig.outcome) == (Outcome.FAILED, f"{ours.url} answered HTTP 307")
    assert not other.requests


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        (b"HTTP/1.1 100 Continue\r\n\r\n" + http_answer(200, "Connection: close"), Outcome.DONE),
        (b"HTTP/1.0 200 OK\r\n\r\ns3cr3t", Outcome.DONE),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\ns3cr3t", Outcome.FAILED),
        (b"HTTP/1.1 422 s3cr3t\r\nConnection: close\r\n\r\ns3cr3t", Outcome.REJECTED),
        (b"HTTP/1.1 200 s3cr3t", Outcome.FAILED),
        (b"s3cr3t\r\n\r\n", Outcome.FAILED),
        (b"", Outcome.FAILED),
    ],
)
def test_only_a_whole_answer_counts_and_none_is_quoted(service, reply, outcome):
    async def scene(rig):
        for _ in range(2):
            ended, reason = await rig.outcome()
            assert ended is outcome and "s3cr3t" not in reason

    service.reply = lambda request: request.connection.sendall(reply)
    play(service, scene, "/s3cr3t", park_on_status=(422,))


def test_an_answer_too_many_is_not_taken_for_the_next_message():
    async def scene(rig):
        assert await rig.outcome() == DONE
        assert (await rig.outcome())[0] is Outcome.FAILED

    replies = [http_answer(500), http_answer(200) * 2]
    with Service(lambda _: replies.pop()) as service:
        play(service, scene)


def test_a_kept_connection_that_closes_is_forgiven_once(service):
    async def keep_two(rig):
        rig.give(), rig.give()
        await rig.next_event(), await rig.next_event()

    async def scene(rig):
        await keep_two(rig)
        assert (await rig.outcome(b"bad", job=99))[0] is Outcome.UNREAD
        assert (await rig.outcome(b"bad", job=99))[0] is Outcome.FAILED
        await keep_two(rig)
        assert (await rig.outcome(b"bad", job=99, attempt=2))[0] is Outcome.FAILED

    service.reply = lambda request: None if request.body == b"bad" else http_answer(200)
    play(service, scene)


def test_a_service_that_is_not_trusted_gets_nothing(certified):
    for tls, cause in (certified(ca=trustme.CA()), "issuer"), (certified("a.test"), "mismatch"):
        with Service(tls=tls) as service:
            outcome, reason = play(service, Rig.outcome)
        assert outcome is Outcome.TROUBLE and cause in reason and not service.requests


def test_a_timeout_while_connecting_is_not_the_messages_fault():
    async def scene(rig):
        rig.call("interrupt", TAG, rig.give(), "timed out")
        assert (await rig.next_event()).outcome is Outcome.TROUBLE

    with socket.create_server(("127.0.0.1", 0)) as mute:
        run_scene({"post": f"https://127.0.0.1:{mute.getsockname()[1]}"}, scene)


def test_it_finds_out_by_itself_when_the_service_is_down_and_back(monkeypatch):
    async def scene(rig):
        refused = f"cannot connect to {service.url}: connection refused"
        assert await rig.outcome() == (Outcome.TROUBLE, refused)
        await rig.destination.warm_up(("q",))
        assert await rig.next_event() == DestinationChecked(refused)
        service.come_up()
        while await rig.next_event() != DestinationChecked(None):
            pass

    monkeypatch.setattr(post, "CHECK_ROUND", 0.02)
    with Service(is_up=False) as service:
        play(service, scene)
    assert not service.requests


@contextmanager
def slow_service(monkeypatch, **options):
    """It reads no body until it may, and the worker's checks and its minute are short."""
    monkeypatch.setattr(post, "CHECK_ROUND", 0.02)
    monkeypatch.setattr(post, "LONGEST_SILENCE", 0.1, raising=False)
    with Service(**options) as service:
        service.may_read.clear()
        yield service


async def next_of(rig, kind):
    while not isinstance(event := await rig.next_event(), kind):
        pass
    return event


@pytest.mark.parametrize("end", ["answer", "standby"])
def test_it_tells_of_a_request_that_stays_open_until_that_is_over(monkeypatch, end):
    async def scene(rig):
        await rig.destination.warm_up(("q",))
        rig.give()
        cause = (await next_of(rig, Unanswered)).cause
        assert cause == f"{service.url} has answered no request for 100 ms"
        service.may_read.set() if end == "answer" else rig.call("stop", TAG, True)
        assert await next_of(rig, Unanswered) == Unanswered(None)

    with slow_service(monkeypatch) as service:
        play(service, scene)


def test_it_tells_of_requests_that_end_with_no_answer_while_it_has_their_job(monkeypatch):
    async def scene(rig):
        await rig.destination.warm_up(("q",))
        service.may_read.set()
        job = rig.give()
        assert (await next_of(rig, Unanswered)).cause
        rig.call("forget", TAG, job)
        assert await next_of(rig, Unanswered) == Unanswered(None)

    with slow_service(monkeypatch, reply=lambda _: None) as service:
        play(service, scene)


def test_any_answer_for_any_key_starts_the_minute_again(monkeypatch):
    async def scene(rig):
        async def after(seconds):
            """The events of a few rounds of checks."""
            nonlocal now
            now += seconds
            return {type(await rig.next_event()) for _ in range(3)}

        await rig.destination.warm_up(("q",))
        rig.give(b"slow")
        await until(lambda: service.requests)
        assert await after(1) == await after(50) == {DestinationChecked}
        rig.give()
        await next_of(rig, AttemptEnded)
        assert await after(50) == {DestinationChecked}
        assert Unanswered in await after(11) or await next_of(rig, Unanswered)

    now = 0.0
    monkeypatch.setattr(post, "CHECK_ROUND", 0.02)
    monkeypatch.setattr(post, "clock", lambda: now)
    with Service(lambda request: b"" if request.body == b"slow" else http_answer(500)) as service:
        play(service, scene)


def test_a_service_with_a_request_open_is_no_reason_to_give_way(monkeypatch):
    """Only trouble moves a role or a partition."""

    async def scene(rig):
        refused = f"cannot connect to {service.url}: connection refused"
        await rig.destination.warm_up(("q",))
        rig.give()
        await until(lambda: service.requests)
        service.stop_listening()
        rig.give()
        events = []
        while not (Unanswered(refused) in events and AttemptEnded in map(type, events)):
            events.append(event := await rig.next_event())
            assert event != DestinationChecked(refused)
            assert not isinstance(event, AttemptEnded) or event.outcome is Outcome.UNREAD
        service.requests[0].connection.sendall(http_answer(200))
        while await rig.next_event() != DestinationChecked(refused):
            pass

    monkeypatch.setattr(post, "CHECK_ROUND", 0.02)
    with Service(lambda _: b"") as service:
        play(service, scene)


def test_trouble_ends_as_soon_as_a_request_is_open():
    async def scene(rig):
        assert (await rig.outcome())[0] is Outcome.TROUBLE
        service.come_up()
        rig.give()
        assert await rig.next_event() == DestinationChecked(None)

    with Service(lambda _: b"", is_up=False) as service:
        play(service, scene)


@pytest.mark.parametrize("end", ["stop", "interrupt"])
def test_an_end_resets_the_connection(end):
    def wait_for_reset(request):
        try:
            request.connection.recv(1)
        except ConnectionResetError:
            resets.append(request)

    async def scene(rig):
        job = rig.give()
        await until(lambda: service.requests)
        if end == "stop":
            await rig.stop(at_once=True)
        else:
            rig.call("interrupt", TAG, job, "took too long")
            reason = f"the request to {service.url} took too long"
            assert await rig.next_event() == AttemptEnded(TAG, job, Outcome.FAILED, reason)
        await until(lambda: service.ended)
        assert resets

    resets = []
    with Service(wait_for_reset) as service:
        play(service, scene)


@pytest.mark.parametrize("moment", ["connecting", "kept", "sending"])
def test_no_request_is_completed_after_the_deadline(service, moment):
    async def scene(rig):
        if moment != "connecting":
            await rig.outcome(b"in time")
        if moment == "kept":
            rig.call("set_deadline", clock())
        service.may_read.clear()
        rig.give(LARGE if moment == "sending" else b"late")
        if moment == "sending":
            await asyncio.sleep(0.02)
        rig.call("set_deadline", clock())
        service.may_read.set()
        assert isinstance(await rig.next_event(), DeadlineMissed)
        await asyncio.sleep(0.1)  # Time for what must not happen.
        await rig.stop(at_once=True)
        await until(lambda: service.ended)

    play(service, scene)
    assert service.bodies == [b"in time"] * (moment != "connecting")


@pytest.mark.parametrize(("status", "outcome"), [(202, Outcome.DONE), (413, Outcome.FAILED)])
def test_an_early_answer_is_a_success_only_once_the_body_is_sent(status, outcome):
    async def scene(rig):
        loop, received = asyncio.get_running_loop(), bytearray()
        rig.give(LARGE)
        with (await loop.sock_accept(server))[0] as connection:
            received += await loop.sock_recv(connection, 10)
            await loop.sock_sendall(connection, http_answer(status, "Connection: close"))
            while status == 202 and (more := await loop.sock_recv(connection, 2**20)):
                received += more
            assert (await rig.next_event()).outcome is outcome
        assert received.endswith(LARGE) == (status == 202)

    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        run_scene({"post": f"http://127.0.0.1:{server.getsockname()[1]}"}, scene)


def test_by_default_a_request_has_as_long_as_a_command(monkeypatch):
    async def note(broker, options, *_):
        timeouts.append(options.timeout)
        return 0

    timeouts = []
    monkeypatch.setattr("sacctl.worker.main.consume", note)
    for more in [], ["--timeout", "5s"]:
        arguments = ["consume", "q", "--post", "http://127.0.0.1:1", *more]
        build_app(("consume",))(arguments, standalone_mode=False)
    assert timeouts == [None, 5]
