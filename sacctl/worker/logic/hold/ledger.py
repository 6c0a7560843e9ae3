"""Tracks the unacked copies, commits and anchors of `QUEUE.held`, and when to ack them."""

from collections import deque
from dataclasses import dataclass
from math import inf

from sacctl.rabbit.held_records import Arrival, Commit, Copy, Sorted
from sacctl.rabbit.messages import Delivery

BETWEEN_ANCHORS = 5000
"""An old unacked anchor stops a quorum queue from truncating its log, so anchors are renewed."""
MOST_KEYS_LISTED, LONGEST_LISTED = 200, 200
STRAY_PATIENCE = 60.0
"""If a shovel brings copies, their commit follows well within this time."""


@dataclass(slots=True)
class _Place:
    tag: int | None
    """None once the queue has been deleted."""
    position: int
    name: str | None
    """A copy's key, or an anchor's name."""


class Ledger:
    """Where a method returns delivery tags, the caller has to ack them."""

    def __init__(self, author: str) -> None:
        self.position = self.returns = 0
        """The last position in use, and the most times that any record has been returned."""
        self.strays: list[Arrival] = []
        """Copies that no commit counts yet. They are kept, as a shovel may still bring one."""
        self._copies: dict[int, _Place] = {}
        """By the id of the held message, oldest first."""
        self._positions: dict[str | None, deque[int]] = {}
        self._anchors: list[_Place] = []
        self._commits: list[int] = []
        """The tags of all records that the next commit replaces."""
        self._upto: dict[str, int] = {}
        self._author, self._authors = author, {author}
        self._last_stray, self._anchored_at = 0.0, -1

    def __len__(self) -> int:
        return len(self._copies)

    @property
    def has_commits(self) -> bool:
        return bool(self._commits or self._anchors)

    @property
    def has_new_anchor(self) -> bool:
        """Whether we have written an anchor since the last copy."""
        return self._anchored_at == self.position

    def take_over(self, found: Sorted, is_marked: bool, now: float) -> list[int]:
        for tag, copy in found.counted:
            self._add(tag, copy)
        self._upto |= {copy.series: copy.position for _, copy in found.counted}
        self._commits += [tag for tag, _ in found.commits]
        named = {commit.anchor for _, commit in found.commits}
        for tag, anchor in found.anchors:
            if found.counted and anchor.name in named:
                self._anchors.append(_Place(tag, anchor.anchors_after or 0, anchor.name))
            else:
                self._commits.append(tag)
        self.position = max([self.position, *self._upto.values()])
        if is_marked:  # Without the mark, a shovel may still be bringing these authors' commits.
            self._authors.update(commit.author for _, commit in found.commits)
        return [tag for each in found.uncounted for tag in self.take_uncounted(each, now)]

    def take_uncounted(self, arrival: Arrival, now: float) -> list[int]:
        assert isinstance(arrival.content, Copy)
        if arrival.content.author in self._authors:
            return [arrival.tag]
        self.strays.append(arrival)
        self._last_stray = now
        return []

    def counts_a_stray(self, commit: Commit) -> bool:
        return any(isinstance(s.content, Copy) and commit.counts(s.content) for s in self.strays)

    def late_strays(self, now: float) -> list[int]:
        """Drop old strays that were written to this queue, as a replaced worker left them."""
        if not self.strays or now < self._last_stray + STRAY_PATIENCE:
            return []
        late = [each.tag for each in self.strays if each.is_native]
        self.strays, self._last_stray = [each for each in self.strays if not each.is_native], inf
        return late

    def commit(
        self, serial: int, new: list[Copy], is_renewal: bool, with_anchor: bool
    ) -> list[Commit]:
        """The commit that counts the `new` copies too, after a new anchor if one is needed.

        In a renewal, the new copies replace all others.
        """
        commit = Commit(self._author, serial, self._upto | {c.series: c.position for c in new[-1:]})
        commit.messages = len(new) + len(self) * (not is_renewal)
        commit.keys = self._listed(new, {} if is_renewal else self._positions)
        anchors, written = list(self._anchors), list[Commit]()
        is_old = len(anchors) == 1 and self.position >= anchors[0].position + BETWEEN_ANCHORS
        if with_anchor or is_old or not anchors:
            written.append(Commit(self._author, -serial, {}, anchors_after=self.position))
            anchors.append(_Place(None, self.position, written[0].name))
        old = None if is_renewal else next(iter(self._copies.values()), None)
        oldest = old.position if old else new[0].position if new else inf
        # Name the newest anchor that precedes all copies. Copies from 0.3.0 have none before them.
        older = [each for each in anchors if each.position < oldest]
        commit.anchor = (older[-1] if older else anchors[0]).name
        return [*written, commit]

    def committed(
        self, written: list[tuple[int, Commit]], new: list[tuple[int, Copy]], is_renewal: bool
    ) -> list[int]:
        """Note that the result of `commit`, and the copies that it counts, are in the queue."""
        spent: list[int | None] = []
        if is_renewal:
            old, self._copies, self._positions, self.returns = self._copies, {}, {}, 0
            spent = [tag for tag, copy in new if copy.message.tag not in old]
            # Ack newest first, so that if only some acks arrive, each key's earliest copies remain.
            spent += [each.tag for each in reversed(old.values())]
            new = [(tag, copy) for tag, copy in new if copy.message.tag in old]
        for each in new:
            self._add(*each)
        for tag, anchor in written[:-1]:
            self._anchors.append(_Place(tag, self.position, anchor.name))
            self._anchored_at = self.position
        tag, commit = written[-1]
        kept = [a for a in self._anchors if a.name == commit.anchor or a is self._anchors[-1]]
        spent += [*self._commits, *(each.tag for each in self._anchors if each not in kept)]
        self._anchors, self._commits, self._upto = kept, [tag], commit.upto
        return [each for each in spent if each is not None]

    def remove(self, messages: list[Delivery]) -> list[int]:
        places = [self._copies.pop(each.tag) for each in messages]
        for each in places:
            self._positions[each.name].popleft()
            if not self._positions[each.name]:
                del self._positions[each.name]
        return [each.tag for each in places if each.tag is not None]

    def clear_commits(self) -> list[int]:
        tags = [*(each.tag for each in self._anchors if each.tag is not None), *self._commits]
        self._anchors, self._commits, self._upto, self.returns = [], [], {}, 0
        self._anchored_at = -1
        return tags

    def forget_tags(self) -> None:
        """The queue was deleted. Commits keep naming the old anchor until the copies are back."""
        self.strays, self._commits, self._anchored_at = [], [], -1
        self._anchors = self._anchors if self._copies else []
        for each in (*self._copies.values(), *self._anchors):
            each.tag = None
        if self._copies and not self._anchors:
            self._anchors = [_Place(None, 0, "gone")]

    def _listed(
        self, new: list[Copy], old: dict[str | None, deque[int]]
    ) -> dict[str, tuple[int, int]] | None:
        if len(old) > MOST_KEYS_LISTED:
            return None
        keys = {key: (positions[0], len(positions)) for key, positions in old.items()}
        for copy in new:
            first, count = keys.get(copy.message.key, (copy.position, 0))
            keys[copy.message.key] = first, count + 1
        listed = {k: each for k, each in keys.items() if k is not None and len(k) <= LONGEST_LISTED}
        return listed if len(listed) == len(keys) <= MOST_KEYS_LISTED else None

    def _add(self, tag: int, copy: Copy) -> None:
        self._copies[copy.message.tag] = _Place(tag, copy.position, copy.message.key)
        self._positions.setdefault(copy.message.key, deque()).append(copy.position)
