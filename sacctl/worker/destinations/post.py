"""`--post`: each message or batch is one request to an HTTP service."""

import asyncio
import time
from dataclasses import dataclass
from functools import partial
from math import inf

from sacctl.base.durations import format_duration
from sacctl.base.text import Say, warning
from sacctl.host.clock import clock
from sacctl.host.loop import start, within
from sacctl.worker.destinations import http_client
from sacctl.worker.destinations.destination import Destination, OnEvent, Work
from sacctl.worker.destinations.posting import Service, headers_for, meaning_of, receipts_of
from sacctl.worker.logic import events
from sacctl.worker.logic.options import Options

CHECK_ROUND = 2.0
"""The pause between checks. A connection idle for so long is closed, before a firewall drops it."""
TRY_OUT_PATIENCE = 2.0
LONGEST_SILENCE = 60.0


@dataclass(eq=False, slots=True)
class _Request:
    work: Work
    connecting: asyncio.Task[None] | None = None
    connection: http_client.HttpConnection | None = None
    """Set once the service may have seen any part of the request."""

    @property
    def name(self) -> tuple[str, int]:
        return self.work.attempt.origin.tag, self.work.attempt.job

    def abort(self) -> None:
        if self.connection:
            self.connection.abort()
        elif self.connecting:
            self.connecting.cancel()


