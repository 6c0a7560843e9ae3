"""For `--hold`: the messages that fail until the drill mends them, and their keys' fate."""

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
    """They have failed for about as long as a worker waits before it moves a key."""


class BadEvents:
    """Only one message of a key fails, so a worker that passes it succeeds with the next."""

    def __init__(self, testbed: Testbed, crew: Crew) -> None:
        self._folder, self._crew = testbed.bad_folder, crew
        self._chance = random.Random(testbed.setup.seed)
        self._folder.mkdir()

    def has_keys_to_spare(self) -> bool:
        """Whether enough have finished resuming for a round to have its own keys moved."""
        latest = self._crew.latest_of_key
        return all(
            sum(not latest[key].held for key in keys) >= min(len(keys), len(fields(Cast)) + 1)
            for keys in self._crew.keys_by_queue.values()
        )

    def cast(self) -> Cast:
        """On every queue, so that any victim has some. One key of each always succeeds."""
        cast = Cast()
        for _, keys in sorted(self._crew.keys_by_queue.items()):
            shuffled = self._chance.sample(sorted(keys), len(keys))
            # Those of the last round may still be resuming, and are left to finish that.
            chosen = sorted(shuffled, key=lambda key: self._crew.latest_of_key[key].held)[:-1]
            for part, key in zip((cast.held, cast.resuming, cast.late), chosen, strict=False):
                part.append(key)
        return cast

    def spoil(self, keys: Iterable[str]) -> None:
        """The next message of each will fail."""
        for key in keys:
            (self._folder / key).touch()

    def mend(self, keys: Iterable[str]) -> None:
        for key in keys:
            # First, as a handler may be just about to rename it.
            (self._folder / key).unlink(missing_ok=True)
            for mark in self._folder.glob(f"{key}.*"):
                mark.unlink()

    def are_held(self, keys: Iterable[str], since: float) -> bool:
        """Whether a handler has since then failed on each, with its message from `QUEUE.held`."""
        attempts = map(self._crew.latest_of_key.__getitem__, keys)
        return all(each.held and each.is_bad and each.started > since for each in attempts)

    def have_recovered(self, keys: Iterable[str]) -> bool:
        return not any(self._crew.latest_of_key[key].is_bad for key in keys)

    def count_on(self, queues: set[str]) -> tuple[int, int]:
        """How many keys are held and failing, and how many are resuming."""
        latest = [a for a in self._crew.latest_of_key.values() if a.held and a.queue in queues]
        failing = sum(attempt.fails and not attempt.fails_by_chance for attempt in latest)
        return failing, len(latest) - failing
