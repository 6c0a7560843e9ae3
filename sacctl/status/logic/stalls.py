"""Findings about an active consumer that gets no further."""

import re
from collections.abc import Iterator

from sacctl.base.durations import format_duration
from sacctl.base.text import counted
from sacctl.rabbit.fixes import advice, command
from sacctl.rabbit.hazards import PARKING_OPTIONS
from sacctl.rabbit.protocol import InHand
from sacctl.rabbit.statistics import SAMPLE_INTERVAL
from sacctl.status.logic.evidence import Evidence
from sacctl.status.logic.progress import is_redelivering, stalled_for
from sacctl.status.logic.status import Consumer, Finding, Status

ADD_HOLD = "restart the workers with --hold, so that this key waits aside and the others go on"
_CELERY_TAG = re.compile("None[0-9]+")
_ON_PURPOSE = ". It may hang, or wait on purpose, as Celery does for a task's countdown or eta"
_MEND = "mend what makes the handler fail, and the worker goes on by itself"
_SEE_ITS_LOG = advice("see in its log what it waits for. If it hangs, restart it")


def cut_off(evidence: Evidence, status: Status) -> str:
    force = command("handover", evidence.queue, "--force")
    return force if status.live_standbys else advice(f"start a standby, and then: {force}")


def could_hold(evidence: Evidence, consumer: Consumer) -> bool:
    """Whether it is a worker with `--key` and without `--hold`."""
    reports = (answer.report for answer in evidence.answers or [])
    return any(r.worker.id == consumer.worker_id and r.key and not r.holds for r in reports)


def stall_findings(evidence: Evidence, status: Status, stuck_after: float) -> Iterator[Finding]:
    if (active := status.active) is None:
        return
    if held := active.in_hand:
        if (failing := held.failing or held).last_error:
            message = (
                f"{active.name} is on attempt {failing.attempt} of {failing.label}, "
                f"for {format_duration(failing.age)} now: {failing.last_error}"
            )
            is_critical = (held if held.last_error else failing).age >= stuck_after
            is_innocent = active.trouble or failing.batch
            way = _way_past_failure(evidence, active, held, failing)
            fix = advice(_MEND) if is_innocent else way
            yield Finding("retrying", "critical" if is_critical else "warning", message, fix)
        if held.age >= stuck_after and not held.last_error:
            message = f"{active.name} has been on {held.label} for {format_duration(held.age)}"
            yield Finding("stuck", "critical", message, cut_off(evidence, status))
    elif active.channel and not (active.answers or active.auto_ack):
        yield from _by_statistics(evidence, status, active, stuck_after)


def _way_past_failure(evidence: Evidence, active: Consumer, held: InHand, failing: InHand) -> str:
    """Parking skips a message, so it is the fix only if other messages succeed meanwhile."""
    may_hold = could_hold(evidence, active)
    identity = failing.identity or failing.message_id
    park = command("park", evidence.queue, *([f"--id={identity}"] if identity else []))
    if not failing.fails_alone and (held.failures or 0) > 1:
        return advice(f"{held.failures:,} messages fail, so look at what they share: {_MEND}")
    if isinstance(evidence.behaviour.delivery_limit, int):  # `park` refuses there.
        way = f"restart the workers with {PARKING_OPTIONS}"
    elif not failing.is_head:
        way = "park it once the messages before it are done"
    elif failing.fails_alone and not (may_hold or active.holds):
        return f"{park}  # or mend the handler"
    else:
        way = f"run `{park}`"
    first = f"{ADD_HOLD}; then {_MEND}" if may_hold else _MEND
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
