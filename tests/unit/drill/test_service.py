import asyncio
import json

import h11
import pytest

from sacctl.drill.handler import Script
from sacctl.drill.service import DrillService, Turns

REQUEST = (
    b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 0\r\nSacctl-Queue: q\r\n"
    b"Sacctl-Redelivered: 0\r\nSacctl-Header-sacctl-seq: 7\r\n\r\n"
)


async def until(reached):
    async with asyncio.timeout(60):
        while not reached():
            await asyncio.sleep(0.002)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_request_is_judged_until_its_worker_closes_it_or_is_frozen(tmp_path, is_frozen):
    trace, hold, turns = tmp_path / "trace", tmp_path / "hold", Turns(tmp_path / "events")
    trace.touch()
    hold.touch()
    turns.events.write_text('{"event": "active", "queue": "q", "turn": "t1"}\n')
    service = DrillService(
        Script(1, 0, 1, str(trace), str(hold), str(tmp_path / "fail")), False, turns
    )

    async def post():
        await service.open()
        reader, writer = await asyncio.open_connection("127.0.0.1", int(service.url[17:-1]))
        writer.write(REQUEST)
        await until(trace.read_text)
        if is_frozen:
            service.note_freeze()
            hold.unlink()
            assert b" 200 " in await reader.readline()
        writer.close()
        await until(lambda: not service.connections)
        hold.unlink(missing_ok=True)
        await asyncio.sleep(0.05)  # Work that had not stopped would end now.
        service.close()

    asyncio.run(post())
    ((queue, turn, _, seq, _, _, finished, done, *_),) = json.loads(
        trace.read_text().split("\n")[-2]
    )
    assert (queue, turn, seq, done) == ("q", "t1", 7, is_frozen)
    assert (finished == service.frozen_at) == is_frozen
    assert [ended > finished for _, _, ended in service.left_open] == [True] * is_frozen


def test_a_throttled_key_is_asked_to_wait(tmp_path):
    trace, turns = tmp_path / "trace", Turns(tmp_path / "events")
    for name in "trace", "a", "a.throttled":
        (tmp_path / name).touch()
    turns.events.write_text('{"event": "active", "queue": "q", "turn": "t1"}\n')
    files = (str(tmp_path / name) for name in ("trace", "hold", "fail", ""))
    service = DrillService(Script(1, 0, 1, *files), False, turns)

    async def post():
        await service.open()
        reader, writer = await asyncio.open_connection("127.0.0.1", int(service.url[17:-1]))
        writer.write(REQUEST[:-2] + b"Sacctl-Header-sacctl-key: a\r\n\r\n")
        answer = await reader.readuntil(b"\r\n\r\n")
        writer.close()
        service.close()
        return answer

    answer = asyncio.run(post())
    assert b" 429 " in answer and b"Retry-After: 1\r\n" in answer
    assert '"throttled"' in trace.read_text()


def test_the_retry_of_a_batch_counts_as_held_once_its_worker_says_so(tmp_path):
    turns, request = (
        Turns(tmp_path / "events"),
        h11.Request(method="POST", target="/", headers=[("Host", "x")]),
    )
    (tmp_path / "a").touch()
    files = (str(tmp_path / name) for name in ("trace", "hold", "fail", ""))
    service = DrillService(Script(1, 0, 1, *files), True, turns)
    body = json.dumps([{"turn": "t1", "key": "a", "seq": 7, "held": False}]).encode()

    async def retry_after_each(*events):
        await service.open()
        seen = []
        for event in events:
            with turns.events.open("a") as file:
                print(json.dumps({"event": event, "turn": "t1", "key": "a"}), file=file)
            seen.append(service.begin(request, body).records[0]["held"])
        service.close()
        return seen

    (tmp_path / "trace").touch()
    assert asyncio.run(retry_after_each("failed", "held", "resumed")) == [False, True, False]
