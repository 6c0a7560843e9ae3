"""For `--hold`: makes keys fail, be throttled or be slow, and purges and restores `QUEUE.held`."""

import random
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from sacctl.base.errors import CannotTell
from sacctl.broker import held_format
from sacctl.broker.copier import Copier
from sacctl.broker.gateway import reaching
from sacctl.broker.link import Channel
from sacctl.broker.taking import Arrivals, confirm_acks
from sacctl.drill.crew import Crew
from sacctl.drill.member import Testbed
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.queues import Queue, held_name, target_of
from sacctl.rabbit.returns import LARGEST_PREFETCH

_READ_PATIENCE = 60.0


@dataclass
class Cast:
    """The keys of one round, grouped by the state that they should be in when the fault comes."""

    held: list[str] = field(default_factory=list)
    resuming: list[str] = field(default_factory=list)
    late: list[str] = field(default_factory=list)
    """Keys that have failed for about as long as a worker waits before it holds a key."""
    throttled: list[str] = field(default_factory=list)
    slow: list[str] = field(default_factory=list)


class BadEvents:
    """Gives keys trouble, through files that the handlers look for.

    Only one message of a key fails, so a worker that wrongly skips it is seen to handle the next.
    """

    def __init__(self, testbed: Testbed, crew: Crew) -> None:
        self._folder, self._crew = testbed.bad_folder, crew
        self._chance = random.Random(testbed.setup.seed)
        self._parts = ["held", "resuming", "late"]
        self._parts += ["throttled"] * testbed.setup.throttles_a_key
        self._parts += ["slow"] * testbed.setup.slows_a_key
        self._folder.mkdir()

    def has_keys_to_spare(self) -> bool:
        """Whether enough keys have finished resuming for the next round to pick fresh ones."""
        latest = self._crew.latest_of_key
        return all(
            sum(not latest[key].held for key in keys) >= min(len(keys), len(self._parts) + 1)
            for keys in self._crew.keys_by_queue.values()
        )

    def cast(self) -> Cast:
        """Pick keys on every queue, so any victim has some. One key per queue always succeeds."""
        cast = Cast()
        for _, keys in sorted(self._crew.keys_by_queue.items()):
            shuffled = self._chance.sample(sorted(keys), len(keys))
            # The last round's keys may still be resuming, so they are picked last.
            chosen = sorted(shuffled, key=lambda key: self._crew.latest_of_key[key].held)[:-1]
            for part, key in zip(self._parts, chosen, strict=False):
                getattr(cast, part).append(key)
        if cast.slow:  # A slow key on each partition could leave a worker no free handler.
            cast.slow = [self._chance.choice(cast.slow)]
        return cast

    def spoil(self, keys: Iterable[str]) -> None:
        """Make the next message of each of these keys fail."""
        for key in keys:
            (self._folder / key).touch()

    def throttle(self, keys: list[str]) -> None:
        for key in keys:
            (self._folder / f"{key}.throttled").touch()
        self.spoil(keys)

    def slow_down(self, keys: Iterable[str]) -> None:
        for key in keys:
            (self._folder / f"{key}.slow").touch()

    def fix(self, keys: Iterable[str]) -> None:
        for key in keys:
            # Remove the request first, as a handler may be about to rename it to a mark.
            (self._folder / key).unlink(missing_ok=True)
            for mark in self._folder.glob(f"{key}.*"):
                mark.unlink()

    def is_held(self, key: str, trouble: str, since: float) -> bool:
        """Whether the key's latest attempt was from `QUEUE.held`, after `since`, with `trouble`."""
        latest = self._crew.latest_of_key[key]
        return latest.held and latest.trouble == trouble and latest.started > since

    def have_recovered(self, keys: Iterable[str]) -> bool:
        return not any(self._crew.latest_of_key[key].trouble for key in keys)

    def count_on(self, queues: set[str]) -> Counter[str]:
        """How many held keys are failing, throttled, slow and resuming."""
        latest = [a for a in self._crew.latest_of_key.values() if a.held and a.queue in queues]
        return Counter(
            each.trouble or ("failing" if each.fails and not each.fails_by_chance else "resuming")
            for each in latest
        )


class Purge:
    """Empties `QUEUE.held`, and can put its contents back. No worker may run during either step."""

    def __init__(self, testbed: Testbed, queue: str) -> None:
        self._broker = testbed.broker
        self._held_queue = Queue(held_name(queue), testbed.broker.vhost, testbed.setup.type)
        self._taken: list[Delivery] = []

    async def take(self) -> int:
        """Remove every record, and return how many of them were held messages."""
        async with self._reading() as (channel, self._taken):
            channel.ack_many((each.tag, False) for each in self._taken)
            for _ in range(2):  # The channel may keep acks back until earlier ones are committed.
                await confirm_acks(channel, self._held_queue, LARGEST_PREFETCH)
        return sum(held_format.original_in(each) is not None for each in self._taken)

    async def undo(self) -> None:
        name = self._held_queue.name
        async with Copier(self._broker, "sacctl drill") as copier:
            outbox = await copier.outbox(target_of(name, None))
            for each in self._taken:
                outbox.send_copy("", name, each.wire_properties, each.body)
            await outbox.wait_for_room(0)
        async with self._reading():
            pass  # Reading flags them as redelivered again, which the checker expects of them.

    @asynccontextmanager
    async def _reading(self) -> AsyncIterator[tuple[Channel, list[Delivery]]]:
        name = self._held_queue.name
        async with reaching(self._broker, "sacctl drill") as gateway, gateway.channel() as channel:
            counts = await gateway.sure_counts(name, lambda now: not now.consumers, _READ_PATIENCE)
            arrivals = Arrivals(gateway.link)
            await channel.consume(name, arrivals.add, LARGEST_PREFETCH)
            if not await arrivals.reaches(max(counts.ready, 1), _READ_PATIENCE):
                raise CannotTell(f"'{name}' could not be read within {_READ_PATIENCE:g} s")
            yield channel, arrivals.deliveries
