"""Verdicts of `verify` and `drill`, with their timeline."""

import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rich.cells import cell_len
from rich.console import Group, RenderableType
from rich.text import Text

from sacctl.base.durations import format_duration
from sacctl.base.text import counted, json_line, printable
from sacctl.cli.terminal import number, table, text
from sacctl.rabbit.queues import TYPE
from sacctl.verify.checker import Judgement
from sacctl.verify.history import History

if TYPE_CHECKING:
    from sacctl.drill.report import DrillReport, DrillResult


SLICES = 64
MOST_ROWS = 20
_STYLES = {"ok": "bold green", "broken": "bold red", "unknown": "bold magenta"}
_MARKS = {"broker-restart": "R", "node-freeze": "Z"}


def verification_view(judgement: Judgement, history: History, has_seq: bool) -> RenderableType:
    failovers = judgement.failovers
    parts = list(_timeline(history, [(failover.at, "^") for failover in failovers], "failovers"))
    if failovers:
        rows = [
            [
                time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(each.at)),
                *(each.queue, each.from_, each.to, number(each.seq), format_duration(each.gap)),
                each.cause or "?",
            ]
            for each in failovers[:MOST_ROWS]
        ]
        parts += [table(("time", "queue", "from", "to", "message", "gap", "cause"), rows)]
        if len(failovers) > MOST_ROWS:
            parts += [text(f"and {len(failovers) - MOST_ROWS:,} more, which --json lists")]
        parts += [Text()]
    parts += _verdict(judgement)
    if skipped := judgement.skipped_lines:
        parts += [text((f"Skipped: {counted(skipped, 'line')} with no handled message.", "dim"))]
    if judgement.verdict == "unknown" and not (has_seq or judgement.messages):
        hint = "For an application's own messages, name their fields with --seq and --key."
        parts += [text(hint)]
    elif judgement.verdict == "broken" and (judgement.reordered or judgement.overlaps):
        caveat = "This assumes that the hosts' clocks differ by less than a failover takes."
        parts += [text((caveat, "dim"))]
    return Group(*parts)


def drill_view(outcome: "DrillResult") -> RenderableType:
    report = outcome.report
    marks = [(each.at, _MARKS.get(each.fault, each.fault[0].upper())) for each in report.rounds]
    parts = list(_timeline(outcome.history, marks, "faults"))
    if report.rounds:
        rows = [
            [
                f"{index} {mark}",
                each.fault,
                (each.worker or "") + " and the leader" * bool(each.leader_hit),
                "long" if each.long else "short",
                "-" if each.gap is None else format_duration(each.gap),
                str(each.repeats),
                each.took_over or "nobody",
            ]
            for index, (each, (_, mark)) in enumerate(zip(report.rounds, marks, strict=True), 1)
        ]
        parts += [
            table(("round", "fault", "hit", "message", "gap", "finished twice", "took over"), rows),
            Text(),
        ]
    if report.refused:
        parts += [text(f"The broker refused {counted(report.refused, 'further consumer')}.")]
    if report.declared:
        arguments = {k: v for k, v in report.declared.arguments.items() if k != TYPE}
        listed = json_line(arguments).decode().strip()
        parts += [text(f"The consumer declares its queue: {report.type}, {listed}.")]
    parts += _verdict(report)
    for cause in report.causes:
        parts += [
            Text(),
            text(("Cause: ", "bold"), f"{cause.summary}."),
            text(f"  Seen: {cause.evidence}"),
            text(f"  Remedy: {cause.remedy}"),
        ]
    return Group(*parts)


def comparison_view(reports: "list[DrillReport]") -> RenderableType:
    rows: list[list[str | Text]] = [
        [
            report.mode,
            f"{report.admitted} of {report.admitted + report.refused}",
            f"{report.rate or 0:,.0f}",
            *map(number, (report.lost, report.reordered, report.overlaps)),
            text((report.verdict, _STYLES[report.verdict])),
        ]
        for report in reports
    ]
    return table(
        ("mode", "admitted", "messages/s", "lost", "reordered", "overlaps", "verdict"), rows
    )


def _verdict(judgement: Judgement) -> Iterator[RenderableType]:
    facts = [
        counted(judgement.messages, "message"),
        f"{judgement.lost:,} lost",
        f"{judgement.reordered:,} reordered",
        f"{judgement.repeated:,} repeated",
        counted(judgement.overlaps, "overlap"),
        counted(len(judgement.failovers), "failover"),
    ]
    for count, label in (
        (judgement.parked, "parked"),
        (judgement.unnumbered, "without a number"),
        (judgement.cut_lines, "cut off"),
    ):
        facts += [f"{count:,} {label}"] if count else []
    yield text((judgement.verdict.upper(), _STYLES[judgement.verdict]), "  ", ", ".join(facts))
    if violation := judgement.first_violation:
        where = f"{violation.file}:{violation.line}: " if violation.file else ""
        yield text(f"First: {where}{violation.message}.")
    elif judgement.reason:
        yield text(f"Cannot tell: {judgement.reason}.")


def _timeline(
    history: History, marks: Sequence[tuple[float, str]], label: str
) -> Iterator[RenderableType]:
    tracks = sorted(history.tracks, key=lambda track: track.started[0])
    if not tracks:
        return
    start = min(min(track.started) for track in tracks)
    duration = max(max(track.finished) for track in tracks) - start

    def slice_of(moment: float) -> int:
        share = (moment - start) / max(duration, 1e-9)
        return max(0, min(SLICES - 1, int(share * SLICES)))

    busy_slices: dict[str, set[int]] = {}
    for track in tracks:
        busy = busy_slices.setdefault(track.consumer, set())
        for started, finished in zip(track.started, track.finished, strict=True):
            busy.update(range(slice_of(started), slice_of(finished) + 1))
    shown = list(busy_slices.items())[:MOST_ROWS]
    width = max(cell_len(printable(name)) for name in [label, *(name for name, _ in shown)]) + 2

    def row(name: str, *parts: tuple[str, str]) -> Text:
        return text(name, " " * (width - cell_len(printable(name))), *parts)

    for name, busy in shown:
        yield row(name, *(("█", "green") if i in busy else ("·", "dim") for i in range(SLICES)))
    if marks:
        cells = [" "] * SLICES
        for moment, mark in marks:
            cells[slice_of(moment)] = mark
        yield row(label, ("".join(cells).rstrip(), "bold red"))
    yield row("", ("0" + format_duration(duration).rjust(SLICES - 1), "dim"))
    yield Text()
