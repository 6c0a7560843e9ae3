"""Warns when a worker with `--key` cannot work in parallel."""

from sacctl.base.text import shorten
from sacctl.rabbit.fields import why_no_key
from sacctl.worker.logic.context import Context
from sacctl.worker.logic.subscription import Subscription

CROWDED_FOR, QUIET_FOR = 1.0, 300.0


class Crowding:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._quiet_until: dict[str, float] = {}

    def note_keyless(self, subscription: Subscription) -> None:
        if self._context.now >= self._quiet_until.get("keyless", 0):  # Finding out why takes time.
            why = why_no_key(subscription.window.oldest, *self._context.options.key)
            text = f"a message on '{subscription.queue}' {why}, so it runs alone"
            self._warn(subscription, "keyless", text)

    def watch(self, subscription: Subscription) -> None:
        context, window, prefetch = self._context, subscription.window, subscription.prefetch
        if not context.options.key or subscription.is_leaving or not (window.unacked and prefetch):
            return
        if context.now - window.oldest.received > CROWDED_FOR and not context.quota.is_full:
            key, count = window.busiest_key
            if count >= max(2, 0.9 * prefetch):
                text = (
                    f"the key '{shorten(key, 80)}' fills the prefetch on '{subscription.queue}', "
                    f"with {count:,} of its {prefetch:,} messages, so other keys wait"
                )
                self._warn(subscription, "crowded", text)

    def _warn(self, subscription: Subscription, topic: str, text: str) -> None:
        if self._context.now >= self._quiet_until.get(topic, 0):
            self._quiet_until[topic] = self._context.now + QUIET_FOR
            subscription.tell("warning", f"warning: {text}")
