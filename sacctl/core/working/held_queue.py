"""One subscription's dealings with `QUEUE.held`: reading it, adding to it, and tidying it.

Every `--hold` worker subscribes to that queue too, and the active one is delivered all of it.
No count and no silence shows that all has come, so a reader publishes a probe, and waits for
that. Under an alarm no probe gets through. Then only the absence of the mark lets a turn start.
"""

from dataclasses import dataclass, field
from math import inf

from sacctl.core.durations import backoff
from sacctl.core.holding import Arrival, Commit, Copy, Probe, sort_out
from sacctl.core.messages import Delivery
from sacctl.core.working import actions, events
from sacctl.core.working.context import Context

PATIENCE = 1.0
"""How long to wait for a write that an alarm may block, where the worker can go on without it."""
PATIENCE_FOR_ROLE = 15.0
"""The extra wait if a probe went to another consumer, which is likely to be on its way out."""
AFTER_FAILURE = 2.0
FIRST_PROBE, LAST_PROBE = 0.25, 30.0
MARK_AGAIN = 5.0
"""How often the mark is set again: a replaced worker's or an operator's removal can land late."""


@dataclass(slots=True)
class News:
    """What an event has brought about."""

    found: list[tuple[int, Copy]] = field(default_factory=list)
    """The copies that the queue had, each with its delivery tag."""
    stored: list[tuple[int, Copy]] = field(default_factory=list)
    """This worker's newly committed copies, whose originals can be acked now."""
    has_failed: bool = False
    """Whether a write failed, so that the messages to be moved stay in the main queue."""
    is_wanted_elsewhere: bool = False
    is_lost: bool = False
    """Whether another consumer has been active on `QUEUE.held` in between."""


@dataclass(slots=True)
class _Write:
    """The write to `QUEUE.held` that is under way."""

    serial: int
    awaited: int
    """How many of its messages have yet to be delivered back."""
    is_probe: bool = False
    is_confirmed: bool = False


