"""Writing to the terminal. rich is loaded only when there is something to draw."""

import os
import sys
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import typer

from sacctl.base.errors import AnswerIsNo, BadUsage
from sacctl.base.text import Confirm, Dialogue, Say, json_line, printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from sacctl.status.logic.observation import Observation
    from sacctl.status.survey import OnLook


T = TypeVar("T")
UNLIMITED_WIDTH = 100_000


def run(operation: Coroutine[Any, Any, T]) -> T:
    from sacctl.host import loop

    try:
        return loop.run(operation)
    except loop.Interrupted as signal:
        raise typer.Exit(signal.exit_code) from None


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line), file=sys.stderr, flush=True)


def telling() -> "OnLook":
    """Return a callback that prints each reason for waiting once, on stderr."""
    told: set[str] = set()

    def tell(observations: "list[Observation]") -> None:
        pending = next(each for each in observations if not each.settled)
        if (why := pending.waiting_for or "") not in told:
            told.add(why)
            say(f"'{pending.status.title}': waiting for {why}")

    return tell


async def confirm(question: str) -> None:
    from sacctl.host.loop import in_thread

    print(f"{printable(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    # Unbuffered, so that Ctrl-C can end the program while this thread still waits.
    answer = await in_thread(os.read, 0, 1024)
    if answer.strip().lower() not in (b"y", b"yes"):
        raise AnswerIsNo("nothing was changed")


def asking_unless(yes: bool, dry_run: bool | None = None) -> Confirm | None:
    """How to ask the user, if that is needed. `dry_run` is None if the verb has no such flag."""
    if not (yes or dry_run or sys.stdin.isatty()):
        or_plan = "" if dry_run is None else ", or --dry-run to see the plan"
        raise BadUsage("there is no terminal to ask on", f"Give --yes{or_plan}.")
    return None if yes or dry_run else confirm


async def may_go_on(user: Dialogue, dry_run: bool, tell: Say) -> bool:
    if dry_run:
        tell("This is a dry run, so nothing was changed.")
        return False
    await user.ask_to_go_on()
    return True


def can_ask() -> bool:
    """Whether we can prompt. A background job that read from its terminal would be stopped."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return sys.stdin.isatty()


def show(*lines: str) -> None:
    for line in lines:
        print(printable(line), flush=True)


def show_json(value: object) -> None:
    sys.stdout.buffer.write(json_line(value))
    sys.stdout.buffer.flush()


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr,
        force_terminal=is_terminal,
        width=None if is_terminal else UNLIMITED_WIDTH,
        markup=False,
        emoji=False,
        highlight=False,
    )


def text(*parts: str | tuple[str, str]) -> "Text":
    """Join plain parts and (part, style) pairs, made printable. All users' text must pass here."""
    from rich.text import Text

    styled = [(part, "") if isinstance(part, str) else part for part in parts]
    return Text.assemble(*((printable(part), style) for part, style in styled))


def table(headings: Sequence[str], rows: Iterable[Sequence["str | Text"]]) -> "Table":
    from rich.table import Table

    result = Table(box=None, pad_edge=False, header_style="dim")
    for heading in headings:
        result.add_column(heading, overflow="fold")
    for row in rows:
        result.add_row(*(text(cell) if isinstance(cell, str) else cell for cell in row))
    return result


def number(value: int | None) -> str:
    return "?" if value is None else f"{value:,}"


@contextmanager
def progress(title: str) -> Iterator[Callable[..., None]]:
    """Yield a function that takes how many are done, and the `total` if that is known."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = title, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None, visible=False)
        yield lambda done, total: bar.update(task, completed=done, total=total, visible=True)
