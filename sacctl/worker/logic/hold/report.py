"""Reports one subscription's held keys, to `status` and in the worker's own output."""

from collections import Counter
from heapq import nsmallest

from sacctl.base.text import counted, shorten
from sacctl.rabbit.fields import why_no_key
from sacctl.rabbit.held_records import MOST_HELD, MOST_HELD_BYTES
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.protocol import HeldKey, HeldKeys
from sacctl.rabbit.queues import held_name
from sacctl.worker.logic.context import Context
from sacctl.worker.logic.hold.fairness import IN_A_ROW
from sacctl.worker.logic.hold.keys import MOST_NAMED, Hold
from sacctl.worker.logic.turn import Turn

SLOW_TO_READ = 5.0
_AT_LIMIT = f"it has reached its limit of {MOST_HELD:,} messages or {MOST_HELD_BYTES >> 20} MiB"
_IN_OUTAGE = (
    f"no other key has succeeded while {IN_A_ROW:,} messages were moved, so it looks like an "
    "outage, and it moves only a few more each second"
)


class HeldReport:
    def __init__(self, context: Context, name: str, hold: Hold) -> None:
        self._context, self._name, self._hold = context, name, hold
        self._told: dict[str, object] = {}

    def oldest(self, now: float, most: int) -> list[HeldKey]:
        keys, window = self._hold.keys, self._hold.window
        heads = (copies[0] for key in keys if (copies := window.of_key(key)))
        return [
            HeldKey(
                key=shorten(head.key or ""),
                messages=len(window.of_key(head.key)),
                age=round(now - head.received, 3),
                last_error=(error := keys[head.key].last_error) and shorten(error),
                identity=shorten(head.identity),
                cause=keys[head.key].cause,
            )
            for head in nsmallest(most, heads, key=lambda head: head.received)
        ]

    def for_status(self, turn: Turn | None, now: float, most: int) -> HeldKeys:
        hold, queue, keyless = self._hold, self._hold.queue, self._keyless
        starts = (job.attempted for job in turn.running.values() if job.is_held) if turn else ()
        causes = Counter[str](
            key.cause for name, key in hold.keys.items() if hold.window.of_key(name)
        )
        obstacle = self._obstacle(turn, now) if turn or queue.ledger.strays else None
        return HeldKeys(
            is_known=queue.is_read or queue.is_surely_empty or bool(hold.keys),
            keys=causes.total(),
            messages=len(hold.window.unacked),
            size=hold.size,
            oldest=self.oldest(now, most),
            obstacle=obstacle,
            obstacle_is_setting=obstacle is not None and obstacle is queue.settings.risk,
            keyless=shorten(keyless.identity) if keyless else None,
            running_for=round(now - min(starts, default=now), 3),
            causes=dict(causes),
            loss=queue.loss,
            returns=queue.ledger.returns,
            may_expire=queue.may_expire,
        )

    def warn(self, turn: Turn) -> None:
        """Warn once about each thing that keeps messages waiting."""
        hold, name, place = self._hold, self._name, held_name(self._name)
        if (keyless := self._keyless) and self._is_news("keyless", keyless.tag):
            why = why_no_key(keyless, *self._context.options.key)
            text = f"{keyless.label} on '{name}' {why}, so it waits for all held keys"
            hold.tell("warning", f"warning: {text}, and all later messages wait behind it", turn)
        if self._is_news("loss", hold.queue.loss) and (loss := hold.queue.loss):
            way = "To go on without them, run `sacctl resume --accept-loss` on the queue."
            hold.tell("warning", f"warning: {loss.describe(place)}. {way}", turn)
        if self._is_news("many", len(hold.keys) > MOST_NAMED):
            text = f"over {MOST_NAMED} keys are held; `sacctl status` and --events name the others"
            hold.tell("note", text, turn)
        obstacle = self._obstacle(turn, self._context.now)
        if obstacle and self._is_news("obstacle", obstacle):
            effect = (
                "failing keys can block the others" if turn.live.is_open else "all messages wait"
            )
            hold.tell("warning", f"warning: cannot use '{place}', so {effect}: {obstacle}", turn)

    def _is_news(self, topic: str, state: object) -> bool:
        before, self._told[topic] = self._told.get(topic), state
        return bool(state) and state != before

    @property
    def _keyless(self) -> Delivery | None:
        return self._hold.live.first_keyless if self._hold.keys else None

    def _obstacle(self, turn: Turn | None, now: float) -> str | None:
        hold, queue = self._hold, self._hold.queue
        if queue.obstacle and (hold.keys or hold.is_wanted or not queue.is_read):
            return queue.obstacle
        if turn and not (turn.live.is_open or hold.keys) and now > turn.began + SLOW_TO_READ:
            return "it has not been read yet: an alarm may block that, or another consumer has it"
        if hold.is_full:
            return _AT_LIMIT
        if (message := hold.uncopyable) and message.tag in hold.live.unacked:
            key = shorten(message.key or "", 80)
            return f"{shorten(message.label)} of the key '{key}' has headers too large for a copy"
        if strays := sum(not each.is_native for each in queue.ledger.strays):
            amount = counted(strays, "message")
            return f"it has {amount} that no commit counts, perhaps from a shovel, so they stay"
        return _IN_OUTAGE if queue.allowance.has_run_out and hold.is_wanted else None
