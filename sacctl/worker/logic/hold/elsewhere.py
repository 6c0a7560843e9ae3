"""Keeps a worker from overtaking held messages that it cannot resume.

It cannot resume them if it lacks `--hold`, or has another `--key` and so would group messages
differently. Every subscription looks for held keys as it joins, and one without `--hold` looks
again for each turn. If there are such keys, the worker stays off the queue until they have resumed.
"""

from sacctl.rabbit.queues import held_name
from sacctl.worker.logic.actions import LookForHeldKeys
from sacctl.worker.logic.context import Context
from sacctl.worker.logic.events import HeldKeysSeen
from sacctl.worker.logic.subscription import State, Subscription

HELD_POLL = 1.0


class HeldElsewhere:
    def __init__(self, context: Context) -> None:
        self.queues: set[str] = set()
        """The queues that this worker keeps out of, because keys are held there."""
        self._context = context
        self._told: dict[str, str] = {}

    def look(self, subscription: Subscription, after: float = 0.0) -> None:
        self._context.do(LookForHeldKeys(subscription.tag, self._context.now + after, after))

    def hear(self, subscription: Subscription, seen: HeldKeysSeen) -> None:
        queue, turn, hold = subscription.queue, subscription.turn, subscription.hold
        is_ours = seen.key in (None, ",".join(self._context.options.key))
        if hold and is_ours and queue not in self.queues:
            subscription.may_take_over = True
            if seen.is_held and seen.key is None and turn is None:
                hold.find_keys()  # No worker has them. If they are lost, only a read will show it.
        elif seen.is_held is False:
            self.queues.discard(queue)
            subscription.may_take_over = True
            if self._told.pop(queue, None):
                subscription.tell("note", f"'{queue}' has no held keys")
            if subscription.state is State.CHECKING:
                subscription.inspect()
            elif hold:
                subscription.stop("the keys that it could not resume have gone")
            elif turn and seen.asked >= turn.began:
                turn.open(by_mark=True)
        elif seen.is_held:
            self.keep_out(subscription, seen.key)
        else:
            text = f"cannot tell whether keys of '{queue}' are held, so it waits: {seen.cause}"
            self._warn(subscription, text)
            self.look(subscription, HELD_POLL)

    def keep_out(self, subscription: Subscription, key: str | None) -> None:
        queue, is_new = subscription.queue, subscription.queue not in self.queues
        self.queues.add(queue)
        subscription.may_take_over = False
        lack = "it has another --key" if subscription.hold else "it has no --hold"
        options = " ".join(f"--key {field}" for field in (key or "FIELD").split(","))
        if is_new:
            self._warn(
                subscription,
                f"keys of '{queue}' are held in '{held_name(queue)}', and {lack}, so this worker "
                f"waits until they have resumed. Run one with {options} --hold, as before. If they "
                "are gone, `sacctl status` shows the way on.",
            )
        # Leaving returns our messages, which could get them dropped near the delivery limit.
        if subscription.state is State.IN_LINE and not subscription.is_near_limit:
            subscription.stop(f"keys are held, and {lack}")
        else:
            self.look(subscription, HELD_POLL)

    def _warn(self, subscription: Subscription, text: str) -> None:
        if self._told.get(subscription.queue) != text:
            self._told[subscription.queue] = text
            subscription.tell("warning", f"warning: {text}")
