"""Whether messages move, and the findings about an active consumer that gets no further."""

import re
from collections.abc import Iterator

from sacctl.base.durations import format_duration
from sacctl.base.text import counted
from sacctl.rabbit.findings import Finding, advice, command
from sacctl.rabbit.hazards import PARKING_OPTIONS
from sacctl.rabbit.protocol import InHand, Seat
from sacctl.rabbit.statistics import SAMPLE_INTERVAL, Series
from sacctl.status.logic.evidence import Evidence
from sacctl.status.logic.status import BLOCKED, UNSERVED, Consumer, Status

_LONGEST_INTERVAL = 300
"""The longest `collect_statistics_interval` that we allow for, in seconds."""
LONGEST_PAUSE = 330
"""The longest pause between a crashing consumer's starts. Kubernetes waits up to five minutes."""
_FEWEST_CRASHES = 3
"""Two redeliveries are not enough, as a failover and a `peek` after it cause that many."""
_SLACK = 2 * SAMPLE_INTERVAL
"""Two figures of one moment can be sampled this far apart."""
ADD_HOLD = "restart the workers with --hold, so that this key waits aside and the others go on"
_CELERY_TAG = re.compile("None[0-9]+")
_ON_PURPOSE = ". It may hang, or wait on purpose, as Celery does for a task's countdown or eta"
_FIX_HANDLER = "mend what makes the handler fail, and the worker goes on by itself"
_SEE_ITS_LOG = advice("see in its log what it waits for. If it hangs, restart it")


def stalled_for(evidence: Evidence) -> float | None:
    """For how long nothing delivered has been acked. None unless the statistics show it."""
    statistics, trends = evidence.statistics, evidence.statistics.trends
    if not (evidence.broker.keeps_rates and trends.unacked.samples and trends.deliveries.samples):
        return None
    if statistics.counts_are_live and not statistics.unacked and not statistics.ready:
        return None
    end = out_since = trends.unacked.samples[-1][0]
    ready = dict(trends.ready.samples) if is_redelivering(evidence) else {}
    for moment, unacked in reversed(trends.unacked.samples):
        if not (unacked or ready.get(moment)):
            break
        out_since = moment
    before, since = [out_since, out_since, *_changes_after(trends.acks, out_since)][-2:]
    # Acks are reported by the consumer's channel, which says nothing between two reports.
    if end - since <= (since - before + _SLACK if since > before else 0):
        return None
    since = max(since, _last_settled(evidence))
    if not is_redelivering(evidence):  # A successor's clock starts with its first delivery.
        since = max([since, *_changes_after(trends.redeliveries, since)])
    if end - since > _LONGEST_INTERVAL:
        return end - since
    if evidence.queue.type == "classic":  # A classic queue reports as often as a channel does.
        has_reported = statistics.is_idle or len(_changes_after(trends.revisions, since)) >= 2
        return end - since if has_reported else None
    counters = trends.publishes, trends.redeliveries
    if any(len(_changes_after(each, since)) >= 2 for each in counters):
        return end - since
    # A quorum queue reports its length on its own timer, and without acks it does not change.
    if _changes_after(trends.deliveries, out_since - _SLACK - 1):
        return end - max([since, *_changes_after(trends.ready, since)])
    return None


def standstill(evidence: Evidence) -> float:
    """For how long the queue has had messages, with no sign that any left it.

    That is no proof of a stall: they may leave just as fast as others come, uncounted.
    """
    trends = evidence.statistics.trends
    if not (samples := trends.lengths.samples):
        return 0.0
    empty = max((at for at, length in samples if not length), default=samples[0][0])
    fell = [at for at, step in trends.lengths.changes if step < 0]
    since = max([empty, *fell, *_changes_after(trends.acks, empty)])
    # More were published than the queue has grown by, even allowing for a late report.
    lengths, published = dict(samples), dict(trends.publishes.samples)
    end, late = samples[-1][0], samples[-1][0] - _SLACK
    for at in (at for at in published if since < at < late and at - _SLACK in lengths):
        if published.get(late, 0) - published[at] > lengths[end] - lengths[at - _SLACK]:
            since = at
    return end - since


