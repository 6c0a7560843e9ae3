"""A queue's held messages, as its workers or the broker report them, and findings about them."""

from collections.abc import Iterator

from sacctl.base.durations import format_duration
from sacctl.base.errors import Unknown
from sacctl.base.text import counted, shell_line, shorten
from sacctl.rabbit.behaviour import Behaviour
from sacctl.rabbit.findings import Finding, Severity, advice, command
from sacctl.rabbit.held_records import losing_settings
from sacctl.rabbit.protocol import HeldKey, HeldKeys, Loss, Report
from sacctl.rabbit.queues import held_name
from sacctl.rabbit.statistics import Counts
from sacctl.status.logic.evidence import Evidence
from sacctl.status.logic.progress import ADD_HOLD, could_hold, cut_off
from sacctl.status.logic.status import Consumer, Held, Status

TIME_TO_READ = 3.0
"""How long to wait for a worker that has just begun to read `QUEUE.held`, or just emptied it."""
_SECOND_LOOK = 0.1
_DEPLOY = "deploy the fix"
_IS_MARKED = "the queue is marked as having held keys"


def held_of(evidence: Evidence, active: Consumer | None) -> Held | None:
    """Return what is or may be held, or None if it is certain that nothing is."""
    told = [(report, keys) for report, keys in holders(evidence) if keys.is_known]
    # A worker that reports no keys may have looked long ago, so only the mark can say "none".
    if readers := [(report, keys) for report, keys in told if keys.keys or keys.loss]:
        readers.sort(key=lambda pair: not active or pair[0].worker.id != active.worker_id)
        return _by_worker(readers[0][1], is_alone=len(readers) == 1)
    marked, name = is_marked(evidence), held_name(evidence.queue.holds_for or evidence.queue.name)
    copies = _copies(evidence)
    if marked is None:
        why = "sacctl cannot read the exchange that marks a queue with held keys"
        return None if evidence.held_queue.exists is False else Held(doubt=why)
    if not marked:
        # If somebody has deleted the mark, the next worker to read the copies still holds them.
        is_unread = copies and not holders(evidence) and not _has_reader(evidence)
        doubt = f"'{name}' has messages, but the queue is not marked as having held keys"
        return Held(doubt=doubt) if is_unread else None
    if evidence.held_queue.exists is False:
        doubt = f"{_IS_MARKED}, but '{name}' is gone"
        return Held(doubt=doubt, loss=None if holders(evidence) else Loss(None, None))
    listed = evidence.held_queue.statistics
    has_answered = listed is not None and not (listed.is_down or listed.leader_is_down)
    if has_answered and evidence.held_queue.counts == Counts(0, 0) and not holders(evidence):
        return Held(doubt=f"{_IS_MARKED}, but '{name}' is empty", loss=Loss(None, None))
    if active and _has_read_held_queue(evidence, active):
        return Held(doubt=f"{_IS_MARKED}, but {active.name} has none")
    if not copies:
        return Held(doubt=f"{_IS_MARKED}, and '{name}' cannot be counted")
    return Held(messages=copies)


def holders(evidence: Evidence) -> list[tuple[Report, HeldKeys]]:
    """The workers in line that have `--hold`."""
    seated = ((each.report, each.seat(evidence.queue.name)) for each in evidence.answers or [])
    return [(report, seat.held_keys) for report, seat in seated if seat and seat.held_keys]


def is_marked(evidence: Evidence) -> bool | None:
    if evidence.held_queue.is_marked is not None:
        return evidence.held_queue.is_marked
    return any(evidence.queue.name in report.kept_out for report in evidence.reports) or None


def is_named(held: HeldKey) -> bool:
    """Whether the key is given in full, unlike a long one or one held under another `--key`."""
    is_shortened = held.key.endswith("...") and shorten(held.key + " ") == held.key
    return bool(held.key) and not is_shortened


def state_of(held: HeldKey) -> str:
    if held.cause in (None, "untried"):
        return "failing" if held.last_error else "being tried"
    return "incomplete" if held.cause == "missing" else str(held.cause)


def may_be_told_soon(evidence: Evidence, held: Held | None) -> bool:
    """Whether it is worth another look to learn what is held."""
    if held and held.loss and held.doubt:  # A worker may have tidied up between two of our reads.
        return evidence.looked < _SECOND_LOOK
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


def _has_read_held_queue(evidence: Evidence, consumer: Consumer) -> bool:
    readers = (report for report, keys in holders(evidence) if keys.is_known)
    return any(report.worker.id == consumer.worker_id for report in readers)


def _has_reader(evidence: Evidence) -> bool:
    live, statistics = evidence.held_queue.counts, evidence.held_queue.statistics
    return bool(
        statistics and statistics.consumers if isinstance(live, Unknown) else live.consumers
    )


