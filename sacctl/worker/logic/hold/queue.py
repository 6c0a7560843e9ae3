"""One subscription's use of `QUEUE.held`: reading it, writing to it, and cleaning it up.

Every `--hold` worker subscribes to that queue too, and the active one is delivered all of it.
Neither a count nor a silence proves that everything has arrived, so a reader publishes a probe and
waits for it to come back. An alarm blocks the probe, and then a turn starts only if the mark of
held keys is absent. `rabbit.held_records` explains copies, commits and anchors.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import count
from math import inf

from sacctl.base.durations import backoff
from sacctl.rabbit.held_records import Arrival, Commit, Copy, Probe, sort_out
from sacctl.rabbit.messages import Delivery
from sacctl.rabbit.protocol import Loss
from sacctl.rabbit.returns import LARGEST_PREFETCH
from sacctl.worker.logic import actions, events
from sacctl.worker.logic.context import Context
from sacctl.worker.logic.hold.fairness import Allowance
from sacctl.worker.logic.hold.ledger import Ledger
from sacctl.worker.logic.hold.watch import LONG_POLL, Mark, Settings

FIRST_ID = 2**62
"""Held messages are numbered from here, so that none has the delivery tag of a live one."""
BLOCKED_WRITE_WAIT = 1.0
"""How long to wait for a write that an alarm may block, where the worker can go on without it."""
PATIENCE_FOR_ROLE = 15.0
"""The extra wait if a probe went to another consumer, which is likely to be on its way out."""
AFTER_FAILURE = 2.0
FIRST_PROBE, LAST_PROBE = 0.25, 30.0
MOST_UNANSWERED_PROBES = 7
"""After this many probes, about 15 s, our subscription may be to a queue that has been deleted."""
COMMIT_AGAIN = 1.0
"""How often to commit again as copies finish, so that they are not later reported as lost."""
MOST_RENEWED = LARGEST_PREFETCH // 2 - 100
"""While copies are rewritten, the old and the new ones have to fit into the prefetch together."""


@dataclass(slots=True)
class News:
    """What an event on `QUEUE.held` means for the subscription."""

    found: list[Delivery] | None = None
    """The held messages, if a read has just found held keys or a loss."""
    stored: list[Delivery] = field(default_factory=list)
    """This worker's newly committed copies, whose originals can be acked now."""
    has_failed: bool = False
    """Whether a write failed, so that the messages to be moved stay in the main queue."""
    is_wanted_elsewhere: bool = False
    is_outdated: bool = False
    """Whether another consumer has been active on `QUEUE.held`, or a shovel has added to it."""


@dataclass(slots=True)
class _Write:
    """The write to `QUEUE.held` that is under way."""

    serial: int
    contents: list[Copy] | list[Commit] | list[Probe]
    tags: list[int] = field(default_factory=list)
    """The delivery tags of the contents that have come back so far."""
    is_confirmed: bool = False
    is_abandoned: bool = False


