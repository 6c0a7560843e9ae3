"""Statuses, drawn for people."""

from collections.abc import Iterator, Sequence

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from sacctl.base.durations import format_duration
from sacctl.base.text import as_ranges, counted, shorten
from sacctl.cli.terminal import number, text
from sacctl.rabbit.findings import Finding
from sacctl.rabbit.held_records import most_telling
from sacctl.rabbit.queues import PARKED_SUFFIX
from sacctl.status.logic.groups import Share, by_group, group_status, total
from sacctl.status.logic.held import state_of
from sacctl.status.logic.progress import drain_forecast
from sacctl.status.logic.status import Consumer, Held, Status, worst_first

Cell = str | Text
_GAP = 2
_VERDICTS = ("OK", "bold green"), ("WARNING", "bold yellow"), ("CRITICAL", "bold red")
UNKNOWN = "UNKNOWN", "bold magenta"
PENDING = "NOT YET CONFIRMED", "bold cyan"
_MARKS = {"WARNING": "WARN", "CRITICAL": "CRIT", "UNKNOWN": "?", PENDING[0]: "..."}
_SEVERITY_STYLES = {"note": "cyan", "warning": "yellow", "critical": "red"}
_SOURCES = {
    "workers": "the workers' own answers",
    "statistics": "the management API, which lags",
    "live count": "the broker's live count",
    "arguments": "the queue's arguments",
}
_FEWEST_ROWS = 6


