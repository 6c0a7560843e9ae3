"""For `--hold`: makes keys fail, be throttled or be slow until the drill mends them."""

import random
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from sacctl.drill.crew import Crew
from sacctl.drill.member import Testbed


@dataclass
class Cast:
    """The keys of one round, by what is to be true of them when its fault strikes."""

    held: list[str] = field(default_factory=list)
    resuming: list[str] = field(default_factory=list)
    late: list[str] = field(default_factory=list)
    """Keys that have failed for about as long as a worker waits before it holds a key."""
    throttled: list[str] = field(default_factory=list)
    slow: list[str] = field(default_factory=list)


class BadEvents:
    """Only one message of a key fails, so a worker that wrongly skips it handles the next."""

    def __init__(self, testbed: Testbed, crew: Crew) -> None:
        self._folder, self._crew = testbed.bad_folder, crew
        self._chance = random.Random(testbed.setup.seed)
        self._parts = ["held", "resuming", "late"]
        self._parts += ["throttled"] * testbed.setup.throttles_a_key
        self._parts += ["slow"] * testbed.setup.slows_a_key
        self._folder.mkdir()

    def has_keys_to_spare(self) -> bool:
        """Whether enough keys have finished resuming for a new round to have its own held."""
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
        if cast.slow:  # One on each partition could leave a worker no free handler.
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

    def mend(self, keys: Iterable[str]) -> None:
        for key in keys:
            # Remove the request first, as a handler may be about to rename it to a mark.
            (self._folder / key).unlink(missing_ok=True)
            for mark in self._folder.glob(f"{key}.*"):
                mark.unlink()

    def is_held(self, key: str, trouble: str, since: float) -> bool:
        """Whether its latest attempt began after `since`, and had that trouble in `QUEUE.held`."""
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
