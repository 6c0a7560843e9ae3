"""Publishing in order, with pipelined confirms."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from typing import Self

from sacctl.base.errors import Missing, Refused, SacctlError, Silent
from sacctl.base.text import Say
from sacctl.broker import properties
from sacctl.broker.link import Channel, Link
from sacctl.host.clock import monotonic
from sacctl.rabbit.messages import Delivery, Outgoing
from sacctl.rabbit.queues import Target

COPY_TIMEOUT = 30.0
"""How long to wait for a copy's confirm, while its original stays unacked."""


class Confirms:
    """Tracks the broker's answers to a channel's publishes.

    A message's number counts from 1, as in AMQP. Its position is the caller's, such as a line.
    """

    def __init__(self) -> None:
        self.confirmed = 0
        """How many messages, from the first on with no gap, are confirmed and routed."""
        self.reach = 0
        """The position of the last message that `confirmed` counts."""
        self._pending: deque[int] = deque()
        self._verdicts: dict[int, bool] = {}

    @property
    def sent(self) -> int:
        return self.confirmed + len(self._pending)

    @property
    def unanswered(self) -> int:
        return len(self._pending) - len(self._verdicts)

    @property
    def pending(self) -> int:
        return len(self._pending)

    def add(self, position: int) -> None:
        self._pending.append(position)

    def answer(self, number: int, and_earlier: bool, taken: bool) -> None:
        """Keep the first verdict, because the broker also acks a message that it has returned."""
        verdicts = self._verdicts
        for each in range(self.confirmed + 1 if and_earlier else number, number + 1):
            if each > self.confirmed:
                verdicts.setdefault(each, taken)
        while verdicts.get(self.confirmed + 1):
            self.confirmed += 1
            del verdicts[self.confirmed]
            self.reach = self._pending.popleft()

    def returned(self, position: int | None) -> None:
        """Mark a message as unroutable: the oldest pending one, if its position is not known."""
        index = 0 if position is None else self._pending.index(position)
        self._verdicts[self.confirmed + 1 + index] = False

    def positions(self, verdict: bool | None) -> list[int]:
        """Positions past `reach` that are confirmed (True), refused (False) or in doubt (None)."""
        numbered = enumerate(self._pending, self.confirmed + 1)
        return [position for number, position in numbered if self._verdicts.get(number) is verdict]


class Outbox:
    """One confirming channel. After its first failure it sends nothing more."""

    _channel: Channel

    def __init__(
        self, target: Target, id_prefix: str, patience: float, on_alarm: Say | None = None
    ) -> None:
        """With `on_alarm`, a broker alarm is reported to it and waited out, however long."""
        self._on_alarm = on_alarm
        self.ledger = Confirms()
        self.failure: SacctlError | None = None
        self.failed = asyncio.Event()
        self._target = target
        self._id_prefix = id_prefix
        self._patience = patience
        self._changed = asyncio.Event()
        self._watchdog: asyncio.TimerHandle | None = None
        self._waiting_since = 0.0

    async def open(self, link: Link) -> Self:
        self._channel = await link.channel()
        self._channel.on_lost = self._fail
        await self._channel.confirm(self._on_answer, self._on_return)
        return self

    def send(self, messages: Iterable[Outgoing]) -> None:
        if self.failure:
            return
        name, is_group = self._target.name, self._target.is_group
        exchange = name if is_group else ""
        self._start_watching()
        frames = []
        for message in messages:
            headers = message.headers
            if message.key is not None and not is_group:
                # The default exchange routes by key, so name the queue as a hidden second one.
                headers = (headers or {}) | {"BCC": [name]}
            props = properties.encode(
                headers=headers,
                delivery_mode=properties.PERSISTENT,
                message_id=f"{self._id_prefix}-{message.position}",
            )
            key = name if message.key is None else message.key
            frames.append(self._channel.frames(exchange, key, props, message.body, True))
            self.ledger.add(message.position)
        self._channel.send(b"".join(frames))

    def send_copy(self, exchange: str, key: str, wire_properties: bytes, body: bytes) -> int:
        """Returns the copy's number, to pass to `wait_for`."""
        self._start_watching()
        self.ledger.add(self.ledger.sent + 1)
        self._channel.send(self._channel.frames(exchange, key, wire_properties, body, True))
        return self.ledger.sent

    async def wait_for(self, number: int) -> None:
        """Wait until that message and all earlier ones are confirmed."""
        await self._until(lambda: bool(self.failure) or self.ledger.confirmed >= number)
        if self.ledger.confirmed < number:
            raise self.failure or AssertionError("a channel that has ended has a failure")

    async def close(self) -> None:
        await self._channel.close()

    async def wait_for_room(self, most_pending: int) -> None:
        """Wait until at most `most_pending` are unconfirmed.

        After a failure, wait for all outstanding answers and then raise it.
        """
        await self._until(lambda: bool(self.failure) or self.ledger.pending <= most_pending)
        if self.failure:
            await self._until(lambda: not self.ledger.unanswered)
            raise self.failure

    async def _until(self, reached: Callable[[], bool]) -> None:
        while not reached() and not self._channel.failure:
            self._changed.clear()
            await self._changed.wait()

    def _start_watching(self) -> None:
        if not self.ledger.unanswered:
            self._waiting_since = monotonic()
        if self._watchdog is None:
            self._watchdog = asyncio.get_running_loop().call_later(self._patience, self._watch)

    def _watch(self) -> None:
        link, left = self._channel.link, self._waiting_since + self._patience - monotonic()
        self._watchdog = None
        if not self.ledger.unanswered or self._channel.failure:
            return
        if left > 0:
            self._watchdog = asyncio.get_running_loop().call_later(left, self._watch)
        elif link.blocked and self._on_alarm:
            self._on_alarm(f"the broker blocks publishers: {link.blocked}")
            self._waiting_since = monotonic()
            self._start_watching()
        elif link.blocked:
            cause = f"the broker blocks publishers: {link.blocked}"
            link.abort(Refused(cause, "Clear the alarm first: `sacctl status` shows it."))
        else:
            link.abort(Silent(f"{link.node} confirmed nothing for {self._patience:g} s"))

    def _on_answer(self, number: int, and_earlier: bool, taken: bool) -> None:
        self._waiting_since = monotonic()
        self.ledger.answer(number, and_earlier, taken)
        if not taken:
            cause = f"the broker refused a message for '{self._target.name}'"
            advice = "The queue is full, or its node failed. See `sacctl status`."
            self._fail(Refused(cause, advice))
        self._changed.set()

    def _on_return(self, returned: list[Delivery]) -> None:
        """A basic.return has no sequence number, and comes just before its message's confirm."""
        for message in returned:
            prefix, _, position = str(message.properties.get("message_id")).rpartition("-")
            self.ledger.returned(int(position) if prefix and prefix == self._id_prefix else None)
        cause = f"a message reached no queue: '{self._target.name}' is gone"
        self._fail(Missing(cause, "Make it again with `sacctl declare`."))

    def _fail(self, failure: SacctlError) -> None:
        self.failure = self.failure or failure
        self.failed.set()
        self._changed.set()
