"""When a successor may start, by what workers tell each other of who is at work.

RabbitMQ promotes a standby before the old consumer can have heard of it. So a worker says when it
starts on a queue and when it has stopped, and its successor waits for that word.
"""

from sacctl.core.identity import parse_identity
from sacctl.core.protocol import Promoted, Stopped, Takeover, Working, address_of, durable_topic
from sacctl.core.working.events import ControlChanged
from sacctl.core.working.fence import Fence
from sacctl.core.working.orders import Send
from sacctl.core.working.rules import Rules
from sacctl.core.working.turn import Orders, Turn

WORD_LASTS = 2.0
"""After that, another library's consumer may have come and gone."""
GREETING = 1.0
"""How long a distant worker may take to tell a newcomer that it is at work."""
NEAR = 0.01
"""With a shorter round trip and no handler, a worker stops before its successor could ask."""
ECHO_PATIENCE = 0.25
FIRST_QUESTION, LAST_QUESTION = 0.01, 1.0


class Succession:
    def __init__(self, worker_id: str, rules: Rules) -> None:
        self.can_speak = False
        self._id, self._rules = worker_id, rules
        self._holders: dict[str, Working] = {}
        self._vanished_at: dict[str, float] = {}
        self._stopped_at: dict[str, float] = {}
        self._up_to_date: set[str] = set()
        self._greeted_until = 0.0
        self._absentees_since: float | None = None

    def begin_listening(self, opened: ControlChanged, now: float) -> None:
        self._up_to_date.clear()
        self._stopped_at.clear()
        is_careful = self._rules.takeover_delay > 0
        self._greeted_until = now + GREETING if opened.has_company and is_careful else 0.0
        self._absentees_since = now if opened.has_absentees and is_careful else None

    def note_listed(self, queue: str, tag: str, term: float) -> None:
        """A frozen worker cannot tell a newcomer of itself, but the statistics can."""
        worker = parse_identity(tag)
        may_ask = self.can_speak and self._rules.has_handler
        if worker and worker.id != self._id and may_ask and queue not in self._up_to_date:
            self._forget(queue)
            self._holders[queue] = Working(queue, tag, worker.id, term, 0.0)

    def take_over(self, turn: Turn, fence: Fence, now: float) -> Orders:
        """Clear a turn that has had its first delivery, or pause it."""
        assert turn.promoted is not None
        wait = self._free_at(turn.queue, turn.promoted) - now
        absentees_may_work = 0.0
        if turn.queue not in self._up_to_date:
            if self._absentees_since is not None:
                absentees_may_work = self._absentees_since + fence.lease.term - now
            wait = max(wait, self._greeted_until - now, absentees_may_work)
        # A predecessor that returned nothing was at work on nothing.
        if wait <= 0 or not turn.window.oldest.redelivered:
            self._forget(turn.queue)
            self._up_to_date.add(turn.queue)
            turn.is_cleared = True
            # Our own successor has to know of us before we start. The echo shows that it does.
            word = self.announce(turn, fence)
            turn.unheard_since = now if word else None
            patience = ECHO_PATIENCE + 2 * fence.round_trip
            if turn.window.oldest.redelivered:
                # With no echo we may be deaf, and only a lease has surely stopped the predecessor.
                patience = max(patience, turn.promoted + fence.lease.term - now)
            return (*word, turn.pause(patience, now)) if word else ()
        holder = self._holders.get(turn.queue)
        if absentees_may_work > 0:
            question = Send(Promoted(turn.queue, turn.tag), [*map(durable_topic, turn.topics)])
        elif holder and turn.queue not in self._vanished_at:
            question = Send(Takeover(turn.queue, holder.tag), [address_of(holder.worker)])
        else:
            return (turn.pause(wait, now),)
        # Often again near the end, when a link that returns could still renew the holder's lease.
        again = min(wait, LAST_QUESTION, max(FIRST_QUESTION, min(now - turn.promoted, wait) / 2))
        return question, turn.pause(again, now)

    def announce(self, turn: Turn, fence: Fence) -> Orders:
        if not (self.can_speak and (self._rules.has_handler or fence.round_trip > NEAR)):
            return ()
        turn.is_announced = True
        word = Working(turn.queue, turn.tag, self._id, fence.lease.term, fence.round_trip)
        return (Send(word, turn.topics),)

    def note_working(self, notice: Working) -> None:
        self._forget(notice.queue)
        self._holders[notice.queue] = notice
        self._up_to_date.add(notice.queue)

    def note_stopped(self, notice: Stopped, now: float) -> None:
        if self._holders.get(notice.queue, notice).tag == notice.tag:
            self._forget(notice.queue)
            self._stopped_at[notice.queue] = now

    def note_vanished(self, question: Takeover, now: float) -> None:
        if (holder := self._holders.get(question.queue)) and holder.tag == question.tag:
            self._vanished_at.setdefault(question.queue, now)

    def _forget(self, queue: str) -> None:
        for table in self._holders, self._vanished_at, self._stopped_at:
            table.pop(queue, None)

    def _free_at(self, queue: str, promoted: float) -> float:
        """When the predecessor can be taken to have stopped, unless more is heard before."""
        delay = self._rules.takeover_delay
        if holder := self._holders.get(queue):
            if queue not in self._vanished_at:
                return promoted + holder.term
            return max(promoted, self._vanished_at[queue]) + delay + holder.round_trip
        if queue in self._stopped_at and self._stopped_at[queue] > promoted - WORD_LASTS:
            return promoted
        return promoted + delay