class Post(Destination):
    def __init__(self, service: Service, options: Options, report: OnEvent, say: Say) -> None:
        self._service, self._options, self._report, self._say = service, options, report, say
        self.service, self._loop = service.name, asyncio.get_running_loop()
        self._tls = http_client.system_trust() if service.is_tls else None
        self._replaced = {name.lower() for name, _ in service.headers}
        self._requests: dict[tuple[str, int], _Request] = {}
        """The requests under way, by consumer tag and job."""
        self._unread: set[tuple[str, int]] = set()
        """The jobs whose last request probably never reached the service."""
        self._unanswered: set[tuple[str, int]] = set()
        """The jobs whose requests got no answer. Any answer from the service clears this."""
        self._batches: dict[tuple[str, int], tuple[str, bytes]] = {}
        """Each unfinished batch's receipts and body. A retry has to send the same bytes."""
        self._kept: list[http_client.HttpConnection] = []
        self._deadline, self._last_answer = 0.0, -inf
        self._checking: asyncio.Task[None] | None = None
        self._waiting_since = inf
        self._down: str | None = None
        """Why the last check failed."""
        self._silence: str | None = None
        self._has_reported_trouble = False

    async def warm_up(self, queues: tuple[str, ...]) -> bool:
        """Check the service before the worker joins, so the worker is never ready by mistake."""
        if self._checking:
            return False
        began = clock()
        await self._check()
        self._checking = start(self._keep_checking())
        return clock() - began > CHECK_ROUND

    async def try_out(self) -> str | None:
        """A frozen service still accepts connections. Any answer to OPTIONS shows that it runs."""
        try:
            connection = await http_client.connect(self._service, self._tls)
        except http_client.NotConnected as failure:
            return self._cannot_connect(str(failure))
        ended, service = asyncio.Event(), self._service
        try:
            request = service.target, service.headers, b"", lambda: True
            connection.post(*request, lambda _: ended.set(), b"OPTIONS")
            is_running = await within(TRY_OUT_PATIENCE, ended.wait())
        finally:
            connection.close()
        return None if is_running else f"{service.name} accepts connections, but does not answer"

    def take(self, work: Work) -> events.Event | None:
        request = _Request(work)
        name = request.name
        self._requests[name] = request
        connection = self._kept_connection()
        if connection and (work.attempt.number > 1 or name in self._unread):
            # Retry on a new connection: only there is a silent close surely the service's fault.
            connection.close()
            connection = None
        self._unread.discard(name)
        if connection:
            self._send(request, connection)
        else:
            request.connecting = start(self._connect_and_send(request))
        return None

    def interrupt(self, tag: str, job: int, reason: str) -> None:
        if request := self._requests.get((tag, job)):
            request.abort()
            outcome, reason = events.Outcome.FAILED, f"the request to {self._service.name} {reason}"
            if request.connection is None:
                outcome, reason = events.Outcome.TROUBLE, self._cannot_connect("timed out")
            self._loop.call_soon(self._end, request, outcome, reason)

    def stop(self, tag: str, at_once: bool) -> None:
        for name in [name for name in self._requests if name[0] == tag]:
            self._requests.pop(name).abort()
        for its_tag, job in {*self._unread, *self._unanswered, *self._batches}:
            if its_tag == tag:
                self.forget(tag, job)
        # Deferred, so that the sockets have closed by then.
        self._loop.call_soon(self._report, events.DestinationStopped(tag))

    def forget(self, tag: str, job: int) -> None:
        self._unread.discard((tag, job))
        self._unanswered.discard((tag, job))
        self._batches.pop((tag, job), None)

    @property
    def is_at_work(self) -> bool:
        return bool(self._requests)

    def set_deadline(self, deadline: float) -> None:
        self._deadline = deadline

    async def close(self) -> None:
        if self._checking:
            self._checking.cancel()
        for request in self._requests.values():
            request.abort()
        self._close_kept(inf)
        await asyncio.sleep(0)

    # A request

    def _kept_connection(self) -> http_client.HttpConnection | None:
        while self._kept:
            if (connection := self._kept.pop()).is_open:
                return connection
        return None

    async def _connect_and_send(self, request: _Request) -> None:
        try:
            connection = await http_client.connect(self._service, self._tls)
        except http_client.NotConnected as failure:
            if self._has_open_request:
                await asyncio.sleep(CHECK_ROUND / 2)  # The next attempt will come with no pause.
            self._end(request, events.Outcome.TROUBLE, self._cannot_connect(str(failure)))
        else:
            self._send(request, connection)

    def _send(self, request: _Request, connection: http_client.HttpConnection) -> None:
        attempt, service = request.work.attempt, self._service
        batch = self._batch_for(request) if self._options.batch else None
        headers = service.headers + [
            each
            for each in headers_for(attempt, batch, b"content-type" in self._replaced)
            if each[0].lower() not in self._replaced
        ]
        request.connection = connection
        if self._has_reported_trouble:
            self._loop.call_soon(self._report_trouble, None)
        body = batch or attempt.deliveries[0].body
        on_end = partial(self._on_end, request, connection)
        connection.post(service.target, headers, body, self._may_send, on_end)

    def _batch_for(self, request: _Request) -> bytes:
        receipts, kept = receipts_of(request.work.attempt), self._batches.get(request.name)
        if not kept or kept[0] != receipts:
            kept = self._batches[request.name] = receipts, request.work.as_json(is_batch=True)
        return kept[1]

    def _may_send(self) -> bool:
        """Whether the lease is still valid. A worker that was frozen may have been replaced."""
        if clock() < self._deadline:
            return True
        self._loop.call_soon(self._report, events.DeadlineMissed())
        return False

    def _on_end(
        self,
        request: _Request,
        connection: http_client.HttpConnection,
        end: http_client.Response | http_client.NoResponse,
    ) -> None:
        name = self._service.name
        if isinstance(end, http_client.NoResponse):
            outcome = events.Outcome.UNREAD if end.was_stale else events.Outcome.FAILED
            # Deferred, as the next attempt must not start before this one's socket has closed.
            self._loop.call_soon(self._end, request, outcome, f"{name} {end.cause}")
            return
        self._last_answer = clock()
        self._unanswered.clear()
        if connection.is_open:
            self._kept.append(connection)
        park_on = self._options.park_on_status
        outcome, pause = meaning_of(end.status, end.headers, park_on, time.time())
        reason = "" if outcome is events.Outcome.DONE else f"{name} answered HTTP {end.status}"
        self._end(request, outcome, reason, pause, is_answered=True)

    def _end(
        self,
        request: _Request,
        outcome: events.Outcome,
        reason: str,
        pause: float = 0.0,
        is_answered: bool = False,
    ) -> None:
        name = request.name
        if self._requests.get(name) is not request:
            return
        del self._requests[name]
        if request.connection and not is_answered:
            self._unanswered.add(name)
        if outcome is events.Outcome.DONE:
            self._batches.pop(name, None)
        elif outcome is events.Outcome.UNREAD:
            self._unread.add(name)
        elif outcome is events.Outcome.TROUBLE and self._has_open_request:
            outcome = events.Outcome.UNREAD
        self._has_reported_trouble |= outcome is events.Outcome.TROUBLE
        self._report(request.work.ended(outcome, reason, pause=pause))

    # Whether the service is up

    @property
    def _has_open_request(self) -> bool:
        """While a request is open we report no trouble, as that would make the worker give way."""
        return any(request.connection for request in self._requests.values())

    async def _keep_checking(self) -> None:
        while True:
            await asyncio.sleep(CHECK_ROUND / 2 if self._down else CHECK_ROUND)
            lately = clock() - CHECK_ROUND
            self._close_kept(lately)
            if self._last_answer < lately:
                await self._check()
            else:
                self._say_if_changed(None)
            self._review_silence()

    async def _check(self) -> None:
        began, trouble = clock(), None
        try:
            (await http_client.connect(self._service, self._tls)).close()
        except http_client.NotConnected as failure:
            trouble = self._cannot_connect(str(failure))
        if self._last_answer < began:
            self._say_if_changed(trouble)
            self._report_trouble(None if self._has_open_request else trouble)

    def _report_trouble(self, trouble: str | None) -> None:
        self._has_reported_trouble = trouble is not None
        self._report(events.DestinationChecked(trouble))

    def _say_if_changed(self, trouble: str | None) -> None:
        if bool(self._down) != bool(trouble):
            self._say(warning(trouble) if trouble else f"{self._service.name} is back")
        self._down = trouble

    def _review_silence(self) -> None:
        now, is_open = clock(), self._has_open_request
        self._waiting_since = min(self._waiting_since, now) if is_open or self._unanswered else inf
        cause = self._down if is_open else None
        if not cause and now - max(self._waiting_since, self._last_answer) >= LONGEST_SILENCE:
            silence = format_duration(LONGEST_SILENCE)
            cause = f"{self._service.name} has answered no request for {silence}"
        if cause != self._silence:
            self._silence = cause
            self._report(events.Unanswered(cause))

    def _close_kept(self, idle_since: float) -> None:
        for connection in self._kept:
            if connection.idle_since < idle_since:
                connection.close()
        self._kept = [each for each in self._kept if each.is_open]

    def _cannot_connect(self, cause: str) -> str:
        return f"cannot connect to {self._service.name}: {cause}"
