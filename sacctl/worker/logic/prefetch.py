"""The prefetch that a quorum queue's workers have to share.

A standby with a smaller prefetch than the active consumer would get only some of its returned
messages, and could reorder them. So it adopts a larger prefetch at once, and all workers lower
theirs together once none needs it.
"""

from collections.abc import Collection

from sacctl.rabbit.protocol import Hello, Lower, PrefetchInUse
from sacctl.rabbit.returns import LARGEST_PREFETCH, UNLIMITED, covers
from sacctl.worker.logic.actions import Send, Tell
from sacctl.worker.logic.context import Context
from sacctl.worker.logic.subscription import State, Subscription

BETWEEN_REJOINS = 0.1


class SharedPrefetch:
    def __init__(self, context: Context) -> None:
        self.current: int | None = None
        """None before the first connection."""
        self._context = context
        self._rejoin_from = 0.0

    @property
    def time_until_rejoin(self) -> float:
        return max(0.0, self._rejoin_from - self._context.now)

    def begin(self, prefetch: int) -> None:
        if self.current is None:
            self.current = prefetch

    def announce(self, subscription: Subscription) -> None:
        if subscription.behaviour.may_be_quorum and subscription.prefetch != 1:
            notice = PrefetchInUse(subscription.queue, subscription.prefetch)
            self._context.do(Send(notice, subscription.topics))

    def note_returned(self, subscription: Subscription, count: int) -> None:
        """Raise the prefetch to cover `count` messages that are about to be returned."""
        enough = count if count <= LARGEST_PREFETCH else UNLIMITED
        is_listed = subscription.behaviour.may_be_quorum and count and not subscription.loss
        if is_listed and self._raise_to(enough):
            self._context.do(Send(PrefetchInUse(subscription.queue, enough), subscription.topics))

    def follow(self, subscription: Subscription, prefetch: int) -> None:
        if not subscription.behaviour.may_be_quorum:
            return
        self._raise_to(prefetch)
        is_standby = subscription.state is State.IN_LINE and not subscription.window.unacked
        if is_standby and not covers(subscription.prefetch, prefetch):
            subscription.stop("it needed a larger prefetch")

    def lower(self, subscriptions: Collection[Subscription], notice: Lower) -> None:
        context, own = self._context, self._context.options.own_prefetch
        lower = notice.prefetch if covers(notice.prefetch, own) else own
        if self.current is None or covers(lower, self.current):
            return
        if any(each.window.unacked or each.state is not State.IN_LINE for each in subscriptions):
            return
        context.do(Tell(f"no consumer needs more any longer, so the prefetch is {lower} again"))
        self.current, me = lower, context.identity.id
        place = notice.line.index(me) if me in notice.line else len(notice.line)
        self._rejoin_from = context.now + place * BETWEEN_REJOINS
        for subscription in subscriptions:
            subscription.stop("it could do with a smaller prefetch")
        # A worker that has just had a message keeps its prefetch, and announces that in reply.
        context.do(Send(Hello(), [context.options.queue]))

    def _raise_to(self, prefetch: int) -> bool:
        if self.current is None or covers(self.current, prefetch):
            return False
        self.current, size = prefetch, prefetch or "unlimited"
        self._context.do(Tell(f"the prefetch is {size} now, to keep returned messages in order"))
        return True