def _copies(evidence: Evidence) -> int | None:
    """Roughly how many copies `QUEUE.held` has: all of its messages but anchor and commit."""
    live, statistics = evidence.held_queue.counts, evidence.held_queue.statistics
    if not isinstance(live, Unknown) and not live.consumers:
        messages = live.ready
    elif statistics is None or statistics.ready is None or statistics.unacked is None:
        return None
    else:
        messages = statistics.ready + statistics.unacked
    return max(1, messages - 2) if messages > 1 else 0  # 0.3.0 writes no anchor.


def held_findings(evidence: Evidence, status: Status, stuck_after: float) -> Iterator[Finding]:
    if owner := evidence.queue.holds_for:
        yield from _of_held_queue(evidence, status, owner)
        return
    losing = _losing(evidence, status)
    if status.held:
        yield from _held(evidence, status, status.held)
    if losing:
        message = f"on '{held_name(status.name)}', {losing.message}; so no more can be held"
        message += ", and restarting the active worker could lose some" * status.is_holding
        yield Finding("held-unsafe", "warning", message, losing.fix)
    yield from _obstacles(evidence, status, losing, stuck_after)
    if status.is_holding or is_marked(evidence) or holders(evidence):
        yield from _others_in_line(evidence, status)
    yield from _pinned_log(evidence, status, stuck_after)


def holding_options(evidence: Evidence, status: Status) -> list[str]:
    """The options that another worker needs in order to take over while keys are held."""
    keys = [report.key for report, _ in holders(evidence)]
    if not (keys or status.is_holding or (status.held and is_marked(evidence) is not None)):
        return []
    fields = next(filter(None, keys), "FIELD").split(",")
    return [*(f"--key={field}" for field in fields), "--hold"]


def _of_held_queue(evidence: Evidence, status: Status, owner: str) -> Iterator[Finding]:
    fix = command("status", evidence.queue, name=owner)
    if (held := status.held) and not held.doubt:
        yield Finding("held", "warning", f"'{owner}' has {held.amount} held here", fix)
    message = (
        f"the workers of '{owner}' keep its held keys here, unacked until they resume, "
        "so this queue needs no consumer of its own"
    )
    yield Finding("held-queue", "note", message, fix)


def _held(evidence: Evidence, status: Status, held: Held) -> Iterator[Finding]:
    if held.loss:
        yield _lost(evidence, status, held.loss)
        return
    if held.doubt:
        is_tidying = status.active and _has_read_held_queue(evidence, status.active)
        if not is_tidying and is_marked(evidence) is not None:
            way = "a worker with --hold finds out, at the latest with its next message"
            yield Finding("held", "warning", f"messages may be held: {held.doubt}", advice(way))
        return
    message = f"'{held_name(status.name)}' has {held.amount}"
    if status.consumers and held.key_count is None:
        message += ", as no worker that has read it answers"
    first = min(held.keys, key=lambda k: (not k.last_error, k.cause != "slow"), default=None)
    if first:
        message += f"; '{shorten(first.key, 80)}' has waited for {format_duration(first.age)}"
        message += f", and is {state_of(first)}"
        message += f": {first.last_error}" if first.last_error else ""
    if held.causes and held.causes.keys() <= {"slow", "resuming"}:
        fix = advice("the other keys go on meanwhile. To shorten the wait, speed that key up")
        yield Finding("held", "note", message, fix)
        return
    key = first.key if first and is_named(first) and first.key.isprintable() else None
    yield Finding("held", "warning", message, _way_to_resume(evidence, status, key))


def _lost(evidence: Evidence, status: Status, loss: Loss) -> Finding:
    accept = command("resume", evidence.queue, "--accept-loss")
    fix = advice(
        "first give them to the handler by hand if you can, as publishing them again puts them "
        f"behind their keys' later messages. Then run: {accept}"
    )
    return Finding("held-lost", "critical", loss.describe(held_name(status.name)), fix)


def _way_to_resume(evidence: Evidence, status: Status, key: str | None) -> str:
    """`key` is a held key that can be typed into a command, or None if there is none."""
    queue, resume = evidence.queue, f"{_DEPLOY}, and they resume by themselves"
    peek = command("peek", queue, *([f"--held={key}"] if key else ["--held", "KEY"]))
    if status.consumers and isinstance(evidence.behaviour.delivery_limit, int):
        # `peek` refuses on such a queue.
        look = f"To see a held message, first lift the delivery limit, and then run: {peek}"
        return advice(f"{resume}. {look}")
    if key:
        return f"{peek}  # then {resume}"
    if status.consumers:
        return advice(f"{resume}. To see a key's first message, run: {peek}")
    start = command("consume", queue, *holding_options(evidence, status))
    return f"{start} -- YOUR-HANDLER  # with the handler mended"


def _losing(evidence: Evidence, status: Status) -> Finding | None:
    """A setting of `QUEUE.held` that could lose messages, unless that queue is out of use."""
    listed = evidence.held_queue.statistics
    if listed is None or not (status.held or listed.consumers or holders(evidence)):
        return None
    behaviour = Behaviour(listed.queue, evidence.broker.version)
    return next(iter(losing_settings(behaviour, evidence.behaviour)), None)


