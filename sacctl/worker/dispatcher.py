"""Feeds events to the worker's state machine, and carries out the actions that it returns.

Each action goes to the method whose `action` parameter is annotated with its type.
No action calls `report` before it has returned. One that finishes at once returns its event.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from sacctl.base.errors import SacctlError, Silent
from sacctl.base.text import Say, warning
from sacctl.broker.copier import Copier
from sacctl.broker.gateway import Gateway, SideConnection
from sacctl.broker.link import Channel, Link
from sacctl.broker.markers import remove_mark, set_mark
from sacctl.host.clock import clock
from sacctl.host.journal import Journal
from sacctl.host.loop import start, unless
from sacctl.host.output import Output
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.protocol import NoteParked
from sacctl.rabbit.queues import Queue, parked_name
from sacctl.rabbit.records import Recorder
from sacctl.worker import prefetch, preflight
from sacctl.worker.consumer import QueueConsumer
from sacctl.worker.control_channel import ControlChannel
from sacctl.worker.destinations.command import CommandHandler
from sacctl.worker.destinations.destination import Destination, OnEvent, Work
from sacctl.worker.destinations.handlers import Handlers
from sacctl.worker.destinations.log import Log, RecordWriter, write_failure
from sacctl.worker.destinations.posting import service_at
from sacctl.worker.destinations.stream import StreamHandler
from sacctl.worker.held_consumer import HeldQueues, Shared
from sacctl.worker.key_reader import KeyReader
from sacctl.worker.logic import actions, events
from sacctl.worker.logic.events import Event
from sacctl.worker.logic.lease import PROOFS_PER_TERM
from sacctl.worker.logic.options import Options
from sacctl.worker.logic.worker import Worker
from sacctl.worker.pause_reader import PauseReader

TICK = 0.1
JOINS_AT_ONCE = 32
RAPID_RECORD_GAP = 0.002


class Dispatcher:
    _link: Link
    _pings: Channel

    def __init__(self, worker: Worker, broker: Broker, output: Output, journal: Journal) -> None:
        options = worker.options
        say, name = journal.say, options.identity.name
        self.failure: SacctlError | None = None
        self.stopping = asyncio.Event()
        self.control = ControlChannel(broker, options, self.report, say)
        self._worker, self._options = worker, options
        self._output, self._journal = output, journal
        self._loop = asyncio.get_running_loop()
        self._writer = RecordWriter(output, self.report)
        self.destination = open_destination(options, self._writer, self.report, say)
        self._parking = Copier(
            broker,
            f"sacctl parking for {name}",
            lambda why: say(warning(f"cannot park yet: {why}")),
        )
        self._held_queues = HeldQueues(broker, options, self.report, say)
        self._pauses = PauseReader(options)
        spare = SideConnection(broker, f"sacctl checking for {name}", options.heartbeat)
        self._shared = Shared(options, KeyReader(options.key), spare, self.report)
        self._consumers: dict[str, QueueConsumer] = {}
        self._chores: dict[str, dict[object, asyncio.Task[None]]] = {}
        """Each subscription's background tasks, which are cancelled when it leaves."""
        self._unrecorded: dict[str, dict[int, Work]] = {}
        """Each job's last attempt, by subscription. It is kept only if attempts are logged."""
        self._admission, self._marking = asyncio.Semaphore(JOINS_AT_ONCE), asyncio.Lock()
        self._line_changed = asyncio.Event()
        self._wall_time = self._last_record = 0.0
        self._was_resumed = False
        output.open(self._on_output_failure)

    def report(self, event: Event) -> None:
        if self._was_resumed:
            self._was_resumed = False
            self.report(events.Resumed())
        news = [event]
        for each in news:
            # Read before the lease is checked, so that no record is dated after that check.
            self._wall_time = time.time()
            for action in self._worker.handle(each, clock()):
                if outcome := _ACTIONS[type(action)](self, action):
                    news.append(outcome)

    def note_resumed(self) -> None:
        """Only set a flag, as the caller is a signal handler, which may interrupt anything."""
        self._was_resumed = True

    async def serve(self, link: Link, pings: Channel, connected: events.Connected) -> None:
        """Run on this connection until the worker has stopped and left, or the link is lost."""
        self._link, self._pings = link, pings
        link.request_timeout = None
        ticking = start(self._keep_ticking(min(TICK, connected.term / PROOFS_PER_TERM)))
        try:
            self.report(connected)
            await unless(link.ended, self.until(lambda: not self._worker.subscriptions))
            self.report(events.Disconnected(*[link.failure.cause] if link.failure else []))
            await self.until(lambda: not self._worker.subscriptions)
        finally:
            ticking.cancel()
            # Whatever ended this connection may have hit those for parking and holding too.
            others = self._parking, self._held_queues, self._shared.spare
            await asyncio.gather(*(each.close() for each in others))

    async def until(self, reached: Callable[[], bool]) -> None:
        """Wait until `reached()` is true, checking whenever a subscription joins or leaves."""
        while not reached():
            await self._line_changed.wait()

    async def ping(self) -> None:
        with suppress(SacctlError):  # The link reports its own failure.
            asked = clock()
            await self._pings.set_prefetch(1)
            self.report(events.Pinged(asked, clock() - asked))

    @property
    def logs_parked(self) -> bool:
        """Whether to log what `park` takes. With no handler, a pipe's reader would process it."""
        output = self._output
        return self._options.logs_attempts or (output.keeps_messages and not output.has_pipe)

    async def note_parked(self, note: NoteParked) -> bool:
        """Record a message that `sacctl park` has taken. Return False if the log has failed."""
        theirs, options, now = note.record, self._options, time.time()
        turn, own = self._worker.own_copy(note) or (None, None)
        text = f"{theirs.consumer} has parked {note.label} in '{parked_name(theirs.queue)}'"
        about = {"queue": theirs.queue, "turn": turn, "message": note.label, "cause": theirs.reason}
        self._journal.tell("parked", text, by=theirs.consumer, **about)
        if not self.logs_parked:
            return True
        # Date it by our own clock, so that it follows our last record. `park` keeps the queue
        # until we answer, so it also precedes the next consumer's first.
        record = replace(theirs, consumer=self._options.identity.name, turn=turn)
        record.started = record.finished = now
        record.group = options.queue if options.queue != theirs.queue else theirs.group
        if own and options.has_handler and not self._options.no_body:
            whole = Recorder(theirs.queue, None, "", None).record(own, now, now, None)
            record.body, record.body_base64 = whole.body, whole.body_base64
        try:
            await self._writer.note(record)
        except OSError as error:
            self._on_output_failure(error)
            return False
        return True

    async def close(self) -> None:
        if self.stopping.is_set() and not self.failure:
            self.control.say_goodbye()
        await self.destination.close()
        await self.control.close()
        await self._output.close()

    async def _keep_ticking(self, interval: float) -> None:
        wire = self._link.wire
        while True:
            before = wire.partial_reads
            await asyncio.sleep(interval)
            self.report(events.Tick(receiving=wire.partial_reads > before))

    def _start_chore(self, tag: str, name: object, chore: Coroutine[Any, Any, None]) -> None:
        """Start a background task for a subscription, cancelling an earlier one of that name."""
        chores = self._chores.setdefault(tag, {})
        if name in chores:
            chores[name].cancel()
        chores[name] = task = start(chore)
        task.add_done_callback(lambda _: chores.get(name) is task and chores.pop(name))

    # The queue

    def _inspect(self, action: actions.Inspect) -> None:
        async def inspect() -> None:
            await asyncio.sleep(action.after)
            found: events.Inspection | SacctlError
            try:
                found = await preflight.inspect_again(
                    Gateway.over(self._link), self._options, action.behaviour
                )
            except SacctlError as failure:
                found = failure
            if not self._link.failure:
                self.report(events.Inspected(action.tag, found))

        self._start_chore(action.tag, actions.Inspect, inspect())

    def _subscribe(self, action: actions.Subscribe) -> None:
        async def subscribe() -> None:
            await consumer.subscribe(self._admission)
            self._note_line_changed()

        consumer = self._consumers[action.tag] = QueueConsumer(self._link, action, self._shared)
        start(subscribe())

    def _prove(self, action: actions.Prove) -> None:
        self._consumers[action.tag].ask_for_proof(action.urgent)

    def _ping(self, action: actions.Ping) -> None:
        start(self.ping())

    def _ack(self, action: actions.Ack) -> None:
        self._consumers[action.tag].acks.add(action)

    def _pause_timeout(self, action: actions.PauseTimeout) -> None:
        self._consumers[action.tag].acks.pause_timeout(action.is_paused)

    def _settle(self, action: actions.Settle) -> None:
        start(self._consumers[action.tag].settle(action.by_commit))

    def _count(self, action: actions.Count) -> None:
        self._start_chore(action.tag, object(), self._consumers[action.tag].count())

    def _go_round(self, action: actions.GoRound) -> None:
        gateway, queue = Gateway.over(self._link), self._queue_of(action.tag)
        is_alone = partial(prefetch.is_alone, gateway, queue, action.tag, self.control.asker)
        start(self._consumers[action.tag].go_round(action.circuit, is_alone))

    def _leave(self, action: actions.Leave) -> None:
        async def leave() -> None:
            async with self._marking:
                pass  # A delivery-limit mark must be set before the messages it protects go back.
            if consumer := self._consumers.get(action.tag):
                await consumer.leave(action)
                del self._consumers[action.tag]
            self.report(events.Left(action.tag))
            self._note_line_changed()

        for chore in self._chores.pop(action.tag, {}).values():
            chore.cancel()
        self._unrecorded.pop(action.tag, None)
        start(leave())

    def _note_line_changed(self) -> None:
        self._line_changed.set()
        self._line_changed = asyncio.Event()

    def _mark_limit(self, action: actions.MarkLimit) -> None:
        async def mark(link: Link) -> None:
            async with self._marking:
                # The next inspection shows a failure, and the message has returns in reserve.
                with suppress(SacctlError):
                    if action.mark is None:
                        await remove_mark(link, action.queue)
                    else:
                        await set_mark(link, action.queue, action.mark)
            self.report(events.LimitMarked(action.queue))

        start(mark(self._link))

    def _disconnect(self, action: actions.Disconnect) -> None:
        silence = Silent(f"no answer from {self._link.node} for {action.term:g} s")
        self._loop.call_soon(self._link.abort, silence)

    def _look_for_pause(self, action: actions.LookForPause) -> None:
        async def look() -> None:
            await asyncio.sleep(action.after)
            seen = await self._pauses.look(self._link, self._queue_of(action.tag), action)
            if not self._link.failure:
                self.report(seen)

        self._start_chore(action.tag, object(), look())

    # Messages

    def _attempt(self, action: actions.Attempt) -> Event | None:
        work = Work(action, self._options.identity.name, self._wall_time)
        if self._options.logs_attempts:
            self._unrecorded.setdefault(action.origin.tag, {})[action.job] = work
        return self.destination.take(work)

    def _interrupt(self, action: actions.Interrupt) -> Event | None:
        return self.destination.interrupt(action.tag, action.job, action.reason)

    def _stop_destination(self, action: actions.StopDestination) -> Event | None:
        return self.destination.stop(action.tag, action.at_once)

    def _set_deadline(self, action: actions.SetDeadline) -> Event | None:
        return self.destination.set_deadline(action.at)

    def _record(self, action: actions.WriteRecord) -> Event | None:
        work, now = self._unrecorded[action.tag].pop(action.job), self._wall_time
        outcome = "done" if action.parked_for is None else "parked"
        records = work.records(now, outcome)[: action.count]
        for record in records:
            record.attempt, record.reason = work.attempt.number, action.parked_for
            if self._options.no_body:
                record.body = record.body_base64 = None
        # At this pace the writer thread would halve the rate, and blocking delays no handler.
        may_block = now - self._last_record < RAPID_RECORD_GAP and not self.destination.is_at_work
        self._last_record = now
        done = events.Recorded(action.tag, action.job)
        return self._writer.write(records, done, False, may_block)

    def _on_output_failure(self, error: OSError) -> None:
        self.failure = self.failure or write_failure(error)
        self.report(events.StopRequested())

    def _park(self, action: actions.ParkMessage) -> None:
        async def park() -> None:
            by, node = self._options.identity.name, self._link.index
            try:
                await self._parking.park(
                    action.queue, action.delivery, by, action.reason, action.attempts, node
                )
            except SacctlError as error:
                self.report(events.ParkingFailed(action.tag, action.job, error.cause))
            else:
                self.report(events.Parked(action.tag, action.job))

        self.destination.forget(action.tag, action.job)
        self._start_chore(action.tag, action.job, park())

    # Held keys

    def _queue_of(self, tag: str) -> Queue:
        return self._worker.by_tag[tag].behaviour.queue

    def _look_for_held_keys(self, action: actions.LookForHeldKeys) -> None:
        queue, asker = self._queue_of(action.tag), self.control.asker
        looking = self._held_queues.look(self._link, queue, action, asker)
        self._start_chore(action.tag, object(), looking)

    def _inspect_held(self, action: actions.InspectHeld) -> None:
        inspecting = self._held_queues.inspect(self._link, self._queue_of(action.tag), action)
        self._start_chore(action.tag, object(), inspecting)

    def _rejoin_held(self, action: actions.RejoinHeld) -> None:
        consumer = self._consumers[action.tag]
        assert consumer.held
        consumer.held.stop_receiving()
        start(consumer.rejoin_held())

    def _mark_held(self, action: actions.ReadHeldMark | actions.SetHeldMark) -> None:
        marking = self._held_queues.mark(self._link, self._queue_of(action.tag), action)
        self._start_chore(action.tag, object(), marking)

    def _write_held(self, action: actions.WriteHeld) -> None:
        if held := self._consumers[action.tag].held:
            writing = self._held_queues.write(self._link, self._queue_of(action.tag), action)
            self._start_chore(action.tag, object(), held.follow(writing, len(action.contents)))

    def _ack_held(self, action: actions.AckHeld) -> None:
        if held := self._consumers[action.tag].held:
            held.ack(action.delivery_tags)

    def _settle_held(self, action: actions.SettleHeld) -> None:
        self._start_chore(action.tag, object(), self._consumers[action.tag].settle_held())

    # Other actions

    def _wake(self, action: actions.Wake) -> None:
        self._loop.call_later(action.after, self.report, events.Woken(action.tag))

    def _send(self, action: actions.Send) -> None:
        self.control.send(action.notice, action.topics)

    def _tell(self, action: actions.Tell) -> None:
        self._journal.tell(action.event, action.text, **action.details)

    def _shut_down(self, action: actions.ShutDown) -> None:
        self.failure = self.failure or action.failure
        self.destination.wind_down()
        self.stopping.set()


_ACTIONS = events.reactions("action", Dispatcher)


def open_destination(
    options: Options, writer: RecordWriter, report: OnEvent, say: Say
) -> Destination:
    if options.post:
        from sacctl.worker.destinations.post import Post  # No other worker need load h11.

        return Post(service_at(options.post, options.post_header), options, report, say)
    if not options.command:
        return Log(writer)
    return Handlers(StreamHandler if options.stream else CommandHandler, options, report, say)