def columns(
    headings: Sequence[str], rows: Sequence[Sequence[Cell]], width: int, droppable: Sequence[str]
) -> list[Text]:
    """Lay out the headings and rows as lines. `droppable` columns go, in order, until they fit."""
    cells = [[text((heading, "dim")) for heading in headings]]
    cells += [[text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    widths = {
        index: max(row[index].cell_len for row in cells)
        for index in range(len(headings))
        if any(row[index] for row in cells[1:])
    }
    for index in (headings.index(heading) for heading in droppable):
        if sum(widths.values()) + _GAP * (len(widths) - 1) > width:
            widths.pop(index, None)
    lines = []
    for row in cells:
        line = Text(no_wrap=True, overflow="ignore")
        for index, cell_width in widths.items():
            line.append_text(row[index]).append(" " * (cell_width - row[index].cell_len + _GAP))
        line.rstrip()
        lines.append(line)
    return lines


class StatusView:
    """Draws statuses. With a `height`, all lines wrap, and the least important are cut to fit.

    That is for redrawing in place. The `pending` statuses are only likely, and are marked so.
    """

    def __init__(
        self,
        statuses: list[Status],
        name: str | None,
        height: int | None = None,
        pending: frozenset[tuple[str, str, str | None]] = frozenset(),
    ) -> None:
        # Parked messages show on the queue that they came from.
        parked = {(each.vhost, each.name + PARKED_SUFFIX) for each in statuses}
        own = [each for each in statuses if each.gravity or (each.vhost, each.name) not in parked]
        self._statuses, self._name = worst_first(own), name
        self._height, self._pending = height, pending

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        statuses, width = self._statuses, options.max_width
        if not statuses:
            yield text("There is no such single-active-consumer queue. `sacctl declare` makes one.")
            return
        is_one = len(statuses) == 1 and self._name in (None, statuses[0].name)
        head, rows = self._one_queue(width) if is_one else self._many_queues(width)
        findings, notes = list(_findings(statuses, not is_one)), _notes(statuses)
        lines = [*head, *rows, *findings, *notes]
        if self._height is not None:
            head, findings, notes = (_wrapped(console, width, p) for p in (head, findings, notes))
            room, brief = self._height - len(head), list(_findings_in_brief(statuses, not is_one))
            gaps = _wrapped(console, width, _gaps(statuses))
            # Drop the fixes if that lets all rows fit, or if too few rows would be left.
            wanted = len(rows) if len(rows) + len(brief) + len(gaps) <= room else _FEWEST_ROWS
            if wanted + len(findings) + len(notes) > room:
                findings, notes = brief, gaps
            rows = _cut(rows, max(room - len(findings) - len(notes), _FEWEST_ROWS))
            lines = _cut([*head, *rows, *findings, *notes], self._height)
        yield from lines

    def _verdict(self, statuses: list[Status]) -> tuple[str, str]:
        gravity = max(status.gravity for status in statuses)
        if gravity < 2 and any(each.key in self._pending for each in statuses):
            return PENDING
        is_unknown = not gravity and any(status.is_undecided for status in statuses)
        return UNKNOWN if is_unknown else _VERDICTS[gravity]

    def _one_queue(self, width: int) -> tuple[list[Text], list[Text]]:
        (status,) = self._statuses
        verdict = PENDING if self._pending else self._verdict([status])
        flow = f" ({forecast})" if (forecast := drain_forecast(status)) else ""
        backlog = f"{number(status.ready)} ready, {number(status.unacked)} unacked{flow}"
        backlog += f", {status.parked:,} parked" if status.parked else ""
        if status.is_holding and not status.holds_for:
            backlog += f", {_held_count([status])} held"
        kind = f"{status.type or 'a'} queue"
        if status.type == "stream":
            kind, backlog = "stream", f"a lag of {number(status.lag)}"
        head = [
            text(verdict, "  ", (status.title, "bold"), f": {summary(status)}"),
            text((f"{kind} in {status.vhost}: ", "dim"), backlog),
        ]
        if status.oldest_age:
            age = format_duration(status.oldest_age)
            head.append(text(("oldest message: ", "dim"), f"{age} old, by its timestamp"))
        rows = []
        if status.consumers:
            headings = "role", "name", "host", "pid", "peer", "prefetch", "doing"
            cells = [self._consumer_row(status, consumer) for consumer in status.consumers]
            rows = [Text(), *columns(headings, cells, width, ("peer", "pid", "host", "prefetch"))]
        if status.unlisted:
            rows.append(text(f"and {status.unlisted} more that the API does not show"))
        return head, [*rows, *_held_keys([status], width)]

    def _consumer_row(self, status: Status, consumer: Consumer) -> list[Cell]:
        role = text("standby" if status.active else "?")
        if consumer is status.active:
            role = text(("active?", "cyan") if self._pending else ("active", "bold green"))
        elif consumer.worker_id and consumer.name == status.next:
            role = text(("next", "cyan"))
        prefetch = "unlimited" if consumer.prefetch == 0 else number(consumer.prefetch)
        where = consumer.host or "?", str(consumer.pid or ""), consumer.peer or "?"
        if not consumer.worker_id:  # Its label has its address.
            where = "", "", ""
        return [role, consumer.label, *where, prefetch, _doing(consumer, consumer is status.active)]

    def _many_queues(self, width: int) -> tuple[list[Text], list[Text]]:
        statuses, name = self._statuses, self._name
        entries = [[status] for status in statuses] if name else by_group(statuses)
        troubled = sum(
            any(each.gravity or each.is_undecided for each in entry) for entry in entries
        )
        are_streams = all(status.type == "stream" for status in statuses)
        noun = "consumer group" if are_streams else "partition" if name else "queue"
        about, rows = counted(len(entries), noun), []
        if name and not are_streams:
            group = group_status(statuses)
            are_workers = all(c.worker_id for status in statuses for c in status.consumers)
            if not any(c.has_no_channel for status in statuses for c in status.consumers):
                about += (
                    f" on {counted(len(group.workers), 'worker' if are_workers else 'consumer')}"
                )
            about += f", {number(group.ready)} ready" + (f", skew {group.skew}" * bool(group.skew))
            if shares := list(map(_share_row, group.workers)):
                headings = "worker", "", "host", "ready", "partitions"
                rows = [Text(), *columns(headings, shares, width, ["host"])]
        about += f"; {troubled:,} in need of attention" if troubled else ""
        has_vhosts = len({status.vhost for status in statuses}) > 1
        cells = [self._queue_row(entry, has_vhosts) for entry in entries]
        backlog = "lag" if are_streams else "ready"
        titles = "", "vhost", "queue", "active", "standbys", backlog, "unacked", "held", "findings"
        droppable = "unacked", "standbys", "held", backlog, "findings"
        rows += Text(), *columns(titles, cells, width, droppable)
        rows += _held_keys(statuses, width)
        return [
            text(self._verdict(statuses), "  ", (f"{name}: " * bool(name), "bold"), about)
        ], rows

    def _queue_row(self, members: list[Status], with_vhost: bool) -> list[Cell]:
        first, (verdict, style) = members[0], self._verdict(members)
        name = first.title if len(members) == 1 else f"{first.group} [{len(members)}]"
        active: Cell
        if idle := [each for each in members if not each.active]:
            some = f"{len(idle)} " * (len(idle) < len(members))
            active = text((some + idle[0].state, "dim"))
        else:
            holders = [share for share in group_status(members).workers if share.partitions]
            active = counted(len(holders), "consumer") if holders[1:] else holders[0].label
        # While none is confirmed as active, one of those that seem to wait may be the active one.
        is_known = all(s.unlisted is not None and s.state != "unconfirmed" for s in members)
        codes = dict.fromkeys(f.code for s in members for f in s.findings if f.severity != "note")
        return [
            text((_MARKS.get(verdict, verdict), style)),
            first.vhost * with_vhost,
            name,
            active,
            number(min(each.live_standbys for each in members) if is_known else None),
            number(total([each.backlog for each in members])),
            "" if first.type == "stream" else number(total([each.unacked for each in members])),
            _held_count(members) if any(each.held for each in members) else "",
            next(iter(codes), "") + f" +{len(codes) - 1}" * (len(codes) > 1),
        ]


def _held_count(statuses: list[Status]) -> str:
    held = [status.held for status in statuses if status.held]
    count = total([each.messages for each in held])
    is_rough = count is not None and any(each.key_count is None for each in held)
    return "about " * is_rough + number(count)


def _held_keys(statuses: list[Status], width: int) -> list[Text]:
    """List the most telling held keys, with their queues if there are several."""
    held: list[tuple[str, Held]] = [(each.title, each.held) for each in statuses if each.held]
    places = {id(key): name for name, each in held for key in each.keys}
    keys = most_telling([key for _, each in held for key in each.keys])
    if not (shown := [(places[id(key)], key) for key in keys]):
        return []
    cells = [
        [
            shorten(key.key, 40) or "(not known)",
            name * (len(statuses) > 1),
            number(key.messages),
            format_duration(key.age),
            state_of(key),
            key.last_error or "",
        ]
        for name, key in shown
    ]
    lines = columns(
        ("held key", "queue", "messages", "age", "state", "last error"), cells, width, ()
    )
    for line in lines:  # An error can be long, and --json has it in full.
        line.truncate(width, overflow="ellipsis")
    if more := sum(each.key_count or 0 for _, each in held) - len(shown):
        lines.append(text((f"and {counted(more, 'more key')}; see --json", "dim")))
    return [Text(), *lines]


def summary(status: Status) -> str:
    if status.holds_for:
        return f"the held keys of '{status.holds_for}' wait here"
    if any(finding.code == "crash-loop" for finding in status.findings):
        return "its consumers keep disconnecting at the same message"
    if status.state == "no-consumers" and any(f.code == "migrating" for f in status.findings):
        return "part of a migration, and nobody is consuming"
    if status.name.endswith(PARKED_SUFFIX) and status.state == "no-consumers":
        return "parked messages wait here"
    if status.active:
        least = "at least " * (status.unlisted is None)
        standbys = counted(status.live_standbys, "standby")
        return f"{status.active.label} is active, with {least}{standbys}"
    is_stream = status.type == "stream"
    return {
        "no-consumers": "nobody is consuming",
        "no-active": "consumers wait, and none is active",
        "not-sac": "it has no SAC group" if is_stream else "not a single-active-consumer queue",
    }.get(status.state, f"unconfirmed, waiting for {status.waiting_for}")


def _doing(consumer: Consumer, is_active: bool) -> Text:
    if work := consumer.in_hand:
        doing = f"{work.label} for {format_duration(work.age)}"
        doing = f"{work.count:,} in hand, oldest {doing}" if work.count > 1 else doing
        return text((f"{doing}, attempt {work.attempt}", "yellow") if work.last_error else doing)
    if consumer.answers is None:
        return text("")
    if consumer.answers:
        return text(("between messages" if is_active else "waiting", "dim"))
    return text(("does not answer", "red"))


def _share_row(share: Share) -> list[Cell]:
    indexes = as_ranges([int(name.rpartition(".")[2]) for name in share.partitions])
    standing = share.standing if share.standing in ("standby", "aside") else ""
    return [share.label, standing, share.host or "?", number(share.ready), indexes or "none"]


def _findings(statuses: list[Status], with_names: bool) -> Iterator[Text]:
    if described := _described(statuses, with_names):
        yield Text()
    for line, finding in described:
        yield line
        fix = text(("  fix: ", "dim"), finding.fix)
        fix.no_wrap, fix.overflow = True, "ignore"  # Keep it whole, for copying.
        yield fix


def _findings_in_brief(statuses: list[Status], with_names: bool) -> Iterator[Text]:
    """Yield one line per finding and no fixes, as a fix that is cut off is worse than none."""
    if described := _described(statuses, with_names):
        yield text(("Findings in brief. `sacctl status` has them in full, with fixes.", "dim"))
    for line, _ in described:
        line.no_wrap, line.overflow = True, "ellipsis"
        yield line


def _described(statuses: list[Status], with_names: bool) -> list[tuple[Text, Finding]]:
    """Many queues often share a finding, so each code is shown once, by its first queue."""
    queues_by_code: dict[str, set[object]] = {}
    shown: list[tuple[Status, Finding]] = []
    for status in statuses:
        for finding in status.findings:
            if finding.code not in queues_by_code or not with_names:
                shown.append((status, finding))
            queues_by_code.setdefault(finding.code, set()).add(status.key)
    lines = []
    for status, finding in sorted(shown, key=lambda pair: -pair[1].gravity):
        others = len(queues_by_code[finding.code]) - 1
        where = f"{status.title}{f' and {others:,} more' if others else ''}: " * with_names
        label = f"{finding.severity} {finding.code}", _SEVERITY_STYLES[finding.severity]
        lines.append((text(label, f"  {where}{finding.message}"), finding))
    return lines


def _notes(statuses: list[Status]) -> list[Text]:
    sources = sorted({_SOURCES[source] for status in statuses for source in status.evidence})
    obstacles = sorted({status.not_asked for status in statuses if status.not_asked})
    notes = [text((f"Evidence: {'; '.join(sources)}.", "dim"))] if sources else []
    notes += [text((f"The workers were not asked: {each}.", "dim")) for each in obstacles]
    notes += _gaps(statuses)
    return [Text(), *notes] if notes else []


def _gaps(statuses: list[Status]) -> list[Text]:
    unknown = sorted({what for status in statuses for what in status.unknown})
    doubts = [f"{status.title}: {status.doubt}." for status in statuses if status.doubt]
    return [text((line, "magenta")) for line in (*doubts, *(f"Not known: {w}." for w in unknown))]


def _wrapped(console: Console, width: int, lines: list[Text]) -> list[Text]:
    return [
        part for line in lines for part in line.wrap(console, width, overflow="fold", no_wrap=False)
    ]


def _cut(lines: list[Text], most: int) -> list[Text]:
    if len(lines) <= most:
        return lines
    return [*lines[: most - 1], text((f"and {len(lines) - most + 1:,} more lines", "dim"))]
