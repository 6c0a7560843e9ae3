"""The findings of some queues, drawn for people. One that many queues share is said once."""

from collections.abc import Iterator
from dataclasses import dataclass

from rich.text import Text

from sacctl.base.text import listed_briefly, shell_line
from sacctl.cli.terminal import text
from sacctl.rabbit.findings import Finding, PolicyFix
from sacctl.rabbit.queues import Selection
from sacctl.status.logic.status import Status

_SEVERITY_STYLES = {"note": "cyan", "warning": "yellow", "critical": "red"}
_MOST_WORDINGS = 2
"""How many different messages of one code are shown in a list of queues."""


@dataclass
class _Shared:
    """A finding, and the queues of which exactly its words are true."""

    finding: Finding
    statuses: list[Status]
    fixes: list[str]
    others: list[Status]
    """The queues that have the same code in other words, which are not shown."""


def in_full(
    statuses: list[Status], with_names: bool, selection: Selection | None
) -> Iterator[Text]:
    if shared := _shared(statuses, with_names):
        yield Text()
    for each in shared:
        yield _line(each, with_names)
        label, command = _fix(each, selection)
        fix = text((f"  {label}: ", "dim"), command)
        fix.no_wrap, fix.overflow = True, "ignore"  # Keep it whole, for copying.
        yield fix
        if each.others:
            yield text((f"  Also on {_names(each.others)}, with other details.", "dim"))


def in_brief(statuses: list[Status], with_names: bool) -> Iterator[Text]:
    """Yield one line per finding and no fixes, as a fix that is cut off is worse than none."""
    if shared := _shared(statuses, with_names):
        yield text(
            ("Findings in brief. `sacctl status QUEUE` has them in full, with fixes.", "dim")
        )
    for line in (_line(each, with_names) for each in shared):
        line.no_wrap, line.overflow = True, "ellipsis"
        yield line


def _shared(statuses: list[Status], with_names: bool) -> list[_Shared]:
    by_code: dict[str, dict[tuple[str, str], _Shared]] = {}
    for status in statuses:
        for finding in status.findings:
            wordings = by_code.setdefault(finding.code, {})
            shared = wordings.setdefault(
                (finding.severity, finding.message), _Shared(finding, [], [], [])
            )
            shared.statuses.append(status)
            shared.fixes.append(finding.fix)
    shown = []
    for wordings in by_code.values():
        ranked = sorted(wordings.values(), key=lambda each: -each.finding.gravity)
        if with_names and len(ranked) > _MOST_WORDINGS:
            ranked[0].others = [status for each in ranked[1:] for status in each.statuses]
            del ranked[1:]
        shown += ranked
    return sorted(shown, key=lambda each: -each.finding.gravity)


def _line(shared: _Shared, with_names: bool) -> Text:
    finding, where = shared.finding, f"{_names(shared.statuses)}: " * with_names
    label = f"{finding.severity} {finding.code}", _SEVERITY_STYLES[finding.severity]
    return text(label, f"  {where}{finding.message}")


def _names(statuses: list[Status]) -> str:
    return listed_briefly(list(dict.fromkeys(each.title for each in statuses)), most=2)


def _fix(shared: _Shared, selection: Selection | None) -> tuple[str, str]:
    first, finding = shared.statuses[0], shared.finding
    is_for_all = len(shared.statuses) + len(shared.others) > 1 and selection is not None
    if is_for_all and selection and all(isinstance(fix, PolicyFix) for fix in shared.fixes):
        words = [*selection.names, *(f"--match={each}" for each in selection.patterns)]
        if selection.all_vhosts or first.vhost != "/":
            words += ["--all-vhosts"] if selection.all_vhosts else ["--vhost", first.vhost]
        words += ["--only", finding.code] * (finding.code != "delivery-limit")
        if not any(name.startswith("-") for name in selection.names):
            return "fix", shell_line("sacctl", "fix", *words)
    return "fix" if len(set(shared.fixes)) == 1 else f"fix for {first.title}", finding.fix
