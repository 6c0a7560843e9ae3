"""What the user counts as a problem, and which findings they accept."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from sacctl.base.errors import BadUsage
from sacctl.base.options import option
from sacctl.base.text import suggestion
from sacctl.rabbit.endpoints import Broker
from sacctl.rabbit.findings import CODES, Code, Finding
from sacctl.rabbit.queues import Queue
from sacctl.status.logic.status import Status


def require_code(code: str, where: str) -> None:
    if code not in CODES:
        known = suggestion(code, CODES) or "For the codes, see: sacctl docs findings"
        raise BadUsage(f"{where}: no finding has the code '{code}'", known)


def _require_entries(entries: Iterable[str], where: str) -> None:
    for code, colon, glob in (entry.partition(":") for entry in entries):
        require_code(code, where)
        if colon and not glob:
            advice = f"Give a pattern, as in {code}:orders.*, or leave out the colon."
            raise BadUsage(f"{where}: '{code}:' names no queues", advice)


@dataclass(frozen=True)
class Limits:
    min_standbys: int = option(1, "Warn if there are fewer standbys than this.", min=0)
    max_backlog: int | None = option(None, "Warn if more messages than this are ready.", min=0)
    stuck_after: float = option(
        60,
        "Call a consumer stuck when it has not acked for this long.",
        seconds=True,
        positive=True,
    )
    ignored: tuple[str, ...] = option(
        (),
        "Accept the finding with this code, on all queues or on those that match. "
        "Repeat it for several.",
        flag="--ignore",
        metavar="CODE[:GLOB]",
        autocompletion=lambda: sorted(CODES),
    )

    def __post_init__(self) -> None:
        _require_entries(self.ignored, "--ignore")

    def with_profile(self, broker: Broker) -> "Limits":
        """Only reports accept the profile's findings. A command's safety checks never do."""
        _require_entries(broker.ignore, "the profile's ignore")
        return replace(self, ignored=(*self.ignored, *broker.ignore))

    def minds(self, code: Code, queue: Queue | Status | None) -> bool:
        names = queue.topics if queue else []
        return not any(
            ignored == code and (not glob or any(fnmatchcase(name, glob) for name in names))
            for ignored, _, glob in (entry.partition(":") for entry in self.ignored)
        )

    def ranked(self, findings: Iterable[Finding], queue: Queue | None) -> list[Finding]:
        """The findings, worst first, without those that the user accepts."""
        wanted = (each for each in findings if self.minds(each.code, queue))
        return sorted(wanted, key=lambda finding: -finding.gravity)
