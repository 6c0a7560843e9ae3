"""Chooses a prefetch that keeps a quorum queue in order, and lowers it when that is safe.

A consumer that has received only some of the returned messages reorders them if it dies. So a
worker's prefetch covers the returned messages that wait, and all that other consumers could return.
"""

from collections.abc import Iterable

from sacctl.base.errors import Unknown
from sacctl.base.text import Say, counted, warning
from sacctl.broker.control_exchange import Asker
from sacctl.broker.gateway import Gateway
from sacctl.host.clock import polling
from sacctl.rabbit.protocol import Ask, Lower, Report, parse_identity
from sacctl.rabbit.queues import Queue
from sacctl.rabbit.returns import LARGEST_PREFETCH, UNLIMITED, covers
from sacctl.rabbit.statistics import ROW_LAG, Counts
from sacctl.worker.logic.options import PREFETCH_PER_HANDLER, Options, usual_prefetch
from sacctl.worker.preflight import Queues, listed_or_none


async def choose_prefetch(
    gateway: Gateway,
    queues: Queues,
    live: Counts | Unknown,
    options: Options,
    asker: Asker | None,
    say: Say,
) -> int:
    first, own = queues.behaviours[0], options.prefetch
    chosen = options.own_prefetch
    if not first.may_be_quorum:
        return chosen
    if isinstance(live, Unknown) or live.consumers:
        theirs = await _prefetch_of_others(gateway, queues, asker, chosen)
        if theirs is not None:
            chosen = _reconcile(theirs, own, say)
        elif own is None:
            say(warning(f"cannot learn the other consumers' prefetch; using {chosen}"))
    returned = await _most_returned(gateway, queues)
    if chosen != UNLIMITED and returned > chosen:
        say(f"{counted(returned, 'returned message')} wait; prefetching them all keeps their order")
        return returned if returned <= LARGEST_PREFETCH else UNLIMITED
    return chosen


def warn_if_too_small(chosen: int, queues: Queues, options: Options, say: Say) -> None:
    wanted = None
    if chosen != UNLIMITED and chosen * len(queues.behaviours) < (options.parallel or 0):
        wanted = f"--parallel {options.parallel}"
    elif chosen != UNLIMITED and chosen < (options.batch or 0):
        wanted = f"--batch {options.batch}"
    elif options.hold and chosen != options.prefetch and 0 < chosen < PREFETCH_PER_HANDLER:
        wanted = "--hold"
    if wanted:
        is_shared = chosen != options.prefetch
        whose = ", which this quorum queue's consumers share," * is_shared
        fix = "Give each of them" if is_shared else "Give"
        enough = usual_prefetch(options.parallel, options.batch, options.hold)
        cause = f"a prefetch of {chosen}{whose} is too small for {wanted}"
        say(warning(f"{cause}. {fix} --prefetch {enough}."))


def _reconcile(theirs: int, own: int | None, say: Say) -> int:
    if own is None or own == theirs:
        return theirs
    differs = f"--prefetch {own} differs from the other consumers' {theirs or 'unlimited'}"
    if theirs == UNLIMITED or theirs > own:
        say(f"{differs}; taking theirs, as a smaller one can reorder what they return")
        return theirs
    risk = "on a quorum queue that can reorder messages if two failovers come in a row"
    say(warning(f"{differs}; {risk}"))
    return own


async def _most_returned(gateway: Gateway, queues: Queues) -> int:
    """Estimate the longest list of returned messages, from the statistics, which lag.

    With no consumer left, what they show as unacked has been returned too. The two counts are not
    added, as they may count the same messages at different moments. With too large a prefetch, we
    could later return more messages than the application's own consumers prefetch.
    """
    most = 0
    for statistics in queues.statistics:
        returned, unacked = statistics.returned or 0, statistics.unacked or 0
        if max(returned, unacked) > max(most, 1):
            live = await gateway.counts(statistics.queue.name)
            if not isinstance(live, Unknown):
                returned = min(live.ready, returned if live.consumers else max(returned, unacked))
            most = max(most, returned)
    return most


async def _prefetch_of_others(
    gateway: Gateway, queues: Queues, asker: Asker | None, alone: int
) -> int | None:
    queue = queues.behaviours[0].queue
    if asker:
        topics = {queues.target.name, *queue.topics}
        answers = await asker.ask(topics, Ask(), None, asker.patience(0.15))
        if found := [a.report.prefetch for a in answers if a.seat(queue.name)]:
            return _largest(found)
    async for _ in polling(ROW_LAG, 0.25):
        listed = await listed_or_none(gateway, (queue.name,))
        rows = listed[0].rows if listed else None
        if rows:
            return max(rows, key=lambda row: row.flagged).prefetch
        if rows is None:
            return None
        if not isinstance(live := await gateway.counts(queue.name), Unknown) and not live.consumers:
            return alone
    return None


async def is_alone(gateway: Gateway, queue: Queue, tag: str, asker: Asker | None) -> bool:
    """Whether neither the workers nor the API know of any consumer except the one with this tag."""
    answers = await asker.ask(queue.topics, Ask(), None, asker.patience(0.15)) if asker else []
    tags = [seat.tag for each in answers if (seat := each.seat(queue.name))]
    for listed in await listed_or_none(gateway, (queue.name,)):
        tags += [row.tag for row in listed.rows or [] if row.connection]
    return set(tags) <= {tag}


async def plan_lowering(
    gateway: Gateway, queues: Queues, me: Report, asker: Asker | None
) -> Lower | None:
    """Plan a lower prefetch if all workers are idle and no consumer needs the present one.

    Of the workers whose prefetch is too large, only the one with the lowest id makes a plan.
    """
    queue = queues.behaviours[0].queue.name
    answers = await asker.ask(queues.topics, Ask(), None, asker.patience(0.3)) if asker else []
    reports = [me, *(answer.report for answer in answers if answer.seat(queue))]
    needed = _largest(each.own_prefetch for each in reports)
    takes_more = [r.worker.id for r in reports if not covers(needed, r.prefetch or UNLIMITED)]
    is_busy = any(seat.unacked or seat.leaving for each in reports for seat in each.seats)
    if is_busy or me.worker.id != min(takes_more, default=None):
        return None
    listed = await listed_or_none(gateway, (queue,))
    if not listed or listed[0].rows is None:
        return None
    heard = {each.worker.id for each in reports}
    others = (r for r in listed[0].rows if not (w := parse_identity(r.tag)) or w.id not in heard)
    needed = _largest([needed, *(row.prefetch for row in others)])
    if covers(needed, me.prefetch or UNLIMITED):
        return None
    line = await asker.in_line(queues.topics, queue, answers) if asker else []
    return Lower(needed, [each.report.worker.id for each in line])


def _largest(prefetches: Iterable[int | None]) -> int:
    """Return the largest prefetch. An unknown one counts as unlimited."""
    return max((each or UNLIMITED for each in prefetches), key=lambda n: n or LARGEST_PREFETCH + 1)