def _obstacles(
    evidence: Evidence, status: Status, losing: Finding | None, stuck_after: float
) -> Iterator[Finding]:
    name = held_name(status.name)
    if evidence.broker.alarms and not holders(evidence) and is_marked(evidence):
        message = (
            f"under the alarm nothing can be moved to '{name}', and a worker that takes over "
            "cannot read it, so then all messages wait"
        )
        fix = advice("end the alarm, and until then do not restart or replace the active worker")
        yield Finding("held-obstacle", "warning", message, fix)
    for report, keys in holders(evidence):
        who = report.worker.name
        seat = next(each for each in report.seats if each.held_keys is keys)
        # With the prefetch used up, each ack brings a delivery, so no delivery means no ack.
        is_full = 0 < (report.prefetch or 0) <= seat.unacked and not seat.in_hand
        blocked_for = (seat.delivered_ago or 0) if is_full and status.ready else 0
        is_blocked = blocked_for > 0 and blocked_for >= stuck_after
        hangs = seat.unacked and not seat.in_hand and keys.running_for >= max(stuck_after, 1)
        if keys.keyless:
            message = (
                f"the message '{keys.keyless}' has no key, so it waits for all held keys, "
                "and all later messages wait behind it"
            )
            skip = command("park", evidence.queue, f"--id={keys.keyless}")
            fix = advice(f"{_DEPLOY}. If later messages may go ahead of that one: {skip}")
            yield Finding("held-obstacle", "critical", message, fix)
        elif not keys.obstacle and keys.keys and (is_blocked or hangs):
            message = (
                f"{who} has finished none of its {counted(seat.unacked, 'live message')} for "
                f"{format_duration(blocked_for or keys.running_for)}; "
                "its handler may hang on a held one"
            )
            yield Finding("stuck", "critical", message, cut_off(evidence, status))
        if not keys.obstacle:
            continue
        all_wait = is_blocked or not keys.is_known
        is_setting = losing is not None and keys.obstacle_is_setting
        if all_wait or not is_setting:
            effect = "all messages wait" if all_wait else "failing keys can block the others"
            fix = f"remove that cause, or {_DEPLOY} so that the keys resume"
            if not keys.is_known:
                fix = f"end any alarm, and stop any consumer of '{name}' that is not a worker"
            severity: Severity = "critical" if all_wait else "warning"
            message = f"{who} cannot use '{name}', so {effect}: {keys.obstacle}"
            yield Finding("held-obstacle", severity, message, advice(fix))


def _others_in_line(evidence: Evidence, status: Status) -> Iterator[Finding]:
    """Findings about consumers that cannot hold keys. Silent workers are reported elsewhere."""
    passing = [c for c in status.consumers if not c.worker_id]
    if passing:
        is_passing = status.is_holding and status.active is passing[0]
        who = _some([consumer.label for consumer in passing])
        effect = "is passing them now" if is_passing else "would pass them if it were active"
        message = f"{who} knows nothing of held messages, and {effect}"
        fix = advice("stop it, or replace it with a worker that has --hold")
        yield Finding("passes-held", "critical" if is_passing else "warning", message, fix)
    without = [
        each.report.worker.name
        for each in evidence.answers or []
        if not each.report.holds and (each.seat(status.name) or status.name in each.report.kept_out)
    ]
    if without:
        message = f"{_some(sorted(without))} has no --hold, so it cannot work while keys are held"
        options = shell_line(*holding_options(evidence, status))
        yield Finding("mixed-hold", "warning", message, advice(f"restart it with {options}"))
    kept_out = (report for report in evidence.reports if status.name in report.kept_out)
    if others := sorted(report.worker.name for report in kept_out if report.holds):
        message = f"keys are held under another --key than that of {_some(others)}, which waits"
        fix = advice("run a worker with the earlier --key until they have resumed")
        yield Finding("mixed-key", "warning", message, fix)


def _some(names: list[str]) -> str:
    return names[0] + f" (like {len(names) - 1:,} more)" * (len(names) > 1)


def _pinned_log(evidence: Evidence, status: Status, stuck_after: float) -> Iterator[Finding]:
    """From 4.3 on, a quorum queue compacts its log around the messages that are left."""
    active = status.active
    if status.type != "quorum" or evidence.broker.version >= (4, 3):
        return
    if not (active and active.in_hand and could_hold(evidence, active)):
        return
    failing = active.in_hand.failing or active.in_hand
    if failing.last_error and failing.fails_alone and failing.age >= stuck_after:
        message = (
            f"{failing.label} has been unacked for {format_duration(failing.age)} while other keys "
            "flow, so the queue's log cannot be cut, and all traffic since then stays on disk"
        )
        yield Finding("log-pinned", "warning", message, advice(ADD_HOLD))
