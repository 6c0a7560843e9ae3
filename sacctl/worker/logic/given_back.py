"""The messages that `park` may take after this worker has left them, to be noted in its log."""

from itertools import islice

from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.protocol import NoteParked, digest_of
from sacctl.worker.logic.subscription import Subscription
from sacctl.worker.logic.window import Window


class GivenBack:
    """By queue, the head and the held keys that the worker last had, each with its turn."""

    def __init__(self) -> None:
        self._heads: dict[str, tuple[str, Delivery]] = {}
        self._held: dict[str, tuple[str, Window]] = {}

    def keep(self, subscription: Subscription) -> None:
        if subscription.turn is None:
            return
        queue, turn, hold = subscription.queue, subscription.turn.origin.turn, subscription.hold
        if subscription.window.held:
            self._heads[queue] = turn, subscription.window.oldest
        if hold and hold.window.held:
            self._held[queue] = turn, hold.window

    def forget(self, queue: str) -> None:
        self._heads.pop(queue, None)
        self._held.pop(queue, None)

    def find(self, note: NoteParked) -> tuple[str, Delivery] | None:
        queue = note.record.queue
        candidates = [self._heads[queue]] if queue in self._heads else []
        if queue in self._held:
            turn, window = self._held[queue]
            candidates += [(turn, first) for first in islice(window.of_key(note.held_key), 1)]
        same = (each for each in candidates if digest_of(each[1].body) == note.body_digest)
        return next(same, None)
