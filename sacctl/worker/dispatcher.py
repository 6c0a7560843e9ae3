"""Joins the worker's state machine to the world: events go in, and its orders are carried out.

No order calls back before it has returned. One that is done at once returns its event.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from sacctl.broker.link import Channel, Link
from sacctl.core.clock import clock
from sacctl.core.durations import reconnect_pause
from sacctl.core.endpoints import Broker
from sacctl.core.errors import BadUsage, SacctlError, Silent
from sacctl.core.working import events, orders
from sacctl.core.working.events import Event
from sacctl.core.working.handling import Handling
from sacctl.core.working.lease import PROOFS_PER_TERM
from sacctl.core.working.turn import Turn
from sacctl.core.working.worker import Worker
from sacctl.host.journal import Journal
from sacctl.host.loop import start, unless
from sacctl.host.output import Output
from sacctl.ops.blocked.parked_queue import copy_to_parked
from sacctl.worker import preflight
from sacctl.worker.control_channel import ControlChannel
from sacctl.worker.options import Options
from sacctl.worker.runner import Runner
from sacctl.worker.subscription import Subscription

TICK = 0.1
JOINS_AT_ONCE = 32
RAPID = 0.002


class Dispatcher:
    _link: Link
    _pings: Channel

    def __init__(
        self, worker: Worker, broker: Broker, options: Options, output: Output, journal: Journal
    ) -> None:
        say = journal.say
        self.failure: SacctlError | None = None
        self.stopping = asyncio.Event()
        self.control = ControlChannel(broker, options, self.report, say)
        self._worker, self._broker, self._options = worker, broker, options
        self._output, self._journal = output, journal
        self._loop = asyncio.get_running_loop()
        self._runner = Runner(options, self.report, say) if options.command else None
        self._subscriptions: dict[Turn, Subscription] = {}
        self._admission = asyncio.Semaphore(JOINS_AT_ONCE)
        self._line_changed = asyncio.Event()
        self._wall_time = self._last_write = 0.0
        self._was_resumed = False
        output.open(self._on_output_failure)

    def report(self, event: Event) -> None:
        if self._was_resumed:
            self._was_resumed = False
            self.report(events.Resumed())
        news = [event]
        for each in news:
            # Read before the lease is, so that no record can claim a moment after that check.
            self._wall_time = time.time()
            for order in self._worker.handle(each, clock()):
                if outcome := _ACTIONS[type(order)](self, order):
                    news.append(outcome)

    def note_resumed(self) -> None:
        """From a signal handler, which may interrupt anything."""
        self._was_resumed = True

    async def serve(self, link: Link, connected: events.Connected) -> None:
        """Until the worker has stopped and left, or the connection is lost."""
        self._link, self._pings = link, await link.channel()
        link.request_timeout = None
        ticking = start(self._keep_ticking(min(TICK, connected.term / PROOFS_PER_TERM)))
        try:
            self.report(connected)
            await unless(link.ended, self.until(lambda: not self._worker.turns))
            self.report(events.Disconnected(*[link.failure.cause] if link.failure else []))
            await self.until(lambda: not self._worker.turns)
        finally:
            ticking.cancel()

    async def until(self, reached: Callable[[], bool]) -> None:
        """Looks again whenever a turn has joined or left."""
        while not reached():
            await self._line_changed.wait()

    async def ping(self) -> None:
        with suppress(SacctlError):  # The link has told everyone.
            asked = clock()
            await self._pings.set_prefetch(1)
            if all(turn.requested is None for turn in self._worker.turns.values()):
                self.report(events.Proved(None, asked, clock() - asked))

    async def close(self) -> None:
        if self._runner:
            await self._runner.close()
        await self.control.close()
        await self._output.close()

    async def _keep_ticking(self, interval: float) -> None:
        wire = self._link.wire
        while True:
            before = wire.partial_reads
            await asyncio.sleep(interval)
            self.report(events.Tick(receiving=wire.partial_reads > before))

    def _join(self, order: orders.Join) -> None:
        async def prepare() -> None:
            if order.failures:
                await asyncio.sleep(reconnect_pause(order.failures))
            if order.after_loss:
                await preflight.recheck(
                    self._broker, self._link, self._options, turn.behaviour.queue
                )

        async def serve() -> None:
            await subscription.serve(prepare(), self._admission)
            del self._subscriptions[turn]
            report(events.Left(turn))

        def report(event: Event) -> None:
            self.report(event)
            if type(event) in (events.Subscribed, events.Left):
                self._line_changed.set()
                self._line_changed = asyncio.Event()

        turn = order.turn
        subscription = Subscription(self._link, turn, self._options, report, self._journal.say)
        self._subscriptions[turn] = subscription
        start(serve())

    def _prove(self, order: orders.Prove) -> None:
        if order.turn:
            self._subscriptions[order.turn].ask_for_proof(order.urgent)
        else:
            start(self.ping())

    def _run(self, order: orders.Run) -> None:
        assert self._runner is not None
        order.handling.started = self._wall_time
        self._runner.start(order.handling)

    def _write(self, order: orders.Write) -> Event | None:
        handling, output, finished = order.handling, self._output, self._wall_time
        if not output.sinks:
            return events.Written(handling)
        outcome = "parked" if handling.must_park else "done"
        records = handling.records(handling.started or finished, finished, outcome)
        if runner := self._runner:
            records[0].attempt = handling.attempt
            records[0].reason = handling.last_error if handling.must_park else None
            if self._options.no_body:
                records[0].body = records[0].body_base64 = None
            # At this pace the thread would halve the rate, and no handler is left waiting.
            only_copy, on_loop = False, finished - self._last_write < RAPID and not runner.at_work
        else:
            only_copy = any(record.run is None for record in records)
            on_loop = not only_copy
        self._last_write = finished
        try:
            if on_loop and output.write_now(records):
                return events.Written(handling)
            if output.write(records, only_copy, partial(self._on_written, handling)):
                return events.Written(handling)
        except OSError as error:
            return events.WriteFailed(handling, _write_failure(error))
        return None

    def _on_written(self, handling: Handling, error: OSError | None) -> None:
        if error:
            self.report(events.WriteFailed(handling, _write_failure(error)))
        else:
            self.report(events.Written(handling))

    def _on_output_failure(self, error: OSError) -> None:
        self.failure = self.failure or _write_failure(error)
        self.report(events.StopRequested())

    def _park(self, order: orders.Park) -> None:
        handling, turn = order.handling, order.handling.turn
        notes = self._options.identity.name, handling.last_error or "", handling.attempt

        async def copy() -> None:
            try:
                await copy_to_parked(self._broker, turn.behaviour.queue, handling.delivery, *notes)
            except SacctlError as error:
                self.report(events.ParkingFailed(handling, error.cause))
            else:
                self.report(events.Parked(handling))

        start(unless(self._subscriptions[turn].leaving, copy()))

    def _ack(self, order: orders.Ack) -> None:
        self._subscriptions[order.turn].acks.add(order)

    def _wake(self, order: orders.Wake) -> None:
        self._loop.call_later(order.after, self.report, events.Woken(order.turn))

    def _stop_handler(self, order: orders.StopHandler) -> Event | None:
        if not self._runner:
            return events.HandlerStopped(order.turn)
        self._runner.stop(order.turn, order.at_once)
        return None

    def _leave(self, order: orders.Leave) -> None:
        self._subscriptions[order.turn].leaving.set()

    def _set_deadline(self, order: orders.SetDeadline) -> Event | None:
        return self._runner.set_deadline(order.at) if self._runner else None

    def _excuse(self, order: orders.Excuse) -> None:
        if self._runner:
            self._runner.excuse(order.seconds)

    def _send(self, order: orders.Send) -> None:
        self.control.send(order.notice, order.topics)

    def _tell(self, order: orders.Tell) -> None:
        self._journal.tell(order.event, order.text, **order.details)

    def _disconnect(self, order: orders.Disconnect) -> None:
        silence = Silent(f"no word from {self._link.node} for {order.term:g} s")
        self._loop.call_soon(self._link.abort, silence)

    def _shut_down(self, order: orders.ShutDown) -> None:
        self.failure = self.failure or order.failure
        self.stopping.set()


def _write_failure(error: OSError) -> SacctlError | None:
    if isinstance(error, BrokenPipeError):
        return None
    cause = f"cannot write to {error.filename or 'the log'}: {error.strerror}"
    return BadUsage(cause, "The message is still queued.")


_ACTIONS: dict[type, Callable[[Dispatcher, Any], Event | None]] = {
    orders.Join: Dispatcher._join,
    orders.Prove: Dispatcher._prove,
    orders.Run: Dispatcher._run,
    orders.Write: Dispatcher._write,
    orders.Park: Dispatcher._park,
    orders.Ack: Dispatcher._ack,
    orders.Wake: Dispatcher._wake,
    orders.StopHandler: Dispatcher._stop_handler,
    orders.Leave: Dispatcher._leave,
    orders.SetDeadline: Dispatcher._set_deadline,
    orders.Excuse: Dispatcher._excuse,
    orders.Send: Dispatcher._send,
    orders.Tell: Dispatcher._tell,
    orders.Disconnect: Dispatcher._disconnect,
    orders.ShutDown: Dispatcher._shut_down,
}
