"""For `--post`: one worker's HTTP service, which does what the drill's stream handler does.

It stops work on a request when its connection closes. It shares an event loop with the relays, so
even an overloaded drill sees a close before its consequences. `Turns` reads the worker's events.
"""

import asyncio
import json
import os
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import cast

import h11

from sacctl.drill.handler import Batch, Handling, Script
from sacctl.rabbit.messages import KEY, SEQ

LOSS_WARNING = "--accept-loss"
"""Identifies the warning about missing held messages, which has no event of its own."""
EVENT_POLL, EVENT_PATIENCE = 0.002, 5.0
"""A turn's first request can arrive before its worker has written that the turn began."""


class Turns:
    """Follows a worker's `--events` file, for its turns and held keys."""

    def __init__(self, events: Path) -> None:
        self.events, self._read = events, 0
        self._latest: dict[str, str] = {}
        self._over: set[str] = set()
        self._held: set[tuple[str, str]] = set()
        self._counts = Counter[str]()
        events.touch()

    def start_over(self) -> None:
        """Empty the events file, for a new worker process."""
        self._catch_up()
        self.events.write_bytes(b"")
        self._read, self._latest = 0, {}

    def latest_on(self, queue: str) -> tuple[str | None, bool]:
        """Return the worker's latest turn on the queue, and whether that is still going on."""
        self._catch_up()
        turn = self._latest.get(queue)
        return turn, turn is not None and turn not in self._over

    def holds(self, turn: str, key: str) -> bool:
        """Whether the worker says that it has moved the key to `QUEUE.held` in this turn."""
        self._catch_up()
        return (turn, key) in self._held

    def times_told(self, event: str) -> int:
        """Count this event across all of the worker's restarts."""
        self._catch_up()
        return self._counts[event]

    def _catch_up(self) -> None:
        with self.events.open("rb") as events:
            events.seek(self._read)
            *lines, _ = events.read().split(b"\n")
        for line in lines:
            self._read += len(line) + 1
            with suppress(ValueError, KeyError):
                told = json.loads(line)
                self._counts[LOSS_WARNING if LOSS_WARNING.encode() in line else told["event"]] += 1
                if told["event"] == "active":
                    self._latest[told["queue"]] = told["turn"]
                elif told["event"] in ("left", "lost"):
                    self._over.add(told["turn"])
                elif told["event"] == "held":
                    self._held.add((told["turn"], told["key"]))
                elif told["event"] == "resumed":
                    self._held.discard((told["turn"], told["key"]))


class DrillService:
    def __init__(self, script: Script, is_batch: bool, turns: Turns) -> None:
        self.left_open: list[tuple[str, float, float]] = []
        """The queue, start and true end of each request that its frozen worker could not close."""
        self.frozen_at: float | None = None
        self.connections: set[_Connection] = set()
        self._script, self._is_batch, self._turns = script, is_batch, turns

    async def open(self) -> None:
        self._trace = os.open(self._script.trace_file, os.O_WRONLY | os.O_APPEND)
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(lambda: _Connection(self), "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}/"

    def close(self) -> None:
        self._server.close()
        for connection in list(self.connections):
            connection.close()
        os.close(self._trace)

    def note_freeze(self) -> None:
        self.frozen_at = time.time()
        for connection in self.connections:
            connection.judged_until = min(connection.judged_until, self.frozen_at)

    def begin(self, request: h11.Request, body: bytes) -> Handling:
        records = json.loads(body) if self._is_batch else self._records_of(request)
        handling = Handling(self._script, self._trace, records, may_do_part=False)
        if self._is_batch and handling.trouble:  # A retry has the same bytes, even after a move.
            bad = handling.records[0]
            bad["held"] = bad.get("held") or self._turns.holds(bad["turn"], bad["key"])
        return handling

    def name_turn(self, handling: Handling, last_chance: bool) -> bool:
        """Look up the request's turn in the events. With `last_chance`, an ended turn will do."""
        record = handling.records[0]
        if record["turn"] is None:
            turn, goes_on = self._turns.latest_on(record["queue"])
            record["turn"] = turn if goes_on or last_chance else None
        return record["turn"] is not None

    def _records_of(self, request: h11.Request) -> Batch:
        said = {name.decode().removeprefix("sacctl-"): v.decode() for name, v in request.headers}
        record = {
            "queue": said["queue"],
            "turn": None,
            "key": said.get(f"header-{KEY}"),
            "seq": int(said[f"header-{SEQ}"]),
            "redelivered": said["redelivered"] == "1",
            "held": said.get("held") == "1",
            "headers": {"x-delivery-count": int(said.get("header-x-delivery-count", 0))},
        }
        return [record]


class _Connection(asyncio.Protocol):
    _request: h11.Request
    _handling: Handling | None = None
    _timer: asyncio.TimerHandle | None = None

    def __init__(self, service: DrillService) -> None:
        self.judged_until = float("inf")
        """What a request does after its worker is frozen is outside the guarantee."""
        self._service, self._http, self._body = service, h11.Connection(h11.SERVER), b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._service.connections.add(self)

    def data_received(self, data: bytes) -> None:
        self._http.receive_data(data)
        # Anyone on this machine can reach the port.
        with suppress(h11.ProtocolError, LookupError, TypeError, ValueError):
            while isinstance(event := self._http.next_event(), h11.Event):
                if isinstance(event, h11.Request):
                    self._request, self._body = event, b""
                elif isinstance(event, h11.Data):
                    self._body += event.data
                else:
                    self._handling = self._service.begin(self._request, self._body)
                    self.judged_until = self._service.frozen_at or float("inf")
                    self._work(self._handling)
            return
        self.close()

    def eof_received(self) -> None:
        self.close()

    def connection_lost(self, _: Exception | None) -> None:
        self.close()

    def close(self) -> None:
        handling = self._handling
        is_unnoted = handling and handling.records[0]["turn"] is None
        if handling and is_unnoted and self._service.name_turn(handling, last_chance=True):
            handling.note(handling.started, False)
        self._end_work()
        self._service.connections.discard(self)
        self._transport.abort()

    def _work(self, handling: Handling) -> None:
        now, pause = time.time(), handling.next_pause()
        if self._service.name_turn(handling, now > handling.started + EVENT_PATIENCE):
            handling.note(max(handling.started, min(now, self.judged_until)), pause is None)
        else:
            pause = EVENT_POLL
        if pause is not None:
            self._timer = asyncio.get_running_loop().call_later(pause, self._work, handling)
            return
        self._end_work()
        status, headers = 500 if handling.fails else 200, [("Content-Length", "0")]
        if handling.trouble == "throttled":
            status, headers = 429, [*headers, ("Retry-After", "1")]
        head = h11.Response(status_code=status, headers=headers)
        self._transport.write(self._http.send(head) + self._http.send(h11.EndOfMessage()))
        if self._http.our_state is h11.DONE:
            self._http.start_next_cycle()

    def _end_work(self) -> None:
        handling, self._handling = self._handling, None
        if self._timer:
            self._timer.cancel()
        if handling and (now := time.time()) > self.judged_until:
            self._service.left_open.append((handling.records[0]["queue"], handling.started, now))