def oldest_age(evidence: Evidence, seat: Seat | None) -> float | None:
    """The oldest message's age by its `timestamp`, unless that cannot be a time in seconds."""
    timestamp = seat.oldest_timestamp if seat else evidence.statistics.head_timestamp
    if not timestamp or evidence.time is None or timestamp > evidence.time + _LONGEST_INTERVAL:
        return None
    return round(max(0.0, evidence.time - timestamp), 1)


def is_redelivering(evidence: Evidence) -> bool:
    """Whether the queue keeps redelivering more than a failover or two would explain."""
    statistics = evidence.statistics
    is_often = sum(_redeliveries_in_vain(evidence)) >= 3 * max(1, statistics.unacked or 0)
    return is_often and statistics.trends.redeliveries.is_still_changing


def is_crash_loop(evidence: Evidence) -> bool:
    """Whether the same head keeps being delivered and coming back."""
    live = evidence.live
    # The statistics show a `park` only later, and the next message must not get the blame.
    if live and not live.consumers and live.ready < evidence.statistics.listed:
        return False
    return len(_redeliveries_in_vain(evidence)) >= _FEWEST_CRASHES


def _last_settled(evidence: Evidence) -> float:
    """The time of the last sign that messages left without a counted ack, as by a reject."""
    statistics, trends = evidence.statistics, evidence.statistics.trends
    again, fresh, settled = dict(trends.redeliveries.changes), 0, 0.0
    for at, step in reversed(trends.deliveries.changes):
        fresh += step - again.get(at, 0)
        if fresh > max(statistics.unacked or 0, trends.unacked.samples[-1][1]):
            settled = at
            break
    if is_redelivering(evidence) or evidence.behaviour.setting("message-ttl") is not None:
        return settled
    return max([settled, *(at for at, step in trends.ready.changes if step < 0)])


def _redeliveries_in_vain(evidence: Evidence) -> list[int]:
    """Each report's redeliveries since the last ack, if there are several and they are recent."""
    trends = evidence.statistics.trends
    since = max((at for at, _ in trends.acks.changes), default=0.0)
    later = [(at, step) for at, step in evidence.unplanned_redeliveries if at > since]
    is_loop = len(later) >= 2 and trends.redeliveries.samples[-1][0] - later[-1][0] < LONGEST_PAUSE
    return [step for _, step in later] if is_loop else []


def is_growing(evidence: Evidence, ready: int) -> bool:
    """Whether the backlog has grown in each of the last two reports, and not fallen since."""
    series = evidence.statistics.trends.ready
    rising = all(step > 0 for _, step in series.changes[-2:])
    return series.is_still_changing and rising and ready >= series.samples[-1][1]


def drain_forecast(status: Status) -> str | None:
    coming, going, ready = status.publish_rate, status.ack_rate, status.ready
    known = [f"{n:,.1f}/s {way}" for n, way in ((coming, "in"), (going, "out")) if n is not None]
    if status.state in UNSERVED or any(finding.code in BLOCKED for finding in status.findings):
        ready = None  # The rates are from before it stopped.
    if ready and going and coming is not None and going > coming:
        known.append(f"drains in {format_duration(ready / (going - coming))}")
    elif ready and going:
        known.append(f"{format_duration(ready / going)} to drain if publishing stopped")
    return ", ".join(known) if coming or going else None


def _changes_after(series: Series, moment: float) -> list[float]:
    return [at for at, _ in series.changes if at > moment]


def cut_off(evidence: Evidence, status: Status) -> str:
    """The fix that takes the role away from a stuck consumer."""
    force = command("handover", evidence.queue, "--force")
    return force if status.live_standbys else advice(f"start a standby, and then: {force}")


def could_hold(evidence: Evidence, consumer: Consumer) -> bool:
    """Whether it is a worker with `--key` and without `--hold`."""
    own = (report for report in evidence.reports if report.worker.id == consumer.worker_id)
    return any(report.key and not report.holds for report in own)


