"""Keeps a queue's workers from using up its delivery limit.

Keeping a message unacked costs nothing, but each subscription that gives it back costs one return.
So near the limit, the worker that has the message stays and retries it, and all others unsubscribe.
They hear of that from this worker, or read the mark (an exchange) that it leaves on the broker.
"""

from sacctl.base.text import counted
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.hazards import way_past_limit
from sacctl.rabbit.markers import LimitMark, Marker
from sacctl.rabbit.protocol import AtLimit
from sacctl.rabbit.returns import LARGEST_RESERVE, counted_returns
from sacctl.rabbit.statistics import TWO_REPORTS
from sacctl.worker.logic.actions import MarkLimit, Send
from sacctl.worker.logic.context import Context
from sacctl.worker.logic.events import Inspection
from sacctl.worker.logic.subscription import Subscription

LIMIT_POLL = 2.0
"""How often a worker at the delivery limit checks whether the limit has been lifted."""
POLL_WHILE_FAILING = 30.0
"""How often to check while a message is being retried, as a new policy may bring a limit."""


class DeliveryLimit:
    """Tracks one queue's limit across all of a worker's subscriptions and connections."""

    def __init__(self, context: Context) -> None:
        self.reached: int | None = None
        """The limit, for as long as this worker must not subscribe."""
        self.marks_under_way = 0
        """No job starts until the mark is written, as the message may crash the worker."""
        self._context = context
        self._reached_at = 0.0
        self._own_mark: LimitMark | None = None
        self._is_marked = False
        """Whether the mark is known to have existed, so that its absence means it was deleted."""
        self._no_returns_seen_since: float | None = None

    def watch(self, subscription: Subscription) -> None:
        turn = subscription.turn
        if turn and turn.is_failing:
            self.review(subscription)
        else:
            self._lift_if_worked_off(subscription)
        if self.reached is not None:
            subscription.inspect(LIMIT_POLL)
        elif turn and turn.is_failing and subscription.behaviour.may_be_quorum:
            subscription.inspect(POLL_WHILE_FAILING)

    def note_redelivery(self, subscription: Subscription) -> None:
        """Mark the queue before a risky attempt, as a killed worker cannot do so afterwards."""
        left = subscription.returns_left
        is_close = left is not None and left <= LARGEST_RESERVE // 2
        if is_close and counted_returns(subscription.window.oldest):
            self.review(subscription)

    def note_return(self, subscription: Subscription) -> None:
        """Messages that we never tried may be healthy, so they may use half the reserve."""
        turn, left = subscription.turn, subscription.returns_left
        has_tried = turn is not None and turn.has_worked
        if has_tried or subscription.loss or left is None or left <= LARGEST_RESERVE // 2:
            self.review(subscription)

    def review(self, subscription: Subscription) -> None:
        """Mark the queue if messages that fail, or are about to go back, are near the limit."""
        self._lift_if_worked_off(subscription)
        limit = subscription.behaviour.visible_delivery_limit
        if self.reached is None and limit is not None and subscription.is_near_limit:
            oldest = subscription.window.oldest
            times = counted(counted_returns(oldest), "time")
            self._reach(subscription, limit, f"{oldest.label} has been returned {times}")
            self._own_mark = LimitMark(limit, subscription.returns_left)
            self._mark(subscription, self._own_mark)
            self._call_standbys_out(subscription, limit)

    def _mark(self, subscription: Subscription, mark: LimitMark | None) -> None:
        self.marks_under_way += 1
        self._context.do(MarkLimit(subscription.queue, mark))

    def _call_standbys_out(self, subscription: Subscription, limit: int) -> None:
        notice = AtLimit(subscription.queue, self._context.identity.id, limit)
        self._context.do(Send(notice, subscription.topics))

    def hear(self, subscription: Subscription, limit: int) -> None:
        if self.reached is None:
            self._reach(subscription, limit, "a message is close to that limit")
            self._is_marked = True

    def inspected(self, subscription: Subscription, found: Inspection) -> None:
        limit, mark, now = found.behaviour.visible_delivery_limit, found.mark, self._context.now
        if limit == 0:
            if self.reached is None:
                self._reach(subscription, 0, "even a graceful stop can return a message")
            return
        if mark is None and self.reached is None:
            return
        before = mark.limit if mark and mark.limit is not None else self.reached
        if not found.has_no_returns or subscription.window.unacked:
            self._no_returns_seen_since = None
        elif self._no_returns_seen_since is None:
            self._no_returns_seen_since = now
        clear_since = self._no_returns_seen_since
        if limit is None or (before is not None and limit > before):
            self._lift(subscription, "its delivery limit has been lifted")
        elif clear_since is not None and now - clear_since >= TWO_REPORTS:
            self._lift(subscription, "the messages that were near its delivery limit have gone")
        elif mark:
            self.hear(subscription, limit)
            self._is_marked = True
        elif self._is_marked:
            cause = "the exchange that kept workers out has been deleted"
            self._lift(subscription, cause, has_mark=False)
        else:
            self._mark(subscription, self._own_mark)
        if self.reached is not None and subscription.is_near_limit:
            # A worker that was starting may have missed both the notice and the mark.
            self._call_standbys_out(subscription, self.reached)

    def _lift_if_worked_off(self, subscription: Subscription) -> None:
        has_worked = subscription.turn and subscription.last_finish > self._reached_at
        if self.reached is not None and has_worked and not subscription.is_near_limit:
            self._lift(subscription, "no message is near its delivery limit any more")

    def _reach(self, subscription: Subscription, limit: int, cause: str) -> None:
        self.reached, self._is_marked, self._no_returns_seen_since = limit, False, None
        self._own_mark = None
        self._reached_at, behaviour = self._context.now, subscription.behaviour
        subscription.tell(
            "warning",
            f"warning: '{subscription.queue}' drops a message that is returned more than {limit} "
            f"times, and {cause}. No further worker joins it until that limit is lifted. "
            f"{_remedy(behaviour, limit)}",
        )

    def _lift(self, subscription: Subscription, cause: str, has_mark: bool = True) -> None:
        if self.reached is not None:
            subscription.tell("note", f"'{subscription.queue}' is open to workers again: {cause}")
        self.reached, self._is_marked, self._no_returns_seen_since = None, False, None
        if has_mark:
            self._mark(subscription, None)


def _remedy(behaviour: Behaviour, limit: int) -> str:
    fix = f"To lift it: {way_past_limit(behaviour)}"
    if behaviour.queue.policy_is_known or not limit:
        return fix
    marker = Marker.NEAR_LIMIT.name_for(behaviour.queue.name)
    return (
        "This worker cannot read policies, so it assumes that limit and will not see it lifted: "
        f"afterwards, delete the exchange '{marker}', or restart "
        f"the worker with the management API. {fix}"
    )
