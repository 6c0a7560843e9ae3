"""Statuses, drawn for people."""

import time
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING

from rich.text import Text

from sacctl.base.durations import format_duration
from sacctl.base.text import as_ranges, counted, listed_briefly, shorten
from sacctl.cli.findings_view import in_brief, in_full
from sacctl.cli.terminal import UNLIMITED_WIDTH, number, text
from sacctl.rabbit.held_records import most_telling
from sacctl.rabbit.queues import PARKED_SUFFIX, Selection
from sacctl.status.logic.groups import Share, by_group, group_status, total
from sacctl.status.logic.held import state_of
from sacctl.status.logic.progress import drain_forecast
from sacctl.status.logic.status import Consumer, Held, Status, worst_first

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions, RenderableType, RenderResult

Cell = str | Text
_Parts = tuple[list[Text], list[Text], list[Text]]
_GAP = 2
_VERDICTS = ("OK", "bold green"), ("WARNING", "bold yellow"), ("CRITICAL", "bold red")
UNKNOWN = "UNKNOWN", "bold magenta"
PENDING = "NOT YET CONFIRMED", "bold cyan"
_MARKS = {"WARNING": "WARN", "CRITICAL": "CRIT", "UNKNOWN": "?", PENDING[0]: "..."}
_SOURCES = {
    "workers": "the workers' own answers",
    "statistics": "the management API",
    "live count": "the broker's live count",
    "arguments": "the queue's arguments",
}
_FEWEST_FINDINGS = 3
"""When not all fits, the findings keep this many lines, and the rows get the rest."""
_NARROWEST = 14


