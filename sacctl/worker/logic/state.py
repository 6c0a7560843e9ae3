"""A worker's state, and the steps that all its reactions share: starting jobs, and stopping."""

from collections import Counter, deque
from itertools import count

from sacctl.base.errors import Conflict, Forbidden, Missing, SacctlError, Unreachable
from sacctl.worker.logic import actions
from sacctl.worker.logic.actions import Tell, Wake
from sacctl.worker.logic.context import Context, Quota
from sacctl.worker.logic.crowding import Crowding
from sacctl.worker.logic.delivery_limit import DeliveryLimit
from sacctl.worker.logic.hold.elsewhere import HeldElsewhere
from sacctl.worker.logic.lease import Proofs
from sacctl.worker.logic.options import Options
from sacctl.worker.logic.prefetch import SharedPrefetch
from sacctl.worker.logic.subscription import Subscription
from sacctl.worker.logic.succession import Succession
from sacctl.worker.logic.tally import GivenBack, Tally
from sacctl.worker.logic.timeouts import Timeouts
from sacctl.worker.logic.turn import Stage


class WorkerState:
    def __init__(self, options: Options) -> None:
        self.context = context = Context(
            options.identity, options, Quota(options.count, options.parallel)
        )
        self.subscriptions: dict[str, Subscription] = {}
        """By queue. While the worker is connected and not stopping, every queue has one."""
        self.options, self.stopping = options, False
        self.tally = Tally(options.queue)
        self.prefetch = SharedPrefetch(context)
        self.by_tag: dict[str, Subscription] = {}
        self.succession, self.timeouts = Succession(context), Timeouts(context)
        self.crowding, self.held_elsewhere = Crowding(context), HeldElsewhere(context)
        self.given_back = GivenBack()
        self.limits: dict[str, DeliveryLimit] = {}
        self.proofs: Proofs | None = None
        """None while the worker is not connected."""
        self.awaiting_handler: deque[Subscription] = deque()
        self.numbers = count(1)
        self.failed_joins: Counter[str] = Counter()
        self.last_busy = 0.0
        self.unanswered: str | None = None
        self.yet_to_join: set[str] = set()
        self.has_been_in_line = False

    @property
    def at_limit(self) -> list[str]:
        """The queues that the worker does not join, as a message is near the delivery limit."""
        return [queue for queue, limit in self.limits.items() if limit.reached is not None]

    @property
    def kept_out(self) -> list[str]:
        """The queues that the worker does not join, because it cannot resume their held keys."""
        return sorted(self.held_elsewhere.queues)

    def go_on(self, subscription: Subscription) -> None:
        """Start what can start now. Queues get free handlers in the order in which they asked."""
        waiting, quota = self.awaiting_handler, self.context.quota
        if subscription.hold:
            subscription.go_on_holding(subscription.hold)
        if quota.parallel is None:
            self._start(subscription)
            return
        if subscription not in waiting:
            waiting.append(subscription)
        while waiting and not quota.is_full:
            if self._start(subscription := waiting.popleft()):
                waiting.append(subscription)
                if not quota.is_full and any(each.has_work for each in waiting):
                    # Start the next job in a new event, which checks the lease at a fresh time.
                    self.context.do(Wake(subscription.tag, 0))
                return

    def _start(self, subscription: Subscription) -> bool:
        """Start one job if lease and succession allow it. Every attempt passes through here."""
        proofs, turn = self.proofs, subscription.turn
        if not (proofs and turn and subscription.has_work):
            if turn and self.context.options.batch_wait:
                turn.wait_for_batch()
            return False
        if not proofs.lease.may_start(self.context.now) or proofs.is_overdue(subscription.tag):
            return False
        if self.limits[subscription.queue].marks_under_way:
            return False
        is_working = turn.stage is Stage.WORKING
        if not (is_working or self.succession.take_over(subscription, turn, proofs)):
            return False
        if not subscription.pause.allows_work:  # Only now, as a predecessor has to stop too.
            return False
        if not is_working and turn.close_if_outdated():
            subscription.look_for_held_keys()
            return False
        turn.start()
        if turn.failure:
            self.stop(turn.failure)
        elif self.context.options.key and subscription.window.is_alone:
            self.crowding.note_keyless(subscription)
        return True

    def lost(self, subscription: Subscription, failure: SacctlError) -> None:
        queue = subscription.queue
        if subscription.loss or not self.proofs:
            return
        self.timeouts.note_loss(subscription, failure)
        subscription.abandon("lost", failure.cause, failure)
        self.go_on(subscription)
        is_transient = isinstance(failure, Unreachable) or (
            isinstance(failure, Forbidden) and self.has_been_in_line
        )
        if isinstance(failure, Missing):
            cause = f"the queue '{queue}' was deleted"
            self.stop(Missing(cause, "Make it again with `sacctl declare`."))
        elif subscription.confirmed is None and is_transient:
            self.failed_joins[queue] += 1
            self.context.do(Tell(f"cannot subscribe yet: {failure.cause}"))
        # A consumer timeout closes the channel with a 406 before 4.3, and is a cancel from 4.3 on.
        elif subscription.confirmed is not None and (is_transient or isinstance(failure, Conflict)):
            self.context.do(Tell(f"lost '{queue}', and will rejoin: {failure.cause}"))
        else:
            self.stop(failure)

    def lose(self, subscription: Subscription, cause: str) -> None:
        if not subscription.has_stopped:
            self.lost(subscription, Unreachable(cause))

    def stop(self, failure: SacctlError | None, cause: str = "") -> None:
        if failure or not self.stopping:
            self.context.do(actions.ShutDown(failure))
        self.stopping = True
        for subscription in self.subscriptions.values():
            subscription.stop(failure.cause if failure else cause)

    def abandon_all(self, how: str, cause: str) -> None:
        for subscription in self.subscriptions.values():
            subscription.abandon(how, cause)