class HeldQueue:
    def __init__(self, context: Context, tag: str, author: str, is_quorum: bool) -> None:
        self.is_read = False
        self.is_gone = False
        """Whether the queue has been deleted, so that only this worker has the held messages."""
        self.may_expire = False
        """Whether copies may have been written under a TTL, which they keep if it is lifted."""
        self.loss: Loss | None = None
        self.other_key: str | None = None
        """The `--key` that the messages were held under, if it is not ours. Empty if unknown."""
        self.ledger, self.allowance = Ledger(author), Allowance(context)
        self.settings, self._mark = Settings(context, tag), Mark(context, tag)
        self._context, self._tag, self._author, self._is_quorum = context, tag, author, is_quorum
        self._serial = self._series = self._probes = self._settles = 0
        self._ids = count(FIRST_ID)
        self._write: _Write | None = None
        self._write_from = self._written_at = 0.0
        self._failure: str | None = None
        # Reading
        self._read_from: int | None = None
        """Probes with a lower serial belong to an earlier read. None until a read has begun."""
        self._arrived: list[Arrival] = []
        self._has_end = self._has_role = self.is_reading_copies = False
        self._probe_at = self._trust_at = inf
        # Writing
        self._committed: Commit | None = None
        """Our last commit, while it is in the queue."""
        self._committed_at = 0.0
        self._storing: list[tuple[int, Copy]] = []
        self._is_renewing = self._must_commit = False
        self._sync: tuple[int, float] | None = None
        """The serial of the write that will put our acks on the disk, and when to stop waiting."""

    @property
    def obstacle(self) -> str | None:
        return self._failure or self._mark.failure or self.settings.risk

    @property
    def is_surely_empty(self) -> bool:
        """Whether we may skip the read, as the probe is late and the mark shows nothing is held."""
        has_waited = self._context.now >= self._trust_at
        has_copies = self.is_reading_copies or self.other_key is not None or len(self.ledger)
        return self._mark.is_surely(False) and has_waited and not has_copies

    @property
    def is_settling(self) -> bool:
        """Whether our acks are not yet durable, so that a finished message could be redelivered."""
        return bool(self._settles or self._sync or self.is_gone or self._is_renewing)

    @property
    def is_stopped(self) -> bool:
        """Whether messages of unknown keys are lost. We then write nothing that could hide it."""
        return self.loss is not None and self.loss.keys is None

    @property
    def can_store(self) -> bool:
        return self._can_add and self.settings.are_safe and not self._must_renew

    @property
    def is_busy(self) -> bool:
        """Whether leaving now could lose messages, or leave the mark with nothing held."""
        if not self.is_read or self.is_stopped:
            return self.is_reading_copies or self.is_gone
        if len(self.ledger) or self.loss:
            is_undecided = self.ledger.returns > 0 and not self.settings.are_read
            return self._must_commit or self._must_renew or is_undecided
        return self.ledger.has_commits or not self._mark.is_surely(False)

    @property
    def _may_write(self) -> bool:
        return self._write is None and self._context.now >= self._write_from

    @property
    def _can_add(self) -> bool:
        return self._may_write and self._committed is not None and self._mark.is_set is True

    @property
    def _must_renew(self) -> bool:
        """Whether to rewrite all copies, as they are gone, or risk a delivery limit or a TTL."""
        ledger, settings = self.ledger, self.settings
        is_at_risk = (ledger.returns > 0 and settings.may_limit) or self.may_expire
        can_renew = len(ledger) <= MOST_RENEWED and not settings.may_expire
        return bool(len(ledger)) and (self.is_gone or (is_at_risk and can_renew))

    # What the subscription asks for

    def read(self) -> None:
        """Find out what `QUEUE.held` has now, even if it was empty at the last reading."""
        now = self._context.now
        if self.is_read or self._read_from is None:
            self.is_read = self._has_end = False
            self._read_from, self._probes, self._committed = self._serial + 1, 0, None
        self._probe_at, self._trust_at = now, now + BLOCKED_WRITE_WAIT
        self._mark.read(forget=True)

    def store(self, originals: list[Delivery]) -> None:
        """Write copies, if `can_store`. Later `News` has them in `stored`, or `has_failed`."""
        self._send_copies(replace(each, tag=next(self._ids), is_held=True) for each in originals)

    def remove(self, finished: list[Delivery]) -> None:
        self._ack(self.ledger.remove(finished))

    def settle(self) -> None:
        """Make our acks durable, or their messages could be repeated after later ones."""
        if self.is_read:
            self._settles += 1
            self._context.do(actions.SettleHeld(self._tag))

    def accept_loss(self) -> None:
        self.loss, self._committed, self._must_commit = None, None, True

    def go_on(self, held: Iterable[Delivery], is_needed: bool, has_messages: bool) -> None:
        """`is_needed`: a key is held or about to be. `has_messages`: live messages wait."""
        now = self._context.now
        if self._sync and now >= self._sync[1]:
            self._sync = None
        if self.other_key is not None:
            return
        if not self.is_read:
            if self._has_end and self._mark.failure:
                self._mark.read_again()
            is_wanted = has_messages or self.is_gone or self._has_role or not self._probes
            if self._may_write and now >= self._probe_at and is_wanted:
                self._probe_at = inf
                if self._probes >= MOST_UNANSWERED_PROBES and not self._has_role:
                    self._probes = 1
                    self._context.do(actions.RejoinHeld(self._tag))
                else:
                    is_urgent = has_messages or self.is_gone
                    self._send([Probe(self._author, self._serial + 1, is_urgent)])
            return
        self._ack(self.ledger.late_strays(now))
        self.is_gone &= bool(len(self.ledger)) or self._is_renewing
        if is_needed:
            self.settings.refresh(self.ledger.position)
            self._keep_up(held)
        elif not self._mark.is_surely(False):
            self._mark.change(False)
        elif self.ledger.has_commits and self._write is None:
            self._ack(self.ledger.clear_commits())
            self._committed = self._failure = None
            self._must_commit = self.may_expire = False
            self.settings.forget()

    def _keep_up(self, held: Iterable[Delivery]) -> None:
        now, committed, ledger = self._context.now, self._committed, self.ledger
        is_due = now >= self._committed_at + COMMIT_AGAIN
        is_outdated = not committed or (is_due and committed.messages > len(ledger))
        if self._may_write and not self.is_stopped:
            if self._must_renew and not (committed and ledger.has_new_anchor):
                self._commit(with_anchor=True)
            elif self._must_renew and self._can_add:
                self._is_renewing, self._series = True, self._series + 1
                self._send_copies(held)
            # Wait for safe settings, as a commit that expired would look like a loss.
            elif self._must_commit or (is_outdated and self.settings.are_safe):
                self._commit()
            # A quorum queue deleted while it has no leader sends no cancel. A probe detects that.
            elif self._sync or (self._is_quorum and now >= self._written_at + LONG_POLL):
                self._send([Probe(self._author, self._serial + 1)])
        # Set the mark only after a write succeeds, or under an alarm it would block a successor.
        if (ledger.has_commits and (committed or len(ledger))) or self.is_stopped:
            self._mark.keep_set()

    def _ack(self, tags: list[int]) -> None:
        if tags:
            self._context.do(actions.AckHeld(self._tag, tags))

    def _send_copies(self, messages: Iterable[Delivery]) -> None:
        series, fields = f"{self._author}-{self._series}", self._context.options.key
        numbered = enumerate(messages, self.ledger.position + 1)
        copies = [Copy(series, position, each, fields) for position, each in numbered]
        self.ledger.position += len(copies)
        self._send(copies)

    def _commit(self, with_anchor: bool = False) -> None:
        new, serial = [copy for _, copy in self._storing], self._serial + 1
        *anchor, commit = self.ledger.commit(serial, new, self._is_renewing, with_anchor)
        commit.lost = self.loss.keys or {} if self.loss else {}
        commit.allowance = round(self.allowance.left)
        self._send([*anchor, commit])

    def _send(self, contents: list[Copy] | list[Commit] | list[Probe]) -> None:
        self._serial += 1
        self._write, self._written_at = _Write(self._serial, contents), self._context.now
        self._context.do(actions.WriteHeld(self._tag, contents, self.is_read))

    # What happens

    def hear(self, event: events.OfHeldQueue) -> News:
        news, now, write = News(), self._context.now, self._write
        match event:
            case events.HeldArrived(_, arrivals):
                if self._read_from is None:
                    self.read()
                elif self._probes:  # Put off the next probe, as ours may be behind these.
                    self._probe_at = now + BLOCKED_WRITE_WAIT * self._has_role
                self._has_role = True
                for arrival in arrivals:
                    self._take(arrival, news)
            case events.HeldWritten(_, cause) if write and (cause or write.is_abandoned):
                self._fail(write, cause, news)
            case events.HeldWritten() if write:
                write.is_confirmed = True
                if self._sync and write.serial >= self._sync[0]:
                    self._sync = None
            case events.HeldMark():
                self._mark.hear(event)
            case events.HeldInspected():
                self.settings.hear(event)
                self.may_expire |= event.may_expire and bool(len(self.ledger) or self._write)
            case events.HeldSettled():
                self._settles -= 1
                # A classic queue writes acks to disk lazily. A confirmed publish forces that.
                self._sync = (
                    None if self._is_quorum else (self._serial + 1, now + BLOCKED_WRITE_WAIT)
                )
            case events.HeldCancelled() if self.is_read or self.is_gone:
                self._begin_again(news)
            case events.HeldCancelled():
                news.is_outdated = True
            case events.HeldRejoined():
                self.read()
        if (write := self._write) and write.is_confirmed:
            self._go_on_writing(write, news)
        if self._has_end and not self.is_read and self.other_key is None and self._mark.is_known:
            self._finish_reading(news)
        return news

    def _begin_again(self, news: News) -> None:
        self.ledger.forget_tags()
        self._storing, self._arrived, self._committed = [], [], None
        self._must_commit = self.loss is not None
        if write := self._write:
            write.is_abandoned, write.tags = True, []
            if write.is_confirmed:
                self._fail(write, None, news)
        self.is_gone, self.is_read, self._has_end = True, False, False
        self._read_from, self._probe_at = None, inf
        self._context.do(actions.RejoinHeld(self._tag))

    def _take(self, arrival: Arrival, news: News) -> None:
        content, write = arrival.content, self._write
        news.is_outdated |= arrival.redelivered and self._has_end
        if isinstance(content, Probe):
            self._ack([arrival.tag])
            self._take_probe(content, arrival.redelivered, news)
        elif write and not write.is_abandoned and _is_next(content, write):
            write.tags.append(arrival.tag)
        elif not (self.is_read or self._has_end):
            self._arrived.append(arrival)
            self.is_reading_copies |= isinstance(content, Copy)
        elif arrival.redelivered:
            return  # It may be a committed copy, so leave it unacked for our successor.
        elif not self.is_read:
            self._arrived.append(arrival)
        elif isinstance(content, Copy):
            self._ack(self.ledger.take_uncounted(arrival, self._context.now))
        elif self.ledger.counts_a_stray(content):
            # A worker commits only copies that it was delivered, so these came from a shovel.
            news.is_outdated = True
        else:
            self._ack([arrival.tag])  # It came late, from a replaced worker or a failed write.

    def _take_probe(self, probe: Probe, redelivered: bool, news: News) -> None:
        if probe.author != self._author:
            news.is_wanted_elsewhere |= probe.has_messages and not redelivered
        elif redelivered:  # More returned messages may follow this probe, so send a new one.
            self._probe_at = self._context.now
        elif probe.serial >= (self._read_from or inf) and not self._has_end:
            self._has_end = True
            if self._arrived or not self._mark.is_surely(False):
                self._mark.read()  # The previous reader may have changed it since we looked.

    def _finish_reading(self, news: News) -> None:
        arrived, is_marked = self._arrived, self._mark.is_surely(True)
        found, fields = sort_out(arrived, is_marked and not self.is_gone), self._context.options.key
        self._arrived, self.is_reading_copies, self._failure = [], False, None
        if self.is_gone and found.counted:  # It was not deleted, and may have had another reader.
            news.is_outdated = True
            return
        for _, copy in found.counted:
            copy.message.tag, copy.message.is_held = next(self._ids), True
            if copy.series == found.counted[-1][1].series and copy.key_fields != fields:
                self.other_key = ",".join(copy.key_fields or ())
        if self.other_key is not None:
            return
        self.is_read = True
        self._ack(self.ledger.take_over(found, is_marked, self._context.now))
        self.ledger.returns = max((each.returns for each in arrived), default=0)
        if not self.is_gone and (found.counted or found.loss):
            self.loss, news.found = found.loss, [copy.message for _, copy in found.counted]
            self._must_commit = self.loss is not None
            if found.commits and (left := found.commits[-1][1].allowance) is not None:
                self.allowance.renew(left)

    def _go_on_writing(self, write: _Write, news: News) -> None:
        now, last = self._context.now, write.contents[-1]
        if isinstance(last, Probe):
            if not self._probes and now < self._trust_at:
                self._trust_at += PATIENCE_FOR_ROLE
            self._write, self._failure, self._probes = None, None, self._probes + 1
            again = now + backoff(self._probes, FIRST_PROBE, LAST_PROBE)
            self._probe_at = min(self._probe_at, again)
        elif len(write.tags) < len(write.contents):
            return
        elif isinstance(last, Copy):
            copies = (each for each in write.contents if isinstance(each, Copy))
            self._storing = list(zip(write.tags, copies, strict=True))
            self._commit()
        else:
            self._end_commit(write, last, news)

    def _end_commit(self, write: _Write, commit: Commit, news: News) -> None:
        commits = (each for each in write.contents if isinstance(each, Commit))
        written = list(zip(write.tags, commits, strict=True))
        stored, is_renewal = self._storing, self._is_renewing
        self._write, self._storing, self._is_renewing, self._failure = None, [], False, None
        if not self.is_read:
            self._arrived += [Arrival(tag, False, each) for tag, each in written]
            return
        self._ack(self.ledger.committed(written, stored, is_renewal))
        self._committed, self._committed_at = commit, self._context.now
        self._must_commit = commit.lost != ((self.loss and self.loss.keys) or {})
        if is_renewal:
            self.is_gone, self.may_expire = False, self.settings.may_expire
            self.settle()
        else:
            news.stored = [copy.message for _, copy in stored]

    def _fail(self, write: _Write, cause: str | None, news: News) -> None:
        """Abandon a write. Only some of its copies may have arrived, so no commit may count any."""
        if void := [*(tag for tag, _ in self._storing), *write.tags]:
            self._ack(void)
            self.settle()
        self._series += 1
        self._write, self._storing, self._committed, self._is_renewing = None, [], None, False
        news.has_failed = True
        if not write.is_abandoned:
            self._failure = cause
            self._write_from = self._probe_at = self._context.now + AFTER_FAILURE


def _is_next(content: Copy | Commit, write: _Write) -> bool:
    """Whether this is the write's next message coming back."""
    awaited = write.contents[min(len(write.tags), len(write.contents) - 1)]
    if isinstance(content, Commit):
        return content == awaited
    return isinstance(awaited, Copy) and content.series == awaited.series
