"""For `--hold`: makes messages fail until the drill mends them, and tracks their keys."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, field, fields

from sacctl.drill.crew import Crew
from sacctl.drill.member import Testbed


@dataclass
class Cast:
    """The keys of one round, by what is to be true of them when its fault strikes."""

    held: list[str] = field(default_factory=list)
    resuming: list[str] = field(default_factory=list)
    late: list[str] = field(default_factory=list)
    """Keys that have failed for about as long as a worker waits before it holds a key."""


class BadEvents:
    """Only one message of a key fails, so a worker that wrongly skips it handles the next."""

    def __init__(self, testbed: Testbed, crew: Crew) -> None:
        self._folder, self._crew = testbed.bad_folder, crew
        self._chance = random.Random(testbed.setup.seed)
        self._folder.mkdir()

    def has_keys_to_spare(self) -> bool:
        """Whether enough keys have finished resuming for a new round to have its own held."""
        latest = self._crew.latest_of_key
        return all(
            sum(not latest[key].held for key in keys) >= min(len(keys), len(fields(Cast)) + 1)
            for keys in self._crew.keys_by_queue.values()
        )

    def cast(self) -> Cast:
        """Pick keys on every queue, so any victim has some. One key per queue always succeeds."""
        cast = Cast()
        for _, keys in sorted(self._crew.keys_by_queue.items()):
            shuffled = self._chance.sample(sorted(keys), len(keys))
            # The last round's keys may still be resuming, so they are picked last.
            chosen = sorted(shuffled, key=lambda key: self._crew.latest_of_key[key].held)[:-1]
            for part, key in zip((cast.held, cast.resuming, cast.late), chosen, strict=False):
                part.append(key)
        return cast

    def spoil(self, keys: Iterable[str]) -> None:
        """Make the next message of each of these keys fail."""
        for key in keys:
            (self._folder / key).touch()

    def mend(self, keys: Iterable[str]) -> None:
        for key in keys:
            # Remove the request first, as a handler may be about to rename it to a mark.
            (self._folder / key).unlink(missing_ok=True)
            for mark in self._folder.glob(f"{key}.*"):
                mark.unlink()

    def are_held(self, keys: Iterable[str], since: float) -> bool:
        """Whether each key's latest attempt began after `since`, and failed in `QUEUE.held`."""
        attempts = map(self._crew.latest_of_key.__getitem__, keys)
        return all(each.held and each.is_bad and each.started > since for each in attempts)

    def have_recovered(self, keys: Iterable[str]) -> bool:
        return not any(self._crew.latest_of_key[key].is_bad for key in keys)

    def count_on(self, queues: set[str]) -> tuple[int, int]:
        """How many keys are held and failing, and how many are resuming."""
        latest = [a for a in self._crew.latest_of_key.values() if a.held and a.queue in queues]
        failing = sum(attempt.fails and not attempt.fails_by_chance for attempt in latest)
        return failing, len(latest) - failing
