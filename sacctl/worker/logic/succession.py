"""Decides when a newly active worker may start, so that it never overlaps with its predecessor.

RabbitMQ promotes a standby before the old consumer can know that it was replaced. So a worker sends
`Working` before it starts on a queue and `Stopped` afterwards, and its successor waits for that.
"""

from math import inf

from sacctl.rabbit.behaviour import SPLIT_HORIZON
from sacctl.rabbit.protocol import Promoted, Stopped, Takeover, Working, address_of, parse_identity
from sacctl.worker.logic.actions import Send, TurnId
from sacctl.worker.logic.context import Context
from sacctl.worker.logic.events import ControlChanged, Vanished
from sacctl.worker.logic.lease import Proofs
from sacctl.worker.logic.subscription import Subscription
from sacctl.worker.logic.turn import Stage, Turn

TRUST_STOPPED = 2.0
"""How long a `Stopped` is trusted. Later, another library's consumer may have come and gone."""
HELLO_WAIT = 1.0
"""How long a new worker waits for answers to its `Hello`, to learn who is working."""
NEAR = 0.01
"""With a shorter round trip and no handler, a worker stops too fast to need `Working`."""
ECHO_PATIENCE = 0.25
"""How long to wait for our own `Working` to come back, on top of two round trips."""
FIRST_QUESTION, LAST_QUESTION = 0.01, 1.0
RoleNotice = Working | Stopped | Takeover | Promoted | Vanished


