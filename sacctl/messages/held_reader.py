"""Read `QUEUE.held` for `peek` and `park`. Messages that are not acked go back unchanged."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace

from sacctl.base.errors import AnswerIsNo, SacctlError
from sacctl.base.text import printable, shorten
from sacctl.broker import held_format
from sacctl.broker.gateway import reaching
from sacctl.broker.link import Channel
from sacctl.broker.markers import remove_marker
from sacctl.broker.outbox import Outbox
from sacctl.broker.taking import confirm_acks, subscribe_as_visitor
from sacctl.host.loop import within
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.held_records import Arrival, Copy, Probe, Sorted, sort_out, stored_key
from sacctl.rabbit.markers import Marker
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.queues import target_of
from sacctl.rabbit.returns import LARGEST_PREFETCH

_BLANK = Delivery(0, False, "", "", {}, {}, b"", b"", 0.0)
CONFIRM_PATIENCE = 10.0
"""Shorter than `COPY_TIMEOUT`, since the workers wait meanwhile."""
SILENCE = 0.5
"""After this long with no delivery, we stop waiting for a probe to come back."""


@dataclass(frozen=True)
class First:
    """A key's first held message."""

    tag: int
    copy: Copy
    count: int
    """How many of that key's messages are held."""

    @property
    def message(self) -> Delivery:
        return self.copy.message

    def is_same(self, other: "First") -> bool:
        """Compare by position, which also tells apart two messages with the same content."""
        ours, theirs = self.copy, other.copy
        return (ours.series, ours.position) == (theirs.series, theirs.position)


@asynccontextmanager
async def reading(broker: Broker, held: Behaviour, key: str) -> AsyncIterator["Reader"]:
    name = held.queue.name
    # Probes have their own connection, so that an alarm, which blocks it, cannot delay our exit.
    async with reaching(broker, "sacctl probe") as out, reaching(broker, "sacctl look") as gateway:
        outbox = await Outbox(target_of(name, None), "", CONFIRM_PATIENCE).open(out.link)
        reader = Reader(channel := await gateway.link.channel(), outbox, held, key)
        await subscribe_as_visitor(channel, held, reader.take, LARGEST_PREFETCH)
        await channel.counts(name)  # The reply comes once the subscription is committed.
        try:
            yield reader
        finally:
            with suppress(SacctlError):  # The next reader acks whatever is left.
                await reader.confirm_acks()
            await channel.close()


