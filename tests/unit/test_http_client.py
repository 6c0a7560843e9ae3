import asyncio

import pytest

from sacctl.core.service import service_at
from sacctl.host.http_client import connect


@pytest.mark.parametrize("may_send", [True, False])
def test_the_lease_is_checked_once_the_request_is_built(may_send):
    async def heard():
        accepted = asyncio.Queue()
        server = await asyncio.start_server(lambda *ends: accepted.put_nowait(ends), "127.0.0.1", 0)
        service = service_at(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/")
        connection = await connect(service, None)
        reader, writer = await accepted.get()
        connection.post(service.target, service.headers, b"x", lambda: may_send, lambda _: None)
        connection.close()
        data = await reader.read()
        writer.close()
        server.close()
        return data

    assert asyncio.run(heard()).startswith(b"POST") == may_send
