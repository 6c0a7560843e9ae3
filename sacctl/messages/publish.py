"""`publish`: send test messages or a file's lines in order, and report which were confirmed."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from queue import Queue

import msgspec

from sacctl.base.durations import reconnect_pause
from sacctl.base.errors import BadUsage, CannotTell, Forbidden, SacctlError, Silent, Unreachable
from sacctl.base.text import Say, counted
from sacctl.broker.gateway import Gateway, reaching
from sacctl.broker.link import Link
from sacctl.broker.locate import check_bindings, find_target
from sacctl.broker.outbox import Outbox
from sacctl.host.clock import monotonic
from sacctl.host.loop import in_thread, unless, within
from sacctl.host.textfiles import read_lines
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.fields import field_of
from sacctl.rabbit.messages import Outgoing
from sacctl.rabbit.queues import Target
from sacctl.status.held_keys import refuse_held_queue

WINDOW = 2000
WINDOW_BYTES = 8 * 1024 * 1024
BATCH = 200

Batches = AsyncIterator[list[Outgoing]]


@dataclass
class PublishResult:
    """The lists give positions: numbers in the test sequence, or line numbers of the file."""

    confirmed: int = 0
    confirmed_through: int = 0
    confirmed_past_gap: list[int] = field(default_factory=list)
    refused: list[int] = field(default_factory=list)
    in_doubt: list[int] = field(default_factory=list)
    resent: list[int] = field(default_factory=list)
    seconds: float = 0.0


class Publisher:
    """However `publish` ends, `tally` then says what became of every message that was sent."""

    _link: Link
    _outbox: Outbox
    _target: Target

    def __init__(self, broker: Broker, name: str, run: str, patience: float, say: Say) -> None:
        self.tally = PublishResult()
        self.began = False
        self._broker, self._name, self._run = broker, name, run
        self._patience = patience
        self._say = say
        self._before = PublishResult()
        """The tally of the connections before the last failover."""
        self._last_sent: deque[Outgoing] = deque(maxlen=1)

    async def publish(
        self,
        batches: Batches,
        rate: float | None,
        on_progress: Callable[[int], None],
        keyed_by_user: bool,
    ) -> None:
        await self._connect(0)
        if keyed_by_user and not self._target.is_group:
            await self._link.close()
            raise BadUsage(
                f"'{self._name}' is a single queue, so it needs no --key", "Leave it out."
            )
        self.began = True
        began, sent = monotonic(), 0
        due = began
        try:
            while batch := await self._next(batches):
                step = max(1, int(rate / 100)) if rate else len(batch)
                for start in range(0, len(batch), step):
                    part = batch[start : start + step]
                    if rate:
                        # After a stall, go on at the rate rather than catch up in a burst.
                        due = max(due, monotonic() - 0.1)
                        await asyncio.sleep(due - monotonic())
                        due += len(part) / rate
                    size = max(len(message.body) for message in part) + 1
                    await self._wait_for_room(min(WINDOW - len(part), WINDOW_BYTES // size))
                    self._outbox.send(part)
                    self._last_sent.append(part[-1])
                    sent += len(part)
                    on_progress(self._before.confirmed + self._outbox.ledger.confirmed)
            await self._wait_for_room(0)
            on_progress(sent)
        except (BadUsage, asyncio.CancelledError):
            await self._await_last_confirms()
            raise
        finally:
            self._update_tally()
            self.tally.seconds = round(monotonic() - began, 3)
            await self._link.close()

    async def _next(self, batches: Batches) -> list[Outgoing] | None:
        """Wait for input, but handle a connection failure meanwhile, as the wait can be long."""
        reading = asyncio.ensure_future(anext(batches, None))
        try:
            while not reading.done():
                await unless(self._outbox.failed, asyncio.shield(reading))
                if not reading.done():
                    await self._wait_for_room(WINDOW)
            return reading.result()
        finally:
            reading.cancel()

    async def _await_last_confirms(self) -> None:
        with suppress(SacctlError):  # The tally shows the rest as in doubt.
            await within(2, self._outbox.wait_for_room(0))

    async def _connect(self, first: int) -> None:
        gateway = Gateway(self._broker)
        link = await gateway.connect("sacctl publish", first=first)
        try:
            with suppress(CannotTell):  # A publisher may have no other permission.
                await refuse_held_queue(gateway, self._name)
            self._target = await find_target(gateway, self._name)
            if self._target.is_group:
                await check_bindings(gateway, self._target)  # A publisher needs no API.
            outbox = await Outbox(self._target, self._run, self._patience).open(link)
        except BaseException:
            await link.close()
            raise
        self._link, self._outbox = link, outbox

    async def _wait_for_room(self, most_pending: int) -> None:
        while True:
            try:
                await asyncio.sleep(0)
                return await self._outbox.wait_for_room(most_pending)
            except Unreachable as failure:
                await self._fail_over(failure)

    async def _fail_over(self, failure: Unreachable) -> None:
        """Reconnect, starting at the next node, but only if that cannot change the order.

        Resending one unconfirmed message can at worst deliver it twice in a row. Of several, any
        number may be queued already, so resending them would put earlier ones behind later ones.
        """
        pending = self._outbox.ledger.pending
        if pending > 1 or (pending and isinstance(failure, Silent)):
            raise failure
        self._link.abort(failure)
        self._update_tally()
        before, deadline, failures = self.tally, monotonic() + self._patience, 0
        while True:
            try:
                await self._connect(self._link.index + 1)
                break
            except Unreachable:
                if monotonic() > deadline:
                    raise failure from None
                failures += 1
                await asyncio.sleep(reconnect_pause(failures))
        self._before = before
        self._say(f"{failure.cause}; going on at {self._link.node}")
        if pending:
            self._before.resent.append(self._last_sent[0].position)
            self._outbox.send(self._last_sent)

    def _update_tally(self) -> None:
        ledger, before = self._outbox.ledger, self._before
        self.tally = PublishResult(
            confirmed=before.confirmed + ledger.confirmed,
            confirmed_through=ledger.reach or before.confirmed_through,
            confirmed_past_gap=ledger.positions(True),
            refused=ledger.positions(False),
            in_doubt=ledger.positions(None),
            resent=before.resent,
        )


async def use_of(broker: Broker, name: str) -> str | None:
    """Why test messages could reach an application. None if the queue is known to be unused."""
    async with reaching(broker, "sacctl publish") as gateway:
        target = await find_target(gateway, name)
        try:
            counts = [await gateway.sure_counts(queue, patience=0) for queue in target.queues]
        except (Forbidden, CannotTell):
            return "may be in use"
    if any(each.consumers for each in counts):
        return "has a consumer"
    if ready := sum(each.ready for each in counts):
        return f"holds {counted(ready, 'message')}"
    return None


async def batched(messages: Iterator[Outgoing], size: int) -> Batches:
    while batch := list(islice(messages, max(1, min(BATCH, WINDOW_BYTES // (size + 1))))):
        yield batch


async def from_lines(path: str, key_field: str | None) -> Batches:
    """A thread reads ahead a little, so that a slow writer's lines go out as they come."""
    ahead: Queue[Outgoing | SacctlError | None] = Queue(BATCH)

    def read() -> None:
        try:
            for number, line in read_lines(path):
                key = _key_of(line, key_field, f"{path}:{number}") if key_field else None
                ahead.put(Outgoing(number, line, key))
            ahead.put(None)
        except SacctlError as error:
            ahead.put(error)

    threading.Thread(target=read, daemon=True).start()
    while True:
        items = [await in_thread(ahead.get)]
        items += [ahead.get() for _ in range(ahead.qsize())]
        if batch := [item for item in items if isinstance(item, Outgoing)]:
            yield batch
        if items[-1] is None:
            return
        if isinstance(items[-1], SacctlError):
            raise items[-1]


def _key_of(line: bytes, key_field: str, where: str) -> str:
    try:
        key = field_of(msgspec.json.decode(line), key_field)
    except (ValueError, RecursionError):
        key = None
    if type(key) not in (str, int) or len(str(key).encode()) > 255:
        raise BadUsage(
            f"{where} is not JSON with a short text or number in '{key_field}'",
            "Mend that line, or check --key.",
        )
    return str(key)