class HeldQueue:
    def __init__(self, context: Context, tag: str, author: str, is_quorum: bool) -> None:
        self.is_read = False
        self.on_trial: list[str] = []
        self.obstacle: str | None = None
        """Why the last write failed."""
        self.is_settling = False
        self._context, self._tag, self._author, self._is_quorum = context, tag, author, is_quorum
        self._serial = self._position = self._failures = self._probes = 0
        self._write: _Write | None = None
        self._write_from = 0.0
        # Reading
        self._read_from: int | None = None
        """The first serial that this reading's probes can have. None before any reading."""
        self._arrived: list[Arrival] = []
        self._has_end = False
        self._probe_at = self._trust_at = inf
        # The mark
        self._mark_requests = self._mark_answers = 0
        self._is_marked: bool | None = None
        self._mark_from = self._marked_at = 0.0
        # Writing
        self._upto: dict[str, int] = {}
        self._commits: list[int] = []
        """The delivery tags of the commits that are in the queue."""
        self._committed = 0
        """The serial of our last commit while it is in the queue, and otherwise 0."""
        self._storing: list[tuple[int, Copy]] = []
        self._sync: tuple[int, float] | None = None
        """The serial of the commit that will put our acks on the disk, and when to stop waiting."""

    @property
    def _series(self) -> str:
        return f"{self._author}-{self._failures}"

    @property
    def is_surely_empty(self) -> bool:
        """Whether the missing mark shows that nothing is held, if the queue cannot be read."""
        has_copy = any(isinstance(each.content, Copy) for each in self._arrived)
        return self._knows(is_marked=False) and self._context.now >= self._trust_at and not has_copy

    @property
    def can_store(self) -> bool:
        is_free = self._write is None and self._context.now >= self._write_from
        return is_free and self._committed > 0 and self._is_marked is True

    @property
    def is_tidy(self) -> bool:
        return not (self.is_read and (self._commits or not self._knows(is_marked=False)))

    def _knows(self, is_marked: bool) -> bool:
        return self._is_marked is is_marked and self._mark_answers == self._mark_requests

    # What the subscription asks for

    def read(self) -> None:
        """Find out what `QUEUE.held` has now, even if it was empty at the last reading."""
        now = self._context.now
        if self.is_read or self._read_from is None:
            self.is_read = self._has_end = False
            self._read_from, self._probes, self._committed = self._serial + 1, 0, 0
        self._probe_at, self._trust_at, self._is_marked = now, now + PATIENCE, None
        self._read_mark()

    def store(self, originals: list[Delivery]) -> None:
        """Write copies, if `can_store`. Later `News` has them in `stored`, or `has_failed`."""
        first, self._position = self._position + 1, self._position + len(originals)
        self._send([Copy(self._series, n, each) for n, each in enumerate(originals, first)])

    def ack(self, tags: list[int]) -> None:
        if tags:
            self._context.do(actions.AckHeld(self._tag, tags))

    def settle(self) -> None:
        """Make our acks durable, or their messages could be repeated after later ones."""
        self.is_settling = True
        self._context.do(actions.SettleHeld(self._tag))

    def go_on(self, is_needed: bool, has_messages: bool) -> None:
        """`is_needed`: a key is held or about to be. `has_messages`: live messages wait."""
        now = self._context.now
        if self._sync and (self._committed >= self._sync[0] or now >= self._sync[1]):
            self._sync, self.is_settling = None, False
        may_write = self._write is None and now >= self._write_from
        if not self.is_read:
            if may_write and now >= self._probe_at:
                self._probe_at = inf
                self._send([Probe(self._author, self._serial + 1, has_messages)])
        elif is_needed:
            if may_write and (self._sync or not self._committed):
                self._commit()
            # Mark only after a write has got through, or the mark could keep a successor waiting.
            if self._committed and (not self._is_marked or now >= self._marked_at + MARK_AGAIN):
                self._set_mark(True)
        elif not self._knows(is_marked=False):
            self._set_mark(False)
        elif self._commits and self._write is None:
            self.ack(self._commits)
            self._commits, self._committed, self._upto, self.obstacle = [], 0, {}, None

    def _read_mark(self) -> None:
        self._mark_requests += 1
        self._context.do(actions.ReadHeldMark(self._tag))

    def _set_mark(self, is_marked: bool) -> None:
        if self._mark_answers == self._mark_requests and self._context.now >= self._mark_from:
            self._mark_requests += 1
            self._is_marked = True if is_marked and self._is_marked else None
            self._context.do(actions.SetHeldMark(self._tag, is_marked))

    def _commit(self) -> None:
        upto = self._upto | {copy.series: copy.position for _, copy in self._storing[-1:]}
        self._send([Commit(self._author, self._serial + 1, upto, self.on_trial)])

    def _send(self, contents: list[Copy | Commit | Probe]) -> None:
        self._serial += 1
        is_probe = isinstance(contents[0], Probe)
        self._write = _Write(self._serial, 0 if is_probe else len(contents), is_probe)
        self._context.do(actions.WriteHeld(self._tag, contents))

    # What happens

    def hear(self, event: events.OfHeldQueue) -> News:
        news, now = News(), self._context.now
        match event:
            case events.HeldArrived(_, arrivals):
                if self._read_from is None:
                    self.read()
                elif self._probes:  # Our probe may yet follow these.
                    self._probe_at = max(self._probe_at, now + PATIENCE)
                for arrival in arrivals:
                    self._take(arrival, news)
            case events.HeldWritten(_, None) if self._write:
                self._write.is_confirmed = True
            case events.HeldWritten(_, str(cause)):
                self._fail(cause, news)
            case events.HeldMark(_, is_marked, cause):
                self._mark_answers += 1
                self._is_marked, self._marked_at = is_marked, now
                if cause:
                    self.obstacle, self._mark_from = cause, now + AFTER_FAILURE
            case events.HeldSettled() if self._is_quorum:
                self.is_settling = False
            case events.HeldSettled():
                # A classic queue stores acks when it likes, or along with a confirmed message.
                self._sync = self._serial + 1, now + PATIENCE
        if self._write and self._write.is_confirmed and not self._write.awaited:
            self._written(self._write, news)
        if self._has_end and not self.is_read and self._mark_answers == self._mark_requests:
            self._finish_reading(news)
        return news

    def _take(self, arrival: Arrival, news: News) -> None:
        content, write = arrival.content, self._write
        news.is_lost |= arrival.redelivered and self._has_end
        if isinstance(content, Probe):
            self.ack([arrival.tag])
            self._take_probe(content, arrival.redelivered, news)
        elif isinstance(content, Commit) and write and self._is_ours(content, write):
            self._commits.append(arrival.tag)
            self._upto, write.awaited = content.upto, 0
        elif not self._has_end:
            self._arrived.append(arrival)
        elif arrival.redelivered:
            return  # The copy may count, and is for our successor to judge.
        elif isinstance(content, Copy) and write and content.series == self._series:
            self._storing.append((arrival.tag, content))
            write.awaited -= 1
        else:
            self.ack([arrival.tag])  # It came late, from a replaced worker or a failed write.

    def _is_ours(self, commit: Commit, write: _Write) -> bool:
        return (commit.author, commit.serial) == (self._author, write.serial)

    def _take_probe(self, probe: Probe, redelivered: bool, news: News) -> None:
        if probe.author != self._author:
            news.is_wanted_elsewhere |= probe.has_messages and not redelivered
        elif redelivered:  # The previous reader may have had more, which comes behind the probe.
            self._probe_at = self._context.now
        elif probe.serial >= (self._read_from or inf) and not self._has_end:
            self._has_end = True
            if self._arrived:  # The previous reader may have changed the mark since we looked.
                self._read_mark()

    def _finish_reading(self, news: News) -> None:
        arrived, self._arrived, self.is_read = self._arrived, [], True
        news.found, void = sort_out(arrived, self._is_marked is not False)
        self.ack(void)
        self._upto = {copy.series: copy.position for _, copy in news.found}
        self._position = max([self._position, *self._upto.values()])
        self.on_trial, self.obstacle = [], None
        for each in arrived:
            if isinstance(each.content, Commit):
                self._commits.append(each.tag)
                self.on_trial = each.content.on_trial

    def _written(self, write: _Write, news: News) -> None:
        self._write = None
        if write.is_probe:
            if not self._probes and self._context.now < self._trust_at:
                self._trust_at += PATIENCE_FOR_ROLE
            self._probes += 1
            again = self._context.now + backoff(self._probes, FIRST_PROBE, LAST_PROBE)
            self._probe_at = min(self._probe_at, again)
        elif self._storing and self._upto.get(self._series, 0) < self._position:
            self._commit()
        elif self.is_read:
            self.ack(self._commits[:-1])
            self._commits, self._committed = self._commits[-1:], write.serial
            news.stored, self._storing, self.obstacle = self._storing, [], None

    def _fail(self, cause: str, news: News) -> None:
        """Give up a failed write. Only some of its copies may have arrived, so none may count."""
        now = self._context.now
        self.ack([tag for tag, _ in self._storing])
        self._failures += 1
        self._write, self._storing, self._committed, self.obstacle = None, [], 0, cause
        self._write_from = self._probe_at = now + AFTER_FAILURE
        news.has_failed = True