def stall_findings(evidence: Evidence, status: Status, stuck_after: float) -> Iterator[Finding]:
    if (active := status.active) is None:
        return
    if oldest := active.in_hand:
        if (failing := oldest.failing or oldest).last_error:
            message = (
                f"{active.name} is on attempt {failing.attempt} of {failing.label}, "
                f"for {format_duration(failing.age)} now: {failing.last_error}"
            )
            is_critical = (oldest if oldest.last_error else failing).age >= stuck_after
            is_innocent = active.trouble or failing.batch
            way = _way_past_failure(evidence, active, oldest, failing)
            fix = advice(_FIX_HANDLER) if is_innocent else way
            yield Finding("retrying", "critical" if is_critical else "warning", message, fix)
        if oldest.age >= stuck_after and not oldest.last_error:
            message = f"{active.name} has been on {oldest.label} for {format_duration(oldest.age)}"
            yield Finding("stuck", "critical", message, cut_off(evidence, status))
    elif active.channel and not (active.answers or active.auto_ack):
        yield from _by_statistics(evidence, status, active, stuck_after)


def requeue_finding(evidence: Evidence, times: list[float]) -> Finding:
    """For a consumer that hands messages back while it acks others."""
    changes = evidence.unplanned_redeliveries
    count, span = sum(n for at, n in changes if at in times), evidence.broker_time - times[0]
    message = (
        f"messages keep coming back, so later ones can pass them: {count:,} were delivered again "
        f"in the last {format_duration(span + SAMPLE_INTERVAL)}"
    )
    fix = advice("see in the consumer's log which message it hands back, and why")
    return Finding("retrying", "warning", message, fix)


def _way_past_failure(evidence: Evidence, active: Consumer, oldest: InHand, failing: InHand) -> str:
    """Parking skips a message, so it is the fix only if other messages succeed meanwhile."""
    may_hold = could_hold(evidence, active)
    park = command("park", evidence.queue, f"--id={failing.identity}")
    if not failing.fails_alone and (oldest.failures or 0) > 1:
        way = f"{oldest.failures:,} messages fail, so look at what they share: {_FIX_HANDLER}"
        return advice(way)
    if isinstance(evidence.behaviour.delivery_limit, int):  # `park` refuses there.
        way = f"restart the workers with {PARKING_OPTIONS}"
    elif not failing.is_head:
        way = "park it once the messages before it are done"
    elif failing.fails_alone and not (may_hold or active.holds):
        return f"{park}  # or mend the handler"
    else:
        way = f"run `{park}`"
    first = f"{ADD_HOLD}; then {_FIX_HANDLER}" if may_hold else _FIX_HANDLER
    when = "To skip it instead" if failing.fails_alone else "Only if the message itself is bad"
    return advice(f"{first}. {when}, {way}")


def _by_statistics(
    evidence: Evidence, status: Status, active: Consumer, stuck_after: float
) -> Iterator[Finding]:
    if not (stalled := stalled_for(evidence)):
        return
    if is_redelivering(evidence):
        if stalled >= SAMPLE_INTERVAL:
            peek = command("peek", evidence.queue, "--force")
            fix = advice(f"see the head with `{peek}`, and park it if it is the one that fails")
            message = f"the same messages keep being delivered, and {active.label} acks none"
            yield Finding("retrying", "warning", message, fix)
    elif stalled >= stuck_after and evidence.statistics.active_tag == active.tag:
        message = f"{active.label} has acked nothing for at least {format_duration(stalled)}"
        is_celery = _CELERY_TAG.fullmatch(active.tag) is not None
        has_room = status.unacked == 1 and active.prefetch != 1
        if status.unacked and status.ready == 0 and (has_room or is_celery):
            message += f", and holds {counted(status.unacked, 'message')} with none waiting behind"
            yield Finding("long-unacked", "warning", message + _ON_PURPOSE, _SEE_ITS_LOG)
        elif is_celery:
            yield Finding("stuck", "critical", message + _ON_PURPOSE, _SEE_ITS_LOG)
        else:
            yield Finding("stuck", "critical", message, cut_off(evidence, status))
