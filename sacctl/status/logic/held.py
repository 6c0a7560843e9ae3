"""A queue's held messages, according to the worker that has read `QUEUE.held`, or the broker."""

from sacctl.base.errors import Unknown
from sacctl.base.text import shorten
from sacctl.rabbit.protocol import HeldKey, HeldKeys, Loss, Report
from sacctl.rabbit.queues import held_name
from sacctl.rabbit.statistics import Counts
from sacctl.status.logic.evidence import Evidence
from sacctl.status.logic.status import Consumer, Held

TIME_TO_READ = 3.0
"""How long to wait for word from a worker that has just got `QUEUE.held`, or just emptied it."""
SECOND_LOOK = 0.1


def held_of(evidence: Evidence, active: Consumer | None) -> Held | None:
    """None only if surely nothing is held."""
    told = [(report, keys) for report, keys in holders(evidence) if keys.is_known]
    # A worker that reports no keys may have looked long ago, so only the mark can say "none".
    if readers := [(report, keys) for report, keys in told if keys.keys or keys.loss]:
        readers.sort(key=lambda pair: not active or pair[0].worker.id != active.worker_id)
        return _by_worker(readers[0][1], is_alone=len(readers) == 1)
    marked, name = is_marked(evidence), held_name(evidence.queue.holds_for or evidence.queue.name)
    copies = _copies(evidence)
    if marked is None:
        why = "sacctl cannot read the exchange that marks a queue with held keys"
        return None if evidence.aside.exists is False else Held(doubt=why)
    if not marked:
        # Copies outlast a mark that somebody has deleted, and the next reader goes by them.
        is_unread = copies and not holders(evidence) and not _has_reader(evidence)
        return (
            Held(doubt=f"'{name}' has messages, but the queue is not marked as having held keys")
            if is_unread
            else None
        )
    if evidence.aside.exists is False:
        doubt = f"the queue is marked as having held keys, but '{name}' is gone"
        return Held(doubt=doubt, loss=None if holders(evidence) else Loss(None, None))
    listed = evidence.aside.statistics
    has_answered = listed is not None and not (listed.is_down or listed.leader_is_down)
    if has_answered and evidence.aside.counts == Counts(0, 0) and not holders(evidence):
        doubt = f"the queue is marked as having held keys, but '{name}' is empty"
        return Held(doubt=doubt, loss=Loss(None, None))
    if active and any(report.worker.id == active.worker_id for report, _ in told):
        return Held(doubt=f"the queue is marked as having held keys, but {active.name} has none")
    if not copies:
        return Held(
            doubt=f"the queue is marked as having held keys, and '{name}' cannot be counted"
        )
    return Held(messages=copies)


def unknown_of(held: Held | None) -> list[str]:
    return [f"whether messages are held: {held.doubt}"] if held and held.doubt else []


def holders(evidence: Evidence) -> list[tuple[Report, HeldKeys]]:
    """The workers in line that have `--hold`."""
    seated = ((each.report, each.seat(evidence.queue.name)) for each in evidence.answers or [])
    return [(report, seat.held_keys) for report, seat in seated if seat and seat.held_keys]


def is_marked(evidence: Evidence) -> bool | None:
    if evidence.aside.is_marked is not None:
        return evidence.aside.is_marked
    reports = (answer.report for answer in evidence.answers or [])
    return any(evidence.queue.name in report.kept_out for report in reports) or None


def is_named(held: HeldKey) -> bool:
    """Whether the key is given in full, unlike a long one or one held under another `--key`."""
    is_shortened = held.key.endswith("...") and shorten(held.key + " ") == held.key
    return bool(held.key) and not is_shortened


def state_of(held: HeldKey) -> str:
    if held.cause in (None, "untried"):
        return "failing" if held.last_error else "being tried"
    return "incomplete" if held.cause == "missing" else str(held.cause)


def may_be_told_soon(evidence: Evidence, held: Held | None) -> bool:
    if held and held.loss and held.doubt:  # A worker may have tidied up between two of our reads.
        return evidence.looked < SECOND_LOOK
    is_untold = held is not None and held.key_count is None and bool(holders(evidence))
    return is_untold and evidence.looked < TIME_TO_READ


def _by_worker(told: HeldKeys, is_alone: bool) -> Held:
    are_named = len(told.oldest) == told.keys and not told.loss and all(map(is_named, told.oldest))
    return Held(
        keys=told.oldest,
        is_whole=is_alone and are_named,
        key_count=told.keys,
        messages=told.messages,
        size=told.size,
        oldest_age=max((each.age for each in told.oldest), default=None),
        causes=told.causes,
        loss=told.loss,
    )


def _has_reader(evidence: Evidence) -> bool:
    live, statistics = evidence.aside.counts, evidence.aside.statistics
    return bool(
        statistics and statistics.consumers if isinstance(live, Unknown) else live.consumers
    )


def _copies(evidence: Evidence) -> int | None:
    """Roughly how many copies `QUEUE.held` has: all of its messages but anchor and commit."""
    live, statistics = evidence.aside.counts, evidence.aside.statistics
    if not isinstance(live, Unknown) and not live.consumers:
        return _less_records(live.ready)
    if statistics is None or statistics.ready is None or statistics.unacked is None:
        return None
    return _less_records(statistics.ready + statistics.unacked)


def _less_records(messages: int) -> int:
    return max(1, messages - 2) if messages > 1 else 0  # 0.3.0 writes no anchor.
