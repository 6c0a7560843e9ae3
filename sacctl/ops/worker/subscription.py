"""Carries out one turn's effects: handler, record, ack and leaving."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any

from sacctl.broker.link import Channel, Link
from sacctl.core import turn as effects
from sacctl.core.control import InHand, Seat
from sacctl.core.durations import backoff, format_duration
from sacctl.core.endpoints import Broker
from sacctl.core.errors import AnswerIsNo, BadUsage, SacctlError, Unreachable
from sacctl.core.messages import Delivery
from sacctl.core.queues import NEVER_REACHED, Queue, parked_name
from sacctl.core.records import Recorder
from sacctl.core.text import Say, counted, shorten
from sacctl.core.turn import Effects, Phase, Quota, Rules, Turn
from sacctl.host.handlers import CommandHandler, Handler, StreamHandler
from sacctl.host.loop import start, unless
from sacctl.host.output import Output
from sacctl.host.processes import Processes
from sacctl.ops.worker.acks import Acks
from sacctl.ops.worker.fence import Fence
from sacctl.ops.worker.options import Options
from sacctl.ops.worker.parking import park
from sacctl.ops.worker.preflight import consumer_timeout


@dataclass
class Workplace:
    """What all of a worker's subscriptions share."""

    broker: Broker
    options: Options
    rules: Rules
    quota: Quota
    output: Output
    processes: Processes | None
    say: Say
    stop: Callable[[SacctlError | None], None]


