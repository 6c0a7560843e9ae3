import asyncio
import select
import socket
from contextlib import suppress

import pytest

from sacctl.worker.destinations.http_client import ONE_WRITE, connect
from sacctl.worker.destinations.posting import service_at

LAST_BYTE = b"!"


def post(size, may_send):
    """What the service gets. `may_send` is given the service's socket."""

    async def heard(listener):
        service = service_at(f"http://127.0.0.1:{listener.getsockname()[1]}/")
        connection = await connect(service, None)
        with listener.accept()[0] as theirs:
            body = LAST_BYTE.rjust(size)
            connection.post(service.target, service.headers, body, lambda: may_send(theirs), print)
            await asyncio.sleep(0)  # A large request is completed in the loop's next round.
            connection.close()
            await asyncio.sleep(0)
            data = b""
            with suppress(ConnectionResetError):
                while more := theirs.recv(1 << 16):
                    data += more
            return data

    with socket.create_server(("127.0.0.1", 0)) as listener:
        return asyncio.run(heard(listener))


@pytest.mark.parametrize("size", [1, 2 * ONE_WRITE])
@pytest.mark.parametrize("may_send", [True, False])
def test_the_lease_is_checked_once_the_request_is_built(size, may_send):
    got = post(size, lambda _: may_send)
    assert got.startswith(b"POST") == got.endswith(LAST_BYTE) == may_send


@pytest.mark.parametrize(
    ("size", "checks_passed"), [(1, 1), (2 * ONE_WRITE, 1), (2 * ONE_WRITE, 2)]
)
def test_a_freeze_between_a_check_and_its_write_lets_no_request_out(size, checks_passed):
    answers = iter([True] * checks_passed)
    assert not post(size, lambda _: next(answers, False)).endswith(LAST_BYTE)


def test_a_freeze_after_the_last_check_does_not_keep_the_request_for_the_thaw():
    has_arrived = []

    def stand_still_at_the_second_check(theirs):
        has_arrived.append(bool(select.select([theirs], [], [], 30 * len(has_arrived))[0]))
        return True

    assert post(1, stand_still_at_the_second_check).endswith(LAST_BYTE)
    assert has_arrived == [False, True]


def test_the_kernel_probes_a_service_that_takes_long_to_answer():
    async def options(port):
        connection = await connect(service_at(f"http://127.0.0.1:{port}"), None)
        get = connection._tcp.get_extra_info("socket").getsockopt
        assert get(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert get(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 10
        connection.close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(options(listener.getsockname()[1]))