def columns(
    headings: Sequence[str],
    rows: Sequence[Sequence[Cell]],
    width: int,
    droppable: Sequence[str],
    shrinkable: Sequence[str] = (),
) -> list[Text]:
    """Lay out the headings and rows as lines.

    Until they fit, `droppable` columns go in order, and then the widest `shrinkable` one is cut.
    """
    cells = [[text((heading, "dim")) for heading in headings]]
    cells += [[text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    widths = {
        index: max(row[index].cell_len for row in cells)
        for index in range(len(headings))
        if any(row[index] for row in cells[1:])
    }

    def excess() -> int:
        return sum(widths.values()) + _GAP * (len(widths) - 1) - width

    for index in (headings.index(heading) for heading in droppable):
        if excess() > 0:
            widths.pop(index, None)
    flexible = [index for index in map(headings.index, shrinkable) if index in widths]
    while flexible and excess() > 0 and max(map(widths.__getitem__, flexible)) > _NARROWEST:
        widths[max(flexible, key=widths.__getitem__)] -= 1
    lines = []
    for row in cells:
        line = Text(no_wrap=True, overflow="ignore")
        for index, cell_width in widths.items():
            cell = (
                row[index]
                if row[index].cell_len <= cell_width
                else _cut_in_middle(row[index], cell_width)
            )
            line.append_text(cell).append(" " * (cell_width - cell.cell_len + _GAP))
        line.rstrip()
        lines.append(line)
    return lines


def _cut_in_middle(cell: Text, width: int) -> Text:
    """Names that share their beginning usually differ at the end."""
    start, end = cell.copy(), cell[-(width // 3) :]
    start.truncate(width - end.cell_len, overflow="ellipsis")
    return start + end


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
        selection: Selection | None = None,
    ) -> None:
        # Parked messages show on the queue that they came from.
        parked = {(each.vhost, each.name + PARKED_SUFFIX) for each in statuses}
        own = [each for each in statuses if each.gravity or (each.vhost, each.name) not in parked]
        self._statuses, self._name = worst_first(own), name
        self._height, self._pending, self._selection = height, pending, selection

    def for_a_file(self) -> str:
        """All of it as plain text. That needs no console, which is slow to load and to draw."""
        return "\n".join(line.plain for line in chain(*self._parts(UNLIMITED_WIDTH)))

    def on_one_screen(self, console: "Console") -> "RenderableType":
        """For a terminal. If even a list's rows do not fit, the verdict is repeated at the end."""
        from rich.console import Group

        head, rows, rest = self._parts(console.width)
        lines = [*head, *rows, *rest]
        room = console.height - 2  # For the prompts before and after.
        if len(_wrapped(console, console.width, lines)) <= room:
            return Group(*lines)
        if self._is_one or 1 + len(rows) + _FEWEST_FINDINGS > room:
            return Group(*lines, "", lines[0])
        return Group(*self._fitted(console, console.width, room, (head, rows, rest)))

    @property
    def _is_one(self) -> bool:
        return len(self._statuses) == 1 and self._name in (None, self._statuses[0].name)

    def __rich_console__(self, console: "Console", options: "ConsoleOptions") -> "RenderResult":
        parts = self._parts(options.max_width)
        if self._height is None:
            return chain(*parts)
        return self._fitted(console, options.max_width, self._height, parts)

    def _parts(self, width: int) -> _Parts:
        """The verdict, the tables, and the findings with the notes."""
        statuses, is_one = self._statuses, self._is_one
        if not statuses:
            none = "There is no such single-active-consumer queue. `sacctl declare` makes one."
            return [text(none)], [], []
        head, rows = self._one_queue(width) if is_one else self._many_queues(width)
        return head, rows, [*in_full(statuses, not is_one, self._selection), *_notes(statuses)]

    def _fitted(self, console: "Console", width: int, height: int, parts: _Parts) -> list[Text]:
        statuses, is_one = self._statuses, self._is_one
        head, rows, rest = parts
        head, rest = _wrapped(console, width, head), _wrapped(console, width, rest)
        room = height - len(head)
        if len(rows) + len(rest) > room:
            rest = [*in_brief(statuses, not is_one), *_wrapped(console, width, _gaps(statuses))]
        rows = _cut(rows, max(1, room - min(len(rest), _FEWEST_FINDINGS)))
        return _cut([*head, *rows, *rest], height)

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
        if status.dead_letter_queues and status.dead_letters != 0:
            places = listed_briefly(status.dead_letter_queues)
            backlog += f", {number(status.dead_letters)} dead-lettered in {places}"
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
        titles = (
            "",
            "vhost",
            "queue",
            "active",
            "standbys",
            backlog,
            "unacked",
            "held",
            "dead",
            "findings",
        )
        rows += (
            Text(),
            *columns(titles, cells, width, ("unacked", "dead"), ("active", "queue", "vhost")),
        )
        rows += _held_keys(statuses, width)
        return [
            text(self._verdict(statuses), "  ", (f"{name}: " * bool(name), "bold"), about)
        ], rows

    def _queue_row(self, members: list[Status], with_vhost: bool) -> list[Cell]:
        first, (verdict, style) = members[0], self._verdict(members)
        name = first.title if len(members) == 1 else f"{first.group} [{len(members)}]"
        active: Cell
        if _is_for_dead_letters(first):
            active = text(("dead letters", "dim"))
        elif idle := [each for each in members if not each.active]:
            some = f"{len(idle)} " * (len(idle) < len(members))
            active = text((some + idle[0].state, "dim"))
        else:
            holders = [share for share in group_status(members).workers if share.partitions]
            active = counted(len(holders), "consumer") if holders[1:] else holders[0].label
        # While none is confirmed as active, one of those that seem to wait may be the active one.
        is_known = all(s.unlisted is not None and s.state != "unconfirmed" for s in members)
        codes = dict.fromkeys(
            f.code for s in members for f in s.findings if f.gravity or f.code == "paused"
        )
        return [
            text((_MARKS.get(verdict, verdict), style)),
            first.vhost * with_vhost,
            name,
            active,
            number(min(each.live_standbys for each in members) if is_known else None),
            number(total([each.backlog for each in members])),
            "" if first.type == "stream" else number(total([each.unacked for each in members])),
            _held_count(members) if any(each.held for each in members) else "",
            number(first.dead_letters)
            if first.dead_letter_queues and first.dead_letters != 0
            else "",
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


def _keeps_pause(status: Status) -> bool:
    return any(each.code == "paused" and each.severity == "note" for each in status.findings)


def _is_for_dead_letters(status: Status) -> bool:
    return any(finding.code == "dead-letter-queue" for finding in status.findings)


def summary(status: Status) -> str:
    if status.holds_for:
        return f"the held keys of '{status.holds_for}' wait here"
    if _is_for_dead_letters(status):
        return "dead letters wait here"
    if any(finding.code == "crash-loop" for finding in status.findings):
        return "its consumers keep disconnecting at the same message"
    if status.state == "no-consumers" and any(f.code == "migrating" for f in status.findings):
        return "part of a migration, and nobody is consuming"
    if status.name.endswith(PARKED_SUFFIX) and status.state == "no-consumers":
        return "parked messages wait here"
    if status.paused and status.is_role_paused:
        return f"paused, with {counted(len(status.regulars), 'consumer')} waiting"
    if status.active:
        least = "at least " * (status.unlisted is None)
        standbys = counted(status.live_standbys, "standby")
        state = "active and paused" if _keeps_pause(status) else "active"
        return f"{status.active.label} is {state}, with {least}{standbys}"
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
    if consumer.timed_out:
        return text(("has timed out", "red"))
    if consumer.answers is None:
        return text("")
    if consumer.answers:
        return text(("between messages" if is_active else "waiting", "dim"))
    return text(("does not answer", "red"))


def _share_row(share: Share) -> list[Cell]:
    indexes = as_ranges([int(name.rpartition(".")[2]) for name in share.partitions])
    standing = share.standing if share.standing in ("standby", "aside") else ""
    return [share.label, standing, share.host or "?", number(share.ready), indexes or "none"]


def _notes(statuses: list[Status]) -> list[Text]:
    sources = sorted({_SOURCES[source] for status in statuses for source in status.evidence})
    obstacles = sorted({status.not_asked for status in statuses if status.not_asked})
    notes = [text((f"Evidence: {'; '.join(sources)}.", "dim"))] if sources else []
    notes += [text((each, "dim")) for each in _ages(statuses)]
    notes += [text((f"The workers were not asked: {each}.", "dim")) for each in obstacles]
    notes += _gaps(statuses)
    return [Text(), *notes] if notes else []


def _ages(statuses: list[Status]) -> Iterator[str]:
    """Say for which time of day the oldest of these answers is known to have held."""

    def since(times: list[float | None]) -> str:
        return time.strftime("%H:%M:%S", time.localtime(min(filter(None, times))))

    if any(roles := [each.as_of for each in statuses]):
        counts = [each.counts_as_of for each in statuses]
        of_counts = "as of the broker's last report" if None in counts else f"as of {since(counts)}"
        yield f"The roles are as of {since(roles)}, and the counts {of_counts}."


def _gaps(statuses: list[Status]) -> list[Text]:
    unknown = sorted({what for status in statuses for what in status.unknown})
    doubts = [f"{status.title}: {status.doubt}." for status in statuses if status.doubt]
    return [text((line, "magenta")) for line in (*doubts, *(f"Not known: {w}." for w in unknown))]


def _wrapped(console: "Console", width: int, lines: list[Text]) -> list[Text]:
    return [
        part for line in lines for part in line.wrap(console, width, overflow="fold", no_wrap=False)
    ]


def _cut(lines: list[Text], most: int) -> list[Text]:
    if len(lines) <= most:
        return lines
    return [*lines[: most - 1], text((f"and {len(lines) - most + 1:,} more lines", "dim"))]