class Subscription:
    _channel: Channel
    _acks: Acks

    def __init__(self, place: Workplace, fence: Fence, queue: Queue, number: int) -> None:
        options = place.options
        self.queue = queue
        self.tag = options.identity.tag(number)
        self.turn = Turn(place.rules, place.quota, self._may_start)
        self.lost_to: SacctlError | None = None
        self.last_busy = self._requested = monotonic()
        self._place = place
        self._fence = fence
        self._loop = asyncio.get_running_loop()
        group = options.name if options.name != queue.name else queue.group
        turn_name = f"{options.identity.id}.{number}"
        self._recorder = Recorder(queue.name, group, options.identity.name, turn_name)
        self._handler: Handler | None = None
        if place.processes:
            kind = StreamHandler if options.stream else CommandHandler
            self._handler = kind(place.processes, options.command, self._recorder, options.timeout)
        self._effects: deque[effects.Effect] = deque()
        self._applying = False
        self._over, self._halted = asyncio.Event(), asyncio.Event()
        self._confirmed: float | None = None
        self._delivered: float | None = None
        self._taken = self._started = self._finished = 0.0
        self._own_timeout: float | None = None

    async def serve(self, link: Link, prefetch: int, on_joined: Callable[[], None]) -> None:
        """Subscribe, work until the turn ends, and leave. Every exit takes this one way out."""
        self._channel = await link.channel()
        self._acks = Acks(self._channel, self.queue, prefetch)
        self._channel.on_lost = self._on_lost
        try:
            await self._subscribe(link, prefetch)
            on_joined()
            await self._over.wait()
            if self._handler:
                await unless(self._halted, self._handler.finish())
        finally:
            self.abandon()
            await self._acks.settle()
            await self._channel.close()

    async def _subscribe(self, link: Link, prefetch: int) -> None:
        arguments: dict[str, Any] = {}
        if link.version >= (4, 3) and self.queue.type == "quorum" and prefetch > 1:
            # 4.3 would return only the expired messages, and let later ones overtake the rest.
            # So the worker applies the timeout itself, and returns all of them together.
            arguments["x-consumer-timeout"] = NEVER_REACHED
            self._own_timeout = consumer_timeout(self.queue)
        await self._channel.set_prefetch(prefetch)
        self._requested = monotonic()
        await self._channel.consume(
            self.queue.name,
            self._on_deliveries,
            consumer_tag=self.tag,
            arguments=arguments,
            exclusive=self._place.options.drill_mode == "exclusive",
        )
        self._confirmed = monotonic()

    @property
    def is_active(self) -> bool:
        return self._delivered is not None

    def seat(self) -> Seat | None:
        turn, now = self.turn, monotonic()
        if self._confirmed is None or turn.phase is Phase.OVER:
            return None
        in_hand = None
        if turn.in_hand:
            label = shorten(turn.in_hand[0].label)
            in_hand = InHand(label, round(now - self._taken, 3), turn.attempt or 1, turn.last_error)
        return Seat(
            queue=self.queue.name,
            tag=self.tag,
            requested_ago=now - self._requested,
            confirmed_ago=now - self._confirmed,
            delivered_ago=None if self._delivered is None else now - self._delivered,
            held=len(turn.in_hand) + len(turn.waiting),
            leaving=turn.stopping,
            in_hand=in_hand,
        )

    def resume(self) -> None:
        held = self.turn.in_hand or self.turn.waiting
        if held and self._own_timeout and monotonic() - held[0].received > self._own_timeout:
            limit = format_duration(self._own_timeout)
            self._on_lost(Unreachable(f"a message passed the consumer timeout of {limit}"))
        self._apply(self.turn.resume())

    def stop(self) -> None:
        self._apply(self.turn.stop())

    def abandon(self) -> None:
        self._apply(self.turn.abandon())
        self._halt()

    def _halt(self) -> None:
        self._halted.set()
        if self._handler:
            self._handler.halt()

    def _may_start(self) -> bool:
        # The time is read first, so that no record can claim a moment after the check.
        self._started = time.time()
        return self._fence.lease.may_start(monotonic())

    def _on_deliveries(self, deliveries: list[Delivery]) -> None:
        if self._delivered is None and not self.turn.stopping:
            self._place.say(f"active on '{self.queue.name}'")
        self.last_busy = self._delivered = deliveries[-1].received
        self._apply(self.turn.delivered(deliveries))

    def _on_lost(self, failure: SacctlError) -> None:
        self.lost_to = self.lost_to or failure
        self.abandon()

    def _on_handled(self, failure: str | None) -> None:
        self._finished = time.time()
        # Past the lease the guardian kills handlers, which is no failure of theirs.
        if self._fence.holds():
            self._apply(self.turn.succeeded() if failure is None else self.turn.failed(failure))

    def _on_written(self, error: OSError | None) -> None:
        if error is None:
            self._apply(self.turn.written())
            return
        self.abandon()
        cause = f"cannot write to {error.filename or 'the log'}: {error.strerror}"
        quiet = isinstance(error, BrokenPipeError)
        self._place.stop(None if quiet else BadUsage(cause, "The message is still queued."))

    def _apply(self, new: Effects) -> None:
        """Effects that finish at once cause further ones, so they queue rather than recurse."""
        pending = self._effects
        pending.extend(new)
        if self._applying:
            return
        self._applying = True
        try:
            while pending:
                self._carry_out(pending.popleft())
        finally:
            self._applying = False

    def _carry_out(self, effect: effects.Effect) -> None:
        place = self._place
        if type(effect) is effects.Write:
            self._write(effect)
        elif type(effect) is effects.Ack:
            self.last_busy = now = monotonic()
            more_at_once = now - self._taken < 0.001 and self.turn.phase is Phase.RUNNING
            self._acks.add(effect.tag, effect.count, more_at_once)
            if place.quota.met:
                place.stop(None)
        elif type(effect) is effects.Run:
            if self.turn.phase is Phase.RUNNING:
                assert self._handler is not None
                if effect.attempt == 1:
                    self._taken = monotonic()
                self._handler.run(effect.delivery, effect.attempt, self._started, self._on_handled)
        elif isinstance(effect, effects.Pause):
            if effect.after:
                place.say(
                    f"{self._describe(effect.after)}; again in {format_duration(effect.seconds)}"
                )
            self._loop.call_later(effect.seconds, lambda: self._apply(self.turn.pause_ended()))
        elif isinstance(effect, effects.Park):
            start(unless(self._over, self._park(effect.failure)))
        elif isinstance(effect, effects.GiveUp):
            advice = (
                "It is still at the head of the queue. Mend the handler, or use --on-failure park."
            )
            place.stop(AnswerIsNo(f"gave up: {self._describe(effect.failure)}", advice))
        elif isinstance(effect, effects.Decline):
            place.stop(_nowhere_to_go(self.queue.name, effect.delivery))
        elif isinstance(effect, effects.Halt):
            self._halt()
        else:
            self._over.set()

    def _write(self, effect: effects.Write) -> None:
        output, deliveries = self._place.output, effect.deliveries
        if not self._handler:
            self._taken, self._finished = monotonic(), self._started
        if not output.sinks:
            self._on_written(None)
            return
        outcome = "done" if effect.parked_for is None else "parked"
        make, started, finished = self._recorder.record, self._started, self._finished
        records = [make(delivery, started, finished, outcome) for delivery in deliveries]
        if self._handler:
            records[0].attempt, records[0].reason = self.turn.attempt, effect.parked_for
        only_copy = not self._handler and any(record.run is None for record in records)
        output.write(records, only_copy and output.keeps_messages, self._on_written)

    async def _park(self, failure: effects.Failure) -> None:
        place, tries = self._place, 0
        while True:
            try:
                await park(place.broker, place.options.identity, self.queue, failure)
            except SacctlError as error:
                tries += 1
                place.say(
                    f"cannot park {failure.delivery.label}, and will try again: {error.cause}"
                )
                if self.turn.stopping:
                    self.abandon()
                await asyncio.sleep(backoff(tries, 0.5, 10))
            else:
                place.say(f"{self._describe(failure)}; parked in '{parked_name(self.queue.name)}'")
                self._apply(self.turn.parked())
                return

    def _describe(self, failure: effects.Failure) -> str:
        where = f" on '{self.queue.name}'" if self._recorder.group else ""
        return (
            f"attempt {failure.attempt} of {failure.delivery.label}{where} failed: {failure.reason}"
        )


def _nowhere_to_go(queue: str, delivery: Delivery) -> BadUsage:
    size = counted(len(delivery.body), "byte")
    return BadUsage(
        f"the next message on '{queue}' is an application's, with nowhere to go; it stays queued",
        f"{size}: {shorten(delivery.body[:2000].decode(errors='backslashreplace'), 500)}",
        "To take it, give a handler (-- COMMAND), a file (--log FILE, or > FILE), or --drain.",
    )
