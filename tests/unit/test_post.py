"""The destination of `--post`, against services of our own and with no broker."""

import asyncio
import json
import socket
import ssl

import pytest
import trustme

from sacctl.core.service import service_at
from sacctl.core.working.events import AttemptEnded, DeadlineMissed, DestinationChecked, Outcome
from sacctl.host.clock import clock
from sacctl.worker.destinations import post
from tests.service import Service, http_answer
from tests.unit.rig import TAG, Rig, run_scene, until

DONE = Outcome.DONE, ""
LARGE = bytes(range(256)) * 50_000
"""More than the kernel's buffers hold."""


def play(service, scene, path="", headers=(), **settings):
    return run_scene({"post": service_at(service.url + path, headers), **settings}, scene)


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


def test_a_batch_is_an_array_of_records():
    with Service() as service:
        assert play(service, Rig.outcome, batch=5) == DONE
    assert [record["body"] for record in json.loads(service.bodies[0])] == ["x"]
    assert service.requests[0].headers["Content-Type"] == "application/json"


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
        run_scene({"post": service_at(f"https://127.0.0.1:{mute.getsockname()[1]}")}, scene)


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
        run_scene({"post": service_at(f"http://127.0.0.1:{server.getsockname()[1]}")}, scene)
