"""How a worker without `--hold` keeps from passing held messages.

Each of its turns begins with a look for the mark. If that is there, the worker leaves the queue to
those that hold, and stays out of line until the mark has gone.
"""

from sacctl.core.markers import Marker
from sacctl.core.queues import held_name
from sacctl.core.working.actions import ReadHeldMark
from sacctl.core.working.context import Context
from sacctl.core.working.events import HeldMark
from sacctl.core.working.subscription import State, Subscription

POLL = 1.0


class HeldElsewhere:
    def __init__(self, context: Context) -> None:
        self.queues: set[str] = set()
        """The queues that this worker keeps out of, because keys are held there."""
        self._context = context
        self._told: dict[str, str] = {}

    def look(self, subscription: Subscription, after: float = 0.0) -> None:
        self._context.do(ReadHeldMark(subscription.tag, after))

    def hear(self, subscription: Subscription, mark: HeldMark) -> None:
        queue, turn = subscription.queue, subscription.turn
        if mark.is_marked is False:
            self.queues.discard(queue)
            if self._told.pop(queue, None):
                subscription.tell("note", f"'{queue}' has no held keys")
            if turn:
                turn.open(by_mark=True)
            return
        self._warn(subscription, mark)
        if mark.is_marked:
            self.queues.add(queue)
        # Leaving returns the messages, which they cannot afford near the delivery limit.
        if (
            mark.is_marked
            and subscription.state is State.IN_LINE
            and not subscription.is_near_limit
        ):
            subscription.stop("keys are held, and it has no --hold")
        elif subscription.is_open:
            self.look(subscription, POLL)

    def _warn(self, subscription: Subscription, mark: HeldMark) -> None:
        queue = subscription.queue
        text = f"cannot tell whether keys of '{queue}' are held, so it waits: {mark.cause}"
        if mark.is_marked:
            text = (
                f"keys of '{queue}' are held in '{held_name(queue)}', and this worker would pass "
                "them, so it waits. Run a worker with --key FIELD --hold. If that queue is empty "
                f"or gone, delete the exchange '{Marker.HELD.name_for(queue)}'."
            )
        if self._told.get(queue) != text:
            self._told[queue] = text
            subscription.tell("warning", f"warning: {text}")