class Succession:
    def __init__(self, context: Context) -> None:
        self.can_speak = False
        self._context = context
        self._at_work: dict[str, Working] = {}
        """By queue, the other worker that last said it was working, and has not stopped."""
        self._vanished_at: dict[str, float] = {}
        self._stopped_at: dict[str, float] = {}
        self._gone_round: set[str] = set()
        self._up_to_date: set[str] = set()
        """The queues for which we have learnt who is working since the control channel opened."""
        self._greeted_at: float | None = None
        self._is_answered = False
        self._announced: dict[str, tuple[TurnId, float]] = {}
        """Our last `Working` on each queue: its turn, and how long a successor should wait."""
        self._echoed: dict[str, tuple[TurnId, float]] = {}

    def control_changed(self, change: ControlChanged) -> None:
        self.can_speak = change.is_open
        if change.is_open:
            self._up_to_date.clear()
            self._stopped_at.clear()
            now, is_careful = self._context.now, self._context.options.takeover_delay > 0
            self._greeted_at = now if change.has_company and is_careful else None
        else:  # Reset on close, as an answer can arrive before the channel is reported open.
            self._is_answered = False

    # What we wait for

    def note_answer(self) -> None:
        self._is_answered = True

    def knows_predecessor(self, queue: str) -> bool:
        """Whether the queue's last consumer was a worker, and so had no larger prefetch."""
        last = self._stopped_at.get(queue, -inf)
        if queue in self._gone_round:
            self._gone_round.remove(queue)
            return True
        return queue in self._at_work or last > self._context.now - TRUST_STOPPED

    def note_gone_round(self, queue: str) -> None:
        """We have put the returned messages back in order, and will rejoin to take them all."""
        self._gone_round.add(queue)

    def note_listed(self, queue: str, tag: str, term: float) -> None:
        """Learn the active worker from the statistics, as a frozen one cannot answer a `Hello`."""
        worker, me = parse_identity(tag), self._context.identity
        may_ask = self.can_speak and self._context.options.has_handler
        if worker and worker.id != me.id and may_ask and queue not in self._up_to_date:
            self._forget(queue)
            self._at_work[queue] = Working(queue, tag, worker.id, term, 0.0)

    def hear(self, word: RoleNotice, ours: Subscription | None, proofs: Proofs | None) -> bool:
        """`ours` is our subscription to the word's queue. True if `ours` has been replaced."""
        turn, me = ours.turn if ours else None, self._context.identity
        match word:
            case Working() if word.worker != me.id:
                is_new = word.tag != getattr(self._at_work.get(word.queue), "tag", None)
                self._forget(word.queue)
                self._at_work[word.queue] = word
                self._up_to_date.add(word.queue)
                # If we have not started yet, wait for that worker first.
                _reconsider(turn, Stage.ANNOUNCED, Stage.CLEARED)
                # While we wait for QUEUE.held we have not sent Working, so we will get no
                # Takeover. In that case, treat a new worker's Working as losing the role.
                return is_new and ours is not None and ours.waits_for_held_queue
            case Working() if turn and word.tag == turn.origin.tag:
                self._echoed[word.queue] = turn.origin, word.term
                if turn.stage is Stage.ANNOUNCED:
                    turn.hear_echo()
            case Stopped() if not word.tag.startswith(me.label):
                self._note_stopped(word)
                _reconsider(turn, Stage.WAITING)
                if ours and turn and turn.stage is Stage.WORKING:
                    self.announce(ours, proofs)  # Or the others would think that nobody works.
            case Vanished(question):
                if (holder := self._at_work.get(question.queue)) and holder.tag == question.tag:
                    self._vanished_at.setdefault(question.queue, self._context.now)
                _reconsider(turn, Stage.WAITING)
            case Takeover() if ours and ours.tag == word.tag and not ours.has_stopped:
                return True
            case Takeover():
                topics = ours.topics if ours else sorted({word.queue, self._context.options.queue})
                other = None if word.queue in self._vanished_at else self._at_work.get(word.queue)
                self._context.do(Send(Stopped(word.queue, word.tag, other), topics))
            case Promoted() if turn and turn.origin.tag != word.successor:
                return turn.claimed is not None
        return False

    def _note_stopped(self, notice: Stopped) -> None:
        holder, other = self._at_work.get(notice.queue), notice.other
        if (holder or notice).tag == notice.tag:
            self._forget(notice.queue)
            if holder and other and other.worker != self._context.identity.id:
                self._at_work[notice.queue] = other
            else:
                self._stopped_at[notice.queue] = self._context.now

    def take_over(self, subscription: Subscription, turn: Turn, proofs: Proofs) -> bool:
        """Whether a turn that has not begun its work may do so now."""
        if turn.stage is Stage.WAITING:
            self._claim_or_pause(subscription, turn, proofs)
        if turn.claimed is None or not turn.has_work:
            return False
        # Without the echo, a successor may not know of us, so require a new proof from the queue.
        return turn.stage is Stage.CLEARED or proofs.lease.is_proven_since(turn.claimed)

    def _claim_or_pause(self, subscription: Subscription, turn: Turn, proofs: Proofs) -> None:
        queue, now, term = subscription.queue, self._context.now, proofs.lease.term
        wait, silent_peers_wait = self._free_at(queue, turn.began) - now, 0.0
        if queue not in self._up_to_date and self._greeted_at is not None:
            # If nobody answers, the others may be working on nodes that ours cannot reach.
            silent_peers_wait = 0.0 if self._is_answered else self._greeted_at + term - now
            wait = max(wait, self._greeted_at + HELLO_WAIT - now, silent_peers_wait)
        # If nothing was redelivered or is held, the predecessor has no work to wait for.
        has_inherited = subscription.has_inherited
        if wait <= 0 or not has_inherited:
            self._forget(queue)
            self._up_to_date.add(queue)
            patience = ECHO_PATIENCE + 2 * proofs.round_trip
            if has_inherited:
                # If no echo comes, we may have missed a `Working` too, so wait out a whole lease.
                patience = max(patience, turn.began + term - now)
            # Our successor has to know of us before we start. The echo shows that it can.
            turn.claim(patience if self._say_working(subscription, turn, proofs) else None)
            return
        holder = self._at_work.get(queue)
        if silent_peers_wait > 0:
            self._context.do(Send(Promoted(queue, subscription.tag), subscription.topics))
        elif holder and queue not in self._vanished_at:
            self._context.do(Send(Takeover(queue, holder.tag), [address_of(holder.worker)]))
        else:
            turn.pause(wait)
            return
        # Ask more often near the end, when a restored link could still renew the other's lease.
        turn.pause(min(wait, LAST_QUESTION, max(FIRST_QUESTION, min(now - turn.began, wait) / 2)))

    def _forget(self, queue: str) -> None:
        for table in self._at_work, self._vanished_at, self._stopped_at:
            table.pop(queue, None)

    def _free_at(self, queue: str, promoted: float) -> float:
        """When we may assume that the predecessor has stopped, if we hear nothing more."""
        delay = self._context.options.takeover_delay
        if holder := self._at_work.get(queue):
            if queue not in self._vanished_at:
                return promoted + holder.term
            return max(promoted, self._vanished_at[queue]) + delay + holder.round_trip
        if queue in self._stopped_at and self._stopped_at[queue] > promoted - TRUST_STOPPED:
            return promoted
        return promoted + delay

    # What we say

    def announce(self, subscription: Subscription, proofs: Proofs | None) -> None:
        """Tell the other workers again that this subscription is at work, if it is."""
        turn = subscription.turn
        if proofs and turn and turn.claimed is not None and not subscription.has_stopped:
            self._say_working(subscription, turn, proofs)

    def _say_working(
        self, subscription: Subscription, turn: Turn, proofs: Proofs, patience: float = 0.0
    ) -> bool:
        """Send `Working`. False if there is no control channel, or no need to send it."""
        context, queue = self._context, subscription.queue
        if not (self.can_speak and (context.options.has_handler or proofs.round_trip > NEAR)):
            return False
        patience = max(patience, proofs.lease.term, _patience_in(self._announced, turn))
        self._announced[queue] = turn.origin, patience
        word = Working(queue, subscription.tag, context.identity.id, patience, proofs.round_trip)
        context.do(Send(word, subscription.topics))
        return True

    def has_announced(self, turn: Turn) -> bool:
        return _patience_in(self._announced, turn) > 0

    def ask_for_patience(self, subscription: Subscription, turn: Turn, proofs: Proofs) -> float:
        """Proofs are late, so ask successors to wait longer. Returns the wait that is confirmed."""
        if _patience_in(self._announced, turn) < SPLIT_HORIZON:
            self._say_working(subscription, turn, proofs, SPLIT_HORIZON)
        # If this turn has not sent `Working`, no successor waits for it in any case.
        return _patience_in(self._echoed, turn) if self.has_announced(turn) else SPLIT_HORIZON

    def say_stopped(self, subscription: Subscription) -> None:
        turn = subscription.turn
        if turn and (turn.claimed is not None or self.has_announced(turn)):
            word = Stopped(subscription.queue, subscription.tag)
            self._note_stopped(word)
            self._context.do(Send(word, subscription.topics))


def _reconsider(turn: Turn | None, *stages: Stage) -> None:
    if turn and turn.stage in stages:
        turn.wait_for_predecessor()


def _patience_in(words: dict[str, tuple[TurnId, float]], turn: Turn) -> float:
    """How long this turn's `Working` asked successors to wait, or 0 if there is none."""
    origin, patience = words.get(turn.origin.queue, (None, 0.0))
    return patience if origin is turn.origin else 0.0
