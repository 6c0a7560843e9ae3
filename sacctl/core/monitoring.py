"""Statuses as the one line and exit code of a monitoring plugin."""

from sacctl.core.snapshot import Status, worst_first
from sacctl.core.text import counted

_WORDS = "OK", "WARNING", "CRITICAL", "UNKNOWN"
UNKNOWN = 3


def plugin_result(statuses: list[Status], max_backlog: int | None) -> tuple[int, str]:
    if not statuses:
        return UNKNOWN, "SAC UNKNOWN - there is no single-active-consumer queue to check"
    worst = worst_first(statuses)[0]
    code = worst.gravity
    if code:
        problems = sum(f.severity != "note" for status in statuses for f in status.findings)
        first = max(worst.findings, key=lambda finding: finding.severity == "critical")
        text = f"{worst.name}: {first.code}: {first.message}"
        text += f" (and {counted(problems - 1, 'more finding')})" if problems > 1 else ""
    elif worst.active is None:
        code, text = UNKNOWN, f"{worst.name}: unconfirmed, waiting for {worst.waiting_for}"
    elif len(statuses) == 1:
        text = f"{worst.name}: an active consumer, and {counted(worst.live_standbys, 'standby')}"
    else:
        text = f"{counted(len(statuses), 'queue')}, each with an active consumer"

    def total(counts: list[int | None]) -> int | str:
        return "U" if None in counts else sum(count or 0 for count in counts)

    limit = "" if max_backlog is None or len(statuses) > 1 else max_backlog
    figures = (
        f"ready={total([status.ready for status in statuses])};{limit};;0 "
        f"unacked={total([status.unacked for status in statuses])};;;0 "
        f"standbys={min(status.live_standbys for status in statuses)};;;0 "
        f"queues={len(statuses)};;;0"
    )
    return code, f"SAC {_WORDS[code]} - {text.replace('|', '/')} | {figures}"
