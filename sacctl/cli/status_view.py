"""Statuses, drawn for people."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from sacctl.cli.terminal import number, table, text
from sacctl.core.durations import format_duration
from sacctl.core.findings import drain_forecast
from sacctl.core.snapshot import Consumer, Status, groups_of
from sacctl.core.text import counted

_VERDICTS = ("OK", "bold green"), ("WARNING", "bold yellow"), ("CRITICAL", "bold red")
_SEVERITY_STYLES = {"note": "cyan", "warning": "yellow", "critical": "red"}
_SOURCES = {
    "workers": "the workers' own answers",
    "statistics": "the management API, which can be 10 s old",
    "live count": "the broker's live count",
    "arguments": "the queue's arguments",
}


def status_view(statuses: list[Status], name: str | None) -> RenderableType:
    if not statuses:
        return text("There is no single-active-consumer queue here. `sacctl declare` makes one.")
    if len(statuses) == 1 and name in (None, statuses[0].name):
        return Group(*_one_queue(statuses[0]))
    return Group(*_many_queues(statuses, name))


def summary(status: Status) -> str:
    if status.active:
        standbys = counted(len(status.standbys) + status.unlisted, "standby")
        return f"{status.active.name} is active, with {standbys}"
    return {
        "no-consumers": "nobody is consuming",
        "no-active": "consumers wait, and none is active",
        "not-sac": "not a single-active-consumer queue",
    }.get(status.state, f"unconfirmed, waiting for {status.waiting_for}")


def _verdict(statuses: list[Status]) -> tuple[str, str]:
    gravity = max(status.gravity for status in statuses)
    if not gravity and any(status.state == "unconfirmed" for status in statuses):
        return "UNKNOWN", "bold magenta"
    return _VERDICTS[gravity]


def _one_queue(status: Status) -> Iterator[RenderableType]:
    yield text(_verdict([status]), "  ", (status.name, "bold"), f": {summary(status)}")
    flow = f" ({drain_forecast(status)})" if status.publish_rate or status.ack_rate else ""
    backlog = f"{number(status.ready)} ready, {number(status.unacked)} unacked{flow}"
    yield text((f"{status.type} queue in {status.vhost}: ", "dim"), backlog)
    if status.consumers:
        headings = "role", "name", "host", "pid", "peer", "prefetch", "doing"
        yield _spaced(table(headings, (_row(status, consumer) for consumer in status.consumers)))
    if status.unlisted:
        yield text(f"and {status.unlisted} more that the API does not list yet")
    yield from _findings([status], with_names=False)
    yield from _evidence([status])


def _row(status: Status, consumer: Consumer) -> list[str | Text]:
    role = text("standby" if status.active else "?")
    if consumer is status.active:
        role = text(("active", "bold green"))
    elif consumer.name == status.next:
        role = text(("next", "cyan"))
    prefetch = "unlimited" if consumer.prefetch == 0 else number(consumer.prefetch)
    where = consumer.host or "?", str(consumer.pid or "-"), consumer.peer or "?"
    return [role, consumer.name, *where, prefetch, _doing(consumer, consumer is status.active)]


def _doing(consumer: Consumer, is_active: bool) -> Text:
    if held := consumer.in_hand:
        doing = f"{held.message} for {format_duration(held.age)}"
        if held.last_error:
            return text((f"{doing}, attempt {held.attempt}: {held.last_error}", "yellow"))
        return text(doing)
    if consumer.answers is None:
        return text("")
    if consumer.answers:
        return text(("between messages" if is_active else "waiting", "dim"))
    return text(("does not answer", "red"))


def _many_queues(statuses: list[Status], name: str | None) -> Iterator[RenderableType]:
    troubled = sum(bool(status.gravity) or status.state == "unconfirmed" for status in statuses)
    groups = groups_of(statuses)
    about = counted(len(statuses), "partition" if name else "queue")
    if name:
        skew = f", skew {groups[0].skew:g}" if groups[0].skew else ""
        about += f" on {counted(len(groups[0].workers), 'worker')}"
        about += f", {number(groups[0].ready)} ready{skew}"
    about += f"; {troubled:,} in need of attention" if troubled else ""
    yield text(_verdict(statuses), "  ", (f"{name}: " if name else "", "bold"), about)
    if name and groups[0].workers:
        shares = [
            [share.name, share.host or "?", _indexes(share.partitions), number(share.ready)]
            for share in groups[0].workers
        ]
        yield _spaced(table(("worker", "host", "partitions", "ready"), shares))
    several_vhosts = len({status.vhost for status in statuses}) > 1
    rows = [
        [
            text(_verdict([status])),
            *([status.vhost] if several_vhosts else []),
            status.name,
            status.active.name if status.active else text((status.state, "dim")),
            *map(number, (len(status.standbys) + status.unlisted, status.ready, status.unacked)),
        ]
        for status in statuses
    ]
    vhost = ["vhost"] if several_vhosts else []
    yield _columns(["", *vhost, "queue", "active", "standbys", "ready", "unacked"], rows)
    yield from _findings(statuses, with_names=True)
    yield from _evidence(statuses)


def _columns(headings: list[str], rows: list[list[str | Text]]) -> Text:
    """Aligned by hand, as a rich table takes seconds for thousands of rows."""
    cells = [[text((heading, "dim")) for heading in headings]]
    cells += [[text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    for column in list(zip(*cells, strict=True))[:-1]:
        width = max(cell.cell_len for cell in column)
        for cell in column:
            cell.pad_right(width - cell.cell_len)
    return Text("\n").join([Text(), *(Text("  ").join(row) for row in cells)])


def _indexes(partitions: list[str]) -> str:
    return " ".join(name.rpartition(".")[2] for name in partitions) or "none"


def _findings(statuses: list[Status], with_names: bool) -> Iterator[RenderableType]:
    """Many queues often share a finding, so each code is shown once, by its first queue."""
    queues_by_code: dict[str, list[str]] = {}
    shown = []
    for status in statuses:
        for finding in status.findings:
            if finding.code not in queues_by_code or not with_names:
                shown.append((status, finding))
            queues_by_code.setdefault(finding.code, []).append(status.name)
    if shown:
        yield Text()
    for status, finding in shown:
        others = len(set(queues_by_code[finding.code])) - 1
        where = f"{status.name}{f' and {others:,} more' if others else ''}: " if with_names else ""
        label = f"{finding.severity} {finding.code}", _SEVERITY_STYLES[finding.severity]
        yield text(label, f"  {where}{finding.message}")
        fix = text(("  fix: ", "dim"), finding.fix)
        fix.no_wrap, fix.overflow = True, "ignore"  # It is there to be copied.
        yield fix


def _evidence(statuses: list[Status]) -> Iterator[RenderableType]:
    sources = sorted({_SOURCES[source] for status in statuses for source in status.evidence})
    obstacles = sorted({status.not_asked for status in statuses if status.not_asked})
    notes = [f"Evidence: {'; '.join(sources)}."] if sources else []
    notes += [f"The workers were not asked: {obstacle}." for obstacle in obstacles]
    if notes:
        yield Text()
        yield text((" ".join(notes), "dim"))


def _spaced(renderable: RenderableType) -> RenderableType:
    return Group(Text(), renderable)
