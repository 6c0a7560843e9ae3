"""A whole worker as a state machine: events go in, and actions and reports come out."""

from sacctl.rabbit import protocol
from sacctl.rabbit.messages import Delivery
from sacctl.worker.logic import connection, events, handling, line
from sacctl.worker.logic.actions import Action
from sacctl.worker.logic.context import LASTING_TROUBLE
from sacctl.worker.logic.events import Event
from sacctl.worker.logic.state import WorkerState
from sacctl.worker.logic.tally import Vitals

MOST_KEYS_TOLD = 500
"""The most held keys that a worker reports over all its queues, so that its answer stays small."""
_REACTIONS = events.reactions("event", connection, line, handling)


class Worker(WorkerState):
    def handle(self, event: Event, now: float) -> list[Action]:
        context = self.context
        context.now, context.actions = now, []
        # Check the lease first, so that nothing is renewed, started or failed after a lapse.
        if self.proofs and now >= self.proofs.lease.expires:
            connection.on_lapse(self, events.DeadlineMissed())
        if not isinstance(event, events.OfSubscription):
            _REACTIONS[type(event)](self, event)
        elif subscription := self.by_tag.get(event.tag):
            _REACTIONS[type(event)](self, subscription, event)
        return context.actions

    @property
    def trouble(self) -> str | None:
        """Why the worker's own destination cannot take messages."""
        return self.context.outage.trouble or self.unanswered

    def lasting_trouble(self, now: float) -> str | None:
        return self.trouble if now - self.context.outage.trouble_since >= LASTING_TROUBLE else None

    def seats(self, now: float) -> list[protocol.Seat]:
        most_keys = max(1, MOST_KEYS_TOLD // (len(self.subscriptions) or 1))
        return [seat for each in self.subscriptions.values() if (seat := each.seat(now, most_keys))]

    def vitals(self, now: float) -> Vitals:
        is_leased = self.proofs is not None and now < self.proofs.lease.expires
        may_be_ready = is_leased and not self.stopping and self.trouble is None
        subscriptions, can_speak = self.subscriptions.values(), self.succession.can_speak
        vitals = self.tally.vitals(subscriptions, self.at_limit, may_be_ready, can_speak, now)
        vitals.is_unfit = self.trouble is not None
        return vitals

    def has_rejoined(self, queues: list[str], old_tags: frozenset[str]) -> bool:
        """Whether the worker is back in line on these queues, or has left them for good."""
        left_out = self.at_limit + self.kept_out
        return all(
            each.tag not in old_tags and (each.confirmed is not None or each.queue in left_out)
            for each in filter(None, map(self.subscriptions.get, queues))
        )

    def own_copy(self, note: protocol.NoteParked) -> tuple[str, Delivery] | None:
        """Our copy of a message that `park` has taken, and the turn in which we received it."""
        if subscription := self.subscriptions.get(note.record.queue):
            self.given_back.keep(subscription)  # After a forced close, it may still be leaving.
        return self.given_back.find(note)