class Reader:
    def __init__(self, channel: Channel, outbox: Outbox, held: Behaviour, key: str) -> None:
        self.contents = Contents(key)
        self._channel, self._outbox, self._queue = channel, outbox, held.queue
        self._author = f"visitor-{secrets.token_hex(4)}"
        self._serial = self._returned_serial = self._end_serial = 0
        self._has_acked = self._has_loss = False
        self._failure: SacctlError | None = None
        self._changed = asyncio.Event()

    def take(self, deliveries: list[Delivery]) -> None:
        self._changed.set()
        try:
            arrivals = held_format.decode(deliveries, self._queue.name)
        except SacctlError as failure:
            self._failure = failure
            return
        for each in arrivals:
            if isinstance(probe := each.content, Probe):
                self._ack([each.tag])
                if probe.author == self._author and each.redelivered:
                    self._returned_serial = max(self._returned_serial, probe.serial)
                elif probe.author == self._author:
                    self._end_serial = probe.serial
            elif not self._end_serial:  # Ignore what a replaced worker sends after our probe.
                self.contents.add(each)

    async def probe(self) -> bool:
        """Publish a probe. If it comes back, we are active and have read the whole queue.

        The probe also makes an idle worker give up the role.
        """
        await self._send_probe()
        wire = self._channel.link.wire
        while not (self._end_serial or self._failure or self._returned_serial == self._serial):
            self._changed.clear()
            reads = wire.partial_reads
            await within(SILENCE + 2 * self._channel.link.round_trip, self._changed.wait())
            if not self._changed.is_set() and reads == wire.partial_reads:
                break
        await self.require_subscribed()
        return self._end_serial > 0

    async def require_subscribed(self) -> None:
        await self._channel.counts(self._queue.name)
        if self._failure:
            raise self._failure
        if self._channel.is_cancelled:
            raise AnswerIsNo(f"the broker has taken '{self._queue.name}' back", "Try again.")

    async def remove(self, tag: int) -> None:
        self._has_loss = self.contents.sorted().loss is not None
        self._ack([tag])
        self.contents.remove(tag)
        await self._settle()

    async def tidy(self, queue: str) -> None:
        """Clean up if no key is held. Unmark first, as a marker with no commit means a loss."""
        found = self.contents.sorted()
        if found.counted or found.uncounted or self._has_loss:
            return  # Leave these for a worker to sort out.
        await remove_marker(self._channel.link, Marker.HELD, queue)
        self._ack([tag for tag, _ in found.anchors + found.commits])

    async def confirm_acks(self) -> None:
        if self._has_acked:
            self._has_acked = False
            # Twice, as the broker's channel may delay acks until its earlier ones are committed.
            for _ in range(2):
                await confirm_acks(self._channel, self._queue, LARGEST_PREFETCH)

    async def _settle(self) -> None:
        """Make the acks durable, or their messages could come back after later ones."""
        await self.confirm_acks()
        if self._queue.type != "quorum":  # A classic queue stores acks with its next confirm.
            await self._send_probe()
            await self.require_subscribed()

    async def _send_probe(self) -> None:
        self._serial += 1
        message = held_format.encode(Probe(self._author, self._serial, has_messages=True))
        await self._outbox.wait_for(self._outbox.send_copy("", self._queue.name, *message))

    def _ack(self, tags: list[int]) -> None:
        self._has_acked = True
        self._channel.ack_many((tag, False) for tag in tags)


class Contents:
    """What has been read from `QUEUE.held`, with only the bodies that may be needed.

    Which copies are committed is known only at the end. But a commit covers a series from its
    start, so only the wanted key's first copy in each series needs its body.
    """

    def __init__(self, wanted: str) -> None:
        self._wanted = stored_key(wanted) or wanted
        self._arrivals: list[Arrival] = []
        self._blanks: dict[str | None, Delivery] = {}
        self._whole: dict[tuple[str, str], Copy] = {}

    def add(self, arrival: Arrival) -> None:
        if isinstance(copy := arrival.content, Copy):
            key = copy.message.key
            if key is not None and self._wanted in _spellings(key):
                kept = self._whole.get((key, copy.series), copy)
                self._whole[key, copy.series] = min(kept, copy, key=lambda each: each.position)
            if key not in self._blanks:
                self._blanks[key] = replace(_BLANK, key=key)
            arrival = replace(arrival, content=replace(copy, message=self._blanks[key]))
        self._arrivals.append(arrival)

    def sorted(self) -> Sorted:
        return sort_out(self._arrivals, is_marked=True)

    def by_key(self) -> dict[str | None, list[tuple[int, Copy]]]:
        """Each key's committed copies with their tags. The key that was held first comes first."""
        keys: dict[str | None, list[tuple[int, Copy]]] = {}
        for tag, copy in self.sorted().counted:
            keys.setdefault(copy.message.key, []).append((tag, copy))
        return keys

    def first(self) -> First | None:
        keys = self.by_key()
        named = {key for key, _ in self._whole if key in keys}
        named = {self._wanted} if self._wanted in named else named
        if len(named) != 1:
            return None
        (key,) = named
        tag, place = keys[key][0]
        copy = self._whole[key, place.series]
        copy.message.is_held = True
        return First(tag, copy, len(keys[key]))

    def remove(self, tag: int) -> None:
        self._arrivals = [each for each in self._arrivals if each.tag != tag]


def _spellings(key: str) -> set[str]:
    """The forms in which a user may have seen a key: shortened, or with escaped characters."""
    return {key, printable(key), shorten(key), printable(shorten(key))}
