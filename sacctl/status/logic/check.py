"""Statuses as the one line and exit code of a monitoring plugin."""

from sacctl.base.text import counted
from sacctl.rabbit.findings import Finding
from sacctl.rabbit.queues import Queue
from sacctl.status.logic.findings import Limits
from sacctl.status.logic.groups import total
from sacctl.status.logic.status import Status, worst_first

_WORDS = "OK", "WARNING", "CRITICAL", "UNKNOWN"
UNKNOWN = 3


def plugin_result(statuses: list[Status], limits: Limits, missing: list[str]) -> tuple[int, str]:
    if not statuses:
        return UNKNOWN, "SAC UNKNOWN - there is no single-active-consumer queue to check"
    ordered = worst_first(statuses)
    worst, code = ordered[0], ordered[0].gravity
    doubts = [f"{each.title}: {doubt}" for each in ordered if (doubt := _doubt(each, limits))]
    if code:
        problems = sum(f.severity != "note" for status in statuses for f in status.findings)
        text = f"{worst.title}: {worst.findings[0].code}: {worst.findings[0].message}"
        text += f" (and {counted(problems - 1, 'more finding')})" if problems > 1 else ""
        text += f"; {missing[0]}" if missing else ""
    elif missing or doubts:
        code, text = UNKNOWN, (missing or doubts)[0]
    elif not all(status.active for status in statuses):
        text = f"{counted(len(statuses), 'queue')}, with nothing to report"
    elif len(statuses) == 1:
        text = f"{worst.title}: an active consumer, and {counted(worst.live_standbys, 'standby')}"
    else:
        text = f"{counted(len(statuses), 'queue')}, each with an active consumer"
    if unknown := [what for status in ordered for what in status.unknown]:
        text += f"; not known: {unknown[0]}"

    def figure(count: int | None) -> int | str:
        return "U" if count is None else count

    limit = "" if limits.max_backlog is None or len(statuses) > 1 else limits.max_backlog
    fewest = min(statuses, key=lambda status: status.live_standbys)
    standbys = None if fewest.unlisted is None else fewest.live_standbys
    figures = (
        f"ready={figure(total([status.backlog for status in statuses]))};{limit};;0 "
        f"unacked={figure(total([status.unacked for status in statuses]))};;;0 "
        f"standbys={figure(standbys)};;;0 queues={len(statuses)};;;0"
    )
    return code, f"SAC {_WORDS[code]} - {text.replace('|', '/')} | {figures}"


def definitions_result(
    checked: list[tuple[Queue, list[Finding]]], faults: list[Finding]
) -> tuple[int, list[str]]:
    """The exit code, and the output: a line for the verdict, and one for each finding."""
    found = [(queue, finding) for queue, findings in checked for finding in findings]
    lines = [f"the file: {f.severity} {f.code}: {f.message}" for f in faults]
    lines += [f"{q.vhost} {q.name}: {f.severity} {f.code}: {f.message}" for q, f in found]
    unsure = [queue for queue, _ in checked if not queue.policy_is_known]
    lines += [f"{q.vhost} {q.name}: cannot tell which policy applies" for q in unsure]
    code = max((each.gravity for each in (*faults, *(f for _, f in found))), default=0)
    code = code or (UNKNOWN if unsure or not checked else 0)
    text = f"{counted(len(found), 'finding')} on {counted(len(checked), 'SAC queue')}"
    text += f", and {len(faults):,} on importing the file" if faults else ""
    return code, [f"SAC {_WORDS[code]} - {text}", *lines]


def _doubt(status: Status, limits: Limits) -> str | None:
    """What was asked for, and could not be checked."""
    if status.state == "unconfirmed":
        return f"unconfirmed, waiting for {status.waiting_for}"
    if status.doubt:
        return status.doubt
    may_lack_standby = status.unlisted is None and status.live_standbys < limits.min_standbys
    if status.active and may_lack_standby and "no-standby" not in limits.ignored:
        return "its standbys cannot be counted"
    if limits.max_backlog is not None and status.backlog is None:
        return "its backlog cannot be counted"
    return None
